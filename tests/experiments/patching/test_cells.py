"""A cell of a sweep is an edit, and both are what one would write by hand on the Hugging Face model."""

from dataclasses import replace

import literal
import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import close, oracle_of
from scipy.special import log_softmax, logsumexp

import tl_trajectory as tlt

CHOICES = ["the cat is", "yes", "a dog"]
KINDS = {
    "token": dict(options=["A", "B", "C"], answer="B"),
    "whole": dict(options=["A", "B", "C"], choices=CHOICES, answer="C"),
    "open": dict(answer=CHOICES[2]),
}
UNITS = [("residual", None), ("residual_pre", None), ("mlp", None), ("attention", None), ("attention", 2), ("value", 1)]
POSITIONS = ["decision", "all", 2, -2, "x", "y", "x[0]", "y[-1]", "x[1:]", ["y", "x"], ["x[-1]", "decision"]]


def make(family, kind, x, y, id, swapped=False):
    """Each character is a token. On BERT the second span lies behind the mask."""
    first, second = (y, x) if swapped else (x, y)
    text = f"q{first}w{'[MASK]' * (family == 'bert')}{second}z:"
    return tlt.Prompt(text, **KINDS[kind], id=id, spans={"x": x, "y": y})


class Pass:
    """A prompt with one answer fed, and where each of its names lies."""

    def __init__(self, oracle, prompt, answer):
        self.oracle, self.inputs = oracle, {}
        self.targets = oracle.tokenizer.encode(f" {answer}", add_special_tokens=False) if answer else [0]
        text = prompt.text.replace("[MASK]", "[MASK]" * len(self.targets))
        encoding = oracle.tokenizer(text, return_offsets_mapping=True)
        self.ids = torch.tensor([encoding.input_ids])
        self.decision = oracle.position(self.ids)
        self.own = list(range(self.ids.shape[1]))
        self.added = []
        if oracle.stack == "decoder":
            self.inputs["decoder_input_ids"] = torch.tensor([[0, *self.targets[:-1]]])
            self.own, self.added = [0], list(range(1, len(self.targets)))
        elif oracle.kind == "bert":
            self.added = list(range(self.decision + 1, self.decision + len(self.targets)))
            self.own = [at for at in self.own if at not in self.added]
        else:
            self.added = list(range(len(self.own), len(self.own) + len(self.targets) - 1))
            self.ids = torch.cat([self.ids, torch.tensor([self.targets[:-1]], dtype=torch.long)], 1)
        words = {name: prompt.text[start:end] for name, (start, end) in prompt.spans.items()}
        pieces = [text[start:end] for start, end in encoding.offset_mapping]
        self.spans = {name: [pieces.index(character) for character in word] for name, word in words.items()}

    def at(self, position, with_answer):
        if isinstance(position, list):
            return [at for one in position for at in self.at(one, with_answer)]
        if isinstance(position, int):
            return [self.own[position]]
        named = {"decision": [self.decision], "all": self.own + self.added * with_answer, **self.spans}
        named |= {"x[0]": self.spans["x"][:1], "x[1:]": self.spans["x"][1:]}
        return (named | {f"{name}[-1]": tokens[-1:] for name, tokens in self.spans.items()})[position]

    def run(self, place, function):
        """The last layer's logits for each token of the answer."""
        with literal.changing(self.oracle, {place: function}):
            stream = self.oracle.run(self.ids, whole=True, **self.inputs)["residual"][-1]
        return self.oracle.logits(stream[self.decision : self.decision + len(self.targets)])

    def activation(self, place):
        seen = []
        self.run(place, lambda x: seen.append(x.clone()))
        return seen[0]


def by_hand(oracle, kind, prompt, sources, place, head, position, is_mean):
    """Each metric of the patched prompt; with `position` None, of the unpatched one."""
    answers = {"token": [""], "whole": CHOICES, "open": CHOICES[2:]}[kind]
    with_answer = not is_mean or oracle.kind == "bert"  # a reference has masks, but not this prompt's answers
    heads = slice(None) if head is None else head
    outputs = []
    for answer in answers:
        own = Pass(oracle, prompt, answer)
        passes = [Pass(oracle, source, answer) for source in sources if position is not None]
        others = [other.activation(place)[other.at(position, with_answer)] for other in passes]

        def write(x, own=own, others=others):
            x[own.at(position, with_answer), heads] = torch.stack(others).mean(0)[:, heads] if others else 0

        outputs.append((own.run(place, len if position is None else write), own.run(place, len), own.targets))
    log_p = [log_softmax(logits, -1)[range(len(targets)), targets].sum() for logits, _, targets in outputs]
    logits, _, targets = outputs[0]
    scores, answer = np.array(log_p), len(answers) - 1
    if kind == "token":
        scores, answer = oracle.option_scores(logits[0], prompt), 1
        log_p = [logsumexp(log_softmax(logits[0])[oracle.group(option)]) for option in prompt.options]
    if kind == "open":
        margin = min(row[target] - np.delete(row, target).max() for row, target in zip(logits, targets, strict=True))
    else:
        margin = scores[answer] - np.delete(scores, answer).max()
    pairs = [(log_softmax(unedited[0]), log_softmax(edited[0])) for edited, unedited, _ in outputs]
    return {
        "margin": margin,
        "probability": np.exp(log_p[answer]),
        "log_probability": log_p[answer],
        "probability_difference": 2 * np.exp(log_p[answer]) - np.exp(log_p).sum(),
        "kl": np.mean([(np.exp(p) * (p - q)).sum() for p, q in pairs]),
        token_7: np.mean([edited[0, 7] for edited, _, _ in outputs]),
    }


def token_7(logits, prompts):
    assert len(prompts) == len(logits) and all(prompt.id in ("one", "two") for prompt in prompts)
    return logits[:, 7]


METRICS = ["margin", "probability", "log_probability", "probability_difference", "kl", token_7]


@pytest.mark.parametrize(
    ("family", "stack"), [("llama", None), ("gpt2", None), ("bert", None), ("t5", None), ("t5", "encoder")]
)
@settings(max_examples=30)
@given(data=st.data())
def test_a_cell_is_an_edit_and_both_are_the_literal_patch(load, folder, family, stack, data):
    model, oracle = load(family), oracle_of(folder(family), stack)
    rng = data.draw(st.randoms(use_true_random=True))
    kind = rng.choice(["token"] if stack else list(KINDS))
    component, head = rng.choice(UNITS)
    position = rng.choice(POSITIONS[:2] if oracle.stack == "decoder" else POSITIONS)
    layer, source, metric = rng.randrange(3), rng.choice(["zeros", "mean", "prompt"]), rng.choice(METRICS)
    assume((kind, metric) != ("open", "probability_difference"))
    prompt, beside = make(family, kind, "123", "45", "one"), make(family, kind, "678", "45", "two")
    others = [make(family, kind, "678", "90", "three", swapped=True), make(family, kind, "091", "23", "four")]
    sources = {"zeros": [], "mean": others, "prompt": others[:1]}[source]
    place = ("heads" if (component, head) == ("attention", 2) else component, layer)
    before, after = (
        by_hand(oracle, kind, prompt, sources, place, head, at, source == "mean") for at in (None, position)
    )

    where = dict(heads=None if head is None else [head], position=position)
    edit = tlt.Ablate(component, [layer], **where, reference=sources or None)
    edit = tlt.Substitute(component, [layer], others[0], **where) if source == "prompt" else edit
    run = tlt.trace(model, [prompt, beside], edits=edit, keep=(), stack=stack)
    assert run.margin[0, -1] == pytest.approx(after["margin"], abs=3e-5)

    given_sources = {"zeros": dict(sources="zeros"), "mean": dict(sources="mean", reference=others)}
    arguments = given_sources.get(source, dict(sources=others[0])) | dict(layers=[layer], stack=stack, progress=False)
    is_column = head is None and not isinstance(position, list) and rng.random() < 0.5
    cells = dict(over=[position]) if is_column else dict(over=None if head is None else "head", positions=position)
    sweep = tlt.patch_sweep(model, [prompt, beside], component, metric=metric, **cells, **arguments)
    shift = sweep["shift"].values[0, 0].ravel()[head or 0]
    is_probability = metric in ("probability", "probability_difference")
    tolerance = 5e-5 * max(before["probability"], abs(before[metric]), abs(after[metric])) if is_probability else 3e-5
    assert shift == pytest.approx(after[metric] - before[metric], abs=tolerance / (10 if metric == "kl" else 1))


def selves(family):
    yield from (make(family, kind, "123", "45", kind) for kind in KINDS)
    if family != "bert":
        yield tlt.Prompt.cloze("So the", ["cat", "big dog"], 0, ending="is here", id="blank")
    if family in ("llama", "gpt2"):
        yield tlt.Prompt.cloze("", ["the cat is", "a cat are"], 0, id="pair")


@pytest.mark.parametrize("position", ["decision", "all"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5"])
def test_a_prompt_patched_with_itself_or_its_own_mean_does_not_change(load, family, position):
    model = load(family)
    for prompt in selves(family):
        plain = tlt.trace(model, prompt, keep=())
        for edit in (tlt.Substitute, tlt.Ablate):
            source = {"source" if edit is tlt.Substitute else "reference": prompt}
            run = tlt.trace(model, prompt, edits=edit("residual", [1], position=position, **source), keep=())
            close(run.score, plain.score, 1e-5)
        for sources in (prompt, "mean"):
            sweep = tlt.patch_sweep(
                model, prompt, "residual", sources=sources, over=None, positions=position, progress=False
            )
            assert abs(sweep["shift"]).max() < 3e-5
        twin = replace(prompt, id="twin", meta={"twin": True})
        live = tlt.substitution_sweep(model, "mlp", [1, 2], targets=prompt, sources=twin, edits=tlt.SkipBlocks([]))
        assert abs(live.live_shift).max() < 3e-5 and abs(live.letter_free_shift).max() < 3e-5
