"""Figures of what can be read, or decided, before the last layer."""

from typing import Any, Unpack

import xarray as xr
from matplotlib.axes import Axes

from ..analysis.catalog import current
from ..errors import check_choice
from ..results.selection import require
from ..stats.intervals import bounds
from . import style
from .labels import label
from .series import Look, Pen, overlaid, side_by_side
from .style import band, finish, line


@overlaid
def lens_fit(lens: Any, *, ax: Axes | None = None, **look: Unpack[Look]) -> Axes:
    """The held-out KL divergence of a lens from `fit_lens`, or of its `fit`, beside the plain lens's.

    Example:
        >>> ax = tlt.plot.lens_fit(tlt.fit_lens(model, prompts))
    """
    fit = require(getattr(lens, "fit", lens), kind="lens_fit")
    ax = style.axes(ax)
    pen = Pen(ax, 2, **look)
    band(ax, fit["layer"], bounds(fit, "kl"), **pen("fitted lens"))
    band(ax, fit["layer"], bounds(fit, "plain_kl"), **pen("plain lens", 1))
    return finish(ax, "KL from the last layer (nats)", zero=True)


@overlaid
def early_exit(exits: xr.Dataset, *, ax: Axes | None = None, **look: Unpack[Look]) -> Axes:
    """The accuracy of stopping at each layer, and its agreement with the final choice.

    Example:
        >>> ax = tlt.plot.early_exit(tlt.early_exit(run))
    """
    exits = current(exits, kind="early_exit")
    ax = style.axes(ax)
    pen = Pen(ax, 2, **look)
    for i, (name, text) in enumerate({"accuracy": "correct", "agreement": "as the last layer"}.items()):
        if exits[name].notnull().any():
            band(ax, exits["layer"], 100 * bounds(exits, name), **pen(text, i))
    ax.set_ylim(0, 101)
    return finish(ax, "Choices (%)")


@side_by_side
def risk_coverage(exits: xr.Dataset, layer: int | None = None, *, ax: Axes | None = None) -> Axes:
    """The errors among the prompts that each predictor trusts most, at one layer; by default the last.

    Example:
        >>> ax = tlt.plot.risk_coverage(tlt.early_exit(run), 2)
    """
    exits = current(exits, kind="early_exit")
    layers = exits["layer"].values.tolist()
    layer = layers[-1] if layer is None else layer
    check_choice("layer", layer, layers)
    ax = style.axes(ax)
    for i, predictor in enumerate(exits["predictor"].values):
        curve = exits.sel(layer=layer, predictor=predictor)
        look = {"marker": "osD"[i % 3], "markersize": 3, **line(None, i)}
        band(ax, 100 * curve["covered"], 100 * bounds(curve, "risk"), label=label(predictor), **look)
    ax.set(xlim=(0, 101), ylim=(0, None), title=f"Stopping at layer {layer}")
    return finish(ax, "Errors among them (%)", "Most confident prompts (%)")
