"""From lines of cells to rows: title rows, the header, and the columns of a table that has none."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from ...errors import TrajectoryError, listing, warn
from ..template import letters
from .answers import letter_index
from .fields import is_missing
from .rows import Line, Row, field_name, most, row_of


def _filled(cells: Sequence[Any]) -> list[int]:
    return [i for i, cell in enumerate(cells) if not is_missing(cell)]


def rows_of(
    lines: Sequence[Line], name: str, header: bool | None, text_names: Collection[str], expects_header: bool
) -> list[Row]:
    """Find the header, or name the columns of a file that has none."""
    lines = [line for line in lines if _filled(line[1])]
    if not lines:
        return []
    start = None if header is False else _find_header(lines, text_names, bool(header))
    if start is None:
        n_titles, names = _without_header(lines, name, header is False)
        if names:
            return [_row(f"{name}, line {line}", names, cells) for line, cells in lines[n_titles:]]
        if not expects_header or header is False:
            raise TrajectoryError(
                f"{name}, line {lines[n_titles][0]}: no text column is recognised among {listing(lines[n_titles][1])}. "
                "Name it with text=, or pass header=False if this line is data."
            )
        start = _find_header(lines, text_names, certain=True) or 0
    header_line, header_cells = lines[start]
    names = ["" if is_missing(cell) else field_name(cell) for cell in header_cells]
    if twice := [item for item, n in Counter(names).items() if item and n > 1]:
        raise TrajectoryError(f"{name}, line {header_line}: the column {listing(twice)} occurs twice.")
    return [_row(f"{name}, line {line}", names, cells) for line, cells in lines[start + 1 :]]


def _find_header(lines: Sequence[Line], text_names: Collection[str], certain: bool) -> int | None:
    """The first full row, below any title rows, if it names a text column."""
    width = Counter(len(_filled(cells)) for _, cells in lines[:200]).most_common(1)[0][0]
    for index, (_, cells) in enumerate(lines[:20]):
        filled = [cells[i] for i in _filled(cells)]
        named = [field_name(cell) in text_names for cell in filled]
        is_question = len(filled) > 3 and letter_index(filled[-1]) is not None and not named[0]
        if any(named) and not (is_question and "a" not in map(field_name, filled[:-1])) and 2 * len(filled) > width:
            return index
        if len(filled) >= max(width, 2) or (certain and width == 1):
            return index if certain else None
    return None


def _without_header(lines: Sequence[Line], name: str, certain: bool) -> tuple[int, list[str]]:
    """The number of title lines, and the columns: MMLU's, or a text and perhaps a label, or none that are known."""
    filled_by_line = [_filled(cells) for _, cells in lines]
    extents = Counter((filled[0], filled[-1]) for filled in filled_by_line)
    (first, last), _ = extents.most_common(1)[0]
    width = last - first + 1
    unnamed = [""] * first
    full_lines = (index for index, filled in enumerate(filled_by_line) if width < 3 or len(filled) > 2)
    n_titles = next(full_lines, len(lines) - 1)
    ends = [cells[last] if len(cells) > last else "" for _, cells in lines[n_titles:]]
    if width > 3 and (certain or most(letter_index(end) is not None for end in ends)):
        if n_titles:
            warn(f"{name}: the {n_titles} line(s) above line {lines[n_titles][0]} are taken for a title.")
        return n_titles, [*unnamed, "question", *(f"option_{label}" for label in letters(width - 2)), "answer"]
    if (width == 2 and (certain or ends[0] in ends[1:])) or (width == 1 and certain):
        return 0, [*unnamed, "text", "label"][: first + width]
    return n_titles, []


def _row(place: str, names: Sequence[str], cells: Sequence[Any]) -> Row:
    width = max(i for i, name in enumerate(names) if name) + 1
    if len(cells) < width or any(i >= len(names) for i in _filled(cells)):
        return Row(place, {}, f"it has {len(cells)} cells, but there are {width} columns")
    if [field_name(cell) for cell in cells[:width]] == list(names[:width]):
        return Row(place, {}, "it repeats the header")
    record = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name or not is_missing(cell):
            record[name or f"column_{number}"] = cell
    return row_of(place, record)
