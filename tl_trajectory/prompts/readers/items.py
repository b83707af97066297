"""Taking a row apart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..turns import Tool, Turn, as_turns
from .answers import readings
from .columns import Columns
from .faults import BadRow
from .fields import Field, as_index, as_list, as_metadata, as_text, is_missing, parsed, value_of
from .options import read_options
from .rows import Row, Table, Values


@dataclass
class Item:
    """A row whose parts are known.

    Attributes:
        choices: The options' texts; where they are sets, their names, and `sets` has their members.
        labels: Those that the row itself gives its choices.
        answer: As typed. `readings` says what it would mean in each format, and `index` is set once it is understood.
        second_answers: What further columns say.
        turns: Of a conversation, without a last one of the assistant's.
        context: By answer text, what precedes the choices, if the layout has its own wording.
        subject: Where in the text the row's subject stands, if it does.
    """

    place: str
    columns: Columns
    text: str = ""
    passage: str = ""
    choices: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    sets: list[list[str | int]] = field(default_factory=list)
    ending: str = ""
    meta: dict[str, Any] = field(default_factory=dict)
    id: str | None = None
    answer: str | None = None
    readings: dict[str, int] = field(default_factory=dict)
    index: int | None = None
    second_answers: dict[str, str] = field(default_factory=dict)
    turns: Sequence[Turn] = ()
    tools: Sequence[Tool] = ()
    context: str | None = None
    subject: tuple[int, int] | None = None
    paired_text: str | None = None
    notes: list[str] = field(default_factory=list)


def item_of(row: Row, columns: Columns, table: Table, asked: set[str]) -> Item:
    """What is not used becomes metadata. `asked` gains the columns that were looked at, also by functions."""
    if row.fault:
        raise BadRow(row.fault)
    values = Values(row.values, asked)
    item = Item(row.place, columns)
    held_back = _read_text(item, values)
    item.id = (_optional_text(columns.id, values, "id") or "").strip() or None
    read_options(item, values)
    if columns.answer is None:
        _read_answer(item, held_back, table)
    elif (place := columns.place_of_answer(item.choices if item.sets else ())) is not None:
        item.index = place if place < len(item.choices) else None
    else:
        _read_answer(item, value_of(columns.answer, values), table)
    for name in columns.second_answers:
        if text := _optional_text(name, values, name):
            item.second_answers[name] = text
    used = columns.used(values.keys()) | {"answer_index"}.intersection(columns.second_answers)
    unused = {name: _named(table, name, value) for name, value in values.items() if name not in used}
    item.meta = {**table.meta, **unused}
    return item


def _read_text(item: Item, values: Values) -> str | None:
    """Read all that the model is fed. Give the assistant's last turn, which is held back."""
    columns = item.columns
    held_back = None
    if columns.messages is not None:
        turns = list(as_turns(as_list(value_of(columns.messages, values), "messages")))
        held_back = turns.pop()[1] if turns and turns[-1][0] == "assistant" else None
        item.turns = turns
        item.text = turns[-1][1] if turns else ""
    elif columns.text is not None:
        item.text = as_text(value_of(columns.text, values), "text")
        item.subject = _subject_span(item.text, dict(values))
    if not item.text.strip() and (columns.text or columns.messages):
        raise BadRow("its text is empty")
    if columns.tools is not None and not is_missing(tools := value_of(columns.tools, values)):
        item.tools = [parsed(tool) for tool in as_list(tools, "tools")]
    item.passage = _optional_text(columns.passage, values, "passage") or ""
    if columns.context is not None:
        item.context = as_text(value_of(columns.context, values), "context")
    if columns.ending is not None:
        item.ending = as_text(value_of(columns.ending, values), "ending")
        if not item.ending.strip():
            raise BadRow("its ending is empty")
    if columns.paired_with is not None:
        item.paired_text = as_text(value_of(columns.paired_with, values), "paired text")
    return held_back


def _subject_span(text: str, values: dict[str, Any]) -> tuple[int, int] | None:
    """Tables of facts name the subject of each. It stands at their template's ``{}``, or else where it first occurs."""
    rewrite = values.get("requested_rewrite")
    fact = rewrite if isinstance(rewrite, dict) else values
    subject = fact.get("subject")
    if not isinstance(subject, str) or not (subject := subject.strip()) or subject not in text:
        return None
    start = str(fact.get("template", fact.get("prompt"))).find("{}")
    if start >= 0 and text.startswith(subject, start):
        return start, start + len(subject)
    found = re.search(rf"(?<!\w){re.escape(subject)}(?!\w)", text, re.ASCII)
    return found.span() if found else None


def _optional_text(column: Field | None, values: Values, what: str) -> str | None:
    value = None if column is None else value_of(column, values)
    return None if is_missing(value) else as_text(value, what)


def _named(table: Table, column: str, value: object) -> object:
    names = table.class_names.get(column, ())
    return names[as_index(value)] if 0 <= as_index(value) < len(names) else as_metadata(value)


def _read_answer(item: Item, cell: object, table: Table) -> None:
    columns = item.columns
    class_names = table.class_names.get(columns.answer_name)
    answer = _only_answer(cell, item)
    if is_missing(answer) or (class_names and answer == -1):
        return
    item.answer = as_text(answer, "answer")
    if not item.choices:
        return
    is_class_name = class_names and (columns.words or columns.options)
    if is_class_name:
        item.answer = str(_named(table, columns.answer_name, answer))
    elif columns.from_zero and (not isinstance(answer, str) or columns.answer_name == "answer_index"):
        if not 0 <= as_index(answer) < len(item.choices):
            raise BadRow(f"the answer {answer!r} is no index from 0 of its {len(item.choices)} options")
        item.index = as_index(answer)
    item.readings = readings(item.answer, item.choices, item.labels)
    if is_class_name:  # a name that looks like a number is still a name
        item.readings = {name: place for name, place in item.readings.items() if name == "text"}


def _only_answer(cell: Any, item: Item) -> object:
    """The item of a list of one. In a text file, an open answer or an option may itself look like a list."""
    if isinstance(cell, str) and (cell in item.choices or not (item.choices or item.columns.has_listed_answers)):
        return cell
    answers = parsed(cell)
    if not isinstance(answers, list | tuple):
        return cell
    if len(answers) > 1:
        remedy = "A prompt has one, so choose it with a function as answer="
        raise BadRow(f"it has {len(answers)} answers, {answers!r:.60}", remedy)
    return answers[0] if answers else None


def require_agreement(item: Item) -> None:
    """Refuse a row whose other columns of answers mean another option."""
    for name, text in item.second_answers.items():
        meant = readings(text, item.choices, item.labels)
        places = {meant.get("index0")} if name == "answer_index" else set(meant.values())
        is_same_text = item.index is not None and item.choices[item.index].strip() == text.strip()
        if item.index is not None and places and item.index not in places and not is_same_text:
            raise BadRow(f"its answer is {item.answer!r}, but its {name} is {text!r}", "Choose one with answer=")
