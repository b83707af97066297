"""From a workbook to lines of cells."""

import zipfile
from collections.abc import Iterator
from contextlib import closing
from datetime import date, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from ...errors import TrajectoryError, listing
from .content import require_size
from .rows import Line, LostCell

MAX_CELLS = 10_000_000


def sheet_lines(path: Path, name: str | None, most: int | None) -> list[Line]:
    """Up to `most` rows of a workbook's one used sheet, or of that with this name."""
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        require_size(sum(member.file_size for member in archive.infolist()), path)
    # openpyxl gives either values or formulas, and among the values a formula that has none is an empty cell.
    with (
        closing(load_workbook(path, read_only=True, data_only=True)) as values,
        closing(load_workbook(path, read_only=True)) as typed,
    ):
        titles = [sheet.title for sheet in values.worksheets]
        used = [title for title in titles if next(_filled_lines(values[title], typed[title], path), None)]
        if name not in used and (name is not None or len(used) > 1):
            raise TrajectoryError(f"{path} has the sheets {listing(used)}. Choose one with sheet=.")
        title = name or (used or titles)[0]
        lines = list(islice(_filled_lines(values[title], typed[title], path), most))
    width = max((len(cells) for _, cells in lines), default=0)
    _require_few(width * len(lines), path)
    return [(number, [*cells, *[""] * (width - len(cells))]) for number, cells in lines]


def _require_few(n_cells: int, path: Path) -> None:
    if n_cells > MAX_CELLS:
        raise TrajectoryError(f"{path} spans more than {MAX_CELLS:,} cells. Clear those far out, or save it as CSV.")


def _filled_lines(values: Any, typed: Any, path: Path) -> Iterator[Line]:
    for sheet in (values, typed):
        sheet.reset_dimensions()  # or one styled cell far out would make every row that wide
    n_cells = 0
    for number, (row, typed_row) in enumerate(zip(values.iter_rows(), typed.iter_rows(), strict=True), 1):
        n_cells += len(row) + 1
        _require_few(n_cells, path)
        width = max((column for column, cell in enumerate(typed_row, 1) if cell.value is not None), default=0)
        cells = list(map(_cell, row[:width], typed_row))
        if any(cells):
            yield number, cells


def _cell(cell: Any, typed: Any) -> str | LostCell:
    """A spreadsheet cell as the text that a CSV export would hold, where that can be known."""
    value = cell.value
    if cell.data_type == "e":
        return LostCell(value, f"the spreadsheet's error {value}")
    if typed.data_type == "f" and value is None and cell.data_type != "str":
        return LostCell(None, "a formula that has no value; open the workbook and save it again")
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "")
    if isinstance(value, date | time | timedelta) or cell.number_format not in ("General", "@", "0"):
        return LostCell(value, "a date or a formatted number; format the column as text")
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else str(value)
