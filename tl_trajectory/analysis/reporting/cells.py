"""The cells of a sweep, or the edges of a circuit, each with its value for every prompt."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from ...results.schema import Array
from ...stats.independence import groups_of
from ...stats.intervals import mean_interval, nanmean
from ..catalog import kind_of
from ..causal.patch_sweep import MEMBERS

ENDS = ("", "_low", "_high")


@dataclass(frozen=True)
class Cells:
    """Some cells, from the largest mean to the smallest.

    Attributes:
        places: Each one's index along each dimension.
        estimate: Its mean and interval, over (3, cell).
        values: Over (prompt, cell); NaN where the result keeps none.
        n_all: How many there are, these included.
    """

    names: list[str]
    places: dict[str, Array]
    estimate: Array
    values: Array
    n_all: int


def cells_of(result: xr.Dataset, most: int) -> Cells | None:
    """The largest cells of a result whose statistics are current; None if it has none."""
    if "prompt" not in result.dims:
        return None
    if "edge" in result.dims:
        return _edges(result, most)
    name = next((name for name in kind_of(result).effects if name in result), None)
    if name is None:
        return None
    effects = result[name].transpose("prompt", ...)
    dims = list(map(str, effects.dims[1:]))
    n_prompts = effects.sizes["prompt"]

    def row(index: int) -> Array:  # one at a time, since a large map stays on disk
        return np.asarray(effects.isel({dims[0]: index}).values.reshape(n_prompts, -1), float)

    means = np.stack([nanmean(row(index)) for index in range(effects.shape[1])])
    largest = _largest(means.ravel(), most)
    rows, columns = np.unravel_index(largest, means.shape)
    values = np.empty((n_prompts, len(largest)))
    for index in np.unique(rows):
        values[:, rows == index] = row(index)[:, columns[rows == index]]
    places = dict(zip(dims, np.unravel_index(largest, effects.shape[1:]), strict=True))
    labels = zip(*(result[dim].values[indices] for dim, indices in places.items()), strict=True)
    names = [_name(dict(zip(dims, own, strict=True)), result.attrs.get("width", 1)) for own in labels]
    return Cells(names, places, mean_interval(values, groups_of(result)), values, int((~np.isnan(means)).sum()))


def _largest(means: Array, most: int) -> Array:
    return np.argsort(-np.abs(means), kind="stable")[: min(most, int((~np.isnan(means)).sum()))]


def _name(labels: dict[str, object], width: int) -> str:
    (dim, first), *others = labels.items()
    if dim == "edit":
        return str(first)
    is_window = width > 1 and isinstance(first, np.integer)
    depth = f"layers {first}–{int(str(first)) + width - 1}" if is_window else f"layer {first}"
    if others and others[0][0] in MEMBERS and not is_window:
        return f"{others[0][0]} {first}.{others[0][1]}"
    return ", ".join([depth, *(f"{dim} {label:g}" if dim == "dose" else f"{dim} {label}" for dim, label in others)])


def _edges(result: xr.Dataset, most: int) -> Cells:
    means = result["mean_shift"].where(result.get("kept", True)).values
    largest = _largest(means, most)
    names = result["edge"].values[largest]
    estimate = np.stack([result[f"mean_shift{end}"].values[largest] for end in ENDS])
    values = np.full((result.sizes["prompt"], len(names)), np.nan)
    for name, dim in (("shift", "kept_edge"), ("exact_shift", "audited")):
        if name in result:
            values = result[name].reindex({dim: names}).transpose("prompt", dim).values
    return Cells(names.tolist(), {"edge": largest}, estimate, values, int((~np.isnan(means)).sum()))
