"""What a direction and a verdict on it rest on: groups, contrast pairs and controls of equal length."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
import torch
from oracle import close, oracle_of
from scipy.stats import mannwhitneyu

import tl_trajectory as tlt

ENDS = "abcdefghijklmnopqrst"
# The ending, which a pair shares, sets the stream far more than the word in which it differs.
FIRST, SECOND = (
    [f"What is the sum of all, and why is it so? {word} Who is the cat? the {6 * end}" for end in ENDS]
    for word in ("yes", "no")
)
ASKED = [tlt.Prompt(f"Is {number} odd? It", ["yes", "no"], "yes") for number in range(4)]
QUICK = dict(layers=[1, 2], doses=[2], texts=["Mary is the one who said no."], n_examples=0)


@pytest.fixture(scope="module")
def streams(folder):
    """Over (set, pair, layer, hidden)."""
    oracle = oracle_of(folder("llama"))
    return np.stack([torch.stack([oracle.run(text)["residual"] for text in own]) for own in (FIRST, SECOND)])


@pytest.fixture(scope="module")
def found(model):
    return tlt.find_direction(model, FIRST, SECOND)


@pytest.fixture(scope="module")
def sweep(model, found):
    return tlt.steering_sweep(model, ASKED, found, max_cost=100, **QUICK)


def auc_of_pairs(streams):
    """At one layer, with each pair held out in turn."""
    projections = []
    for pair in range(streams.shape[1]):
        first, second = np.delete(streams, pair, 1).mean(1)
        projections.append(
            (streams[:, pair] - (first + second) / 2) @ (first - second) / np.linalg.norm(first - second)
        )
    return mannwhitneyu(*np.transpose(projections)).statistic / len(projections) ** 2


def test_a_contrast_pair_is_held_out_together(model, streams, found):
    wanted = [auc_of_pairs(streams[:, :5, layer]) for layer in range(4)]
    labelled = [tlt.Prompt(text, meta={"side": int(text in FIRST)}) for text in SECOND[:5] + FIRST[:5]]
    close(tlt.find_direction(model, FIRST[:5], SECOND[:5]).auc, wanted)
    close(tlt.find_direction(model, labelled, label="side").auc, wanted)
    assert (found.auc > 0.5).all() and found.attrs["n_groups"] == 20


def test_pairs_that_are_split_are_warned_of_and_an_item_joins_them(model, found):
    with pytest.warns(tlt.TrajectoryWarning, match="pairs are split.*`item`"):
        tlt.find_direction(model, FIRST, SECOND[3:] + SECOND[:3])
    sets = ([tlt.Prompt(text, meta={"item": text[-1]}) for text in own] for own in (FIRST, SECOND[3:] + SECOND[:3]))
    close(tlt.find_direction(model, *sets).auc, found.auc, 0.01)


def test_random_labels_of_items_are_not_separated(model):
    labels = np.random.default_rng(0).permutation(16) % 2
    prompts = [
        tlt.Prompt(f"What is the sum of all? {number} {end}", meta={"item": end, "label": int(label)})
        for end, label in zip(ENDS, labels, strict=False)
        for number in range(5)
    ]
    by_item = tlt.find_direction(model, prompts, label="label")
    assert by_item.attrs["n_groups"] == 16 and (by_item.auc_low < 0.5).all() and (by_item.auc_high > 0.5).all()
    assert (tlt.find_direction(model, prompts, label="label", groups="prompt").auc_low > 0.5).all()


@pytest.mark.parametrize("is_chat", [False, True])
def test_sets_that_differ_only_in_their_answers_are_refused(model, is_chat):
    asked = [tlt.Prompt.chat([("user", end)]) if is_chat else tlt.Prompt(end) for end in ENDS[:4]]
    sets = ([replace(prompt, answer=answer) for prompt in asked] for answer in ("yes", "no"))
    with pytest.raises(tlt.TrajectoryError, match="differ only in the answers.*To feed a reply"):
        tlt.find_direction(model, *sets)


def test_sets_with_the_same_mean_are_refused(model):
    with pytest.raises(tlt.TrajectoryError, match="same mean stream"):
        tlt.find_direction(model, FIRST[:6], FIRST[:6][::-1])


def test_a_control_swaps_half_of_the_pairs_and_is_as_long_as_the_direction(model, streams):
    differences = (streams[0] - streams[1])[:6, 2]
    signs = np.array([np.where(np.isin(range(6), half), 1, -1) for half in combinations(range(6), 3)])
    wanted = signs @ differences
    wanted *= np.linalg.norm(differences.mean(0)) / np.linalg.norm(wanted, axis=1, keepdims=True)
    for control in tlt.find_direction(model, FIRST[:6], SECOND[:6]).control_direction.values[:, 2]:
        close(control, wanted[(wanted @ control).argmax()], 1e-3)


def planted(sweep):
    """Steering moves every prompt a hundred times as far as any control does."""
    size = 100 * float(abs(sweep.control_shift).max())
    return sweep.assign(shift=0 * sweep["shift"] + size * sweep.dose)


def verdict(sweep):
    return tlt.summary(sweep).attrs["caveats"][-1]


def test_a_large_effect_is_a_finding_only_if_every_condition_holds(sweep):
    large = planted(sweep)
    assert "That exceeds all 19" in verdict(large) and "That exceeds all 19" in verdict(large.sel(layer=2))
    assert "no finding, since it does not exceed" in verdict(large.assign(control_shift=1000 * large.control_shift))
    assert "no finding, since every dose costs more" in verdict(large.assign(loss_rise=large.loss_rise + 200))
    assert "no finding, since the two sets differ no more" in verdict(
        large.assign(shuffled_length=large.direction_length)
    )
    assert "no finding, since there are only 3 controls" in verdict(large.isel(control=slice(3)))


def test_a_direction_from_few_pairs_must_beat_its_controls_by_more(model, sweep):
    few = tlt.steering_sweep(model, ASKED, tlt.find_direction(model, FIRST[:8], SECOND[:8]), max_cost=100, **QUICK)
    close(few.control_factor, [2.365 / 1.960] * 2, 1e-3)  # Student's quantile for 7 degrees, over the normal one
    close(sweep.control_factor, [2.093 / 1.960] * 2, 1e-3)
    for size, words in ((1.15, "by the factor 1.21"), (1.25, "That exceeds")):
        assert words in verdict(few.assign(shift=0 * few["shift"] + size, control_shift=0 * few.control_shift + 1))


def test_four_pairs_are_too_few_for_a_finding(model):
    few = tlt.find_direction(model, FIRST[:4], SECOND[:4])
    with pytest.warns(tlt.TrajectoryWarning, match="too few groups"):
        sweep = tlt.steering_sweep(model, ASKED, few, max_cost=100, **QUICK)
    assert "no finding" in verdict(planted(sweep))


def test_repeated_prompts_narrow_no_interval_and_stay_on_one_side(model, found, sweep):
    copies = [replace(prompt, id=copy + prompt.text) for copy in "ab" for prompt in ASKED]
    twice = tlt.steering_sweep(model, copies, found, max_cost=100, **QUICK)
    assert twice.chooses.values.tolist() == 2 * sweep.chooses.values.tolist()
    for name in ("mean_shift_low", "mean_shift_high", "best_shift_low", "best_shift_high"):
        close(twice[name], sweep[name], 1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(layers=[]), r"layers=\[\] must name at least one block"),
        (dict(layers=[0, 1]), "has a direction: 1, 2"),
        (dict(seed=-1), "seed=-1"),
    ],
)
def test_bad_arguments_of_a_sweep(model, found, arguments, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.steering_sweep(model, ASKED, found.sel(layer=[1, 2]), **QUICK | arguments)


def test_a_negative_seed_for_a_direction(model):
    with pytest.raises(tlt.TrajectoryError, match="seed=-1"):
        tlt.find_direction(model, FIRST, SECOND, seed=-1)


@pytest.mark.parametrize("left", [0, 1e-6])
def test_a_direction_without_length_steers_nothing(model, found, left):
    empty = found.assign(direction=left * found.direction)
    with pytest.raises(tlt.TrajectoryError, match="no length at layer 1, 2"):
        tlt.steering_sweep(model, ASKED, empty, **QUICK)
    for edit in (tlt.Steer, tlt.ProjectOut):
        with pytest.raises(tlt.TrajectoryError, match="no length at layer 3"):
            edit(empty.sel(layer=3), [-1])
