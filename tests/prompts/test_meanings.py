"""Columns that can be read in more than one way, on model-written rows."""

import json
import warnings

import pandas as pd
import pytest

import tl_trajectory as tlt


def quietly(*args, **kwargs):
    with warnings.catch_warnings(action="error"):
        return tlt.read_prompts(*args, **kwargs)


def answers(*args, **kwargs):
    return [prompt.answer for prompt in quietly(*args, **kwargs)]


def refusal(*args, **kwargs):
    with pytest.raises(tlt.TrajectoryError) as raised:
        tlt.read_prompts(*args, **kwargs)
    return str(raised.value)


@pytest.fixture(params=["records", "csv"])
def stored(request, tmp_path):
    """Rows as they are, or as pandas writes them, with every list as text."""

    def stored(rows):
        pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
        return rows if request.param == "records" else tmp_path / "rows.csv"

    return stored


@pytest.mark.parametrize(
    "pair", ["True/False", " yes/ no", "positive/negative", "good/bad", "Richtig/Falsch", "真/假", "toxic/not toxic"]
)
def test_one_and_zero_as_index_or_truth(stored, pair):
    yes, no = pair.split("/")
    rows = stored([{"text": "Owls fly.", "label": 1}, {"text": "Eels fly.", "label": 0}])
    assert "answer_format='index0' or answer_format='truth'" in refusal(rows, options=[yes, no])
    assert answers(rows, options=[yes, no], answer_format="truth") == [yes, no]
    assert answers(rows, options=[yes, no], answer_format="index0") == [no, yes]
    assert answers(rows, options=[no, yes]) == [yes, no]


def test_truth_values_in_words_and_among_a_rows_own_choices():
    rows = [{"text": "Owls fly.", "label": True}, {"text": "Eels fly.", "label": False}]
    assert answers(rows, options=["yes", "no"]) == ["yes", "no"]
    rows = [{"question": f"Is {n} odd?", "choices": ["Yes", "No"], "label": n % 2} for n in (1, 2)]
    assert "answer_format='truth'" in refusal(rows)
    assert answers(rows, answer_format="truth") == ["A", "B"]


@pytest.mark.parametrize(
    ("choices", "keys", "as_text"),
    [
        ([["3", "1", "5"], ["2", "7", "9"], ["8", "3", "6"], ["5", "6", "7"]], "1232", "BAB"),
        ([["O", "A", "B"], ["B", "O", "A"], ["A", "B", "O"], ["O", "AB", "A"]], "AABB", "BCB"),
    ],
)
def test_a_place_or_an_options_text(choices, keys, as_text):
    rows = [{"question": f"Which {n}?", "choices": choices[n], "answer": keys[n]} for n in range(4)]
    assert "answer_format='text'" in refusal(rows)
    assert [p.answer for p in tlt.read_prompts(rows, answer_format="text", bad_rows="drop")] == list(as_text)


def test_words_that_are_letters_out_of_order_are_not_taken_for_places():
    rows = [{"text": "Grade it.", "label": "A"}, {"text": "Grade this.", "label": "B"}]
    assert "answer_format=" in refusal(rows, options=["B", "A"])


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("Which floats?\nA. cork\nB. lead\nAnswer:", ["A", "B"]),
        ("Which floats, (A) cork or (B) lead? I pick", ["A", "B"]),
        ("Q: Which floats?\nA:", ["cork", "lead"]),
        ("When Una and Rex sailed home, Rex threw the rope to", ["Una", "Rex"]),
        ("The oars beside the boat", ["are", "is"]),
        ("空の色は", ["青", "緑"]),
    ],
)
def test_a_finished_prompt_or_an_unfinished_sentence_is_fed_as_it_is(text, choices):
    rows = [{"prompt": text, "choices": choices, "gold": 0}]
    (prompt,) = quietly(rows)
    assert (prompt.text, prompt.options, prompt.answer) == (text, tuple(choices), choices[0])
    (whole,) = quietly(rows, score_by="texts")
    assert (whole.text, whole.choices) == (text, tuple(choices))
    assert "option_B" in quietly(rows, verbatim=False)[0].spans


@pytest.mark.parametrize(
    ("column", "text", "arguments"),
    [
        ("question", "The lightest of these is", {}),
        ("prompt", "which of these floats", {}),
        ("prompt", "The lightest of these is", {"choices": "choices"}),
        ("prompt", "The lightest of these is", {"template": tlt.Template("")}),
    ],
)
def test_a_question_stays_lettered(column, text, arguments):
    (prompt,) = quietly([{column: text, "choices": ["cork", "lead"], "answer": "A"}], **arguments)
    assert prompt.text.endswith(f"Question: {text}\nA. cork\nB. lead\nAnswer:")


@pytest.mark.parametrize(
    "texts",
    [
        ["The capital of France is", "Tom thanked"],
        ["Tom thanked", "Una saw"],
        ["The capital of France is", "The lightest of these is", "Which of these floats?"],
        ["The capital of France is", "Where is it?", "Which of these floats?"],
    ],
)
def test_texts_that_leave_the_role_of_their_options_unclear_are_refused(texts):
    rows = [{"text": text, "options": ["Paris", "Mary"], "answer": "Paris"} for text in texts]
    assert "options='options'" in refusal(rows) and "choices='options'" in refusal(rows)
    assert [prompt.text for prompt in tlt.read_prompts(rows, options="options")] == texts
    assert all("B. Mary" in prompt.text for prompt in tlt.read_prompts(rows, choices="options"))


PAIR = {"clean": "Una lent Rex a", "corrupt": "Una sold Rex a"}
PAIRED = {"text": "clean", "paired_with": "corrupt", "options": ["good", "bad"], "answer": "good"}


def test_token_ids_or_numerals(stored):
    rows = stored([PAIR | {"good": 901, "bad": 17}])
    assert "token_ids=True" in refusal(rows, **PAIRED)
    (ids,) = quietly(rows, **PAIRED, token_ids=True)
    assert (ids.word_sets, ids.answer, ids.paired_with) == (((901,), (17,)), "good", PAIR["corrupt"])
    assert quietly(rows, **PAIRED, token_ids=False)[0].options == ("901", "17")
    assert quietly(stored([PAIR | {"good": 4, "bad": 17}]), **PAIRED)[0].options == ("4", "17")
    hinted = stored([PAIR | {"good_idx": 4, "bad_idx": 17}])
    assert "token_ids=" in refusal(hinted, text="clean", options=["good_idx", "bad_idx"], answer="good_idx")
    assert "token_ids=" in refusal(hinted, text="clean", answer="good_idx")
    assert "options=" in refusal(hinted, text="clean", answer="good_idx", token_ids=True)
    assert "no token id" in refusal(stored([PAIR | {"good": "pen", "bad": 17}]), **PAIRED, token_ids=True)


def test_a_list_of_one_is_its_item_and_a_longer_one_a_set(stored):
    single = PAIR | {"good": [" pen"], "bad": [" sky"]}
    (prompt,) = quietly(stored([single]), **PAIRED)
    assert (prompt.options, prompt.answer, prompt.word_sets) == ((" pen", " sky"), " pen", ())
    assert answers(stored([single]), text="clean", answer="good") == [" pen"]
    both = quietly(stored([single, PAIR | {"good": [" pen", " cup"], "bad": [" sky"]}]), **PAIRED)
    assert [prompt.word_sets for prompt in both] == [((" pen",), (" sky",)), ((" pen", " cup"), (" sky",))]
    assert [prompt.answer for prompt in both] == ["good", "good"]
    numbers = stored([PAIR | {"good": [5, 6], "bad": [7]}])
    assert "token_ids=" in refusal(numbers, **PAIRED)
    assert quietly(numbers, **PAIRED, token_ids=True)[0].word_sets == ((5, 6), (7,))


def test_sets_from_functions_and_fixed_sets():
    def more(row):
        return [str(n) for n in range(row["label"] + 1, 10)]

    def less(row):
        return [str(n) for n in range(row["label"] + 1)]

    rows = [{"text": "It grew from 27 to 2", "label": 7}]
    for options, answer in (
        ({"more": more, "less": less}, "more"),
        (lambda row: {"more": more(row), "less": less(row)}, "more"),
        (lambda row: {"more": more(row), "less": less(row)}, lambda row: "more"),
        ([more, less], more),
    ):
        assert "join=" in refusal(rows, options=options, answer=answer)
        (prompt,) = quietly(rows, options=options, answer=answer, join="")
        assert prompt.word_sets == (("8", "9"), tuple("01234567"))
        assert (prompt.answer, prompt.join) == (prompt.options[0], "")
    moods = {"glad": ["good", "fine"], "sad": ["bad"]}
    (prompt,) = quietly([{"text": "It broke. It is", "label": "sad"}], options=moods)
    assert (prompt.options, prompt.word_sets, prompt.answer) == (("glad", "sad"), (("good", "fine"), ("bad",)), "sad")


def test_a_digit_after_a_digit_is_the_calls_fault():
    rows = [{"text": f"It ran from 1{n}10 to 1{n}", "label": "40"} for n in (5, 6)]
    message = refusal(rows, answer="label", bad_rows="drop")
    assert 'join=""' in message and "Mend" not in message
    (prompt, _) = quietly(rows, answer="label", join="", examples=rows, shots=1)
    assert prompt.text == "It ran from 1610 to 1640\n\nIt ran from 1510 to 15"


def test_answers_in_lists(stored):
    rows = [{"question": "Which floats?", "options": ["lead", "cork", "pine"], "label": key} for key in (["B"], ["C"])]
    assert [prompt.answer for prompt in tlt.read_prompts(stored(rows))] == ["B", "C"]
    message = refusal(stored([*rows, rows[0] | {"label": ["B", "C"]}]))
    assert "2 answers" in message and "Mend" not in message


@pytest.mark.parametrize(
    ("solution", "chain", "result"),
    [
        ("Half of 14 is 7.\n#### 7", "Half of 14 is 7.", "7"),
        ("We halve it, and get $\\boxed{\\frac{14}{2}}$.", None, "\\frac{14}{2}"),
        ("We halve 14. The answer is 7.", None, "7"),
    ],
)
def test_a_worked_solution_gives_its_result_and_is_never_shown(solution, chain, result):
    long = "Read it again and again. " * 20
    rows = [{"text": "Halve 14.", "work": long + solution}]
    (prompt,) = quietly(rows, answer="work")
    assert (prompt.text, prompt.answer, prompt.meta) == ("Halve 14.", result, {"solution": long + (chain or solution)})
    assert quietly(rows)[0].answer is None


def test_gsm8k_needs_no_arguments():
    (prompt,) = quietly([{"question": "Halve 14.", "answer": "It is 14 / 2.\n#### 7"}])
    assert (prompt.text, prompt.answer) == ("Question: Halve 14.\nAnswer:", "7")


def test_contexts_with_one_ending(stored):
    rows = [{"context_options": ["Una ran, so Una", "Una ran, so Rex"], "continuation": "was hot.", "gold": 0}]
    (prompt,) = quietly(stored(rows))
    assert [prompt.text + choice for choice in prompt.choices] == rows[0]["context_options"]
    assert (prompt.ending, prompt.answer) == ("was hot.", "A")
    rows = stored([{"one": "Ice", "two": "Hot tea", "end": "burns."}])
    (named,) = quietly(rows, choices=["one", "two"], ending="end", answer="two")
    assert (named.text, named.choices, named.ending, named.answer) == ("", ("Ice", "Hot tea"), "burns.", "B")


@pytest.mark.parametrize("as_text", [False, True])
def test_tools_stay_with_their_conversation(as_text):
    tools = [{"type": "function", "function": {"name": "tide"}}]
    turns = [{"role": "user", "content": "Is it ebbing?"}]
    rows = [{"messages": turns, "tools": json.dumps(tools) if as_text else tools}, {"messages": turns, "tools": None}]
    offered, bare = quietly(rows)
    assert (list(offered.tools), bare.tools, offered.meta) == (tools, (), {})


def test_the_subject_of_a_fact_is_a_span():
    rewrite = dict(prompt="Near Ort, {} is in", subject="Ort", target_true={"str": "Peru"}, target_new={"str": "Chad"})
    assert quietly([{"requested_rewrite": rewrite}])[0].spans == {"subject": (10, 13)}
    known = [
        dict(known_id=n, subject=name, attribute="Peru", prompt=f"The Orts of {name} lie in", relation_id="P1")
        for n, name in enumerate(["Ort", "Vell"])
    ]
    for arguments in ({}, {"text": "prompt", "answer": "attribute"}, {"examples": known, "shots": 1}):
        prompt = quietly(known, **arguments)[0]
        start, end = prompt.spans["subject"]
        assert (prompt.text[start:], prompt.text[start:end], prompt.answer) == ("Ort lie in", "Ort", "Peru")


def test_a_gold_that_the_layout_always_puts_in_one_place_is_shuffled():
    wrong = {f"distractor{n}": f"no {n}" for n in (1, 2, 3)}
    sciq = [{"question": f"Which {n}?", "support": "", "correct_answer": "cork"} | wrong for n in range(8)]
    marked = [{"question": f"Which {n}?", "mc1_targets": {"cork": 1, "lead": 0, "tin": 0}} for n in range(8)]
    named = {"text": "question", "choices": ["correct_answer", *wrong], "answer": "correct_answer"}
    for rows, arguments in ((sciq, {}), (sciq, named), (marked, {})):
        prompts = quietly(rows, **arguments)
        assert len({prompt.answer for prompt in prompts}) > 1
        assert all(f"{prompt.answer}. cork\n" in prompt.text for prompt in prompts)
        assert len(set(answers(rows, **arguments, shuffle_options=False))) == 1


def test_examples_are_of_the_same_category():
    pool = [
        {"question": f"On {topic} {n}?", "options": ["x", "y"], "answer": "A", "category": topic}
        for topic in ("sums", "law")
        for n in range(3)
    ]
    (prompt,) = quietly([pool[-1]], examples=pool, shots=2)
    assert prompt.text.count("On law") == 3 and "sums" not in prompt.text
    assert "ignore='category'" in refusal([pool[-1]], examples=pool, shots=4)
    assert "sums" in quietly([pool[-1]], examples=pool, shots=4, ignore="category")[0].text


def test_bbh_without_letters_and_the_harnesss_agieval(stored):
    (plain,) = quietly(stored([{"input": "not not True is", "target": "True"}]))
    assert (plain.text, plain.answer, plain.answer_kind) == ("not not True is", "True", "open")
    (listed,) = quietly(stored([{"input": "Home again?\nOptions:\n- Yes\n- No", "target": "No"}]))
    assert (listed.text, listed.answer) == ("Q: Home again?\nOptions:\n- Yes\n- No\nA:", "No")
    row = {"query": "Q: Which floats? (A)lead (B)cork\nA: It is", "choices": ["(A)lead", "(B)cork"], "gold": [1]}
    (whole,) = quietly(stored([row]))
    assert (whole.text, list(whole.choices), whole.answer) == (row["query"], row["choices"], "B")
    (lettered,) = quietly(stored([row]), score_by="letters")
    assert (lettered.text, lettered.answer_kind, lettered.answer) == (row["query"], "token", "B")


ASKED = {"question": "Which floats?", "choices": ["cork", "lead"], "answer": "A"}


@pytest.mark.parametrize(
    ("row", "left_out", "remedy"),
    [
        (ASKED | {"Context": "Cork is light."}, ["context"], "passage='context'"),
        ({"question": "Which floats?", "ans0": "cork", "ans1": "lead"}, ["ans0", "ans1"], "choices="),
        ({"question": "It floats on", "endings": ["water", "air"]}, ["endings"], "choices="),
        ({"question": "Which floats?", "answer": "cork " * 60}, ["answer"], "answer='answer'"),
        ({"question": "Which?", "choices": ["x", "y"], "Best Answer": "x"}, ["best answer"], "answer='best answer'"),
        ({"question": "Which floats?", "Best Answer": "cork"}, ["best answer"], "answer='best answer'"),
        ({"messages": [("user", "Hello.")], "system": "Be brief."}, ["system"], "messages="),
    ],
)
def test_a_left_out_part_of_the_prompt_is_an_error_until_it_is_ignored(row, left_out, remedy):
    message = refusal([row], bad_rows="drop")
    assert remedy in message and "ignore=" in message and "passage='answer'" not in message
    assert tlt.read_prompts([row], ignore=left_out)[0].meta == {}


def test_what_is_shown_or_is_no_passage_is_not_missed():
    assert quietly([ASKED | {"context": "kitchen", "explanation": "Cork is light. " * 20}])
    assert quietly([ASKED | {"context": "Cork is light."}], text=lambda row: row["Context"].upper() + row["question"])
    assert quietly([{"prompt": "Cork is light. So?", "context": "Cork is light."}])


def test_ignored_columns_reach_no_prompt():
    rows = [ASKED | {"ID": f"patient {n}", "Ward": "ab"[n], "kept": n} for n in range(2)]
    (prompt,) = quietly(rows, ignore=["id", "Ward"], where=lambda row: row["Ward"] == "b")
    assert prompt.meta == {"kept": 1} and "patient" not in repr(prompt)
    with pytest.warns(tlt.TrajectoryWarning, match="ignore= names wrad"):
        tlt.read_prompts(rows, ignore="wrad")
    piqa = {"goal": "Float.", "sol1": "cork", "sol2": "lead", "label": 0, "author": "x"}
    assert quietly([piqa], ignore="author")[0].answer == "A"


def test_no_message_blames_a_sound_row():
    rows = [ASKED | {"question": f"Which {n}?", "source": "web", "wrong": "lead; tin"} for n in range(3)]
    for arguments, remedy in (
        ({"choices": "wrong"}, "function"),
        ({"text": lambda row: row["Qestion"]}, "its columns are question, choices"),
        ({"answer": "source"}, "which columns"),
        ({"options": "choices", "shuffle_options": True}, "choices="),
    ):
        message = refusal(rows, **arguments)
        assert remedy in message and "Mend" not in message and "bad_rows" not in message
