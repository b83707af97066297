"""The names and colours of a figure's series, and figures of several named conditions."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, TypedDict, TypeVar, Unpack

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import Collection, PolyCollection, QuadMesh
from matplotlib.ticker import MultipleLocator
from matplotlib.transforms import Affine2D
from matplotlib.typing import ColorType

from ..errors import TrajectoryError, listing
from ..results.selection import conditions_of
from . import style
from .labels import literal

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class Look(TypedDict, total=False):
    """What a figure's lines are called, and their colour. Several lines of one colour differ in their dashes."""

    label: str | None
    color: ColorType | None


class Pen:
    """Styles the series of one call. Colours go on from those that the axes have already."""

    def __init__(self, ax: Axes, n_series: int = 1, **look: Unpack[Look]) -> None:
        if unknown := look.keys() - Look.__annotations__.keys():
            raise TypeError(f"This figure takes no argument {listing(sorted(unknown))}.")
        self.n_series = n_series
        self.n_earlier = max(len(ax.get_legend_handles_labels()[0]), len(ax.collections))
        self.label = look.get("label")
        self.color = look.get("color")

    def __call__(self, text: str | None, index: int = 0, name: object = None, **overrides: Any) -> dict[str, Any]:
        """The keywords of one series. A `name` that has a colour of its own, as a regime's does, gets that."""
        if self.label is not None:
            text = literal(self.label) + (f", {text}" if self.n_series > 1 and text else "")
        if self.color is not None:
            dashes = style.DASHES[index % len(style.DASHES)]
            return {"label": text, "color": self.color, "linestyle": dashes} | overrides
        return {"label": text, **style.line(None if self.n_earlier else name, self.n_earlier + index)} | overrides


def condition_colors(names: list[Any]) -> list[ColorType]:
    """From dark to light in the order of the names, where all are numbers; else the usual colours, while they last."""
    numbers = pd.to_numeric(pd.Series(list(map(str, names))), errors="coerce")
    if numbers.isna().any() or len(names) < 2:
        usual = [style.line(None, index)["color"] for index in range(len(names))]
        many = mpl.colormaps["tab20" if len(names) <= 20 else "turbo"].resampled(max(20, len(names)))
        return usual if len(set(usual)) == len(usual) else list(map(many, range(len(names))))
    return [mpl.colormaps["viridis"](0.85 * (rank - 1) / (len(names) - 1)) for rank in numbers.rank()]


def _taking_conditions(plot: Callable[..., Any], draw_all: Callable[..., Any]) -> Any:
    first = next(iter(inspect.signature(plot).parameters))

    @functools.wraps(plot)
    def draw(*args: Any, **kwargs: Any) -> Any:
        conditions = conditions_of(args[0] if args else kwargs.get(first))
        if conditions is None:
            return plot(*args, **kwargs)
        if {"label", "color"} & kwargs.keys():
            raise TrajectoryError(
                "Conditions get their labels and colours from their names. Draw each with ax= instead."
            )
        kwargs.pop(first, None)
        return draw_all(conditions, *args[1:], **kwargs)

    return style.styled(draw)


def overlaid(plot: Callable[Concatenate[T, P], R]) -> Callable[Concatenate[T | Mapping[Any, T], P], R]:
    """Let a figure take named conditions, and draw them on the same axes, by relative depth if their depths differ."""

    draw: Any = plot

    def draw_all(conditions: dict[Any, Any], *args: Any, ax: Any = None, **kwargs: Any) -> Any:
        colors = condition_colors(list(conditions))
        y_labels = set()
        depths = [getattr(result, "attrs", {}).get("n_layers", 0) for result in conditions.values()]
        is_relative = all(depths) and len(set(depths)) > 1
        for (name, result), color, depth in zip(conditions.items(), colors, depths, strict=True):
            ax = draw(result, *args, ax=ax, label=str(name), color=color, **kwargs)
            y_labels.add(np.ravel(ax)[0].get_ylabel())
            for panel in np.ravel(ax) if is_relative else ():
                _to_relative_depth(panel, depth)
        for band in (own for panel in np.ravel(ax) for own in panel.findobj(PolyCollection)):
            band.set_alpha(min(style.BAND, 4 * style.BAND / len(conditions)))  # many would hide the lines
        if len(y_labels) > 1:
            quantity, _, _ = min(y_labels).partition(" (")
            np.ravel(ax)[0].set_ylabel(f"{quantity} (units differ)")
        return ax

    return _taking_conditions(plot, draw_all)


def _to_relative_depth(ax: Any, n_layers: int) -> None:
    """Move what was last drawn over layers to the share of the blocks that have run."""
    if ax.get_xlabel() != "Layer":
        return
    to_share = Affine2D().translate(1, 0).scale(1 / n_layers, 1)
    over_layers = (ax.transData, ax.get_xaxis_transform())
    for artist in [*ax.lines, *ax.collections, *ax.patches]:
        if (transform := Artist.get_transform(artist)) in over_layers:
            artist.set_transform(to_share + transform)
        elif isinstance(artist, Collection) and artist.get_offset_transform() is ax.transData:
            artist.set_offset_transform(to_share + ax.transData)
    ax.set(xlim=(0, 1.02), xlabel="Relative depth (1 = the last layer)")
    ax.xaxis.set_major_locator(MultipleLocator(0.2))


def side_by_side(plot: Callable[Concatenate[T, P], R]) -> Callable[Concatenate[T | Mapping[Any, T], P], R]:
    """Let a figure take named conditions, and draw a panel for each, on one scale."""

    draw: Any = plot

    def draw_all(conditions: dict[Any, Any], *args: Any, ax: Any = None, **kwargs: Any) -> Any:
        drawn, panels, _ = style.panels(ax, len(conditions), (4.2, 3.2))
        for panel, (name, result) in zip(panels, conditions.items(), strict=True):
            draw(result, *args, ax=panel, **kwargs)
            panel.set_title(literal(name), pad=18 if panel.child_axes else None)
        _share_scales([inner for panel in panels for inner in (panel, *panel.child_axes) if inner.has_data()])
        return drawn

    return _taking_conditions(plot, draw_all)


def _share_scales(panels: list[Any]) -> None:
    images = [image for panel in panels for image in panel.images]
    images += [mesh for panel in panels for mesh in panel.collections if isinstance(mesh, QuadMesh) and mesh.colorbar]
    if images:
        limits = np.array([image.get_clim() for image in images])
        for image in images:
            image.set_clim(limits.min(), limits.max())
        return
    for axis in "xy":
        limits = np.array([getattr(panel, f"get_{axis}lim")() for panel in panels])
        if (limits[:, 0] < limits[:, 1]).all():  # a list of names runs downward, and is no scale
            for panel in panels:
                panel.set(**{f"{axis}lim": (limits.min(), limits.max())})
    legends = [legend for panel in panels if (legend := panel.get_legend())]
    if len({tuple(text.get_text() for text in legend.get_texts()) for legend in legends}) == 1:
        for legend in legends[:-1]:
            legend.remove()
