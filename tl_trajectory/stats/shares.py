"""95% intervals of what lies between 0 and 1: shares, their paired differences, and areas under the ROC curve."""

from statistics import NormalDist

import numpy as np
import scipy

from ..results.schema import Array
from .intervals import Spread, by_group, mean_parts, mean_spread, nanmean, ratio, t_quantile

Z = NormalDist().inv_cdf(0.975)


def wilson(share: Array, n: Array, quantile: Array | float = Z) -> Array:
    """(share, low, high) for a share of n independent trials."""
    weight = ratio(np.square(quantile), n)
    centre = (share + weight / 2) / (1 + weight)
    half_width = np.sqrt((weight * share * (1 - share)).clip(0) + weight**2 / 4) / (1 + weight)
    low = np.where(share == 0, 0 * centre, centre - half_width)
    high = np.where(share == 1, 0 * centre + 1, centre + half_width)
    return np.stack([share, low, high]).clip(0, 1)


def dependent_share(share: Array, spread: Spread, most: Array | float = np.inf) -> Array:
    """Wilson's interval at the number of independent trials that would vary as much, and at most `most`."""
    effective = np.where(spread.error > 1e-10, ratio(share * (1 - share), spread.error**2), spread.degrees + 1)
    return wilson(share, np.minimum(effective, most), t_quantile(spread.degrees))


def share_interval(values: Array, groups: Array | None = None) -> Array:
    """The mean over the first axis of values from 0 to 1, NaN left out, and its Wilson interval."""
    values = np.asarray(values, float)
    if groups is None:
        return wilson(nanmean(values), (~np.isnan(values)).sum(0))
    return dependent_share(*mean_spread(values, groups))


def difference_of_shares(first: Array, second: Array, n: int) -> Array:
    """First − second, for independent shares of n trials each, with Newcombe's interval."""
    _, first_low, first_high = wilson(first, np.array(n))
    _, second_low, second_high = wilson(second, np.array(n))
    below = np.hypot(first - first_low, second_high - second)
    above = np.hypot(first_high - first, second - second_low)
    return np.stack([first - second, first - second - below, first - second + above])


def shift_of_share(changes: Array, groups: Array | None = None) -> Array:
    """The mean of changes of −1, 0 and 1, with Bonett and Price's interval, which adds one gain and one loss."""
    changes = np.asarray(changes, float)
    totals = by_group(np.nan_to_num(changes), groups)
    sizes = by_group(~np.isnan(changes), groups)
    usual_size = ratio(sizes.sum(0), (sizes > 0).sum(0))[None]
    padded_totals = np.concatenate([totals, usual_size, -usual_size])
    centre, parts = mean_parts(padded_totals, np.concatenate([sizes, usual_size, usual_size]))
    half_width = Z * np.sqrt(np.nansum(parts**2, 0))
    return np.stack([nanmean(changes), centre - half_width, centre + half_width]).clip(-1, 1)


def placements(score: Array, is_positive: Array) -> Array:
    """For each prompt, the share of the other class that it is rightly ordered against. Either class's mean is the AUC.

    Both arguments are over prompt. A tie counts half.
    """
    n_below = scipy.stats.rankdata(score)
    for members in (is_positive, ~is_positive):
        n_below[members] -= scipy.stats.rankdata(score[members])
    return np.where(is_positive, ratio(n_below, (~is_positive).sum()), 1 - ratio(n_below, is_positive.sum()))


def auc_parts(placed: Array, is_positive: Array, groups: Array | None = None) -> Array:
    """Each unit's part of the error of an AUC, as DeLong has it, from `placements`."""
    parts = np.zeros(len(placed))
    for members in (is_positive, ~is_positive):
        parts[members] = ratio(placed[members] - nanmean(placed[members]), members.sum())
    return by_group(parts, groups)


def auc_interval(auc: Array, parts: Array, rarest: int) -> Array:
    """(auc, low, high). `rarest` counts the prompts of the smallest class, which bound what can be known."""
    spread = Spread.of(parts)
    effective = np.where(spread.error > 1e-10, ratio(auc * (1 - auc), spread.error**2), rarest)
    return wilson(auc, np.minimum(effective, 2 * rarest), t_quantile(np.minimum(spread.degrees, 2 * rarest - 2)))
