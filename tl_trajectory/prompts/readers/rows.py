"""What every source is turned into before its layout is known, and the limits on a row."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import TrajectoryError

MAX_ROW_CHARACTERS = 1_000_000
MAX_NESTING = 32


class BadRow(TrajectoryError):  # noqa: N818
    """One row is unusable, and the others may be fine."""


class Number(float):
    """A decimal from JSON that remembers how it was typed."""

    text: str

    @classmethod
    def parse(cls, text: str) -> "Number":
        """From its JSON text."""
        number = cls(text)
        number.text = text
        return number


@dataclass(frozen=True)
class Formatted:
    """A spreadsheet date or formatted number, whose typed text is lost."""

    value: object


@dataclass(frozen=True)
class Row:
    """One record, or the reason why it could not be read. `place` is its file and line."""

    place: str
    values: Mapping[str, Any]
    fault: str = ""


@dataclass(frozen=True)
class Table:
    """The rows of one file or dataset.

    Attributes:
        meta: Fields that follow from the file's name.
        class_names: For columns of a `datasets` ClassLabel type, the name of each number.
        is_whole: False where only the start of a file was read.
        answer_key: The answers in a file beside this one, as PIQA's are.
    """

    name: str
    rows: Iterable[Row]
    meta: Mapping[str, Any]
    class_names: Mapping[str, list[str]]
    is_stream: bool = False
    is_whole: bool = True
    answer_key: list[str] | None = None


def field_name(name: object) -> str:
    """A column's name without regard to case or outer space."""
    return str(name).replace("\ufeff", "").strip().lower()


def _items_in(value: object) -> Iterable[object]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def row_of(place: str, record: object) -> Row:
    """A row from a record or a bare text."""
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, Mapping):
        return Row(place, {}, f"expected a record or a text, not {type(record).__name__}")
    values = {field_name(name): value for name, value in record.items()}
    if len(values) < len(record):
        return Row(place, {}, "two of its fields have the same name, case aside")
    size = 0
    level = list(values.values())
    for _ in range(MAX_NESTING):
        size += sum(len(value) if isinstance(value, str) else 1 for value in level)
        if size > MAX_ROW_CHARACTERS:
            return Row(place, {}, f"it has more than {MAX_ROW_CHARACTERS:,} characters")
        level = [item for value in level for item in _items_in(value)]
        if not level:
            return Row(place, values)
    return Row(place, {}, f"it is nested more than {MAX_NESTING} deep")


def numbered_rows(place: str, records: Iterable[object]) -> Iterator[Row]:
    """Rows whose places count from 0."""
    return (row_of(f"{place} {number}", record) for number, record in enumerate(records))
