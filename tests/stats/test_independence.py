"""Which prompts are one group, and that sums, ratios and splits keep to it."""

import numpy as np
import pytest
import scipy
from intervals import power_sums

import tl_trajectory as tlt
from tl_trajectory.stats.independence import group_numbers, groups_of, groups_of_prompts, held_out
from tl_trajectory.stats.intervals import interval_from_sums, mean_interval, ratio_interval

OPTIONS = ["A", "B"]
LINKED = [
    tlt.Prompt("What is the", OPTIONS, "A", meta={"item": 1, "topic": "x"}),
    tlt.Prompt("Which is the", OPTIONS, "A", meta={"topic": "y"}),
    tlt.Prompt("What is the", OPTIONS, "B", meta={"item": 2, "topic": "x"}),
    tlt.Prompt("What is a", OPTIONS, "A", meta={"item": 2, "topic": "z"}),
    tlt.Prompt("Which is a", OPTIONS, "B", meta={"topic": "y"}),
]


@pytest.mark.parametrize(
    ("groups", "expected"), [(None, [0, 1, 0, 0, 2]), ("prompt", [0, 1, 0, 2, 3]), ("topic", [0, 1, 0, 2, 1])]
)
def test_prompts_their_run_and_what_follows_from_it_have_the_same_groups(model, groups, expected):
    run = tlt.trace(model, LINKED, groups=groups)
    results = [run, tlt.compare(run, run), tlt.stability(run), tlt.early_exit(run), tlt.decompose(run)]
    assert groups_of_prompts(LINKED, groups).tolist() == expected
    for result in [*results, tlt.regimes(run), run.drop_vars("input_hash")]:
        assert groups_of(result).tolist() == expected
        assert result.attrs["n_groups"] == max(expected) + 1
    assert groups_of(run.isel(prompt=[0, 1])) is None


def test_choices_and_turns_tell_prompts_of_one_text_apart():
    pairs = [["a cat", "a cats"], ["a dog", "a dogs"], ["a cats", "a cat"]]
    assert groups_of_prompts([tlt.Prompt.cloze("", pair, 0) for pair in pairs]).tolist() == [0, 1, 0]
    chats = [tlt.Prompt.chat([("system", system), ("user", "Why?")]) for system in ("Be brief.", "Be kind.")]
    assert groups_of_prompts(chats).tolist() == [0, 1]


def test_positions_are_linked_by_their_whole_texts(model):
    rows = tlt.trace_tokens(model, ["What is the", "What is a", "What is the"])
    by_parent = dict(zip(rows["parent"].values, group_numbers(rows), strict=True))
    assert list(by_parent.values()) == [0, 1, 0]


@pytest.mark.parametrize("groups", ["subject", 3])
def test_a_field_that_is_not_there_is_refused_before_a_model_is_loaded(groups):
    with pytest.raises(tlt.TrajectoryError, match="groups="):
        tlt.trace("no such model", LINKED, groups=groups)


def test_sums_of_whole_groups_give_the_interval_of_the_values():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(12), rng.integers(1, 6, 12))
    values = rng.exponential(size=(len(groups), 7))
    sums = sum(power_sums(values[rows], groups[rows]) for rows in (groups < 5, groups >= 5))
    np.testing.assert_allclose(interval_from_sums(sums), mean_interval(values, groups))
    np.testing.assert_allclose(interval_from_sums(power_sums(values)), mean_interval(values))


def test_repeats_add_nothing_to_an_interval():
    values = np.array([1.0, 2, 3, 4, 5])
    bottom = np.array([5.0, 6, 4, 7, 6])
    groups = np.tile(np.arange(5), 6)
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(mean_interval(values[groups], groups), [3, *expected])
    np.testing.assert_allclose(ratio_interval(values[groups], bottom[groups], groups), ratio_interval(values, bottom))


@pytest.mark.parametrize("texts", [None, [""] * 60, list(map(str, range(60)))])
def test_a_held_out_share_is_of_whole_groups(texts):
    groups = np.tile(np.arange(20), 3)
    is_held = held_out(groups, 0.25, 0, texts)
    assert len(set(groups[is_held])) == 5
    assert not set(groups[is_held]) & set(groups[~is_held])
    assert (is_held != held_out(groups, 0.25, 1, texts)).any()


@pytest.mark.parametrize("largest", [10, 100])
def test_one_large_group_does_not_hide_its_own_error(largest):
    groups = np.r_[np.zeros(largest, int), 1:32]
    _, low, high = mean_interval(np.random.default_rng(0).normal(size=(32, 2000))[groups], groups)
    assert np.mean((low < 0) & (high > 0)) > 0.93
