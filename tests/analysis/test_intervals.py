"""The intervals of maps and of rows with parents hold the truth as often as they say."""

import numpy as np
import pytest
from scipy import stats

from tl_trajectory.analysis.statistics import rank_interval, ratio_interval, share_interval, t_interval


def coverage(estimate, truth):
    return np.mean((estimate[1] <= truth) & (truth <= estimate[2]))


def test_the_t_interval_is_scipys():
    values = np.array([1.0, 2.5, np.nan, 0.3, 4.0])
    wanted = stats.ttest_1samp(values, 0, nan_policy="omit").confidence_interval()
    assert t_interval(values)[1:] == pytest.approx(wanted)


def test_recovery_is_covered_and_undefined_without_a_gap():
    rng = np.random.default_rng(0)
    gap = rng.normal(4, 1, (8, 2000))
    assert 0.935 < coverage(ratio_interval(0.3 * gap + rng.normal(0, 0.5, gap.shape), gap), 0.3) < 0.965
    assert 0.935 < np.isnan(ratio_interval(gap, gap - 4)[0]).mean() < 0.965


def test_a_share_of_rows_that_go_with_their_parent():
    rng = np.random.default_rng(0)
    rows = rng.random((32, 10, 1000)) < rng.beta(0.6, 1.4, (32, 1, 1000))
    parents = np.repeat(np.arange(32), 10)
    assert 0.93 < coverage(share_interval(rows.reshape(320, -1), parents), 0.3) < 0.98


def test_ranks_are_sure_only_where_cells_differ():
    values = np.random.default_rng(0).normal([-9, 3, 3, 0], 1, (30, 4))
    _, best, worst = rank_interval(values, 0)
    assert (best.tolist(), worst.tolist()) == ([1, 2, 2, 4], [1, 3, 3, 4])
