"""Splitting a result's prompts by metadata fields or by any labelling."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import TrajectoryError, listing
from ..results.schema import Array, Result, objects
from ..results.selection import require_distinct
from ..results.setups import require_one_setup

By = str | xr.DataArray | Sequence[str | xr.DataArray] | None


def field_values(result: Result, field: str | xr.DataArray) -> Array:
    """One value for each prompt, from a field's name or from an array over `prompt`."""
    ids = result["prompt"].values
    if isinstance(field, xr.DataArray):
        if field.dims != ("prompt",) or "prompt" not in field.coords:
            raise TrajectoryError(f"A labelling must run over the prompt ids alone, but this one has {field.dims}.")
        require_distinct(field)
        rows = field.indexes["prompt"].get_indexer(ids)
        if (rows < 0).any():
            raise TrajectoryError(f"The labelling lacks the prompts {listing(ids[rows < 0])}.")
        values = field.values[rows]
        field = str(field.name)
    else:
        variables = result.variables if isinstance(result, xr.Dataset) else result.coords
        fields = [name for name in variables if variables[name].dims == ("prompt",)]
        name = next((name for name in (field, f"meta_{field}", str(field).lower()) if name in fields), None)
        if name is None:
            if isinstance(result, xr.DataArray):
                raise TrajectoryError(f"An array holds no metadata. Pass the run's field itself: by=run[{field!r}].")
            known = listing(result.attrs.get("metadata", fields), 20)
            raise TrajectoryError(
                f"There is no field {field!r} with one value a prompt. The metadata fields are: {known}."
            )
        values = result[name].values
    if (missing := pd.isna(values)).any():
        raise TrajectoryError(
            f"The field {field!r} is missing for {listing(ids[missing])}. Select the others with .sel."
        )
    return values


@dataclass(frozen=True)
class Groups:
    """A split of the prompts.

    Attributes:
        index: Each prompt's group.
        names: Each group's name: its value, or its values joined by `` / ``.
        fields: For each field, its value in each group.
    """

    index: Array
    names: Array
    fields: dict[str, Array]

    @classmethod
    def of(cls, result: Result, by: By) -> "Groups":
        """Groups in sorted order; without `by`, the one group ``"all"``."""
        require_distinct(result)
        if isinstance(by, Mapping):
            raise TrajectoryError("by= takes fields to group by. To choose prompts by their values, use .sel.")
        labellings = [by] if isinstance(by, str | xr.DataArray) else list(by if by is not None else ())
        if not labellings:
            return cls(np.zeros(result.sizes["prompt"], int), objects(["all"]), {})
        names = [field if isinstance(field, str) else str(field.name or "label") for field in labellings]
        keys = list(zip(*(field_values(result, field).tolist() for field in labellings), strict=True))
        try:
            distinct = sorted(set(keys), key=lambda key: [(isinstance(value, str), value) for value in key])
        except TypeError:
            raise TrajectoryError(f"The values of {listing(names)} are not all strings or numbers.") from None
        place = {key: i for i, key in enumerate(distinct)}
        labels = objects(key[0] if len(key) == 1 else " / ".join(map(str, key)) for key in distinct)
        fields = {name: objects(key[i] for key in distinct) for i, name in enumerate(names)}
        return cls(np.array([place[key] for key in keys]), labels, fields)

    @classmethod
    def to_pool(cls, result: Result, by: By) -> "Groups":
        """The groups, once each is known to come from one model under one set of edits."""
        groups = cls.of(result, by)
        require_one_setup(result, groups.index)
        return groups

    @property
    def sizes(self) -> Array:
        return np.bincount(self.index, minlength=len(self.names))

    def members(self) -> list[Array]:
        """Each group's rows."""
        return np.split(np.argsort(self.index, kind="stable"), np.cumsum(self.sizes)[:-1])

    def coords(self, taken: Collection[object] = ()) -> dict[str, Any]:
        """The `group` coordinate, and one for each field."""
        coords: dict[str, Any] = {"group": self.names}
        for name, values in self.fields.items():
            is_taken = name in taken or name == "group"
            coords[f"meta_{name}" if is_taken else name] = ("group", values)
        return coords
