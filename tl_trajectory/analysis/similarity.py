"""Whether groups of prompts have different trajectories, under updates and under each baseline."""

from math import lgamma

import numpy as np
import xarray as xr
from scipy import stats

from ..errors import TrajectoryError, check_count, listing, warn
from ..results.kind import Kind
from ..results.provenance import provenance
from ..results.schema import Array, Variables, objects, with_variables
from .geometry import baseline_names
from .groups import By, Groups
from .parents import parents_of, require_independent
from .states import Sums, from_layer_zero, squares, updates, with_states
from .statistics import PERMUTATIONS, nanmean, ratio, with_bounds

BLOCKS = 8  # into which each half is cut for the jackknife


def similarity(
    run: xr.Dataset,
    other: xr.Dataset | None = None,
    *,
    by: By = None,
    center: bool = True,
    samples: int = 8,
    permutations: int = PERMUTATIONS,
    seed: int = 0,
) -> xr.Dataset:
    """The first paper's Table 2: how alike samples of one group are, and samples of different groups.

    Over `metric` (``update``, ``end_to_end`` and the scalar baselines): `within`, `between` and `gap`
    from disjoint halves, with jackknife intervals; the permutation `p_value`; and the group × group
    `matrix`. Over `layer`, for updates: `layer_gap` and `layer_p_value`, Holm-corrected. `smallest_p`
    is the least that the test could give. For tokens that tell groups apart, see `centroid_tokens`.

    Args:
        run: A run with states. KL is included if ``"vocabulary"`` was kept.
        other: A second run of the same model. The two are then the groups, to detect a shift in the data.
        by: The groups within one run; see `aggregate`.
        center: See `aggregate`.
        samples: Into how many equal, disjoint samples the test splits each group; at least 8.
        permutations: Of the samples' labels.
        seed: For the splits and the test.

    Example:
        >>> found = tlt.similarity(run, by="subject")
        >>> gap = float(found.gap.sel(metric="update"))
    """
    check_count("samples", samples, 8)
    check_count("permutations", permutations)
    runs = with_states([run] if other is None else [run, other], center)
    groups = _groups(runs, by, samples)
    for own in runs:
        require_independent(parents_of(own), "similarity")
    # A stream of its own, or groups that the user drew with the same seed would not be independent of the splits.
    rng = np.random.default_rng(seed).spawn(1)[0]
    n_groups, smallest = len(groups.names), int(groups.sizes.min())
    # Labels are exchangeable only between samples of one size, so larger groups have prompts to spare.
    n_blocks, per_sample = min(BLOCKS, smallest // 2), smallest // samples
    block, sample = np.empty((2, len(groups.index)), int)
    for g, members in enumerate(groups.members()):
        turn = np.arange(len(members))
        block[rng.permutation(members)] = (g * 2 + turn % 2) * n_blocks + turn // 2 % n_blocks
        sample[rng.permutation(members)] = np.where(turn < per_sample * samples, g * samples + turn % samples, -1)
    blocks, tested = (_cell_sums(runs, center, cell) for cell in (block, sample))
    metrics, n_updates = ["update", *list(blocks)[1:]], runs[0].sizes["layer"] - 1

    halves = {name: total.reshape(n_groups, 2, n_blocks, *total.shape[1:]) for name, total in blocks.items()}
    whole = {name: total.sum(2) for name, total in halves.items()}
    matrix = _half_matrix(whole)
    leave_one_out = ({name: whole[name] - halves[name][:, :, b] for name in whole} for b in range(n_blocks))
    estimate, replicates = _contrast(matrix), np.stack([_contrast(_half_matrix(part)) for part in leave_one_out])
    margin = stats.t.ppf(0.975, n_blocks - 1) * np.sqrt((n_blocks - 1) * replicates.var(0))
    bounded = np.stack([estimate, estimate - margin, estimate + margin], 1)
    bounded[:2] = bounded[:2].clip(-1, 1)
    p_value = _test(_cosines(tested, tested), samples, permutations, rng)
    if undefined := [name for name, gap in zip(metrics, estimate[2], strict=False) if np.isnan(gap)]:
        warn(f"The similarity of {listing(undefined)} is undefined (NaN), since a group's mean is zero.")

    m = len(metrics)
    variables: Variables = {}
    for name, values in zip(("within", "between", "gap"), bounded, strict=True):
        variables |= with_bounds(name, ("metric",), values[:, :m])
    variables |= with_bounds("layer_gap", ("layer",), from_layer_zero(bounded[2, :, m:]))
    n_splits = lgamma(n_groups * samples + 1) - n_groups * lgamma(samples + 1) - lgamma(n_groups + 1)
    centroid = whole["update"].sum(1) / groups.sizes[:, None, None]
    variables |= {
        "p_value": (("metric",), p_value[:m]),
        "layer_p_value": (("layer",), np.r_[np.nan, _holm(p_value[m:])]),
        "smallest_p": ((), np.array(max(1 / (permutations + 1), np.exp(-n_splits)))),
        "matrix": (("metric", "group", "other_group"), matrix[:m]),
        "centroid": (("group", "layer", "axis"), from_layer_zero(centroid)),
        "n_prompts": (("group",), groups.sizes),
        "n_tested": ((), np.array(per_sample * samples)),
    }
    coords = {"metric": objects(metrics), "other_group": groups.names, "layer": np.arange(n_updates + 1)}
    settings = {"center": int(center), "samples": samples, "permutations": permutations, "seed": seed}
    attrs = provenance("similarity", runs[0], basis=runs[0]["basis"].values[0], **settings)
    return with_variables(
        xr.Dataset(coords=groups.coords({*variables, *coords, "axis"}) | coords, attrs=attrs), variables
    )


def _groups(runs: list[xr.Dataset], by: By, samples: int) -> Groups:
    if (len(runs) == 2) == (by is not None):
        raise TrajectoryError("Give the groups either as by= or as a second run.")
    if by is None:
        for run in runs:
            Groups.to_pool(run, None)
        if shared := set(runs[0]["prompt_hash"].values).intersection(runs[1]["prompt_hash"].values):
            warn(f"The runs share {len(shared)} prompt(s), but this tests independent samples. Use compare for pairs.")
        groups = Groups(np.repeat([0, 1], [run.sizes["prompt"] for run in runs]), objects(["first", "second"]), {})
    else:
        groups = Groups.to_pool(runs[0], by)
    if len(groups.names) < 2:
        raise TrajectoryError(f"Similarity needs two groups or more, but all prompts are {groups.names[0]!r}.")
    if len(small := groups.names[groups.sizes < samples]):
        raise TrajectoryError(f"Each group needs at least {samples} prompts, but these have fewer: {listing(small)}.")
    return groups


def _cell_sums(runs: list[xr.Dataset], center: bool, cell: Array) -> dict[str, Array]:
    """For each metric the sums over (cell, layer, axis); a curve is one vector, so its `layer` has size 1."""
    _, n_layers, n_axes = runs[0]["state"].shape
    names = {name: stored for name, stored in baseline_names(runs[0], center).items() if stored in runs[-1]}
    sums = {"update": Sums.empty(cell.max() + 1, n_layers - 1, n_axes + 1)}
    sums |= {name: Sums.empty(cell.max() + 1, 1, n_layers) for name in names}
    for run, cells in zip(runs, np.split(cell, [runs[0].sizes["prompt"]]), strict=False):
        for rows, update in updates(run, center):
            sums["update"].add(cells[rows], update)
        for name, stored in names.items():
            sums[name].add(cells, np.nan_to_num(run[stored].values)[:, None])  # layer 0 has no change, and adds nothing
    totals = {name: item.total for name, item in sums.items()}
    return {"update": totals["update"], "end_to_end": totals["update"].sum(1, keepdims=True)} | totals


def _cosines(first: dict[str, Array], second: dict[str, Array]) -> Array:
    """Similarities of cells over (metric and then each layer of the updates, cell, cell)."""
    by_layer = {}
    for name in first:
        a, b = (ratio(x, np.sqrt(squares(x))[..., None]).transpose(1, 0, 2) for x in (first[name], second[name]))
        by_layer[name] = a @ b.transpose(0, 2, 1)
    return np.concatenate([np.stack([nanmean(values) for values in by_layer.values()]), by_layer["update"]])


def _half_matrix(halves: dict[str, Array]) -> Array:
    """Each group's one half against each group's other half."""
    first, second = ({name: total[:, half] for name, total in halves.items()} for half in (0, 1))
    matrix = _cosines(first, second)
    return (matrix + matrix.transpose(0, 2, 1)) / 2


def _contrast(matrix: Array) -> Array:
    same = np.eye(matrix.shape[1], dtype=bool)
    within, between = matrix[:, same].mean(1), matrix[:, ~same].mean(1)
    return np.stack([within, between, within - between])


def _test(matrix: Array, samples: int, permutations: int, rng: np.random.Generator) -> Array:
    """One-sided p-values. The total is fixed, so the gap rises and falls with the mean within groups."""
    n = matrix.shape[1]
    first, second = np.nonzero(np.triu(np.arange(n)[:, None] // samples == np.arange(n) // samples, 1))
    defined = ~np.isnan(matrix).any((1, 2))
    cells = np.nan_to_num(matrix - matrix.mean((1, 2), keepdims=True)).transpose(1, 2, 0).copy()

    def within(order: Array, axis: int) -> Array:
        order = order[..., 0, :]  # every metric gets the same permutation
        mean: Array = cells[order[..., first], order[..., second]].mean(-2)
        return mean

    batch = max(1, (1 << 21) // (len(first) * len(matrix)))
    test = stats.permutation_test(
        [np.tile(np.arange(n), (len(matrix), 1))],
        within,
        permutation_type="pairings",
        n_resamples=permutations,
        batch=batch,
        alternative="greater",
        axis=-1,
        rng=rng,
    )
    return np.where(defined, test.pvalue, np.nan)


def _holm(p_values: Array) -> Array:
    """Holm's correction among the defined values."""
    order = np.argsort(p_values)[: (~np.isnan(p_values)).sum()]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected


SIMILARITY = Kind(
    "similarity",
    rows=("metric",),
    details=(("layer",), ("metric", "group", "other_group")),
    figures=("similarity", "similarity_matrix", "layer_gap"),
)
