"""95% intervals and tests of means, with the prompt as the unit.

All are in closed form. An estimate's error is written as a sum of independent parts, one for each prompt.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike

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


def by_parent(values: Array, parents: Array | None) -> Array:
    """Sums over the rows of each parent."""
    if parents is None:
        return np.asarray(values, float)
    distinct, index = np.unique(parents, return_inverse=True)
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


def jackknife_parts(left_out: Array) -> Array:
    """Each unit's part of the error, from the estimate without it, over (unit, ...)."""
    n = (~np.isnan(left_out)).sum(0)
    return np.asarray((nanmean(left_out) - left_out) * ratio(n - 1, n))


def mean_spread(values: Array, parents: Array | None = None) -> tuple[Array, Spread]:
    """The mean over the first axis, NaN left out. With `parents`, those are the units, each with all of its rows."""
    values = np.asarray(values, float)
    mean, parts = mean_parts(by_parent(np.nan_to_num(values), parents), by_parent(~np.isnan(values), parents))
    return mean, Spread.of(parts)


def mean_interval(values: Array, parents: Array | None = None) -> Array:
    """(mean, low, high) over the other axes; see `mean_spread`."""
    mean, spread = mean_spread(values, parents)
    return spread.around(mean)


def power_sums(values: Array) -> Array:
    """The sums over the first axis of the powers 0 to 3. Those of several samples add up."""
    squares = values * values
    return np.stack([np.full(values.shape[1:], len(values)), values.sum(0), squares.sum(0), (squares * values).sum(0)])


def interval_from_sums(sums: Array) -> Array:
    """What `mean_interval` gives, from `power_sums`."""
    n = sums[0]
    mean = sums[1] / n
    variance = ratio((sums[2] - n * mean**2).clip(0), n * (n - 1))
    third_moment = (sums[3] - 3 * mean * sums[2] + 2 * n * mean**3) / n**3
    skew = np.nan_to_num(ratio(third_moment, variance**1.5)).clip(-1, 1)  # beyond that it is rounding
    return Spread(np.sqrt(variance), n - 1, skew).around(mean)


def holding(estimate: Array, interval: Array) -> Array:
    """An estimate with the interval of another one of the same quantity, which is stretched to hold both."""
    return np.stack([estimate, np.minimum(interval[1], estimate), np.maximum(interval[2], estimate)])


def _covariance_of_means(first: Array, second: Array) -> Array:
    n = (~np.isnan(first)).sum(0)
    return ratio(np.nansum((first - nanmean(first)) * (second - nanmean(second)), 0), n * (n - 1.0))


def ratio_interval(top: Array, bottom: Array) -> Array:
    """The ratio of two paired means with Fieller's interval, stretched for skew.

    It is NaN where the interval of the divisor holds 0.
    """
    is_missing = np.isnan(top + bottom)
    top = np.where(is_missing, np.nan, top)
    bottom = np.where(is_missing, np.nan, bottom)
    squared_t = t_quantile((~is_missing).sum(0) - 1) ** 2
    # The interval's ends are the roots of a·r² − 2b·r + c.
    a = nanmean(bottom) ** 2 - squared_t * _covariance_of_means(bottom, bottom)
    b = nanmean(top) * nanmean(bottom) - squared_t * _covariance_of_means(top, bottom)
    c = nanmean(top) ** 2 - squared_t * _covariance_of_means(top, top)
    half_width = np.sqrt((b**2 - a * c).clip(0))
    estimate = ratio(nanmean(top), nanmean(bottom))
    _, low, high = estimate + mean_interval(ratio(top - estimate * bottom, nanmean(bottom)))
    ends = [np.minimum(low, ratio(b - half_width, a)), np.maximum(high, ratio(b + half_width, a))]
    return np.where(a <= 0, np.nan, np.stack([estimate, *ends]))


def with_bounds(name: str, dims: tuple[str, ...], estimate: Array) -> Variables:
    """(value, low, high) as the variables `name`, `name_low` and `name_high`."""
    return {name + end: (dims, np.asarray(part)) for end, part in zip(("", "_low", "_high"), estimate, strict=True)}
