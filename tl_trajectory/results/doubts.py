"""The one path by which a warning reaches a result's ``attrs["doubts"]``, and so its summary and its report.

What a result's statistics doubt is found again for any selection of its prompts. All else that was warned of while it
was made is lasting: it stays with a selection, and passes to the results that are derived from it.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import xarray as xr

from ..errors import collecting
from .record import Record
from .setups import AnyResult

Arguments = ParamSpec("Arguments")
Made = TypeVar("Made")


def lasting_doubts(attrs: Mapping[str, Any]) -> list[str]:
    """With those of the result's lens, of what was carried over from other weights, and of a comparison's other run."""
    record = Record(attrs)
    of_after = lasting_doubts(record.after) if record.kind.endswith("comparison") else []
    doubts = [*record.lasting_doubts, *record.lens_doubts, record.transfer, *of_after]
    return [doubt for doubt in dict.fromkeys(doubts) if doubt]


def with_doubts(result: AnyResult, said: Iterable[str] = ()) -> AnyResult:
    """The result with all of its doubts listed. What was `said` and is not listed yet becomes lasting."""
    listed = Record(result).doubts
    lasting = [*Record(result).lasting_doubts, *(doubt for doubt in said if doubt not in listed)]
    by_name = {"lasting_doubts": lasting, "doubts": [*listed, *lasting_doubts(result.attrs), *lasting]}
    texts = {name: json.dumps(list(dict.fromkeys(own)), ensure_ascii=False) for name, own in by_name.items() if own}
    doubted: Any = result.assign_attrs(texts)
    return doubted


def keeps_doubts(function: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Put all that a function warns of into the result that it returns."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        with collecting() as said:
            made: Any = function(*args, **kwargs)
        return cast(Made, with_doubts(made, said) if isinstance(made, xr.Dataset | xr.DataArray) else made)

    return call
