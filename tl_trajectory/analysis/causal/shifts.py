"""What the statistics of all sweeps share: a mean shift is clear only beyond chance and beyond rounding."""

import numpy as np
import xarray as xr

from ...results.kind import with_intervals
from ...results.record import Record
from ...results.schema import Array
from ...stats.intervals import bounds

SHIFT_VARIABLES = (*with_intervals(["mean_shift"]), "is_clear")


def floor_of(result: xr.Dataset) -> float:
    """The mean shift that rounding alone can give."""
    return float(Record(result).rounding_floor)


def is_clear(estimate: Array, floor: float) -> Array:
    """Whether the intervals of (estimate, low, high) lie beyond the floor. Without an interval nothing does."""
    return np.asarray((estimate[1] > floor) | (estimate[2] < -floor))


def is_doubtful(estimate: Array, floor: float) -> Array:
    """What a figure marks: all that is not clear, but without an interval only what lies within the floor."""
    return np.where(np.isnan(estimate[1]), np.abs(estimate[0]) <= floor, ~is_clear(estimate, floor))


def beyond(mean: Array, floor: float) -> Array:
    """What rounding leaves of a mean. A test of that against 0 agrees with `is_clear`."""
    return np.asarray(mean - np.clip(mean, -floor, floor))


def marked(result: xr.Dataset) -> xr.Dataset:
    """A result with `is_clear` beside its `mean_shift`."""
    is_beyond = is_clear(bounds(result, "mean_shift"), floor_of(result))
    return result.assign(is_clear=(result["mean_shift"].dims, is_beyond))
