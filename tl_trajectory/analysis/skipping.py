"""The statistics of `skip_sweep`."""

import numpy as np
import xarray as xr

from ..results.kind import Kind, with_intervals
from ..results.schema import with_variables
from .comparison import borderline, flip_statistics
from .statistics import mean_interval, nanmean, share_interval, with_bounds

MASKS = ("fragile", "critical", "random")


def skip_statistics(result: xr.Dataset) -> xr.Dataset:
    """Table 3's columns for each window."""
    is_borderline = borderline(result["choice_margin"].values)
    flipped, shift = result["flipped"].values, result["choice_shift"].values
    shares = flip_statistics(flipped, shift, is_borderline, ("window",), result.attrs["seed"])
    if "kl" in result:  # the first release measured neither
        unskipped = np.broadcast_to(result["correct"].values[:, None], flipped.shape)
        shares |= with_bounds("accuracy", ("window",), share_interval(result["skipped_correct"].values))
        shares["unskipped_accuracy"] = (("window",), nanmean(unskipped))
        shares |= with_bounds("mean_kl", ("window",), mean_interval(result["kl"].values, result.attrs["seed"]))
    # Selecting one prompt, or joining sweeps, repeats these masks for each prompt.
    masks = {name: result[name].any("prompt") for name in MASKS if name in result and "prompt" in result[name].dims}
    return with_variables(result.assign(masks), {"borderline": (("prompt",), is_borderline)} | shares)


SKIP_SWEEP = Kind(
    "skip_sweep",
    rows=("window",),
    details=(("prompt", "window"),),
    figures=("skip_sweep",),
    variables=(
        *"window fragile critical random flipped choice_shift choice_margin borderline median_choice_shift".split(),
        *with_intervals(["flip_share", "borderline_flip_share", "mean_choice_shift", "accuracy", "mean_kl"]),
        *"skipped_correct unskipped_accuracy".split(),
    ),
    statistics=skip_statistics,
    over={"window": ("flipped", "choice_shift", "skipped_correct", "kl", *MASKS)},
    evidence=("choice_margin",),
    decided=("choice_shift",),
)
