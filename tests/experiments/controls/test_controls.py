"""The controls of substitution, windows and spans."""

from types import SimpleNamespace

import numpy as np
import populations
import pytest
import torch
from oracle import close, first, margin, oracle_of, with_first

import tl_trajectory as tlt
from tl_trajectory.analysis.catalog import restated
from tl_trajectory.experiments.controls.span_effects import _effects
from tl_trajectory.readout.metrics import Metric


@pytest.mark.parametrize("family", ["llama", "gemma2", "t5"])
def test_the_frozen_patch_and_the_letter_free_mean(load, folder, questions, family):
    oracle, target, sources = oracle_of(folder(family), None), questions[0], questions[1:4]
    sweep = tlt.substitution_sweep(load(family), "mlp", [1, 2], targets=target, sources=sources)
    own, *given = (oracle.run(prompt.text) for prompt in (target, *sources))

    def shift(logits):
        return margin(oracle.option_scores(logits, target), 0) - margin(oracle.scores(target)[-1], 0)

    frozen = [own["residual"][-1] + (source["mlp"] - own["mlp"])[1:3].sum(0) for source in given]
    close(sweep.frozen_shift[0], shift(oracle.logits(torch.stack(frozen))))
    mean = (given[0]["mlp"] + given[2]["mlp"]) / 4 + given[1]["mlp"] / 2  # the answers are B, A and B

    def patch(layer):
        return lambda module, args, out: with_first(out, torch.cat([first(out)[:, :-1], mean[layer][None, None]], 1))

    patched = oracle.run(target.text, [(oracle.module(layer, "mlp"), patch(layer)) for layer in (1, 2)])
    close(sweep.letter_free_shift[0], shift(patched["logits"].numpy()))
    close(sweep.source_lead[0], [np.diff(np.sort(oracle.scores(source)[-1]))[-1] for source in sources])


def test_matching_on_the_lead_removes_a_difference_that_is_only_confidence():
    sweep = populations.substitution_sweep(populations.noise_of("Gaussian"), 400)
    lead = sweep.source_lead + (sweep.pair != "control")
    table = restated(sweep.assign(source_lead=lead, live_shift=lead))
    plain, matched = (table.sel(contrast=name) for name in ("wrong_source", "matched_wrong_source"))
    assert plain.contrast_difference_low > 0.5 and abs(matched.contrast_difference) < 0.1
    far = restated(sweep.assign(source_lead=lead + 9 * (sweep.pair != "control")))
    assert "part of their contrast is confidence" in far.attrs["doubts"]


def test_few_sources_are_said_to_be_few(model, questions, run):
    with pytest.warns(tlt.TrajectoryWarning, match="only 2 sources.*conditional"):
        tlt.substitution_sweep(model, "mlp", [1], targets=questions[:3], sources=questions[4:])
    with pytest.warns(tlt.TrajectoryWarning, match="one source.*conditional"):
        tlt.replay(run, "mlp", [1], targets=run.prompt[:20], sources=run.prompt[20:], pairing="first")


def test_a_table_that_is_too_large_is_refused_before_the_model_loads():
    many = [tlt.Prompt(f"{i}", ["A", "B"], "A") for i in range(10_000)]
    with pytest.raises(tlt.TrajectoryError, match="10,000 targets and 10,000 sources.*GB.*patch_sweep"):
        tlt.substitution_sweep("no model", "mlp", [1], targets=many, sources=many, pairing="one_to_one")


def test_the_rows_of_table_3_and_the_slope_of_rotation():
    sweep = restated(populations.skip_sweep(populations.noise_of("Gaussian"), 100))
    shares = sweep.flipped.values.mean(0)
    random = sweep.sel(window_kind="random")
    close(
        [random.window_kind_flip_share, random.window_kind_flip_share_std],
        [shares[1::2].mean(), shares[1::2].std(ddof=1)],
    )
    close(sweep.window_kind_minus_fragile.sel(window_kind="critical"), shares[0] - shares[7])
    assert sweep.window_kind_minus_fragile_high.sel(window_kind="fragile") == 0
    rotation = sweep.window_rotation.values
    columns = np.c_[rotation / rotation.std(), np.ones(8), np.arange(8), np.log(sweep.window_update_size)]
    close(sweep.rotation_slope, [np.linalg.lstsq(own, shares)[0][0] for own in (columns[:, :2], columns)])


def test_overlapping_windows_are_warned_of(model, prompts, run):
    with pytest.warns(tlt.TrajectoryWarning, match="share 2 of their 2 blocks"):
        sweep = tlt.skip_sweep(model, prompts[:4], 2, run=run)
    close(sweep.window_rotation[-1], tlt.aggregate(run).corrected_rotation[0, 2:].mean())


def test_jitter_alone_moves_the_papers_effect_but_not_the_tested_one(questions):
    rng = np.random.default_rng(0)
    cells = [(row, "question") for row in range(2000)]
    before, after = ({"score": scores} for scores in rng.normal(size=(2, 2000, 4)))
    measured = SimpleNamespace(own=before, changed=after, rows=np.arange(2000), shift=np.nan)
    variables = _effects(Metric(), [questions[0]] * 2000, ["question"], cells, measured)
    variables["answer"] = ("prompt", ["A"] * 2000)
    table = tlt.summary(
        populations.result("span_effects", 2000, variables, {"span": ["question"]}, threshold=0.05)
    ).iloc[0]
    assert table.mean_high < -0.5 and table.centered_mean_low < 0 < table.centered_mean_high and table.p_value > 0.05


def test_deleting_the_correct_option_against_a_wrong_one(model, questions):
    prompt = questions[0]
    before = tlt.trace(model, prompt).score.values[0, -1]
    drops = []
    for place, label in enumerate("ABCD"):
        fall = before - tlt.trace(model, prompt, edits=tlt.DeleteSpan(f"option_{label}")).score.values[0, -1]
        drops.append(fall[place] - np.delete(fall, place).mean())
    wanted = [drops[0], np.mean(drops[1:]), drops[0] - np.mean(drops[1:])]
    close(tlt.span_effects(model, prompt).deleted_option_drop, wanted, 1e-3)
