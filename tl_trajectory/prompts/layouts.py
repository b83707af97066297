"""Recognising which columns hold the text, the options and the answer."""

import ast
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import TrajectoryError, listing, warn
from .answers import bare, letter_index
from .prompt import MAX_OPTIONS
from .rows import BadRow, Formatted, Number, Row, Table, field_name

TEXT = ("question", "text", "prompt", "inputs", "input", "sentence", "query")
CHOICES = ("choices", "options", "target_scores", "mc1_targets")
ANSWER = ("answer", "answerkey", "answer_key", "correct_answer", "answer_index", "correct", "gold", "label", "target")
ID = ("id", "question_id")
OPTION_COLUMN = re.compile(r"(option|choice|answer|)_?([a-z]|\d+)")


@dataclass
class Item:
    """A row whose parts are known. `answer` is as typed, and `index` is set once it is understood."""

    place: str
    text: str
    choices: list[str]
    meta: dict[str, Any]
    id: str | None = None
    answer: str | None = None
    index: int | None = None
    open_answer: str | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Columns:
    """The columns of one table. `read_prompts` documents the fields; None asks for recognition."""

    text: str | None = None
    choices: str | Sequence[str] | None = None
    options: str | Sequence[str] | None = None
    answer: str | None = None
    id: str | None = None
    answer_format: str | None = None
    is_open: bool = False  # whether a row without options has its answer as a text
    from_zero: bool = False  # a published layout whose numeric answers are known to count from 0

    def recognised(self, rows: Sequence[Row], table: Table) -> "Columns":
        """These columns, with the open ones filled in from a table's rows."""
        names = dict.fromkeys(name for row in rows for name in row.values)
        if any(isinstance(inner := row.values.get("question"), Mapping) and "choices" in inner for row in rows):
            names["choices"] = None
        plain = {re.sub(r"[\s-]+", "_", name): name for name in names}

        def named(given: str) -> str:
            if field_name(given) not in names:
                raise TrajectoryError(f"{table.name} has no column {given!r}. Its columns are: {listing(names, 20)}.")
            return field_name(given)

        def present(candidates: Sequence[str]) -> list[str]:
            return [plain[name] for name in candidates if name in plain]

        options = named(self.options) if isinstance(self.options, str) else self.options
        choices: str | Sequence[str] | None = None
        if self.choices is not None:
            choices = named(self.choices) if isinstance(self.choices, str) else [named(name) for name in self.choices]
        elif options is None:
            choices = next(iter(present(CHOICES)), None) or _option_columns(plain)
        texts = [named(self.text)] if self.text else present(TEXT)
        if len(texts) != 1 and not (choices and texts[:1] == ["question"]):
            raise TrajectoryError(
                f"{table.name} has the columns {listing(names, 20)}. Say which is the text with text=."
            )
        answers = [named(self.answer)] if self.answer else present(ANSWER) if choices or options or self.is_open else []
        if self.is_open and not answers:
            raise TrajectoryError(f"{table.name} has no recognised column of answers. Pass answer=.")
        if self.answer and not (choices or options or self.is_open):
            raise TrajectoryError(
                f'{table.name} has no recognised options for the answer. Pass choices=, options= or score_by="open".'
            )
        if not (choices or options or self.text or self.is_open) and texts == ["question"] and present(ANSWER[:4]):
            warn(f"{table.name} has answers but no recognised options, so it is read as plain text. See choices=.")
        if choices and (context := present(("context", "passage", "article"))):
            warn(f"The column {context[0]!r} of {table.name} becomes metadata, and is not shown to the model.")
        answer = next(iter(answers), None)
        from_zero = set(names) == {"question", "subject", "choices", "answer"} or answer in (
            "answer_index",
            *table.class_names,
        )
        id = named(self.id) if self.id else next(iter(present(ID)), None)
        return Columns(
            texts[0],
            choices,
            options,
            answer,
            id,
            self.answer_format,
            self.is_open,
            from_zero and not self.answer_format,
        )

    def item(self, row: Row, table: Table) -> Item:
        """Take a row apart. What is not used becomes metadata."""
        if row.fault:
            raise BadRow(row.fault)
        values = dict(row.values)
        text = values.pop(str(self.text), None)
        if isinstance(text, Mapping) and "stem" in text:  # ARC as first published
            values |= {field_name(key): value for key, value in text.items()}
            text = values.pop("stem")
        item = Item(row.place, _text(text, "text"), [], {})
        if not item.text.strip():
            raise BadRow("its text is empty")
        labels = self._read_choices(item, values)
        if not _is_missing(id := values.pop(str(self.id), None)):
            item.id = _text(id, "id").strip()
        answer = values.pop(str(self.answer), None)
        if self.is_open and not item.choices:
            item.open_answer = None if _is_missing(answer) else _text(answer, "answer")
        elif not _is_missing(answer) and not (self.answer in table.class_names and answer == -1):
            self._read_answer(item, answer, labels, table)
            if not _is_missing(index := values.pop("answer_index", None)) and letter_index(answer) not in (
                None,
                _int(index),
            ):
                raise BadRow(f"its answer is {answer!r}, but its answer_index is {index!r}")
        names = table.class_names
        item.meta = {
            **table.meta,
            **{k: names[k][v] if k in names and _int(v) >= 0 else _plain(v) for k, v in values.items()},
        }
        return item

    def _read_choices(self, item: Item, values: dict[str, Any]) -> list[str]:
        """Fill in the item's choices, and return the labels that the row itself gives them."""
        column, labels = self.choices or self.options, list[Any]()
        given: Any
        if not column:
            return []
        if isinstance(column, str):
            given = values.pop(column, None)
        elif self.choices:
            given = [values.pop(name, None) for name in self.choices]
            while given and _is_missing(given[-1]):
                if isinstance(given.pop(), float):
                    item.notes.append("end in an option that is NaN, which pandas also makes of 'None' and 'NA'")
        else:
            given = list(column)
        if isinstance(given, Mapping):
            given, labels = _from_mapping(item, given)
        given = given.tolist() if isinstance(given, np.ndarray) else _listed(given)
        if given and all(isinstance(choice, Mapping) and "text" in choice for choice in given):
            given, labels = [choice["text"] for choice in given], [choice.get("label", "") for choice in given]
        if not 2 <= len(given) <= MAX_OPTIONS:
            raise BadRow(f"it has {len(given)} option(s), but needs from 2 to {MAX_OPTIONS}")
        item.choices = [_text(choice, f"option {i}") for i, choice in enumerate(given, 1)]
        if blank := [i for i, choice in enumerate(item.choices, 1) if not choice.strip()]:
            raise BadRow(f"its option {blank[0]} is empty")
        return [bare(label) for label in labels[: len(given)]]

    def _read_answer(self, item: Item, answer: Any, labels: list[str], table: Table) -> None:
        item.answer = _text(answer, "answer")
        if self.options and self.answer in table.class_names:
            item.answer = table.class_names[str(self.answer)][answer]
        elif self.from_zero and (not isinstance(answer, str) or self.answer == "answer_index"):
            if not 0 <= _int(answer) < len(item.choices):
                raise BadRow(f"the answer {answer!r} is no index from 0 of its {len(item.choices)} options")
            item.index = _int(answer)
        elif self.answer_format is None and bare(answer) in labels:
            item.index = labels.index(bare(answer))


def _option_columns(plain: Mapping[str, str]) -> list[str] | None:
    """Columns such as A, B, C or option_1, option_2, in order."""
    families: dict[str, dict[int, str]] = {}
    for name, original in plain.items():
        if (found := OPTION_COLUMN.fullmatch(name)) and (found[1] or found[2].isalpha()):
            families.setdefault(found[1], {})[int(found[2]) if found[2].isdecimal() else ord(found[2]) - 96] = original
    for columns in families.values():
        start = 0 if 0 in columns else 1
        n = next(i for i in range(len(columns) + 1) if start + i not in columns)
        if n >= 2:
            if len(columns) > n and start + n + 1 in columns:
                raise TrajectoryError(
                    f"The option columns {listing(columns.values())} have a gap. Name them with choices=."
                )
            return [columns[start + i] for i in range(n)]
    return None


def _from_mapping(item: Item, given: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """Options as {text: […], label: […]}, as {option: 0 or 1}, or as {label: option}."""
    if "text" in given and not isinstance(given["text"], str | int | float):
        return given["text"], list(given.get("label", ()))
    if set(given) == {"choices", "labels"}:
        texts, marks = list(given["choices"]), list(given["labels"])
    else:
        given = {key: value for key, value in given.items() if value is not None}  # Arrow fills in other rows' keys
        texts, marks = list(given), list(given.values())
    if not all(isinstance(mark, int | float | np.number) and mark in (0, 1) for mark in marks):
        return marks, texts
    if sum(marks) != 1:
        raise BadRow(f"{sum(marks):.0f} of its options are marked correct, but one must be")
    item.index = marks.index(1)
    return texts, []


def _listed(given: Any) -> list[Any]:
    """A list, also one that a CSV cell holds as JSON or as Python prints it."""
    if isinstance(given, str) and given.strip().startswith("["):
        try:
            given = json.loads(given, parse_float=Number.parse)
        except (ValueError, RecursionError):
            try:
                given = ast.literal_eval(given.strip())
            except (ValueError, SyntaxError, RecursionError, MemoryError):
                raise BadRow("its options are no valid list") from None
    if not isinstance(given, list | tuple):
        raise BadRow(f"its options are {given!r:.60}, which is no list")
    return list(given)


def _is_missing(value: Any) -> bool:
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, str) and not value.strip())
    )


def _int(value: Any) -> int:
    text = bare(value)
    return int(text) if text.isdecimal() and not str(value).startswith("-") else -1


def _text(value: Any, what: str) -> str:
    if isinstance(value, Formatted):
        raise BadRow(f"the spreadsheet made its {what} a date or a formatted number; format the column as text")
    if not isinstance(value, str) and _is_missing(value):
        hint = "" if value is None else " (pandas reads 'None' and 'NA' so, unless keep_default_na=False)"
        raise BadRow(f"its {what} is missing{hint}")
    if not isinstance(value, str | int | float | np.number):
        raise BadRow(f"its {what} is a {type(value).__name__}, not text")
    return value.text if isinstance(value, Number) else str(value)


def _plain(value: Any) -> Any:
    """A metadata value that can be saved."""
    value = value.value if isinstance(value, Formatted) else value
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    # Stray space around a label would make a group of its own.
    return value if value is None or isinstance(value, int) else str(value).strip()
