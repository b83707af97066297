"""The first paper's similarity of samples within and between groups, and its permutation test."""

from copy import deepcopy
from dataclasses import dataclass, replace
from math import lgamma

import numpy as np
import pandas as pd
import scipy

from ...errors import TrajectoryError
from ...results.schema import Array
from ...stats.groups import Groups
from ...stats.independence import count
from ...stats.intervals import Spread, jackknife_parts, ratio
from .states import squares

BLOCKS = 8  # into which each half is cut for the jackknife


@dataclass(frozen=True)
class Splits:
    """Two random splits of every group, which keep together the prompts that are not independent.

    Attributes:
        block: Each prompt's cell, by group, half and block.
        sample: Each prompt's cell, by group and sample; −1 for one that is to spare.
        unit: A number for each prompt, which it shares with those that it is not independent of.
        is_crossed: Whether a unit reaches across groups. Its prompts are then in each group's sample of one number.
        rng: Copies of it give every test the same permutations.
    """

    block: Array
    sample: Array
    unit: Array
    is_crossed: bool
    n_groups: int
    n_blocks: int
    n_samples: int
    permutations: int
    rng: np.random.Generator

    @classmethod
    def of(cls, groups: Groups, unit: Array, n_samples: int, permutations: int, seed: int) -> "Splits":
        """Labels are exchangeable only between samples of one size, so larger groups have prompts to spare."""
        # A stream of its own, or groups that the user drew with the same seed would not be independent of the splits.
        rng = np.random.default_rng(seed).spawn(1)[0]
        n_units = np.array([count(unit[members]) for members in groups.members()])
        is_crossed = bool(n_units.sum() > count(unit))
        n_blocks = min(BLOCKS, int(n_units.min()) // 2)
        # Labels that move only within units have far fewer permutations, so the samples are twice as many.
        n_samples = min((2 if is_crossed else 1) * n_samples, int(n_units.min()))
        orders = [[rng.permutation(members) for _ in range(2)] for members in groups.members()]
        for_blocks, for_samples = np.concatenate(orders, 1)
        sample = _equal_samples(groups, unit, _dealt(groups, unit, for_samples, n_samples), for_samples)
        n_samples = (int(sample.max()) + 1) // len(groups.names)
        if n_samples < 2:
            raise TrajectoryError("The items mix these groups too unevenly for equal samples. Use coarser groups.")
        hand = _dealt(groups, unit, for_blocks, 2 * n_blocks)
        block = (groups.index * 2 + hand % 2) * n_blocks + hand // 2
        return cls(block, sample, unit, is_crossed, len(groups.names), n_blocks, n_samples, permutations, rng)

    @property
    def smallest_p(self) -> float:
        """The least that the test could give."""
        log_orders = lgamma(self.n_groups + 1)
        log_free = lgamma(self.n_groups * self.n_samples + 1) - self.n_groups * lgamma(self.n_samples + 1)
        log_n_labellings = self.n_samples * log_orders if self.is_crossed else log_free
        return max(1 / (self.permutations + 1), float(np.exp(log_orders - log_n_labellings)))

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

        def within(*orders: Array, axis: int) -> Array:
            order = np.concatenate([own[..., 0, :] for own in orders], -1)  # every column gets the same permutation
            return np.asarray(cells[order[..., first], order[..., second]].mean(-2))

        places = np.tile(np.arange(n), (len(matrix), 1))
        test = scipy.stats.permutation_test(
            np.split(places, self.n_groups, 1) if self.is_crossed else [places],
            within,
            permutation_type="samples" if self.is_crossed else "pairings",
            n_resamples=self.permutations,
            batch=max(1, (1 << 21) // (len(first) * len(matrix))),
            alternative="greater",
            axis=-1,
            rng=deepcopy(self.rng),
        )
        return np.where(is_defined, test.pvalue, np.nan)


def _dealt(groups: Groups, unit: Array, order: Array, n_hands: int) -> Array:
    """Each prompt's hand. In the order of these rows, each unit goes whole to the hand that has least of its groups."""
    is_in = np.zeros((count(unit), len(groups.names)), bool)
    is_in[unit, groups.index] = True
    rarity = 1 / is_in.sum(0)
    held = np.zeros((n_hands, len(groups.names)))
    hands = np.empty(len(is_in), int)
    for own in pd.unique(unit[order]):
        hands[own] = (held @ (is_in[own] * rarity)).argmin()
        held[hands[own]] += is_in[own]
    return hands[unit]


def _equal_samples(groups: Groups, unit: Array, hand: Array, order: Array) -> Array:
    """Each prompt's cell by group and hand, or −1. All cells get as many units, with as many prompts of each."""
    rows = pd.DataFrame({"group": groups.index, "unit": unit, "hand": hand}).iloc[order]
    rows = rows[rows.groupby("hand")["group"].transform("nunique") == len(groups.names)]
    by_unit = rows.groupby(["group", "unit"], sort=False)
    by_cell = by_unit.ngroup().groupby([rows["group"], rows["hand"]])
    rows = rows[(by_unit.cumcount() < by_unit.size().min()) & (by_cell.rank("dense") <= by_cell.nunique().min())]
    cell = np.full(len(unit), -1)
    cell[rows.index] = rows.groupby(["group", "hand"]).ngroup()
    return cell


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
