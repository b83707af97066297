"""Taking a row apart."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..checks import MAX_OPTIONS
from ..template import letters
from ..turns import Turn, as_turns
from .answers import bare, readings
from .columns import Columns, unnested
from .fields import Field, as_index, as_list, as_metadata, as_text, is_missing, value_of
from .rows import BadRow, Row, Table

CARRIED_LABEL = re.compile(r"\s*\(?([A-Za-z]{1,2})(?:\)\s*|[.:]\s+)(?=\S)")
LISTED_LABEL = re.compile(r"^\s*\(?([A-Z])[).:] ", re.MULTILINE)
TRUTH = {True: ("true", "yes"), False: ("false", "no")}


@dataclass
class Item:
    """A row whose parts are known.

    Attributes:
        labels: Those that the row itself gives its choices.
        answer: As typed. `readings` says what it would mean in each format, and `index` is set once it is understood.
        second_answers: What further columns say.
        turns: Of a conversation, without a last one of the assistant's.
        context: By answer text, what precedes the choices, if the layout has its own wording.
    """

    place: str
    columns: Columns
    text: str = ""
    passage: str = ""
    choices: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    meta: dict[str, Any] = field(default_factory=dict)
    id: str | None = None
    answer: str | None = None
    readings: dict[str, int] = field(default_factory=dict)
    index: int | None = None
    second_answers: dict[str, str] = field(default_factory=dict)
    turns: Sequence[Turn] = ()
    context: str | None = None
    paired_text: str | None = None
    notes: list[str] = field(default_factory=list)

    def lists_its_choices(self) -> bool:
        """Whether the text shows each choice on a line of its own, behind its label."""
        if "\n" not in self.text or not self.choices:
            return False
        pairs = zip(self.labels or letters(len(self.choices)), self.choices, strict=False)
        lines = (rf"^\s*\(?{re.escape(label)}[).:]\s*{re.escape(choice.strip())}\s*$" for label, choice in pairs)
        return all(re.search(line, self.text, re.MULTILINE) for line in lines)


def item_of(row: Row, columns: Columns, table: Table) -> Item:
    """What is not used becomes metadata."""
    if row.fault:
        raise BadRow(row.fault)
    values = unnested(row.values)
    item = Item(row.place, columns)
    answer = None if columns.answer is None else value_of(columns.answer, values)
    if columns.messages is not None:
        held_back = _read_messages(item, value_of(columns.messages, values))
        answer = held_back if columns.answer is None else answer
    else:
        item.text = as_text(value_of(columns.text or "", values), "text")
    if not item.text.strip():
        raise BadRow("its text is empty")
    item.passage = _optional_text(columns.passage, values, "passage") or ""
    item.id = (_optional_text(columns.id, values, "id") or "").strip() or None
    if columns.context is not None:
        item.context = as_text(value_of(columns.context, values), "context")
    if columns.paired_with is not None:
        item.paired_text = as_text(value_of(columns.paired_with, values), "paired text")
    _read_choices(item, values)
    _read_answer(item, answer, table)
    for name in columns.second_answers:
        if text := _optional_text(name, values, name):
            item.second_answers[name] = text
    used = columns.used(values.keys()) | {"answer_index"}.intersection(columns.second_answers)
    unused = {name: _named(table, name, value) for name, value in values.items() if name not in used}
    item.meta = {**table.meta, **unused}
    return item


def _optional_text(column: Field | None, values: Mapping[str, Any], what: str) -> str | None:
    value = None if column is None else value_of(column, values)
    return None if is_missing(value) else as_text(value, what)


def _named(table: Table, column: str, value: object) -> object:
    names = table.class_names.get(column, ())
    return names[as_index(value)] if 0 <= as_index(value) < len(names) else as_metadata(value)


def _read_messages(item: Item, messages: Any) -> str | None:
    """Give the assistant's last turn, which is held back."""
    turns = list(as_turns(messages.tolist() if isinstance(messages, np.ndarray) else as_list(messages)))
    held_back = turns.pop()[1] if turns and turns[-1][0] == "assistant" else None
    item.turns = turns
    item.text = turns[-1][1] if turns else ""
    return held_back


def _read_choices(item: Item, values: Mapping[str, Any]) -> None:
    columns = item.columns
    fields = columns.option_fields
    if columns.words:
        listed = set(LISTED_LABEL.findall(item.text))
        own_words = [word for word in columns.words if word.strip() in listed]
        is_lettered = len(own_words) > 1 and all(len(word.strip()) == 1 for word in columns.words)
        item.choices = own_words if is_lettered else list(columns.words)
        return
    if not fields:
        return
    labels: Sequence[Any] = []
    cell = [value_of(column, values) for column in fields] if len(fields) > 1 else value_of(fields[0], values)
    while len(fields) > 1 and cell and is_missing(cell[-1]):
        if isinstance(cell.pop(), float):
            item.notes.append("end in an option that is NaN, which pandas also makes of 'None' and 'NA'")
    if isinstance(cell, Mapping):
        cell, labels = _from_mapping(item, cell)
    cell = cell.tolist() if isinstance(cell, np.ndarray) else as_list(cell)
    if cell and all(isinstance(choice, Mapping) and "text" in choice for choice in cell):
        labels = [choice.get("label", "") for choice in cell]
        cell = [choice["text"] for choice in cell]
    if not 2 <= len(cell) <= MAX_OPTIONS:
        raise BadRow(f"it has {len(cell)} option(s), but needs from 2 to {MAX_OPTIONS}")
    item.choices = [as_text(choice, f"option {number}") for number, choice in enumerate(cell, 1)]
    if blank := [number for number, choice in enumerate(item.choices, 1) if not choice.strip()]:
        raise BadRow(f"its option {blank[0]} is empty")
    own_labels = [str(label).strip() for label in labels[: len(cell)]]
    item.labels = own_labels if len(set(own_labels) - {""}) == len(cell) else []


def carry_labels(choices: Sequence[str]) -> bool:
    """Whether choices begin with their own labels, A, B, C, …, in order."""
    matches = [CARRIED_LABEL.match(choice) for choice in choices]
    return bool(choices) and tuple(match and match[1].upper() for match in matches) == letters(len(choices))


def strip_labels(item: Item) -> None:
    """Take from the choices the labels that they carry. An answer may be typed with its label or without."""
    item.choices = [CARRIED_LABEL.sub("", choice, 1) for choice in item.choices]
    if item.answer is not None:
        item.readings = readings(item.answer, item.choices, item.labels) | item.readings


def _read_answer(item: Item, answer: Any, table: Table) -> None:
    columns = item.columns
    class_names = table.class_names.get(columns.answer_name)
    if is_missing(answer) or (class_names and answer == -1):
        return
    item.answer = as_text(bool(answer) if isinstance(answer, np.bool_) else answer, "answer")
    if not item.choices:
        return
    named_options = [column.strip().lower() if isinstance(column, str) else column for column in columns.option_fields]
    if len(named_options) > 1 and columns.answer_name in named_options:
        item.index = named_options.index(columns.answer_name)
    elif class_names and (columns.words or columns.options):
        item.answer = str(_named(table, columns.answer_name, answer))
    elif columns.from_zero and (not isinstance(answer, str) or columns.answer_name == "answer_index"):
        if not 0 <= as_index(answer) < len(item.choices):
            raise BadRow(f"the answer {answer!r} is no index from 0 of its {len(item.choices)} options")
        item.index = as_index(answer)
    item.readings = readings(item.answer, item.choices, item.labels)
    if "text" not in item.readings and bare(item.answer) in ("true", "false"):
        words = TRUTH[bare(item.answer) == "true"]
        places = [place for place, choice in enumerate(item.choices) if bare(choice) in words]
        if len(places) == 1:
            item.readings["text"] = places[0]
    if class_names and (columns.words or columns.options):  # a name that looks like a number is still a name
        item.readings = {name: place for name, place in item.readings.items() if name == "text"}


def require_agreement(item: Item) -> None:
    """Refuse a row whose other columns of answers mean another option."""
    for name, text in item.second_answers.items():
        meant = readings(text, item.choices, item.labels)
        places = {meant.get("index0")} if name == "answer_index" else set(meant.values())
        is_same_text = item.index is not None and item.choices[item.index].strip() == text.strip()
        if item.index is not None and places and item.index not in places and not is_same_text:
            raise BadRow(f"its answer is {item.answer!r}, but its {name} is {text!r}; choose one with answer=")


def _from_mapping(item: Item, cell: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """Options as {text: […], label: […]}, as {option: 0 or 1}, or as {label: option}."""
    if "text" in cell and not isinstance(cell["text"], str | int | float):
        return cell["text"], list(cell.get("label", ()))
    if set(cell) == {"choices", "labels"}:
        texts = list(cell["choices"])
        marks = list(cell["labels"])
    else:
        cell = {key: value for key, value in cell.items() if value is not None}  # Arrow fills in other rows' keys
        texts = list(cell)
        marks = list(cell.values())
    if not all(isinstance(mark, int | float | np.number) and mark in (0, 1) for mark in marks):
        return marks, texts
    if sum(marks) != 1:
        raise BadRow(f"{sum(marks):.0f} of its options are marked correct, but one must be")
    item.index = marks.index(1)
    return texts, []
