"""Getting a value out of a row, in any of the ways that a user may name it."""

import ast
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from ...errors import listing
from .answers import bare
from .faults import BadRow
from .rows import LostCell, Number, field_name

# A column, a nested field such as "a.b", a text with "{column}" in it, or a function of the row.
Field = str | Callable[[Mapping[str, Any]], Any]
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def columns_in(field: Field, names: Collection[str]) -> list[str]:
    """The columns that a field reads, whether or not they are among `names`."""
    if callable(field):
        return []
    paths = [field] if field_name(field) in names else PLACEHOLDER.findall(field) or [field]
    return [name if name in names else name.split(".")[0] for name in map(field_name, paths)]


def value_of(field: Field, values: Mapping[str, Any]) -> Any:
    """A field's value in one row; None where the row lacks it. A row's own text is never searched for braces."""
    if callable(field):
        try:
            return field(values)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            message = f"a function of the row raised {error!r}; its columns are {listing(values, 20)}"
            raise BadRow(message, "Mend the function or the row") from error
    if field_name(field) in values or not PLACEHOLDER.search(field):
        return _nested(field_name(field), values)
    return PLACEHOLDER.sub(lambda match: as_text(_nested(field_name(match[1]), values), match[1]), field)


def _nested(path: str, values: Mapping[str, Any]) -> Any:
    if path in values:
        return values[path]
    column, *steps = path.split(".")
    value = values.get(column)
    for step in steps:
        value = parsed(value)
        if isinstance(value, Mapping):
            value = next((inner for name, inner in value.items() if field_name(name) == step), None)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def parsed(value: Any) -> Any:
    """An array as a list, and a list or dictionary that a cell holds as JSON or as Python prints it. All else stays."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value, parse_float=Number.parse)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return ast.literal_eval(value.strip())
    return value


def as_list(value: Any, what: str = "options") -> list[Any]:
    """The items of a cell that must hold a list."""
    listed = parsed(value)
    if not isinstance(listed, list | tuple):
        raise BadRow(f"its {what} are {value!r:.60}, which is no list", "Mend the row, split the cell with a function")
    return list(listed)


def is_missing(value: object) -> bool:
    """Whether a cell is null, NaN or blank."""
    return (
        value is None
        or (isinstance(value, float) and math.isnan(value))
        or (isinstance(value, str) and not value.strip())
    )


def as_index(value: object) -> int:
    """A whole number from 0; -1 for anything else."""
    text = bare(value)
    return int(text) if text.isdecimal() and not str(value).startswith("-") else -1


def as_text(value: object, what: str) -> str:
    """A cell as it was typed. A list of one is its item."""
    if isinstance(value, list | tuple | np.ndarray) and len(value) == 1 and not isinstance(value[0], Mapping):
        value = value[0]
    if not isinstance(value, str) and is_missing(value):
        hint = "" if value is None else " (pandas reads 'None' and 'NA' so, unless keep_default_na=False)"
        raise BadRow(f"its {what} is missing{hint}")
    if not isinstance(value, str | int | float | np.number | np.bool_):
        remedy = "Name a part of it, such as 'column.0', give a conversation as messages= and sets of words as options="
        raise BadRow(f"its {what} is a {type(value).__name__}, not text", remedy)
    return value.text if isinstance(value, Number) else str(value)


def as_metadata(value: object) -> object:
    """A metadata value that can be saved."""
    value = value.value if isinstance(value, LostCell) else value
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {key: as_metadata(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_metadata(item) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    # Stray space around a label would make a group of its own.
    return value if value is None or isinstance(value, int) else str(value).strip()
