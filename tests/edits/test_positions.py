"""Which token gets what: names, means, rows of longer texts, pairs, and the user's own batches."""

import warnings
from dataclasses import replace

import literal
import numpy as np
import pytest
import torch
from literal import activations, margin, writing
from oracle import close, oracle_of

import tl_trajectory as tlt

VECTOR = torch.linspace(-1, 1, 32)


def fact(subject, rest=":"):
    """Each character is a token."""
    return tlt.Prompt(f"q{subject}w{rest}", ["A", "B"], "A", subject, {"subject": subject})


@pytest.fixture(scope="module")
def oracle(folder):
    return oracle_of(folder("llama"), None)


def final(model, prompts, edits=()):
    return tlt.trace(model, prompts, edits=edits, keep=()).margin.values[:, -1]


def test_a_mean_over_unequal_lengths_needs_a_rule(model, oracle):
    prompts = [fact("12"), fact("3456")]
    with pytest.raises(tlt.TrajectoryError, match='align="pooled"'):
        final(model, prompts, tlt.Ablate("mlp", [1], reference=prompts, position="all"))
    short, long = (activations(oracle, prompt.text, [("mlp", 1)])["mlp", 1] for prompt in prompts)
    pooled = torch.cat([short[1:], long[1:]]).mean(0).repeat(len(short), 1)
    pooled[0] = short[0]
    wanted = {"end": (short + long[2:]) / 2, "spans": (short + long[[0, 1, 4, 5, 6, 7]]) / 2, "pooled": pooled}
    for align, values in wanted.items():
        by_hand = margin(oracle, prompts[0], {("mlp", 1): writing(values)})
        close(final(model, prompts, tlt.Ablate("mlp", [1], reference=prompts, position="all", align=align))[0], by_hand)
        sweep = tlt.patch_sweep(model, prompts, "mlp", sources="mean", over=None, align=align, layers=[1])
        close(sweep["shift"][0, 0] + sweep.final_margin[0], by_hand)
    of_the_span = {("mlp", 1): writing(wanted["spans"], [2, 3])}
    edit = tlt.Ablate("mlp", [1], reference=prompts, position="subject")
    close(final(model, prompts, edit)[0], margin(oracle, prompts[0], of_the_span))


def test_a_mean_says_that_it_lacks_the_answers_tokens(model):
    prompts = [tlt.Prompt.cloze(f"q{i}:", ["the cat is", "a dog"], 0) for i in range(2)]
    with pytest.warns(tlt.TrajectoryWarning, match="such as those of the answers"):
        final(model, prompts, tlt.Ablate("mlp", [1], reference=prompts, position="all"))
    with pytest.warns(tlt.TrajectoryWarning, match="such as those of the answers"):
        tlt.patch_sweep(model, prompts, "mlp", sources="mean", over=None)
    whole = tlt.patch_sweep(model, prompts[0], "residual", sources=prompts[1], over=None)
    close(whole.recovery, np.ones(4))


def test_columns_line_up_subjects_of_any_length(model, oracle):
    prompts = [fact("1"), fact("23", "z:"), fact("45678")]
    columns = ["subject[0]", "subject[1:-1]", "subject[-1]", "decision"]
    source = fact("9012")
    with warnings.catch_warnings(action="ignore"):
        sweep = tlt.patch_sweep(model, prompts, "residual", sources=source, over=columns, layers=[0])
    values = activations(oracle, source.text, [("residual", 0)])["residual", 0]

    def shift(row, own, theirs):
        return margin(oracle, prompts[row], {("residual", 0): writing(values, own, theirs)}) - margin(
            oracle, prompts[row]
        )

    wanted = [
        [shift(0, 2, 2), np.nan, shift(0, 2, 5), shift(0, -1, -1)],
        [shift(1, 2, 2), np.nan, shift(1, 3, 5), shift(1, -1, -1)],
        [shift(2, 2, 2), shift(2, [4, 5], [3, 4]), shift(2, 6, 5), shift(2, -1, -1)],
    ]
    close(sweep["shift"][:, 0], wanted)
    assert sweep.position.values.tolist() == columns and sweep.n.values.tolist() == [[3, 1, 3, 3]]
    assert tlt.plot.patch_map(sweep).get_xticklabels()[1].get_text() == "subject[1:-1] (n=1)"
    with pytest.raises(tlt.TrajectoryError, match="no span 'subjet'"):
        tlt.patch_sweep(model, prompts, "mlp", sources="zeros", over=["subjet[0]", "decision"])


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_a_sweep_averages_ten_draws_of_noise(model, method):
    prompts = [fact("12"), fact("345")]

    def sweep(seed, **draws):
        arguments = dict(sources=prompts, over=["subject[-1]", "decision"], method=method, progress=False)
        return tlt.patch_sweep(model, prompts, "mlp", edits=tlt.Noise("subject", seed=seed), **arguments, **draws)

    averaged, alone = sweep(5), [sweep(seed, draws=1) for seed in range(5, 15)]
    for name in ("shift", "final_margin", "source_margin"):
        close(averaged[name], np.mean([one[name] for one in alone], 0))
    close(alone[0].final_margin, final(model, prompts, tlt.Noise("subject", seed=5)))
    assert averaged.attrs["draws"] == 10 and abs(alone[0]["shift"] - alone[1]["shift"]).max() > 1e-3


def test_another_edit_acts_in_every_draw_of_noise(model):
    prompts = [fact("12"), fact("345")]
    by_draw = [[tlt.Noise("subject", seed=seed), tlt.Ablate("mlp", 2)] for seed in range(2)]
    grid = tlt.patch_sweep(model, prompts, "mlp", sources=prompts, over=None, edits=by_draw[0], draws=2)
    close(grid.final_margin, np.mean([final(model, prompts, edits) for edits in by_draw], 0))


def test_rows_have_their_parents_noise(model, questions):
    noise = tlt.Noise("question")
    steps = tlt.trace_steps(model, questions[0], "It is so. It is not.", edits=noise)
    close(steps.score[0], tlt.trace(model, questions[0], edits=noise).score[0])
    prompt = replace(fact("123"), options=(), answer="the")
    rows = tlt.trace_tokens(model, prompt, edits=tlt.Noise("subject"))
    close(rows.margin[-1], tlt.trace(model, prompt, edits=tlt.Noise("subject")).margin[0])
    close(rows.margin[:2], tlt.trace_tokens(model, prompt).margin[:2])


def test_a_numpy_index_is_masked_like_any_other(load):
    masked = final(load("t5"), [fact("1"), fact("2")], tlt.MaskSpan(np.int64(1)))
    plain = final(load("t5"), [fact("1"), fact("2")])
    close(*masked)  # the only token in which they differ is hidden
    assert abs(plain[0] - plain[1]) > 1e-3


def test_the_reasoning_can_be_masked(model, questions):
    chains = ["It is 1. It is 2.", "It is 3. It is 4."]
    masked = [tlt.trace_steps(model, questions[0], chain, edits=tlt.MaskSpan("reasoning")).score for chain in chains]
    plain = tlt.trace_steps(model, questions[0], chains[0]).score
    close(masked[0], masked[1])
    close(masked[0][0], plain[0])
    assert abs(masked[0][1:] - plain[1:]).max() > 1e-3


@pytest.mark.parametrize("edit", ["mask", "knockout", "by id", "in order", "last of the span"])
def test_a_row_of_tokens_is_the_whole_texts_edited_pass(model, oracle, edit):
    prompt, source = fact("123", "zz:"), fact("456", "yy:")
    values = activations(oracle, source.text, [("mlp", 0)])["mlp", 0]

    def hide(scores):
        scores[5:, :, 2:5] = -torch.inf

    edit, functions = {
        "mask": (tlt.MaskSpan("subject"), {("scores", layer): hide for layer in range(4)}),
        "knockout": (tlt.MaskSpan(["subject"]), {("scores", layer): hide for layer in range(4)}),
        "by id": (
            tlt.Substitute("mlp", [0], {"123": source}, position="subject"),
            {("mlp", 0): writing(values, [2, 3, 4])},
        ),
        "in order": (tlt.Substitute("mlp", [0], [source], position="all"), {("mlp", 0): writing(values)}),
        "last of the span": (
            tlt.Substitute("mlp", [0], source, position="subject[-1]"),
            {("mlp", 0): writing(values, 4)},
        ),
    }[edit]
    with literal.changing(oracle, functions):
        log_p = oracle.run(prompt.text, whole=True)["logits"].log_softmax(-1)
    next_tokens = oracle.ids(prompt.text)[0, 1:]
    rows = tlt.trace_tokens(model, prompt, edits=edit)
    close(rows.answer_log_probability[:-1, -1], log_p[range(len(next_tokens)), next_tokens])


def test_a_chain_takes_a_source_by_its_prompts_id(model, questions):
    edit = tlt.Substitute("mlp", [1], {"q0": questions[1]})
    steps = tlt.trace_steps(model, questions[0], "It is so.", edits=edit)
    close(steps.score[0], tlt.trace(model, questions[0], edits=edit).score[0])


EXAMPLE = tlt.Prompt("Tin is", ["A", "B"], "B")
WORDINGS = {
    "examples": lambda prompt: prompt.with_examples([EXAMPLE]),
    "turns": lambda prompt: prompt.with_examples([EXAMPLE], as_turns=True),
    "inserted": lambda prompt: prompt.insert_text("Well: "),
    "replaced": lambda prompt: prompt.replace_text("is", "was"),
}


@pytest.mark.parametrize("wording", WORDINGS)
def test_a_paired_text_follows_the_wording(model, wording):
    rows = [{"own": "Oak is", "other": "Yew is", "gold": "A", "source": "wikipedia"}]
    columns = dict(options=["A", "B"], answer="gold")
    (prompt,) = map(WORDINGS[wording], tlt.read_prompts(rows, text="own", paired_with="other", **columns))
    (source,) = map(WORDINGS[wording], tlt.read_prompts(rows, text="other", ignore="own", **columns))
    paired = tlt.patch_sweep(model, prompt, "mlp", sources="paired", over=None)
    close(paired["shift"], tlt.patch_sweep(model, prompt, "mlp", sources=source, over=None)["shift"])
    close(
        paired["shift"][0, 1] + paired.final_margin,
        final(model, prompt, tlt.Substitute("mlp", 1, "paired", position="all")),
    )
    assert paired.source.item() == "wikipedia" and paired.paired_with.item() == source.text


def test_what_is_no_pair_is_refused(model):
    with pytest.raises(tlt.TrajectoryError, match="no paired text"):
        tlt.patch_sweep(model, replace(EXAMPLE, meta={"source": "wikipedia"}), "mlp", sources="paired")
    rewritten = replace(replace(EXAMPLE, paired_with="Oak is"), text="So tin is")
    with pytest.raises(tlt.TrajectoryError, match="cannot follow"):
        tlt.patch_sweep(model, rewritten, "mlp", sources="paired")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("given", ["nothing", "prompts", "other prompts"])
def test_hooks_steer_each_row_at_its_own_last_token(model, oracle, side, given):
    prompts = [fact("1"), fact("23456")]
    batch = oracle.tokenizer([prompt.text for prompt in prompts], padding=True, padding_side=side, return_tensors="pt")
    told = {"nothing": None, "prompts": prompts, "other prompts": prompts[:1]}[given]
    streams = []
    keep = ("blocks.1.hook_resid_post", lambda x, hook: streams.append(x))
    for hooks in ([], tlt.Steer(VECTOR, [1]).hooks(model, told)):
        model.run_with_hooks(batch.input_ids, attention_mask=batch.attention_mask, fwd_hooks=[*hooks, keep])
    is_steered = (streams[1] - streams[0]).abs().amax(-1) > 0.5
    assert is_steered.nonzero().tolist() == [[0, 4 if side == "right" else 8], [1, 8]]
    if side == "left":
        with pytest.raises(tlt.TrajectoryError, match="other padding"):
            model.run_with_hooks(batch.input_ids, fwd_hooks=tlt.Ablate("mlp", [1]).hooks(model, prompts))


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("position", ["subject", ("subject", "decision")])
def test_a_span_is_steered_in_the_prompts_pass_of_generate(model, oracle, position, cache):
    prompt = fact("123")
    wanted = ids = oracle.ids(prompt.text)

    def steer(x):
        x[2:5] += 3 * VECTOR
        if "decision" in position:
            x[ids.shape[1] - 1 :] += 3 * VECTOR

    for _ in range(5):
        with literal.changing(oracle, {("residual", 0): steer}):
            wanted = torch.cat([wanted, oracle.run(wanted)["logits"].argmax().view(1, 1)], 1)
    arguments = dict(max_new_tokens=5, do_sample=False, stop_at_eos=False, verbose=False, use_past_kv_cache=cache)
    with model.hooks(fwd_hooks=tlt.Steer(VECTOR, [0], 3, position=position).hooks(model, prompt)):
        assert model.generate(ids, **arguments).tolist() == wanted.tolist()
    assert model.generate(ids, **arguments).tolist() != wanted.tolist()


SLIPS = {
    "target": lambda model, run: tlt.margins(run, target=1),
    "sources": lambda model, run: tlt.patch_sweep(model, EXAMPLE, "mlp", sources=None),
    "source": lambda model, run: tlt.Substitute("mlp", [1], None),
    "keep": lambda model, run: tlt.trace(model, EXAMPLE, keep=None),
    "span": lambda model, run: tlt.trace_tokens(model, fact("1"), span=["subject"]),
    "span to mask": lambda model, run: tlt.trace(model, fact("1"), edits=tlt.MaskSpan(1.5)),
    "hook points": lambda model, run: tlt.trace(model, fact("1"), edits=tlt.Hook(["hook_embed"], lambda x, hook: x)),
    "where": lambda model, run: tlt.sample_prompts(where="q=a"),
    "no layers": lambda model, run: tlt.summary(tlt.decompose(run).isel(layer=[])),
    "no layers of a run": lambda model, run: tlt.summary(run.isel(layer=[])),
    "no layers to patch": lambda model, run: tlt.patch_sweep(model, EXAMPLE, "mlp", sources="zeros", layers=[]),
    "no layers of a map": lambda model, run: tlt.plot.patch_map(
        tlt.patch_sweep(model, EXAMPLE, "mlp", sources="zeros").isel(layer=[])
    ),
    "no layers to replay": lambda model, run: tlt.replay(run, "mlp", [], targets=run.prompt),
}


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_gets_a_clear_error(model, run, slip):
    with pytest.raises(tlt.TrajectoryError):
        SLIPS[slip](model, run)
