"""From one file to its table."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import TrajectoryError, listing, refuse_mapping
from .content import decode, read_content, require_size
from .delimited import split_cells
from .headers import rows_of
from .json_rows import json_rows, looks_like_json
from .rows import Line, Row, Table, field_name, most, numbered_rows, row_of
from .workbooks import sheet_lines

KEY_BESIDE = "-labels.lst"
HEAD_BYTES = 1 << 17
SPARE_ROWS = 25  # for titles and a header
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES, ".parquet", ".xlsx")


@dataclass(frozen=True)
class FileReader:
    """Reads files. `read_prompts` documents the other fields.

    Attributes:
        text_names: The columns that mark a header.
        expects_header: Whether a first row that is not recognised is the header, since a function reads the columns.
        n_rows: Read no more of a file than these.
    """

    text_names: Collection[str]
    expects_header: bool
    encoding: str | None
    delimiter: str | None
    header: bool | None
    sheet: str | None
    n_rows: int | None = None

    def table(self, path: Path, meta: dict[str, str]) -> Table:
        """The file's rows, with what its name and a file beside it add."""
        try:
            table = self._by_suffix(path)
            rows = list(table.rows)
        except TrajectoryError:
            raise
        except MemoryError:
            raise TrajectoryError(f"{path} does not fit in memory. Pass first=, or split it.") from None
        except Exception as error:  # gzip, zip, XML and Arrow each report damage in their own ways
            raise TrajectoryError(
                f"Could not read {path}, which may be damaged: {error or type(error).__name__}"
            ) from error
        if not rows:
            raise TrajectoryError(f"{path} holds no rows.")
        # MMLU keeps the subject in the file's name alone, and PIQA its answers in a file beside it.
        named = re.fullmatch(r"(.+)_(?:test|dev|val)\.\w+", path.name)
        if named and any("option_a" in row.values for row in rows):
            meta = {"subject": named[1], **meta}
        beside = path.with_name(path.stem + KEY_BESIDE)
        has_key = beside.is_file() and not any("label" in row.values for row in rows)
        answer_key = read_answer_key(beside) if has_key else None
        is_whole = table.is_whole and len(rows) <= (self.n_rows or len(rows))
        return replace(table, rows=rows[: self.n_rows], meta=meta, is_whole=is_whole, answer_key=answer_key)

    def _by_suffix(self, path: Path) -> Table:
        name = str(path)
        suffix = suffix_of(path)
        n_needed = self.n_rows and self.n_rows + SPARE_ROWS
        if suffix == ".parquet":
            return _parquet_table(path, n_needed)
        if suffix == ".xlsx":
            return Table(name, self._below_header(sheet_lines(path, self.sheet, n_needed), name))
        if suffix not in (*SUFFIXES, ""):
            raise TrajectoryError(f"{path} is of no known format. Save it as one of {listing(SUFFIXES)}.")
        size = n_needed and HEAD_BYTES
        while True:
            content, is_whole = read_content(path, size, has_lines=suffix != ".json")
            if is_whole:
                return Table(name, self._rows(decode(content, name, self.encoding), name, suffix))
            with suppress(TrajectoryError):  # the start may end within a quoted cell or a JSON document
                whole_lines, _, _ = decode(content, name, self.encoding).rpartition("\n")
                rows = list(self._rows(whole_lines, name, suffix))
                if len(rows) >= (n_needed or 0):
                    return Table(name, rows, is_whole=False)
            size = 4 * (size or 0)

    def _rows(self, text: str, name: str, suffix: str) -> Iterable[Row]:
        is_stated = self.delimiter is not None or self.header is not None
        if suffix in JSON_SUFFIXES or (not is_stated and looks_like_json(text)):
            return json_rows(text, name, is_lines=suffix in (".jsonl", ".ndjson"))
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        may_be_plain = suffix in (".txt", "") and not (self.delimiter or self.header)
        if may_be_plain and not self._holds_table([line for _, line in lines], name):
            return (row_of(f"{name}, line {number}", line) for number, line in lines)
        return self._below_header(split_cells(text, name, self.delimiter, "," if suffix == ".csv" else "\t"), name)

    def _below_header(self, lines: Sequence[Line], name: str) -> list[Row]:
        return rows_of(lines, name, self.header, self.text_names, self.expects_header)

    def _holds_table(self, lines: Sequence[str], name: str) -> bool:
        """Whether a text file of no telling type has cells, and not just one prompt a line."""
        header = [field_name(cell).strip('"') for cell in re.split("[,;]", lines[0])] if lines else []
        has_header = len(header) > 1 and not set(header).isdisjoint(self.text_names)
        if has_header or most("\t" in line for line in lines):
            return True
        if self.header is None and len(lines) > 2 and all(re.search(r"[,;]\w{1,12}$", line) for line in lines):
            raise TrajectoryError(
                f"Every line of {name} ends as if in a label, which the model would see. "
                "Pass delimiter= for a table, or header=False for one prompt a line."
            )
        return False


def read_answer_key(key: str | Path | Iterable[object] | None) -> Sequence[object] | None:
    """The answers, as they are given or from a file with one on each line."""
    refuse_mapping("answer_key", key, "the answers in the rows' order")
    if not isinstance(key, str | Path):
        return None if key is None else list(key)
    try:
        content, _ = read_content(Path(key).expanduser(), None, has_lines=True)
    except OSError as error:
        raise TrajectoryError(f"Could not read the answer key {key}: {error}") from error
    return decode(content, key, None).rstrip().split("\n")


def suffix_of(path: Path) -> str:
    """In lower case, and without ``.gz``."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _parquet_table(path: Path, n_rows: int | None) -> Table:
    """At least `n_rows` rows if there are as many, with the class names that `datasets` stored beside them."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        description = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        records: list[object] = []
        size = 0
        for batch in file.iter_batches(64):
            size += batch.nbytes  # the size on disk says little of this
            require_size(size, path)
            records += batch.to_pylist()
            if n_rows is not None and len(records) >= n_rows:
                break
    class_names = {}
    for column, feature in description.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            class_names[field_name(column)] = feature["names"]
    return Table(str(path), numbered_rows(f"{path}, row", records), class_names=class_names)
