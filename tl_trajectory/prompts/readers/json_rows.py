"""The rows of JSON and JSON Lines files."""

import json
import re
from collections.abc import Iterable
from typing import Any

from ...errors import TrajectoryError, listing
from .rows import MAX_ROW_CHARACTERS, Number, Row, field_name, most, numbered_rows, row_of

OPENS_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"')
LIST_OF_TEXTS = re.compile(r'\s*\[\s*".*"\s*\]\s*', re.DOTALL)
PARTS_OF_A_RECORD = ("choices", "options", "messages", "tools")


def looks_like_json(text: str) -> bool:
    """Whether a file that is named otherwise holds JSON."""
    return bool(OPENS_RECORD.match(text) or LIST_OF_TEXTS.fullmatch(text))


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key occurs twice in one object")
    return record


def _loads(text: str) -> Any:
    try:
        return json.loads(text, parse_float=Number.parse, object_pairs_hook=_no_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def json_rows(text: str, name: str, is_lines: bool) -> Iterable[Row]:
    """The records of one document, or else one from each line."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    try:
        document = _loads(text)
    except ValueError as error:
        rows = [_json_line(f"{name}, line {number}", line) for number, line in lines]
        if not is_lines and most(row.fault for row in rows):
            raise TrajectoryError(f"{name} is not valid JSON: {error}.") from None
        return rows
    if isinstance(document, dict) and not is_lines:
        document = _records(document, name)
    if isinstance(document, list):
        return numbered_rows(f"{name}, item", document)
    return [row_of(f"{name}, line 1", document)]


def _json_line(place: str, line: str) -> Row:
    if len(line) > 6 * MAX_ROW_CHARACTERS:  # an escaped character takes six
        return Row(place, {}, f"it has more than {MAX_ROW_CHARACTERS:,} characters")
    try:
        return row_of(place, _loads(line))
    except ValueError as error:
        return Row(place, {}, f"it is not valid JSON ({getattr(error, 'msg', error)})")


def _records(document: dict[str, Any], name: str) -> Any:
    """The records of a JSON object: its one list of them, its columns, its values by id, or itself."""
    values = list(document.values())
    lists = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    lists = [key for key in lists if field_name(key) not in PARTS_OF_A_RECORD]
    if len(lists) > 1:
        raise TrajectoryError(f"{name} holds several lists of records ({listing(lists)}). Pass the one that you mean.")
    if lists:
        return document[lists[0]]
    if "messages" in document:
        return document
    if values and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        return [{"id": key, **value} for key, value in document.items()]
    return document
