"""95% intervals and tests of means, with the group of prompts as the unit.

All are in closed form. An estimate's error is written as a sum of independent parts, one for each group.
`groups` numbers each row's group, and without it every row is alone.
"""

from dataclasses import dataclass

import numpy as np
import scipy
import xarray as xr
from numpy.typing import ArrayLike

from ..results.kind import with_intervals
from ..results.schema import Array, Variables


def ratio(top: ArrayLike, bottom: ArrayLike) -> Array:
    """A quotient that is NaN, without a warning, where the divisor is 0."""
    top, bottom = np.broadcast_arrays(np.asarray(top, float), np.asarray(bottom, float))
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom != 0)


def nanmean(values: Array, axis: int = 0) -> Array:
    """The mean of what is defined; NaN, without a warning, where nothing is."""
    return ratio(np.nansum(values, axis), (~np.isnan(values)).sum(axis))


def root(values: Array) -> Array:
    """The square root of what is positive, and NaN elsewhere."""
    return np.sqrt(np.where(values > 0, values, np.nan))


def cosine(first: Array, second: Array) -> Array:
    """Cosines along the last axis, clamped; NaN for a zero vector."""
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return ratio((first * second).sum(-1), lengths).clip(-1, 1)


def by_group(values: Array, groups: Array | None) -> Array:
    """Sums over the rows of each group."""
    if groups is None:
        return np.asarray(values, float)
    distinct, index = np.unique(groups, return_inverse=True)
    totals = np.zeros((len(distinct), *values.shape[1:]))
    np.add.at(totals, index, values)
    return totals


def t_quantile(degrees: Array) -> Array:
    """The factor of a 95% interval; NaN without a degree of freedom."""
    distinct, index = np.unique(np.round(degrees, 2), return_inverse=True)
    return np.asarray(scipy.stats.t.ppf(0.975, distinct)[index]).reshape(np.shape(degrees))


@dataclass(frozen=True)
class Spread:
    """How an estimate would vary between samples.

    Attributes:
        degrees: Of freedom, by Welch's rule where several sets of prompts were drawn.
        skew: The estimate's skewness.
    """

    error: Array
    degrees: Array
    skew: Array

    @classmethod
    def of(cls, parts: Array, *others: Array) -> "Spread":
        """From each unit's part of the error, over (unit, ...) and NaN for no unit, in each independent sample."""
        n = (~np.isnan(parts)).sum(0)
        variance = np.where(n > 1, ratio(np.nansum(parts**2, 0) * n, n - 1), np.nan)
        spread = cls(np.sqrt(variance), n - 1, np.nan_to_num(ratio(np.nansum(parts**3, 0), variance**1.5)))
        return spread + cls.of(*others) if others else spread

    def __add__(self, other: "Spread") -> "Spread":
        """That of a sum of independent estimates."""
        variance = self.error**2 + other.error**2
        noise_of_variance = ratio(self.error**4, self.degrees) + ratio(other.error**4, other.degrees)
        degrees = np.where(variance > 0, ratio(variance**2, noise_of_variance), np.minimum(self.degrees, other.degrees))
        third_moment = self.skew * self.error**3 + other.skew * other.error**3
        return Spread(np.sqrt(variance), degrees, np.nan_to_num(ratio(third_moment, variance**1.5)))

    def around(self, estimate: Array) -> Array:
        """(estimate, low, high): the t interval, stretched on the side of a long tail by its first Edgeworth term."""
        t = t_quantile(self.degrees)
        stretch = self.skew * (2 * t**2 + 1) / 6
        low = estimate - self.error * (t + np.maximum(-stretch, 0))
        high = estimate + self.error * (t + np.maximum(stretch, 0))
        return np.stack([estimate, low, high])

    def p_value(self, estimate: Array) -> Array:
        """The two-sided test of 0, which rejects at 5% just when the interval leaves 0 out."""
        distance = ratio(np.abs(estimate), self.error)
        toward_zero = np.maximum(-np.sign(estimate) * self.skew, 0)
        # Solves t + toward_zero · (2t² + 1) / 6 = distance.
        beyond = np.maximum(distance - toward_zero / 6, 0)
        t = 2 * beyond / (1 + np.sqrt(1 + 4 * beyond * toward_zero / 3))
        return np.where(self.error == 0, estimate == 0, 2 * scipy.stats.t.sf(t, self.degrees))


def mean_parts(totals: Array, sizes: Array) -> tuple[Array, Array]:
    """The mean of some units' values, given as their sums and counts, and each unit's part of its error."""
    mean = ratio(totals.sum(0), sizes.sum(0))
    parts = ratio(totals - mean * sizes, sizes.sum(0))
    return mean, np.where(sizes > 0, parts, np.nan)


def allow_for_sizes(spread: Spread, rows: Array, squares: Array, cubes: Array) -> Spread:
    """The spread of a mean over groups, given the sums of their sizes and of those sizes' squares and cubes.

    Large groups draw the mean toward themselves, which hides their error, and they leave fewer degrees of freedom. Both
    are reckoned for groups whose rows are all alike. Equal sizes change nothing.
    """
    second = ratio(squares, rows**2)
    third = ratio(cubes, rows**3)
    seen_share = ratio(second - 2 * third + second**2, second)
    error = spread.error * np.sqrt(ratio(ratio(spread.degrees, spread.degrees + 1), seen_share.clip(0)))
    degrees = np.minimum(spread.degrees, np.fmax(1, ratio(second**3, third**2) - 1))
    return Spread(error, degrees, spread.skew)


def jackknife_parts(left_out: Array) -> Array:
    """Each unit's part of the error, from the estimate without it, over (unit, ...)."""
    n = (~np.isnan(left_out)).sum(0)
    return np.asarray((nanmean(left_out) - left_out) * ratio(n - 1, n))


def mean_spread(values: Array, groups: Array | None = None) -> tuple[Array, Spread]:
    """The mean over the first axis, NaN left out. With `groups`, those are the units, each with all of its rows."""
    values = np.asarray(values, float)
    sizes = by_group(~np.isnan(values), groups)
    mean, parts = mean_parts(by_group(np.nan_to_num(values), groups), sizes)
    spread = Spread.of(parts)
    if (sizes > 1).any():
        spread = allow_for_sizes(spread, *((sizes**power).sum(0) for power in (1, 2, 3)))
    return mean, spread


def design_effect(deviations: Array, groups: Array | None) -> float:
    """By what factor groups raise the variance of a sum of deviations over (row, ...); at least 1 (Rao and Scott)."""
    return float(np.fmax(1, ratio((by_group(deviations, groups) ** 2).sum(), np.square(deviations).sum())))


def mean_interval(values: Array, groups: Array | None = None) -> Array:
    """(mean, low, high) over the other axes; see `mean_spread`."""
    mean, spread = mean_spread(values, groups)
    return spread.around(mean)


# The sums from which an interval follows, as the powers of a group's total and of its size.
POWERS = ((0, 0), (1, 0), (2, 0), (3, 0), (0, 1), (1, 1), (2, 1), (0, 2), (1, 2), (0, 3))


def interval_from_sums(sums: Array) -> Array:
    """What `mean_interval` gives, from the sums of `POWERS` over groups. Without groups the first 4 do."""
    has_sizes = len(sums) == len(POWERS)  # or else every size is 1
    of = {power: sums[number if has_sizes else power[0]] for number, power in enumerate(POWERS)}
    of |= {power: np.asarray(of[power]).flat[0] for power in POWERS if power[0] == 0}  # the same in every column
    n_groups = of[0, 0]
    n_rows = of[0, 1]
    mean = of[1, 0] / n_rows
    # The sums over groups of (total − mean · size)² and of its cube.
    squares = of[2, 0] - 2 * mean * of[1, 1] + mean**2 * of[0, 2]
    cubes = of[3, 0] - mean * (3 * of[2, 1] - mean * (3 * of[1, 2] - mean * of[0, 3]))
    variance = ratio(squares.clip(0) * n_groups, n_rows**2 * (n_groups - 1))
    skew = np.nan_to_num(ratio(cubes / n_rows**3, variance**1.5)).clip(-1, 1)  # beyond that it is rounding
    return allow_for_sizes(Spread(np.sqrt(variance), n_groups - 1, skew), n_rows, of[0, 2], of[0, 3]).around(mean)


def holding(estimate: Array, interval: Array) -> Array:
    """An estimate with the interval of another one of the same quantity, which is stretched to hold both."""
    return np.stack([estimate, np.minimum(interval[1], estimate), np.maximum(interval[2], estimate)])


def ratio_interval(top: Array, bottom: Array, groups: Array | None = None) -> Array:
    """The ratio of two paired means with Fieller's interval, stretched for skew.

    It is NaN where the interval of the divisor holds 0.
    """
    is_missing = np.isnan(top + bottom)
    top = np.where(is_missing, np.nan, top)
    bottom = np.where(is_missing, np.nan, bottom)
    sizes = by_group(~is_missing, groups)
    top_mean, top_parts = mean_parts(by_group(np.nan_to_num(top), groups), sizes)
    bottom_mean, bottom_parts = mean_parts(by_group(np.nan_to_num(bottom), groups), sizes)
    n = (sizes > 0).sum(0)
    weight = t_quantile(n - 1) ** 2 * ratio(n, n - 1)
    # The interval's ends are the roots of a·r² − 2b·r + c.
    a = bottom_mean**2 - weight * np.nansum(bottom_parts**2, 0)
    b = top_mean * bottom_mean - weight * np.nansum(top_parts * bottom_parts, 0)
    c = top_mean**2 - weight * np.nansum(top_parts**2, 0)
    half_width = np.sqrt((b**2 - a * c).clip(0))
    estimate = ratio(top_mean, bottom_mean)
    _, low, high = estimate + mean_interval(ratio(top - estimate * bottom, bottom_mean), groups)
    ends = [np.minimum(low, ratio(b - half_width, a)), np.maximum(high, ratio(b + half_width, a))]
    return np.where(a <= 0, np.nan, np.stack([estimate, *ends]))


def with_bounds(name: str, dims: tuple[str, ...], estimate: Array) -> Variables:
    """(value, low, high) as the variables `name`, `name_low` and `name_high`."""
    return {own: (dims, np.asarray(part)) for own, part in zip(with_intervals([name]), estimate, strict=True)}


def bounds(result: xr.Dataset, name: str) -> Array:
    """A variable and its interval, as (value, low, high)."""
    return np.stack([result[own].values for own in with_intervals([name])])


def as_cells(estimates: dict[str, Array]) -> dict[str, float]:
    """Each (value, low, high) as three cells of a table's row, named as by `with_bounds`."""
    return dict(zip(with_intervals(estimates), np.ravel(list(estimates.values())), strict=True))
