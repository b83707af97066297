"""The headline table of any result."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from ..errors import TrajectoryError, warn
from ..results.schema import require
from .decomposition import drift_regression, has_terms
from .groups import By, Groups
from .regimes import FLOOR, regime_names, regime_sensitivity, stability
from .statistics import nanmean, share_interval

# For each kind of result, the dimensions of its table's rows.
ROWS: dict[str, tuple[str, ...]] = {
    "geometry": ("group", "layer"),
    "similarity": ("metric",),
    "probe_sweep": ("features", "k"),
    "comparison": (),
    "replay": (),
    "drift_regression": (),
    "skip_sweep": ("window",),
    "substitution_sweep": ("pairs",),
    "span_effects": ("role",),
    "order_control": (),
    "token_span_map": ("group", "start", "end"),
    "centroid_tokens": ("group", "layer", "side", "rank"),
    "probe_scores": ("prompt", "class"),
}
# The further tables of each kind, by the dimensions of their rows.
DETAILS: dict[str, list[tuple[str, ...]]] = {
    "run": [("prompt",)],
    "geometry": [("group", "start", "end")],
    "similarity": [("layer",), ("metric", "group", "other_group")],
    "comparison": [("prompt",), ("layer",), ("from_regime", "to_regime")],
    "replay": [("layer",)],
    "skip_sweep": [("prompt", "window")],
    "substitution_sweep": [("prompt", "source")],
    "span_effects": [("prompt", "span"), ("effect_based",), ("control",)],
    "order_control": [("prompt", "rotation"), ("layer", "option")],
    "centroid_tokens": [("group", "layer")],
    "probe_scores": [("prompt",)],
}
LOW_MASS, ONE_LABEL, ENOUGH = 0.1, 0.8, 10


def summary(
    result: xr.Dataset | Iterable[xr.Dataset], *, by: By = None, tail: int | None = None, floor: float = FLOOR
) -> pd.DataFrame:
    """The headline table of a run, of several runs, or of any other result. Intervals are 95%.

    For runs it is like the second paper's Table 1, with a row for each model, and group if `by` is
    given: accuracy, the count and share of each regime, the median commitment layer, the held-out
    drift R², option mass and ties. It warns, and keeps the warnings in ``attrs["warnings"]``, where
    a model is not doing the task. See `stability` for `tail` and `floor`.

    Example:
        >>> table = tlt.summary(run, by="subject")
        >>> int(table.n.sum()) == run.sizes["prompt"]
        True
    """
    if isinstance(result, xr.Dataset) and result.attrs.get("kind") in ROWS:
        if by is not None:
            raise TrajectoryError(f"by= is for runs. Select the prompts of a {result.attrs['kind']} beforehand.")
        return table_over(result, *ROWS[result.attrs["kind"]])
    given: Any = [result] if isinstance(result, xr.Dataset | xr.DataArray) else result
    runs = [require(run) for run in given]
    if not runs:
        raise TrajectoryError("There is no run to summarise.")
    names, rows, notes = Counter(run.attrs["model"] for run in runs), {}, []
    for number, run in enumerate(runs):
        model = run.attrs["model"] + (f" [{number}]" if names[run.attrs["model"]] > 1 else "")
        small, groups = run.drop_dims(["axis", "hidden", "head"], errors="ignore"), Groups.of(run, by)
        for group, members in zip(groups.names, groups.members(), strict=True):
            rows[model, group] = _row(small.isel(prompt=members), tail, floor)
        notes += [f"{model}: {note}" for note in task_warnings(run)]
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(["model", "group"])
    table = table.droplevel("group") if by is None else table
    table.attrs["warnings"] = notes
    for note in notes:
        warn(note)
    return table


def table_over(result: xr.Dataset, *dims: str) -> pd.DataFrame:
    """Every variable of a result that has exactly these dimensions, as a table."""
    part = result[[name for name, values in result.data_vars.items() if values.dims == dims]].reset_coords(drop=True)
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
    for dims in DETAILS.get(result.attrs["kind"], ()):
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
    if not np.isnan(run["correct"].values.astype(float)).all():
        row |= _bounded("accuracy", share_interval(run["correct"].values))
    if not np.isnan(run["margin"].values).any():
        settled = stability(run, tail=tail, floor=floor)
        regime, commitment = settled["regime"].values, settled["commitment_layer"].to_series()
        for name in regime_names(regime):
            row |= {name: int((regime == name).sum())} | _bounded(f"{name}_share", share_interval(regime == name))
        row["commitment_layer"] = commitment.median() if commitment.notna().any() else np.nan
    if has_terms(run) and run.sizes["prompt"] >= ENOUGH and run.sizes["layer"] > 1:
        fit = drift_regression(run)
        row |= _bounded("drift_r2", (float(fit[name]) for name in ("r2", "r2_low", "r2_high")))
    if "score" in run:
        row |= {"option_mass": float(nanmean(run["option_mass"].values)), "ties": int(run["tied"].sum())}
    return row


def task_warnings(run: xr.Dataset) -> list[str]:
    """Signs that the margins describe something other than a model answering the questions."""
    if "score" not in run:
        return []
    n_options, notes = (run["option_rank"].values >= 0).sum(1), []
    mass, answered = float(nanmean(run["option_mass"].values)), run["answer"].values != ""
    if mass < LOW_MASS:
        notes.append(f"the options get only {mass:.1%} of the probability. Check the template, or try chat=True.")
    ((label, count),) = Counter(run["prediction"].values[n_options > 0]).most_common(1)
    share, expected = count / (n_options > 0).sum(), nanmean((run["answer"].values[answered] == label).astype(float))
    if count >= ENOUGH and share >= ONE_LABEL and not share <= expected + 0.1:
        notes.append(f"{share:.0%} of predictions are {str(label)!r}, so the model may not be doing the task.")
    if answered.sum() >= 2 * ENOUGH:
        chance, right = float((1 / n_options[answered]).mean()), int(run["correct"].values[answered].sum())
        if stats.binomtest(right, int(answered.sum()), chance, "greater").pvalue > 0.05:
            notes.append(
                f"accuracy is not clearly above chance ({chance:.0%}), so the model may not be doing the task."
            )
    return notes
