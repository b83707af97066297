"""All the figures that a result supports."""

import io
from collections.abc import Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import Any, cast

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..analysis.catalog import kind_of
from ..analysis.causal.span_effects import best_effect
from ..analysis.causal.texts import score_names
from ..analysis.decisions.contest import has_traced_margin
from ..analysis.decisions.decompose import decompose, has_terms
from ..analysis.decisions.regimes import regimes
from ..analysis.decisions.trace_steps import whole_chains
from ..analysis.geometry.aggregate import aggregate
from ..errors import TrajectoryError
from ..results.schema import Result
from ..results.selection import conditions_of
from ..stats.groups import By, Groups
from . import decisions, directions, geometry, interventions, patching, patterns, rows, text

MOST_PANELS = 16
Plots = dict[str, partial[Any]]


def _of_run(run: xr.Dataset, by: By) -> Plots:
    plots: Plots = {}
    first = run.isel(prompt=[0])
    if run.attrs.get("rows") == "steps" and whole_chains(run):
        plots["steps"] = partial(rows.steps, run)
    if run.attrs.get("rows") == "tokens":
        of_first = np.flatnonzero(run["parent"].values == run["parent"].values[0])
        plots["first_token_grid"] = partial(rows.token_grid, run.isel(prompt=of_first[-rows.MOST_TOKENS // 2 :]))
    if not np.isnan(run["margin"].values).any():
        split = regimes(run) if by is None else by
        groups = Groups.of(run, split)
        plots["regimes"] = partial(decisions.regimes, run, by=by)
        plots["margins"] = partial(decisions.margins, run, by=split)
        if len(groups.names) <= MOST_PANELS:
            plots["state_motion"] = partial(decisions.state_motion, run, by=split)
        if has_terms(run):
            fields = [
                run["prompt"].copy(data=values[groups.index]).rename(name) for name, values in groups.fields.items()
            ]
            panels = fields if len(groups.names) <= MOST_PANELS else None
            plots["contributions"] = partial(decisions.contributions, decompose(run), by=panels)
        plots["first_trajectory"] = partial(decisions.trajectory, first)
    if "head_term" in run and has_traced_margin(run):
        plots["heads"] = partial(interventions.heads, run)
    if "pattern" in run:
        plots["attention"] = partial(patterns.attention, run)
    if "top_token" in run:
        plots["first_top_tokens"] = partial(text.top_tokens, first)
    if _has_geometry(run):
        plots |= plots_of(aggregate(run, by=by), maps=("cosine",))
    return plots


def plots_of_conditions(conditions: dict[Any, Any], by: By) -> Plots:
    """The figures that set results of one kind side by side. `by` splits those of runs."""
    first, *others = conditions.values()
    if first.attrs["kind"] == "run":
        return _of_runs(conditions, by)
    plots = plots_of(first)
    shared = set(plots).intersection(*map(plots_of, others))
    return {name: partial(plot.func, conditions, *plot.args[1:]) for name, plot in plots.items() if name in shared}


def _of_runs(conditions: dict[Any, xr.Dataset], by: By) -> Plots:
    runs = conditions.values()
    plots: Plots = {}
    if not any(np.isnan(run["margin"].values).any() for run in runs):
        plots["regimes"] = partial(decisions.regimes, conditions, by=by)
        plots["margins"] = partial(decisions.margins, conditions, by=by)
    if all(map(has_terms, runs)):
        terms = {name: decompose(run) for name, run in conditions.items()}
        plots["contributions"] = partial(decisions.contributions, terms)
    if all(run.attrs.get("rows") == "steps" and whole_chains(run) for run in runs):
        plots["steps"] = partial(rows.steps, conditions)
    if all(map(_has_geometry, runs)):
        without_kl = {name: run.drop_vars("kl", errors="ignore") for name, run in conditions.items()}  # not all keep it
        geometries = {name: aggregate(run, by=by) for name, run in without_kl.items()}
        plots["baselines"] = partial(geometry.baselines, geometries)
    return plots


def _has_geometry(run: xr.Dataset) -> bool:
    return "state" in run and run.sizes["prompt"] > 1 and run.sizes["layer"] > 2


def plots_of(result: Result, maps: tuple[geometry.MapKind, ...] = tuple(geometry.MAPS), by: By = None) -> Plots:
    """By name, a function that draws each figure. `by` splits those of a run."""
    kind = kind_of(result).name
    package = import_module(__package__)
    plots = {name: partial(getattr(package, name), result) for name in kind_of(result).figures}
    if isinstance(result, xr.DataArray):
        return plots
    if kind == "run":
        return _of_run(result, by)
    if "within_by_layer" in result:
        plots["similarity_by_layer"] = partial(geometry.similarity_by_layer, result)
    plots |= {f"span_{name}": partial(geometry.span_map, result, name) for name in maps if f"span_{name}" in result}
    if kind == "span_effects":
        row = int(np.nan_to_num(abs(result[best_effect(result)].values)).max(1).argmax())
        plots["span_text"] = partial(text.span_text, result, result["prompt"].values[row])
    if kind == "centroid_tokens":
        for number, group in enumerate(result["group"].values):
            plots[f"top_tokens_{number}"] = partial(text.top_tokens, result, group)
    if kind == "patch_sweep" and "exact_shift" in result:
        plots["gradient_audit"] = partial(patching.gradient_audit, result)
    if kind == "completions" and score_names(result):
        plots["text_scores"] = partial(directions.text_scores, result)
    if kind == "comparison" and "mean_margin_shift" in result:
        plots["margin_shift"] = partial(interventions.margin_shift, result)
    return plots


def overview(result: Result | Mapping[Any, Result], *, by: By = None) -> dict[str, Figure]:
    """Draw the usual figures of any result, or of named ones of one kind, and return them by name.

    `by` splits those of a run.

    Example:
        >>> "margins" in tlt.plot.overview(run)
        True
    """
    conditions = conditions_of(result)
    plots = plots_of_conditions(conditions, by) if conditions else plots_of(cast(Result, result), ("cosine",), by)
    if not plots:
        raise TrajectoryError("This result has no figure. tlt.summary gives its table.")
    return {name: np.ravel(plot())[0].figure for name, plot in plots.items()}


def figures(plots: Plots) -> Iterator[tuple[str, Figure]]:
    """Each figure by name. They are closed, so a notebook does not show them."""
    for name, plot in plots.items():
        figure = np.ravel(plot())[0].figure
        plt.close(figure)
        yield name, figure


def picture(figure: Figure, suffix: str = "png", dpi: int = 160) -> bytes:
    """A figure as a file's content. A PDF embeds TrueType fonts, since publishers refuse Type 3."""
    buffer = io.BytesIO()
    with plt.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=suffix, dpi=dpi)
    return buffer.getvalue()
