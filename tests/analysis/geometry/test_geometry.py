"""Geometry against literal float64 calculations on whole-vocabulary logits."""

import json
from functools import cache

import numpy as np
import pytest
import xarray as xr
from oracle import close, oracle_of
from scipy.special import log_softmax

import tl_trajectory as tlt
from tl_trajectory.analysis.geometry.states import Sums

CASES = [
    ("openai-community/gpt2", None),
    ("gemma2", None),
    ("llama", None),
    ("bert", None),
    ("t5", None),
    ("t5", "encoder"),
]
PROMPTS = [
    tlt.Prompt(p.text, id=p.id, meta=p.meta)
    for p in tlt.sample_prompts(
        "multilingual", where={"language": ["English", "German"]}, limit=16, stratify="language"
    )
]


def cos(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


@pytest.fixture(scope="module")
def traced(load, folder):
    @cache
    def both(family, stack, lens="norm"):
        oracle = oracle_of(folder(family), stack)
        streams = [oracle.run(prompt.text)["residual"] for prompt in PROMPTS]
        logits = np.stack([oracle.logits(stream, lens, cap=False) for stream in streams])
        return (
            tlt.trace(load(family), PROMPTS, keep=("states", "vocabulary"), stack=stack, lens=lens),
            logits,
            np.stack(streams),
            oracle,
        )

    return both


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(("family", "stack", "lens"), [*((*case, "norm") for case in CASES), ("llama", None, "raw")])
def test_aggregate(traced, load, family, stack, lens, center):
    run, raw, streams, _ = traced(family, stack, lens)
    found = tlt.aggregate(run, by="language", center=center, width=1)
    rows = (run.language == "German").values
    z = raw[rows] - center * raw[rows].mean(-1, keepdims=True)
    update, group, n_layers = np.diff(z, axis=1), found.sel(group="German"), z.shape[1]
    centroid = update.mean(0)
    close(found.agreement[rows, 1:], cos(update, centroid))
    close(group.coherence[1:], cos(update, centroid).mean(0))
    close(group.held_out_coherence[1:], cos(update, update.sum(0) - update).mean(0))
    close(group.update_size[1:], np.linalg.norm(update, axis=-1).mean(0))
    close(group.cumulative_size[1:], np.linalg.norm(centroid.cumsum(0), axis=-1))
    rotation = np.degrees(np.arccos(cos(centroid[1:], centroid[:-1])))
    close(group.rotation, np.r_[np.nan, np.nan, rotation])
    assert (group.fragile.values.argmax(), group.critical.values.argmax()) == (
        rotation.argmax() + 2,
        rotation.argmin() + 2,
    )
    mean, maps = z.mean(0), np.full((3, n_layers, n_layers), np.nan)
    for i, j in zip(*np.triu_indices(n_layers, 1), strict=True):
        span = (mean[j] - mean[i]) / (j - i)
        maps[:, i, j] = (
            np.linalg.norm(span),
            cos(span, mean[-1] - mean[0]),
            (raw[rows, j] - raw[rows, i]).mean() / (j - i),
        )
    for name, wanted in zip(("span_magnitude", "span_cosine", "span_mean"), maps, strict=True):
        close(group[name], wanted)
    close(group.logit_cosine[1:], cos(z[:, 1:], z[:, :-1]).mean(0))
    close(group.hidden_cosine[1:], cos(streams[rows, 1:], streams[rows, :-1]).mean(0))

    tokens = tlt.centroid_tokens(load(family), found, 3).sel(group="German")
    close(tokens.change.sel(side="top"), -np.sort(-centroid)[:, :3])
    close(np.take_along_axis(centroid, tokens.token_id.sel(side="bottom").values, 1), np.sort(centroid)[:, :3])
    order = np.random.default_rng(0).permutation(z.shape[-1])
    control = tlt.permutation_control(load(family), found).sel(group="German")[1:]
    np.testing.assert_allclose(control, cos(update[..., order], centroid).mean(0), atol=1e-4)
    token = tlt.token_span_map(load(family), run, 77, by="language", center=center).sel(group="German")
    close(token.span_token_mean[0, 1:], ((z[:, 1:, 77] - z[:, :1, 77]) / np.arange(1, n_layers)).mean(0))
    close(token.span_token_variance[0, 1:], ((z[:, 1:, 77] - z[:, :1, 77]) / np.arange(1, n_layers)).var(0, ddof=1))


@pytest.mark.parametrize(("family", "stack"), CASES)
def test_distributions(traced, family, stack):
    run, raw, _, oracle = traced(family, stack)
    log_p = log_softmax(oracle.cap * np.tanh(raw / oracle.cap) if oracle.cap else raw, -1)
    p = np.exp(log_p)
    close(run.entropy, -(p * log_p).sum(-1))
    close(run.kl[:, 1:], (p[:, :-1] * (log_p[:, :-1] - log_p[:, 1:])).sum(-1))
    close(run.kl_to_last, (p * (log_p - log_p[:, -1:])).sum(-1))
    close(run.top_probability[..., 0], p.max(-1))


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize(("family", "stack"), CASES)
def test_similarity(traced, family, stack, center):
    """Each group is one prompt many times over, so every split has known centroids."""
    run, raw, *_ = traced(family, stack)
    repeated = (
        run.isel(prompt=[0] * 8 + [5] * 8)
        .assign_coords(prompt=list("abcdefghijklmnop"))
        .assign(g=("prompt", [0] * 8 + [1] * 8))
    )
    found, z = (
        tlt.similarity(repeated, by="g", center=center, permutations=200),
        raw - center * raw.mean(-1, keepdims=True),
    )
    by_layer = cos(np.diff(z[0], axis=0), np.diff(z[5], axis=0))
    wanted = [
        by_layer.mean(),
        cos(z[0, -1] - z[0, 0], z[5, -1] - z[5, 0]),
        cos(run.kl[0, 1:].values, run.kl[5, 1:].values),
    ]
    close(found.between.sel(metric=["update", "end_to_end", "kl"]), wanted)
    close(found.within, np.ones(6))
    np.testing.assert_allclose(found.layer_gap[1:], 1 - by_layer, atol=1e-4)
    assert found.p_value.isnull().all() and found.gap_low.isnull().all()  # two texts are no evidence of more


@pytest.mark.parametrize("vocabulary", [[9, 40, 41, 200, " A"], 12])
def test_restricted_vocabulary(traced, model, vocabulary):
    run = tlt.trace(model, PROMPTS, vocabulary=vocabulary, keep=("states", "vocabulary"))
    tokens = json.loads(run.attrs["vocabulary"])
    z = traced("llama", None)[1][..., tokens]
    update, found = np.diff(z, axis=1), tlt.aggregate(run, center=False)
    assert len(tokens) in (5, 12)
    close(found.coherence[0, 1:], cos(update, update.mean(0)).mean(0))
    close(run.entropy, -(np.exp(log_softmax(z, -1)) * log_softmax(z, -1)).sum(-1))
    assert (
        tlt.centroid_tokens(model, found, 1).token_id[0, :, 0, 0] == np.array(tokens)[update.mean(0).argmax(1)]
    ).all()


def test_sums_of_parts_equal_the_whole():
    values, cell = np.random.default_rng(0).normal(size=(30, 2, 3)), np.arange(30) % 4 - 1
    sums = Sums(3, 2, 3)
    for rows in np.array_split(np.arange(30)[::-1], 7):
        sums.add(cell[rows], values[rows])
    np.testing.assert_allclose(sums.mean, [values[cell == i].mean(0) for i in range(3)])


def test_undefined_results_are_errors_or_nan(run, load, prompts):
    with pytest.warns(tlt.TrajectoryWarning, match="group of one"):
        one = tlt.aggregate(run.isel(prompt=0))
    assert one.coherence.isnull().all() and one.span_cosine[0, 0, 3] == pytest.approx(1)
    other = tlt.trace(load("gpt2"), prompts, keep=("states", "vocabulary"))
    biology = run.sel(prompt=run.subject == "biology")
    for call, message in (
        (lambda: tlt.aggregate(run, by="language"), "no field 'language'.*subject"),
        (lambda: tlt.aggregate(run.isel(layer=[0, 2])), "lacks some of its layers"),
        (lambda: tlt.aggregate(run.drop_vars("state")), 'keep="states"'),
        (lambda: tlt.aggregate(xr.concat([run, other], "prompt")), "different models"),
        (lambda: tlt.similarity(run, other), "different models"),
        (lambda: tlt.similarity(biology, by="subject"), "two groups or more"),
        (lambda: tlt.similarity(run.isel(prompt=slice(12)), by="subject"), "at least 8 prompts"),
        (lambda: tlt.probe(biology, "subject"), "two classes or more"),
        (lambda: tlt.probe(run, "subject", k=[4]), "out of range"),
        (lambda: tlt.probe(run, "subject", test=run), "also training prompts"),
        (lambda: tlt.centroid_tokens(load("gpt2"), tlt.aggregate(run)), "head differs"),
    ):
        with pytest.raises(tlt.TrajectoryError, match=message):
            call()
