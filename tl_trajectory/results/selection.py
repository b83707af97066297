"""Checks that a result still means what it says after the user has selected from it, or joined it to others."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import TrajectoryError, listing
from .record import Record
from .schema import Array, Result
from .setups import AnyResult
from .variables import OTHER_REMEDIES, VARIABLES, Variable


def conditions_of(value: object) -> dict[Any, Any] | None:
    """Results by their names, if that is what was given."""
    if not isinstance(value, Mapping) or isinstance(value, xr.Dataset):
        return None
    if not value:
        raise TrajectoryError('There are no conditions. Name each result, as in {"plain": a, "hint": b}.')
    return dict(value)


def require(result: xr.Dataset, *names: str, kind: str = "run") -> xr.Dataset:
    """Check that a result is whole and has these variables; restore a run's dropped `prompt` dimension."""
    actual = result.attrs.get("kind") if isinstance(result, xr.Dataset) else type(result).__name__
    if actual != kind:
        raise TrajectoryError(
            f"Expected a result of kind {kind!r}, but got {actual or 'a Dataset without provenance'}."
        )
    for name in names:
        if name not in result.variables:
            remedy = VARIABLES.get(name, Variable(remedy=OTHER_REMEDIES.get(name, ""))).remedy
            raise TrajectoryError(f"This {kind} has no {name!r}. {remedy}".strip())
    if kind != "run":
        return result
    if not np.array_equal(result["layer"].values, np.arange(result.attrs["n_layers"])):
        raise TrajectoryError("This run lacks some of its layers. Analyse the whole run, and select layers afterwards.")
    traced_sizes = Record(result).sizes
    whole_dims = filter(None, (VARIABLES[name].needs_all for name in names if name in VARIABLES))
    for dim in whole_dims:
        if result.sizes.get(dim, 0) < traced_sizes.get(dim, 1):
            raise TrajectoryError(
                f"This run lacks some of its {dim!r} dimension. Analyse it whole, and select afterwards."
            )
    return _with_its_options(with_prompt_dimension(result).transpose("prompt", "layer", ...))


def with_prompt_dimension(result: AnyResult) -> AnyResult:
    """The result with `prompt` as its first dimension, also if one prompt was selected.

    The prompts that `.where` has blanked are left out.
    """
    if "prompt" not in result.coords:
        raise TrajectoryError("This result has lost its prompts. Select from it with .sel or .isel, which keep them.")
    whole = result if "prompt" in result.dims else result.expand_dims("prompt")
    if (is_blank := _blank_rows(whole)).any():
        whole = whole.isel(prompt=~is_blank)
    if whole.sizes["prompt"] == 0:
        raise TrajectoryError("This result has no prompts.")
    return whole.transpose("prompt", ...)  # type: ignore[return-value]


def _blank_rows(result: Result) -> Array:
    if isinstance(result, xr.DataArray):
        is_blank: Array = result.isnull().all(set(result.dims) - {"prompt"}).values
        return is_blank
    columns = [values.values for values in result.data_vars.values() if values.dims == ("prompt",)]
    is_blank = np.full(result.sizes["prompt"], bool(columns))
    for values in columns:
        is_blank[is_blank] = pd.isna(values[is_blank])
    return is_blank


def _with_its_options(run: xr.Dataset) -> xr.Dataset:
    """Mend the ranks of runs with different options that were joined, and refuse a selection of options."""
    if "option_rank" not in run:
        return run
    refusal = TrajectoryError("This run lacks some of its prompts' options. Select prompts, not options.")
    if "option" not in run.dims:
        raise refusal
    if run["option_rank"].dtype.kind == "f":
        run = run.assign(option_rank=run["option_rank"].fillna(-1).astype(np.int16))
    lost = Record(run).option_tokens.keys() - set(run["option"].values)
    if not lost:
        return run
    rank = run["option_rank"].values
    has_gap = (rank.max(1, initial=-1) + 1 != (rank >= 0).sum(1)).any()
    named = {label for name in ("answer", "prediction", "competitor") if name in run for label in run[name].values.flat}
    if has_gap or lost & named:
        raise refusal
    return run


def require_distinct(result: Result) -> None:
    """Refuse a prompt that is there twice, since statistics would take it for two independent ones."""
    ids = pd.Index(result["prompt"].values)
    if ids.has_duplicates:
        raise TrajectoryError(
            f"These prompt ids repeat: {listing(ids[ids.duplicated()].unique())}. To set runs of the same prompts "
            "side by side, use compare, or give summary a list of them."
        )
