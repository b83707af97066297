"""Reading the tensors and labelled arrays that edits take."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..errors import TrajectoryError, listing


def as_numbers(name: str, values: object) -> Tensor:
    """A private copy on the host, in float64. `name` is the argument's."""
    try:
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, float))
    except (TypeError, ValueError, RuntimeError):
        raise TrajectoryError(f"{name}= takes a tensor or an array of numbers, not {type(values).__name__}.") from None
    if not tensor.isfinite().all():
        raise TrajectoryError(f"{name}= holds NaN or infinite values.")
    return tensor.cpu().to(torch.float64, copy=True)


def in_order(name: str, array: xr.DataArray, dim: object) -> xr.DataArray:
    """The array with any labels of a dimension within the activation ascending from 0."""
    if dim not in array.indexes:
        return array
    array = array.sortby(dim)
    if array[dim].values.tolist() != list(range(array.sizes[dim])):
        raise TrajectoryError(
            f"{name}= has the {dim} labels {listing(array[dim].values)}, but needs each number from 0 once. "
            f"Fill in the others with .reindex({dim}=range(width), fill_value=0)."
        )
    return array


def labels_along(name: str, array: xr.DataArray, dim: str) -> list[object]:
    """Those by which a dimension is matched."""
    if dim not in array.indexes or array.indexes[dim].has_duplicates:
        raise TrajectoryError(
            f"{name}= is matched by its {dim} labels. Give each {dim} one of its own, as a coordinate."
        )
    return list(array[dim].values.tolist())
