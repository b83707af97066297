"""Files, folders and streams whose form is easy to mistake."""

import itertools
import json
import zipfile

import openpyxl
import pandas as pd
import pytest
from click.testing import CliRunner

import tl_trajectory as tlt
from tl_trajectory.cli import main


def texts(*args, **kwargs):
    return [prompt.text for prompt in tlt.read_prompts(*args, **kwargs)]


def test_utf8_that_is_rich_in_signs_is_not_taken_for_another_encoding(tmp_path):
    lines = ["Evaluate −3(y − 1) for y = 5.,−8,−6,12,4,B", "The weakest acid here is,H2O,OH−,H3O+,H2O2,B"]
    for line in lines:
        (tmp_path / "a.txt").write_text(f"{line}\n", encoding="utf-8")
        assert "−" in texts(tmp_path / "a.txt")[0]


def test_json_in_a_text_file(tmp_path):
    article = {
        "article": "Vell has one quay.",
        "questions": ["Vell has a _ .", "How many?"],
        "options": [["quay", "mine"], ["two", "one"]],
        "answers": ["A", "B"],
        "id": "vell.txt",
    }
    (tmp_path / "vell.txt").write_text(json.dumps(article, indent=1))
    prompts = tlt.read_prompts(tmp_path)
    assert [(prompt.answer, prompt.meta["example_id"]) for prompt in prompts] == [("A", "vell.txt"), ("B", "vell.txt")]
    assert prompts[1].text.endswith("Vell has one quay.\nQuestion: How many?\nA. two\nB. one\nAnswer:")
    path = tmp_path / "other.txt"
    for content in ('{"text": "a"}\n{"text": "b"}\n', '["a", "b"]', '[{"text": "a"}, {"text": "b"}]'):
        path.write_text(content)
        assert texts(path) == ["a", "b"]
    path.write_text('{"text": "a", ')
    with pytest.raises(tlt.TrajectoryError, match="JSON"):
        texts(path)
    path.write_text("[1] is a note\n{x} is a set\n")
    assert texts(path) == ["[1] is a note", "{x} is a set"]


@pytest.mark.parametrize("content", ["Saying,K\nHi,1\nBye,0\n", "Me\nSaying,K\nHi,1\nBye,0\n", "Saying\nHi\nBye\n"])
def test_a_function_finds_the_header_and_the_files_own_names(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    for text in (lambda row: row["Saying"], lambda row: row.get("Saying"), lambda row: row["saying"]):
        assert texts(tmp_path / "a.csv", text=text) == ["Hi", "Bye"]


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        ("text\nOne; two\nThree\nFour | five\n", ["One; two", "Three", "Four | five"]),
        ("text;n\nOne, two, three;1,5\nFour;2\n", ["One, two, three", "Four"]),
        ('text,n\r"One\ntwo",1\rThree,2\r', ["One\ntwo", "Three"]),
        ("text|n\r\r\nOne|1\r\r\n", ["One"]),
    ],
)
def test_delimiters_and_line_ends(tmp_path, content, wanted):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert texts(tmp_path / "a.csv") == wanted


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
def test_the_start_of_a_file_never_ends_within_a_character(tmp_path, encoding):
    lines = [f"今日は川の近くの町で魚を{n}匹見ました。" for n in range(20_000)]
    for padding in ("", "あ", "ab"):
        (tmp_path / "a.txt").write_bytes(("\n".join([*lines[:5], padding, *lines[5:]])).encode(encoding))
        assert texts(tmp_path / "a.txt", first=5) == lines[:5]


def workbook(path, last_option, note="fine"):
    book = openpyxl.Workbook()
    book.active.append(["question", "A", "B", "C", "answer", "note"])
    book.active.append(["Which?", "x", "y", last_option, "A", note])
    book.save(path)
    return path


@pytest.mark.parametrize(("cell", "fault"), [("=1+1", "formula that has no value"), ("#N/A", "error #N/A")])
def test_a_cell_without_a_value_makes_a_bad_row(tmp_path, cell, fault):
    path = workbook(tmp_path / "a.xlsx", cell)
    for arguments in ({}, {"text": lambda row: f"{row['C']}?", "choices": ["a", "b"]}):
        with pytest.raises(tlt.TrajectoryError, match=f"line 2.*{fault}"):
            tlt.read_prompts(path, **arguments)
    assert "C. z" in texts(workbook(path, "z", note=cell))[0]


@pytest.mark.parametrize(("value", "options"), [("two", "ABC"), ("", "AB")])
def test_a_formula_with_a_value_is_that_value(tmp_path, value, options):
    with zipfile.ZipFile(workbook(tmp_path / "a.xlsx", "=B2")) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            before, formula, after = old.read(name).decode().partition('<c r="D2"><f>B2</f>')
            computed = f'<c r="D2" t="str"><f>B2</f><v>{value}</v></c>' + after.partition("</c>")[2]
            new.writestr(name, before + computed if formula else before)
    assert tlt.read_prompts(tmp_path / "b.xlsx")[0].options == tuple(options)


@pytest.mark.parametrize("pattern", ["{}.jsonl", "quiz_{}.jsonl", "{}/part.jsonl", "data/{}-00000-of-00001.jsonl"])
def test_a_folder_of_several_splits(tmp_path, pattern):
    for split in ("train", "dev"):
        path = tmp_path / pattern.format(split)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"text": split}))
    with pytest.raises(tlt.TrajectoryError, match="dev, train.*split="):
        texts(tmp_path)
    assert texts(tmp_path, split="train") == ["train"]
    assert texts(tmp_path, split="validation") == ["dev"]
    assert texts(tmp_path, split="dev+train") == ["dev", "train"]


def test_a_sample_of_a_stream_needs_its_extent():
    def endless():
        return (f"Text {n}" for n in itertools.count())

    with pytest.raises(tlt.TrajectoryError, match="first="):
        texts(endless(), limit=3)
    assert texts(endless(), limit=3, first=50) == texts([f"Text {n}" for n in range(50)], limit=3)
    with pytest.raises(tlt.TrajectoryError, match="record 0"):
        texts(itertools.repeat(""), first=3)


def test_no_local_path_enters_a_prompt(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "private" / "quiz").mkdir(parents=True)
    (tmp_path / "private" / "quiz" / "a.txt").write_text("Hello\n")
    for source in (tmp_path / "private" / "quiz", "~/private/quiz", "~/private/quiz/a.txt"):
        (prompt,) = tlt.read_prompts(source)
        assert prompt.data in ("quiz", "a.txt") and "private" not in repr(prompt)


def test_published_pair_tables(data):
    columns = {"options": ["correct_idx", "incorrect_idx"], "answer": "correct_idx", "token_ids": True}
    path = data / "ioi" / "ioi-gpt2.csv"
    prompts = tlt.read_prompts(path, text="clean", paired_with="corrupted_hard", **columns)
    table = pd.read_csv(path)
    assert [prompt.word_sets for prompt in prompts] == [((a,), (b,)) for a, b in table[columns["options"]].values]
    assert [prompt.paired_with for prompt in prompts] == table.corrupted_hard.tolist()


def test_the_command_line_reads_token_ids_and_joins(tmp_path):
    (tmp_path / "a.csv").write_text("clean,good_idx,bad_idx\nFrom 1810 to 18,901,17\n")

    def read(*flags):
        named = ["--text-column", "clean", "--option", "good_idx", "--option", "bad_idx", "--answer-column", "good_idx"]
        return CliRunner().invoke(main, ["read", "--data", str(tmp_path / "a.csv"), *named, *flags])

    assert "could be token ids" in read().output
    assert "answer: good_idx" in read("--token-ids").output
    assert "may continue that number" in read("--no-token-ids").output
    assert "answer: 901" in read("--no-token-ids", "--join", "").output
