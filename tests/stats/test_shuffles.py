"""Folds and shuffles, for any way in which two sets fall into groups."""

import numpy as np
import pandas as pd
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tl_trajectory.stats.shuffles import balanced_shuffle, folds, free_shuffles, with_pairs

ROWS = st.lists(st.tuples(st.booleans(), st.integers(0, 9)), min_size=4, max_size=24)


@settings(max_examples=60)
@given(ROWS)
def test_the_real_contrast_cancels_in_a_balanced_shuffle_and_groups_stay_whole(rows):
    is_first = np.array([first for first, _ in rows])
    groups = pd.factorize(np.array([group for _, group in rows]))[0]
    rarest = min(len(set(groups[members])) for members in (is_first, ~is_first))
    assume(rarest >= 2)
    rng = np.random.default_rng(0)
    weights = balanced_shuffle(is_first, groups, rng)
    assert abs(weights[is_first].sum()) < 1e-12 and abs(weights[~is_first].sum()) < 1e-12 and weights.any()
    fold = folds(is_first, groups, min(5, rarest), rng)
    by_group = pd.DataFrame({"is_swapped": np.sign(weights) * (2 * is_first - 1), "fold": fold}).groupby(groups)
    assert (by_group.nunique() == 1).all(axis=None)
    assert all(set(is_first[fold != held]) == {False, True} for held in fold)
    assert all(abs(own.sum()) < 1e-12 for own in free_shuffles(is_first, groups, 3, rng))


def test_free_shuffles_are_all_the_other_ways_to_label_a_few_groups():
    rng = np.random.default_rng(0)
    is_first = np.arange(8) < 4
    assert len(free_shuffles(is_first, np.arange(8) % 4, 19, rng)) == 2**4 // 2 - 1
    assert len(free_shuffles(is_first, np.arange(8) // 2, 19, rng)) == 6 // 2 - 1
    assert len(free_shuffles(is_first, np.arange(8), 19, rng)) == 19


def test_only_prompts_that_are_alone_in_sets_of_equal_size_are_paired():
    assert with_pairs(np.array([0, 1, 1, 2, 3, 4]), np.arange(6) < 3).tolist() == [0, 1, 1, 0, 3, 4]
    assert with_pairs(np.arange(5), np.arange(5) < 3).tolist() == [0, 1, 2, 3, 4]
