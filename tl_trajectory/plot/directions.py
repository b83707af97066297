"""Figures of directions, of steering along them, and of what the model then writes."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Unpack

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from ..analysis.catalog import current
from ..analysis.causal.steering import has_fair_controls, is_affordable
from ..analysis.causal.texts import score_names, score_table
from ..results.kind import with_intervals
from ..results.selection import conditions_of, require
from . import style
from .labels import in_margin_units, literal
from .series import Look, Pen, overlaid, side_by_side


@overlaid
def direction(found: xr.Dataset, *, ax: Axes | None = None, **look: Unpack[Look]) -> Axes:
    """How well each layer's direction separates held-out prompts.

    Example:
        >>> ax = tlt.plot.direction(tlt.find_direction(model, tlt.sample_prompts("reviews"), label="sentiment"))
    """
    found = require(found, "auc", kind="direction")
    ax = style.axes(ax)
    style.band(ax, found["layer"].values, style.bounds(found, "auc"), **Pen.on(ax, **look)(None))
    ax.axhline(0.5, color=style.GREY, linewidth=0.8, linestyle="--")
    ax.set_ylim(0, 1.02)
    return style.finish(ax, "Held-out AUC (0.5 = chance)")


@side_by_side
def steering(sweep: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The effect against its cost, with a line for each layer and the dose beside each point.

    Grey bars span the controls, which come from shuffled labels and are as long as the direction. A ring marks the
    best layer and dose, if any costs at most `max_cost`. A sweep of plain vectors has neither.

    Example:
        >>> glad = tlt.find_direction(model, tlt.sample_prompts("reviews"), label="sentiment")
        >>> ax = tlt.plot.steering(tlt.steering_sweep(model, prompts[:4], glad, doses=[-1, 1], n_examples=0))
    """
    sweep = current(sweep, kind="steering_sweep")
    ax = style.axes(ax, (6.6, 4.2))
    costs = sweep["loss_rise"].values.ravel()
    if has_fair_controls(sweep):
        least, most = (sweep[name].values.ravel() for name in ("control_least", "control_most"))
        ax.vlines(costs, least, most, color=style.GREY, alpha=0.35, linewidth=4, label="shuffled labels")
    for index, layer in enumerate(sweep["layer"].values):
        own = sweep.sel(layer=layer)
        estimate = style.bounds(own, "mean_shift")
        look: dict[str, Any] = style.line(None, index) | {"marker": "o", "markersize": 3, "elinewidth": 0.8}
        ax.errorbar(own["loss_rise"], estimate[0], style.whiskers(estimate), label=f"layer {layer}", **look)
        font: dict[str, Any] = {"fontsize": "small", "color": look["color"], "ha": "center", "va": "center"}
        font["bbox"] = {"color": "white", "alpha": 0.8, "pad": 0}
        aside = (12, -9) if index % 2 else (-12, 9)  # the points of two layers often lie close together
        for dose, cost, shift in zip(own["dose"].values, own["loss_rise"].values, estimate[0], strict=True):
            text = f"{dose:+g}".replace("-", "−") if dose else ""
            ax.annotate(text, (cost, shift), aside, textcoords="offset points", **font)
    if "best_layer" in sweep and is_affordable(sweep):
        best = sweep.sel(layer=sweep["best_layer"], dose=sweep["best_dose"])
        ax.scatter(
            best["loss_rise"], best["mean_shift"], 110, "none", edgecolors=style.BLACK, label="best within the limit"
        )
    ax.axvline(sweep.attrs["max_cost"], color=style.GREY, linewidth=0.8, linestyle=":", label="limit of the cost")
    ax.set_xscale("symlog", linthresh=0.1)
    ticks = np.array([-0.1, 0, 0.1, 0.3, 1, 3, 10])
    low, high = ax.set_xlim(min(0, costs.min()) - 0.02, 1.4 * max(costs.max(), sweep.attrs["max_cost"]))
    ax.set_xticks(shown := ticks[(low <= ticks) & (ticks <= high)], [f"{tick:g}" for tick in shown])
    return style.finish(
        ax, in_margin_units("Mean shift", sweep), "Rise of the loss on ordinary text (nats a token)", zero=True
    )


@style.styled
def text_scores(scored: xr.Dataset | Mapping[Any, xr.Dataset], *, ax: style.Panels = None) -> Any:
    """Each score of written texts with its interval over prompts, and the share of texts that hit the limit.

    Named conditions stand side by side. If their names are numbers, such as doses, they are joined into a curve.

    Example:
        >>> written = tlt.generate(model, prompts[:4], max_new_tokens=4)
        >>> axes = tlt.plot.text_scores(tlt.score_texts(written, length=lambda text, prompt: len(text)))
    """
    conditions = conditions_of(scored) or {"all": scored}
    table = pd.concat(map(score_table, conditions.values()))
    names = [*dict.fromkeys(name for own in conditions.values() for name in score_names(own)), "hit_limit_share"]
    are_doses = all(isinstance(name, Real) for name in conditions)
    x = np.array(list(conditions), float) if are_doses else np.arange(len(conditions))
    order = x.argsort()
    drawn, panels, _ = style.panels(ax, len(names), (2.6, 2.8))
    for panel, name in zip(panels, names, strict=True):
        estimate = table[list(with_intervals([name]))].to_numpy().T[:, order]
        color = style.GREY if name == names[-1] else style.BLUE
        panel.errorbar(x[order], estimate[0], style.whiskers(estimate), fmt="o-" if are_doses else "o", color=color)
        if not are_doses:
            panel.set_xticks(x, [literal(own, 20) for own in conditions], rotation=30, ha="right")
            panel.set_xlim(-0.5, len(x) - 0.5)
        panel.set_ylabel(f"Mean of “{literal(name)}”")
    panels[-1].set(ylabel="Share of texts that hit the limit", ylim=(-0.05, 1.05))
    return drawn
