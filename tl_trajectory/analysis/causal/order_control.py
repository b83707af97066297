"""The statistics of `order_control`, and the run of its scores averaged over rotations."""

import numpy as np
import xarray as xr

from ...errors import TrajectoryError
from ...results.kind import Kind, with_intervals
from ...results.provenance import provenance
from ...results.schema import Variables, with_variables
from ...results.selection import require, with_prompt_dimension
from ...results.setups import require_one_setup, with_setup
from ...stats.independence import groups_of
from ...stats.intervals import with_bounds
from ...stats.shares import share_interval
from ..decisions.contest import choice_leads, decision_variables
from ..reporting.largest import tell_peak

AVERAGED = {f"averaged_{name}": name for name in ("score", "embedding_score", "stage_score")}
SHARES = ("same_choice_always", "same_choice_share", "same_regime_always", "same_regime_share", "label_preference")


def order_statistics(result: xr.Dataset) -> xr.Dataset:
    """How often the choice and the regime survive every rotation, and each label's share of the lead by layer."""
    if result.sizes.get("rotation", 0) < 2 or result["rotation"].values[0] != 0:
        raise TrajectoryError("Each rotation is compared with rotation 0. Keep that one, and at least one more.")
    exists = result["choice"].fillna("").values != ""
    groups = groups_of(result)
    variables: Variables = {}
    for name in ("choice", "regime"):
        same = np.where(exists, result[name].values == result[name].values[:, :1], np.nan)[:, 1:]
        always = np.nanmin(same, 1) == 1
        variables[f"{name}_survives"] = (("prompt",), always)
        variables |= with_bounds(f"same_{name}_always", (), share_interval(always, groups))
        variables |= with_bounds(f"same_{name}_share", (), share_interval(np.nanmean(same, 1), groups))
    lead_share = result["lead_share"].transpose("prompt", "layer", "option").values
    variables |= with_bounds("label_preference", ("layer", "option"), share_interval(lead_share, groups))
    return with_variables(result, variables)


def averaged_run(result: xr.Dataset) -> xr.Dataset:
    """A run, still without margins, whose options are the texts under the labels that they have unrotated."""
    result = with_prompt_dimension(require(result, "averaged_score", kind="order_control"))
    require_one_setup(result)
    of_rotations = [name for name in ORDER_CONTROL.variables if name not in AVERAGED]
    names_in_a_run = {old: new for old, new in AVERAGED.items() if old in result}
    run = result.drop_vars(of_rotations, errors="ignore").rename(names_in_a_run)
    run.attrs = {name: value for name, value in provenance("run", result).items() if name not in ("tail", "floor")}
    run.attrs["method"] = "averaged over rotations"
    variables = decision_variables(run, run.attrs["noise"]) | {"final_lead": (("prompt",), choice_leads(run))}
    return with_setup(with_variables(run, variables))


ORDER_CONTROL = Kind(
    "order_control",
    method="Each question is asked with its options in every rotation.",
    tell=tell_peak("same_choice_always", "The share of questions with one choice in all of them", ".0%"),
    details=(("prompt", "rotation"), ("layer", "option")),
    variables=(
        *"rotation choice regime rotated_margin lead_share choice_survives regime_survives".split(),
        *with_intervals(SHARES),
        *AVERAGED,
    ),
    statistics=order_statistics,
    over={"layer": ("lead_share",), "option": ("lead_share",)},
    evidence=("rotated_margin",),
    decided=("lead_share",),
)
