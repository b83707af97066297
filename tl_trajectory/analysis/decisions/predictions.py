"""Telling predictions apart. Tokens that hold part of a character all print as �, so their ids decide."""

import xarray as xr

from ...results.schema import Array


def predictions_of(run: xr.Dataset, *others: xr.Dataset) -> Array:
    """For each row, a value that is equal where the prediction is, in this run and in the `others`."""
    texts: Array = run["prediction"].values
    if not all("prediction_id" in each for each in (run, *others)):
        return texts
    return texts + "/" + run["prediction_id"].values.astype(str).astype(object)
