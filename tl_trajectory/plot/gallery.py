"""All the figures that a result supports."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from ..analysis.catalog import kind_of
from ..analysis.decomposition import has_terms, least_biased_terms
from ..analysis.geometry import aggregate
from ..analysis.groups import By, Groups
from ..analysis.regimes import regimes
from ..analysis.steps import whole_chains
from . import decisions, geometry, interventions, patching, rows, text

MOST_PANELS = 16
Plots = dict[str, Callable[[], Any]]


def _of_run(run: xr.Dataset, by: By) -> Plots:
    plots: Plots = {}
    first = run.isel(prompt=[0])
    if not np.isnan(run["margin"].values).any():
        groups = Groups.of(run, regimes(run) if by is None else by)
        split = xr.DataArray(groups.names[groups.index], {"prompt": run["prompt"].values}, "prompt")
        plots["regimes"] = partial(decisions.regimes, run, by=by)
        plots["margins"] = partial(decisions.margins, run, by=split)
        if len(groups.names) <= MOST_PANELS:
            plots["state_motion"] = partial(decisions.state_motion, run, by=split)
        if has_terms(run):
            panels = split if len(groups.names) <= MOST_PANELS else None
            plots["contributions"] = partial(decisions.contributions, least_biased_terms(run), by=panels)
        plots["first_trajectory"] = partial(decisions.trajectory, first)
    if run.attrs.get("rows") == "steps" and whole_chains(run):
        plots["steps"] = partial(rows.steps, run)
    if run.attrs.get("rows") == "tokens":
        of_first = np.flatnonzero(run["parent"].values == run["parent"].values[0])
        plots["first_token_grid"] = partial(rows.token_grid, run.isel(prompt=of_first[-rows.MOST_TOKENS // 2 :]))
    if "head_term" in run:
        plots["heads"] = partial(interventions.heads, run)
    if "top_token" in run:
        plots["first_top_tokens"] = partial(text.top_tokens, first)
    if "state" in run and run.sizes["prompt"] > 1 and run.sizes["layer"] > 2:
        plots |= plots_of(aggregate(run, by=by), maps=("cosine",))
    return plots


def plots_of_conditions(conditions: dict[Any, xr.Dataset], by: By) -> Plots:
    """The figures that set runs side by side."""
    runs = conditions.values()
    plots: Plots = {}
    if not any(np.isnan(run["margin"].values).any() for run in runs):
        plots["regimes"] = partial(decisions.regimes, conditions, by=by)
        plots["margins"] = partial(decisions.margins, conditions, by=by)
    if all(map(has_terms, runs)):
        terms = {name: least_biased_terms(run) for name, run in conditions.items()}
        plots["contributions"] = partial(decisions.contributions, terms)
    if all(run.attrs.get("rows") == "steps" and whole_chains(run) for run in runs):
        plots["steps"] = partial(rows.steps, conditions)
    if all("state" in run and run.sizes["prompt"] > 1 and run.sizes["layer"] > 2 for run in runs):
        plots["baselines"] = partial(
            geometry.baselines,
            {name: aggregate(run.drop_vars("kl", errors="ignore"), by=by) for name, run in conditions.items()},
        )
    return plots


def plots_of(result: xr.Dataset, maps: tuple[geometry.MapKind, ...] = tuple(geometry.MAPS), by: By = None) -> Plots:
    """By name, a function that draws each figure. `by` splits those of a run."""
    kind = result.attrs["kind"]
    if kind == "run":
        return _of_run(result, by)
    plots: Plots = {
        name: partial(getattr(import_module(__package__), name), result) for name in kind_of(result).figures
    }
    if "within_by_layer" in result:
        plots["similarity_by_layer"] = partial(geometry.similarity_by_layer, result)
    plots |= {f"span_{name}": partial(geometry.span_map, result, name) for name in maps if f"span_{name}" in result}
    if kind == "span_effects":
        row = int(np.nan_to_num(abs(result["effect"].values)).max(1).argmax())
        plots["span_text"] = partial(text.span_text, result, result["prompt"].values[row])
    if kind == "centroid_tokens":
        plots |= {f"top_tokens_{i}": partial(text.top_tokens, result, g) for i, g in enumerate(result["group"].values)}
    if "exact_shift" in result:
        plots["gradient_audit"] = partial(patching.gradient_audit, result)
    if kind == "comparison" and "mean_margin_shift" in result:
        plots["margin_shift"] = partial(interventions.margin_shift, result)
    return plots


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
