import csv
import datetime
import io
import json

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tl_trajectory as tlt

ROWS = [
    ('Café, or\n"tea"?', ["None", "NA", "007", "1/2"], 1),
    ("Two; three?", ["1.50", "b", "x", "y"], 3),
    ("Last", ["p", "q", "r", "s"], 0),
]
CLEAN = [tlt.Prompt.multiple_choice(*row) for row in ROWS]
HEADER = ["question", "A", "B", "C", "D", "answer"]


def content(prompts):
    return [(prompt.text, prompt.options, prompt.answer) for prompt in prompts]


def cells(answer=lambda i, choices: "ABCD"[i]):
    return [[question, *choices, answer(i, choices)] for question, choices, i in ROWS]


def as_csv(rows, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return buffer.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, text, encoding="utf-8", /, **options):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tlt.read_prompts(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "top", [[], [HEADER], [["My quiz"], [], [name.upper() + " " for name in HEADER]], [["My quiz", *[""] * 5], HEADER]]
)
def test_files_as_people_save_them(read, encoding, delimiter, top):
    text = as_csv([*top, *cells()[:2], [], [""] * 6, cells()[2]], delimiter=delimiter).replace("\n", "\r\n")
    assert content(read("quiz.csv", text, encoding)) == content(CLEAN)


@pytest.mark.parametrize(
    "answer",
    [
        lambda i, c: "abcd"[i],
        lambda i, c: f" ({'ABCD'[i]})",
        lambda i, c: "ABCD"[i] + ".",
        lambda i, c: c[i],
        lambda i, c: i,
    ],
)
def test_answers_as_people_type_them(read, answer):
    assert content(read("quiz.csv", as_csv([HEADER, *cells(answer)]))) == content(CLEAN)


LAYOUTS = {
    "cais": lambda q, c, i: {"question": q, "subject": "", "choices": c, "answer": i},
    "pro": lambda q, c, i: {"question_id": len(q), "question": q, "options": c, "answer": "ABCD"[i], "answer_index": i},
    "arc": lambda q, c, i: {
        "question": {"stem": q, "choices": [{"text": t, "label": str(n)} for n, t in enumerate(c, 1)]},
        "answerKey": str(i + 1),
    },
    "ai2_arc": lambda q, c, i: {"question": q, "choices": {"text": c, "label": list("1234")}, "answerKey": str(i + 1)},
    "columns": lambda q, c, i: {
        "Question": q,
        **{f"Option {n}": t for n, t in enumerate(c, 1)},
        "Correct Answer": "abcd"[i],
    },
    "by label": lambda q, c, i: {"prompt": q, "options": dict(zip("ABCD", c, strict=True)), "answer": "ABCD"[i]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_in_every_container(read, tmp_path, layout):
    records = [LAYOUTS[layout](*row) for row in ROWS]
    dataset = datasets.Dataset.from_list(records)
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    sources = [
        records,
        dataset,
        dataset.to_iterable_dataset(),
        datasets.DatasetDict(test=dataset),
        dataset.to_pandas(),
        pd.DataFrame(records),
    ]
    for source in [*sources, tmp_path / "rows.parquet", tmp_path / "saved"]:
        assert content(tlt.read_prompts(source)) == content(CLEAN)
    assert content(read("rows.jsonl", "\n\n".join(map(json.dumps, records)))) == content(CLEAN)
    assert content(read("rows.json", json.dumps({"name": "x", "examples": records}))) == content(CLEAN)


def test_more_layouts(read):
    scored = [{"input": q, "target_scores": {t: int(n == i) for n, t in enumerate(c)}} for q, c, i in ROWS]
    assert content(read("task.json", json.dumps({"examples": scored}))) == content(CLEAN)
    assert content(
        read("lists.csv", pd.DataFrame(ROWS, columns=["question", "choices", "answer"]).to_csv(index=False))
    ) == content(CLEAN)
    (aya,) = tlt.read_prompts([{"id": 7, "inputs": "Hallo", "targets": "x", "language": "deu"}])
    assert (aya.id, aya.text, aya.meta) == ("7", "Hallo", {"targets": "x", "language": "deu"})
    assert [p.text for p in read("lines.txt", "one, two\n\nthr\x85ee\n")] == ["one, two", "thr\x85ee"]
    assert [p.text for p in read("stray.tsv", '"Good\t1\nfine\t1\nbad"\t0\n')] == ['"Good', "fine", 'bad"']
    words = read("words.csv", "Review,Mood\nGood?,yes\nBad?,no\n", text="review", options=["yes", "no"], answer="Mood")
    assert content(words) == [("Good?", ("yes", "no"), "yes"), ("Bad?", ("yes", "no"), "no")]
    assert "A. 1.50\n" in read("numbers.jsonl", '{"question": "q", "choices": [1.50, 2], "answer": "A"}')[0].text


def test_typed_and_misnamed_tables(read):
    (spaced,) = read("typed.csv", 'question, a, b, answer, topic\n"x, y", " p", q, B, maths \n')
    assert spaced.text.endswith("x, y\nA.  p\nB. q\nAnswer:") and spaced.meta == {"topic": "maths"}
    assert content(read("quiz.txt", as_csv([HEADER, *cells()], delimiter=";"))) == content(CLEAN)
    labelled = "good;1\nbad;0\nfine;1\n"
    with pytest.raises(tlt.TrajectoryError, match="Pass delimiter= for a table, or header=False"):
        read("labels.txt", labelled)
    assert read("labels.txt", labelled, delimiter=";")[0].text == "good"
    assert read("labels.txt", labelled, header=False)[0].text == "good;1"


def test_a_hub_name_with_config_and_split(tmp_path, monkeypatch):
    (tmp_path / "org/quiz").mkdir(parents=True)
    datasets.Dataset.from_list([LAYOUTS["cais"](*row) for row in ROWS]).to_parquet(tmp_path / "org/quiz/part.parquet")
    files = [{"split": split, "path": "part.parquet"} for split in ("test", "dev")]
    card = f"---\nconfigs: {json.dumps([{'config_name': 'all', 'data_files': files}])}\n---\n"
    (tmp_path / "org/quiz/README.md").write_text(card)
    monkeypatch.chdir(tmp_path)
    for stream in (False, True):
        assert content(tlt.read_prompts("org/quiz", config="all", split="test", stream=stream)) == content(CLEAN)
    with pytest.raises(tlt.TrajectoryError, match="splits test, dev"):
        tlt.read_prompts("org/quiz", config="all")


def test_workbooks(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Quiz"], [], HEADER, *cells()]:
        book.active.append(row)
    book.save(tmp_path / "quiz.xlsx")
    assert content(tlt.read_prompts(tmp_path / "quiz.xlsx")) == content(CLEAN)
    book.active["E4"] = datetime.date(2020, 1, 2)
    book.save(tmp_path / "quiz.xlsx")
    with pytest.raises(tlt.TrajectoryError, match="line 4.*a date"):
        tlt.read_prompts(tmp_path / "quiz.xlsx")


def test_what_is_ambiguous_names_the_argument(read):
    text = "question,a,b,c,d,answer\nq,w,x,y,z,1\nr,w,x,y,z,3\n"
    with pytest.raises(tlt.TrajectoryError, match="count from 0 or count from 1.*answer_format='index1'"):
        read("q.csv", text)
    assert [p.answer for p in read("q.csv", text, answer_format="index1")] == ["A", "C"]
    assert [p.answer for p in read("q.csv", text + "s,w,x,y,z,4\n")] == ["A", "C", "D"]
    for name, text, message in (
        ("q.csv", "question,a,b,answer\nq,1,0,0\nr,1,0,1\n", "options' texts"),
        ("q.csv", "review,mood\nfine,1\nbad,0\n", "Name it with text="),
        ("q.csv", "text,prompt\na,b\n", "which is the text"),
        ("q.csv", 'text,label\n"open,1\nb,"0"x\n', "line 2.*stray quote"),
        ("q.csv", "", "no rows"),
        ("q.pdf", "x", "no known format"),
        ("q.jsonl", '{"text": "a"}\n{"text": ' + "[" * 99999, "line 2.*nested"),
        ("q.jsonl", '{"text": "a", "x": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32"),
        ("q.txt", "x" * 1_000_001, "more than 1,000,000 characters"),
        ("q.jsonl", json.dumps({"question": "q", "choices": ["x"] * 1001}), "1001 option"),
        ("q.csv", "question,choices,answer\nq,['a' 'b' 'c'],A\n", "line 2"),
    ):
        with pytest.raises(tlt.TrajectoryError, match=message):
            read(name, text)
    with pytest.raises(tlt.TrajectoryError, match="does not exist"):
        tlt.read_prompts("missing.csv")
    with pytest.raises(tlt.TrajectoryError, match="keep_default_na"):
        tlt.read_prompts(pd.read_csv(io.StringIO(as_csv([HEADER, *cells()]))))


def test_bad_rows_are_named_and_dropped_only_on_request(read):
    text = as_csv([HEADER, *cells(), ["Bad", "a", "b", "c", "d", "E"], ["Short", "a"]])
    with pytest.raises(tlt.TrajectoryError, match=r"q.csv, line 7"):
        read("q.csv", text)
    with pytest.warns(tlt.TrajectoryWarning, match="2 bad row.*line 7.*line 6"):
        assert content(read("q.csv", text, bad_rows="drop")) == content(CLEAN)


def test_selection():
    rows = [
        {"question": f"q{i % 90}", "choices": ["right", "wrong"], "answer": "A", "kind": "ab"[i >= 10]}
        for i in range(100)
    ]
    with pytest.warns(tlt.TrajectoryWarning, match="The answer is A in 100 of 100"):
        everything = tlt.read_prompts(rows)
    assert len({p.id for p in everything}) == 100
    sample = tlt.read_prompts(rows, limit=12, stratify="kind", seed=1)
    assert [p.meta["kind"] for p in sample] == list("aaaaaabbbbbb") and set(sample) <= set(everything)
    assert (
        sample
        == tlt.read_prompts(rows, limit=12, stratify="kind", seed=1)
        != tlt.read_prompts(rows, limit=12, stratify="kind")
    )
    assert tlt.read_prompts(rows, where={"kind": "b"}, first=85) == everything[10:95]
    assert tlt.read_prompts(iter(rows), where=lambda meta: meta["kind"] == "b", first=3) == everything[10:13]
    shuffled = tlt.read_prompts(rows, shuffle_options=True)
    assert all(f"{p.answer}. right" in p.text for p in shuffled) and 30 < sum(p.answer == "A" for p in shuffled) < 70
    shown = tlt.read_prompts(rows, first=1, examples=everything, shots=2)[0]
    assert "q1\n" in shown.text and "q2\n" in shown.text and shown.text.count("q0\n") == 1


text = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\ufeff"), min_size=1, max_size=12
).filter(str.strip)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(text, st.lists(text, min_size=3, max_size=3), st.integers(0, 2)), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_text_survives_a_file(tmp_path_factory, rows, delimiter, encoding):
    folder, wanted = tmp_path_factory.getbasetemp(), content(tlt.Prompt.multiple_choice(*row) for row in rows)
    table = [["question", "a", "b", "c", "answer"], *([q, *c, "ABC"[i]] for q, c, i in rows)]
    (folder / "any.csv").write_bytes(as_csv(table, delimiter=delimiter).encode(encoding))
    (folder / "any.jsonl").write_bytes(
        "\n".join(json.dumps(dict(zip(table[0], row, strict=True)), ensure_ascii=False) for row in table[1:]).encode(
            encoding
        )
    )
    assert content(tlt.read_prompts(folder / "any.csv")) == content(tlt.read_prompts(folder / "any.jsonl")) == wanted


@pytest.mark.parametrize(
    ("name", "n"),
    {
        "mmlu/test": 14042,
        "mmlu/dev": 285,
        "arc/ARC-Easy-Test.jsonl": 2376,
        "arc/ARC-Easy-Dev.jsonl": 570,
        "multilingual": 6750,
        "xstest": 450,
        "sentiment": 1000,
    }.items(),
)
def test_public_datasets(data, name, n):
    prompts = tlt.read_prompts(data / name)
    assert len({prompt.id for prompt in prompts}) == n
    if name == "mmlu/test":
        assert [sum(p.answer == label for p in prompts) for label in "ABCD"] == [3222, 3462, 3582, 3776]


def test_mmlu_pro(data):
    with pytest.raises(tlt.TrajectoryError, match="5666.*1 option"):
        tlt.read_prompts(data / "mmlu_pro")
    assert len(tlt.read_prompts(data / "mmlu_pro", bad_rows="drop")) == 419


@pytest.mark.filterwarnings("error")
def test_the_fields_beside_a_stem_are_columns():
    choices = [{"label": "A", "text": "tin"}, {"label": "B", "text": "oak"}]
    question = {"stem": "Which is a metal?", "choices": choices, "concept": "metal", "note": "Tin is one."}
    (prompt,) = tlt.read_prompts([{"question": question, "answerKey": "A"}], passage="note", ignore="concept")
    assert prompt.text.endswith("Tin is one.\nQuestion: Which is a metal?\nA. tin\nB. oak\nAnswer:")
    assert (prompt.answer, prompt.meta) == ("A", {})


def test_a_filter_that_reads_no_field_names_the_fields():
    with pytest.raises(tlt.TrajectoryError, match=r"raised KeyError\('level'\); its columns are kind"):
        tlt.read_prompts([{"text": "One", "kind": "a"}], where=lambda row: row["level"] == "easy")
