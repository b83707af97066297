"""The package's error and warning, and the argument checks that raise them."""

import inspect
import math
import numbers
import os
import traceback
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from pathlib import Path


class TrajectoryError(Exception):
    """A fault that the user can mend. The message names the item, the rule and the remedy."""


class TrajectoryWarning(UserWarning):
    """A result is correct but easy to misread, or something was left out on request."""


# A list for each result that is being made, from the outermost call inward.
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("collectors", default=())


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Gives a list, to which all that is warned of within is added."""
    said: list[str] = []
    token = _collectors.set((*_collectors.get(), said))
    try:
        yield said
    finally:
        _collectors.reset(token)


def collected() -> list[str]:
    """What has been warned of so far in the result that is being made."""
    return list(_collectors.get()[-1]) if _collectors.get() else []


def warn(message: str) -> None:
    """Warn of something that bears on the numbers. It becomes one of the doubts of the result that is being made."""
    for said in _collectors.get():
        if message not in said:
            said.append(message)
    notify(message)


def notify(message: str) -> None:
    """Issue a `TrajectoryWarning` at the user's line, once in each of their calls. No result keeps it."""
    package = str(Path(__file__).parent) + os.sep
    stack = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    depth = max(number for number, frame in enumerate(stack) if frame.f_code.co_filename.startswith(package))
    # The outermost of our frames lives just as long as the call, so it keeps what has been said.
    said = stack[depth].f_locals.setdefault("warnings given", set())
    if message not in said:
        said.add(message)
        warnings.warn(message, TrajectoryWarning, stacklevel=depth + 2)


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join the first few items for a message."""
    shown = [str(item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (", …" if len(shown) > most else "") or "none"


def check_choice(name: str, value: object, allowed: Collection[object]) -> None:
    """Refuse an argument that is not one of the allowed values."""
    if not any(value == option for option in allowed):
        raise TrajectoryError(f"{name}={value!r} is not known. Use one of {listing(map(repr, allowed), 20)}.")


def is_integer(value: object) -> bool:
    """Whether the value is a Python or NumPy integer, and not a truth value."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_count(name: str, value: int | None, least: int = 1, optional: bool = False) -> None:
    """Refuse a count that is no integer of at least `least`. One that is `optional` may be None."""
    if not (optional if value is None else is_integer(value) and value >= least):
        raise TrajectoryError(f"{name}={value!r} must be a whole number of at least {least}.")


def check_seed(seed: int) -> None:
    """Refuse a seed that a result could not store, and None, with which it could not be made again."""
    if not (is_integer(seed) and 0 <= seed < 2**63):
        raise TrajectoryError(f"seed={seed!r} must be a whole number from 0 to 2**63 - 1.")


def check_number(name: str, value: object, above: float = -math.inf) -> None:
    """Refuse anything but a finite number beyond a bound."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not above < float(value) < math.inf:
        bound = f" above {above:g}" if math.isfinite(above) else ""
        raise TrajectoryError(f"{name}={value!r} must be a finite number{bound}.")


def check_text(name: str, value: object) -> None:
    """Refuse a name that is given but is no single text."""
    if not isinstance(value, str | None):
        raise TrajectoryError(f"{name}={value!r} must be one name, as a text.")


def check_tokenizer(tokenizer: object) -> None:
    """Refuse anything but a loaded tokenizer or None."""
    if tokenizer is not None and not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise TrajectoryError(f"tokenizer= takes a tokenizer. Pass AutoTokenizer.from_pretrained({str(tokenizer)!r}).")


def check_flags(**flags: object) -> None:
    """Refuse anything but a truth value or None, since a text such as "false" would count as true."""
    for name, value in flags.items():
        if isinstance(value, str) or not (value is None or any(value == allowed for allowed in (True, False))):
            raise TrajectoryError(f"{name}={value!r} must be True or False.")


def check_arguments(name: str, function: Callable[..., object], *arguments: str) -> None:
    """Refuse a function that cannot be called with so many arguments."""
    try:
        with suppress(ValueError):  # a built-in may have no signature
            inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise TrajectoryError(f"{name}= is called as function({', '.join(arguments)}), which fails: {error}.") from None


def refuse_mapping(name: str, value: object, wanted: str) -> None:
    """Refuse a dictionary where a list is expected, since only its keys would be read."""
    if isinstance(value, Mapping):
        raise TrajectoryError(f"{name}= takes {wanted}, not a dictionary, whose values would be ignored.")
