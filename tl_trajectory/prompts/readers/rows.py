"""What every source is turned into before its layout is known, and the limits on a row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .faults import BadRow

MAX_ROW_CHARACTERS = 1_000_000
MAX_NESTING = 32
# A record's first line, and its cells.
Line = tuple[int, Sequence[Any]]


class Number(float):
    """A decimal from JSON that remembers how it was typed."""

    text: str

    @classmethod
    def parse(cls, text: str) -> "Number":
        number = cls(text)
        number.text = text
        return number


@dataclass(frozen=True)
class LostCell:
    """A spreadsheet cell whose text is not known. `fault` says what it is."""

    value: object
    fault: str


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
    meta: Mapping[str, str] = field(default_factory=dict)
    class_names: Mapping[str, list[str]] = field(default_factory=dict)
    is_stream: bool = False
    is_whole: bool = True
    answer_key: Sequence[object] | None = None


def field_name(name: object) -> str:
    """A column's name without regard to case or outer space."""
    return str(name).replace("\ufeff", "").strip().lower()


def most(flags: Iterable[object]) -> bool:
    """Whether more than half are true. That is how rows decide what holds for their column."""
    truths = list(map(bool, flags))
    return 2 * sum(truths) > len(truths)


class Values(dict[str, Any]):
    """A row as functions see it. Its columns are found by the file's own names too, and `asked` notes which were."""

    def __init__(self, values: Mapping[str, Any], asked: set[str]) -> None:
        super().__init__(values)
        self.asked = asked

    def __contains__(self, name: object) -> bool:
        return super().__contains__(field_name(name))

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        self.asked.add(field_name(name))
        value = super().__getitem__(field_name(name))
        if isinstance(value, LostCell):
            raise BadRow(f"its {name} is {value.fault}")
        return value

    def get(self, name: str, default: Any = None, /) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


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
