import pickle
from collections import Counter

import pytest

import tl_trajectory as tlt
from tl_trajectory.prompts.collection import as_prompts


def test_the_template_and_its_spans():
    example = tlt.Prompt.multiple_choice("One?", ["x", "y"], "B")
    prompt = tlt.Prompt.multiple_choice("{0} %s?", ["{a}", 7], 0, meta={"subject": "a_b"}, examples=[example])
    assert {name: prompt.text[start:end] for name, (start, end) in prompt.spans.items()} == {
        "instruction": "The following are multiple choice questions (with answers) about a b.\n\n",
        "examples": "Question: One?\nA. x\nB. y\nAnswer: B\n\n",
        "question": "Question: {0} %s?\n",
        "option_A": "A. {a}\n",
        "option_B": "B. 7\n",
        "cue": "Answer:",
    }
    assert tlt.Prompt.multiple_choice("Many?", list(map(str, range(30))), 27).answer == "AB"


def test_prompts_are_frozen_values():
    prompt = tlt.Prompt("a b", ["x", "y"], spans={"s": "b"}, meta={"k": [1]})
    assert len({prompt, pickle.loads(pickle.dumps(prompt))}) == 1
    with pytest.raises(TypeError):
        prompt.meta["k"] = 2


def test_ids_follow_the_question_and_not_the_template():
    first, second = (
        as_prompts([tlt.Prompt.multiple_choice("Q", ["a", "b"], template=tlt.Template(t))] * 2) for t in "xy"
    )
    assert [p.id for p in first] == [p.id for p in second] == [first[0].id, first[0].id + "-2"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tlt.Prompt(" \n"), "is empty"),
        (lambda: tlt.Prompt("x", ["A", "B"], "E", "q17"), "Prompt 'q17' has answer 'E', but its options are A, B"),
        (lambda: tlt.Prompt("x", "AB"), "list of non-empty strings"),
        (lambda: tlt.Prompt.chat([("user", "x")], {"a", "b"}, 0), "list of non-empty strings"),
        (lambda: tlt.read_prompts([{"text": "x", "label": 0}], options={"cat", "dog"}), "options= is a set"),
        (lambda: tlt.Prompt("x", ["A"]), "1 option"),
        (lambda: tlt.Prompt("x", ["A", "A"]), "twice"),
        (lambda: tlt.Prompt("x\ud800"), "invalid Unicode"),
        (lambda: tlt.Prompt("abc", spans={"a": (0, 2), "b": (1, 3)}), "overlap"),
        (lambda: tlt.Prompt("abc", spans={"a": (0, 4)}), "start < end"),
        (lambda: tlt.Prompt("aa", spans={"a": "a"}), "exactly once"),
        (lambda: tlt.Prompt.multiple_choice("x", {"a", "b"}, 0), "Give a list of the options' texts"),
        (lambda: tlt.Prompt.multiple_choice("x", ["a", "b"], 2), "count from 0 to 1"),
        (lambda: tlt.Prompt.multiple_choice("x", ["a", "b"], "1"), "has answer '1'"),
        (lambda: tlt.Prompt.multiple_choice("x", ["a", "b"], -1), "count from 0"),
    ],
)
def test_bad_prompts(make, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        make()


def test_the_samples_are_balanced():
    counts = Counter((prompt.meta["subject"], prompt.answer) for prompt in tlt.sample_prompts())
    assert len(counts) == 16 and set(counts.values()) == {8}
    assert len(tlt.sample_prompts("multilingual")) == 192
