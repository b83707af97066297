"""Figures of margins, regimes and contributions."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Unpack

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ..analysis.decisions.contest import with_margins
from ..analysis.decisions.regimes import FLOOR, as_of_an_answer, regime_names, stability
from ..errors import TrajectoryError, check_choice
from ..results.selection import conditions_of
from ..stats.groups import By, Groups
from ..stats.independence import groups_of
from ..stats.intervals import mean_interval
from . import style
from .labels import group_titles, in_margin_units, label, literal, model_name
from .series import Look, Pen, overlaid, side_by_side
from .style import Panels, band, finish, line, styled


@overlaid
def trajectory(
    run: xr.Dataset,
    prompt: str | None = None,
    *,
    tail: int | None = None,
    floor: float = FLOOR,
    ax: Axes | None = None,
    **look: Unpack[Look],
) -> Axes:
    """One prompt's margin by layer, with the tail, the floor and the commitment layer.

    Example:
        >>> ax = tlt.plot.trajectory(run, prompts[0].id)
    """
    run = style.one_prompt(run, prompt)
    settled = stability(run, tail=tail, floor=floor)
    layer = run["layer"].values
    ax = style.axes(ax)
    is_first = not ax.has_data()
    regime = settled["regime"].item()
    series = Pen(ax, **look)("margin", name=regime)
    ax.plot(layer, run["margin"].values[0], marker="o", markersize=3.5, **series)
    if is_first:
        ax.axhspan(-floor, floor, color=style.GREY, alpha=0.25, linewidth=0, label=f"within {floor:g} of a flip")
        first = layer[-settled.attrs["tail"]]
        ax.axvspan(first - 0.4, layer[-1] + 0.4, color=style.GREEN, alpha=0.1, linewidth=0, label="tail")
    if not np.isnan(commitment := settled["commitment_layer"].item()):
        ax.axvline(commitment, color=series["color"], linestyle=":", linewidth=1, label=style.once(ax, "commitment"))
    ax.set_title(literal(run["prompt"].item()) + (f": {label(regime)}" if is_first else ""))
    return finish(ax, in_margin_units("Margin", run), zero=True)


@side_by_side
def scores(run: xr.Dataset, prompt: str | None = None, *, ax: Axes | None = None) -> Axes:
    """One prompt's option scores by layer, relative to their mean.

    Example:
        >>> ax = tlt.plot.scores(run, prompts[0].id)
    """
    run = style.one_prompt(run, prompt, "score")
    score = run["score"][0].dropna("option")
    ax = style.axes(ax)
    for i, option in enumerate(score["option"].values):
        is_answer = option == run["answer"].item()
        text = run["choice_text"].sel(option=option).item() if "choice_text" in run else option
        name = f"{literal(text, 32)} (answer)" if is_answer else literal(text, 32)
        centered = score[:, i] - score.mean("option")
        ax.plot(run["layer"], centered, label=name, linewidth=2.2 if is_answer else 1.2, **line(None, i))
    ax.set_title(literal(run["prompt"].item()))
    return finish(ax, in_margin_units("Score − mean", run), zero=True)


@overlaid
def margins(
    run: xr.Dataset,
    *,
    by: By = None,
    variable: Literal["margin", "drift", "boundary"] = "margin",
    ax: Axes | None = None,
    **look: Unpack[Look],
) -> Axes:
    """Each group's median ``"margin"``, ``"drift"`` or ``"boundary"`` by layer, with the middle half as a band.

    Example:
        >>> ax = tlt.plot.margins(run, by=tlt.regimes(run))
    """
    names = {"margin": "Margin", "drift": "Drift", "boundary": "Boundary distance"}
    check_choice("variable", variable, names)
    run = with_margins(run)
    groups = Groups.to_pool(run, by)
    ax = style.axes(ax)
    pen = Pen(ax, len(groups.names), **look)
    titles = group_titles(groups)
    for index, rows in enumerate(groups.members()):
        quartiles = np.quantile(run[variable].values[rows], [0.5, 0.25, 0.75], axis=0)
        band(ax, run["layer"], quartiles, **pen(titles[index], index, groups.names[index]))
    if groups.sizes.max() > 1:
        ax.set_title("Median and interquartile range")
    return finish(ax, in_margin_units(names[variable], run), zero=True)


@side_by_side
def state_motion(run: xr.Dataset, *, by: By = None, ax: Panels = None) -> Any:
    """The margin entering each block against what the block does to it, with a panel for each group.

    Example:
        >>> ax = tlt.plot.state_motion(run, by=tlt.regimes(run))
    """
    run = with_margins(run)
    groups = Groups.to_pool(run, by)
    state = run["margin"].values[:, :-1]
    motion = run["drift"].values[:, 1:]
    drawn, axs, _ = style.panels(ax, len(groups.names), (2.9, 2.4))
    for panel, title, rows in zip(axs, group_titles(groups), groups.members(), strict=True):
        layer = np.tile(run["layer"].values[1:], len(rows))
        points = panel.scatter(state[rows], motion[rows], c=layer, s=6, alpha=0.7, linewidths=0, rasterized=True)
        panel.axvline(0, color=style.BLACK, linewidth=0.6)
        if panel is not axs[0]:
            panel.sharex(axs[0])
            panel.sharey(axs[0])
        finish(panel, in_margin_units("Drift", run), in_margin_units("Margin before the block", run), zero=True)
        panel.set_title(title)
    axs[0].autoscale()
    style.colorbar(points, drawn, "Layer", integer=True)
    return drawn


@side_by_side
def contributions(terms: xr.DataArray, *, by: By = None, ax: Panels = None) -> Any:
    """The mean of each term from `decompose` by layer, with 95% intervals and a panel for each group.

    Layer 0 mostly cancels the embeddings' arbitrary readout. Net terms are drawn without it, and step terms with it
    shaded. Step terms are biased, and the figure says so.

    Example:
        >>> ax = tlt.plot.contributions(tlt.decompose(run, "net"), by=tlt.regimes(run))
    """
    if not (isinstance(terms, xr.DataArray) and {"layer", "component"} <= set(terms.dims)):
        raise TrajectoryError("contributions draws the result of tlt.decompose(run).")
    terms = terms if "prompt" in terms.dims else terms.expand_dims("prompt")
    terms = terms.transpose("prompt", "layer", "component")
    method = terms.attrs.get("method")
    if method in ("net", "written") and terms.sizes["layer"] > 1:
        terms = terms.drop_sel(layer=0, errors="ignore")
    groups = Groups.to_pool(terms, by)
    drawn, axs, columns = style.panels(ax, len(groups.names), (3.1, 2.3))
    titles = group_titles(groups)
    for place, (panel, rows) in enumerate(zip(axs, groups.members(), strict=True)):
        estimate = mean_interval(terms.values[rows], groups_of(terms.isel(prompt=rows)))
        for i, component in enumerate(terms["component"].values):
            band(panel, terms["layer"], estimate[..., i], label=label(component), **line(component, i))
        if method == "step" and 0 in terms["layer"].values:
            panel.axvspan(-0.4, 0.4, color=style.GREY, alpha=0.2, linewidth=0, label="cancels embeddings")
        if place:
            panel.sharey(axs[0])
        y_label = "" if place % columns else in_margin_units("Term", terms)
        finish(panel, y_label, zero=True, legend=place == columns - 1)
        panel.set_title(titles[place])
    if method == "step" and (legend := axs[columns - 1].get_legend()):
        legend.set_title("Step terms: biased\nagainst the MLP")
    axs[0].autoscale()
    return drawn


@styled
def regimes(
    run: xr.Dataset | Iterable[xr.Dataset] | Mapping[Any, xr.Dataset],
    *,
    by: By = None,
    tail: int | None = None,
    floor: float = FLOOR,
    ax: Axes | None = None,
) -> Axes:
    """The share of each regime, with a bar for each run, condition or group.

    Example:
        >>> ax = tlt.plot.regimes(run, by="subject")
    """
    conditions = conditions_of(run)
    runs = [run] if isinstance(run, xr.Dataset) else list(conditions.values() if conditions else run)
    titles = map(literal, conditions) if conditions else map(model_name, runs)
    bars = []
    for part, title in zip(map(with_margins, runs), titles, strict=True):
        groups = Groups.to_pool(part, by)
        regime = stability(part, tail=tail, floor=floor)["regime"].values
        if by is None:
            bars.append((f"{title} ({len(regime)})", regime))
            continue
        for group, rows in zip(group_titles(groups), groups.members(), strict=True):
            bars.append((f"{title}, {group}" if len(runs) > 1 else group, regime[rows]))
    ax = style.axes(ax, (6.4, 1.1 + 0.3 * len(bars)))
    left = np.zeros(len(bars))
    for name in regime_names(np.concatenate([regime for _, regime in bars])):
        share = np.array([100 * np.mean(regime == name) for _, regime in bars])
        drawn = ax.barh(range(len(bars)), share, 0.7, left, color=style.NAMED[as_of_an_answer(name)], label=label(name))
        ink = "white" if name.startswith("stable") else style.BLACK
        ax.bar_label(drawn, [f"{value:.0f}%" if value >= 8 else "" for value in share], label_type="center", color=ink)
        left += share
    ax.set_yticks(range(len(bars)), [name for name, _ in bars])
    ax.set(xlim=(0, 100), ylim=(len(bars) - 0.5, -0.5))
    return finish(ax, "", "Share of prompts (%), with their number in brackets")
