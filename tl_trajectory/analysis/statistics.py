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


def mean_interval(values: Array, seed: int, resamples: int = RESAMPLES) -> Array:
    """The mean over the first axis, NaN left out, and its interval: (mean, low, high) over the other axes."""
    values = np.asarray(values, float)
    flat = values.reshape(len(values), int(np.prod(values.shape[1:])))
    filled, defined = np.nan_to_num(flat), (~np.isnan(flat)).astype(float)
    bounds = bootstrap([len(flat)], lambda counts: ratio(counts @ filled, counts @ defined), seed, resamples)
    bounds[:, defined.sum(0) < 2] = np.nan
    return np.concatenate([nanmean(flat)[None], bounds]).reshape(3, *values.shape[1:])


def share_interval(values: Array) -> Array:
    """The share of true values over the first axis, NaN left out, and its Wilson interval."""
    values = np.asarray(values, float)
    hits, totals = np.nansum(values, 0), (~np.isnan(values)).sum(0)
    found = np.full((3, *hits.shape), np.nan)
    for index in np.ndindex(hits.shape):
        if n := int(totals[index]):
            test = stats.binomtest(int(hits[index]), n)
            found[:, *index] = test.statistic, *test.proportion_ci(method="wilson")
    return found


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
