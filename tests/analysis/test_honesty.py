"""Tests and controls find nothing where there is nothing, and something where there is."""

import numpy as np
import pytest
import xarray as xr
from oracle import close, oracle_of
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import tl_trajectory as tlt


@pytest.fixture(scope="module")
def population(model):
    return tlt.trace(model, tlt.sample_prompts("multilingual"), keep=("states", "vocabulary"))


def labels(run, values):
    return xr.DataArray(values, {"prompt": run.prompt}, name="label")


def test_the_permutation_test_rejects_one_time_in_twenty(population):
    splits = (labels(population, np.random.default_rng(seed).permutation(192) < 70) for seed in range(300))
    found = [tlt.similarity(population, by=split, permutations=199, seed=seed) for seed, split in enumerate(splits)]
    rejected = np.mean([result.p_value.values <= 0.05 for result in found], 0)
    assert (rejected > 0.015).all() and (rejected < 0.09).all()  # 5% ± 3 standard errors
    assert np.mean([(result.layer_p_value <= 0.05).any() for result in found]) < 0.09
    assert np.mean([result.gap_low[0] <= 0 <= result.gap_high[0] for result in found]) > 0.9
    assert tlt.similarity(population, by="language").p_value[0] == 1 / 5001


def test_two_runs_detect_a_shift(population):
    german, japanese = (population.sel(prompt=population.language == name) for name in ("German", "Japanese"))
    assert tlt.similarity(german, japanese).p_value[0] < 0.001


def test_runs_that_share_prompts_are_refused_with_advice_that_works(population):
    run = population.isel(prompt=slice(60))
    other = population.isel(prompt=slice(50, 100))
    other = other.assign_coords(prompt=[f"renamed {id}" for id in other.prompt.values])
    with pytest.raises(tlt.TrajectoryError, match="share 10 prompt.*use compare") as refusal:
        tlt.similarity(run, other, permutations=20)
    rest = eval(str(refusal.value).split("select ")[1].removesuffix("."), {"run": run, "other": other})
    assert list(tlt.similarity(run, rest, permutations=20).n_prompts) == [60, 40]


def by_item_alone(population):
    """The translations of a text have one random state, and one random label that only a leak can tell."""
    rng = np.random.default_rng(0)
    item = np.unique(population["item"].values, return_inverse=True)[1]
    state = rng.normal(size=(item.max() + 1, *population.state.shape[1:]))[item]
    label = rng.permutation(item.max() + 1)[item] % 2
    return population.assign(state=population.state.copy(data=state), label=("prompt", label))


def update_auc(run, label="label", **options):
    return float(tlt.probe(run, label, k=[3], seeds=[0], **options).auc.sel(features="update", k=3))


def test_translations_stay_in_one_fold(population):
    run = by_item_alone(population)
    assert update_auc(run) == update_auc(run, groups="item") < 0.75
    assert update_auc(run, groups="prompt") > 0.95
    assert tlt.probe(run, "label", k=[1], seeds=[0]).attrs["groups"] == "item"


def test_duplicates_stay_together_whatever_their_item_or_group(population):
    run = by_item_alone(population)
    is_german = run.language == "German"
    twins = run.assign(input_hash=run["item"].astype(str), item=run["item"].astype(object).where(is_german, None))
    assert update_auc(twins) < 0.75 and update_auc(twins, groups="prompt") < 0.75


def test_an_item_that_means_something_else(population):
    run = population.assign(item=population.language)
    assert update_auc(run, "item") > 0.8
    with pytest.raises(tlt.TrajectoryError, match="one 'item', stay in one fold.*groups="):
        update_auc(run, "topic")


def test_controls_of_coherence(population):
    found = tlt.aggregate(population)
    assert (found.coherence[0, 1:] > 0.4).all() and abs(found.sign_flip_coherence).max() < 0.15
    noise = population.assign(
        state=population.state.copy(data=np.random.default_rng(0).normal(size=population.state.shape))
    )
    found = tlt.aggregate(noise, by=["language", "task"])
    assert abs(found.held_out_coherence.mean()) < 0.03
    assert found.coherence.mean() == pytest.approx(16**-0.5, abs=0.03)


def test_shuffled_labels_give_chance(population):
    sweep = tlt.probe(population, "language", k=[3], groups="item")
    assert sweep.auc.sel(features="update") > 0.8 and abs(sweep.auc.sel(features="shuffled") - 0.5) < 0.08
    random = labels(population, np.random.default_rng(0).permutation(192) % 2)
    assert abs(tlt.probe(population, random, k=[3]).auc - 0.5).max() < 0.13


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("step", [2, 8])  # with few training prompts the features are rotated into their span
def test_the_probe_is_the_one_on_vocabulary_sized_features(population, folder, center, step):
    oracle = oracle_of(folder("llama"), None)
    z = np.stack([oracle.logits(oracle.run(text)["residual"]) for text in population.text.values])
    update = np.diff(z - center * z.mean(-1, keepdims=True), axis=1)[:, :2]
    blocks, y = np.concatenate([update, update.sum(1, keepdims=True)], 1), population.topic.values == "travel"
    train = np.arange(192) % step == 0
    blocks -= blocks[train].mean(0)
    x = (blocks / np.sqrt((blocks[train] ** 2).sum(-1).mean(0))[:, None]).reshape(192, -1)
    literal = LogisticRegression(C=10, tol=1e-9, max_iter=9999).fit(x[train], y[train])
    sweep = tlt.probe(population.isel(prompt=train), "topic", k=[2], test=population.isel(prompt=~train), center=center)
    close(sweep.auc.sel(features="update", k=2), roc_auc_score(y[~train], literal.decision_function(x[~train])))
