"""Every sweep takes every metric. test_cells.py holds the values of maps to literal ones."""

import numpy as np
import pytest
from oracle import close, oracle_of
from scipy.special import log_softmax, logsumexp

import tl_trajectory as tlt

CLOZE = tlt.Prompt.cloze("q12:", ["the cat is", "a dog", "yes"], 1)
PROMPTS = {"token": tlt.Prompt("q12:", list("ABC"), "B"), "whole": CLOZE, "open": tlt.Prompt("q12:", answer="a dog")}


def entropy(logits, prompts):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def by_hand(oracle, prompt, metric, text=None, **changes):
    unedited = log_softmax(oracle.run(prompt.text)["logits"].double().numpy())
    log_p = log_softmax(oracle.run(text or prompt.text, **changes)["logits"].double().numpy())
    if metric == "probability":
        return np.exp(logsumexp(log_p[oracle.group(prompt.answer)]))
    return np.exp(unedited) @ (unedited - log_p) if metric == "kl" else -np.exp(log_p) @ log_p


@pytest.mark.parametrize("metric", ["probability", "kl", entropy])
def test_the_other_sweeps(model, folder, questions, metric):
    oracle, (prompt, source) = oracle_of(folder("llama"), None), questions[:2]
    before = by_hand(oracle, prompt, metric)
    skips = tlt.skip_sweep(model, questions, 1, metric=metric)
    close(
        skips["shift"][0],
        [by_hand(oracle, prompt, metric, hooks=oracle.skipping([i])) - before for i in range(4)],
        1e-3,
    )
    spans = tlt.span_effects(model, questions, "question", metric=metric)
    start, end = prompt.spans["question"]
    close(spans["shift"][0, 0], by_hand(oracle, prompt, metric, prompt.text[:start] + prompt.text[end:]) - before, 1e-3)
    live = tlt.substitution_sweep(model, "mlp", [1], targets=questions[::2], sources=questions[1::2], metric=metric)
    written = oracle.run(source.text)["mlp"][1]
    hook = (oracle.module(1, "mlp"), lambda module, args, output: output[0, -1].copy_(written) is None or None)
    close(live.live_shift[0, 0], by_hand(oracle, prompt, metric, hooks=[hook]) - before, 1e-3)
    unit = {"kl": "(KL, nats)", entropy: "(entropy)"}.get(metric, "(probability)")
    assert unit in tlt.plot.skip_sweep(skips).get_ylabel() and unit in tlt.plot.substitution(live).get_ylabel()
    assert unit in tlt.plot.span_effects(spans).get_xlabel() and "replay_shift" not in live
    assert tlt.summary(skips).mean_shift_low.notna().all() and "the live shift is" in tlt.report(live).html


@pytest.fixture(scope="module")
def precise(folder):
    return tlt.load_model(folder("llama"), dtype="float64")


@pytest.mark.parametrize("metric", ["margin", "probability", "log_probability", "probability_difference", entropy])
@pytest.mark.parametrize("kind", PROMPTS)
def test_the_gradient_of_each_metric_is_its_slope(precise, kind, metric):
    """Between a faint edit and its opposite, the curvature cancels, and the estimate is the exact shift."""

    def sweep(scale):
        arguments = dict(sources=PROMPTS[kind], over=None, method="gradient", draws=1, metric=metric)
        return tlt.patch_sweep(
            precise, PROMPTS[kind], "residual", edits=tlt.Noise(position=2, scale=scale), **arguments
        )

    if (kind, metric) == ("open", "probability_difference"):
        with pytest.raises(tlt.TrajectoryError, match="no other options"):
            sweep(0.005)
        return
    up, down = sweep(0.005), sweep(-0.005)
    close(up["shift"] - down["shift"], up.exact_shift - down.exact_shift, 0.005)
    assert abs(up.exact_shift - down.exact_shift).max() > 0


def test_recovery_follows_the_metric(model):
    source = tlt.Prompt("q34:")
    for metric in ("probability", "kl"):
        sweep = tlt.patch_sweep(model, CLOZE, "residual_pre", sources=source, over=None, metric=metric)
        close(sweep.recovery, np.ones(4), 1e-3)
    own, other = (np.exp(tlt.trace(model, CLOZE.replace_text("12", text)).score[0, -1, 1]) for text in ("12", "34"))
    close(tlt.patch_sweep(model, CLOZE, "mlp", sources=source, metric="probability").source_gap, other - own, 1e-3)


def test_plain_texts_have_a_kl_but_no_margin(model):
    assert (tlt.patch_sweep(model, "q12:", "mlp", sources="zeros", over=None, metric="kl")["shift"] > 0).all()
    with pytest.raises(tlt.TrajectoryError, match='Try metric="kl"'):
        tlt.patch_sweep(model, "q12:", "mlp", sources="zeros")


def test_a_folder_knows_its_function(model, questions, tmp_path):
    def sweep(metric, **options):
        return tlt.patch_sweep(model, questions, "mlp", sources="zeros", over=None, metric=metric, **options)

    sweep(entropy, out=tmp_path, shard=(0, 2))
    close(sweep(entropy, out=tmp_path)["shift"], sweep(entropy)["shift"], 1e-3)
    for other in ("kl", lambda logits, prompts: logits[:, 0]):
        with pytest.raises(tlt.TrajectoryError, match="metric: entropy"):
            sweep(other, out=tmp_path)


REFUSED = {
    "is not known": dict(metric="logit_diff"),
    "no slope": dict(metric="kl", method="gradient"),
    "one finite number for each prompt": dict(metric=lambda logits, prompts: logits.mean()),
    "has no gradient": dict(metric=lambda logits, prompts: logits[:, 0].detach(), method="gradient"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(model, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.patch_sweep(model, CLOZE, "mlp", sources="zeros", **REFUSED[message])
