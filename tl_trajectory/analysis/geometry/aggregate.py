"""Dataset-level geometry of logit updates: centroids, coherence, rotation and span maps."""

from collections import Counter

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from ...errors import TrajectoryError, check_count, check_flags, check_seed, listing, warn
from ...results.doubts import keeps_doubts
from ...results.kind import Kind
from ...results.provenance import provenance
from ...results.schema import Array, Variables, with_variables
from ...stats.groups import By, Groups
from ...stats.independence import count, group_numbers, split_by
from ...stats.intervals import by_group, cosine, holding, jackknife_parts, mean_interval, nanmean, ratio, with_bounds
from .corrected import corrected_geometry, summed, units_of, with_own_unit
from .states import from_layer_zero, squares, updates, with_states

BY_GROUP = ("group", "layer")
BY_PROMPT = ("prompt", "layer")
BY_SPAN = ("group", "start", "end")


def baseline_names(run: xr.Dataset, center: bool) -> dict[str, str]:
    """The scalar baselines that a run has, each with the variable that holds it."""
    names = {"kl": "kl", "kl_to_last": "kl_to_last", "hidden_cosine": "hidden_cosine"}
    names["logit_cosine"] = "centered_logit_cosine" if center else "logit_cosine"
    return {name: stored for name, stored in names.items() if stored in run}


@keeps_doubts
def aggregate(
    run: xr.Dataset,
    *,
    by: By = None,
    center: bool = True,
    width: int = 4,
    corrected: bool = True,
    resamples: int = 300,
    seed: int = 0,
) -> xr.Dataset:
    """The geometry of the logit updates ``z(l) − z(l−1)`` in each group. What is undefined is NaN.

    **Compare groups on** `corrected_coherence`, `corrected_rotation` and `corrected_span_cosine`, which have intervals.
    The paper's values depend on a group's size: its coherence is too high, and its angles are too near 90°.

    Over (group, layer): `coherence` (mean cosine with the centroid) and `held_out_coherence` (with the
    centroid of the others; too low), whose intervals are the corrected one, stretched to hold them; `update_size`;
    `sign_flip_coherence`, the control; `centroid_size`, `cumulative_size`, `rotation` in degrees, the `fragile`
    and `critical` windows as masks, and the baselines' means. Over (group, start, end): `span_magnitude`,
    `span_cosine` and `span_mean`. Over (prompt, layer): `agreement` and `held_out_agreement`. In
    compact coordinates: `centroid`, `cumulative`, and `direction` (the mean unit update). Over `group`:
    `fragile_certainty` and `critical_certainty`, the share of resamples that choose the same window.

    Args:
        run: A run with states; a folder's is streamed.
        by: One or more metadata fields, or a labelling such as `regimes` gives.
        center: Remove each update's mean over the vocabulary, which changes no prediction.
            False is the paper to the letter.
        width: Of the fragile and critical windows.
        corrected: Find those from the corrected rotation, as long as any is defined. False takes the paper's.
        resamples: For the windows' certainty.
        seed: For that, and the signs.

    Example:
        >>> geometry = tlt.aggregate(run, by="subject")
        >>> geometry.span_cosine.dims
        ('group', 'start', 'end')
    """
    check_seed(seed)
    check_count("width", width)
    check_count("resamples", resamples, 2)
    check_flags(center=center, corrected=corrected)
    (run,) = with_states([run], center)
    groups = Groups.to_pool(run, by)
    run = split_by(run, groups.fields)
    independent = group_numbers(run)
    members = groups.members()
    whole = summed(run, groups.index, center)
    unbiased = corrected_geometry(run, groups, center, whole)
    size, agreement, held_out = _agreements(run, groups, center, whole.total)

    def group_means(values: Array) -> Array:
        return np.stack([nanmean(values[rows]) for rows in members])

    variables: Variables = {"n_prompts": (("group",), groups.sizes)}
    variables |= with_bounds("corrected_coherence", BY_GROUP, unbiased.coherence)
    variables |= with_bounds("corrected_rotation", BY_GROUP, unbiased.rotation)
    variables |= with_bounds("corrected_span_cosine", BY_SPAN, unbiased.span_cosine)
    for name, values in {"coherence": agreement, "held_out_coherence": held_out}.items():
        variables |= with_bounds(name, BY_GROUP, holding(group_means(values), unbiased.coherence))
    mean_sizes = [mean_interval(from_layer_zero(size[rows]), independent[rows]) for rows in members]
    variables |= with_bounds("update_size", BY_GROUP, np.stack(mean_sizes, 1).clip(0))
    signs = np.random.default_rng(seed).choice([-1, 1], agreement.shape)[independent]
    variables["sign_flip_coherence"] = (BY_GROUP, group_means(agreement * signs))
    for name, stored in baseline_names(run, center).items():
        variables[name] = (BY_GROUP, group_means(run[stored].values))
    variables["direction"] = ((*BY_GROUP, "axis"), from_layer_zero(ratio(whole.direction, whole.n_moving[..., None])))
    variables |= _of_centroids(whole.total / groups.sizes[:, None, None])
    corrected = corrected and not np.isnan(unbiased.rotation[0]).all()
    angle = "corrected_rotation" if corrected else "rotation"
    rotation = variables[angle][1]
    variables |= {name: (BY_GROUP, mask) for name, mask in windows_of(rotation, width).items()}
    variables |= _certainties(rotation, unbiased.rotations_without[angle], width, resamples, seed)
    variables["span_mean"] = (BY_SPAN, _span_means(run, members))
    variables["agreement"] = (BY_PROMPT, agreement)
    variables["held_out_agreement"] = (BY_PROMPT, held_out)
    variables["prompt_group"] = (("prompt",), groups.names[groups.index])
    coords = dict.fromkeys(("layer", "start", "end"), run["layer"].values) | {"prompt": run["prompt"].values}
    coords = groups.coords({*variables, *coords, "axis"}) | coords
    settings = {"center": int(center), "width": width, "resamples": resamples, "seed": seed, "by": list(groups.fields)}
    attrs = provenance("geometry", run, basis=run["basis"].values[0], corrected=int(corrected), **settings)
    return with_variables(xr.Dataset(coords=coords, attrs=attrs), variables)


def _agreements(run: xr.Dataset, groups: Groups, center: bool, total: Array) -> tuple[Array, Array, Array]:
    """Each update's length, and its cosines with its group's centroid and with that of the other units."""
    size, dot = np.empty((2, len(groups.index), total.shape[1]))
    for rows, update in updates(run, center):
        size[rows] = np.sqrt(squares(update))
        dot[rows] = np.vecdot(update, total[groups.index[rows]])
    energy = squares(total)[groups.index]
    unit = units_of(run, groups)
    own_dot = size**2 if count(unit) == len(unit) else with_own_unit(run, unit, center)
    energy_of_others = energy + by_group(own_dot - 2 * dot, unit)[unit]
    energy_of_others[energy_of_others <= 1e-12 * energy] = 0
    agreement = ratio(dot, size * np.sqrt(energy))
    held_out = ratio(dot - own_dot, size * np.sqrt(energy_of_others))
    if len(alone := groups.names[groups.sizes == 1]):
        warn(f"A group of one prompt has no coherence, so it is NaN for: {listing(alone)}.")
        agreement[groups.sizes[groups.index] == 1] = np.nan
    return size, from_layer_zero(agreement.clip(-1, 1)), from_layer_zero(held_out.clip(-1, 1))


def _of_centroids(centroid: Array) -> Variables:
    cumulative = np.pad(centroid.cumsum(1), ((0, 0), (1, 0), (0, 0)))
    rotation = from_layer_zero(np.degrees(np.arccos(cosine(centroid[:, :-1], centroid[:, 1:]))), 2)
    n_groups, n_layers, _ = cumulative.shape
    magnitude = np.full((n_groups, n_layers, n_layers), np.nan)
    alignment = np.full((n_groups, n_layers, n_layers), np.nan)
    for start in range(centroid.shape[1]):
        change = centroid[:, start:].cumsum(1)
        magnitude[:, start, start + 1 :] = np.sqrt(squares(change)) / np.arange(1, change.shape[1] + 1)
        alignment[:, start, start + 1 :] = cosine(change, cumulative[:, -1:])
    return {
        "centroid": ((*BY_GROUP, "axis"), from_layer_zero(centroid)),
        "centroid_size": (BY_GROUP, from_layer_zero(np.sqrt(squares(centroid)))),
        "cumulative": ((*BY_GROUP, "axis"), cumulative),
        "cumulative_size": (BY_GROUP, np.sqrt(squares(cumulative))),
        "rotation": (BY_GROUP, rotation),
        "span_magnitude": (BY_SPAN, magnitude),
        "span_cosine": (BY_SPAN, alignment),
    }


def windows_of(rotation: Array, width: int) -> dict[str, Array]:
    """Masks of the blocks that turn most and least, from rotations over (group, layer)."""
    return {"fragile": _window(rotation, width), "critical": _window(-rotation, width)}


def _window(values: Array, width: int) -> Array:
    """For each group a mask of the window with the highest mean; empty where no window is defined."""
    layer = np.arange(values.shape[1])
    if width > len(layer):
        return np.zeros(values.shape, bool)
    means = np.nan_to_num(sliding_window_view(values, width, axis=1).mean(-1), nan=-np.inf)
    start = means.argmax(1)[:, None]
    return (start <= layer) & (layer < start + width) & (means.max(1, keepdims=True) > -np.inf)


def _certainties(rotation: Array, without: list[Array], width: int, resamples: int, seed: int) -> Variables:
    """Resamples are normal, with the covariance that the jackknife gives the rotations."""
    rng = np.random.default_rng(seed)
    shares = np.full((2, len(rotation)), np.nan)
    for group, (angles, left_out) in enumerate(zip(rotation, without, strict=True)):
        factor = np.linalg.qr(np.nan_to_num(jackknife_parts(left_out)), "r")
        drawn = angles + rng.normal(size=(resamples, len(factor))) @ factor
        for kind, sign in enumerate((1, -1)):
            window = _window(sign * angles[None], width)
            if window.any() and len(left_out) > 2:
                shares[kind, group] = (_window(sign * drawn, width) == window).all(1).mean()
    return {"fragile_certainty": (("group",), shares[0]), "critical_certainty": (("group",), shares[1])}


def span_slopes(values: Array) -> Array:
    """``(v(end) − v(start)) / (end − start)`` over (..., start, end); NaN unless start < end."""
    layer = np.arange(values.shape[-1])
    return ratio(values[..., None, :] - values[..., :, None], (layer - layer[:, None]).clip(0))


def _span_means(run: xr.Dataset, members: list[Array]) -> Array:
    mean = np.stack([run["mean_logit"].values[rows].mean(0) for rows in members])
    if run.attrs["centered_weights"]:
        warn("This model's unembedding is centred, so span_mean is undefined (NaN). Use tlt.load_model for it.")
        mean[:] = np.nan
    return span_slopes(mean)


def _require_all_prompts(geometry: xr.Dataset) -> None:
    """Centroids need the prompts' states, which a geometry does not hold, so it cannot follow a selection."""
    if "prompt_group" in geometry and "n_prompts" in geometry:
        counts = Counter(np.ravel(geometry["prompt_group"].values))
        held = [counts[group] for group in np.ravel(geometry["group"].values)]
        if np.ravel(geometry["n_prompts"].values).tolist() != held:
            raise TrajectoryError("A geometry's centroids are those of all its prompts. Aggregate the selected run.")


GEOMETRY = Kind(
    "geometry",
    method="Each block's change of all logits, its update, is compared between prompts and between layers.",
    rows=BY_GROUP,
    details=(BY_SPAN, ("group",)),
    check=_require_all_prompts,
)
TOKEN_SPAN_MAP = Kind("token_span_map", rows=BY_SPAN)
CENTROID_TOKENS = Kind("centroid_tokens", rows=(*BY_GROUP, "side", "rank"), details=(BY_GROUP,))
PERMUTATION_CONTROL = Kind("permutation_control", rows=BY_GROUP)
