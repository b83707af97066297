"""How far apart groups are, in ways that do not depend on their sizes or on a metric's scale."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...results.schema import Array
from ...stats.groups import Groups
from ...stats.intervals import jackknife_parts, ratio, root, t_quantile
from ...stats.shares import wilson
from .states import squares

# Gives the rows of some prompts, and their vectors over (prompt, column, axis), until all have been given.
Reader = Callable[[], Iterator[tuple[slice, Array]]]


class Separation(NamedTuple):
    """What one pass over the vectors gives.

    Attributes:
        gaps: One minus the mean cosine between groups' true centroids: of all prompts, and then without each one.
            Over (1 + prompt, column).
        distances: From each prompt to each group's centroid, made without it: squared, in units of each column's
            variance, and summed over the columns.
    """

    gaps: Array
    distances: Array


def separation(read: Reader, groups: Groups, total: Array, energy: Array) -> Separation:
    """`total` is each group's sum over (group, column, axis), and `energy` that of its squared lengths."""
    sizes = groups.sizes[:, None].astype(float)
    n_prompts = len(groups.index)
    n_pairs = len(total) * (len(total) - 1)
    total_energy = squares(total)
    across = total_energy - energy
    scale = np.sqrt((sizes - 1) / sizes) / root(across)  # makes a sum an estimate of the centroid's direction
    directions = total * scale[..., None]
    with_others = np.vecdot(total, directions.sum(0) - directions)
    between = (with_others * scale).sum(0) / n_pairs
    variance = energy.sum(0) / n_prompts - squares(total.sum(0)) / n_prompts**2
    weight = np.nan_to_num(ratio(np.ones(1), np.where(variance > 1e-12 * energy.sum(0) / n_prompts, variance, 0)))
    without = np.empty((n_prompts, total.shape[1]))
    distances = np.empty((n_prompts, len(total)))
    for rows, vectors in read():
        group = groups.index[rows]
        in_own_group = (np.arange(len(group)), group)
        own_energy = squares(vectors)
        products = (vectors.transpose(1, 0, 2) @ total.transpose(1, 2, 0)).transpose(1, 2, 0)
        n_left = sizes[group] - 1
        across_without = across[group] - 2 * products[in_own_group] + 2 * own_energy
        scale_without = np.sqrt((n_left - 1) / n_left) / root(across_without)
        share = (products * scale).sum(1) - products[in_own_group] * scale[group]
        change = (with_others[group] - share) * scale_without - with_others[group] * scale[group]
        without[rows] = between + 2 * change / n_pairs
        squared = own_energy[:, None] - 2 * products / sizes + total_energy / sizes**2
        squared[in_own_group] *= (sizes[group] / n_left) ** 2
        distances[rows] = squared @ weight
    return Separation(1 - np.concatenate([between[None], without]), distances)


def gap_interval(gaps: Array, groups: Groups) -> Array:
    """(value, low, high) over column, by a jackknife within each group; unbounded where a centroid is mostly noise.

    Vectors that differ mainly in length make the gap too small, so the interval also reaches over the jackknife's bias.
    """
    estimate = gaps[0]
    without = gaps[1:]
    bias = np.nan_to_num(sum((len(rows) - 1) * (without[rows].mean(0) - estimate) for rows in groups.members()))
    degrees = groups.sizes[:, None] - 1
    variances = np.stack([(jackknife_parts(without[rows]) ** 2).sum(0) for rows in groups.members()])
    variances *= (degrees + 1) / degrees
    welch = np.nan_to_num(ratio(variances.sum(0) ** 2, (variances**2 / degrees).sum(0)), nan=1)
    half_width = np.nan_to_num(t_quantile(welch) * np.sqrt(variances.sum(0)), nan=2)
    low = estimate - np.maximum(bias, 0) - half_width
    high = estimate - np.minimum(bias, 0) + half_width
    return np.stack([estimate, low, high]).clip(0, 2)


def accuracy_interval(distances: Array, groups: Groups) -> Array:
    """The share of prompts that are nearest their own group's centroid; a tie is shared out.

    Each prompt also shapes the others' centroids, which can double the variance. So the interval counts half of them.
    """
    is_nearest = distances == distances.min(1, keepdims=True)
    is_right = is_nearest[np.arange(len(distances)), groups.index] / is_nearest.sum(1)
    return wilson(is_right.mean(), np.array(len(distances) / 2))
