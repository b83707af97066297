from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import close, margin, oracle_of, same_numbers

import tl_trajectory as tlt

some = pytest.mark.parametrize("family", ["llama", "pythia", "gemma2", "mistral", "bert", "flan"])


@some
def test_skip_sweep_equals_one_trace_a_window(load, questions, family):
    model = load(family)
    sweep, clean = tlt.skip_sweep(model, questions, 2, batch_tokens=60), tlt.trace(model, questions)
    same_numbers(sweep, tlt.skip_sweep(model, questions, 2, layout="plain"))
    for start in range(3):
        change = tlt.compare(
            clean, tlt.trace(model, questions, edits=tlt.SkipBlocks([start, start + 1]), layout="plain")
        )
        for name in ("flipped", "choice_shift", "flip_share", "borderline_flip_share", "median_choice_shift"):
            close(sweep[name].sel(window=start), change[name])


def test_skip_sweep_without_options(model, folder):
    texts, oracle = ["What is", "the cat", "Mary", "a b c"], oracle_of(folder("llama"), None)
    sweep = tlt.skip_sweep(model, texts, 1, windows=[2])
    for row, text in enumerate(texts):
        before, after = (oracle.run(text, hooks=oracle.skipping(layers))["logits"].numpy() for layers in ([], [2]))
        assert sweep.flipped[row, 0] == (before.argmax() != after.argmax())
        close(sweep.choice_shift[row, 0], margin(after, before.argmax()) - margin(before, before.argmax()))


def test_the_papers_windows(model, prompts, run):
    sweep, rotation = tlt.skip_sweep(model, prompts, 1, windows="paper", n_random=2), tlt.aggregate(run).rotation[0]
    assert sweep.window[sweep.fragile] == rotation.idxmax() and sweep.window[sweep.critical] == rotation.idxmin()
    assert sweep.random.sum() == 2 and sweep.borderline.sum() == 8
    for arguments in ({"width": 5}, {"width": 2, "windows": [3]}, {"width": 3, "windows": "paper"}):
        with pytest.raises(tlt.TrajectoryError, match="out of range|no fragile window"):
            tlt.skip_sweep(model, prompts, **arguments)


@some
@pytest.mark.parametrize("component", ["attention", "mlp"])
def test_substitution_sweep_equals_single_patches_and_replay(load, questions, family, component):
    model, targets, sources = load(family), questions[:3], questions[3:]
    sweep = tlt.substitution_sweep(model, component, [1, 2], targets=targets, sources=sources, batch_tokens=50)
    run = tlt.trace(model, questions)
    patched = [tlt.trace(model, targets, edits=tlt.Substitute(component, [1, 2], s), layout="plain") for s in sources]
    live = np.stack([p.margin[:, -1] - run.margin[:3, -1] for p in patched], 1)
    np.testing.assert_allclose(sweep.live_shift, live, atol=1e-4 * float(abs(run.score).max()))
    replayed, pooled = tlt.replay(run, component, [1, 2], targets=targets, sources=sources), sweep.sel(pairs="all")
    np.testing.assert_allclose(pooled.mean_replay_shift, replayed.mean_shift, atol=1e-5)
    x, y = sweep.live_shift.values.ravel(), sweep.replay_shift.values.ravel()
    close(pooled.correlation, np.corrcoef(x, y)[0, 1])
    assert pooled.sign_agreement == np.mean(np.sign(x) == np.sign(y))
    assert ((sweep.pair == "same_answer").values == [[t.answer == s.answer for s in sources] for t in targets]).all()


def test_substitution_takes_layers_that_can_be_read_only_once(model, questions):
    sweep = tlt.substitution_sweep(model, "mlp", iter([1, 2]), targets=questions[:2], sources=questions[2])
    before = tlt.trace(model, questions[:2])
    after = tlt.trace(model, questions[:2], edits=tlt.Substitute("mlp", [1, 2], questions[2]))
    close(sweep.live_shift[:, 0], after.margin[:, -1] - before.margin[:, -1])


def test_substitution_pairings_and_controls(model, prompts, run):
    wrong = [p for p, right in zip(prompts, run.correct, strict=True) if not right]
    right = [p for p in prompts if p not in wrong]
    for pairing, n in (("first", len(wrong)), ("one_to_one", len(right))):
        sweep = tlt.substitution_sweep(model, "mlp", [3], targets=wrong, sources=right, controls=wrong, pairing=pairing)
        replayed = tlt.replay(run, "mlp", [3], targets=wrong, sources=right, pairing=pairing)
        assert sweep.n_pairs.sel(pairs="all") == replayed.n_pairs == n
        close(sweep.mean_replay_shift.sel(pairs="all"), replayed.mean_shift)
    assert sweep.n_pairs.sel(pairs="control") == sum(
        t.answer == run.prediction.sel(prompt=c.id) for t in wrong for c in wrong
    )
    with pytest.raises(tlt.TrajectoryError, match="no source prompt.*stable-correct"):
        tlt.substitution_sweep(model, "mlp", [3], targets=wrong, sources=[])


@some
@pytest.mark.parametrize(("method", "edit"), [("delete", tlt.DeleteSpan), ("mask", tlt.MaskSpan)])
def test_span_effects_hold_the_competitor_fixed(load, questions, family, method, edit):
    model, prompt = load(family), questions[0]
    effects, clean = tlt.span_effects(model, questions, method=method), tlt.trace(model, prompt)
    rival = clean.competitor.values[0, -1]
    assert ("cue" in effects.span) == (family in ("bert", "flan"))
    for span in effects.span.values:
        score = tlt.trace(model, prompt, edits=edit(span), layout="plain").score[0, -1]
        wanted = clean.margin[0, -1] - (score.sel(option=prompt.answer) - score.sel(option=rival))
        np.testing.assert_allclose(
            effects.effect.sel(prompt="q0", span=span), wanted, atol=1e-4 * float(abs(score).max())
        )
    roles = effects.span_role.sel(prompt="q0").to_series()
    assert (roles["option_A"], roles[f"option_{rival}"], roles["question"]) == (
        "correct_option",
        "competitor",
        "question",
    )
    assert effects.effect.sel(prompt="q2", span="option_C").isnull()
    close(effects.role_mean.sel(role="question"), effects.effect.sel(span="question").mean())
    assert "effect_based_mean" not in effects


def test_sentences_and_unknown_spans(model):
    prompt = tlt.Prompt("One. Two 3.5 cats! 猫だ。So", ["yes", "no"], "no")
    effects = tlt.span_effects(model, prompt, "sentences").isel(prompt=0)
    assert [prompt.text[a:b] for a, b in zip(effects.span_start.values, effects.span_end.values, strict=True)] == [
        "One. ",
        "Two 3.5 cats! ",
        "猫だ。",
    ]
    with pytest.raises(tlt.TrajectoryError, match="No prompt has the span 'x'"):
        tlt.span_effects(model, prompt, ["x"])


def test_order_control_equals_tracing_rotated_questions(model):
    choices, template = ["yes", "no", "both"], tlt.Template("")
    rotations = [
        tlt.Prompt.multiple_choice("What?", choices[-r:] + choices[:-r], r, id=str(r), template=template)
        for r in range(3)
    ]
    two = tlt.Prompt.multiple_choice("Why?", ["a", "b"], 0)
    found, run = tlt.order_control(model, [rotations[0], two]), tlt.trace(model, rotations)
    chosen = ["ABC"[("ABC".index(label) - r) % 3] for r, label in enumerate(run.prediction.values)]
    assert list(found.choice[0]) == chosen and found.choice[1, 2] == ""
    assert list(found.regime[0]) == list(tlt.regimes(run))
    assert found.choice_survives[0] == (len(set(chosen)) == 1)
    close(found.lead_share[0], (run.score == run.score.max("option")).mean("prompt"))


@pytest.mark.parametrize("center", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "bert", "t5"])
def test_a_saved_probe_scores_as_fitted_and_stops_early(load, prompts, family, center, tmp_path, monkeypatch):
    model = load(family)
    run = tlt.trace(model, prompts, eos=family == "gpt2")
    fitted = tlt.load(tlt.save(tlt.fit_probe(run, "subject", 2, center=center), tmp_path / "probe.nc"))
    last = getattr(model, "decoder_blocks" if family == "t5" else "blocks")[3].mlp.out.original_component
    monkeypatch.setattr(last, "forward", None)
    scored = tlt.apply_probe(model, fitted, prompts)
    updates = np.concatenate(
        [run.state.diff("layer"), run.mean_logit.diff("layer").values[..., None] * 320**0.5 * (not center)], -1
    )
    logits = np.einsum("pla,cla->pc", updates[:, :2], fitted.weight) + fitted.intercept.values
    close(scored.probability, torch.tensor(logits).softmax(-1))
    with pytest.raises(tlt.TrajectoryError, match="another model|stack"):
        tlt.apply_probe(load("llama"), fitted, prompts)


def test_experiments_need_options(model, questions):
    bare = replace(questions[0], options=(), answer=None)
    for experiment in (tlt.span_effects, tlt.order_control):
        with pytest.raises(tlt.TrajectoryError, match="has no options"):
            experiment(model, bare)


def test_every_experiment_takes_edits(model, questions):
    edit = tlt.Ablate("mlp", [1], position="all")
    run = tlt.trace(model, questions, edits=edit)
    close(tlt.order_control(model, questions, edits=edit).rotated_margin[:, 0], run.margin[:, -1])
    for method, removal in (("delete", tlt.DeleteSpan), ("mask", tlt.MaskSpan)):
        effect = tlt.span_effects(model, questions[2], "question", method=method, edits=edit).effect
        after = tlt.trace(model, questions[2], edits=[edit, removal("question")])
        close(effect[0], run.margin[2, -1] - after.margin[:, -1])
    live = tlt.substitution_sweep(model, "attention", [2], targets=questions, sources=questions[0], edits=edit)
    after = tlt.trace(model, questions, edits=[edit, tlt.Substitute("attention", [2], questions[0])])
    close(live.live_shift[:, 0], after.margin[:, -1] - run.margin[:, -1])


def test_the_library_makes_the_papers_choice_of_pairs(model, prompts, run):
    regime = tlt.regimes(run, floor=0).to_series()
    live = tlt.substitution_sweep(model, "mlp", [2], prompts=prompts, n_targets=3, n_sources=2, floor=0)
    assert live.sizes["prompt"] == 3 and regime[live.prompt.values].str.endswith("wrong").all()
    assert (regime[live.source.values[:2]] == "stable_correct").all() and live.sizes["source"] == 4


def test_skipping_reports_accuracy_and_kl(model, folder, questions):
    oracle, sweep = oracle_of(folder("llama"), None), tlt.skip_sweep(model, questions, 2).sel(window=1)
    skipped = tlt.trace(model, questions, edits=tlt.SkipBlocks([1, 2]))
    assert (
        sweep.accuracy == skipped.correct.mean()
        and sweep.unskipped_accuracy == tlt.trace(model, questions).correct.mean()
    )
    for prompt in questions:
        p, q = (oracle.run(prompt.text, hooks)["logits"].log_softmax(-1) for hooks in ((), oracle.skipping([1, 2])))
        close(sweep.kl.sel(prompt=prompt.id), (p.exp() * (p - q)).sum())


def test_a_run_of_other_weights_chooses_no_windows_and_no_pairs(load, prompts, run):
    with pytest.raises(tlt.TrajectoryError, match="run= was traced with another model"):
        tlt.skip_sweep(load("gpt2"), prompts, 1, run=run)
    with pytest.raises(tlt.TrajectoryError, match="run= was traced with another model"):
        tlt.substitution_sweep(load("gpt2"), "mlp", [1], prompts=prompts, run=run)
    chosen = tlt.substitution_sweep(load("llama"), "mlp", [1], prompts=prompts, run=run, n_targets=2, n_sources=2)
    assert not run.correct.sel(prompt=chosen.prompt).any()
