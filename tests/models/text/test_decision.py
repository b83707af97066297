"""The decision is read where the model makes it, or `trace` says that it is not."""

import dataclasses
import json
import pickle
import re
import shutil
import warnings
from pathlib import Path

import frozen
import pytest
import tiny
import torch
from oracle import close, same_numbers

import tl_trajectory as tlt

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = tlt.Prompt.multiple_choice("Why?", ["x", "y"], "A", template=tlt.Template(""))
UNCUED = tlt.Prompt("Is it?", ["yes", "no"])


def template(reply="", generation=""):
    """What precedes a written reply, and what opens one that is still to be written."""
    turn = "<{{ m.role }}>{% if m.role == 'assistant' %}" + reply + "{% endif %}{{ m.content }}</s>"
    opening = "{% if add_generation_prompt %}<assistant>" + generation + "{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}" + opening


SWITCH = "<think>{% if enable_thinking is false %}</think>{% endif %}"


def with_template(text):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = text
    return {"chat": True, "tokenizer": tokenizer}


def ending(model, prompt, text, **options):
    return "".join(tlt.tokenize(model, prompt, **with_template(text), **options).pieces[0]).split("</s>")[-1]


def warnings_of(function, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function(*args, **kwargs)
    return " ".join(str(item.message) for item in caught if item.category is tlt.TrajectoryWarning)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (template("<think></think>", "<think>"), "<assistant><think></think>"),
        (template("<final>"), "<assistant><final>"),
        (template("", "<think></think>"), "<assistant><think></think>"),
        (template("", "<think>"), "<assistant>"),
    ],
)
def test_the_answer_is_read_outside_thinking_and_inside_its_channel(model, text, wanted):
    assert ending(model, QUESTION, text) == wanted + "Answer:"
    assert ending(model, UNCUED, text) == wanted


def test_template_arguments(model, tmp_path):
    text, off = template("", SWITCH), {"chat_template_kwargs": {"enable_thinking": False}}
    assert "enable_thinking" in warnings_of(ending, model, QUESTION, text)
    assert warnings_of(ending, model, QUESTION, text, **off) == ""
    assert ending(model, QUESTION, text, **off) == "<assistant><think></think>Answer:"
    assert "does not use enable_thinking" in warnings_of(ending, model, QUESTION, template(), **off)
    run = tlt.trace(model, QUESTION, **with_template(text), **off)
    assert json.loads(run.attrs["tokenization"])["chat_template_kwargs"] == {"enable_thinking": False}
    with pytest.raises(tlt.TrajectoryError, match="go in chat_template_kwargs"):
        tlt.trace(model, QUESTION, chat=True, enable_thinking=False)


def test_a_template_gets_a_fixed_date_and_a_folder_keeps_its_own(model, questions, tmp_path):
    dated = with_template("{{ strftime_now('%d %b %Y') }}" + template())
    assert "26 Jul 2024" in "".join(tlt.tokenize(model, QUESTION, **dated).pieces[0])
    tlt.trace(model, questions, **dated, chat_date="2001-02-03", out=tmp_path, shard=(0, 2))
    resumed = tlt.trace(model, questions, **dated, out=tmp_path)
    same_numbers(resumed, tlt.trace(model, questions, **dated, chat_date="2001-02-03"))
    assert abs(resumed.score - tlt.trace(model, questions, **dated).score).max() > 1e-3


def test_a_released_folder_with_the_cue_elsewhere_is_refused_and_kept(tmp_path):
    """This template opens a reply as the fixture's did, but writes one otherwise."""
    released = Path(__file__).parents[2] / "fixtures" / "release_1"
    folder = shutil.copytree(released / "unfinished" / "chat_run", tmp_path / "run")
    options = with_template("{{ bos_token }}" + template("<final>"))
    with pytest.raises(tlt.TrajectoryError, match="the tokens that are fed.*where the cue.*partial=True"):
        tlt.trace(frozen.load("llama", tmp_path), frozen.QUESTIONS[:4], keep=(), out=folder, **options)
    close(tlt.load(folder, partial=True).score, tlt.load(released / "results" / "chat_run.nc").score[:2])


def test_capitals_are_named(load):
    assert warnings_of(tlt.trace, load(SMOL), tlt.Prompt("2 + 5 = ", ["7", "4"]), keep=()) == ""
    text = "Is snow white? Answer yes or no."
    told = warnings_of(tlt.trace, load(SMOL), tlt.Prompt(text, ["yes", "no"]), chat=True, keep=())
    assert re.search("prefers '(Yes|No)'", told) and "Capitals count" in told and "try chat=True" not in told
    assert warnings_of(tlt.trace, load(SMOL), tlt.Prompt(text, ["Yes", "No"]), chat=True, keep=()) == ""


def test_a_changed_text_moves_its_spans_or_is_refused():
    def parts(prompt):
        return {name: prompt.text[start:end] for name, (start, end) in prompt.spans.items()}

    for prompt in (QUESTION, pickle.loads(pickle.dumps(QUESTION))):
        with pytest.raises(tlt.TrajectoryError, match="old spans"):
            dataclasses.replace(prompt, text="Think. " + prompt.text)
    assert warnings_of(dataclasses.replace, QUESTION, answer="B") == ""
    assert QUESTION.replace_text("Why?", "Why not?") == tlt.Prompt.multiple_choice(
        "Why not?", ["x", "y"], "A", template=tlt.Template("")
    )
    assert parts(QUESTION.insert_text("Think. ")) == parts(QUESTION)
    assert parts(QUESTION.insert_text("B!\n", before="cue", span="hint")) == parts(QUESTION) | {"hint": "B!\n"}
    with pytest.raises(tlt.TrajectoryError, match="crosses an edge of the span 'question'"):
        QUESTION.replace_text("?\nA", "")


@pytest.mark.parametrize(("family", "side"), [("gpt2", "left"), ("llama", "left"), ("bert", "right")])
def test_a_cache_that_attended_to_its_padding_is_refused(load, questions, family, side):
    model = load(family)
    ids, mask, *_ = tlt.tokenize(model, questions)
    if side == "left":
        ids, mask = (
            torch.stack([r.roll(int((m == 0).sum())) for r, m in zip(x, mask, strict=True)]) for x in (ids, mask)
        )
    unmasked = model.run_with_cache(ids, attention_mask=torch.ones_like(ids))[1]
    with pytest.raises(tlt.TrajectoryError, match="attended to the padding"):
        tlt.from_cache(model, unmasked, questions, tokens=ids)
    masked = model.run_with_cache(ids, attention_mask=mask)[1]
    same_numbers(tlt.from_cache(model, masked, questions, tokens=ids), tlt.trace(model, questions))


def test_a_model_that_rounds_badly_in_float32_says_so(load):
    """Its self-check's short prompts may give equal bits in every layout. Float64 is the truth."""
    pairs, name = tlt.sample_prompts("name_pairs", limit=16), "EleutherAI/pythia-70m"
    with warnings.catch_warnings(action="ignore"):
        run = tlt.trace(load(name), pairs, keep=())
        exact = tlt.trace(tlt.load_model(name, dtype="float64"), pairs, keep=())
        tried = tlt.sweep(load(name), pairs, {"none": []})
    errors = abs(run.margin - exact.margin)
    assert 1e-3 < errors.median("prompt").max() < run.attrs["noise"] < 10 * errors.max()
    assert 0 < tried.attrs["rounding_floor"] < errors.max()


def test_the_noise_bounds_what_layouts_differ_by(prompts):
    model = tlt.load_model(SMOL, dtype="bfloat16")
    with pytest.warns(tlt.TrajectoryWarning, match="less than the noise of bfloat16"):
        fast = tlt.trace(model, prompts[:16], keep=())
    alone = tlt.trace(model, prompts[:16], keep=(), layout="plain", batch_size=1)
    largest = float(abs(fast.margin - alone.margin).max())
    assert largest <= fast.attrs["noise"] < 5 * largest
    assert fast.within_noise[fast.prediction != alone.prediction].all()
    assert tlt.summary(fast).within_noise.item() == fast.within_noise.sum()
