"""From files, folders, frames and datasets to tables of rows."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...errors import TrajectoryError, listing, warn
from .content import decode, read_content
from .delimited import holds_table, rows_of, split_cells
from .json_rows import json_rows
from .rows import Row, Table, field_name, numbered_rows, row_of
from .workbooks import parquet_records, sheet_lines

KEY_BESIDE = "-labels.lst"
HEAD_BYTES = 1 << 17
SPARE_ROWS = 25  # for titles, a header, and a last row that may be cut
SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
NOT_DATA = re.compile(r"readme|licen[cs]e|[.~]", re.IGNORECASE)


@dataclass(frozen=True)
class Opener:
    """Opens sources. `read_prompts` documents the fields; `text_names` are the columns that mark a header."""

    text_names: Collection[str]
    encoding: str | None
    delimiter: str | None
    header: bool | None
    sheet: str | None
    config: str | None
    split: str | None
    stream: bool
    n_rows: int | None = None  # read no more of a file than these

    def tables(self, source: Any) -> Iterable[Table]:
        """One table for each file of the source."""
        if isinstance(source, str | Path):
            path = Path(source).expanduser()
            if path.is_file():
                if self.config or self.split:
                    raise TrajectoryError(f"{path} is a file, so it has no config or split. Leave those out.")
                return [self._file(path, {})]
            if path.is_dir() and not (self.config or self.split or _is_saved_dataset(path)):
                return self._folder(path)
            return [self._dataset(self._from_hub(source), str(source))]
        library = type(source).__module__.split(".")[0]
        if library == "datasets":
            return [self._dataset(source, "the dataset")]
        if library == "pandas":
            return [_frame(source)]
        if isinstance(source, Mapping) or not isinstance(source, Iterable):
            raise TrajectoryError(
                f"Cannot read prompts from a {type(source).__name__}. Give a path, a table or records."
            )
        return [
            Table("the records", numbered_rows("record", source), {}, {}, is_stream=not isinstance(source, Collection))
        ]

    def _folder(self, folder: Path) -> Iterator[Table]:
        paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
        files = [path for path in paths if not any(NOT_DATA.match(part) for part in path.relative_to(folder).parts)]
        data = [path for path in files if _suffix(path) in SUFFIXES]
        if not data:
            raise TrajectoryError(f"{folder} holds no data files. They end in {listing(SUFFIXES)}.")
        if others := [path.name for path in files if path not in data and not path.name.endswith(KEY_BESIDE)]:
            warn(f"These files in {folder} are of no known format and are not read: {listing(others)}.")
        if len(parents := dict.fromkeys(path.parent.name for path in data)) > 1:
            warn(f"The prompts come from several folders ({listing(parents)}). The field 'file' tells them apart.")
        return (self._file(path, {"file": path.relative_to(folder).as_posix()}) for path in data)

    def _file(self, path: Path, meta: dict[str, Any]) -> Table:
        try:
            table = self._table(path)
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

    def _table(self, path: Path) -> Table:
        name = str(path)
        suffix = _suffix(path)
        spare = self.n_rows and self.n_rows + SPARE_ROWS
        if suffix == ".parquet":
            records, class_names = parquet_records(path, spare)
            return Table(name, numbered_rows(f"{name}, row", records), {}, class_names)
        if suffix == ".xlsx":
            lines = sheet_lines(path, self.sheet, spare)
            return Table(name, rows_of(lines, name, self.header, self.text_names), {}, {})
        if suffix not in (*SUFFIXES, ""):
            raise TrajectoryError(f"{path} is of no known format. Save it as one of {listing(SUFFIXES)}.")
        size = spare and HEAD_BYTES
        while True:
            content, is_whole = read_content(path, size, has_lines=suffix != ".json")
            if is_whole:
                return Table(name, self._rows(decode(content, name, self.encoding), name, suffix), {}, {})
            with suppress(TrajectoryError):  # the start may end within a quoted cell or a JSON document
                rows = list(self._rows(decode(content, name, self.encoding), name, suffix))
                if len(rows) >= (spare or 0):
                    return Table(name, rows, {}, {}, is_whole=False)
            size = 4 * (size or 0)

    def _rows(self, text: str, name: str, suffix: str) -> Iterable[Row]:
        if suffix in (".json", ".jsonl", ".ndjson"):
            return json_rows(text, name)
        lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        plain = suffix in (".txt", "") and not (self.delimiter or self.header)
        if plain and not holds_table([line for _, line in lines], name, self.text_names):
            return (row_of(f"{name}, line {number}", line) for number, line in lines)
        cells = split_cells(text, name, self.delimiter, "," if suffix == ".csv" else "\t")
        return rows_of(cells, name, self.header, self.text_names)

    def _from_hub(self, source: str | Path) -> Any:
        path = Path(source).expanduser()
        is_name = isinstance(source, str) and HUB_NAME.fullmatch(source) and _suffix(path) not in SUFFIXES
        if not (path.is_dir() or is_name):
            raise TrajectoryError(f"{source} does not exist.")
        import datasets

        try:
            if _is_saved_dataset(path):
                return datasets.load_from_disk(str(path))
            return datasets.load_dataset(str(source), self.config, split=self.split, streaming=self.stream)
        except Exception as error:  # the hub client has many kinds of error
            reason = str(error).strip()[:400]
            raise TrajectoryError(
                f"{source} is no file here, and could not be loaded as a dataset: {reason}"
            ) from error

    def _dataset(self, dataset: Any, name: str) -> Table:
        if isinstance(dataset, Mapping):
            if self.split not in dataset and (self.split is not None or len(dataset) > 1):
                raise TrajectoryError(f"{name} has the splits {listing(dataset)}. Choose one with split=.")
            dataset = dataset[self.split or next(iter(dataset))]
        features = (dataset.features or {}).items()
        names = {field_name(column): feature.names for column, feature in features if hasattr(feature, "names")}
        rows = numbered_rows(f"{name}, row", dataset.with_format(None))
        return Table(name, rows, {}, names, is_stream=not hasattr(dataset, "__len__"))


def read_answer_key(path: str | Path) -> list[str]:
    """The lines of a file of answers."""
    try:
        content, _ = read_content(Path(path).expanduser(), None, has_lines=True)
    except OSError as error:
        raise TrajectoryError(f"Could not read the answer key {path}: {error}") from error
    return decode(content, path, None).rstrip().split("\n")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").exists() or (path / "dataset_dict.json").exists()


def _frame(frame: Any) -> Table:
    frame = frame.to_frame(frame.name or "text") if frame.ndim == 1 else frame
    if frame.columns.has_duplicates:
        raise TrajectoryError(f"The table has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    frame = frame.reset_index() if frame.index.name and frame.index.name not in frame else frame
    records = frame.astype(object).where(frame.notna(), float("nan")).to_dict("records")
    return Table("the table", numbered_rows("row", records), {}, {})
