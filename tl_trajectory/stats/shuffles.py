"""Folds and shuffles of two sets of prompts, which keep groups whole.

A difference of means is written as weights over the prompts. `groups` numbers each prompt's group from 0, without gaps.
"""

import numpy as np

from ..results.schema import Array

Rng = np.random.Generator
TRIES = 20  # draws for each distinct shuffle that is wanted


def with_pairs(groups: Array, is_first: Array) -> Array:
    """The groups once the k-th prompts of two sets of equal size are joined, wherever both are alone."""
    if is_first.sum() != (~is_first).sum():
        return groups
    pairs = np.stack([np.flatnonzero(is_first), np.flatnonzero(~is_first)])
    is_alone = np.bincount(groups)[groups] == 1
    first, second = pairs[:, is_alone[pairs].all(0)]
    joined = groups.copy()
    joined[second] = groups[first]
    return joined


def mean_weights(is_first: Array, among: Array | bool = True) -> Array:
    """The mean of the first set minus that of the second, within some of the prompts."""
    first = is_first & among
    second = ~is_first & among
    return np.asarray(first / first.sum() - second / second.sum())


def _group_means(values: Array, groups: Array) -> Array:
    return np.asarray(np.bincount(groups, values) / np.bincount(groups))


def _strata(is_first: Array, groups: Array) -> Array:
    """For each group: 1 if all of it is in the first set, −1 if all is in the second, and 0 if it is in both."""
    return np.trunc(_group_means(np.where(is_first, 1, -1), groups))


def folds(is_first: Array, groups: Array, n_folds: int, rng: Rng) -> Array:
    """Each prompt's fold. The groups are dealt out in turn, so each set is spread as evenly as it can be."""
    strata = _strata(is_first, groups)
    order = np.lexsort([rng.random(len(strata)), strata])
    return np.asarray(np.argsort(order)[groups] % n_folds)


def balanced_shuffle(is_first: Array, groups: Array, rng: Rng) -> Array:
    """The weights once the labels of half of each set's groups are swapped.

    That is the difference within one half minus that within the other, so the real contrast cancels whatever the
    groups' sizes are. Of an odd number of groups, a random one is left out, unless it is the only one of its kind.
    """
    strata = _strata(is_first, groups)
    dealt: list[int] = []
    for stratum in (-1, 0, 1):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        is_odd = len(members) > 1 and len(members) % 2 == 1
        dealt.extend(members[1:] if is_odd else members)
    kept = mean_weights(is_first, np.isin(groups, dealt[::2]))
    swapped = mean_weights(is_first, np.isin(groups, dealt[1::2]))
    return np.asarray((kept - swapped) / 2)


def free_shuffles(is_first: Array, groups: Array, n: int, rng: Rng) -> list[Array]:
    """The weights under n shuffles that differ from each other and from the real labels, by more than their sign.

    Groups with one label exchange their labels. In a group with both, the two change places or not, at random.
    Few groups allow fewer than n shuffles, and then the list is shorter.
    """
    strata = _strata(is_first, groups)
    is_mixed = strata == 0
    shuffles = {_up_to_sign(mean_weights(is_first)): mean_weights(is_first)}
    for _ in range(TRIES * n):
        shuffled = strata.copy()
        shuffled[~is_mixed] = rng.permutation(strata[~is_mixed])
        weights = mean_weights(np.where(is_mixed[groups], is_first, shuffled[groups] > 0))
        # Mirroring swaps the labels of a pair. Where one label has more prompts, it keeps the group's total weight.
        mirrored = 2 * _group_means(weights, groups)[groups] - weights
        is_swapped = is_mixed & (rng.random(len(strata)) < 0.5)
        weights = np.where(is_swapped[groups], mirrored, weights)
        shuffles.setdefault(_up_to_sign(weights), weights)
        if len(shuffles) > n:
            break
    return list(shuffles.values())[1:]


def _up_to_sign(weights: Array) -> frozenset[bytes]:
    rounded = np.round(1e6 * len(weights) * weights).astype(np.int64)
    return frozenset([rounded.tobytes(), (-rounded).tobytes()])
