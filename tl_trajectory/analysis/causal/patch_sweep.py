"""The statistics of `patch_sweep`."""

import json
from collections.abc import Iterator

import numpy as np
import scipy
import xarray as xr

from ...results.kind import Kind, with_intervals
from ...results.schema import Array, Variables, with_variables
from ...stats.independence import among, groups_of
from ...stats.intervals import cosine, mean_interval, nanmean, ratio, ratio_interval, with_bounds
from ...stats.ranks import rank_interval
from ..reporting.cells import at_cells
from ..reporting.finding import metric_of, source_words
from ..reporting.largest import tell_largest
from .shifts import SHIFT_VARIABLES, floor_of, marked

MEMBERS = ("head", "neuron", "expert", "feature")
COLUMNS = ("position", "span", *MEMBERS)
METHODS = {"gradient": ", by the gradient", "integrated": ", by integrated gradients"}
N_TOP = 20
MOST_RANKED = 2500
NUMBERS_AT_ONCE = 1 << 17
# Beyond these, an audit warns. The error is a share of the exact shifts' size.
LEAST_CORRELATION = 0.9
LARGEST_ERROR = 0.5


def map_dims(result: xr.Dataset) -> tuple[str, ...]:
    return ("layer", *(dim for dim in COLUMNS if dim in result.dims))


def largest_cells(shifts: Array, count: int) -> Array:
    """Whether each cell is among those of largest mean over the first axis."""
    sizes = np.nan_to_num(np.abs(nanmean(shifts)))
    is_largest = np.zeros(sizes.shape, bool)
    is_largest.flat[np.argsort(-sizes, None, stable=True)[:count]] = True
    return is_largest & (sizes > 0)


def _in_blocks(values: xr.DataArray) -> Iterator[Array]:
    """A map over (prompt, cell), a few cells at a time, so that a large one stays on disk."""
    width = max(1, NUMBERS_AT_ONCE // values.sizes["prompt"])
    for layer in range(values.sizes["layer"]):
        of_layer = values.variable.isel(layer=layer).values.reshape(values.sizes["prompt"], -1)
        for start in range(0, of_layer.shape[1], width):
            yield of_layer[:, start : start + width].astype(float)


def _at(values: xr.DataArray, is_chosen: Array) -> Array:
    """Some cells of a map, over (prompt, cell)."""
    return at_cells(values, dict(zip(map(str, values.dims[1:]), np.nonzero(is_chosen), strict=True)))


def map_ranks(shift: xr.DataArray, mean: Array, groups: Array | None) -> Array:
    """In a large map only the largest cells get an interval, from comparisons with a few thousand that come next."""
    is_compared = largest_cells(mean[None], MOST_RANKED) if mean.size > MOST_RANKED else np.ones(mean.shape, bool)
    ranks = np.full((3, *mean.shape), np.nan)
    last = MOST_RANKED / 10 if mean.size > MOST_RANKED else np.inf
    ranks[:, is_compared] = rank_interval(_at(shift, is_compared), groups, last)
    if mean.size > MOST_RANKED:
        ranks[0] = scipy.stats.rankdata(-np.abs(mean), "min", nan_policy="omit").reshape(mean.shape)
        ranks[2, ranks[2] > 0.9 * is_compared.sum()] = np.nanmax(ranks[0])
    return ranks


def _confirmed(result: xr.Dataset, dims: tuple[str, ...], groups: Array | None) -> Variables:
    """The mean over the other prompts of the cells that are largest in those that choose."""
    chooses = result["chooses"].values.astype(bool)
    chosen_means = np.concatenate([nanmean(block[chooses]) for block in _in_blocks(result["shift"])])
    shape = [result.sizes[dim] for dim in dims]
    is_top = largest_cells(chosen_means[None], result.attrs["audit"] or N_TOP).reshape(shape)
    confirmed = np.full((3, *is_top.shape), np.nan)
    estimates = _at(result["shift"], is_top)[~chooses]
    exact = _at(result.get("exact_shift", result["shift"]), is_top)[~chooses]
    values = np.where(np.isnan(exact) & (estimates == 0), 0, exact)  # a cell that changes nothing needs no pass
    confirmed[:, is_top] = np.where(np.isnan(values).any(0), np.nan, mean_interval(values, among(groups, ~chooses)))
    return with_bounds("confirmed_shift", dims, confirmed)


def patch_statistics(result: xr.Dataset) -> xr.Dataset:
    """Each cell's mean shift, recovery and rank, and any audit. ``attrs["doubts"]`` lists what to distrust."""
    dims = map_dims(result)
    if result["shift"].dims != ("prompt", *dims):  # only then, since it would read a large map from disk
        result = result.transpose("prompt", *dims, ...)
    groups = groups_of(result)
    gap = _source_gaps(result)
    mean_gap = mean_interval(gap, groups)
    divisor = gap[:, None] * (abs(mean_gap[0]) > floor_of(result))
    parts = [
        np.vstack([mean_interval(block, groups), ratio_interval(block, divisor, groups), (~np.isnan(block)).sum(0)])
        for block in _in_blocks(result["shift"])
    ]
    mean, recovery, (counts,) = np.split(np.concatenate(parts, 1).reshape(7, *result["shift"].shape[1:]), [3, 6])
    variables: Variables = {"n": (dims, counts.astype(int))}
    variables |= with_bounds("mean_shift", dims, mean)
    variables |= with_bounds("recovery", dims, recovery)
    variables |= with_bounds("rank", dims, map_ranks(result["shift"], mean[0], groups))
    variables |= _confirmed(result, dims, groups) if "chooses" in result else {}
    variables |= with_bounds("source_gap", (), mean_gap)
    doubts = []
    # A cell that few prompts have may lack a recovery though the gap is clear. The map marks those.
    if not np.isnan(gap).all() and np.isnan(recovery[0][counts == counts.max()]).any():
        doubts.append(
            "Recovery is undefined where the sources do not clearly differ from the prompts: the gap is "
            f"{np.mean(gap):.2g} on average, and its interval holds 0. "
            "Read mean_shift, or use other pairs."
        )
    if "exact_shift" in result:
        blocks = zip(_in_blocks(result["shift"]), _in_blocks(result["exact_shift"]), strict=True)
        pairs = np.concatenate([np.stack(pair)[:, ~np.isnan(pair[1])] for pair in blocks], 1)
        may_integrate = result.attrs["method"] == "gradient" and dims[-1] not in ("neuron", "feature")
        verdict, distrust = audit(
            pairs[0], pairs[1], 'Use method="integrated" or "exact".' if may_integrate else 'Use method="exact".'
        )
        variables |= verdict
        doubts += distrust
    return marked(with_variables(result, variables)).assign_attrs(doubts=json.dumps(doubts))


def _source_gaps(result: xr.Dataset) -> Array:
    """Each source's metric minus its prompt's; 0 where rounding could explain that."""
    metric = result.attrs["metric"]
    own, source = (
        result[f"{whose}_{'margin' if metric == 'margin' else 'metric'}"].values for whose in ("final", "source")
    )
    noise = result.attrs["noise"]  # of logits
    if metric == "kl":
        noise = noise**2
    elif metric not in ("margin", "log_probability"):
        noise = noise * np.maximum(np.abs(own), np.abs(source))
    return np.where(np.abs(source - own) <= noise, 0, source - own)


def audit(estimates: Array, exact: Array, remedy: str) -> tuple[Variables, list[str]]:
    """Over the audited cells: the correlation, the relative root mean square error, and any doubt."""
    estimated = estimates[~np.isnan(exact)]
    true = exact[~np.isnan(exact)]
    deviations = np.stack([estimated - nanmean(estimated), true - nanmean(true)])
    correlation = cosine(*deviations)
    error = ratio(np.sum((estimated - true) ** 2), np.sum(true**2)) ** 0.5
    doubt = (
        "The gradient's estimates cannot be trusted here: where they are audited, they correlate with the exact "
        f"shifts at {correlation:.2f}, and err by {error:.0%} of their size. {remedy}"
    )
    variables: Variables = {"audit_correlation": ((), np.array(correlation)), "audit_error": ((), np.array(error))}
    return variables, [doubt] if correlation < LEAST_CORRELATION or error > LARGEST_ERROR else []


def map_title(sweep: xr.Dataset) -> str:
    """What a map patches, and how."""
    component = sweep.attrs["component"]
    if component == "knockout":
        return "Attention knockout"
    part = "features" if component.startswith("Features") else component.replace("_", " ").replace("mlp", "MLP")
    return f"{'Paths from' if sweep.attrs['receivers'] else 'Patching'} {part}{METHODS.get(sweep.attrs['method'], '')}"


def _title(sweep: xr.Dataset) -> str:
    column = next((dim for dim in COLUMNS if dim in sweep.coords), "layer")
    source = "" if sweep.attrs["component"] == "knockout" else f", with {source_words(sweep)}"
    metric = "" if sweep.attrs["metric"] == "margin" else f", in {metric_of(sweep)}"
    return f"{map_title(sweep)}, by {column}{source}{metric}"


def _method(sweep: xr.Dataset) -> str:
    positions = sweep.attrs["positions"]
    where = {"'all'": "", "'decision'": " at the token where the answer is read"}.get(positions, f" at {positions}")
    done = f"replaces one activation{where} with {source_words(sweep)}"
    if sweep.attrs["component"] == "knockout":
        done = f"keeps the tokens{where} from attending to those of its column"
    receivers = f" The change reaches only {sweep.attrs['receivers']}." if sweep.attrs["receivers"] else ""
    return f"Each cell {done}, and measures the shift of {metric_of(sweep)}.{receivers}"


PATCH_SWEEP = Kind(
    "patch_sweep",
    title=_title,
    method=_method,
    tell=tell_largest,
    rows=("layer", *COLUMNS),
    ranked_by="rank",
    details=(("prompt",), ("prompt", "layer"), *(("prompt", "layer", dim) for dim in COLUMNS[:3])),
    variables=(
        *"""shift exact_shift final_margin source_margin final_metric source_metric decision_position token n chooses
        audit_correlation audit_error""".split(),
        *SHIFT_VARIABLES,
        *with_intervals(["recovery", "rank", "source_gap", "confirmed_shift"]),
    ),
    statistics=patch_statistics,
    effects=("shift",),
    over={"layer": ("shift", "exact_shift")} | dict.fromkeys(COLUMNS, ("shift", "exact_shift", "token")),
    evidence=("final_margin", "source_margin", "final_metric"),
    decided=("shift",),
)
