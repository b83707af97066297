"""The statistics of `sweep`."""

import xarray as xr

from ...results.kind import Kind, with_intervals
from ...results.schema import with_variables
from ...stats.independence import groups_of
from ...stats.intervals import mean_interval, with_bounds
from ...stats.ranks import rank_interval
from ...stats.shares import share_interval
from ..reporting.largest import tell_largest
from .shifts import SHIFT_VARIABLES, marked

BY_EDIT = ("shift", "flipped", "choice_lead")


def sweep_statistics(result: xr.Dataset) -> xr.Dataset:
    """Each edit's mean shift, share of flips and rank."""
    result = result.transpose("prompt", "edit", ...)
    groups = groups_of(result)
    shift = result["shift"].values
    variables = with_bounds("mean_shift", ("edit",), mean_interval(shift, groups))
    variables |= with_bounds("flip_share", ("edit",), share_interval(result["flipped"].values, groups))
    variables |= with_bounds("rank", ("edit",), rank_interval(shift, groups))
    return marked(with_variables(result, variables))


SWEEP = Kind(
    "sweep",
    title="Edits",
    method="Each edit is tried on its own, and compared with the unedited prompt.",
    tell=tell_largest,
    rows=("edit",),
    ranked_by="rank",
    details=(("prompt", "edit"),),
    variables=("edit", "final_metric", *BY_EDIT, *SHIFT_VARIABLES, *with_intervals(["flip_share", "rank"])),
    statistics=sweep_statistics,
    effects=("shift",),
    over={"edit": BY_EDIT},
    evidence=("final_metric", "choice_lead"),
    decided=("shift",),
)
