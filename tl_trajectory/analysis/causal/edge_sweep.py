"""The statistics of `edge_sweep`."""

import json

import numpy as np
import scipy
import xarray as xr

from ...errors import TrajectoryError
from ...results.kind import Kind, with_intervals
from ...results.schema import Array, Variables, with_variables
from ...stats.independence import groups_of
from ...stats.intervals import interval_from_sums, mean_interval, with_bounds
from ..reporting.finding import source_words
from ..reporting.largest import tell_largest
from .patch_sweep import audit
from .shifts import SHIFT_VARIABLES, marked


def edge_means(sums: Array) -> Variables:
    """Each edge's mean shift, from the power sums over prompts."""
    return with_bounds("mean_shift", ("edge",), interval_from_sums(sums))


def edge_statistics(result: xr.Dataset) -> xr.Dataset:
    """Each edge's rank, and any audit."""
    means = result["mean_shift"].values
    variables: Variables = {"rank": (("edge",), scipy.stats.rankdata(-np.abs(means), "min"))}
    doubts: list[str] = []
    if "exact_shift" in result:
        estimates = mean_interval(result["exact_shift"].values, groups_of(result))
        exact = xr.DataArray(estimates, {"edge": result["audited"].values}, ["end", "edge"])
        by_edge = exact.reindex(edge=result["edge"].values).values
        verdict, doubts = audit(means, by_edge[0], 'Check the edges that matter with method="exact" and edges=.')
        variables |= with_bounds("mean_exact_shift", ("edge",), by_edge) | verdict
    return marked(with_variables(result, variables)).assign_attrs(doubts=json.dumps(doubts))


def _require_all_prompts(result: xr.Dataset) -> None:
    if "prompt" in result.coords and result["prompt"].size != result.attrs["n_prompts"]:
        raise TrajectoryError("An edge_sweep has already pooled its prompts. Run it again on those that you want.")


EDGE_SWEEP = Kind(
    "edge_sweep",
    title="Edges",
    method=lambda sweep: f"Each edge in turn carries {source_words(sweep)} in place of the prompt's own activation.",
    tell=tell_largest,
    effects=("shift",),
    rows=("edge",),
    ranked_by="rank",
    details=(("prompt",), ("prompt", "audited")),
    variables=(
        *"edge audited exact_shift final_metric audit_correlation audit_error".split(),
        *SHIFT_VARIABLES,
        *with_intervals(["mean_exact_shift"]),
    ),
    statistics=edge_statistics,
    check=_require_all_prompts,
    over={"edge": with_intervals(["mean_shift"])},
    evidence=("final_metric",),
    decided=("exact_shift",),
)
