"""The statistics of `skip_sweep`."""

import xarray as xr

from ..results.kind import Kind, with_intervals
from ..results.schema import with_variables
from .comparison import borderline, flip_statistics

MASKS = ("fragile", "critical", "random")


def skip_statistics(result: xr.Dataset) -> xr.Dataset:
    """Table 3's columns for each window."""
    is_borderline = borderline(result["choice_margin"].values)
    flipped, shift = result["flipped"].values, result["choice_shift"].values
    shares = flip_statistics(flipped, shift, is_borderline, ("window",), result.attrs["seed"])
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
        *with_intervals(["flip_share", "borderline_flip_share", "mean_choice_shift"]),
    ),
    statistics=skip_statistics,
    over={"window": ("flipped", "choice_shift", *MASKS)},
    evidence=("choice_margin",),
    decided=("choice_shift",),
)
