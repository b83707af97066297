"""From delimited text to lines of cells."""

import csv
import io
import re
from collections.abc import Iterator
from statistics import median_low

from ...errors import TrajectoryError
from .rows import MAX_ROW_CHARACTERS, Line

DELIMITERS = ",;\t|"
SAMPLE = 100_000  # characters from which the delimiter is found
QUOTED = re.compile(r'"(?:[^"]|"")*"')


def split_cells(text: str, name: str, delimiter: str | None, usual: str) -> list[Line]:
    """The records of a delimited file. `usual` is the delimiter that its name suggests."""
    if declared := re.match(r"sep=(.)\n", text):
        text = text[declared.end() - 1 :]
        delimiter = delimiter or declared[1]
    if delimiter is not None and len(delimiter) != 1:
        raise TrajectoryError(f"delimiter={delimiter!r} must be one character.")
    tab_counts = {line.count("\t") for line in text.split("\n") if line.strip()}
    has_even_tabs = len(tab_counts) == 1 and tab_counts != {0}
    if delimiter is None:
        delimiter = "\t" if has_even_tabs and usual == "\t" else _likeliest_delimiter(text[:SAMPLE], usual)
    quotes_are_text = delimiter == "\t" and has_even_tabs and not _has_quoted_cells(text)
    return list(_parse(text, name, delimiter, quotes_are_text))


def _likeliest_delimiter(sample: str, usual: str) -> str:
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    best = max(usual + DELIMITERS, key=lambda delimiter: pattern_score(sample, SimpleDialect(delimiter, '"', "")))
    widths = [len(cells) for cells in csv.reader(io.StringIO(sample), delimiter=best) if cells]
    # In a table of one column, a stray semicolon would score best.
    return best if median_low(widths or [1]) > 1 else usual


def _has_quoted_cells(text: str) -> bool:
    """Whether a program quoted the cells of a TSV file. In most such files, a quote is a part of the text."""
    opened = [cell for cell in re.split("[\t\n]", text) if cell.startswith('"')]
    needs_quotes = any(re.search('[",]', cell[1:-1]) for cell in opened)
    return all(map(QUOTED.fullmatch, opened)) and (needs_quotes or len(opened) >= text.count("\n"))


def _parse(text: str, name: str, delimiter: str, quotes_are_text: bool) -> Iterator[Line]:
    line = 1
    limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        # A file typed as "a, b, c" has a space after every delimiter; elsewhere a space belongs to its cell.
        first = next(filter(None, csv.reader(io.StringIO(text), delimiter=delimiter)), [])
        spaced = len(first) > 1 and all(cell.startswith(" ") for cell in first[1:]) and not quotes_are_text
        quote = None if quotes_are_text else '"'
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, quotechar=quote, strict=True, skipinitialspace=spaced
        )
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise TrajectoryError(f"{name}, line {line}: {error}. Look for a stray quote there.") from None
    finally:
        csv.field_size_limit(limit)
