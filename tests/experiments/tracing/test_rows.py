"""`trace_tokens` and `trace_steps` equal tracing each prefix alone, and their intervals resample parents."""

import numpy as np
import pytest
import tiny
import torch
from oracle import close, oracle_of, same_numbers
from scipy.special import log_softmax

import tl_trajectory as tlt
from tl_trajectory.engine.generation import Writer, Written

TEXTS = ["What is the", "Mary is John"]
CHAIN = "It is not A. Nor C!\nSo B."
CUTS = ["", "It is not A.\n", "It is not A. Nor C!\n", CHAIN + "\n"]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma4", "qwen3_5"])
def test_every_position(load, folder, family):
    oracle, run = oracle_of(folder(family), None), tlt.trace_tokens(load(family), TEXTS, batch_tokens=4)
    for text, parent in zip(TEXTS, dict.fromkeys(run.parent.values), strict=True):
        ids, rows = oracle.ids(text), run.sel(prompt=run.parent == parent)
        assert rows.position.values.tolist() == list(range(ids.shape[1]))
        for position in range(ids.shape[1]):
            logits = oracle.logits(oracle.run(ids[:, : position + 1])["residual"])
            target = ids[0, position + 1] if position + 1 < ids.shape[1] else logits[-1].argmax()
            close(rows.answer_log_probability[position], log_softmax(logits, -1)[:, target])
            close(rows.margin[position], logits[:, target] - np.delete(logits, target, 1).max(1))
        assert np.isnan(rows.correct[-1]) and rows.prediction[-1] == rows.final_token[-1]
        close(tlt.trace_tokens(load(family), ids).margin, rows.margin)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_all_positions_take_one_pass(load, family, monkeypatch):
    model, tokens = load(family), []
    tlt.trace(model, "The Mary is the John")
    linear = model.blocks[0].mlp.out.original_component
    monkeypatch.setattr(linear, "forward", lambda x, real=linear.forward: tokens.append(x[..., 0].numel()) or real(x))
    assert [tlt.trace_tokens(model, TEXTS[1]).sizes["prompt"]] == tokens


def test_a_spans_positions_under_edits(model):
    prompt, edit = tlt.Prompt("What is the", answer="Mary", spans={"end": "is the"}), tlt.Ablate("mlp", [1])
    rows = tlt.trace_tokens(model, prompt, "end", edits=edit)
    alone = tlt.trace(model, [tlt.Prompt("What is", answer="the"), prompt], edits=edit)
    close(tlt.decompose(rows), tlt.decompose(alone))
    assert rows.token.values.tolist() == [" is", " the"]


@pytest.mark.parametrize(("family", "chat"), [("llama", False), ("llama", True), ("qwen3_5", False), ("t5", False)])
def test_each_step_equals_its_prefix(load, questions, family, chat):
    cloze = tlt.Prompt.cloze("Why?\nAnswer:", ["the cat", "no"], 0, spans={"cue": "Answer:"})
    for prompt in (questions[0], cloze):
        steps = tlt.trace_steps(load(family), prompt, CHAIN, chat=chat)
        asked = prompt.text.removesuffix("Answer:")
        texts = [asked + cut + "Answer:" for cut in CUTS]
        alone = [
            tlt.Prompt(t, prompt.options, prompt.answer, spans={"cue": (len(asked), len(t))}, choices=prompt.choices)
            for t in texts
        ]
        close(steps.score, tlt.trace(load(family), alone, chat=chat).score)
        assert steps.step.values.tolist() == [0, 1, 2, 3] and steps.sentence[2] == "Nor C!"


def test_a_thinking_block_is_closed(model):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.CHAT.replace("<assistant>", "<assistant><think>\n")
    steps = tlt.trace_steps(model, tlt.Prompt("Why?", ["A", "B"]), "Hm. So.", chat=True, tokenizer=tokenizer)
    texts = [f"<user>Why?</s><assistant><think>\n{cut}</think>\n\nAnswer:" for cut in ("", "Hm.\n", "Hm. So.\n")]
    close(steps.score, tlt.trace(model, [tlt.Prompt(text, ["A", "B"]) for text in texts]).score)


def test_written_ids_are_kept_and_never_written_twice(model, folder, monkeypatch, tmp_path):
    oracle, calls = oracle_of(folder("llama"), None), []

    def encode(*pieces):
        return [token for piece in pieces for token in oracle.tokenizer.encode(piece, add_special_tokens=False)]

    # Letter by letter, which is not how the tokenizer would encode this text.
    written = encode(*"the is. yes no.") + encode("\nAnswer: B") + [2]

    def write(self, jobs, tick):
        calls.extend(jobs if self.most > 1 else ())  # a resumed folder is checked by its first token
        return [Written(written, 0, 0)] * len(jobs)

    monkeypatch.setattr(Writer, "write", write)
    prompts = [tlt.Prompt(f"Why {i}?\nAnswer:", ["A", "B"], "A", spans={"cue": "Answer:"}) for i in range(2)]
    tlt.trace_steps(model, prompts, out=tmp_path, shard=(0, 2))
    steps = tlt.trace_steps(model, prompts, out=tmp_path)
    assert len(calls) == 2 and steps.sentence.values.tolist() == ["", "the is.", "yes no."] * 2
    for step, length in ((1, 7), (2, 15)):
        ids = torch.tensor([[*oracle.ids("Why 0?\n")[0], *written[:length], *encode("\nAnswer:")]])
        close(steps.score[step], oracle.option_scores(oracle.logits(oracle.run(ids)["residual"]), prompts[0]))
    next((tmp_path / "chains").glob("shards/*.nc")).write_text("{")
    with pytest.warns(tlt.TrajectoryWarning, match="is damaged"):
        tlt.trace_steps(model, prompts, out=tmp_path)


def test_greedy_and_seeded_chains(model, folder, questions):
    oracle, state = oracle_of(folder("llama"), None), torch.random.get_rng_state()
    ids = oracle.ids(questions[1].text.removesuffix("Answer:"))
    wanted = oracle.tokenizer.decode(oracle.model.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :])
    with pytest.warns(tlt.TrajectoryWarning, match="stop at max_new_tokens=8"):
        assert wanted.strip() in tlt.trace_steps(model, questions[1], max_new_tokens=8).text.values[-1]
    first, again, other = (tlt.trace_steps(model, questions[1], max_new_tokens=8, seed=seed) for seed in (1, 1, 2))
    same_numbers(first, again)
    assert first.text.values[-1] != other.text.values[-1] and torch.equal(torch.random.get_rng_state(), state)


def test_when_answers_settle(model, questions):
    steps = tlt.trace_steps(model, questions[:2], [CHAIN, CHAIN])
    table = tlt.summary(steps.assign(prediction=("prompt", list("BABB" + "AAAA")))).iloc[0]
    assert (table.settling_step, table.settling_share, table.agreement) == pytest.approx((1, 1 / 3, 5 / 6))


@pytest.mark.parametrize("kind", ["tokens", "steps"])
def test_copying_rows_does_not_narrow_intervals(model, prompts, kind):
    def make(**options):
        if kind == "tokens":
            return tlt.trace_tokens(model, [prompt.text[20:32] for prompt in prompts[:12]], **options)
        return tlt.trace_steps(model, prompts[:12], [CHAIN] * 12, **options)

    def tables(run, edited):
        results = (run, tlt.regimes(run), tlt.decompose(run), tlt.compare(run, edited), tlt.aggregate(run))
        return [
            tlt.summary(result).filter(regex="^(?!border|held|coherence|.*excess).*_(low|high)$") for result in results
        ]

    def copied(run):
        rows = np.repeat(np.arange(run.sizes["prompt"]), 10)
        return run.isel(prompt=rows).assign_coords(prompt=[str(i) for i in range(len(rows))])

    runs = make(keep="states"), make(edits=tlt.SkipBlocks([1]))
    for once, tenfold in zip(tables(*runs), tables(*map(copied, runs)), strict=True):
        close(tenfold, once)
        assert once.notna().any().any()
    by_position = tlt.similarity(runs[0], by=runs[0].position % 2, permutations=9)
    assert by_position.attrs["n_groups"] == runs[0].attrs["n_groups"] <= 12


REFUSED = {
    "none predicts the next": lambda load: tlt.trace_tokens(load("bert"), "a"),
    "run from 0 to 319": lambda load: tlt.trace_tokens(load("llama"), [1, 999]),
    "adds nothing to token ids": lambda load: tlt.trace_tokens(load("llama"), [1, 9], bos=True),
    "the field parent": lambda load: tlt.trace_tokens(load("llama"), tlt.Prompt("a", meta={"parent": 1})),
    "no options and no answer": lambda load: tlt.trace_steps(load("llama"), "a", "b"),
    "2 item.s. for 1 prompt": lambda load: tlt.trace_steps(load("llama"), tlt.Prompt("a", answer="b"), ["b", "c"]),
    "cannot continue a text": lambda load: tlt.trace_steps(load("t5"), tlt.Prompt("a", answer="b")),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(load, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        REFUSED[message](load)
