"""Answers join their text as the model would write them. The judge gets each context and answer written out."""

import dataclasses
import warnings
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from oracle import close, oracle_of
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tl_trajectory as tlt
from tl_trajectory import Prompt

pytestmark = pytest.mark.filterwarnings("ignore:.*of the probability")
TURNS = (
    "{% for m in messages %}{% if m.role == 'user' %}[Q]{{ m.content }}[/Q]{% else %}REPLY{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}GENERATE{% endif %}"
)


@torch.no_grad()
def written(oracle, context, answer, tokenizer=None):
    """The log-probability of an answer, as text or ids, after a context. Each is tokenised on its own."""
    tokenizer = tokenizer or oracle.tokenizer
    before = tokenizer.encode(context, add_special_tokens=not context.startswith("[Q]"))
    ids = tokenizer.encode(answer, add_special_tokens=False) if isinstance(answer, str) else answer
    if oracle.kind == "t5":
        logits = oracle.model(torch.tensor([before]), decoder_input_ids=torch.tensor([[0, *ids[:-1]]])).logits[0]
    elif oracle.kind == "bert":
        at = before.index(tokenizer.mask_token_id)
        fed = before[:at] + before[at : at + 1] * len(ids) + before[at + 1 :]
        logits = oracle.model(torch.tensor([fed])).logits[0, at : at + len(ids)]
    else:
        logits = oracle.model(torch.tensor([before + ids[:-1]])).logits[0, len(before) - 1 :]
    return float(logits.log_softmax(-1)[range(len(ids)), ids].sum())


def final(model, prompt, **options):
    return tlt.trace(model, prompt, keep=(), **options).score.values[0, -1]


def templated(reply="{{ m.content }}", generate=""):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = TURNS.replace("REPLY", reply).replace("GENERATE", generate)
    return {"chat": True, "tokenizer": tokenizer}


def fed(model, prompt, **options):
    return "".join(tlt.tokenize(model, prompt, **options).pieces[0])


JOINS = [
    ("Snow is", ["white", "hot"], None, "Snow is", " "),
    ("Snow is ", ["white", "hot"], None, "Snow is", " "),
    ("Snow is  ", ["white", "hot"], None, "Snow is", "  "),
    ("Snow is:\n", ["white", "hot"], None, "Snow is:\n", ""),
    ("Snow is:\r\n\r\n", ["white", "hot"], None, "Snow is:\r\n\r\n", ""),
    ("Snow is:\n ", ["white", "hot"], None, "Snow is:\n", " "),
    ("雪の色は", ["白い", "黒い"], None, "雪の色は", ""),
    ("颜色：", ["white", "hot"], None, "颜色：", ""),
    ("人口约为30", ["万", "亿"], None, "人口约为30", ""),
    ("หิมะสี", ["ขาว", "ดำ"], None, "หิมะสี", ""),
    ("눈은", ["희다", "검다"], None, "눈은", " "),
    ("Gate 4", ["17", "20"], "", "Gate 4", ""),
    ("Gate 4", ["17", "20"], " ", "Gate 4", " "),
    ("Gate 4 ", ["17", "20"], None, "Gate 4", " "),
    ("Snow is", ["white", "hot"], "\n ", "Snow is", "\n "),
    ("Snow is", [" white", " hot"], " ", "Snow is", " "),
]


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize(("text", "answers", "join", "context", "between"), JOINS)
def test_every_kind_of_answer_is_joined_alike(load, folder, family, text, answers, join, context, between):
    wanted = [written(oracle_of(folder(family)), context, between + answer) for answer in answers]
    close(final(load(family), Prompt.cloze(text, answers, join=join)), wanted)
    close(final(load(family), Prompt(text, answers, join=join)), wanted)
    opened = tlt.trace(load(family), Prompt(text, answer=answers[0], join=join), keep=())
    close(opened.answer_log_probability[0, -1], wanted[0])


@pytest.mark.parametrize(
    ("text", "join", "between"),
    [("It is [MASK].", None, " "), ("[MASK] it is.", None, ""), ("雪は[MASK]。", None, ""), ("Un[MASK].", "", "")],
)
def test_a_mask_is_joined_to_what_precedes_it(load, folder, text, join, between):
    wanted = [written(oracle_of(folder("bert")), text, between + answer) for answer in ("cold", "dry")]
    close(final(load("bert"), Prompt.cloze(text, ["cold", "dry"], join=join)), wanted)
    close(final(load("bert"), Prompt(text, ["cold", "dry"], join=join)), wanted)


def test_a_word_piece_continues_its_word(load):
    name = "google-bert/bert-base-cased"
    oracle = oracle_of(name)
    pieces = oracle.tokenizer.convert_tokens_to_ids(["##ing", "##ed"])
    wanted = [written(oracle, "She was walk[MASK] home.", [piece]) for piece in pieces]
    close(final(load(name), Prompt.cloze("She was walk[MASK] home.", ["ing", "ed"], join="")), wanted)


def test_both_sides_of_a_blank_are_joined(model, folder):
    oracle = oracle_of(folder("llama"))
    wanted = [written(oracle, "这是" + choice, "的书") for choice in ("我", "你")]
    close(final(model, Prompt.cloze("这是", ["我", "你"], ending="的书")), wanted)
    wanted = [written(oracle, "Who:\n" + choice, " left") for choice in ("Ann", "Bo")]
    close(final(model, Prompt.cloze("Who:\n", ["Ann ", "Bo"], ending="left")), wanted)


def test_a_digit_after_a_digit_needs_a_join_only_where_it_follows_it(model, load):
    kinds = [{"options": ["1", "2"]}, {"answer": "12"}, {"options": {"low": ["1"], "high": ["9"]}}]
    for prompt in [Prompt.cloze("Gate ٤", ["١", "x"]), *(Prompt("Gate 4", **kind) for kind in kinds)]:
        with pytest.raises(tlt.TrajectoryError, match="join="):
            tlt.trace(model, prompt)
    sum_of = Prompt.cloze("2 + 2", ["4", "5"])
    assert np.isfinite([final(model, sum_of, chat=True), final(load("t5"), sum_of)]).all()


def test_with_a_join_only_that_spelling_counts(model, folder):
    oracle = oracle_of(folder("llama"))
    logits = oracle.run("Pick")["logits"].numpy()
    bare, spaced = (logits[oracle.tokenizer.convert_tokens_to_ids(list(pair))] for pair in ("AB", ["ĠA", "ĠB"]))
    close(final(model, Prompt("Pick", ["A", "B"], join="")), bare)
    close(final(model, Prompt("Pick", ["A", "B"], join=" ")), spaced)
    close(final(model, Prompt("Pick ", ["A", "B"], join="")), spaced)
    close(final(model, Prompt("Pick", ["A", "B"])), np.maximum(bare, spaced))


def test_the_template_decides_how_a_turn_starts(model, folder):
    oracle = oracle_of(folder("llama"))
    asked = Prompt.chat([("user", "A town?")], choices=["Oslo", "Tea"])
    for between, generate in [(" ", ""), (" ", " "), ("", "")]:
        reply = between + "{{ m.content }}"
        wanted = [written(oracle, "[Q]A town?[/Q]", between + choice) for choice in asked.choices]
        close(final(model, asked, **templated(reply, generate)), wanted)
        close(final(model, Prompt("A town?", asked.choices), **templated(reply, generate)), wanted)
    close(final(model, dataclasses.replace(asked, join=""), **templated(" {{ m.content }}")), wanted)
    assert fed(model, Prompt("Yes?", ["yes", "no"]), **templated(" {{ m.content }}")) == "[Q]Yes?[/Q]"
    assert fed(model, Prompt("Sum?", ["3", "4"]), **templated(" {{ m.content }}")) == "[Q]Sum?[/Q] "


def sentence_pieces():
    """It marks a text's first word, and has tokens that run across a colon."""
    vocabulary = ["<unk>", "▁", "\n", *"ж:QCDatog", ":▁", ":▁C", ":\n", "▁C", "▁D", "at", "▁at"]
    merges = [(":", "▁"), (":▁", "C"), (":", "\n"), ("▁", "C"), ("▁", "D"), ("a", "t"), ("▁", "at")]
    core = Tokenizer(models.BPE({piece: id for id, piece in enumerate(vocabulary)}, merges, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")


@pytest.mark.parametrize(
    ("text", "join", "pieces"),
    [
        ("Q:", None, ["▁C", "at"]),
        ("Q:\n", None, ["C", "at"]),
        ("Q:", "\n", ["\n", "C", "at"]),
        ("Q a", "", ["t", "o"]),  # "at" is a token, and "to" alone would start with a space
    ],
)
def test_a_token_that_spans_the_join_drops_nothing(model, folder, text, join, pieces):
    tokenizer = sentence_pieces()
    answer = "".join(pieces).strip("▁\n")
    wanted = written(oracle_of(folder("llama")), text, tokenizer.convert_tokens_to_ids(pieces), tokenizer)
    close(final(model, Prompt.cloze(text, [answer, "Dog"], join=join), tokenizer=tokenizer)[0], wanted)


@pytest.mark.parametrize("prompt", [Prompt.cloze("Q:", ["Cat", "Dig"]), Prompt("Q:", answer="Dog ∀")])
def test_an_answer_that_the_tokenizer_cannot_spell_is_refused(model, prompt):
    with pytest.raises(tlt.TrajectoryError, match="lacks a part of the answer 'D.*<unk>"):
        tlt.trace(model, prompt, tokenizer=sentence_pieces())


def test_one_long_option_makes_the_run_whole_unless_tokens_are_asked_for(model, folder):
    oracle = oracle_of(folder("llama"))
    prompts = [Prompt("Say", ["yes", "no"], "no"), Prompt("Who?", ["the cat", "Mary"], "Mary")]
    run = tlt.trace(model, prompts)
    assert run.attrs["answers"] == "whole" and set(run.prediction.values) < set(run.option.values)
    assert run.choice_tokens.sel(option="the cat").values.tolist() == [0, 5]
    for row, prompt in enumerate(prompts):
        wanted = [written(oracle, prompt.text, f" {option}") for option in prompt.options]
        close(run.score.sel(option=list(prompt.options))[row, -1], wanted)
    close(tlt.trace(model, [prompt.compact() for prompt in prompts]).margin, run.margin)
    the = oracle.tokenizer.convert_tokens_to_ids("Ġthe")
    logits = oracle.run("Who?")["logits"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*first token")
        named = tlt.trace(model, prompts, option_tokens={"the cat": the})
    close(named.score.sel(option="the cat")[1, -1], logits[the])
    first = tlt.trace(model, prompts, option_tokens="first", keep="heads")
    close(first.score.sel(option="the cat")[1, -1], logits[oracle.group("the")].max())
    assert "direct_term" in named and "direct_term" in first
    with pytest.warns(tlt.TrajectoryWarning, match="the cat are read at their first token"):
        tlt.trace(model, prompts, option_tokens={"yes": 9})


def test_a_long_option_that_cannot_be_scored_whole_is_refused(model, load):
    long = Prompt("Who is", ["the cat", "Mary"])
    ids = tlt.tokenize(model, long).ids
    calls = [
        lambda **first: tlt.trace(model, long, position=-2, **first),
        lambda **first: tlt.trace(load("bert"), long, **first),
        lambda **first: tlt.trace(load("t5"), long, stack="encoder", **first),
        lambda **first: tlt.trace(model, [long, "Plain"], **first),
        lambda **first: tlt.trace(model, [long, Prompt("Say", {"a": ["yes"], "b": ["no"]})], **first),
        lambda **first: tlt.from_cache(model, model.run_with_cache(ids)[1], long, tokens=ids, **first),
    ]
    for call in calls:
        with pytest.raises(tlt.TrajectoryError, match="'the cat' of several tokens.*option_tokens=\"first\""):
            call()
        assert np.isfinite(call(option_tokens="first").score.sel(option="the cat")[0]).all()


def test_long_options_work_in_experiments_as_whole_choices_do(model):
    words = Prompt("Who is here?", ["the cat", "Mary"], "Mary", id="p", spans={"place": "here"})
    whole = Prompt.cloze(words.text, words.options, 1, id="p", spans={"place": "here"})
    experiments = {
        "shift": lambda prompt: tlt.patch_sweep(model, prompt, "mlp", sources="Who is gone?", over=None, positions=-1),
        "margin": lambda prompt: tlt.trace_steps(model, prompt, "It purrs. It is small."),
        "effect": lambda prompt: tlt.span_effects(model, prompt),
    }
    for name, experiment in experiments.items():
        close(experiment(words)[name], experiment(whole)[name])
    numbered = Prompt.multiple_choice("Why?", ["x", "y"], 0, labels=["1", "2"])
    close(tlt.order_control(model, numbered).rotated_margin[:, 0], tlt.trace(model, numbered).margin[:, -1])


def test_a_closing_space_moves_to_the_options(model, folder):
    oracle = oracle_of(folder("llama"))
    spaced = Prompt("It is ", ["Mary", "John"], "Mary")
    wanted = oracle.scores(Prompt("It is", spaced.options))
    close(tlt.trace(model, spaced).score[0], wanted)
    ids = oracle.ids(spaced.text)
    close(tlt.from_cache(model, model.run_with_cache(ids)[1], spaced, tokens=ids).score[0], wanted)
    patched = tlt.trace(model, spaced, edits=tlt.Substitute("residual", [3], source="He was "))
    close(patched.score[0, -1], oracle.scores(Prompt("He was", spaced.options))[-1])
    by_id = {piece: [oracle.tokenizer.convert_tokens_to_ids(piece)] for piece in ("ĠA", "ĠB", "3", "4")}
    assert fed(model, Prompt("It is ", {"a": by_id["ĠA"], "b": by_id["ĠB"]})) == "<s>It is"
    assert fed(model, Prompt("It is ", {"a": by_id["3"], "b": by_id["4"]})) == "<s>It is "


def test_a_space_that_is_a_token_of_its_own_is_fed(model, folder):
    digits = Prompt("2 + 5 = ", ["7", "4"], "7")
    run = tlt.trace(model, digits)
    close(run.score[0], oracle_of(folder("llama")).scores(digits))
    close(run.margin, tlt.trace(model, Prompt("2 + 5 =", ["7", "4"], "7")).margin)


def test_a_cue_opens_the_turn_or_is_refused(model):
    wanted = "[Q]Why?[/Q]Answer:"
    assert fed(model, Prompt("Why?\nAnswer:", ["A", "B"]), **templated()) == wanted
    assert fed(model, Prompt("Why?\nAnswer: ", ["A", "B"], spans={"cue": "Answer:"}), **templated()) == wanted
    assert fed(model, Prompt.chat([("user", "Why?\nPick one:")], ["A", "B"]), **templated()) == "[Q]Why?\nPick one:[/Q]"
    with pytest.raises(tlt.TrajectoryError, match="span named 'cue'"):
        fed(model, Prompt("Why?\nPick one:", ["A", "B"]), **templated())
    with pytest.raises(tlt.TrajectoryError, match="goes on after its span 'cue'"):
        fed(model, Prompt("Why?\nAnswer: (", ["A", "B"], spans={"cue": "Answer:"}), **templated())
    always_thinks = templated("{{ raise_exception('no replies') }}", "<think>\n")
    assert fed(model, Prompt("Why?\nAnswer:", ["A", "B"]), **always_thinks).endswith("<think>\n</think>\n\nAnswer:")


def test_a_text_is_not_templated_twice(model):
    with pytest.raises(tlt.TrajectoryError, match="template already"):
        tlt.trace(model, "<user>Hi</s><assistant>", chat=True)
    with pytest.raises(tlt.TrajectoryError, match="template already"):
        tlt.trace(model, "[Q]Hi[/Q]", **templated())


def test_tools_reach_the_template_or_are_refused(model):
    asked = Prompt.chat([("user", "Rain?")], tools=[{"name": "forecast"}])
    template = "{% for tool in tools or [] %}({{ tool.name }}){% endfor %}" + tiny.CHAT
    assert fed(model, asked, chat_template_kwargs={"chat_template": template}).startswith("(forecast)<s><user>Rain?")
    with pytest.raises(tlt.TrajectoryError, match="has tools, which the chat template"):
        fed(model, asked)


def test_a_paired_text_has_its_prompts_tools(model):
    template = "{% for tool in tools or [] %}({{ tool.name }}){% endfor %}" + tiny.CHAT
    asked = Prompt.chat([("user", "Rain?")], ["A", "B"], "A", tools=[{"name": "sky"}])
    asked = replace(asked, paired_with="Rain?")
    swept = tlt.patch_sweep(model, asked, "mlp", sources="paired", chat_template_kwargs={"chat_template": template})
    close(swept.source_margin, swept.final_margin)


def test_a_hook_that_would_miss_the_stream_may_only_read(model):
    seen = []
    name = "blocks.1.hook_resid_mid"
    tlt.trace(model, "Hi", edits=tlt.Hook(name, lambda x, hook: seen.append(x.shape)))
    assert seen == [(1, 3, 32)]
    for function in (lambda x, hook: x + 1, lambda x, hook: x.mul_(2)):
        with pytest.raises(tlt.TrajectoryError, match="not the stream.*blocks.1.hook_attn_out"):
            tlt.trace(model, "Hi", edits=tlt.Hook(name, function))
