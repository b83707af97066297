"""Getting a value out of a row, in any of the ways that a user may name it."""

import ast
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from .answers import bare
from .rows import BadRow, Formatted, Number, field_name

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
            raise BadRow(f"reading one of its fields raised {error!r}") from error
    if field_name(field) in values or not PLACEHOLDER.search(field):
        return _nested(field_name(field), values)
    return PLACEHOLDER.sub(lambda match: as_text(_nested(field_name(match[1]), values), match[1]), field)


def _nested(path: str, values: Mapping[str, Any]) -> Any:
    if path in values:
        return values[path]
    value: Any = values
    for step in path.split("."):
        if isinstance(value, Mapping):
            value = next((inner for name, inner in value.items() if field_name(name) == step), None)
        elif isinstance(value, list | np.ndarray) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def as_list(value: Any) -> list[Any]:
    """A list, also one that a CSV cell holds as JSON or as Python prints it."""
    if isinstance(value, str) and value.strip().startswith("["):
        try:
            value = json.loads(value, parse_float=Number.parse)
        except (ValueError, RecursionError):
            try:
                value = ast.literal_eval(value.strip())
            except (ValueError, SyntaxError, RecursionError, MemoryError):
                raise BadRow("its options are no valid list") from None
    if not isinstance(value, list | tuple):
        raise BadRow(f"its options are {value!r:.60}, which is no list")
    return list(value)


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
    """A cell as it was typed."""
    if isinstance(value, Formatted):
        raise BadRow(f"the spreadsheet made its {what} a date or a formatted number; format the column as text")
    if not isinstance(value, str) and is_missing(value):
        hint = "" if value is None else " (pandas reads 'None' and 'NA' so, unless keep_default_na=False)"
        raise BadRow(f"its {what} is missing{hint}")
    if not isinstance(value, str | int | float | np.number):
        raise BadRow(f"its {what} is a {type(value).__name__}, not text")
    return value.text if isinstance(value, Number) else str(value)


def as_metadata(value: object) -> object:
    """A metadata value that can be saved."""
    value = value.value if isinstance(value, Formatted) else value
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {key: as_metadata(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_metadata(item) for item in value]
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    # Stray space around a label would make a group of its own.
    return value if value is None or isinstance(value, int) else str(value).strip()
