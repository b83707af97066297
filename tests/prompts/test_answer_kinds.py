import pickle
from dataclasses import replace

import pytest

import tl_trajectory as tlt
from tl_trajectory.prompts.collection import as_prompts
from tl_trajectory.prompts.prompt import prompt_hash
from tl_trajectory.prompts.spans import delete_spans, rotate_options, split_into

Prompt = tlt.Prompt
TURNS = [{"role": "system", "content": "Be brief."}, ("user", "Hello."), ("assistant", "Hi."), ("user", "Ice. Cold?")]


def texts(prompt):
    return {name: prompt.text[start:end] for name, (start, end) in prompt.spans.items()}


def test_a_released_prompt_keeps_its_id_hash_and_repr():
    (prompt,) = as_prompts([Prompt("a b", ["x", "y"], "y", spans={"s": "b"})])
    assert prompt_hash(prompt) == "7b4be1eda35b16ca"
    assert (
        repr(prompt)
        == "Prompt(text='a b', options=('x', 'y'), answer='y', id='a11aa67f981a', spans={'s': (2, 3)}, meta={})"
    )


def test_every_kind_has_its_name_and_its_own_identity():
    kinds = [
        ("none", Prompt("It is")),
        ("open", Prompt("It is", answer="tin")),
        ("token", Prompt("It is", ["A", "B"], "A")),
        ("token", Prompt("It is", ["tin", "oak"], "tin").compact()),
        ("whole", Prompt.cloze("It is", ["tin", "oak"], 0)),
        ("whole", Prompt.cloze("It is", ["tin", "elm"], "A")),
        ("whole", Prompt.cloze("It is", ["tin", "oak"], 0, ending=" that rusts.")),
        ("whole", Prompt.cloze("", ["It is.", "It are."], 0)),
        ("open", Prompt.chat([("user", "It is")], answer="tin")),
        ("open", Prompt.chat([("system", "Hi"), ("user", "It is")], answer="tin")),
        ("whole", Prompt.chat([("user", "It is")], choices=["tin", "oak"], answer=0)),
    ]
    prompts = [prompt for _, prompt in kinds]
    assert [prompt.answer_kind for prompt in prompts] == [kind for kind, _ in kinds]
    assert len(set(map(prompt_hash, prompts))) == len(set(prompts)) == len(kinds)
    assert not any("-" in prompt.id for prompt in as_prompts(prompts[1:]))
    assert pickle.loads(pickle.dumps(prompts)) == prompts
    assert [eval(repr(prompt)) for prompt in prompts] == prompts


def test_the_compact_form_is_the_same_question():
    words = Prompt("John gave it to", ["John", "Mary"], "Mary", spans={"giver": "John"}, meta={"k": 1})
    compact = words.compact()
    assert (compact.options, compact.choices, compact.answer) == (("A", "B"), ("John", "Mary"), "B")
    assert (compact.text, compact.spans, compact.meta) == (words.text, words.spans, words.meta)
    assert as_prompts(compact)[0].id == as_prompts(words)[0].id
    assert compact.compact() == compact
    numbered = Prompt.multiple_choice("Q", ["x", "y", "z"], "3", labels="123")
    assert rotate_options(numbered.compact(), 1) == rotate_options(numbered, 1).compact()


def test_a_conversation():
    prompt = Prompt.chat(TURNS, ["yes", "no"], 0, opening="I say")
    assert prompt.history == (("system", "Be brief."), ("user", "Hello."), ("assistant", "Hi."))
    assert texts(prompt) == {"question": "Ice. Cold?\n", "cue": "I say"}
    assert prompt == Prompt.chat([*TURNS, ("assistant", [{"type": "text", "text": "I say"}])], ["yes", "no"], "yes")
    assert prompt.replace_text("Ice", "Snow").history == prompt.history
    named = Prompt.chat(TURNS, opening="Ice is", spans={"thing": "Ice"})
    assert texts(named) == {"thing": "Ice", "cue": "Ice is"}
    assert texts(split_into(named, "sentence")) == {"cue": "Ice is", "sentence_1": "Ice. ", "sentence_2": "Cold?\n"}
    assert Prompt.chat(TURNS[-1:]).is_chat and not Prompt("Ice. Cold?").is_chat


def test_examples_as_text():
    solved = [
        Prompt.cloze("Q: One?\nA:", ["x", "y y"], 1),
        Prompt.cloze("The", ["jar", "box"], 0, ending=" is full."),
        Prompt.cloze("", ["It are.", "It is."], 1),
        Prompt("Two is", answer="2"),
        Prompt("Three is", ["odd", "even"], "odd").compact(),
    ]
    prompt = Prompt.cloze("Q: Four?\nA:", ["p", "q"], 0, examples=solved)
    shots = "Q: One?\nA: y y\n\nThe jar is full.\n\nIt is.\n\nTwo is 2\n\nThree is odd\n\n"
    assert texts(prompt) == {"examples": shots, "question": "Q: Four?\nA:"}
    assert as_prompts(prompt)[0].id == as_prompts(Prompt.cloze("Q: Four?\nA:", ["p", "q"]))[0].id
    assert Prompt("Five").with_examples([prompt]).text == "Q: Four?\nA: p\n\nFive"
    question = Prompt.multiple_choice("Q", ["x", "y"], 0)
    assert question.with_examples([question]) == Prompt.multiple_choice("Q", ["x", "y"], 0, examples=[question])


def test_examples_as_turns():
    lettered = Prompt.multiple_choice("One?", ["x", "y"], 1, template=tlt.Template("Choose."))
    prompt = Prompt.chat(TURNS, answer="yes", examples=[lettered, Prompt("Two?", answer="2")])
    assert prompt.history == (
        ("system", "Be brief."),
        ("user", "Choose.\n\nQuestion: One?\nA. x\nB. y"),
        ("assistant", "Answer: B"),
        ("user", "Two?"),
        ("assistant", "2"),
        ("user", "Hello."),
        ("assistant", "Hi."),
    )


def test_deleting_the_context_of_whole_answers_leaves_the_choices():
    prompt = Prompt.cloze("It is", ["tin", "oak"], 0, spans={"all": "It is"})
    assert delete_spans(prompt, ["all"]) == Prompt.cloze("", ["tin", "oak"], 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Prompt("x", answer=0), "answer 0 and no options"),
        (lambda: Prompt("x", answer=" "), "answer's text"),
        (lambda: Prompt("", answer="x"), "is empty"),
        (lambda: Prompt("x", choices=["a", "b"]), "2 choices but 0 options"),
        (lambda: Prompt("x", ending="y"), "no choices"),
        (lambda: Prompt("x").compact(), "no options"),
        (lambda: Prompt.cloze(" ", ["a", "b"]), "is empty"),
        (lambda: Prompt.cloze("x", "ab"), "list of non-empty texts"),
        (lambda: Prompt.cloze("x", ["a", ""]), "list of non-empty texts"),
        (lambda: Prompt.cloze("x", ["a"]), "1 choice"),
        (lambda: Prompt.cloze("x", ["a", "b"], "b"), "options are A, B"),
        (lambda: Prompt.cloze("x", ["a", "b"], 2), "count from 0 to 1"),
        (lambda: Prompt.cloze("x", ["a", "\ud800"]), "invalid Unicode"),
        (lambda: Prompt.cloze("x", ["a", "b"], examples=[Prompt("y")]), "no answer"),
        (lambda: Prompt.cloze("x", ["a", "b"], examples=["y"]), "list of prompts"),
        (lambda: replace(Prompt.cloze("x", ["a", "b"], ending="c"), first_token=True), "scored whole"),
        (lambda: Prompt.chat("Hello"), "Give a list"),
        (lambda: Prompt.chat(TURNS[:1]), "roles system"),
        (lambda: Prompt.chat(TURNS[:3], opening="So"), "at most one opening"),
        (lambda: Prompt.chat([{"role": "user", "content": "x", "name": "Al"}]), "Message 0 has name"),
        (lambda: Prompt.chat([{"role": "user", "content": [{"type": "image"}]}]), "must both be text"),
        (lambda: Prompt.chat(TURNS, ["a", "b"], choices=["a", "b"]), "options and choices"),
        (lambda: Prompt.chat(TURNS, examples=[Prompt.chat(TURNS, answer="x")]), "earlier turns"),
        (lambda: delete_spans(Prompt.chat(TURNS, opening="So"), ["question"]), "empty last turn"),
        (lambda: rotate_options(Prompt.cloze("x", ["a", "b"]), 1), "whole answers"),
        (lambda: rotate_options(Prompt("x", answer="y"), 1), "open answers"),
        (lambda: split_into(Prompt.cloze("", ["a", "b"]), "sentence"), "no sentences"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        make()


def test_the_sample_of_indirect_objects_keeps_its_names_in_every_wording():
    _, *examples = tlt.sample_prompts("indirect_object", first=3)
    (whole,) = tlt.sample_prompts("indirect_object", first=1, score_by="texts")
    (taught,) = tlt.sample_prompts("indirect_object", first=1, examples=examples, shots=2)
    (chat,) = tlt.sample_prompts("indirect_object", first=1, examples=examples, shots=2, examples_as_turns=True)
    assert (whole.choices, whole.answer, len(chat.history)) == (("Tom", "Laura"), "B", 4)
    for prompt in (whole, taught, chat):
        names = [prompt.text[slice(*prompt.spans[name])] for name in ("subject", "indirect_object", "repeated_subject")]
        assert names == ["Tom", "Laura", "Tom"]
