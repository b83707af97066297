"""Intervals hold the truth as often as they say, and tests keep their level."""

import intervals
import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from tl_trajectory.stats.intervals import mean_interval, mean_spread, ratio_interval
from tl_trajectory.stats.ranks import rank_interval
from tl_trajectory.stats.shares import placements, share_interval, shift_of_share


def coverage(estimate, truth):
    return np.mean((estimate[1] <= truth) & (truth <= estimate[2]))


def test_without_skew_the_interval_and_the_test_are_students():
    values = np.array([1.0, 2.5, np.nan, 4.0, 5.5])
    wanted = stats.ttest_1samp(values, 0, nan_policy="omit")
    mean, spread = mean_spread(values)
    assert mean_interval(values)[1:] == pytest.approx(wanted.confidence_interval())
    assert spread.p_value(mean) == pytest.approx(wanted.pvalue)


def test_a_long_tail_stretches_the_interval_and_the_test_agrees():
    values = np.random.default_rng(0).lognormal(size=(32, 4000)) - np.e**0.5
    students = stats.ttest_1samp(values, 0).confidence_interval()
    _, low, high = mean_interval(values)
    assert coverage([0, *students], 0) < 0.9 < coverage([0, low, high], 0)
    mean, spread = mean_spread(values)
    assert ((spread.p_value(mean) < 0.05) == ((low > 0) | (high < 0))).all()


def test_shares_by_their_textbook_formulas():
    assert share_interval(np.arange(10) < 3)[1:] == pytest.approx(stats.binomtest(3, 10).proportion_ci(method="wilson"))
    gains, losses, n = 1 + 2, 1 + 5, 2 + 40  # Bonett and Price add one of each
    half_width = 1.959964 * (((gains + losses) / n - ((gains - losses) / n) ** 2) / n) ** 0.5
    wanted = [-3 / 40, (gains - losses) / n - half_width, (gains - losses) / n + half_width]
    assert shift_of_share(np.repeat([1, -1, 0], [2, 5, 33])) == pytest.approx(wanted)
    assert shift_of_share(np.zeros(40))[2] > 0.05


def test_placements_give_the_auc_with_ties():
    rng = np.random.default_rng(0)
    score, is_positive = rng.integers(5, size=50), rng.random(50) < 0.3
    placed = placements(score, is_positive)
    assert [placed[is_positive].mean(), placed[~is_positive].mean()] == pytest.approx(
        [roc_auc_score(is_positive, score)] * 2
    )


@pytest.fixture(scope="module")
def simulated():
    return intervals.simulated("Gaussian", 1000)


@pytest.mark.parametrize("name", [name for name in intervals.STUDIES if not name.startswith("findings")])
def test_every_interval_and_test_in_a_short_simulation(simulated, name):
    """With 40 samples, a true 95% falls below 82% about once in a thousand. test_excess.py has the findings."""
    study = intervals.STUDIES[name]
    rates = np.array(list(intervals.rates(name, simulated[study.kind], 32, 40).values()))
    right = 1 - rates if study.of_tests else rates
    assert right.min() > 0.82 and right.mean() >= 0.9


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
    _, best, worst = rank_interval(values)
    assert (best.tolist(), worst.tolist()) == ([1, 2, 2, 4], [1, 3, 3, 4])
