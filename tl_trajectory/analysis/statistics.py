"""Seeded 95% intervals and permutation tests that treat the prompt as the unit."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from ..results.schema import Array, Variables

RESAMPLES = 1000
PERMUTATIONS = 5000


def ratio(top: Array, bottom: Array) -> Array:
    """A quotient that is NaN, without a warning, where the divisor is 0."""
    top, bottom = np.broadcast_arrays(np.asarray(top, float), np.asarray(bottom, float))
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom != 0)


def nanmean(values: Array, axis: int = 0) -> Array:
    """The mean of what is defined; NaN, without a warning, where nothing is."""
    return ratio(np.nansum(values, axis), (~np.isnan(values)).sum(axis))


def cosine(first: Array, second: Array) -> Array:
    """Cosines along the last axis, clamped; NaN for a zero vector."""
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return ratio((first * second).sum(-1), lengths).clip(-1, 1)


def bootstrap(sizes: Sequence[int], statistic: Callable[..., Array], seed: int, resamples: int = RESAMPLES) -> Array:
    """Percentile intervals over (2, ...).

    Each of one or more sets of prompts is resampled. `statistic` gets, for each set, how often each
    prompt was drawn, over (resample, prompt), and returns values over (resample, ...).
    """
    if min(sizes) < 2:
        return np.full((2, *statistic(*(np.ones((1, n)) for n in sizes)).shape[1:]), np.nan)

    def from_indices(*draws: Array, axis: int) -> Array:
        counts = [
            np.stack([np.bincount(row, minlength=n) for row in draw]) for draw, n in zip(draws, sizes, strict=True)
        ]
        return np.moveaxis(statistic(*(count.astype(float) for count in counts)), 0, -1)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an undefined statistic gives NaN, which is the answer
        found = stats.bootstrap(
            [np.arange(n) for n in sizes],
            from_indices,
            n_resamples=resamples,
            batch=int(np.clip((1 << 21) // max(sizes), 1, resamples)),
            method="percentile",
            rng=seed,
        )
        return np.nanpercentile(found.bootstrap_distribution, [2.5, 97.5], axis=-1)


def _by_parent(values: Array, parents: Array | None) -> Array:
    """Sums over the rows of each parent."""
    if parents is None:
        return values
    distinct, index = np.unique(parents, return_inverse=True)
    totals = np.zeros((len(distinct), *values.shape[1:]))
    np.add.at(totals, index, values)
    return totals


def mean_interval(values: Array, seed: int, resamples: int = RESAMPLES, parents: Array | None = None) -> Array:
    """The mean over the first axis, NaN left out, and its interval: (mean, low, high) over the other axes.

    With `parents`, those are resampled, each with all of its rows.
    """
    values = np.asarray(values, float)
    flat = values.reshape(len(values), int(np.prod(values.shape[1:])))
    totals = _by_parent(np.nan_to_num(flat), parents)
    sizes = _by_parent((~np.isnan(flat)).astype(float), parents)
    bounds = bootstrap([len(totals)], lambda counts: ratio(counts @ totals, counts @ sizes), seed, resamples)
    bounds[:, (sizes > 0).sum(0) < 2] = np.nan
    return np.concatenate([nanmean(flat)[None], bounds]).reshape(3, *values.shape[1:])


def _moments(first: Array, second: Array) -> tuple[Array, Array]:
    """The squared t quantile, and the estimated covariance of two means over the first axis, NaN left out."""
    n = (~np.isnan(first)).sum(0)
    covariance = ratio(np.nansum((first - nanmean(first)) * (second - nanmean(second)), 0), n * (n - 1.0))
    return stats.t.ppf(0.975, np.maximum(n - 1, 1)) ** 2, covariance


def t_interval(values: Array) -> Array:
    """The mean over the first axis, NaN left out, and its t interval: (mean, low, high) over the other axes."""
    values = np.asarray(values, float)
    squared_t, variance = _moments(values, values)
    half_width = np.sqrt(squared_t * variance)
    return nanmean(values) + np.stack([np.zeros_like(half_width), -half_width, half_width])


def ratio_interval(top: Array, bottom: Array) -> Array:
    """The ratio of two paired means with Fieller's interval. It is NaN where the interval of the divisor holds 0."""
    is_missing = np.isnan(top + bottom)
    top = np.where(is_missing, np.nan, top)
    bottom = np.where(is_missing, np.nan, bottom)
    squared_t, covariance = _moments(top, bottom)
    # The interval's ends are the roots of a·r² − 2b·r + c.
    a = nanmean(bottom) ** 2 - squared_t * _moments(bottom, bottom)[1]
    b = nanmean(top) * nanmean(bottom) - squared_t * covariance
    c = nanmean(top) ** 2 - squared_t * _moments(top, top)[1]
    root = np.sqrt((b**2 - a * c).clip(0))
    estimate = np.stack([ratio(nanmean(top), nanmean(bottom)), ratio(b - root, a), ratio(b + root, a)])
    return np.where(a <= 0, np.nan, estimate)


def rank_interval(values: Array, seed: int) -> Array:
    """The rank of each mean over the first axis by its size, from 1, and the range in which resampling puts it."""
    flat = np.asarray(values, float).reshape(len(values), -1)
    filled = np.nan_to_num(flat)
    is_defined = (~np.isnan(flat)).astype(float)

    def ranks(counts: Array) -> Array:
        sizes = np.abs(np.nan_to_num(ratio(counts @ filled, counts @ is_defined)))
        return np.asarray(stats.rankdata(-sizes, "min", axis=1), float)

    low, high = bootstrap([len(flat)], ranks, seed)
    estimate = np.stack([ranks(np.ones((1, len(flat))))[0], np.floor(low), np.ceil(high)])
    return np.where(is_defined.any(0), estimate, np.nan).reshape(3, *values.shape[1:])


def share_interval(values: Array, parents: Array | None = None) -> Array:
    """The share of true values over the first axis, NaN left out, and its Wilson interval."""
    values = np.asarray(values, float)
    if parents is not None:
        return _share_of_rows(_by_parent(np.nan_to_num(values), parents), _by_parent(~np.isnan(values), parents))
    hits, totals = np.nansum(values, 0), (~np.isnan(values)).sum(0)
    found = np.full((3, *hits.shape), np.nan)
    for index in np.ndindex(hits.shape):
        if n := int(totals[index]):
            test = stats.binomtest(int(hits[index]), n)
            found[:, *index] = test.statistic, *test.proportion_ci(method="wilson")
    return found


def _share_of_rows(hits: Array, sizes: Array) -> Array:
    """Wilson's interval at the number of independent rows that would vary as much as these parents do."""
    n_parents = (sizes > 0).sum(0)
    share = ratio(hits.sum(0), sizes.sum(0))
    variance = ratio(((hits - share * sizes) ** 2).sum(0) * n_parents, sizes.sum(0) ** 2 * (n_parents - 1))
    effective = np.where(variance > 1e-20, ratio(share * (1 - share), variance), n_parents)
    spread = np.where(n_parents > 1, ratio(stats.t.ppf(0.975, np.maximum(n_parents - 1, 1)) ** 2, effective), np.nan)
    centre = (share + spread / 2) / (1 + spread)
    half_width = np.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return np.stack([share, centre - half_width, centre + half_width]).clip(0, 1)


def with_bounds(name: str, dims: tuple[str, ...], estimate: Array) -> Variables:
    """(value, low, high) as the variables `name`, `name_low` and `name_high`."""
    return {name + end: (dims, np.asarray(part)) for end, part in zip(("", "_low", "_high"), estimate, strict=True)}


def sign_flip_test(values: Array, seed: int) -> float:
    """The two-sided p-value that per-prompt values are symmetric about 0."""
    if len(values) < 2:
        return np.nan
    batch = max(1, (1 << 21) // len(values))
    test = stats.permutation_test(
        [values], np.mean, permutation_type="samples", n_resamples=PERMUTATIONS, batch=batch, rng=seed
    )
    return float(test.pvalue)
