"""The headline table of any result."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ...errors import TrajectoryError, listing, warn
from ...results.doubts import lasting_doubts
from ...results.record import Record
from ...results.schema import NOTICEABLE, Result
from ...results.selection import conditions_of, require, with_prompt_dimension
from ...results.setups import is_described
from ...stats.groups import By, Groups
from ...stats.independence import count, groups_of, split_by
from ...stats.intervals import as_cells, mean_interval, nanmean
from ...stats.shares import share_interval
from ..catalog import kind_of, restated
from ..causal.texts import score_names, score_table
from ..decisions.contest import has_traced_margin
from ..decisions.decompose import decompose, has_terms
from ..decisions.drift_regression import drift_regression
from ..decisions.regimes import FLOOR, regime_sensitivity, regime_shares, stability
from ..decisions.ties import regime_counts, tie_strength, tie_warning
from ..decisions.trace_steps import step_summary
from .doubts import ENOUGH, task_warnings
from .tables import IntervalTable, attributed

OUTCOME_FIELDS = {"regime", "correct", "prediction"}
BY_OUTCOME = "There is no excess over chance: these groups are chosen by what the model answered."
# A run's variables in its table of prompt × layer.
TIDY = "margin drift boundary competitor answer_rank answer_log_probability entropy kl kl_to_last hidden_cosine".split()


def summary(
    result: Result | Iterable[Result] | Mapping[Any, Result],
    *,
    by: By = None,
    tail: int | None = None,
    floor: float = FLOOR,
) -> IntervalTable:
    """The headline table of any result, of several of one kind, or of named ones: ``{"plain": a, "hint": b}``.

    It is a DataFrame that prints each estimate with its 95% interval, and has `.latex()` and `.markdown()`. Where
    some prompts are not independent, `n_groups` says how many groups the intervals rest on.

    For runs it is like the second paper's Table 1, with a row for each model, and group if `by` is
    given: accuracy, the count and share of each regime, the median commitment layer, the held-out
    drift R², option mass and ties. See `stability` for `tail` and `floor`. It adds:

    - `excess_attention`, `excess_mlp` and so on: what each component adds to the mean margin from layer 1, beyond
      chance. Where chance is undefined they are NaN, and ``attrs["caveats"]`` says why;
    - `net_attention`, `net_mlp` and so on: the same totals with chance left in;
    - `n_leading` prompts whose final margin is above 0, with their median `leading_commitment_layer` and the
      `n_leading_uncommitted` that have none;
    - each regime's `_fewest` and `_most` prompts under the settings of `regime_sensitivity`;
    - `label_tie`, from 0 to 1, which says how far the regime goes with the answer's label, and its p-value. The counts
      are in ``attrs["regime_by_label"]``. For whole answers, `length_tie` does the same for the answer's length.

    It warns, and keeps the warnings in ``attrs["warnings"]``, where a model is not doing the task, or its regimes are
    tied to the labels or lengths.

    For completions it sets the texts side by side. After `score_texts` it gives each score's mean over prompts.

    The table is always that of the prompts that the result holds now, so it follows a selection.

    Example:
        >>> table = tlt.summary(run, by="subject")
        >>> int(table.n.sum()) == run.sizes["prompt"]
        True
    """
    conditions = conditions_of(result)
    is_one = isinstance(result, xr.Dataset | xr.DataArray) or not isinstance(result, Iterable)
    results: list[Any] = [result] if is_one else list(conditions.values() if conditions else result)
    kinds = {kind_of(item).name for item in results}
    if len(kinds) != 1:
        raise TrajectoryError(f"summary takes one result or several of one kind, but got: {listing(sorted(kinds))}.")
    names = list(conditions or _model_names(results))
    level = "condition" if conditions else "model"
    if kinds == {"run"}:
        table = _run_table(dict(zip(names, map(require, results), strict=True)), level, by, tail, floor)
    elif kinds == {"completions"} and by is None and not any(map(score_names, results)):
        table = _side_by_side(dict(zip(["completion"] if is_one else names, results, strict=True)))
    else:
        if (tail, floor) != (None, FLOOR):
            raise TrajectoryError(f"tail= and floor= apply to runs. Pass them where this {kinds.pop()} is made.")
        if len({bool(score_names(item)) for item in results}) > 1:
            raise TrajectoryError("Only some of these completions have scores. Give all of them to score_texts.")
        parts = [_table(item, by) for item in results]
        table = parts[0] if is_one else _stacked(parts, names, level)
    for name, item in zip(names, results, strict=True):
        if n_done := item.attrs.get("unfinished"):
            table.attrs["caveats"].insert(0, f"{name} is unfinished. Its {n_done} prompts are no random sample.")
    printable = IntervalTable(table)
    printable.attrs = table.attrs
    return printable


def _side_by_side(conditions: Mapping[Any, xr.Dataset]) -> pd.DataFrame:
    """A row for each prompt, and a column of completions for each condition. One that was cut off ends in …"""
    columns = {}
    texts = []
    for name, result in conditions.items():
        result = with_prompt_dimension(result)
        columns[name] = result["completion"].to_series() + np.where(result["hit_limit"].values, "…", "")
        texts.append(result["text"].to_series())
    table = pd.concat([pd.concat(texts).groupby(level=0, sort=False).first(), pd.DataFrame(columns)], axis=1)
    doubts = attributed({name: Record(result).doubts for name, result in conditions.items()})
    table.attrs = {"warnings": doubts, "caveats": list(doubts)}
    return table


def _stacked(parts: list[pd.DataFrame], names: Collection[Any], level: str) -> pd.DataFrame:
    """Tables under their names, with all of their notes. A model's name is no longer needed beside those."""
    table = pd.concat(parts, keys=range(len(parts)), names=[level])
    labels = pd.Index(list(names), tupleize_cols=False)  # a tuple is one name
    table.index = table.index.set_levels([labels], level=[0])
    if "model" in table.index.names[1:] and level != "group":
        table = table.droplevel(table.index.names.index("model", 1))
    table.attrs = {}
    for key in parts[0].attrs:
        table.attrs[key] = attributed({name: part.attrs[key] for name, part in zip(names, parts, strict=True)})
    return table


def _model_names(results: Sequence[Result]) -> list[str]:
    """Each result's model, numbered where a name repeats."""
    models = [result.attrs["model"] for result in results]
    return [model + (f" [{number}]" if models.count(model) > 1 else "") for number, model in enumerate(models)]


def _run_table(runs: dict[Any, xr.Dataset], level: str, by: By, tail: int | None, floor: float) -> pd.DataFrame:
    rows = {}
    notes = []
    caveats = {}
    ties: dict[str, dict[Any, Any]] = {"regime_by_label": {}, "regime_by_length": {}}
    for model, run in runs.items():
        groups = Groups.to_pool(run, by)
        small = split_by(run.drop_dims(["axis", "hidden", "head", "expert", "feature"], errors="ignore"), groups.fields)
        is_by_outcome = not OUTCOME_FIELDS.isdisjoint(groups.fields)
        for group, members in zip(groups.names, groups.members(), strict=True):
            rows[model, group], caveat = _row(small.isel(prompt=members), tail, floor, is_by_outcome)
            caveats[model if by is None else f"{model}, {group}"] = [caveat] if caveat else []
        notes += [f"{model}: {note}" for note in (*task_warnings(run), *lasting_doubts(run.attrs))]
        for trait, counts in regime_counts(small, tail, floor).items():
            ties[f"regime_by_{trait}"][model] = counts.to_dict("index")
            notes += [f"{model}: {note}" for note in tie_warning(counts)]
        if not is_described(run):
            notes.append(f"{model}: some prompts were joined from a run whose model or edits these attributes miss.")
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis([level, "group"])
    table = table.droplevel("group") if by is None else table
    table.attrs |= {"warnings": notes, "caveats": attributed(caveats), **ties}
    for note in notes:
        warn(note)
    return table


def _table(result: Result, by: By) -> pd.DataFrame:
    """The headline table of anything but a run."""
    kind = kind_of(result)
    if by is None:
        current = restated(result)
        rows = [dim for dim in kind.rows if dim in current.coords or dim in current.dims]
        is_scored = kind.name == "completions" and score_names(current)
        table = score_table(current) if is_scored else table_over(current, *rows)
        if "n_groups" in current.attrs and not is_scored and any(name.endswith("_low") for name in table):
            table["n_groups"] = current.attrs["n_groups"]
        doubts = list(Record(current).doubts)
        table.attrs |= {"warnings": doubts, "caveats": [note for note in (*doubts, kind.caveat(result)) if note]}
        return table.sort_values(kind.ranked_by, kind="stable") if kind.ranked_by else table
    if "prompt" not in result.coords or "group" in kind.rows:
        raise TrajectoryError(
            f"A {kind.name} result has already pooled its prompts. Make it again from each group's prompts, "
            "or with by= where its function takes that."
        )
    result = with_prompt_dimension(result)
    groups = Groups.to_pool(result, by)
    result = split_by(result, groups.fields)
    parts = [_table(result.isel(prompt=members), None) for members in groups.members()]
    table = _stacked(parts, groups.names, "group")
    return table if kind.rows else table.swaplevel()


def table_over(result: xr.Dataset, *dims: str) -> pd.DataFrame:
    """Every variable of a result that has exactly these dimensions, as a table."""
    selected = [dim for dim in dims if dim not in result.dims]  # a single label was selected
    remaining = tuple(dim for dim in dims if dim in result.dims)
    part = result[[name for name, values in result.data_vars.items() if values.dims == remaining]]
    part = part.expand_dims(selected).reset_coords(drop=True)
    if not dims:
        row = {name: values.item() for name, values in part.items()}
        return pd.DataFrame(row, pd.Index([result.attrs["model"]], name="model"))
    return part.to_dataframe(dims).rename(columns=lambda name: name.removeprefix(f"{dims[0]}_"))


def tables(result: xr.Dataset, by: By = None) -> dict[str, pd.DataFrame]:
    """The summary and the further tables of a result, by name."""
    named: dict[str, pd.DataFrame] = {"summary": summary(result, by=by)}
    if result.attrs["kind"] == "run":
        return named | _tables_of_run(result)
    for dims in kind_of(result).details:
        if any(values.dims == dims for values in result.values()):
            named["_".join(dims) or "overall"] = table_over(result, *dims)
    return named


def _tables_of_run(run: xr.Dataset) -> dict[str, pd.DataFrame]:
    named = {"prompt_layer": run[[name for name in TIDY if name in run]].to_dataframe(["prompt", "layer"])}
    if has_terms(run):
        terms = decompose(run)
        for component in terms["component"].values:
            column = f"{terms.attrs['method']}_{component}"
            named["prompt_layer"][column] = terms.sel(component=component).values.ravel()
    if not np.isnan(run["margin"].values).any():
        named["regime_sensitivity"] = regime_sensitivity(run)
        named |= {f"regime_by_{trait}": counts for trait, counts in regime_counts(run, None, FLOOR).items()}
        run = run.assign({name: values for name, values in stability(run).items() if name not in run})
    if "head_direct_term" in run and has_traced_margin(run):
        named["head_ranking"] = summary(decompose(run, "heads"))
    if "expert_direct_term" in run and has_traced_margin(run):
        named["expert_ranking"] = summary(decompose(run, "experts"))
    if "expert_weight" in run:
        named["routing"] = summary(decompose(run, "routing"))
    if "head_term" in run and has_traced_margin(run):
        named["heads"] = run["head_term"].mean("prompt").to_dataframe("mean_local_term")
    return named | {"prompt": table_over(run, "prompt").assign(margin=run["margin"].values[:, -1])}


def _totals(terms: xr.DataArray) -> dict[str, float]:
    """The mean of each term's total from layer 1."""
    totals = mean_interval(terms.values[:, 1:].sum(1), groups_of(terms))
    names = [f"{terms.attrs['method']}_{component}" for component in terms["component"].values]
    return as_cells(dict(zip(names, totals.T, strict=True)))


def _row(run: xr.Dataset, tail: int | None, floor: float, is_by_outcome: bool) -> tuple[dict[str, Any], str]:
    """A run's cells, and why any excess is missing."""
    caveat = ""
    row: dict[str, Any] = {"n": run.sizes["prompt"], "layers": run.sizes["layer"]}
    groups = groups_of(run)
    if groups is not None:
        row["n_groups"] = count(groups)
    if Record(run).rows == "steps":
        row |= step_summary(run)
    if not np.isnan(run["correct"].values.astype(float)).all():
        row |= as_cells({"accuracy": share_interval(run["correct"].values, groups)})
    if not np.isnan(run["margin"].values).any():
        settled = stability(run, tail=tail, floor=floor)
        row |= {str(name): values.item() for name, values in regime_shares(settled).items()}
        layers = settled["commitment_layer"].to_series()[run["margin"].values[:, -1] > 0]
        row |= {"n_leading": len(layers), "n_leading_uncommitted": int(layers.isna().sum())}
        row["leading_commitment_layer"] = layers.dropna().median()
        for regime, sizes in regime_sensitivity(run).items():
            row |= {f"{regime}_fewest": sizes.min(), f"{regime}_most": sizes.max()}
        for trait, counts in regime_counts(run, tail, floor).items():
            row[f"{trait}_tie"], row[f"{trait}_tie_p_value"] = tie_strength(counts)
    if has_terms(run) and "stage_score" in run:
        excess = decompose(run, "excess")
        row |= _totals(excess.where(not is_by_outcome)) | _totals(decompose(run, "net"))
        caveat = BY_OUTCOME if is_by_outcome else excess.attrs["caveat"]
    elif has_terms(run):
        row |= _totals(decompose(run))
    if has_terms(run) and row.get("n_groups", row["n"]) >= ENOUGH and run.sizes["layer"] > 1:
        fit = drift_regression(run)
        row |= {f"drift_{name}": float(fit[name]) for name in ("r2", "r2_low", "r2_high")}
    if "score" in run:
        mass = float(nanmean(run["option_mass"].values)) if "option_mass" in run else np.nan
        row |= {"option_mass": mass, "ties": int(run["tied"].sum())}
    if "within_noise" in run and run.attrs["noise"] > NOTICEABLE:
        row["within_noise"] = int(run["within_noise"].sum())
    return row, caveat
