"""The options of one row, in any of the forms in which they are published."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import is_integer
from ..checks import MAX_OPTIONS
from ..template import letters
from .faults import BadRow
from .fields import as_list, as_text, is_missing, parsed, value_of
from .rows import Values

if TYPE_CHECKING:
    from .items import Item

CARRIED_LABEL = re.compile(r"\s*\(?([A-Za-z]{1,2})(?:\)\s*|[.:]\s+)(?=\S)")
LISTED_LABEL = re.compile(r"^\s*\(?([A-Z])[).:] ", re.MULTILINE)


def read_options(item: "Item", values: Values) -> None:
    """Give an item that has its text its choices, their labels or sets, and any that is marked as correct."""
    columns = item.columns
    if columns.words:
        listed = set(LISTED_LABEL.findall(item.text))
        own_words = [word for word in columns.words if word.strip() in listed]
        is_lettered = len(own_words) > 1 and all(len(word.strip()) == 1 for word in columns.words)
        item.choices = own_words if is_lettered else list(columns.words)
    if columns.words or not columns.option_fields:
        return
    cells, labels = _cells(item, values)
    if not 2 <= len(cells) <= MAX_OPTIONS:
        raise BadRow(f"it has {len(cells)} option(s), but needs from 2 to {MAX_OPTIONS}")
    if columns.options and columns.score_by != "texts":
        members = [_members(cell) for cell in cells]
        is_named = bool(columns.set_names or (labels and all(map(_is_list, cells))))
        if is_named or any(len(own) != 1 for own in members):
            item.choices = [str(label) for label in labels or columns.option_names(len(cells))]
            item.sets = [_as_set(own, name) for own, name in zip(members, item.choices, strict=True)]
            return
        cells = [own[0] for own in members]
    item.choices = [as_text(cell, f"option {number}") for number, cell in enumerate(cells, 1)]
    if blank := [number for number, choice in enumerate(item.choices, 1) if not choice.strip()]:
        raise BadRow(f"its option {blank[0]} is empty")
    own_labels = [str(label).strip() for label in labels[: len(cells)]]
    item.labels = own_labels if len(set(own_labels) - {""}) == len(cells) else []


def _cells(item: "Item", values: Values) -> tuple[list[Any], list[Any]]:
    """What stands for each option, and any labels."""
    cells = [value_of(column, values) for column in item.columns.option_fields]
    if len(cells) > 1:
        while cells and is_missing(cells[-1]):
            if isinstance(cells.pop(), float):
                item.notes.append("end in an option that is NaN, which pandas also makes of 'None' and 'NA'")
        return cells, []
    cell = parsed(cells[0])
    labels: list[Any] = []
    if isinstance(cell, Mapping):
        cell, labels = _from_mapping(cell, item)
    cells = as_list(cell, "options")
    if cells and all(isinstance(choice, Mapping) and "text" in choice for choice in cells):
        return [choice["text"] for choice in cells], [choice.get("label", "") for choice in cells]
    return cells, labels


def _from_mapping(cell: Mapping[str, Any], item: "Item") -> tuple[Any, list[Any]]:
    """Options as {text: […], label: […]}, as {option: 0 or 1}, as {label: option} or as {name: words}."""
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
        raise BadRow(f"{sum(marks):.0f} of its options are marked correct", "A prompt has one answer, so mark one")
    item.index = marks.index(1)
    return texts, []


def _is_list(cell: object) -> bool:
    return isinstance(cell, list | tuple | range | set | frozenset | np.ndarray)


def _members(cell: Any) -> list[Any]:
    if isinstance(cell, str) and isinstance(listed := parsed(cell), list) and listed:
        return listed
    if isinstance(cell, set | frozenset):  # whose order changes from one process to the next
        return sorted(cell, key=str)
    return list(cell) if _is_list(cell) else [cell]


def _as_set(members: Sequence[Any], name: str) -> list[str | int]:
    if not members:
        raise BadRow(f"its set {name!r} is empty")
    return [int(member) if is_integer(member) else as_text(member, f"word in {name!r}") for member in members]


def carry_labels(choices: Sequence[str]) -> bool:
    """Whether choices begin with their own labels, A, B, C, …, in order."""
    matches = [CARRIED_LABEL.match(choice) for choice in choices]
    return bool(choices) and tuple(match and match[1].upper() for match in matches) == letters(len(choices))
