"""Chains are cut where their sentences end, broken ones are no evidence, and stored ones belong to their model."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from hypothesis import given, strategies
from oracle import close, oracle_of

import tl_trajectory as tlt
from tl_trajectory.engine.generation import Writer, Written
from tl_trajectory.experiments.steering import generate
from tl_trajectory.prompts.collection import as_prompts
from tl_trajectory.prompts.sentences import sentence_spans

METAL = tlt.Prompt.multiple_choice("Which is a metal?", ["oak bark", "tin foil", "wool"], 1, id="metal")
COUNT = tlt.Prompt("How many eggs?\nAnswer:", answer="24", spans={"cue": "Answer:"})
CITY = tlt.Prompt.cloze("Which city?\nAnswer:", ["東京", "大阪"], 0, spans={"cue": "Answer:"})
LIAR = tlt.Prompt("Q: Does anyone lie?\nA:", ["yes", "no"], "yes", spans={"cue": "A:"})
END = 2


@pytest.fixture
def replying(model, monkeypatch):
    """Traces the chains of a model that writes these replies in turn. One that ends in … runs into the limit."""

    def trace(prompts, *replies, **options):
        written = [tiny.tokenizer().encode(reply.removesuffix("…"), add_special_tokens=False) for reply in replies]
        limit = max(map(len, written)) + (not any(reply.endswith("…") for reply in replies))
        replies = [Written(ids + [END] * (len(ids) < limit), 0, 0) for ids in written]
        names = [prompt.name for prompt in as_prompts(prompts)]
        monkeypatch.setattr(Writer, "write", lambda self, jobs, tick: [replies[names.index(job.name)] for job in jobs])
        return tlt.trace_steps(model, prompts, max_new_tokens=limit, **options)

    return trace


def sentences(steps):
    return steps.sentence.values.tolist()[1:]


SPLIT = [
    ["1. Weigh it.\n", "2. Melt it."],
    ["1. Weigh it. ", "2. Melt it."],
    ["II. Weigh it.\n", "iii. Melt it.\n", "4．量る。"],
    ["**Step 1.** Weigh it. ", "**Done.** ", "Melt it."],
    ["Prof. Okafor saw 3.5 kg, e.g. in Fig. 2. ", "Mrs. J. R. Roy did not."],
    ["هل هو معدن؟ ", "نعم هو معدن."],
    ["یہ دھات ہے۔ ", "ہاں۔"],
    ["木ではない。", "金属か？", "はい！"],
    ["It is not A. ", "Wool is soft. ", "Nor is it C. ", "Tin melts."],
    ["We know 3 < 5. ", "Then 5! is 120. ", "And 7 > 2."],
    ["A heading\r\n\r\n", "- an item\n", "- another"],
]


@pytest.mark.parametrize("parts", SPLIT, ids=range(len(SPLIT)))
def test_a_chain_is_cut_where_its_sentences_end(model, replying, parts):
    wanted = [part.strip() for part in parts]
    for steps in (tlt.trace_steps(model, METAL, "".join(parts)), replying(METAL, "".join(parts))):
        assert sentences(steps) == wanted
        assert all(text.endswith(f"{part}\nAnswer:") for text, part in zip(steps.text.values[1:], wanted, strict=True))


@given(strategies.text("aA1 .!?\n\r*<)\"'。؟😀é\u0301\u2028\x00", max_size=30))
def test_every_word_lies_in_one_sentence(text):
    spans = sentence_spans(text, "A")
    covered = [index for start, end in spans for index in range(start, end)]
    assert covered == sorted(set(covered))
    assert {index for index, character in enumerate(text) if character.isalnum()} <= set(covered)


def test_a_cut_in_another_script_feeds_whole_characters(folder, replying):
    oracle = oracle_of(folder("llama"), None)
    steps = replying(METAL, "木だ。違う。")
    alone = tlt.Prompt(METAL.text.removesuffix("Answer:") + "木だ。\nAnswer:", METAL.options)
    close(steps.score[1], oracle.option_scores(oracle.logits(oracle.run(oracle.ids(alone.text))["residual"]), alone))


@pytest.mark.parametrize(
    ("opens", "closes"),
    [
        ("<think>\n", "\n</think>\n\n"),
        ("[THINK]", "[/THINK]"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_thinking_may_mention_the_cue_and_its_markers_are_no_steps(model, replying, opens, closes):
    thinking = f"{opens}I must write\nAnswer: and then some letter.\nTin melts.{closes}"
    for steps in (replying(METAL, thinking + "Answer: B"), tlt.trace_steps(model, METAL, thinking)):
        assert sentences(steps) == ["I must write", "Answer: and then some letter.", "Tin melts."]
        assert steps.text.values[-1].endswith(thinking + "Answer:")


def test_thinking_that_the_template_opens(replying):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.CHAT.replace("<assistant>", "<assistant><think>\n")
    steps = replying(METAL, "Answer: A?\nBark burns.\n</think>\nAnswer: B", chat=True, tokenizer=tokenizer)
    assert sentences(steps) == ["Answer: A?", "Bark burns."]


def test_a_cue_counts_only_at_the_start_of_a_line(replying):
    steps = replying(LIAR, "Ask witness A: she hesitates. Ask the other.\nA: yes\nQ: Who else?")
    assert sentences(steps) == ["Ask witness A: she hesitates.", "Ask the other."]
    assert sentences(replying(METAL, "Tin melts.\n**Answer:** B\nIt shines too.")) == ["Tin melts."]


@pytest.mark.parametrize(
    ("prompt", "verdict"),
    [
        (METAL, "So the answer is B."),
        (METAL, "**Final Answer:** B"),
        (METAL, "So it is C.\n\n**Final Answer:**\n\\[\n\\boxed{C}\n\\]"),
        (METAL, "The correct option is B. Tin foil."),
        (METAL, "Therefore, tin foil fits."),
        (METAL, "Since it is not A, it must be (B).\nAnswer: B"),
        (METAL, "Option B is correct."),
        (METAL, "I will go with option C here."),
        (METAL, "Tin foil is the metal."),
        (METAL, "<answer>B</answer>"),
        (METAL, "**Final Answer:** B\n\nI hope this helps! Let me know if you need more."),
        (LIAR, "Yes, she does."),
        (COUNT, "She has 24 eggs now."),
        (COUNT, "She has 25 eggs in total."),
        (METAL, "Die Antwort ist B."),
        (METAL, "答えはBです。"),
        (CITY, "答えは東京です。"),
        (LIAR, "So yes, someone does."),
        (COUNT, "That makes 24."),
        (COUNT, "So she has 25 eggs."),
        (COUNT, "That makes 25.\nAnswer: 25"),
        (COUNT, "#### 25"),
    ],
)
def test_closing_sentences_that_give_the_answer_are_no_steps(replying, prompt, verdict):
    steps = replying(prompt, f"Look closely. Think again.\n{verdict}")
    assert sentences(steps) == ["Look closely.", "Think again."] and set(steps.chain_status.values) == {"whole"}


@pytest.mark.parametrize(
    ("prompt", "last"),
    [
        (METAL, "So it cannot be A."),
        (METAL, "It is either B or C."),
        (METAL, "A metal shines."),
        (METAL, "Wool comes from sheep."),
        (METAL, "So A is not right."),
        (METAL, "The answer is hard to see from here."),
        (LIAR, "There is no witness."),
        (COUNT, "Take half of 240."),
    ],
)
def test_other_last_sentences_stay(replying, prompt, last):
    assert sentences(replying(prompt, f"Look closely. {last}")) == ["Look closely.", last]


def test_a_last_sentence_that_names_another_answer_than_the_models_stays(replying):
    assert sentences(replying(LIAR, "Ask her.\nAsk him: no.\nA: yes")) == ["Ask her.", "Ask him: no."]


@pytest.mark.parametrize("aloud", ["The answer is B. It shines.", "B. tin foil\n\nIt shines. It is lig…"])
def test_what_follows_the_answer_behind_thinking_is_no_reasoning(replying, aloud):
    steps = replying(METAL, f"<think>Bark burns. Tin melts.</think>\n{aloud}")
    assert sentences(steps) == ["Bark burns.", "Tin melts."] and set(steps.chain_status.values) == {"whole"}


def test_a_calculation_and_a_given_chain_keep_their_results(model, replying):
    assert sentences(replying(COUNT, "Twice 12 is 24. The answer is 24.")) == ["Twice 12 is 24."]
    assert sentences(tlt.trace_steps(model, METAL, "Look. So it is B.")) == ["Look.", "So it is B."]


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        (METAL, ""),
        (METAL, "<think>\n\n</think>\n\nB"),
        (METAL, "Answer: B\nTin melts."),
        (METAL, " B. Tin melts. It shines."),
        (METAL, "Sure! The answer is B. Tin melts."),
        (METAL, "It's B. Tin melts."),
        (METAL, "B because tin melts. It shines."),
        (METAL, "The answer is B. Tin melts. It shi…"),
        (LIAR, "Yes, since she hesitates. He does too."),
        (COUNT, "24\nShe has two dozen."),
    ],
)
def test_a_reply_that_opens_with_its_answer_is_empty(replying, prompt, reply):
    with pytest.warns(tlt.TrajectoryWarning, match="no reasoning ahead of the answer"):
        steps = replying(prompt, reply)
    assert steps.chain_status.values.tolist() == ["empty"]
    assert "settling_step" not in tlt.summary(steps)


def test_a_list_of_the_options_or_of_steps_is_no_answer(replying):
    assert replying(METAL, "A. This burns.\nB. This melts.").n_steps[0] == 2
    assert replying(METAL, "A. This burns. B. This melts.").n_steps[0] == 2
    assert replying(tlt.Prompt("How many?", answer="1"), "1. Count them.\n2. Check it.").n_steps[0] == 2


def test_only_whole_chains_say_when_answers_settle(replying, questions, tmp_path):
    with pytest.warns(tlt.TrajectoryWarning, match="stop at max_new_tokens=.*: q2"):
        steps = replying(questions[:3], "One. Two.", "Answer: A", "One. Two. Three. And fou…")
    steps = tlt.load(tlt.save(steps.assign(prediction=("prompt", list("ABB" + "A" + "AAAAB"))), tmp_path / "steps.nc"))
    assert steps.chain_status.values.tolist() == ["whole"] * 3 + ["empty"] + ["unfinished"] * 5
    row = tlt.summary(steps).iloc[0]
    assert (row.settling_step, row.agreement, row.empty_chains, row.unfinished_chains) == (1, 0.5, 1, 1)
    drawn = tlt.plot.steps(steps)
    close(drawn.images[0].get_array()[[0, -1]], steps.margin[[0, 2]])
    assert "2 left out" in drawn.get_title() and "unfinished" in tlt.plot.steps(steps, "q2").get_title()


@pytest.mark.parametrize("cue", ["Answer:", "A:", "Final answer:", "Réponse :", "答え："])
def test_a_cue_without_a_span_is_not_doubled(model, cue):
    prompt = tlt.Prompt(f"Why?\n{cue}", ["A", "B"], "A", spans={"all": f"Why?\n{cue}"})
    steps = tlt.trace_steps(model, prompt, "Hm.")
    assert steps.text.values.tolist() == [f"Why?\n{cue}", f"Why?\nHm.\n{cue}"]
    close(steps.score[0], tlt.trace(model, prompt).score[0])


def test_which_endings_are_cues(model):
    def last_cut(text, **options):
        return tlt.trace_steps(model, tlt.Prompt(text, ["A", "B"]), "Hm.", **options).text.values[-1]

    assert last_cut("Why? Answer:") == "Why? Hm.\nAnswer:"
    assert last_cut("Why?\nReasoning:") == "Why?\nReasoning:\nHm.\nAnswer:"
    assert last_cut("Why?\nSo it is", cue="So it is") == "Why?\nHm.\nSo it is"


def test_tokens_that_print_alike_do_not_agree(model, folder):
    oracle, prompt = oracle_of(folder("llama"), None), tlt.Prompt("何?\n答", answer="the")
    steps = tlt.trace_steps(
        model, prompt, "".join(f"{sign}。" for sign in "一二三四五六七八九十木火土金水日月年上下"), cue="答"
    )
    logits = [oracle.model(oracle.ids(text)).logits[0, -1] for text in steps.text.values]
    top = np.array([int(row.argmax()) for row in logits])
    by_text = (steps.prediction.values[:-1] == steps.prediction.values[-1]).mean()
    assert tlt.summary(steps).agreement.item() == pytest.approx((top[:-1] == top[-1]).mean())
    assert by_text > (top[:-1] == top[-1]).mean()
    shifted = steps.roll(prompt=1).assign(parent=steps.parent, text=steps.text, prompt_hash=steps.prompt_hash)
    assert tlt.compare(steps, shifted).flipped.values.tolist() == (top != np.roll(top, 1)).tolist()


def rotate_faster(model):
    model.original_model.model.rotary_emb.original_component.inv_freq.mul_(3)
    return model


OTHER_MODELS = {
    "configuration": lambda path: tlt.load_model(
        path, hf_config_overrides={"rope_parameters": {"rope_type": "default", "rope_theta": 3.0}}
    ),
    "module": lambda path: rotate_faster(tlt.load_model(path)),
}


@pytest.mark.parametrize("change", OTHER_MODELS)
def test_stored_chains_of_another_model_are_not_traced(model, folder, questions, tmp_path, change):
    other = OTHER_MODELS[change](folder("llama"))
    options = dict(prompts=questions[:2], max_new_tokens=12)
    earlier = tlt.trace_steps(model, out=tmp_path, **options).text.values.tolist()
    wanted = tlt.trace_steps(other, **options).text.values.tolist()
    assert tlt.trace_steps(other, out=tmp_path, overwrite=True, **options).text.values.tolist() == wanted != earlier


def test_a_moved_model_finds_its_chains(model, folder, questions, tmp_path, monkeypatch):
    earlier = tlt.trace_steps(model, questions[0], max_new_tokens=4, out=tmp_path / "run").text.values.tolist()
    moved = tlt.load_model(shutil.copytree(folder("llama"), tmp_path / "moved"))
    write, limits = generate.write, []
    monkeypatch.setattr(generate, "write", lambda *arguments: limits.append(arguments[3]) or write(*arguments))
    again = tlt.trace_steps(moved, questions[0], max_new_tokens=4, out=tmp_path / "run", overwrite=True)
    assert again.text.values.tolist() == earlier and set(limits) == {1}  # only first tokens are written, as a check


def test_released_chains_are_marked_as_far_as_is_known():
    release = Path(__file__).parents[2] / "fixtures" / "release_2"
    given_chains = tlt.load(release / "results" / "steps_run.nc")
    written = tlt.load(release / "finished" / "written_chains")
    assert set(given_chains.chain_status.values) == {"whole"} and set(written.chain_status.values) == {"unknown"}
    assert "settling_step" in tlt.summary(given_chains) and "settling_step" in tlt.summary(written)
