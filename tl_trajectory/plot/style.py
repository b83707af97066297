"""The look of every figure: colours, axes, panels and legends."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import to_rgba_array
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import offset_copy
from numpy.typing import ArrayLike

from ..analysis.decisions.regimes import as_of_an_answer
from ..analysis.reporting.cells import sides_of
from ..errors import TrajectoryError
from ..results.schema import Array
from ..results.selection import require
from .labels import fonts

# Okabe and Ito's colours, which stay apart under colour blindness.
BLUE = "#0072B2"
RED = "#D55E00"
SKY = "#56B4E9"
ORANGE = "#E69F00"
GREEN = "#009E73"
PINK = "#CC79A7"
BLACK = "#222222"
PALE = 0.3  # the opacity of what chance or rounding could explain
BAND = 0.18  # the opacity of an interval
GREY = "#888888"
CYCLE = (BLUE, ORANGE, GREEN, RED, SKY, PINK, BLACK)
NAMED = {
    **{"stable_correct": BLUE, "stable_wrong": RED, "unstable_correct": SKY, "unstable_wrong": ORANGE},
    **{"stable": GREEN, "unstable": PINK, "shuffled": GREY},
    **{"attention": BLUE, "cross_attention": GREEN, "mlp": ORANGE, "switch": GREY, "edit": PINK, "lens": SKY},
}
DASHES = ("-", "--", ":", "-.")
DEFAULTS = {"font.size": 9, "axes.titlesize": "medium", "legend.frameon": False, "legend.fontsize": "small"}
DEFAULTS |= {"axes.spines.top": False, "axes.spines.right": False}
NARROW = 4.5  # inches, below which a legend no longer fits beside its axes

# What a figure of several panels draws on: one axes, which is divided, or one for each panel.
Panels = Axes | Sequence[Axes] | Array | None
P = ParamSpec("P")
R = TypeVar("R")


class Palette:
    """The colours of the two `Sides` of a result's shifts.

    Blue and red say what a part does for the answer. An edit that raises it may well remove a red part.
    """

    def __init__(self, result: xr.Dataset) -> None:
        self.sides = sides_of(result)
        self.colors = (BLUE, RED) if self.sides.is_of_parts else (GREEN, PINK)

    def legend(self, joint: str = "\n") -> str:
        """What each colour means."""
        names = ("blue", "red") if self.sides.is_of_parts else ("green", "pink")
        return joint.join(f"{name} {does}" for name, does in zip(names, self.sides.words, strict=True))


def _is_users(setting: Any) -> bool:
    return bool(mpl.rcParams[setting] != mpl.rcParamsDefault[setting])


def styled(plot: Callable[P, R]) -> Callable[P, R]:
    """Draw under the package's style wherever the user has not chosen one, and leave their settings as they were."""

    @functools.wraps(plot)
    def draw(*args: P.args, **kwargs: P.kwargs) -> R:
        settings: Any = {name: value for name, value in DEFAULTS.items() if not _is_users(name)}
        settings["font.family"], _ = fonts()
        settings |= {"text.usetex": False, "text.parse_math": True}  # a prompt's text must never be run as TeX
        # Not `rc_context`: it would also undo a notebook's switch to showing figures, which the first one makes.
        before: Any = {name: mpl.rcParams[name] for name in settings}
        mpl.rcParams.update(settings)
        try:
            return plot(*args, **kwargs)
        finally:
            mpl.rcParams.update(before)

    return draw


def line(name: object, index: int) -> dict[str, Any]:
    """A series' colour; past the palette's end the dashes change."""
    users_colors = mpl.rcParams["axes.prop_cycle"].by_key().get("color") if _is_users("axes.prop_cycle") else None
    colors = users_colors or CYCLE
    branch = str(name).removesuffix("_rescale")
    if branch != str(name) and branch in NAMED:
        return {"color": NAMED[branch], "linestyle": "--"}
    dashes = DASHES[index // len(colors) % len(DASHES)]
    return {"color": NAMED.get(as_of_an_answer(str(name)), colors[index % len(colors)]), "linestyle": dashes}


def axes(ax: Axes | None, size: tuple[float, float] = (5.8, 3.3)) -> Axes:
    """The user's axes, or new ones: of this size, unless the user has set one."""
    if ax is None:
        ax = plt.subplots(figsize=None if _is_users("figure.figsize") else size, layout="constrained")[1]
    ax.tick_params(labelfontfamily=mpl.rcParams["font.family"])  # ticks can be made later, outside the style
    return ax


def inches(ax: Any) -> tuple[float, float]:
    """About how large the axes are, with their labels."""
    width, height = ax.figure.bbox.size / ax.figure.dpi
    place = ax.get_subplotspec()
    if place is None:
        return width * ax.get_position().width, height * ax.get_position().height
    n_rows, n_columns = place.get_topmost_subplotspec().get_gridspec().get_geometry()
    return width / n_columns, height / n_rows


def fitting(width: float, height: float, n_characters: int) -> float:
    """The font size, at most a small one, at which so many characters fit a cell of so many inches."""
    return float(min(0.8 * mpl.rcParams["font.size"], 72 * width / (0.62 * n_characters), 72 * height / 1.15))


def panels(ax: Any, n: int, size: tuple[float, float], columns: int | None = None) -> tuple[Any, list[Axes], int]:
    """Axes for `n` panels: what the plot returns, the panels, and their number of columns.

    One given axes is divided, and several given ones are used as they are.
    """
    columns = columns or (n if n <= 3 else math.ceil(n**0.5))
    width = size[0] * columns + 1
    if ax is None and _is_users("figure.figsize"):
        width = mpl.rcParams["figure.figsize"][0]
        columns = max(1, min(columns, int(width / size[0] + 0.4)))
    rows = math.ceil(n / columns)
    if n == 1 and not isinstance(ax, Sequence | np.ndarray):
        ax = axes(ax, (size[0] + 1.6, size[1] + 0.6))
        return ax, [ax], 1
    if isinstance(ax, Axes):
        if len(ax.child_axes) == n:  # it was divided for an earlier condition
            return ax, cast("list[Axes]", ax.child_axes), columns
        ax.set_axis_off()
        insets = []
        for place in range(n):
            row, column = divmod(place, columns)
            corner = ((column + 0.15) / columns, (rows - row - 0.85) / rows)
            insets.append(ax.inset_axes((*corner, 0.8 / columns, 0.7 / rows)))
        return ax, insets, columns
    if ax is None:
        ax = plt.subplots(rows, columns, figsize=(width, size[1] * rows + 0.3), layout="constrained")[1]
        for spare in np.ravel(ax)[n:]:
            spare.set_axis_off()
    if np.size(ax) < n:
        raise TrajectoryError(f"This figure has {n} panels, but ax= has {np.size(ax)}.")
    return ax, list(np.ravel(ax)[:n]), columns


def finish(ax: Axes, y: str, x: str = "Layer", *, zero: bool = False, legend: bool = True) -> Axes:
    """Label the axes, and add any legend."""
    ax.set(xlabel=x, ylabel=y)
    if x == "Layer":
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if zero:
        ax.axhline(0, color=BLACK, linewidth=0.6, zorder=1)
    if legend and ax.get_legend_handles_labels()[0]:
        _add_legend(ax)
    return ax


def _add_legend(ax: Any) -> None:
    """Outside the axes where the figure's layout makes room for it, and else inside."""
    labels = ax.get_legend_handles_labels()[1]
    is_wide = ax.figure.bbox.width / ax.figure.dpi >= NARROW
    compact = {"handlelength": 1.4, "columnspacing": 1, "labelspacing": 0.3}
    if ax.figure.figure.get_layout_engine() is None:
        ax.legend(loc="best", ncols=1 + (len(labels) > 4), **compact)
    elif is_wide:
        ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0, ncols=math.ceil(len(labels) / 16))
    else:
        below = offset_copy(ax.transAxes, ax.figure, y=-3.3 * mpl.rcParams["font.size"], units="points")
        columns = max(1, 50 // (6 + max(map(len, labels))))
        ax.legend(loc="upper center", bbox_to_anchor=(0.45, 0), bbox_transform=below, ncols=columns, **compact)


def once(ax: Axes, text: str) -> str | None:
    """The label of a mark that several series share: none, if the legend has it already."""
    return None if text in ax.get_legend_handles_labels()[1] else text


def thinned_ticks(axis: Axis, labels: Sequence[str], most: int, **text: Any) -> None:
    """Label the places 0, 1, 2, …: all of them, or at most so many at equal steps."""
    step = math.ceil(len(labels) / most)
    axis.set_ticks(range(0, len(labels), step), labels[::step], **text)


def band(ax: Axes, x: ArrayLike, estimate: Sequence[Array] | Array, **style: Any) -> None:
    """A line and its interval, from (value, low, high)."""
    ax.plot(x, estimate[0], **style)
    ax.fill_between(x, estimate[1], estimate[2], color=style["color"], alpha=BAND, linewidth=0)


def whiskers(estimate: Array) -> Array:
    """(value, low, high) as matplotlib's error bars."""
    return np.nan_to_num([estimate[0] - estimate[1], estimate[2] - estimate[0]]).clip(0)


def one_prompt(result: xr.Dataset, prompt: str | None, *names: str, kind: str = "run") -> xr.Dataset:
    """The prompt with this id, or the result's only one, with its `prompt` dimension."""
    result = require(result, *names, kind=kind)
    result = result if "prompt" in result.dims else result.expand_dims("prompt")
    if prompt is None and result.sizes["prompt"] == 1:
        return result
    if prompt not in result.indexes["prompt"]:
        raise TrajectoryError(
            f"Choose one prompt by its id, such as prompt={result['prompt'].values[0]!r}; got {prompt!r}."
        )
    return result.sel(prompt=[prompt])


def colorbar(image: ScalarMappable, drawn: Any, name: str, integer: bool = False) -> None:
    """One colour scale for one axes, or for all panels."""
    beside = list(np.ravel(drawn))
    ticks = MaxNLocator(6, integer=True) if integer else None
    bar = beside[0].figure.colorbar(image, ax=beside, label=name, ticks=ticks, shrink=0.9, aspect=28)
    bar.outline.set_visible(False)


def about_zero(values: ArrayLike, sign: int = 1) -> dict[str, Any]:
    """A colour scale that is white at 0, blue on the side of `sign`, and red on the other."""
    extent = float(np.abs(np.nan_to_num(np.asarray(values))).max()) or 1.0
    return {"cmap": "RdBu" if sign > 0 else "RdBu_r", "vmin": -extent, "vmax": extent}


def faces(values: Array, is_pale: Array, colors: tuple[str, str] = (BLUE, RED)) -> Array:
    """The colour of each value's mark: the first, or below 0 the second."""
    return to_rgba_array(np.where(values >= 0, *colors), np.where(is_pale, PALE, 1))


def pale_note(is_pale: Array) -> str:
    """The second line of a label, where some marks are pale."""
    return "\npale: within chance or rounding" if is_pale.any() else ""


def dot_unsure(ax: Axes, image: ScalarMappable, estimate: Array, is_unsure: Array) -> bool:
    """Put a dot on each visibly coloured cell that is unsure, and tell whether there is any."""
    is_visible = np.abs(estimate) > 0.02 * image.get_clim()[1]
    rows, columns = np.nonzero(is_unsure & is_visible)
    ax.scatter(columns, rows, 14, BLACK, edgecolors="white", linewidths=0.8)  # the rim shows on a dark cell
    return len(rows) > 0


def scale_of(values: Array) -> dict[str, Any]:
    """The user's colour map over the values' range, or a diverging one if any is negative."""
    defined = values[~np.isnan(values)]
    if not defined.size or defined.min() < 0:
        return about_zero(values)
    return {"vmin": defined.min(), "vmax": defined.max()}
