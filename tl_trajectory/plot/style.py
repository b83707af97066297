"""The look of every figure, and how users' text gets into one unharmed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..errors import TrajectoryError
from ..results.schema import Array
from ..results.selection import require

# Okabe and Ito's colours, which stay apart under colour blindness.
BLUE, RED, SKY, ORANGE, GREEN, PINK, BLACK, GREY = (
    "#0072B2 #D55E00 #56B4E9 #E69F00 #009E73 #CC79A7 #222222 #888888".split()
)
CYCLE = (BLUE, ORANGE, GREEN, RED, SKY, PINK, BLACK)
NAMED = {
    **{"stable_correct": BLUE, "stable_wrong": RED, "unstable_correct": SKY, "unstable_wrong": ORANGE},
    **{"stable": GREEN, "unstable": PINK, "shuffled": GREY},
    **{"attention": BLUE, "cross_attention": GREEN, "mlp": ORANGE, "switch": GREY, "edit": PINK, "lens": SKY},
}
WORDS = {"mlp": "MLP", "kl": "KL", "kl_to_last": "KL to last"}
FALLBACK_FONTS = (
    "Noto Sans CJK JP,Noto Sans Devanagari,Noto Sans Arabic,Noto Sans Thai,Arial Unicode MS,Hiragino Sans,"
    "Apple SD Gothic Neo,Yu Gothic,Malgun Gothic,Microsoft YaHei,Nirmala UI"
).split(",")
MARGIN = "Margin (logits)"

P = ParamSpec("P")
R = TypeVar("R")


@functools.cache
def _fonts() -> tuple[list[str], frozenset[int]]:
    """The installed fonts to use, and the characters that they cover."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    names = ["DejaVu Sans", *(name for name in FALLBACK_FONTS if name in installed)]
    paths = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in names)
    return names, frozenset(code for path in paths for code in font_manager.get_font(path).get_charmap())


def styled(plot: Callable[P, R]) -> Callable[P, R]:
    """Draw under the package's style, and leave the user's settings as they were."""

    @functools.wraps(plot)
    def draw(*args: P.args, **kwargs: P.kwargs) -> R:
        settings: Any = {"font.family": _fonts()[0], "font.size": 9, "axes.titlesize": 9.5, "legend.frameon": False}
        settings |= {
            "axes.spines.top": False,
            "axes.spines.right": False,
            "text.usetex": False,
            "text.parse_math": True,
        }
        # Not `rc_context`: it would also undo a notebook's switch to showing figures, which the first one makes.
        before: Any = {name: mpl.rcParams[name] for name in settings}
        mpl.rcParams.update(settings)
        try:
            return plot(*args, **kwargs)
        finally:
            mpl.rcParams.update(before)

    return draw


def drawable(text: object) -> str:
    """Text with an escape for each character that is invisible or that no font has."""
    covered = _fonts()[1]
    return "".join(c if c.isprintable() and ord(c) in covered else ascii(c)[1:-1] for c in str(text))


def literal(text: object, most: int = 48) -> str:
    """A user's text as a label: never mathematics, and never hidden from a legend."""
    shown = drawable(text)
    shown = (shown if len(shown) <= most else shown[: most - 1] + "…").replace("$", r"\$")
    return " " + shown if shown.startswith("_") else shown


def label(name: object) -> str:
    """The name of a group, a component or a metric, for a reader."""
    return literal(WORDS.get(str(name), str(name).replace("_", " ")))


def line(name: object, index: int) -> dict[str, Any]:
    """A series' colour; past the palette's end the dashes change."""
    dashes = ("-", "--", ":", "-.")[index // len(CYCLE) % 4]
    return {"color": NAMED.get(str(name), CYCLE[index % len(CYCLE)]), "linestyle": dashes}


def axes(ax: Axes | None, size: tuple[float, float] = (5.8, 3.3)) -> Axes:
    """The user's axes, or new ones."""
    ax = ax if ax is not None else plt.subplots(figsize=size, layout="constrained")[1]
    ax.tick_params(labelfontfamily=_fonts()[0])  # ticks can be made later, outside the style
    return ax


def panels(ax: Any, n: int, size: tuple[float, float], columns: int | None = None) -> tuple[Any, list[Axes], int]:
    """Axes for `n` panels: what the plot returns, the panels, and their number of columns.

    One given axes is divided, and several given ones are used as they are.
    """
    columns = columns or (n if n <= 3 else math.ceil(n**0.5))
    rows = math.ceil(n / columns)
    if n == 1 and not isinstance(ax, Sequence | np.ndarray):
        ax = axes(ax, (size[0] + 1.6, size[1] + 0.6))
        return ax, [ax], 1
    if isinstance(ax, Axes):
        ax.set_axis_off()
        cells = (divmod(i, columns) for i in range(n))
        boxes = (((c + 0.15) / columns, (rows - r - 0.85) / rows, 0.8 / columns, 0.7 / rows) for r, c in cells)
        return ax, [ax.inset_axes(box) for box in boxes], columns
    if ax is None:
        ax = plt.subplots(rows, columns, figsize=(size[0] * columns + 1, size[1] * rows + 0.3), layout="constrained")[1]
        for spare in np.ravel(ax)[n:]:
            spare.set_axis_off()
    if np.size(ax) < n:
        raise TrajectoryError(f"This figure has {n} panels, but ax= has {np.size(ax)}.")
    return ax, list(np.ravel(ax)[:n]), columns


def finish(ax: Axes, y: str, x: str = "Layer", *, zero: bool = False, legend: bool = True) -> Axes:
    """Label the axes, and put any legend beside them."""
    ax.set(xlabel=x, ylabel=y)
    if x == "Layer":
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    if zero:
        ax.axhline(0, color=BLACK, linewidth=0.6, zorder=1)
    if legend and (n := len(ax.get_legend_handles_labels()[0])):
        ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0, ncols=math.ceil(n / 16), fontsize=8)
    return ax


def band(ax: Axes, x: Any, estimate: Sequence[Array] | Array, name: str | None, **style: Any) -> None:
    """A line and its interval, from (value, low, high)."""
    ax.plot(x, estimate[0], label=name, **{"linewidth": 1.6, **style})
    ax.fill_between(x, estimate[1], estimate[2], color=style["color"], alpha=0.18, linewidth=0)


def bounds(result: xr.Dataset, name: str) -> Array:
    """A variable and its interval, as (value, low, high)."""
    return np.stack([result[name + end].values for end in ("", "_low", "_high")])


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


def model_name(result: xr.Dataset) -> str:
    """A result's model, without its organisation or folder."""
    return literal(str(result.attrs["model"]).rstrip("/").rsplit("/", 1)[-1])


def colorbar(image: Any, drawn: Any, axs: Sequence[Axes], name: str, integer: bool = False) -> None:
    """One colour scale for all panels."""
    beside = [drawn] if isinstance(drawn, Axes) else list(np.ravel(drawn))
    ticks = MaxNLocator(6, integer=True) if integer else None
    axs[0].figure.colorbar(image, ax=beside, label=name, ticks=ticks, shrink=0.9, aspect=28).outline.set_visible(False)


def about_zero(values: Any) -> dict[str, Any]:
    """A colour scale that is white at 0, blue above it and red below."""
    extent = float(np.abs(np.nan_to_num(values)).max()) or 1.0
    return {"cmap": "RdBu", "vmin": -extent, "vmax": extent}
