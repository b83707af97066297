"""The statistics of `patch_sweep`."""

import json

import numpy as np
import xarray as xr

from ...results.kind import Kind, with_intervals
from ...results.schema import Array, Variables, along_first_axis, with_variables
from ...stats.intervals import mean_interval, ratio, ratio_interval, with_bounds
from ...stats.ranks import rank_interval

COLUMNS = ("position", "span", "head")
# Beyond these, an audit warns. The error is a share of the exact shifts' size.
LEAST_CORRELATION = 0.9
LARGEST_ERROR = 0.5


def map_dims(result: xr.Dataset) -> tuple[str, ...]:
    """The dimensions of a sweep's map."""
    return ("layer", *(dim for dim in COLUMNS if dim in result.dims))


def patch_statistics(result: xr.Dataset) -> xr.Dataset:
    """Each cell's mean shift, recovery and rank, and any audit. ``attrs["doubts"]`` lists what to distrust."""
    dims = map_dims(result)
    shift = result["shift"].transpose("prompt", *dims).values
    gap = _source_gaps(result)
    recovery = ratio_interval(shift, along_first_axis(gap, shift.ndim))
    counts = (~np.isnan(shift)).sum(0)
    variables: Variables = {"n": (dims, counts)}
    variables |= with_bounds("mean_shift", dims, mean_interval(shift))
    variables |= with_bounds("recovery", dims, recovery)
    variables |= with_bounds("rank", dims, rank_interval(shift))
    variables |= with_bounds("source_gap", (), mean_interval(gap))
    doubts = []
    # A cell that few prompts have may lack a recovery though the gap is clear. The map marks those.
    if not np.isnan(gap).all() and np.isnan(recovery[0][counts == counts.max()]).any():
        doubts.append(
            "Recovery is undefined where the sources do not clearly differ from the prompts: the gap is "
            f"{np.mean(gap):.2g} on average, and its interval holds 0. "
            "Read mean_shift, or use other pairs."
        )
    if "exact_shift" in result:
        correlation, error = _audit(shift, result["exact_shift"].transpose("prompt", *dims).values)
        variables |= {"audit_correlation": ((), np.array(correlation)), "audit_error": ((), np.array(error))}
        if correlation < LEAST_CORRELATION or error > LARGEST_ERROR:
            doubts.append(
                f"The gradient's estimates cannot be trusted here: on the audited cells they correlate with the exact "
                f'shifts at {correlation:.2f}, and err by {error:.0%} of their size. Use method="exact".'
            )
    return with_variables(result, variables).assign_attrs(doubts=json.dumps(doubts))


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


def _audit(estimates: Array, exact: Array) -> tuple[float, float]:
    """The correlation over the audited cells of all prompts, and the root mean square error relative to the shifts'."""
    is_audited = ~np.isnan(exact)
    if not is_audited.any():
        return np.nan, np.nan
    estimated = estimates[is_audited]
    true = exact[is_audited]
    covariance = ((estimated - estimated.mean()) * (true - true.mean())).mean()
    correlation = ratio(covariance, estimated.std() * true.std())
    return float(correlation), float(ratio(np.sum((estimated - true) ** 2), np.sum(true**2)) ** 0.5)


PATCH_SWEEP = Kind(
    "patch_sweep",
    rows=("layer", *COLUMNS),
    ranked_by="rank",
    details=(("prompt",), ("prompt", "layer"), *(("prompt", "layer", dim) for dim in COLUMNS)),
    figures=("patch_map", "top_cells"),
    variables=(
        *"""shift exact_shift final_margin source_margin final_metric source_metric decision_position token n
        audit_correlation audit_error""".split(),
        *with_intervals(["mean_shift", "recovery", "rank", "source_gap"]),
    ),
    statistics=patch_statistics,
    over={"layer": ("shift", "exact_shift")} | dict.fromkeys(COLUMNS, ("shift", "exact_shift", "token")),
    evidence=("final_margin", "source_margin", "final_metric"),
    decided=("shift",),
)
