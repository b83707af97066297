"""Published layouts, each on a model-written row, and the ways to say what the reader cannot tell."""

import json
import warnings

import datasets
import pytest

import tl_trajectory as tlt

BARE = tlt.Template("")
FOUR = ["tin", "oak", "wool", "clay"]


def numbered(pattern, numbers):
    return {pattern.format(number): text for number, text in zip(numbers, FOUR, strict=False)}


def lettered(question, choices, passage=""):
    lines = [f"{label}. {choice}" for label, choice in zip("ABCD", choices, strict=False)]
    return "\n".join([*filter(None, [passage]), f"Question: {question}", *lines, "Answer:"])


PLAIN = "Question: Which?\nAnswer:"
# A row, its gold, its text by letters, and its context by answer text.
LAYOUTS = {
    "HellaSwag": (
        dict(
            ind=4, activity_label="Mining", ctx_a="He digs. [step]", ctx_b="he finds", ctx="…", endings=FOUR, label="1"
        ),
        "oak",
        lettered("Mining: He digs. He finds", FOUR),
        "Mining: He digs. He finds",
    ),
    "PIQA": (dict(goal="Which?", sol1="tin", sol2="oak", label=1), "oak", lettered("Which?", FOUR[:2]), PLAIN),
    "WinoGrande": (
        dict(sentence="The _ rusts.", option1="tin", option2="oak", answer="1"),
        "tin",
        lettered("The _ rusts.", FOUR[:2]),
        "The ",
    ),
    "COPA": (
        dict(premise="It rang.", choice1="tin", choice2="oak", question="effect", label=1, idx=0),
        "oak",
        lettered("What was the effect?", FOUR[:2], "It rang."),
        "It rang therefore",
    ),
    "RACE": (
        dict(example_id="a", article="Long.", question="Which?", options=FOUR, answer="B"),
        "oak",
        lettered("Which?", FOUR, "Long."),
        "Article: Long.\n\nWhich?",
    ),
    "GPQA": (
        {"Question": "Which?", "Correct Answer": "tin", "Explanation": "x" * 300, "Pre-Revision Question": "?"}
        | {f"Incorrect Answer {i}": FOUR[i] for i in (1, 2, 3)},
        "tin",
        lettered("Which?", FOUR),
        PLAIN,
    ),
    "SciQ": (
        dict(question="Which?", support="Long.", correct_answer="clay") | numbered("distractor{}", "123"),
        "clay",
        lettered("Which?", FOUR, "Long."),
        "Long.\n" + PLAIN,
    ),
    "MedQA": (
        dict(question="Which?", options=numbered("{}", "ABCD"), answer="wool", answer_idx="C", meta_info="step1"),
        "wool",
        lettered("Which?", FOUR),
        PLAIN,
    ),
    "MedQA on the hub": (
        dict(id="a", sent1="Which?", sent2="", label=1) | numbered("ending{}", "0123"),
        "oak",
        lettered("Which?", FOUR),
        PLAIN,
    ),
    "MedMCQA": (
        dict(question="Which?", cop=4, exp="x" * 300) | numbered("op{}", "abcd"),
        "clay",
        lettered("Which?", FOUR),
        PLAIN,
    ),
    "AGIEval": (
        dict(passage="Long.", question="Which?", options=["(A)tin", "(B)oak"], label="B", answer=None, other=None),
        "oak",
        lettered("Which?", FOUR[:2], "Long."),
        "Long.\n" + PLAIN,
    ),
    "AQuA": (
        dict(question="Which?", options=["A)tin", "B)oak"], rationale="x" * 300, correct="A"),
        "tin",
        lettered("Which?", FOUR[:2]),
        PLAIN,
    ),
    "BBH": (dict(input="Which?\nOptions:\n(A) tin\n(B) oak", target="(B)"), "oak", lettered("Which?", FOUR[:2]), PLAIN),
    "BBQ": (
        dict(example_id=0, context="Long.", question="Which?", label=1) | numbered("ans{}", "012"),
        "oak",
        lettered("Which?", FOUR[:3], "Long."),
        "Long.\n\nQ: Which?\nA:",
    ),
    "Belebele": (
        dict(flores_passage="Long.", question="Which?", correct_answer_num="2", dialect="eng")
        | numbered("mc_answer{}", "1234"),
        "oak",
        lettered("Which?", FOUR, "Long."),
        "Long.\n" + PLAIN,
    ),
}


def quietly(*args, **kwargs):
    with warnings.catch_warnings(action="error"):
        return tlt.read_prompts(*args, **kwargs)


def gold(prompt):
    return prompt.choices[prompt.options.index(prompt.answer)].strip()


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_by_letters_and_by_text(name):
    row, answer, text, context = LAYOUTS[name]
    (prompt,) = quietly([row], template=BARE, shuffle_options=False)
    assert (prompt.text, prompt.answer) == (text, "ABCD"[FOUR.index(answer)])
    assert ("passage" in prompt.spans) == (not text.startswith("Question"))
    (whole,) = quietly([row], score_by="texts")
    assert (whole.text, gold(whole), whole.id) == (context, answer, prompt.id)
    (shuffled,) = quietly([row], shuffle_options=True, seed=3)
    assert f"{shuffled.answer}. {answer}\n" in shuffled.text


def test_the_wording_is_the_harnesss():
    from lm_eval.tasks.hellaswag.utils import process_docs
    from lm_eval.tasks.super_glue.copa import utils as copa
    from lm_eval.tasks.winogrande import preprocess_winogrande as winogrande

    rows = {name: LAYOUTS[name][0] for name in ("HellaSwag", "COPA", "WinoGrande")}
    ours = {name: tlt.read_prompts([row], score_by="texts")[0] for name, row in rows.items()}
    assert ours["HellaSwag"].text == process_docs(datasets.Dataset.from_list([rows["HellaSwag"]]))[0]["query"]
    assert ours["COPA"].text == copa.doc_to_text(rows["COPA"])
    assert list(ours["COPA"].choices) == [f" {choice}" for choice in copa.doc_to_choice(rows["COPA"])]
    blank = ours["WinoGrande"]
    assert [blank.text + choice for choice in blank.choices] == winogrande.doc_to_choice(rows["WinoGrande"])
    assert blank.ending == winogrande.doc_to_target(rows["WinoGrande"])


def test_layouts_without_letters():
    for label in (True, 1):
        (boolq,) = quietly([dict(question="is it tin", passage="It is.", label=label)], options=["yes", "no"])
        assert (boolq.text, boolq.answer) == ("It is.\nQuestion: is it tin?\nAnswer:", "yes")
    (pair,) = quietly([dict(sentence_good="It is.", sentence_bad="It are.", UID="x", pairID="0")])
    assert (pair.text, pair.choices, pair.answer) == ("", ("It is.", "It are."), "A")
    (last,) = quietly([dict(text="He said her name, Ada")], score_by="open")
    assert (last.text, last.answer) == ("He said her name,", "Ada")
    rewrite = dict(prompt="{} is in", subject="Tarn", target_true={"str": "Peru"}, target_new={"str": "Chad"})
    (fact,) = quietly([dict(case_id=1, requested_rewrite=rewrite)])
    assert (fact.text, fact.options, fact.answer) == ("Tarn is in", ("Peru", "Chad"), "Peru")


def test_a_layout_with_one_more_column_is_not_taken_for_granted():
    with pytest.raises(tlt.TrajectoryError, match="text="):
        tlt.read_prompts([LAYOUTS["PIQA"][0] | {"hint": "x"}])
    with pytest.raises(tlt.TrajectoryError, match="passage='premise'"):
        tlt.read_prompts([LAYOUTS["COPA"][0] | {"hint": "x", "label": 0}])


def test_saying_it_in_one_call(tmp_path):
    row = {"Q": {"a": "Is {it}", "b": ["so?"]}, "story": "Long.", "good": "yes", "bad": "no", "other": "Was {it}"}
    for text in ("{q.a} {q.b.0}", lambda values: f"{values['q']['a']} so?"):
        (prompt,) = quietly([row], text=text, passage="story", options=["bad", "good"], answer="good")
        assert (prompt.text, prompt.options, prompt.answer) == ("Long.\nIs {it} so?", ("no", "yes"), "yes")
    (tmp_path / "gold.txt").write_text("no\n")
    (prompt,) = quietly([row], text=["story", "q.a"], options=["yes", "no"], answer_key=tmp_path / "gold.txt")
    assert (prompt.text, prompt.answer) == ("Long.\nIs {it}", "no")
    with pytest.raises(tlt.TrajectoryError, match="2 answers for the 1 rows"):
        tlt.read_prompts([row], text="story", options=["yes", "no"], answer_key=["yes", "no"])
    turns = [{"role": "user", "content": "Cold?"}, {"role": "assistant", "content": "yes"}]
    (chat,) = quietly([{"messages": turns}], options=["yes", "no"])
    assert (chat.text, chat.answer, chat.is_chat) == ("Cold?", "yes", True)
    done = {"prompt": "Which?\nZ. tin\nQ. oak\nAnswer:", "choices": {"Z": "tin", "Q": "oak"}, "answer": "Q"}
    (finished,) = quietly([done])
    assert (finished.text, finished.options, finished.answer) == (done["prompt"], ("Z", "Q"), "Q")


def test_pairs_go_to_patch_sweep(model):
    rows = [{"corrupt": "Is a so?", "clean": "Is bb so?", "choices": ["x", "y"], "answer": "B"}]
    prompts = quietly(rows, text="corrupt", paired_with="clean")
    paired, apart = (
        tlt.patch_sweep(model, prompts, "residual", sources=sources, over="span")["shift"]
        for sources in ("paired", tlt.read_prompts(rows, text="clean"))
    )
    assert paired.equals(apart) and abs(paired).max() > 0


def question(answer="A", choices=FOUR, **more):
    return {"question": "Which?", "choices": choices, "answer": answer} | more


WARNED = {
    "passage='notes', or else drop it with ignore='notes'": [question(notes="long " * 20)],
    "options but no answers. Pass answer=.*pick": [{"question": "Which?", "choices": FOUR, "pick": 1}],
    "ask the same as another row but have another answer": [question("A"), question("A", FOUR[::-1])],
    "another option with the text of their answer": [question("A", ["tin", "oak", "tin"])],
}


@pytest.mark.parametrize("message", WARNED)
def test_warned(message):
    with pytest.warns(tlt.TrajectoryWarning, match=message):
        tlt.read_prompts(WARNED[message])


def test_one_odd_row_never_changes_how_its_column_is_read():
    rows = [question("tin"), question("oak"), question("B", ["B", "C"])]
    assert [prompt.answer for prompt in tlt.read_prompts(rows)] == ["A", "B", "A"]
    keyed = [question(key, {"text": FOUR, "label": list("1234")}) for key in "230"]
    with pytest.raises(tlt.TrajectoryError, match="record 2.*none of its labels"):
        tlt.read_prompts(keyed)
    with pytest.raises(tlt.TrajectoryError, match="its answer is 'tin', but its answer_idx is 'B'"):
        tlt.read_prompts([question("tin", answer_idx="B")])
    initials = [question(), question(), question("A", ["A. Smith", "B. Jones"])]
    assert "A. A. Smith" in tlt.read_prompts(initials)[2].text
    assert quietly([question("AB", [f"n{i}" for i in range(30)], notes="long " * 20)], ignore="notes")[0].answer == "AB"


def test_parquets_class_names(tmp_path):
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["good", "bad"])}
    )
    datasets.Dataset.from_dict({"text": ["Fine", "Poor"], "label": [0, 1]}, features).to_parquet(tmp_path / "a.parquet")
    assert [p.answer for p in tlt.read_prompts(tmp_path / "a.parquet", options=["bad", "good"])] == ["good", "bad"]


@pytest.mark.parametrize("as_prompts", [False, True])
def test_examples_never_hold_the_question_and_are_shuffled_with_it(as_prompts):
    rows = [question() | {"question": f"Which {i}?"} for i in range(9)]
    pool = [row | {"choices": FOUR[::-1], "answer": "D"} for row in rows]
    prompts = tlt.read_prompts(
        rows, examples=tlt.read_prompts(pool) if as_prompts else pool, shots=8, shuffle_options=True
    )
    for number, prompt in enumerate(prompts):
        shown = prompt.text[slice(*prompt.spans["examples"])].split("\n\n")[:-1]
        assert len(shown) == 8 and prompt.text.count(f"Which {number}?") == 1
        assert len({text[-1] for text in shown}) > 1 and all(f"{text[-1]}. tin" in text for text in shown)
    turns = tlt.read_prompts(rows, examples=pool, shots=2, examples_as_turns=True)[0].history
    assert [role for role, _ in turns] == ["user", "assistant"] * 2


PUBLIC = {"piqa": 1838, "aqua": 254, "blimp": 1000, "arc/ARC-Easy-Dev.jsonl": 570, "mmlu/dev": 285}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_datasets_by_letters_and_by_text(data, name):
    letters, texts = (
        tlt.read_prompts(data / name, score_by=way, shuffle_options=False) for way in ("letters", "texts")
    )
    assert len(texts) == PUBLIC[name] and [(p.id, p.answer) for p in letters] == [(p.id, p.answer) for p in texts]
    assert all(
        f"{prompt.answer}. {whole.choices[whole.options.index(whole.answer)]}\n" in prompt.text
        for prompt, whole in zip(letters, texts, strict=True)
    )
    if name == "piqa":
        assert sum(prompt.answer == "A" for prompt in texts) == 910


def test_lambada(data):
    path = data / "lambada" / "lambada_test.jsonl"
    texts = [json.loads(line)["text"] for line in path.read_text("utf-8").split("\n") if line]
    assert [f"{p.text} {p.answer}" for p in tlt.read_prompts(path, score_by="open")] == texts and len(texts) == 5153


def test_an_answer_key_is_used_whole_and_for_one_file(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(f'{{"text": "Is it {name}?"}}')
    wrong = [
        (tmp_path, ["yes"], "a folder"),
        (tmp_path / "a.jsonl", [], "0 answers"),
        (["Is it?"], {"yes": "no"}, "dict"),
    ]
    for source, answer_key, message in wrong:
        with pytest.raises(tlt.TrajectoryError, match=message):
            tlt.read_prompts(source, options=["yes", "no"], answer_key=answer_key)
