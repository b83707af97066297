"""How sure a ranking of cells, heads or windows is."""

import numpy as np
from scipy import stats

from ..results.schema import Array
from .statistics import by_parent, mean_parts, ratio

PAIRS_AT_ONCE = 1 << 21


def rank_interval(values: Array, parents: Array | None = None) -> Array:
    """The rank of each mean over the first axis by its size, from 1, with the best and the worst that it may have.

    A rank is ruled out by the cells that are clearly larger or smaller: in paired t tests, with Bonferroni's correction
    for that cell's comparisons.
    """
    flat = np.asarray(values, float).reshape(len(values), -1)
    is_defined = ~np.isnan(flat).all(0)
    defined = flat[:, is_defined]
    mean, parts = mean_parts(by_parent(np.nan_to_num(defined), parents), by_parent(~np.isnan(defined), parents))
    estimate = np.full((3, flat.shape[1]), np.nan)
    estimate[0, is_defined] = stats.rankdata(-np.abs(mean), "min")
    if len(parts) > 1 and len(mean):
        estimate[1:, is_defined] = _range_of_ranks(mean, parts)
    return estimate.reshape(3, *values.shape[1:])


def _range_of_ranks(mean: Array, parts: Array) -> Array:
    n_cells = len(mean)
    n_units = (~np.isnan(parts)).sum(0)
    size = np.abs(mean)
    parts = np.nan_to_num(parts * np.sqrt(ratio(n_units, n_units - 1)))
    variance = (parts**2).sum(0)
    quantile = stats.t.ppf(1 - 0.025 / max(1, n_cells - 1), n_units - 1)
    ends = np.empty((2, n_cells))
    for cells in np.array_split(np.arange(n_cells), 1 + n_cells**2 // PAIRS_AT_ONCE):
        lead = size[cells, None] - size
        signs = np.sign(mean[cells, None] * mean)
        covariance = signs * (parts[:, cells].T @ parts)
        both_variances = variance[cells, None] + variance
        needed = np.maximum(quantile[cells, None], quantile)
        # The smaller mean's sign may be wrong, so the larger must beat its negative too.
        is_clear = np.abs(lead) > needed * np.sqrt((both_variances - 2 * covariance).clip(0))
        is_clear &= size[cells, None] + size > needed * np.sqrt((both_variances + 2 * covariance).clip(0))
        ends[0, cells] = 1 + (is_clear & (lead < 0)).sum(1)
        ends[1, cells] = n_cells - (is_clear & (lead > 0)).sum(1)
    return ends
