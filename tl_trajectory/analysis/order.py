"""The statistics of `order_control`."""

import numpy as np
import xarray as xr

from ..errors import TrajectoryError
from ..results.kind import Kind, with_intervals
from ..results.schema import Variables, with_variables
from .statistics import mean_interval, share_interval, with_bounds

SHARES = ("same_choice_always", "same_choice_share", "same_regime_always", "same_regime_share", "label_preference")


def order_statistics(result: xr.Dataset) -> xr.Dataset:
    """How often the choice and the regime survive every rotation, and each label's share of the lead by layer."""
    if result.sizes.get("rotation", 0) < 2 or result["rotation"].values[0] != 0:
        raise TrajectoryError("Each rotation is compared with rotation 0. Keep that one, and at least one more.")
    exists, seed = result["choice"].fillna("").values != "", result.attrs["seed"]
    variables: Variables = {}
    for name in ("choice", "regime"):
        same = np.where(exists, result[name].values == result[name].values[:, :1], np.nan)[:, 1:]
        always = np.nanmin(same, 1) == 1
        variables[f"{name}_survives"] = (("prompt",), always)
        variables |= with_bounds(f"same_{name}_always", (), share_interval(always))
        variables |= with_bounds(f"same_{name}_share", (), mean_interval(np.nanmean(same, 1), seed))
    lead_share = result["lead_share"].transpose("prompt", "layer", "option").values
    variables |= with_bounds("label_preference", ("layer", "option"), mean_interval(lead_share, seed))
    return with_variables(result, variables)


ORDER_CONTROL = Kind(
    "order_control",
    details=(("prompt", "rotation"), ("layer", "option")),
    figures=("label_preference",),
    variables=(
        *"rotation choice regime rotated_margin lead_share choice_survives regime_survives".split(),
        *with_intervals(SHARES),
    ),
    statistics=order_statistics,
    over={"layer": ("lead_share",), "option": ("lead_share",)},
    evidence=("rotated_margin",),
    decided=("lead_share",),
)
