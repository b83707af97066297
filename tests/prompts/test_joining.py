"""Joins and sets of words, as far as they need no model."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import tl_trajectory as tlt
from tl_trajectory.prompts.prompt import prompt_hash

MOODS = {"glad": ["happy", "merry"], "low": ["sad"]}


@pytest.mark.parametrize(
    ("text", "answer", "join", "written"),
    [
        ("Snow is", "white", None, "Snow is white"),
        ("Snow is ", "white", None, "Snow is white"),
        ("Snow is", " white", None, "Snow is white"),
        ("Snow is:\n", "white", None, "Snow is:\nwhite"),
        ("雪の色は", "白", None, "雪の色は白"),
        ("雪是", "white", None, "雪是white"),
        ("答案：", "B", None, "答案：B"),
        ("人口约为30", "万", None, "人口约为30万"),
        ("หิมะสี", "ขาว", None, "หิมะสีขาว"),
        ("눈은", "하얗다", None, "눈은 하얗다"),
        ("Snow in Japanese is", "雪", None, "Snow in Japanese is 雪"),
        ("Room 4", "1", "", "Room 41"),
        ("Room 4 ", "1", None, "Room 4 1"),
        ("Snow is", " white", " ", "Snow is  white"),
    ],
)
def test_an_example_is_joined_as_one_writes_it(text, answer, join, written):
    example = tlt.Prompt(text, answer=answer, join=join)
    assert tlt.Prompt("Next", answer="one").with_examples([example]).text == written + "\n\nNext"


def test_an_example_of_a_digit_after_a_digit_needs_a_join():
    with pytest.raises(tlt.TrajectoryError, match="join="):
        tlt.Prompt("Next").with_examples([tlt.Prompt("Room 4", answer="1")])


def test_every_constructor_takes_a_join_which_enters_the_hash():
    makers = [
        lambda **join: tlt.Prompt("Say", ["a", "b"], **join),
        lambda **join: tlt.Prompt.cloze("Say", ["a", "b"], **join),
        lambda **join: tlt.Prompt.multiple_choice("Say", ["a", "b"], **join),
        lambda **join: tlt.Prompt.chat([("user", "Say")], ["a", "b"], **join),
    ]
    for make in makers:
        assert len({prompt_hash(make()), prompt_hash(make(join="")), prompt_hash(make(join=" "))}) == 3
        assert "join=''" in repr(make(join=""))
        with pytest.raises(tlt.TrajectoryError, match="join=False"):
            make(join=False)


def test_sets_stay_with_a_prompt_through_every_copy():
    prompt = tlt.Prompt("She felt", MOODS, "glad")
    assert prompt.options == ("glad", "low")
    copies = [
        dataclasses.replace(prompt, id="other"),
        tlt.Prompt("He felt", prompt.options, prompt.answer),
        tlt.Prompt.chat([("user", "How was it?")], MOODS, 0),
        prompt.replace_text("She", "They"),
        prompt.compact(),
        pickle.loads(pickle.dumps(prompt)).replace_text("She", "We"),
        copy.deepcopy(prompt).replace_text("She", "I"),
        eval(repr(prompt), {"Prompt": tlt.Prompt}),
    ]
    assert [other.word_sets for other in copies] == [(("happy", "merry"), ("sad",))] * len(copies)
    assert dataclasses.replace(prompt, options=["glad", "low"]).word_sets == ()
    assert tlt.Prompt("Next").with_examples([prompt]).text == "She felt happy\n\nNext"


def test_prompts_that_differ_in_their_sets_differ():
    first = tlt.Prompt("She felt", {"A": np.array([7]), "B": range(8, 10)})
    second = tlt.Prompt("She felt", {"A": ["7"], "B": [8, 9]})
    assert first.word_sets == ((7,), (8, 9))
    assert first != second
    assert prompt_hash(first) != prompt_hash(second)


@pytest.mark.parametrize("members", ["sad", [], [""], [1.5], [True], None, 7])
def test_a_set_is_a_list_of_words_or_ids(members):
    with pytest.raises(tlt.TrajectoryError, match="'low'"):
        tlt.Prompt("She felt", {"glad": ["happy"], "low": members})


def test_stale_spans_are_refused_and_the_advice_works():
    prompt = tlt.Prompt("Ann met Bob", spans={"second": "Bob"})
    with pytest.raises(tlt.TrajectoryError, match="old spans"):
        dataclasses.replace(prompt, text="Anna met Bob")
    assert dataclasses.replace(prompt, text="Ann met Tim", spans=dict(prompt.spans)).spans == {"second": (8, 11)}
    assert dataclasses.replace(prompt, text="Ann met Bob at").spans == {"second": (8, 11)}
