"""Whole and open answers against literal calculations."""

from dataclasses import replace

import literal
import numpy as np
import pytest
import torch
from oracle import close, oracle_of, same_numbers, scores_of
from scipy.special import log_softmax
from tiny import OTHERS, SPLIT

import tl_trajectory as tlt
from tl_trajectory.models.unembedding import Unembedding

CHOICES = ["the cat is", "the cow", "yes"]
CLOZE = tlt.Prompt.cloze("What is it?\nAnswer:", CHOICES, 1, id="one", spans={"question": "What is it?"})
OTHER = tlt.Prompt.cloze("What is that?\nAnswer:", ["no", "a dog"], 0, id="two", spans={"question": "What is that?"})
OPEN = [replace(p, options=(), choices=(), answer=p.choices[0], spans=dict(p.spans)) for p in (CLOZE, OTHER)]
VECTOR = torch.linspace(-1, 1, 32)


def answer_logits(oracle, context, answer, functions=None, stream=lambda seen: seen["residual"]):
    """Logits over (layer, token of the answer, vocabulary), and those tokens."""
    ids, inputs = oracle.ids(context), {}
    targets = oracle.tokenizer.encode(f" {answer}", add_special_tokens=False)
    if oracle.kind == "t5":
        inputs["decoder_input_ids"], first = torch.tensor([[0, *targets[:-1]]]), 0
    elif oracle.kind == "bert":
        first, ids = oracle.position(ids), oracle.ids(context.replace("[MASK]", "[MASK]" * len(targets)))
    else:
        first, ids = ids.shape[1] - 1, torch.cat([ids, torch.tensor([targets[:-1]], dtype=torch.long)], 1)
    with literal.changing(oracle, functions or {}):
        seen = oracle.run(ids, whole=True, **inputs)
    return oracle.logits(stream(seen)[:, first : first + len(targets)]), targets


def log_probability(*args, **kwargs):
    logits, targets = answer_logits(*args, **kwargs)
    return log_softmax(logits, -1)[:, range(len(targets)), targets].sum(1)


def with_mask(prompt, family):
    return prompt.replace_text("Answer:", "Answer:[MASK].") if family == "bert" else prompt


@pytest.mark.parametrize("family", SPLIT)
def test_every_layer_of_whole_and_open_answers(load, folder, family):
    model, oracle = load(family), oracle_of(folder(family), None)
    prompts = [with_mask(prompt, family) for prompt in (CLOZE, OTHER)]
    at = 0 if oracle.kind == "t5" else oracle.position(oracle.ids(prompts[0].text))
    edited = {("residual", 1): lambda x: x[at].add_(VECTOR), ("mlp", 2): lambda x: x.zero_()}
    edits = [tlt.Steer(VECTOR, [1]), tlt.Ablate("mlp", [2], position="all")]
    for some, functions in (([], {}), (edits, edited)):
        run = tlt.trace(model, prompts, edits=some, keep=(), batch_tokens=25)
        wanted = np.stack([log_probability(oracle, prompts[0].text, choice, functions) for choice in CHOICES], 1)
        close(scores_of(run, prompts[0]), wanted, 2e-5)
    run = tlt.trace(model, [with_mask(prompt, family) for prompt in OPEN], keep=()).sel(prompt="one")
    logits, targets = answer_logits(oracle, prompts[0].text, CHOICES[0])
    own = logits[:, range(len(targets)), targets]
    others = np.where(np.arange(logits.shape[-1]) == np.array(targets)[:, None], -np.inf, logits)
    close(run.margin, (own - others.max(-1)).min(1))
    close(run.answer_log_probability, log_probability(oracle, prompts[0].text, CHOICES[0]), 2e-5)
    assert abs(run.answer_rank - (others > own[..., None]).sum(-1).max(1)).max() <= 1  # a near tie may round either way


@pytest.mark.parametrize("family", OTHERS)
def test_unfamiliar_families_score_whole_answers_with_their_own_logits(load, folder, family):
    import transformers

    plain, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(folder(family)), load(family).tokenizer
    context = tlt.tokenize(load(family), CLOZE).ids[0].tolist()
    for choice, score in zip(CHOICES, scores_of(tlt.trace(load(family), CLOZE, keep=()), CLOZE)[-1], strict=True):
        targets = tokenizer.encode(f" {choice}", add_special_tokens=False)
        log_p = plain(torch.tensor([context + targets])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        close(score, log_p[range(len(targets)), targets].sum().detach(), 2e-5)


def test_the_attention_term_of_whole_answers(model, folder):
    oracle = oracle_of(folder("llama"), None)
    streams = (lambda seen: seen["input"], lambda seen: seen["input"] + seen["attention"])
    before, after = (
        np.subtract(*(log_probability(oracle, OTHER.text, c, stream=s) for c in OTHER.choices)) for s in streams
    )
    close(tlt.decompose(tlt.trace(model, OTHER)).sel(component="attention")[0], after - before)


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_an_empty_context_and_an_ending(load, folder, family):
    model, oracle = load(family), oracle_of(folder(family), None)
    for text in ("So the ", ""):
        prompt = tlt.Prompt.cloze(text, ["cat", "big dog"], 0, ending="is here", id="blank")
        wanted = [log_probability(oracle, text + choice, "is here") for choice in prompt.choices]
        close(scores_of(tlt.trace(model, prompt), prompt).T, wanted, 2e-5)
    if family == "gpt2":
        pair = tlt.Prompt.cloze("", ["the cat is", "the cat are"], 0, id="pair")
        close(
            scores_of(tlt.trace(model, pair), pair).T, [log_probability(oracle, "<s>", c) for c in pair.choices], 2e-5
        )


def test_the_context_is_computed_once(model, monkeypatch):
    tlt.check(model)
    linear, tokens = model.blocks[0].mlp.out.original_component, []
    monkeypatch.setattr(linear, "forward", lambda x, real=linear.forward: tokens.append(len(x)) or real(x))
    run = tlt.trace(model, CLOZE)
    assert run.choice_tokens.values.tolist() == [[6, 5, 1]] and tokens == [run.n_tokens.item() + 5 + 1]


def test_an_open_answer_is_right_just_when_greedy_decoding_writes_it(load):
    model, text = load("openai-community/gpt2"), "The Eiffel Tower is in the city of"
    run = tlt.trace(model, [tlt.Prompt(text, answer=answer) for answer in ("Paris", "New Delhi")], top_tokens=2)
    ids = model.generate(tlt.tokenize(model, text).ids, max_new_tokens=1, do_sample=False, verbose=False)
    assert model.tokenizer.decode(ids[0, -1]) == " Paris" and run.correct.values.tolist() == [True, False]
    assert run.prediction[0] == "Paris" and run.answer_rank[0, -1] == 0 and run.top_token.shape == (2, 12, 2)


def test_conversations(model):
    turns = [("system", "Be brief"), ("user", "Hi"), ("assistant", "Yes"), ("user", "What is it?")]
    templated = "<system>Be brief</s><user>Hi</s><assistant>Yes</s><user>What is it?</s><assistant>"
    for arguments, plain in (
        (dict(options=["yes", "no"], opening="I say"), tlt.Prompt(templated + "I say", ["yes", "no"])),
        (dict(choices=CHOICES, opening="I say"), tlt.Prompt.cloze(templated + "I say", CHOICES)),
    ):
        close(tlt.trace(model, tlt.Prompt.chat(turns, **arguments)).score, tlt.trace(model, plain).score)
    opened = tlt.trace(model, tlt.Prompt.chat(turns, answer="yes"), keep=())
    token = model.tokenizer.encode("yes", add_special_tokens=False)
    close(
        opened.score[..., 0],
        tlt.trace(model, tlt.Prompt(templated, ["yes", "no"]), option_tokens={"yes": token}).score[..., 0],
    )
    with pytest.raises(tlt.TrajectoryError, match="is a conversation"):
        tlt.trace(model, [tlt.Prompt.chat(turns), "plain"])


@pytest.mark.parametrize("prompts", [[CLOZE, OTHER], OPEN], ids=["whole", "open"])
def test_everything_downstream(model, prompts, tmp_path):
    run = tlt.trace(model, prompts, out=tmp_path / "run")
    same_numbers(tlt.load(tlt.save(run, tmp_path / "run.nc")), run)
    final = run.margin[:, -1]

    def shift(edit):
        return tlt.trace(model, prompts, edits=edit).margin[:, -1] - final

    assert tlt.summary(run).n.item() == len(tlt.regimes(run)) == 2 and "What is it?" in tlt.report(run).html
    close(
        tlt.replay(run, "mlp", [1], targets=run.prompt).mean_shift,
        -tlt.decompose(run).sel(component="mlp", layer=1).mean(),
    )
    change = tlt.compare(run, tlt.trace(model, prompts, edits=tlt.SkipBlocks([1])))
    close(change.final_shift, shift(tlt.SkipBlocks([1])))
    close(tlt.skip_sweep(model, prompts, 1).choice_shift.sel(window=1), change.choice_shift)
    for method, removal in (("delete", tlt.DeleteSpan), ("mask", tlt.MaskSpan)):
        close(tlt.span_effects(model, prompts, method=method).effect[1, 0], -shift(removal("question"))[1])
    live = tlt.substitution_sweep(model, "mlp", [1], targets=prompts, sources=prompts[0])
    close(live.live_shift[:, 0], shift(tlt.Substitute("mlp", [1], prompts[0])))
    sources = [prompt.replace_text("is", "no") for prompt in prompts]
    grid = tlt.patch_sweep(model, prompts, "residual", sources=sources, over="span")
    close(grid["shift"].sel(layer=1)[:, 0], shift(tlt.Substitute("residual", [1], sources, position="question")))
    close(grid.source_margin, tlt.trace(model, sources).margin[:, -1])
    for arguments in (dict(receivers={"query": {3: [0]}}), dict(method="gradient")):
        fast, plain = (
            tlt.patch_sweep(model, prompts, "attention", sources=sources, over="head", layout=name, **arguments)
            for name in ("auto", "plain")
        )
        close(fast["shift"], plain["shift"], 1e-2)
    assert fast.audit_correlation > 0.8
    for message, call in {
        "Direct attribution needs": lambda: tlt.decompose(run, "direct"),
        'keep="heads" needs': lambda: tlt.trace(model, prompts, keep="heads"),
        "no order to rotate": lambda: tlt.order_control(model, prompts),
        "different kinds of answer": lambda: tlt.trace(model, [*prompts, "plain"]),
        "Leave out position=": lambda: tlt.trace(model, prompts, position=0),
        "but the limit is": lambda: tlt.trace(model, prompts[0], max_tokens=int(run.n_tokens[0]) + 4),
    }.items():
        with pytest.raises(tlt.TrajectoryError, match=message):
            call()


def test_length_normalisation_needs_no_new_trace(model):
    run = tlt.trace(model, CLOZE)
    by_tokens = tlt.margins(run, normalize="tokens")
    for rescored, lengths in ((by_tokens, [6, 5, 1]), (tlt.margins(by_tokens, normalize="characters"), [10, 7, 3])):
        wanted = run.score.values[0] / lengths
        close(rescored.margin[0], wanted[:, 1] - wanted[:, [0, 2]].max(1))
        assert rescored.prediction == "ABC"[wanted[-1].argmax()] and rescored.correct == (wanted[-1].argmax() == 1)
        close(tlt.decompose(rescored).sum("component"), rescored.drift)


def test_margins_follow_a_target(model, questions):
    hinted = [replace(prompt, meta={"hint": ["B", 0][i % 2]}) for i, prompt in enumerate(questions)]
    run = tlt.trace(model, hinted)
    for target, answers in {"hint": "BABABA", "B": "BBBBBB", "prediction": [None] * 6}.items():
        wanted = tlt.trace(model, [replace(prompt, answer=own) for prompt, own in zip(hinted, answers, strict=True)])
        followed = tlt.margins(run, target=target)
        close(followed.margin, wanted.margin)
        close(tlt.decompose(followed), tlt.decompose(wanted))
        renamed = [
            own.replace("correct", f"{target}_leads").replace("wrong", f"{target}_trails")
            for own in tlt.regimes(wanted).values
        ]
        assert tlt.regimes(followed).values.tolist() == renamed and (followed.correct == run.correct).all()
    close(tlt.margins(followed, target="answer").margin, run.margin)
    with pytest.raises(tlt.TrajectoryError, match="'D' for prompt 'q1'"):
        tlt.margins(run, target="D")


def test_storage_is_linear_in_the_compact_form(model):
    prompts = [tlt.Prompt(f"Which of {i}?", [f"a{i}", f"b{i}"], f"b{i}") for i in range(120)]
    tokens = {word: 10 + i for i, word in enumerate(word for prompt in prompts for word in prompt.options)}
    wide = tlt.trace(model, prompts[:9], option_tokens=dict(list(tokens.items())[:18]), keep=())
    compact = tlt.trace(model, prompts, option_tokens=tokens, keep=())
    close(compact.margin[:9], wide.margin)
    close(tlt.decompose(compact)[:9], tlt.decompose(wide))
    assert wide.score.shape == (9, 4, 18)
    assert compact.score.shape == (120, 4, 2) and compact.choice_text[7].values.tolist() == ["a7", "b7"]


def test_the_vocabulary_is_never_held_for_all_of_an_answers_tokens(model, monkeypatch):
    sizes, slices = [], Unembedding.logit_slices

    def watched(self, *arguments):
        for first, logits in slices(self, *arguments):
            sizes.append(len(logits))
            yield first, logits

    monkeypatch.setattr(Unembedding, "logit_slices", watched)
    tlt.trace(model, tlt.Prompt.cloze("a", ["x" * 400, "y" * 400]), keep=())
    assert max(sizes) <= 1024 and sum(sizes) > 6400
