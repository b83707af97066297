"""Figures of margins, regimes and contributions."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ..analysis.groups import By, Groups
from ..analysis.margins import with_margins
from ..analysis.parents import parents_of
from ..analysis.regimes import FLOOR, regime_names, stability
from ..analysis.statistics import mean_interval
from ..errors import TrajectoryError, check_choice
from . import style
from .style import MARGIN, band, finish, label, line, literal, styled


@styled
def trajectory(
    run: xr.Dataset, prompt: str | None = None, *, tail: int | None = None, floor: float = FLOOR, ax: Axes | None = None
) -> Axes:
    """One prompt's margin by layer, with the tail, the floor and the commitment layer.

    Example:
        >>> ax = tlt.plot.trajectory(run, prompts[0].id)
    """
    run = style.one_prompt(run, prompt)
    settled, layer, ax = stability(run, tail=tail, floor=floor), run["layer"].values, style.axes(ax)
    regime, commitment = settled["regime"].item(), settled["commitment_layer"].item()
    ax.plot(layer, run["margin"].values[0], "o-", color=style.NAMED[regime], markersize=3.5, label="margin")
    ax.axhspan(-floor, floor, color=style.GREY, alpha=0.25, linewidth=0, label=f"within {floor:g} of a flip")
    ax.axvspan(
        layer[-settled.attrs["tail"]] - 0.4, layer[-1] + 0.4, color=style.GREEN, alpha=0.1, linewidth=0, label="tail"
    )
    if not np.isnan(commitment):
        ax.axvline(commitment, color=style.BLACK, linestyle=":", linewidth=1, label="commitment")
    ax.set_title(f"{literal(run['prompt'].item())}: {label(regime)}")
    return finish(ax, MARGIN, zero=True)


@styled
def scores(run: xr.Dataset, prompt: str | None = None, *, ax: Axes | None = None) -> Axes:
    """One prompt's option scores by layer, relative to their mean.

    Example:
        >>> ax = tlt.plot.scores(run, prompts[0].id)
    """
    run = style.one_prompt(run, prompt, "score")
    score, ax = run["score"][0].dropna("option"), style.axes(ax)
    for i, option in enumerate(score["option"].values):
        is_answer = option == run["answer"].item()
        text = run["choice_text"].sel(option=option).item() if "choice_text" in run else option
        name = literal(text, 32) + " (answer)" * is_answer
        ax.plot(
            run["layer"], score[:, i] - score.mean("option"), label=name, linewidth=1.2 + is_answer, **line(None, i)
        )
    ax.set_title(literal(run["prompt"].item()))
    return finish(ax, "Score − mean of the options (logits)", zero=True)


@styled
def margins(
    run: xr.Dataset,
    *,
    by: By = None,
    variable: Literal["margin", "drift", "boundary"] = "margin",
    ax: Axes | None = None,
) -> Axes:
    """Each group's median ``"margin"``, ``"drift"`` or ``"boundary"`` by layer, with the middle half as a band.

    Example:
        >>> ax = tlt.plot.margins(run, by=tlt.regimes(run))
    """
    names = {"margin": MARGIN, "drift": "Drift (logits)", "boundary": "Boundary distance (logits)"}
    check_choice("variable", variable, names)
    run = with_margins(run)
    groups, ax = Groups.to_pool(run, by), style.axes(ax)
    for i, (name, rows) in enumerate(zip(groups.names, groups.members(), strict=True)):
        quartiles = np.quantile(run[variable].values[rows], [0.5, 0.25, 0.75], axis=0)
        band(ax, run["layer"], quartiles, f"{label(name)} ({len(rows)})", **line(name, i))
    ax.set_title("Median and interquartile range")
    return finish(ax, names[variable], zero=True)


@styled
def state_motion(run: xr.Dataset, *, by: By = None, ax: Any = None) -> Any:
    """The margin entering each block against what the block does to it, with a panel for each group.

    Example:
        >>> ax = tlt.plot.state_motion(run, by=tlt.regimes(run))
    """
    run = with_margins(run)
    groups, state, motion = Groups.to_pool(run, by), run["margin"].values[:, :-1], run["drift"].values[:, 1:]
    drawn, axs, _ = style.panels(ax, len(groups.names), (2.9, 2.4))
    for panel, name, rows in zip(axs, groups.names, groups.members(), strict=True):
        layer = np.tile(run["layer"].values[1:], len(rows))
        points = panel.scatter(
            state[rows], motion[rows], c=layer, s=6, alpha=0.7, linewidths=0, cmap="viridis", rasterized=True
        )
        panel.axvline(0, color=style.BLACK, linewidth=0.6)
        if panel is not axs[0]:
            panel.sharex(axs[0])
            panel.sharey(axs[0])
        finish(panel, "Drift (logits)", "Margin before the block (logits)", zero=True).set_title(
            f"{label(name)} ({len(rows)})"
        )
    axs[0].autoscale()
    style.colorbar(points, drawn, axs, "Layer", integer=True)
    return drawn


@styled
def contributions(terms: xr.DataArray, *, by: By = None, ax: Any = None) -> Any:
    """The mean of each term from `decompose` by layer, with 95% intervals and a panel for each group.

    Example:
        >>> ax = tlt.plot.contributions(tlt.decompose(run), by=tlt.regimes(run))
    """
    if not (isinstance(terms, xr.DataArray) and {"layer", "component"} <= set(terms.dims)):
        raise TrajectoryError("contributions draws the result of tlt.decompose(run).")
    terms = (terms if "prompt" in terms.dims else terms.expand_dims("prompt")).transpose("prompt", "layer", "component")
    groups = Groups.to_pool(terms, by)
    drawn, axs, columns = style.panels(ax, len(groups.names), (3.1, 2.3))
    for p, (panel, name, rows) in enumerate(zip(axs, groups.names, groups.members(), strict=True)):
        estimate = mean_interval(terms.values[rows], 0, parents=parents_of(terms.isel(prompt=rows)))
        for i, component in enumerate(terms["component"].values):
            band(panel, terms["layer"], estimate[..., i], label(component), **line(component, i))
        if p:
            panel.sharey(axs[0])
        finish(panel, "" if p % columns else "Change of margin (logits)", zero=True, legend=p == columns - 1)
        panel.set_title(f"{label(name)} ({len(rows)})")
    axs[0].autoscale()
    return drawn


@styled
def regimes(
    run: xr.Dataset | Iterable[xr.Dataset],
    *,
    by: By = None,
    tail: int | None = None,
    floor: float = FLOOR,
    ax: Axes | None = None,
) -> Axes:
    """The share of each regime, with a bar for each run or group.

    Example:
        >>> ax = tlt.plot.regimes(run, by="subject")
    """
    runs, bars = [run] if isinstance(run, xr.Dataset) else list(run), []
    for part in map(with_margins, runs):
        groups, regime = Groups.to_pool(part, by), stability(part, tail=tail, floor=floor)["regime"].values
        for name, rows in zip(groups.names, groups.members(), strict=True):
            words = [style.model_name(part)] * (by is None or len(runs) > 1) + [label(name)] * (by is not None)
            bars.append((f"{', '.join(words)} ({len(rows)})", regime[rows]))
    ax, left = style.axes(ax, (6.4, 1.1 + 0.3 * len(bars))), np.zeros(len(bars))
    for name in regime_names(np.concatenate([regime for _, regime in bars])):
        share = np.array([100 * np.mean(regime == name) for _, regime in bars])
        drawn = ax.barh(range(len(bars)), share, 0.7, left, color=style.NAMED[name], label=label(name))
        ink = "white" if name.startswith("stable") else style.BLACK
        ax.bar_label(drawn, [f"{value:.0f}" if value >= 5 else "" for value in share], label_type="center", color=ink)
        left += share
    ax.set_yticks(range(len(bars)), [name for name, _ in bars])
    ax.set(xlim=(0, 100), ylim=(len(bars) - 0.5, -0.5))
    return finish(ax, "", "Share of prompts (%)")
