"""Intervals over pairs of a target and a source, both of which were drawn."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..results.schema import Array
from .independence import count
from .intervals import Spread, by_group, jackknife_parts, ratio, root
from .shares import dependent_share, share_interval

TRIALS = 3  # pairs that a group of the rarer role is worth at most


@dataclass(frozen=True)
class Pairs:
    """The group of each pair's target and of its source, in one numbering."""

    target: Array
    source: Array

    @cached_property
    def units(self) -> list[Array]:
        """The independent draws behind the pairs. One group of sources alone is taken as given."""
        is_one_to_one = len(self.target) == count(self.target) == count(self.source)
        return [self.target] if is_one_to_one or count(self.source) == 1 else [self.target, self.source]

    def _rests(self, values: Array) -> list[Array]:
        """For each kind of unit, the sums of values over (pair, column) without each one."""
        return [values.sum(0) - by_group(values, unit) for unit in self.units]

    def mean(self, values: Array) -> tuple[Array, Spread]:
        """The mean of each column, with a jackknife over targets and over sources."""
        rests = self._rests(np.c_[values, np.ones(len(values))])
        parts = [jackknife_parts(ratio(rest[:, :-1], rest[:, -1:])) for rest in rests]
        return values.mean(0), _joint_spread(parts, self.units)

    def shares(self, values: Array) -> Array:
        """(share, low, high) over column."""
        if len(self.units) == 1:
            return share_interval(values, None if count(self.target) == len(values) else self.target)
        return dependent_share(*self.mean(values), most=TRIALS * min(map(count, self.units)))

    def correlation(self, first: Array, second: Array) -> Array:
        """(r, low, high), by a jackknife of Fisher's z.

        The jackknife cannot see outlying sources that were not drawn. So the variance is at least twice Fisher's own
        for as many pairs as there are sources, or targets if those are fewer.
        """
        moments = np.stack([np.ones_like(first), first, second, first**2, second**2, first * second], 1)
        r = _correlation(moments.sum(0))
        shrink = 0.99  # near ±1, z itself would magnify the rounding of the shifts
        rests = [np.arctanh(shrink * _correlation(rest)) for rest in self._rests(moments)]
        spread = _joint_spread(list(map(jackknife_parts, rests)), self.units)
        fewest = min(map(count, self.units))
        spread = replace(spread, error=np.maximum(spread.error, (2 / max(1, fewest - 3)) ** 0.5))
        ends = np.tanh(spread.around(np.arctanh(shrink * r))[1:]) / shrink
        return np.r_[r, ends.clip(-1, 1)]


def _joint_spread(parts: list[Array], units: list[Array]) -> Spread:
    """From the parts of the error of each kind of unit. A group that has both roles can only widen it."""
    spread = Spread.of(*parts)
    if len(units) == 1:
        return spread
    _, as_target, as_source = np.intersect1d(np.unique(units[0]), np.unique(units[1]), return_indices=True)
    covariance = np.nansum(parts[0][as_target] * parts[1][as_source], 0)
    return replace(spread, error=np.sqrt(spread.error**2 + 2 * covariance.clip(0)))


def _correlation(sums: Array) -> Array:
    x, y, xx, yy, xy = np.moveaxis(ratio(sums[..., 1:], sums[..., :1]), -1, 0)
    correlation = (xy - x * y) / (_deviation(x, xx) * _deviation(y, yy))
    return np.asarray(correlation.clip(-1, 1))


def _deviation(mean: Array, mean_square: Array) -> Array:
    """NaN where only rounding is left."""
    variance = mean_square - mean**2
    return root(np.where(variance > 1e-12 * mean_square, variance, 0))


def all_differences(targets: Array, sources: Array, target_groups: Array, source_groups: Array) -> tuple[Array, Array]:
    """The mean and the positive share of source − target over all pairs, with intervals, without an n × m table."""
    units = [target_groups] if count(source_groups) == 1 else [target_groups, source_groups]

    def parts(values: Array, groups: Array) -> Array:
        rests = values.sum() - by_group(values, groups)
        return jackknife_parts(ratio(rests, len(values) - by_group(np.ones(len(values)), groups)))

    def spread(*by_role: Array) -> Spread:
        return _joint_spread(list(map(parts, by_role, units)), units)

    sources_above = 1 - np.searchsorted(np.sort(sources), targets, "right") / len(sources)
    targets_below = np.searchsorted(np.sort(targets), sources, "left") / len(targets)
    mean = spread(-targets, sources).around(sources.mean() - targets.mean())
    most = TRIALS * min(map(count, units))
    return mean, dependent_share(sources_above.mean(), spread(sources_above, targets_below), most)
