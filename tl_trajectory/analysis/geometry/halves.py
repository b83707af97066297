"""The first paper's similarity of samples within and between groups, and its permutation test."""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import scipy

from ...results.schema import Array
from ...stats.groups import Groups
from ...stats.intervals import Spread, jackknife_parts, ratio
from .states import squares

BLOCKS = 8  # into which each half is cut for the jackknife


@dataclass(frozen=True)
class Splits:
    """Two random splits of every group.

    Attributes:
        block: Each prompt's cell, by group, half and block.
        sample: Each prompt's cell, by group and sample; −1 for one that is to spare.
        rng: Copies of it give every test the same permutations.
    """

    block: Array
    sample: Array
    n_groups: int
    n_blocks: int
    n_samples: int
    permutations: int
    rng: np.random.Generator

    @classmethod
    def of(cls, groups: Groups, n_samples: int, permutations: int, seed: int) -> "Splits":
        """Labels are exchangeable only between samples of one size, so larger groups have prompts to spare."""
        # A stream of its own, or groups that the user drew with the same seed would not be independent of the splits.
        rng = np.random.default_rng(seed).spawn(1)[0]
        smallest = int(groups.sizes.min())
        n_blocks = min(BLOCKS, smallest // 2)
        n_tested = smallest // n_samples * n_samples
        block, sample = np.empty((2, len(groups.index)), int)
        for group, members in enumerate(groups.members()):
            turn = np.arange(len(members))
            block[rng.permutation(members)] = (group * 2 + turn % 2) * n_blocks + turn // 2 % n_blocks
            sample[rng.permutation(members)] = np.where(turn < n_tested, group * n_samples + turn % n_samples, -1)
        return cls(block, sample, len(groups.names), n_blocks, n_samples, permutations, rng)

    def half_matrices(self, block_sums: Array) -> Array:
        """Each group's one half against each one's other: whole, and then without each block.

        From sums over (cell, column, axis), to cosines over (1 + block, column, group, group).
        """
        blocks = block_sums.reshape(self.n_groups, 2, self.n_blocks, *block_sums.shape[1:])
        whole = blocks.sum(2)
        matrices = [cosines(whole[:, 0], whole[:, 1])]
        for block in range(self.n_blocks):
            rest = whole - blocks[:, :, block]
            matrices.append(cosines(rest[:, 0], rest[:, 1]))
        stacked = np.stack(matrices)
        return (stacked + stacked.mT) / 2

    def p_values(self, matrix: Array) -> Array:
        """One-sided, from the samples' cosines. The total is fixed, so the gap goes with the mean within groups."""
        n = matrix.shape[1]
        group = np.arange(n) // self.n_samples
        first, second = np.nonzero(np.triu(group[:, None] == group, 1))
        is_defined = ~np.isnan(matrix).any((1, 2))
        cells = np.nan_to_num(matrix - matrix.mean((1, 2), keepdims=True), copy=False).transpose(1, 2, 0).copy()

        def within(order: Array, axis: int) -> Array:
            order = order[..., 0, :]  # every column gets the same permutation
            return np.asarray(cells[order[..., first], order[..., second]].mean(-2))

        test = scipy.stats.permutation_test(
            [np.tile(np.arange(n), (len(matrix), 1))],
            within,
            permutation_type="pairings",
            n_resamples=self.permutations,
            batch=max(1, (1 << 21) // (len(first) * len(matrix))),
            alternative="greater",
            axis=-1,
            rng=deepcopy(self.rng),
        )
        return np.where(is_defined, test.pvalue, np.nan)


def cosines(first: Array, second: Array) -> Array:
    """From vectors over (cell, column, axis), over (column, cell, cell)."""
    products = first.transpose(1, 0, 2) @ second.transpose(1, 2, 0)
    products *= ratio(np.ones(1), np.sqrt(squares(first))).T[:, :, None]
    products *= ratio(np.ones(1), np.sqrt(squares(second))).T[:, None]
    return np.asarray(products)


def contrasts(half_matrices: Array) -> Array:
    """Within, between and their gap, over (3, (value, low, high), column)."""
    is_same = np.eye(half_matrices.shape[-1], dtype=bool)
    within = half_matrices[..., is_same].mean(-1)
    between = half_matrices[..., ~is_same].mean(-1)
    estimates = np.stack([within, between, within - between], 1)
    spread = replace(Spread.of(jackknife_parts(estimates[1:])), skew=np.zeros(()))  # a few blocks cannot show a skew
    bounded = spread.around(estimates[0]).swapaxes(0, 1)
    bounded[:2] = bounded[:2].clip(-1, 1)
    return bounded


def holm(p_values: Array) -> Array:
    """Holm's correction among the defined values."""
    order = np.argsort(p_values)[: (~np.isnan(p_values)).sum()]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected
