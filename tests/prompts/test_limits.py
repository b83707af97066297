"""Oversized and damaged files are refused before memory is spent, and `first=` reads only the start."""

import gzip
import json
import tracemalloc

import openpyxl
import pandas as pd
import pytest

import tl_trajectory as tlt
from tl_trajectory.prompts.readers import content

ROWS = [{"question": f'Which "{i}"\nis it?', "a": "é", "b": "y", "answer": "AB"[i % 2]} for i in range(20_000)]


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def refused(path, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.read_prompts(path)


def test_a_gzip_of_one_long_line_or_of_too_much(tmp_path, monkeypatch):
    (tmp_path / "line.txt.gz").write_bytes(gzip.compress(b"x" * 10**7) * 300)
    assert peak_of(lambda: refused(tmp_path / "line.txt.gz", "a line of more than")) < 10**8
    monkeypatch.setattr(content, "MAX_DECOMPRESSED", 10**7)
    (tmp_path / "much.txt.gz").write_bytes(gzip.compress(b"x\n" * 10**6) * 1000)
    assert peak_of(lambda: refused(tmp_path / "much.txt.gz", "unpacks to more than 10 MB")) < 10**8


def test_a_styled_cell_far_out(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["text"])
    book.active.append(["Hello"])
    book.active["XFD1048576"].font = openpyxl.styles.Font(bold=True)
    book.save(tmp_path / "far.xlsx")
    assert [prompt.text for prompt in tlt.read_prompts(tmp_path / "far.xlsx")] == ["Hello"]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.xlsx", "a.parquet"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:40] + bytes(len(data) - 100) + data[-60:]]
)
def test_damaged_files(tmp_path, name, damage):
    save(ROWS[:300], tmp_path / name)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    refused(tmp_path / name, "may be damaged")


def save(rows, path):
    table = pd.DataFrame(rows)
    if ".jsonl" in path.name:
        table.to_json(path, orient="records", lines=True)
    elif path.suffix == ".csv":
        table.to_csv(path, index=False, encoding="utf-16" if "16" in path.name else "utf-8")
    else:
        (table.to_excel if path.suffix == ".xlsx" else table.to_parquet)(path, index=False)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.csv", "16.csv", "a.parquet"])
def test_first_reads_only_the_start(tmp_path, name):
    save(ROWS, tmp_path / name)
    assert tlt.read_prompts(tmp_path / name, first=10) == tlt.read_prompts(ROWS[:10])
    peak = peak_of(lambda: tlt.read_prompts(tmp_path / name, first=10))
    save(ROWS * 5, tmp_path / name)
    assert peak_of(lambda: tlt.read_prompts(tmp_path / name, first=10)) < 1.5 * peak


def test_first_reads_on_where_the_start_does_not_settle_the_answers(tmp_path):
    rows = [{"question": f"q{i}", "choices": ["x", "y", "z"], "answer": 3 if i == 900 else 1} for i in range(901)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [prompt.answer for prompt in tlt.read_prompts(tmp_path / "a.jsonl", first=2)] == ["A", "A"]


@pytest.mark.parametrize(
    ("text", "encoding"), [("Где находится столица этой страны?", "cp1251"), ("日本の首都はどこですか。", "shift_jis")]
)
@pytest.mark.parametrize(("end", "n_lines"), [("\n", 3), ("\n", 1), ("\r\n", 1), ("", 1)])
def test_other_encodings_must_be_named(tmp_path, text, encoding, end, n_lines):
    (tmp_path / "a.txt").write_bytes(f"{text}{end}".encode(encoding) * n_lines)
    refused(tmp_path / "a.txt", "pass encoding=")
    assert tlt.read_prompts(tmp_path / "a.txt", encoding=encoding)[0].text == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["p → q, r →", "∀x ∃y ≤ ≥ ≠", "é", "½ + ¼ = ¾ ±", "🙂🙂", "日本", "#$%&*+ <=>"])
def test_short_unicode_files_are_read_as_written(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert tlt.read_prompts(tmp_path / "a.txt")[0].text == text
