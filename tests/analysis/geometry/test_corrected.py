"""Corrected geometry against sums over distinct pairs of prompts, and against a known truth."""

import numpy as np
import populations
import pytest
from oracle import close, same_numbers
from scipy import stats
from sklearn.metrics import precision_score

import tl_trajectory as tlt
from tl_trajectory.analysis.limits import VARIABLE
from tl_trajectory.analysis.probes.design import Design


def simulated(n, coherence=0.6, seed=0):
    return populations.run(populations.noise_of("Gaussian", seed), n, coherence=coherence)


def between_prompts(first, second):
    products = first @ second.T
    return products.sum() - products.trace()


def corrected_cosine(first, second):
    return between_prompts(first, second) / (between_prompts(first, first) * between_prompts(second, second)) ** 0.5


def squared_coherence(x):
    size = np.linalg.norm(x, axis=1)
    a, b = between_prompts(x, x / size[:, None]), between_prompts(x, x)
    return a / (len(x) * (len(x) - 1)) * (max(a, 0) + 0.1 * size.sum()) / (max(b, 0) + 0.1 * (size**2).sum())


def jackknife(statistic, *arrays):
    n = len(arrays[0])
    left_out = [statistic(*(np.delete(array, i, 0) for array in arrays)) for i in range(n)]
    return statistic(*arrays) + np.array([0, -1, 1]) * stats.t.ppf(0.975, n - 1) * ((n - 1) * np.var(left_out)) ** 0.5


def bounds(result, name):
    return np.array([result[name + end] for end in ("", "_low", "_high")])


def test_estimates_and_intervals_equal_the_literal_jackknife():
    run = simulated(24)
    geometry = tlt.aggregate(run, by="group").isel(group=1)
    z = run.state.values[run["group"].values == 1].astype(float)
    update = np.diff(z, axis=1)
    g = jackknife(lambda x: -np.log(1 - squared_coherence(x)), update[:, 2])
    close(bounds(geometry, "corrected_coherence")[:, 3], np.sqrt(1 - np.exp(-g)))
    cosines = jackknife(corrected_cosine, update[:, 1], update[:, 2])
    close(bounds(geometry, "corrected_rotation")[:, 3], np.degrees(np.arccos(cosines[[0, 2, 1]])))
    span = jackknife(corrected_cosine, z[:, 3] - z[:, 1], z[:, -1] - z[:, 0])
    close(bounds(geometry, "corrected_span_cosine")[:, 1, 3], span.clip(-1, 1))


def test_small_groups_are_not_biased_as_the_papers_values_are():
    population = simulated(8000, coherence=0.3)
    population = population.isel(prompt=population["group"].values == 0)
    truth = tlt.aggregate(population).isel(group=0)
    small = tlt.aggregate(population.assign(part=("prompt", np.arange(4000) // 32)), by="part").median("group")
    for name, tolerance, bias in (("coherence", 0.01, 0.03), ("rotation", 2, 4)):
        assert abs((small[f"corrected_{name}"] - truth[name]).mean()) < tolerance
        assert (small[name] - truth[name]).mean() > bias


def test_copies_of_a_row_add_nothing():
    run = simulated(12)
    copies = run.isel(prompt=np.tile(np.arange(12), 5)).assign_attrs(rows="tokens")
    copies = copies.assign(parent=("prompt", copies.prompt.values)).assign_coords(prompt=list(map(str, range(60))))
    for name in ("corrected_coherence", "corrected_rotation", "corrected_span_cosine"):
        close(bounds(tlt.aggregate(copies), name), bounds(tlt.aggregate(run), name))


def test_a_window_is_certain_only_with_enough_prompts():
    certainty = [tlt.aggregate(simulated(n, 0.3), width=1).fragile_certainty.item() for n in (10, 4000)]
    assert certainty[0] < 0.8 < 0.95 < certainty[1]


def test_the_corrected_gap_and_the_nearest_centroid():
    run = simulated(24, coherence=0.4)
    result = tlt.similarity(run, by="group", permutations=9)
    update, group = np.diff(run.state.values.astype(float), axis=1), run["group"].values

    def gap(first, second):
        lengths = [(between_prompts(x, x) / len(x) / (len(x) - 1)) ** 0.5 for x in (first, second)]
        return 1 - first.mean(0) @ second.mean(0) / np.prod(lengths)

    first, second = update[group == 0, 2], update[group == 1, 2]
    ends = [jackknife(lambda x: gap(x, second), first), jackknife(lambda x: gap(first, x), second)]
    variances = np.array([((own[2] - own[0]) / stats.t.ppf(0.975, 11)) ** 2 for own in ends])
    half_width = stats.t.ppf(0.975, 11 * variances.sum() ** 2 / (variances**2).sum()) * variances.sum() ** 0.5
    estimate = gap(first, second)
    left_out = [(gap(np.delete(first, i, 0), second), gap(first, np.delete(second, i, 0))) for i in range(12)]
    unbiased = estimate - 11 * (np.mean(left_out, 0) - estimate).sum()
    wanted = [estimate, min(estimate, unbiased) - half_width, max(estimate, unbiased) + half_width]
    close(bounds(result, "layer_corrected_gap")[:, 3], np.clip(wanted, 0, 2))
    for metric, values in (("update", update), ("kl", run.kl.values[..., None])):
        scaled = (values / values.var(0).sum(-1, keepdims=True) ** 0.5).reshape(24, -1)
        others = ~np.eye(24, dtype=bool)
        distances = [
            [((x - scaled[others[i] & (group == g)].mean(0)) ** 2).sum() for g in (0, 1)] for i, x in enumerate(scaled)
        ]
        assert result.accuracy.sel(metric=metric) == np.mean(np.argmin(distances, 1) == group)
    close((result.within_by_layer - result.between_by_layer).sel(metric="update"), result.layer_gap)
    close(result.within_by_layer.sel(metric="kl")[-1], result.within.sel(metric="kl"))


def test_a_small_gap_is_covered_where_updates_differ_only_in_length():
    run = simulated(64)
    angle = 0.05 * run["group"].values
    direction = np.zeros((64, 1, run.sizes["axis"]))
    direction[:, 0, :2] = np.c_[np.cos(angle), np.sin(angle)]
    updates = np.random.default_rng(0).uniform(0.5, 1.5, (64, run.sizes["layer"], 1)) * direction
    result = tlt.similarity(run.assign(state=run.state.copy(data=updates.cumsum(1))), by="group", permutations=9)
    _, low, high = bounds(result, "layer_corrected_gap")[:, 1:]
    assert (low < 1 - np.cos(0.05)).all() and (1 - np.cos(0.05) < high).all()


def test_a_tight_memory_limit_changes_nothing_or_refuses_at_once(monkeypatch):
    run = simulated(64)
    analyses = {
        "similarity of 2 groups": lambda: tlt.similarity(run, by="group", permutations=99),
        "probe on 52 prompts": lambda: tlt.probe(run, "group", seeds=[0]),
    }
    for what, analyse in analyses.items():
        monkeypatch.delenv(VARIABLE, raising=False)
        roomy = analyse()
        monkeypatch.setenv(VARIABLE, "0.00015")
        same_numbers(analyse(), roomy)
        monkeypatch.setenv(VARIABLE, "0.00001")
        with pytest.raises(tlt.TrajectoryError, match=f"{what}.*GB.*{VARIABLE}"):
            analyse()


def test_the_probes_baseline_and_positive_class():
    run = simulated(200, coherence=0.15)
    train, test = run.isel(prompt=slice(120)), run.isel(prompt=slice(120, None))
    sweep = tlt.probe(train, "group", k=[2], test=test, seeds=[0], positive=0).sel(k=2)
    fitted = tlt.fit_probe(train, "group", 2)
    logits = (
        np.einsum("pla,cla->pc", test.state.diff("layer")[:, :2], fitted.weight[..., :-1]) + fitted.intercept.values
    )
    close(sweep.precision.sel(features="update"), precision_score(test["group"], logits.argmax(1), pos_label=0))
    state_as_update = [
        part.assign(state=part.state[:, [2] * 6].values * part.layer.clip(0, 1).values[:, None] + 0 * part.state)
        for part in (train, test)
    ]
    wanted = tlt.probe(state_as_update[0], "group", k=[1], test=state_as_update[1], seeds=[0]).auc.sel(
        features="update"
    )
    close(sweep.state_auc, wanted[0])
    with pytest.raises(tlt.TrajectoryError, match="positive='x' is none of the classes"):
        tlt.probe(run, "group", positive="x")


def test_features_that_never_vary_predict_the_prior():
    (linear,) = Design([np.ones((6, 20))], 1, np.arange(6)).fit([np.array([0, 1, 1, 0, 1, 1])], 10)
    close(linear.probabilities([np.ones((1, 20))]), [[1 / 3, 2 / 3]])
