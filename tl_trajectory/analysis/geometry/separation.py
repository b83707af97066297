"""How far apart groups are, in ways that do not depend on their sizes or on a metric's scale."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ...results.schema import Array
from ...stats.groups import Groups
from ...stats.independence import count
from ...stats.intervals import jackknife_parts, mean_spread, ratio, root, t_quantile
from ...stats.shares import dependent_share, wilson
from .halves import Splits
from .states import Sums, squares

# Gives the rows of some prompts, and their vectors over (prompt, column, axis), until all have been given.
Scan = Callable[[], Iterator[tuple[slice, Array]]]


def separation(read: Scan, groups: Groups, splits: Splits, blocks: Sums, energy: Array) -> tuple[Array, Array]:
    """`blocks` has the sums of the splits' blocks, and `energy` each group's sum of squared lengths.

    Returns:
        gaps: One minus the mean cosine between groups' true centroids: of all prompts, and then without each one.
            Over (1 + prompt, column). Where prompts are not independent, here and below, a whole block is left out.
        distances: From each prompt to each group's centroid, made without it: squared, in units of each column's
            variance, and summed over the columns.
    """
    by_block = blocks.total.reshape(splits.n_groups, -1, *blocks.total.shape[1:])
    total = by_block.sum(1)
    n_prompts = len(groups.index)
    variance = energy.sum(0) / n_prompts - squares(total.sum(0)) / n_prompts**2
    weight = np.nan_to_num(ratio(np.ones(1), np.where(variance > 1e-12 * energy.sum(0) / n_prompts, variance, 0)))
    if count(splits.unit) == n_prompts:
        return _without_prompts(read, groups, total, energy, weight)
    sizes = blocks.count.reshape(splits.n_groups, -1, 1, 1)
    return _without_blocks(read, splits.block % sizes.shape[1], by_block, sizes, weight)


def _without_blocks(read: Scan, block: Array, sums: Array, sizes: Array, weight: Array) -> tuple[Array, Array]:
    """`sums` is over (group, block, column, axis). Only products between different blocks are free of bias."""
    products = ratio(_across_blocks(sums), _across_blocks(sizes))
    lengths = root(np.diagonal(products, 0, -2, -1))
    cosines = products / (lengths[..., :, None] * lengths[..., None, :])
    centroids = ratio(sums.sum(1, keepdims=True) - sums, sizes.sum(1, keepdims=True) - sizes)
    distances = np.empty((len(block), len(sums)))
    for rows, vectors in read():
        for own in np.unique(block[rows]):
            is_own = block[rows] == own
            with_centroids = np.tensordot(vectors[is_own] * weight[:, None], centroids[:, own], ((1, 2), (1, 2)))
            energies = (squares(vectors[is_own])[:, None] + squares(centroids[:, own])) @ weight
            distances[rows][is_own] = energies - 2 * with_centroids
    return 1 - cosines[..., ~np.eye(len(sums), dtype=bool)].mean(-1), distances


def _across_blocks(sums: Array) -> Array:
    """Products between groups: of all blocks, and then without each. Over (1 + block, column, group, group)."""
    blocks = sums.transpose(1, 2, 0, 3)
    with_others = blocks @ (blocks.sum(0) - blocks).mT
    whole = with_others.sum(0, keepdims=True)
    return np.concatenate([whole, whole - with_others - with_others.mT])


def _without_prompts(read: Scan, groups: Groups, total: Array, energy: Array, weight: Array) -> tuple[Array, Array]:
    sizes = groups.sizes[:, None].astype(float)
    n_prompts = len(groups.index)
    n_pairs = len(total) * (len(total) - 1)
    total_energy = squares(total)
    across = total_energy - energy
    scale = np.sqrt((sizes - 1) / sizes) / root(across)  # makes a sum an estimate of the centroid's direction
    directions = total * scale[..., None]
    with_others = np.vecdot(total, directions.sum(0) - directions)
    between = (with_others * scale).sum(0) / n_pairs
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
    return 1 - np.concatenate([between[None], without]), distances


def gap_interval(gaps: Array, groups: Groups, splits: Splits) -> Array:
    """(value, low, high) over column, by a jackknife within each group; unbounded where a centroid is mostly noise.

    Vectors that differ mainly in length make the gap too small, so the interval also reaches over the jackknife's bias.
    """
    estimate = gaps[0]
    without = gaps[1:]
    strata = groups.members() if count(splits.unit) == len(splits.unit) else [np.arange(len(without))]
    bias = np.nan_to_num(sum((len(rows) - 1) * (without[rows].mean(0) - estimate) for rows in strata))
    degrees = np.array([[len(rows) - 1] for rows in strata])
    variances = np.stack([(jackknife_parts(without[rows]) ** 2).sum(0) for rows in strata])
    variances *= (degrees + 1) / degrees
    welch = np.nan_to_num(ratio(variances.sum(0) ** 2, (variances**2 / degrees).sum(0)), nan=1)
    half_width = np.nan_to_num(t_quantile(welch) * np.sqrt(variances.sum(0)), nan=2)
    low = estimate - np.maximum(bias, 0) - half_width
    high = estimate - np.minimum(bias, 0) + half_width
    return np.stack([estimate, low, high]).clip(0, 2)


def accuracy_interval(distances: Array, groups: Groups, unit: Array) -> Array:
    """The share of prompts that are nearest their own group's centroid; a tie is shared out.

    Each prompt also shapes the others' centroids, which can double the variance. So the interval counts half of them.
    """
    is_nearest = distances == distances.min(1, keepdims=True)
    is_right = is_nearest[np.arange(len(distances)), groups.index] / is_nearest.sum(1)
    most = np.array(len(distances) / 2)
    if count(unit) == len(unit):
        return wilson(is_right.mean(), most)
    share, spread = mean_spread(is_right, unit)
    return dependent_share(share, replace(spread, error=2**0.5 * spread.error), most)
