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
from ..analysis.decomposition import decompose, has_terms
from ..analysis.geometry import aggregate
from ..analysis.regimes import regimes
from ..analysis.steps import whole_chains
from . import decisions, geometry, interventions, patching, rows, text

Plots = dict[str, Callable[[], Any]]


def _of_run(run: xr.Dataset) -> Plots:
    plots: Plots = {}
    first = run.isel(prompt=[0])
    if not np.isnan(run["margin"].values).any():
        regime = regimes(run)
        plots["regimes"] = partial(decisions.regimes, run)
        plots["margins"] = partial(decisions.margins, run, by=regime)
        plots["state_motion"] = partial(decisions.state_motion, run, by=regime)
        if has_terms(run):
            plots["contributions"] = partial(decisions.contributions, decompose(run), by=regime)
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
        plots |= plots_of(aggregate(run), maps=("cosine",))
    return plots


def plots_of(result: xr.Dataset, maps: tuple[str, ...] = tuple(geometry.MAPS)) -> Plots:
    """By name, a function that draws each figure."""
    kind = result.attrs["kind"]
    if kind == "run":
        return _of_run(result)
    plots: Plots = {
        name: partial(getattr(import_module(__package__), name), result) for name in kind_of(result).figures
    }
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


def gallery(result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
    """Each figure by name. They are closed, so a notebook does not show them."""
    for name, plot in plots_of(result).items():
        figure = np.ravel(plot())[0].figure
        plt.close(figure)
        yield name, figure


def png(figure: Figure, dpi: int = 160) -> bytes:
    """A figure as a picture."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()
