"""Text files and sheets as people save them: delimiters, title rows and headers."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ...errors import TrajectoryError, listing, warn
from ..template import letters
from .answers import letter_index
from .rows import MAX_ROW_CHARACTERS, Row, field_name, row_of

# A record's first line, and its cells.
Line = tuple[int, Sequence[Any]]


def _parse(text: str, delimiter: str, name: str) -> Iterator[Line]:
    line = 1
    limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        # A file typed as "a, b, c" has a space after every delimiter; elsewhere a space belongs to its cell.
        first = next((row for row in csv.reader(io.StringIO(text, newline="\n"), delimiter=delimiter) if row), [])
        spaced = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:])
        reader = csv.reader(io.StringIO(text, newline="\n"), delimiter=delimiter, strict=True, skipinitialspace=spaced)
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise TrajectoryError(f"{name}, line {line}: {error}. Look for a stray quote there.") from None
    finally:
        csv.field_size_limit(limit)


def _find_delimiter(text: str, usual: str) -> str:
    """The delimiter under which most of the first rows have one width above 1."""

    def agreement(delimiter: str) -> tuple[float, bool]:
        widths: Counter[int] = Counter()
        try:
            for line, cells in _parse(text[: 4 * MAX_ROW_CHARACTERS], delimiter, ""):
                widths[len(cells)] += bool(cells)
                if line > 200:
                    break
        except TrajectoryError:
            widths[1] += 1
        share = max((n for width, n in widths.items() if width > 1), default=0) / max(widths.total(), 1)
        return share if share > 0.5 else 0, delimiter == usual

    return max(",;\t|", key=agreement)


def split_cells(text: str, name: str, delimiter: str | None, usual: str) -> list[Line]:
    """The records of a delimited file."""
    if declared := re.match(r"sep=(.)\n", text):
        text = text[declared.end() - 1 :]
        delimiter = delimiter or declared[1]
    if delimiter is not None and len(delimiter) != 1:
        raise TrajectoryError(f"delimiter={delimiter!r} must be one character.")
    if delimiter is None:
        delimiter = "\t" if _is_tab_separated(text) and usual == "\t" else _find_delimiter(text, usual)
    if delimiter != "\t" or not _is_tab_separated(text):
        return list(_parse(text, delimiter, name))
    # Each line is a whole record, so a quote is text unless a program quoted the file's cells.
    literal: list[Line] = [(line, row.split("\t")) for line, row in enumerate(text.split("\n"), 1)]
    opened = [cell for _, cells in literal for cell in cells if cell.startswith('"')]
    well_formed = all(re.fullmatch(r'"(?:[^"]|"")*"', cell) for cell in opened)
    needed = any(re.search('[",]', cell[1:-1]) for cell in opened) or len(opened) >= len(literal) - 1
    return list(_parse(text, "\t", name)) if well_formed and needed else literal


def _is_tab_separated(text: str) -> bool:
    """Whether every line has the same number of tabs, and at least one."""
    counts = {line.count("\t") for line in text.split("\n") if line.strip()}
    return len(counts) == 1 and counts != {0}


def holds_table(lines: Sequence[str], name: str, text_names: Collection[str]) -> bool:
    """Whether a text file of no telling type has cells, and not just one prompt a line."""
    header = [field_name(cell).strip('"') for cell in re.split("[,;]", lines[0])] if lines else []
    if sum("\t" in line for line in lines) > len(lines) / 2 or (len(header) > 1 and set(header) & set(text_names)):
        return True
    if len(lines) > 2 and all(re.search(r"[,;]\w{1,12}$", line) for line in lines):
        warn(f"Each line of {name} is one prompt, though all end as if in a label. For a table, pass delimiter=.")
    return False


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _filled(cells: Sequence[Any]) -> list[int]:
    return [i for i, cell in enumerate(cells) if not _is_blank(cell)]


def rows_of(lines: Sequence[Line], name: str, header: bool | None, text_names: Collection[str]) -> list[Row]:
    """Find the header, or name the columns of a file that has none."""
    lines = [line for line in lines if _filled(line[1])]
    if not lines:
        return []
    body: Sequence[Line]
    start = None if header is False else _find_header(lines, text_names, bool(header))
    if start is not None:
        names = [field_name(cell) if not _is_blank(cell) else "" for cell in lines[start][1]]
        body = lines[start + 1 :]
        if twice := [item for item, n in Counter(names).items() if item and n > 1]:
            raise TrajectoryError(f"{name}, line {lines[start][0]}: the column {listing(twice)} occurs twice.")
    else:
        body, names = _without_header(lines, name, header is False)
    return [_row(f"{name}, line {line}", names, cells) for line, cells in body]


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


def _without_header(lines: Sequence[Line], name: str, certain: bool) -> tuple[Sequence[Line], list[str]]:
    """A question, its options and a letter, as in MMLU; or a text and perhaps a label."""
    filled_by_line = [_filled(cells) for _, cells in lines]
    extents = Counter((filled[0], filled[-1]) for filled in filled_by_line)
    (first, last), _ = extents.most_common(1)[0]
    width = last - first + 1
    unnamed = [""] * first
    full_lines = (index for index, filled in enumerate(filled_by_line) if width < 3 or len(filled) > 2)
    n_titles = next(full_lines, len(lines) - 1)
    ends = [cells[last] if len(cells) > last else "" for _, cells in lines[n_titles:]]
    if width > 3 and (certain or sum(letter_index(end) is not None for end in ends) > len(ends) / 2):
        if n_titles:
            warn(f"{name}: the {n_titles} line(s) above line {lines[n_titles][0]} are taken for a title.")
        return lines[n_titles:], [*unnamed, "question", *(f"option_{label}" for label in letters(width - 2)), "answer"]
    if (width == 2 and (certain or ends[0] in ends[1:])) or (width == 1 and certain):
        return lines, [*unnamed, "text", "label"][: first + width]
    raise TrajectoryError(
        f"{name}, line {lines[n_titles][0]}: no text column is recognised among {listing(lines[n_titles][1])}. "
        "Name it with text=, or pass header=False if this line is data."
    )


def _row(place: str, names: Sequence[str], cells: Sequence[Any]) -> Row:
    width = max(i for i, name in enumerate(names) if name) + 1
    if len(cells) < width or any(i >= len(names) for i in _filled(cells)):
        return Row(place, {}, f"it has {len(cells)} cells, but there are {width} columns")
    if [field_name(cell) for cell in cells[:width]] == list(names[:width]):
        return Row(place, {}, "it repeats the header")
    record = {}
    for number, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if name or not _is_blank(cell):
            record[name or f"column_{number}"] = cell
    return row_of(place, record)
