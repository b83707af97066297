"""How sure a ranking of cells, heads or windows is."""

import numpy as np
import scipy

from ..results.schema import Array
from .intervals import by_group, mean_parts, ratio

PAIRS_AT_ONCE = 1 << 21
LEVEL = 0.025
TINY = 1e-200  # in place of a variance of 0


def rank_interval(values: Array, groups: Array | None = None, last: float = np.inf) -> Array:
    """The rank of each mean over the first axis by its size, from 1, with the best and the worst that it may have.

    Each cell is set against every other in paired t tests. From these come the least numbers of cells that are larger
    and smaller, each at 97.5%. Many weak differences can show that most cells are smaller without showing which.
    Ranks beyond `last` get no interval.
    """
    flat = np.asarray(values, float).reshape(len(values), -1)
    is_defined = ~np.isnan(flat).all(0)
    defined = flat[:, is_defined]
    mean, parts = mean_parts(by_group(np.nan_to_num(defined), groups), by_group(~np.isnan(defined), groups))
    estimate = np.full((3, flat.shape[1]), np.nan)
    estimate[0, is_defined] = scipy.stats.rankdata(-np.abs(mean), "min")
    if len(parts) > 1 and len(mean):
        is_wanted = estimate[0] <= last
        estimate[1:, is_wanted] = _range_of_ranks(mean, parts, np.flatnonzero(is_wanted[is_defined]))
    return estimate.reshape(3, *values.shape[1:])


def _range_of_ranks(mean: Array, parts: Array, wanted: Array) -> Array:
    n_cells = len(mean)
    n_units = (~np.isnan(parts)).sum(0)
    size = np.abs(mean)
    parts = np.nan_to_num(parts * np.sqrt(ratio(n_units, n_units - 1)))
    variance = (parts**2).sum(0)
    ends = np.empty((2, n_cells))
    for cells in np.array_split(wanted, 1 + len(wanted) * n_cells // PAIRS_AT_ONCE):
        lead = size[cells, None] - size
        signs = np.sign(mean[cells, None] * mean)
        covariance = signs * (parts[:, cells].T @ parts)
        both_variances = variance[cells, None] + variance
        # The smaller mean's sign may be wrong, so the larger must beat its negative too.
        of_difference = np.abs(lead) / np.sqrt((both_variances - 2 * covariance).clip(TINY))
        of_sum = (size[cells, None] + size) / np.sqrt((both_variances + 2 * covariance).clip(TINY))
        degrees = np.minimum(n_units[cells, None], n_units) - 1
        p_value = _tail(np.minimum(of_difference, of_sum), degrees)
        ends[0, cells] = 1 + _least_true(np.where(lead < 0, p_value, 1))
        ends[1, cells] = n_cells - _least_true(np.where(lead > 0, p_value, 1))
    return ends[:, wanted]


def _tail(t: Array, degrees: Array) -> Array:
    """The one-sided p-value, by Wallace's normal approximation, since a large map has millions of pairs."""
    z = (8 * degrees + 1) / (8 * degrees + 3) * np.sqrt(degrees * np.log1p(t**2 / np.maximum(degrees, 1)))
    return np.asarray(scipy.special.ndtr(-z))


def _least_true(p_value: Array) -> Array:
    """For each row of tests, how many at least have a real effect, by Goeman and Solari's bound with Simes's test.

    It leaves out the largest set of p-values that Simes's test accepts. One of each row, that of a cell against
    itself, is no test.
    """
    descending = np.sort(p_value, 1)[:, -2::-1]
    n_larger = np.arange(descending.shape[1])
    # A p-value rejects the set of the k largest, from this k on.
    rejects_from = np.maximum(n_larger + 1, np.ceil(ratio(n_larger * LEVEL, LEVEL - descending)))
    n_accepted = np.min(rejects_from - 1, 1, initial=len(n_larger), where=descending < LEVEL)
    return np.asarray(len(n_larger) - n_accepted)
