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
from ..stats.intervals import bounds
from . import style
from .labels import in_margin_units, literal
from .series import Look, Pen, condition_colors, overlaid, side_by_side


@overlaid
def direction(found: xr.Dataset, *, ax: Axes | None = None, **look: Unpack[Look]) -> Axes:
    """How well each layer's direction separates held-out prompts.

    Example:
        >>> ax = tlt.plot.direction(tlt.find_direction(model, tlt.sample_prompts("reviews"), label="sentiment"))
    """
    found = require(found, "auc", kind="direction")
    ax = style.axes(ax)
    style.band(ax, found["layer"].values, bounds(found, "auc"), **Pen(ax, **look)(None))
    ax.axhline(0.5, color=style.GREY, linewidth=0.8, linestyle="--")
    ax.set_ylim(0, 1.02)
    return style.finish(ax, "Held-out AUC (0.5 = chance)")


@side_by_side
def steering(sweep: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The mean shift by dose, with a curve and its intervals for each layer. A dose that costs too much is hollow.

    Grey bars span the controls, which come from shuffled labels and are as long as the direction. A ring marks the
    best layer and dose, if any costs at most `max_cost`. A sweep of plain vectors has neither.

    Example:
        >>> glad = tlt.find_direction(model, tlt.sample_prompts("reviews"), label="sentiment")
        >>> ax = tlt.plot.steering(tlt.steering_sweep(model, prompts[:4], glad, doses=[-1, 1], n_examples=0))
    """
    sweep = current(sweep, kind="steering_sweep")
    ax = style.axes(ax, (6.6, 3.8))
    doses = sweep["dose"].values
    limit = sweep.attrs["max_cost"]
    if has_fair_controls(sweep):
        least, most = sweep["control_least"].min("layer"), sweep["control_most"].max("layer")
        ax.vlines(doses, least, most, color=style.GREY, alpha=0.35, linewidth=6, label="shuffled labels")
    layers = sweep["layer"].values.tolist()
    names = [f"layer {layer}" for layer in layers]
    for layer, name, color in zip(layers, names, condition_colors(names), strict=True):
        own = sweep.sel(layer=layer)
        style.band(ax, doses, bounds(own, "mean_shift"), label=name, color=color)
        faces = [color if cost <= limit else "white" for cost in own["loss_rise"].values]
        ax.scatter(doses, own["mean_shift"], 22, facecolors=faces, edgecolors=color, zorder=3)
    ax.scatter([], [], 22, "white", edgecolors=style.GREY, label=f"costs more than {limit:g}")
    if "best_layer" in sweep and is_affordable(sweep):
        best = sweep.sel(layer=sweep["best_layer"], dose=sweep["best_dose"])
        ax.scatter(best["dose"], best["mean_shift"], 130, "none", edgecolors=style.BLACK, label="best within that")
    return style.finish(ax, in_margin_units("Mean shift", sweep), "Dose (multiples of the direction)", zero=True)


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
        panel.set_xlabel("Condition")
        if not are_doses:
            panel.set_xticks(x, [literal(own, 20) for own in conditions], rotation=30, ha="right")
            panel.set_xlim(-0.5, len(x) - 0.5)
        panel.set_ylabel(f"Mean of “{literal(name)}”")
    panels[-1].set(ylabel="Share of texts that hit the limit", ylim=(-0.05, 1.05))
    return drawn
