"""Sheets and Parquet files, whose size on disk says little of their size in memory."""

import json
import zipfile
from collections.abc import Iterator
from datetime import date, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from ...errors import TrajectoryError, listing
from .content import require_size
from .delimited import Line
from .rows import Formatted, field_name

MAX_CELLS = 10_000_000


def sheet_lines(path: Path, name: str | None, most: int | None) -> list[Line]:
    """Up to `most` rows of a workbook's one used sheet, or of that with this name."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        require_size(sum(member.file_size for member in archive.infolist()), path)
    book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    try:
        used = [sheet.title for sheet in book.worksheets if next(_filled_lines(sheet, path), None)]
        if name not in used and (name is not None or len(used) > 1):
            raise TrajectoryError(f"{path} has the sheets {listing(used)}. Choose one with sheet=.")
        lines = list(islice(_filled_lines(book[name or used[0]], path), most)) if used else []
    finally:
        book.close()
    width = max((len(cells) for _, cells in lines), default=0)
    _require_few(width * len(lines), path)
    return [(number, [*cells, *[""] * (width - len(cells))]) for number, cells in lines]


def _require_few(n_cells: int, path: Path) -> None:
    if n_cells > MAX_CELLS:
        raise TrajectoryError(f"{path} spans more than {MAX_CELLS:,} cells. Clear those far out, or save it as CSV.")


def _filled_lines(sheet: Any, path: Path) -> Iterator[Line]:
    sheet.reset_dimensions()  # or one styled cell far out would make every row that wide
    n_cells = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        n_cells += len(row) + 1
        _require_few(n_cells, path)
        width = max((column for column, cell in enumerate(row, 1) if cell.value is not None), default=0)
        if width:
            yield number, [_cell(cell) for cell in row[:width]]


def _cell(cell: Any) -> str | Formatted:
    """A spreadsheet cell as the text that a CSV export would hold, where that can be known."""
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "")
    if isinstance(value, date | time | timedelta) or cell.number_format not in ("General", "@", "0"):
        return Formatted(value)
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def parquet_records(path: Path, most: int | None) -> tuple[list[dict[str, Any]], dict[str, list[str]]]:
    """At least `most` records if there are as many, and the class names that `datasets` stored with them."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        description = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        records: list[dict[str, Any]] = []
        size = 0
        for batch in file.iter_batches(64):
            size += batch.nbytes
            require_size(size, path)
            records += batch.to_pylist()
            if most is not None and len(records) >= most:
                break
    features = description.get("info", {}).get("features", {}).items()
    class_names = {}
    for column, feature in features:
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            class_names[field_name(column)] = feature["names"]
    return records, class_names
