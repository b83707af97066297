"""Which model, edits and settings each prompt of a result was run under.

xarray keeps only the first result's attributes when it joins several. So every prompt carries a hash of them.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import TrajectoryError
from ..prompts.hashing import digest
from .provenance import differences
from .record import ROLES
from .schema import SETUP, Array, Result, objects, variable

AnyResult = TypeVar("AnyResult", bound=Result)

# The attribute that says which hash the attributes stand for. An array holds its hashes in a coordinate of this name.
OWN = "setup"

READ_AT = ", as "  # parts the prompts of a source from the layer, position or model at which they are read

_settings_by_hash: dict[str, dict[str, Any]] = {}  # of the results that were made or opened, to name what differs


def settings_of(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes on which each prompt's numbers depend."""
    settings = {name: value for name, value in attrs.items() if ROLES[name].is_setting}
    if "sources" in settings and not settings["sources"].startswith(("zeros", "mean", "array")):
        # The source prompts, like the prompts themselves, may differ between the parts of a study.
        settings["sources"] = "prompts" + settings["sources"].partition(READ_AT)[2]
    return settings


def _name(result: Result) -> str:
    return SETUP if isinstance(result, xr.Dataset) and OWN not in result.coords else OWN


def _hashes(result: Result) -> Array | None:
    held = result.variables if isinstance(result, xr.Dataset) else result.coords
    return np.atleast_1d(held[_name(result)].values) if _name(result) in held else None


def with_setup(result: AnyResult, source: Result | None = None) -> AnyResult:
    """The result with the hash of its settings on every prompt.

    Prompts that its `source` had joined from other setups keep hashes of their own.
    """
    settings = settings_of(result.attrs)
    own = digest(settings)
    _settings_by_hash[own] = settings
    hashes = objects([own] * result.sizes["prompt"])
    if source is not None and (earlier := _hashes(source)) is not None:
        is_joined = earlier != source.attrs.get(OWN)
        hashes[is_joined] = [digest(own, other) for other in earlier[is_joined]]
    column = {_name(result): variable(("prompt",), hashes)}
    marked: Any = result.assign_coords(column) if OWN in column else result.assign(column)
    return marked.assign_attrs({OWN: own})


def note_settings(result: xr.Dataset) -> None:
    """Remember what the hash of a result that was opened stands for."""
    if OWN in result.attrs:
        _settings_by_hash.setdefault(result.attrs[OWN], settings_of(result.attrs))


def is_described(result: Result) -> bool:
    """Whether the attributes are those under which all the prompts were run."""
    hashes = _hashes(result)
    return hashes is None or bool((pd.Series(hashes).dropna() == result.attrs.get(OWN)).all())


def require_one_setup(result: Result, group: Array | None = None) -> None:
    """Refuse to pool prompts from different models, edits or settings; with `group`, within any one group."""
    hashes = _hashes(result)
    if hashes is None:
        return
    by_group = pd.Series(hashes).groupby(np.zeros(len(hashes)) if group is None else group)
    for _, of_group in by_group:
        distinct = of_group.dropna().unique()
        if len(distinct) > 1:
            name = _name(result)
            raise TrajectoryError(
                "These prompts were joined from results with different models, edits or settings"
                f"{_what_differs(*distinct[:2])}, and the attributes describe only the first. Analyse each on its "
                f"own, or split them with by={name!r}. To pool them on purpose, use .drop_vars({name!r})."
            )


def _what_differs(first: str, second: str) -> str:
    if first not in _settings_by_hash or second not in _settings_by_hash:
        return ""
    one = _settings_by_hash[first]
    other = _settings_by_hash[second]
    return f" ({'; '.join(differences(one, other, sorted(one | other)))})"
