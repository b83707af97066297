"""The comparisons on which the other tests rest can fail."""

import numpy as np
import pytest
import xarray as xr
from oracle import close, same_numbers


def test_nan_alone_is_no_agreement():
    some, none = ("prompt", [1.0, np.nan]), ("prompt", [np.nan, np.nan])
    close(some[1], some[1])
    with pytest.raises(AssertionError, match="no number"):
        close(none[1], none[1])

    without_interval = xr.Dataset({"shift": some, "shift_low": none})
    same_numbers(without_interval, without_interval)
    for result in (without_interval.assign(margin=none), without_interval[["shift_low"]]):
        with pytest.raises(AssertionError, match="no number"):
            same_numbers(result, result)
