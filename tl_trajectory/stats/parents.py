"""Rows that come from one prompt, as those of `trace_tokens` and `trace_steps` do, are not independent."""

from collections.abc import Callable
from typing import Any

import pandas as pd
import xarray as xr

from ..errors import TrajectoryError
from ..results.schema import Array, Result, with_metadata
from ..results.setups import with_setup


def parents_of(result: Result) -> Array | None:
    """A number for each row's parent; None where every row is a prompt of its own."""
    if "rows" not in result.attrs:
        return None
    variables = result.coords if isinstance(result, xr.DataArray) else result
    if "parent" not in variables:
        raise TrajectoryError("These rows have lost their variable `parent`, which their intervals need. Keep it.")
    codes: Array = pd.factorize(variables["parent"].values.ravel())[0]
    return codes


def identity_field(*runs: xr.Dataset) -> str:
    """The variable in which two rows of these runs agree if they are no independent evidence."""
    return "parent" if all("rows" in run.attrs for run in runs) else "prompt_hash"


def row_name(run: Result) -> str:
    """What a reader calls a run's rows."""
    return {"tokens": "positions", "steps": "cuts"}.get(run.attrs.get("rows", ""), "prompts")


def prompt_coords(run: Result) -> dict[str, Any]:
    """The coordinates over `prompt` that an array derived from a run needs."""
    parent = {"parent": ("prompt", run["parent"].values)} if "rows" in run.attrs else {}
    return {"prompt": run["prompt"].values} | parent


def derived_from(run: xr.Dataset, result: xr.Dataset, statistics: Callable[[xr.Dataset], xr.Dataset]) -> xr.Dataset:
    """Values for each of a run's prompts, with their statistics and the run's metadata, `parent` among it."""
    parent = {"parent": run["parent"].variable} if "rows" in run.attrs else {}
    with_statistics = statistics(result.assign(parent)).drop_vars(parent)
    return with_metadata(with_setup(with_statistics), run)


def require_independent(parents: Array | None, what: str) -> None:
    """Refuse rows of which some share a parent."""
    if parents is not None and len(set(parents)) < len(parents):
        raise TrajectoryError(
            f"{what} needs independent prompts, but some of these rows share a parent. "
            "Select one row of each, such as one position or one step."
        )
