"""The headline table of any result."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import TrajectoryError, listing, warn
from ..results.schema import NOTICEABLE, Result
from ..results.selection import is_described, require, with_prompt_dimension
from .catalog import kind_of, restated
from .decomposition import drift_regression, has_terms
from .doubts import ENOUGH, task_warnings
from .groups import By, Groups
from .parents import parents_of
from .regimes import FLOOR, regime_sensitivity, regime_shares, stability
from .statistics import nanmean, share_interval
from .steps import step_summary


def summary(
    result: Result | Iterable[Result], *, by: By = None, tail: int | None = None, floor: float = FLOOR
) -> pd.DataFrame:
    """The headline table of any result, or of several of one kind. Intervals are 95%.

    For runs it is like the second paper's Table 1, with a row for each model, and group if `by` is
    given: accuracy, the count and share of each regime, the median commitment layer, the held-out
    drift R², option mass and ties. It warns, and keeps the warnings in ``attrs["warnings"]``, where
    a model is not doing the task. See `stability` for `tail` and `floor`.

    The table is always that of the prompts that the result holds now, so it follows a selection.

    Example:
        >>> table = tlt.summary(run, by="subject")
        >>> int(table.n.sum()) == run.sizes["prompt"]
        True
    """
    is_one = isinstance(result, xr.Dataset | xr.DataArray) or not isinstance(result, Iterable)
    results: list[Any] = [result] if is_one else list(result)
    kinds = {kind_of(item).name for item in results}
    if len(kinds) != 1:
        raise TrajectoryError(f"summary takes one result or several of one kind, but got: {listing(sorted(kinds))}.")
    if kinds == {"run"}:
        return _run_table([require(run) for run in results], by, tail, floor)
    if (tail, floor) != (None, FLOOR):
        warn(f"tail= and floor= apply to runs. This {kinds.pop()} keeps the settings with which it was made.")
    parts = [_table(item, by) for item in results]
    if is_one:
        return parts[0]
    parts = [
        part.droplevel("model") if part.index.nlevels > 1 and "model" in part.index.names else part for part in parts
    ]
    stacked = pd.concat(parts, keys=_model_names(results), names=["model"])
    return stacked.droplevel(1) if stacked.index.names == ["model", "model"] else stacked


def _model_names(results: Sequence[Result]) -> list[str]:
    """Each result's model, numbered where a name repeats."""
    models = [result.attrs["model"] for result in results]
    return [model + (f" [{number}]" if models.count(model) > 1 else "") for number, model in enumerate(models)]


def _run_table(runs: list[xr.Dataset], by: By, tail: int | None, floor: float) -> pd.DataFrame:
    rows, notes = {}, []
    for model, run in zip(_model_names(runs), runs, strict=True):
        small = run.drop_dims(["axis", "hidden", "head"], errors="ignore")
        groups = Groups.to_pool(run, by)
        for group, members in zip(groups.names, groups.members(), strict=True):
            rows[model, group] = _row(small.isel(prompt=members), tail, floor)
        notes += [f"{model}: {note}" for note in task_warnings(run)]
        if not is_described(run):
            notes.append(f"{model}: some prompts were joined from a run whose model or edits these attributes miss.")
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["model", "group"])
    table = table.droplevel("group") if by is None else table
    table.attrs["warnings"] = notes
    for note in notes:
        warn(note)
    return table


def _table(result: Result, by: By) -> pd.DataFrame:
    """The headline table of anything but a run."""
    kind = kind_of(result)
    if by is None:
        current = restated(result)
        table = table_over(current, *(dim for dim in kind.rows if dim in current.coords or dim in current.dims))
        if "doubts" in current.attrs:
            table.attrs["caveats"] = table.attrs["warnings"] = json.loads(current.attrs["doubts"])
        return table.sort_values(kind.ranked_by, kind="stable") if kind.ranked_by else table
    if "prompt" not in result.coords or "group" in kind.rows:
        raise TrajectoryError(
            f"A {kind.name} result has already pooled its prompts. Make it again from each group's prompts, "
            "or with by= where its function takes that."
        )
    result = with_prompt_dimension(result)
    groups = Groups.to_pool(result, by)
    parts = [_table(result.isel(prompt=members), None) for members in groups.members()]
    table = pd.concat(parts, keys=groups.names, names=["group"])
    return table if kind.rows else table.swaplevel()


def table_over(result: xr.Dataset, *dims: str) -> pd.DataFrame:
    """Every variable of a result that has exactly these dimensions, as a table."""
    selected = [dim for dim in dims if dim not in result.dims]  # a single label was selected
    remaining = tuple(dim for dim in dims if dim in result.dims)
    part = result[[name for name, values in result.data_vars.items() if values.dims == remaining]]
    part = part.expand_dims(selected).reset_coords(drop=True)
    if not dims:
        return pd.DataFrame(
            {name: values.item() for name, values in part.items()}, pd.Index([result.attrs["model"]], name="model")
        )
    table = part.to_dataframe(dims).rename(columns=lambda name: name.removeprefix(f"{dims[0]}_"))
    table.attrs["caveats"] = [result.attrs["caveat"]] if dims[0] == "effect_based" else []
    return table


def tables(result: xr.Dataset, by: By = None) -> dict[str, pd.DataFrame]:
    """The summary and the further tables of a result, by name."""
    found = {"summary": summary(result, by=by)}
    if result.attrs["kind"] == "run" and not np.isnan(result["margin"].values).any():
        settled = stability(result)
        result = result.assign({name: values for name, values in settled.items() if name not in result})
        found["regime_sensitivity"] = regime_sensitivity(result)
    if "head_term" in result:
        found["heads"] = result["head_term"].mean("prompt").to_dataframe("mean_term")
    for dims in kind_of(result).details:
        if any(values.dims == dims for values in result.values()):
            found["_".join(dims)] = table_over(result, *dims)
    return found


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """A table as text, with each interval beside its estimate."""

    def text(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return "–" if np.isnan(value) else f"{value:.1e}" if 0 < abs(value) < 5e-4 else f"{value:.3f}"

    cells = table.map(text)
    for name in table.columns:
        if f"{name}_low" in table:
            interval = " [" + cells.pop(f"{name}_low") + ", " + cells.pop(f"{name}_high") + "]"
            cells[name] += interval.where(table[f"{name}_low"].notna(), "")
    return cells


def _bounded(name: str, estimate: Iterable[float]) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))


def _row(run: xr.Dataset, tail: int | None, floor: float) -> dict[str, Any]:
    row: dict[str, Any] = {"n": run.sizes["prompt"], "layers": run.sizes["layer"]}
    parents = parents_of(run)
    n_independent = run.sizes["prompt"] if parents is None else len(set(parents))
    if parents is not None:
        row["n_parents"] = n_independent
    if run.attrs.get("rows") == "steps":
        row |= step_summary(run)
    if not np.isnan(run["correct"].values.astype(float)).all():
        row |= _bounded("accuracy", share_interval(run["correct"].values, parents))
    if not np.isnan(run["margin"].values).any():
        shares = regime_shares(stability(run, tail=tail, floor=floor))
        row |= {str(name): values.item() for name, values in shares.items()}
    if has_terms(run) and n_independent >= ENOUGH and run.sizes["layer"] > 1:
        fit = drift_regression(run)
        row |= _bounded("drift_r2", (float(fit[name]) for name in ("r2", "r2_low", "r2_high")))
    if "score" in run:
        row |= {"option_mass": float(nanmean(run["option_mass"].values)), "ties": int(run["tied"].sum())}
    if "within_noise" in run and run.attrs["noise"] > NOTICEABLE:
        row["within_noise"] = int(run["within_noise"].sum())
    return row
