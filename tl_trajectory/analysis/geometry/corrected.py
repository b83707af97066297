"""Coherence and angles between centroids without each prompt's product with itself, which biases the paper's values.

Two passes over the states give the estimates and their jackknife. Prompts that are not independent count as one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ...results.schema import Array, along_first_axis
from ...stats.groups import Groups
from ...stats.independence import count, group_numbers
from ...stats.intervals import ratio, root, t_quantile
from .states import Sums, from_layer_zero, squares, updates

STEADYING = 0.1  # of the prompts' own products, which keeps the ratio finite where the centroid is all noise
NUMBERS_AT_ONCE = 1 << 19


class Corrected(NamedTuple):
    """Each is (value, low, high) over (group, layer), or over (group, start, end).

    Attributes:
        rotations_without: For each group, the rotation without each prompt, over (prompt, layer). Its keys are
            "rotation", which is the paper's, and "corrected_rotation".
    """

    coherence: Array
    rotation: Array
    span_cosine: Array
    rotations_without: dict[str, list[Array]]


class Units(NamedTuple):
    """Some sets of prompts: the sums of their updates and of their unit updates, and how many are not zero."""

    group: Array
    total: Array
    direction: Array
    n_moving: Array

    def own_products(self) -> Array:
        """With itself: update · direction, update · update and count², over (unit, 3, layer)."""
        return np.stack([np.vecdot(self.total, self.direction), squares(self.total), self.n_moving**2], 1)


def _units_of_rows(run: xr.Dataset, group: Array, center: bool) -> Iterator[Units]:
    for rows, update in updates(run, center):
        size = np.sqrt(squares(update))
        yield Units(group[rows], update, update / np.where(size > 0, size, 1)[..., None], (size > 0).astype(float))


def summed(run: xr.Dataset, cell: Array, center: bool) -> Units:
    """The prompts of each cell as one unit. `cell` numbers them from 0, without gaps."""
    n_cells = count(cell)
    _, n_layers, n_axes = run["state"].shape
    totals = Sums(n_cells, n_layers - 1, n_axes + 1)
    directions = Sums(n_cells, n_layers - 1, n_axes + 1)
    counts = Sums(n_cells, n_layers - 1)
    for chunk in _units_of_rows(run, cell, center):
        totals.add(chunk.group, chunk.total)
        directions.add(chunk.group, chunk.direction)
        counts.add(chunk.group, chunk.n_moving)
    return Units(np.arange(n_cells), totals.total, directions.total, counts.total)


def units_of(run: xr.Dataset, groups: Groups) -> Array:
    """A number for each prompt, which it shares with those of its group that it is not independent of."""
    return np.asarray(pd.factorize(group_numbers(run) * len(groups.names) + groups.index)[0])


def _whole_units(run: xr.Dataset, unit: Array) -> Iterator[tuple[Array, Array, xr.Dataset]]:
    """A few units at a time: their rows, each row's place among these units, and those rows' states."""
    states = run[["state", "mean_logit"]]
    _, n_layers, n_axes = run["state"].shape
    batch = unit // max(1, NUMBERS_AT_ONCE // (n_layers * n_axes))
    for rows in pd.Series(batch).groupby(batch).indices.values():
        yield rows, unit[rows] - unit[rows].min(), states.isel(prompt=rows)


def _units(run: xr.Dataset, groups: Groups, center: bool) -> Iterator[Units]:
    unit = units_of(run, groups)
    if count(unit) == len(unit):
        yield from _units_of_rows(run, groups.index, center)
        return
    for rows, place, states in _whole_units(run, unit):
        _, first_rows = np.unique(place, return_index=True)
        yield summed(states, place, center)._replace(group=groups.index[rows[first_rows]])


def with_own_unit(run: xr.Dataset, unit: Array, center: bool) -> Array:
    """Each update's product with the sum of its unit's, over (prompt, layer)."""
    n_prompts, n_layers, n_axes = run["state"].shape
    products = np.empty((n_prompts, n_layers - 1))
    for rows, place, states in _whole_units(run, unit):
        totals = Sums(count(place), n_layers - 1, n_axes + 1)
        for chunk, update in updates(states, center):
            totals.add(place[chunk], update)
        for chunk, update in updates(states, center):
            products[rows[chunk]] = np.vecdot(update, totals.total[place[chunk]])
    return products


def _coherence(across: Array, with_itself: Array) -> Array:
    """−log(1 − coherence²), from the products between prompts and those of each with itself."""
    agreement, energy, n_pairs = np.moveaxis(across, 1, 0)
    steadied_agreement = agreement.clip(0) + STEADYING * with_itself[:, 0]
    steadied_energy = energy.clip(0) + STEADYING * with_itself[:, 1]
    inverse_size = ratio(steadied_agreement, steadied_energy)
    return np.asarray(-np.log1p(-np.minimum(ratio(agreement, n_pairs) * inverse_size, 1 - 1e-12)))


def _neighbours(gram: Array) -> Array:
    """The cosines of successive centroids, from their products over (group, layer, layer)."""
    lengths = root(np.diagonal(gram, 0, 1, 2))
    return np.asarray(np.diagonal(gram, 1, 1, 2) / (lengths[:, 1:] * lengths[:, :-1]))


def _spans(gram: Array) -> Array:
    """The cosine of each span's centroid with the whole path's, over (group, start, end)."""
    of_paths = np.pad(gram.cumsum(1).cumsum(2), ((0, 0), (1, 0), (1, 0)))
    energy = np.diagonal(of_paths, 0, 1, 2)
    span_energy = energy[:, None] + energy[:, :, None] - 2 * of_paths
    with_whole = of_paths[:, None, :, -1] - of_paths[:, :, None, -1]
    n_moving = np.pad((np.diagonal(gram, 0, 1, 2) != 0).cumsum(1), ((0, 0), (1, 0)))
    is_span = n_moving[:, None] > n_moving[:, :, None]
    return np.where(is_span, with_whole / (root(span_energy) * root(energy[:, -1, None, None])), np.nan)


class _Jackknife:
    """Collects each group's estimates without one prompt, in flat memory."""

    def __init__(self, estimate: Array) -> None:
        self.estimate = estimate
        self.moments = Sums(len(estimate), 2, *estimate.shape[1:])

    def add(self, group: Array, left_out: Array) -> None:
        change = left_out - self.estimate[group]
        self.moments.add(group, np.stack([change, change**2], 1))

    def interval(self) -> Array:
        """(value, low, high); unbounded where the estimate cannot do without some prompt."""
        degrees = along_first_axis(self.moments.count - 1, self.estimate.ndim)
        mean, mean_square = np.moveaxis(self.moments.mean, 1, 0)
        half_width = t_quantile(degrees) * np.sqrt(degrees * (mean_square - mean**2).clip(0))
        half_width[np.isnan(half_width)] = np.inf
        return np.stack([self.estimate, self.estimate - half_width, self.estimate + half_width])


def corrected_geometry(run: xr.Dataset, groups: Groups, center: bool, whole: Units) -> Corrected:
    """`whole` has each group's sums, as `summed` gives them."""
    _, total, direction, n_moving = whole
    n_groups, n_updates, _ = total.shape
    own_products = Sums(n_groups, 3, n_updates)
    own_grams = Sums(n_groups, n_updates, n_updates)
    for units in _units(run, groups, center):
        own_products.add(units.group, units.own_products())
        own_grams.add(units.group, units.total @ units.total.mT)
    across = whole.own_products() - own_products.total
    whole_gram = total @ total.mT
    gram = np.where(own_grams.count[:, None, None] > 1, whole_gram - own_grams.total, np.nan)
    coherence = _Jackknife(_coherence(across, own_products.total))
    neighbours = _Jackknife(_neighbours(gram))
    spans = _Jackknife(_spans(gram))
    cosines: dict[str, list[Array]] = {"rotation": [], "corrected_rotation": []}
    owners = []
    for units in _units(run, groups, center):
        group = units.group
        with_itself = units.own_products()
        own_gram = units.total @ units.total.mT
        with_total = units.total @ total[group].mT
        with_total = with_total + with_total.mT
        mixed = np.vecdot(units.total, direction[group]) + np.vecdot(units.direction, total[group])
        with_all = np.stack([mixed, np.diagonal(with_total, 0, 1, 2), 2 * units.n_moving * n_moving[group]], 1)
        across_without = across[group] - with_all + 2 * with_itself
        coherence.add(group, _coherence(across_without, own_products.total[group] - with_itself))
        gram_without = np.where(own_grams.count[group, None, None] > 2, gram[group] - with_total + 2 * own_gram, np.nan)
        neighbours_without = _neighbours(gram_without)
        neighbours.add(group, neighbours_without)
        spans.add(group, _spans(gram_without))
        cosines["rotation"].append(_neighbours(whole_gram[group] - with_total + own_gram))
        # A centroid that vanishes without one prompt could point anywhere, so it counts as a right angle.
        cosines["corrected_rotation"].append(np.nan_to_num(neighbours_without))
        owners.append(group)
    without = {name: from_layer_zero(_degrees(np.concatenate(parts)), 2) for name, parts in cosines.items()}
    owner = np.concatenate(owners)
    return Corrected(
        np.stack([from_layer_zero(np.sqrt(-np.expm1(-end.clip(0)))) for end in coherence.interval()]),
        np.stack([from_layer_zero(_degrees(end), 2) for end in neighbours.interval()[[0, 2, 1]]]),
        spans.interval().clip(-1, 1),
        {name: [angles[owner == group] for group in range(n_groups)] for name, angles in without.items()},
    )


def _degrees(cosines: Array) -> Array:
    return np.asarray(np.degrees(np.arccos(cosines.clip(-1, 1))))
