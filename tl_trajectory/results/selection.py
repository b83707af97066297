"""Checks that a result still means what it says after the user has selected from it, or joined it to others."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import TrajectoryError, listing
from ..prompts.hashing import digest
from .schema import REMEDIES, SETUP, Result, objects, with_variables

AnyResult = TypeVar("AnyResult", bound=Result)

# The attributes that say what was measured. xarray keeps those of the first result when it joins several.
DEFINING = """weights dtype stack lens competitor edits user_hooks
width method component layers tail floor differences over positions receivers answers target normalize
calibrate""".split()
# Variables that are of use only with all of one dimension.
NEEDS_ALL = {"state": "axis", "stage_score": "stage", "head_term": "head"}


def conditions_of(value: object) -> dict[Any, Any] | None:
    """Results by their names, if that is what was given."""
    if not isinstance(value, Mapping) or isinstance(value, xr.Dataset):
        return None
    if not value:
        raise TrajectoryError('There are no conditions. Name each result, as in {"plain": a, "hint": b}.')
    return dict(value)


def with_setup(result: xr.Dataset) -> xr.Dataset:
    """The result with a hash of its defining attributes on every prompt, where it survives joining."""
    return with_variables(result, {SETUP: (("prompt",), objects([_setup(result)] * result.sizes["prompt"]))})


def _setup(result: xr.Dataset) -> str:
    return digest({name: result.attrs.get(name) for name in DEFINING})


def is_described(result: xr.Dataset) -> bool:
    """Whether the attributes are those under which all the prompts were run."""
    return SETUP not in result or bool((result[SETUP].dropna("prompt") == _setup(result)).all())


def require(result: xr.Dataset, *names: str, kind: str = "run") -> xr.Dataset:
    """Check that a result is whole and has these variables; restore a run's dropped `prompt` dimension."""
    actual = result.attrs.get("kind") if isinstance(result, xr.Dataset) else type(result).__name__
    if actual != kind:
        raise TrajectoryError(
            f"Expected a result of kind {kind!r}, but got {actual or 'a Dataset without provenance'}."
        )
    for name in names:
        if name not in result.variables:
            raise TrajectoryError(f"This {kind} has no {name!r}. {REMEDIES.get(name, '')}".strip())
    if kind != "run":
        return result
    if not np.array_equal(result["layer"].values, np.arange(result.attrs["n_layers"])):
        raise TrajectoryError("This run lacks some of its layers. Analyse the whole run, and select layers afterwards.")
    traced_sizes = json.loads(result.attrs.get("sizes", "{}"))
    whole_dims = [NEEDS_ALL[name] for name in names if name in NEEDS_ALL]
    for dim in whole_dims:
        if result.sizes.get(dim, 0) < traced_sizes.get(dim, 1):
            raise TrajectoryError(
                f"This run lacks some of its {dim!r} dimension. Analyse it whole, and select afterwards."
            )
    return _with_its_options(with_prompt_dimension(result).transpose("prompt", "layer", ...))


def with_prompt_dimension(result: AnyResult) -> AnyResult:
    """The result with `prompt` as its first dimension, also if one prompt was selected."""
    if "prompt" not in result.coords:
        raise TrajectoryError("This result has lost its prompts. Select from it with .sel or .isel, which keep them.")
    whole = result if "prompt" in result.dims else result.expand_dims("prompt")
    if whole.sizes["prompt"] == 0:
        raise TrajectoryError("This result has no prompts.")
    return whole.transpose("prompt", ...)  # type: ignore[return-value]


def _with_its_options(run: xr.Dataset) -> xr.Dataset:
    """Mend the ranks of runs with different options that were joined, and refuse a selection of options."""
    if "option_rank" not in run:
        return run
    refusal = TrajectoryError("This run lacks some of its prompts' options. Select prompts, not options.")
    if "option" not in run.dims:
        raise refusal
    if run["option_rank"].dtype.kind == "f":
        run = run.assign(option_rank=run["option_rank"].fillna(-1).astype(np.int16))
    lost = json.loads(run.attrs["option_tokens"]).keys() - set(run["option"].values)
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


def require_one_setup(result: Result, group: np.ndarray | None = None) -> None:
    """Refuse to pool prompts from different models, edits or settings; with `group`, within any one group."""
    if not isinstance(result, xr.Dataset) or SETUP not in result:
        return
    setups = pd.Series(result[SETUP].values)
    if setups.groupby(np.zeros(len(setups)) if group is None else group).nunique().max() > 1:
        raise TrajectoryError(
            "These prompts were joined from results with different models, edits or settings, and the attributes "
            f"describe only the first. Analyse each on its own, or split them with by={SETUP!r}. "
            f"To pool them on purpose, use .drop_vars({SETUP!r})."
        )
