"""Every analysis counts groups of prompts: repeats add no evidence, and items give no findings in noise."""

import nulls
import numpy as np
import populations
import pytest
import xarray as xr
from groupings import taken
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.analysis.catalog import restated
from tl_trajectory.analysis.reporting.conclusions import account_of
from tl_trajectory.analysis.reporting.doubts import is_at_chance
from tl_trajectory.stats.independence import shuffled

N = 24
COPIES = np.tile(np.arange(N), 5)


def noise(seed=0):
    return populations.noise_of("Gaussian", seed)


def once_and_fivefold(population):
    return taken(population, np.arange(N)), taken(population, COPIES, COPIES)


def widths(table, name):
    return np.asarray(table[f"{name}_high"] - table[f"{name}_low"], float)


@pytest.mark.parametrize(
    ("make", "means", "shares"),
    [
        (populations.skip_sweep, ["mean_kl", "mean_choice_shift", "flip_rank"], ["flip_share", "accuracy"]),
        (populations.span_effects, ["mean", "centered_mean"], []),
        (populations.order_control, [], ["same_choice_always", "same_regime_always"]),
    ],
)
def test_repeats_do_not_narrow_the_intervals_of_a_control(make, means, shares):
    once, fivefold = map(tlt.summary, once_and_fivefold(make(noise(), N)))
    for name in means:
        close(widths(fivefold, name), widths(once, name))
    for name in shares:  # with groups, Student's quantile takes the place of the normal one
        np.testing.assert_allclose(widths(fivefold, name), 1.05 * widths(once, name), rtol=0.06)
    assert (fivefold["n_groups"] == N).all() and "n_groups" not in once


def test_repeated_targets_and_sources_add_nothing_to_a_substitution():
    once = taken(populations.substitution_sweep(noise(), N), np.arange(N))
    fivefold = taken(once, COPIES, COPIES).isel(source=COPIES)
    fivefold = fivefold.assign_coords(source=range(5 * N), source_group=("source", [f"s{row}" for row in COPIES]))
    for name in ("mean_live_shift", "live_positive_share", "correlation", "contrast_difference"):
        close(*(widths(restated(result), name) for result in (once, fivefold)))


def test_a_substitution_records_the_groups_of_its_sources(model, questions):
    first, second, third = questions[:3]
    sources = [tlt.Prompt(prompt.text, prompt.options, prompt.answer) for prompt in (second, third, third)]
    result = tlt.substitution_sweep(model, "mlp", [2], targets=[first, second], sources=sources)
    assert list(result.source_group.values) == [result.prompt.values[1], *[result.source.values[1]] * 2]
    assert "only 2 sources" in result.attrs["doubts"]


def test_repeats_add_nothing_to_a_replay():
    def replayed(run, rows):
        return tlt.replay(run, "mlp", [4], targets=run.prompt[rows < N / 2], sources=run.prompt[rows >= N / 2])

    once, fivefold = map(replayed, once_and_fivefold(populations.run(noise(), N)), (np.arange(N), COPIES))
    for name in ("mean_shift", "positive_share"):
        close(widths(fivefold, name), widths(once, name))
    assert fivefold.attrs["n_groups"] == N


def test_repeats_change_no_held_out_or_corrected_geometry():
    once, fivefold = map(tlt.aggregate, once_and_fivefold(populations.run(noise(), N)))
    for name in ("held_out_coherence", "corrected_coherence_low", "sign_flip_coherence", "update_size_high"):
        close(fivefold[name], once[name])


def test_repeats_make_neither_a_tie_to_the_label_nor_an_accuracy_above_chance():
    once, fivefold = once_and_fivefold(populations.run(noise(), N, signal=0))
    close(*(tlt.summary(run)[["label_tie", "label_tie_p_value"]] for run in (once, fivefold)))
    lucky = [once_and_fivefold(populations.run(noise(seed), N, signal=0.15)) for seed in range(12)]
    verdicts = np.array([[is_at_chance(run) for run in runs] for runs in lucky])
    assert (verdicts[:, 0] == verdicts[:, 1]).all() and verdicts.any()


def test_findings_and_pages_say_how_many_groups_they_rest_on():
    once, fivefold = once_and_fivefold(populations.run(noise(), N).drop_dims("axis"))
    assert tlt.summary(fivefold)["n_groups"].item() == N
    assert "24 group" in account_of(fivefold, tlt.summary(fivefold).iloc[0]).sentences[0]
    assert "group" not in " ".join(account_of(once, tlt.summary(once).iloc[0]).sentences)
    heads = taken(nulls.flat_map(noise(), N), COPIES, COPIES)
    told = " ".join(account_of(heads).sentences)
    assert "too few" in told and "24 group" in told
    assert "120 prompts in 24 group" in tlt.report(tlt.compare(fivefold, fivefold)).html


def test_an_item_that_is_the_label_links_nothing():
    run = populations.run(noise(), N)
    by_item = run.assign(item=run.group)
    close(tlt.aggregate(by_item, by="item").corrected_coherence, tlt.aggregate(run, by="group").corrected_coherence)
    close(tlt.summary(by_item, by="item")["accuracy_low"], tlt.summary(run, by="group")["accuracy_low"])
    close(*(tlt.similarity(own, by=by, permutations=9).gap_low for own, by in ((by_item, "item"), (run, "group"))))


def test_labels_are_shuffled_within_groups_that_have_several_and_else_between_them():
    groups = np.array([0, 1, 2, 3, 0, 1, 2, 3, 3])
    labels = np.array([0, 1, 2, 4, 0, 1, 3, 5, 5])
    rng = np.random.default_rng(0)
    drawn = {tuple(shuffled(labels, groups, rng)) for _ in range(150)}
    assert len(drawn) == 2 * 2 * 3
    for own in map(np.array, drawn):
        assert [sorted(own[groups == group]) for group in (2, 3)] == [[2, 3], [4, 5, 5]]
        assert own[0] == own[4] != own[1] == own[5]


def items_of_three(seed, labelling, apart=0.0):
    """32 items, whose versions share most of their noise. The two classes' true updates are `apart`."""
    rng = np.random.default_rng(seed)
    item = np.repeat(np.arange(32), 3)
    label = {"of items": item % 2, "of versions": np.arange(96) % 3, "at random": rng.random(96) < 0.35}[labelling]
    updates = 1 + rng.normal(size=(32, 2, 12))[item] + 0.3 * rng.normal(size=(96, 2, 12))
    updates += apart * (label == 1)[:, None, None] * (-1) ** np.arange(12)
    variables = {"state": (("prompt", "layer", "axis"), updates.cumsum(1)), "item": ("prompt", item)}
    variables |= {"mean_logit": (("prompt", "layer"), np.zeros((96, 2))), "basis": ("prompt", ["one"] * 96)}
    run = populations.result(
        "run", 96, variables, {"layer": [0, 1]}, n_layers=2, vocabulary_size=12, centered_weights=0
    )
    return run, xr.DataArray(label, {"prompt": run.prompt}, name="label")


@pytest.mark.parametrize("labelling", ["of items", "of versions", "at random"])
def test_similarity_finds_nothing_in_items_and_still_finds_a_difference(labelling):
    def measured(seed, apart=0.0):
        run, label = items_of_three(seed, labelling, apart)
        return tlt.similarity(run, by=label, permutations=99, seed=seed).sel(metric="update")

    nothing = [measured(seed) for seed in range(40)]
    assert sum(result.p_value <= 0.05 for result in nothing) <= 5  # 2 are expected, and 6 has a chance of 1.4%
    assert sum(result.corrected_gap_low > 0 for result in nothing) <= 4
    assert sum(result.accuracy_low > 1 / result.sizes["group"] for result in nothing) <= 4
    found = measured(0, apart=1.0)
    assert found.p_value == found.smallest_p == 0.01 and found.attrs["n_groups"] == 32
    true_gap = (1 - 0.5**0.5) * (2 / 3 if labelling == "of versions" else 1)
    assert 0 < found.corrected_gap_low < true_gap < found.corrected_gap_high


def test_a_probe_follows_the_runs_own_groups_and_doubts_a_test_that_splits_them():
    run, label = items_of_three(0, "of items")
    run = run.rename(item="city").assign_attrs(groups="city")
    sweep = tlt.probe(run, label, seeds=[0])
    assert sweep.auc_low.sel(features="update") < 0.5 and sweep.attrs["n_groups"] == 32
    with pytest.warns(tlt.TrajectoryWarning, match="32 group.s. of the test prompts"):
        texts = run.assign(prompt_hash=run.prompt)
        tlt.probe(texts.isel(prompt=slice(0, None, 3)), label, test=texts.isel(prompt=slice(1, None, 3)), seeds=[0])


def test_a_lens_is_tested_on_whole_items(model):
    texts = [
        tlt.Prompt(f"{word} is {item} {'x' * item}", meta={"item": item})
        for item in range(20)
        for word in ("What", "Which", "The answer")
    ]
    fit = tlt.fit_lens(model, texts, positions="decision").fit
    assert (fit.attrs["n_tested"], fit.attrs["n_groups"], fit.attrs["n_tokens"]) == (6, 2, 54)


@pytest.mark.parametrize("analyse", [tlt.aggregate, tlt.similarity, tlt.probe])
def test_raw_logits_of_centred_weights_are_refused(analyse):
    run = populations.run(noise(), N).assign_attrs(centered_weights=1)
    with pytest.raises(tlt.TrajectoryError, match="center=False .* tlt.load_model"):
        analyse(run, **{"label" if analyse is tlt.probe else "by": "group"}, center=False)


def test_conditions_may_be_named_by_tuples():
    changes = {("mlp", seed): populations.comparison(noise(seed), N) for seed in (3, 1)}
    table = tlt.summary(changes)
    assert list(table.index) == list(changes)
    close(table["mean_final_shift"], [change.final_shift.mean() for change in changes.values()])
    assert "('mlp', 3)" in table.markdown()


def test_an_item_that_is_assigned_to_a_run_reaches_what_is_derived_from_it():
    run = taken(populations.run(noise(), N), COPIES).assign(item=("prompt", COPIES))
    for result in (tlt.stability(run), tlt.regimes(run), tlt.compare(run, run)):
        assert tlt.summary(result)["n_groups"].item() == N
