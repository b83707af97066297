"""The declaration of a kind of result."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

Dims = tuple[str, ...]
Phrase = str | Callable[[Any], str]  # the same for all results of a kind, or a function of the result


@dataclass(frozen=True)
class Kind:
    """All that storage, `summary`, the report and the command line need to know of one kind of result.

    Any module of `analysis` may declare one, at its top level. Its figures are declared in `plot/gallery.py`.

    Attributes:
        name: What the result's ``attrs["kind"]`` says.
        rows: The dimensions of the rows of its headline table, of which a result may lack some.
        ranked_by: The variable by which that table is sorted, if any.
        details: Those of each further table.
        title: That of its part of a report; by default its name.
        method: What was done, for a reader who lacks the manual.
        tell: Gives its findings in sentences, from the restated result and the `Account` in which it cites them.
        variables: Its own variables and dimensions, whose names a metadata field cannot take.
        statistics: Adds all that follows from the values for each prompt. It runs again on a selection.
        caveat: What must be known to read its table rightly, if anything.
        effects: Variables over `prompt` and its cells, beside their `mean_`. The first that is there ranks the cells.
        check: Refuses a selection that the result cannot follow.
        over: For a dimension besides `prompt`, the variables of it that `statistics` reads.
        evidence: Variables over `prompt` that are recomputed and compared before a folder is resumed.
        decided: More of those, which a tie or rounding can move far, and so are compared only in 32 bits or more.
    """

    name: str
    rows: Dims = ()
    ranked_by: str = ""
    details: tuple[Dims, ...] = ()
    title: Phrase = ""
    method: Phrase = ""
    tell: Callable[[Any, Any], Iterable[str]] = lambda result, account: ()
    variables: tuple[str, ...] = ()
    statistics: Callable[[Any], xr.Dataset] | None = None
    caveat: Callable[[Any], str] = lambda result: ""
    effects: tuple[str, ...] = ()
    check: Callable[[Any], None] = lambda result: None
    over: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    evidence: tuple[str, ...] = ()
    decided: tuple[str, ...] = ()


def with_intervals(names: Iterable[str]) -> tuple[str, ...]:
    """Each name, and those of its interval's ends."""
    return tuple(name + end for name in names for end in ("", "_low", "_high"))
