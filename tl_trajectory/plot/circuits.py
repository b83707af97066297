"""Figures of edges and circuits."""

from typing import Any, Unpack

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator, ScalarFormatter

from ..analysis.catalog import current, kind_of
from ..analysis.causal.find_circuit import tested_on
from ..analysis.causal.shifts import floor_of, is_doubtful
from ..analysis.reporting.cells import ends_of
from ..errors import TrajectoryError, check_count
from ..stats.intervals import bounds
from . import style
from .graph import drawing_of
from .labels import in_margin_units
from .series import Look, Pen, overlaid, side_by_side

INPUTS: dict[str, tuple[str, Any]] = {
    "q": ("to a query", (0, (4, 1.5))),
    "k": ("to a key", (0, (1, 1))),
    "": ("to a value, MLP or logits", "-"),
}
WIDEST = 5.0


def most_edges(result: xr.Dataset) -> int:
    """How many are drawn by default."""
    return 200 if "kept" in result else 50


@side_by_side
def circuit(result: xr.Dataset, most: int | None = None, *, ax: Axes | None = None) -> Axes:
    """The graph, from the input on the left to the logits on the right. 9.6 is head 6 of layer 9.

    A blue edge supports the answer, and a red one works against it. Widths follow the square root of the mean shift,
    and dashes tell which input of a head an edge feeds. An edge that is not clear is pale.
    `most` draws only the largest edges: by default 200 of a circuit, and 50 of an `edge_sweep`.

    Example:
        >>> ax = tlt.plot.circuit(tlt.edge_sweep(model, prompts[:2], sources=prompts[2], align="end", audit=0), 20)
    """
    check_count("most", most, optional=True)
    if kind_of(result).name not in ("circuit", "edge_sweep"):
        raise TrajectoryError(f"Expected a result of find_circuit or edge_sweep, but got {result.attrs['kind']!r}.")
    edges = result[["mean_shift", "mean_shift_low", "mean_shift_high"]]
    edges = edges.isel(edge=result["kept"].values) if "kept" in result else edges
    n_all = edges.sizes["edge"]
    edges = edges.isel(
        edge=np.argsort(-np.abs(edges["mean_shift"].values), kind="stable")[: most or most_edges(result)]
    )
    names = edges["edge"].values.tolist()
    drawing = drawing_of(names)
    ax = style.axes(ax, (max(6.5, 0.68 * drawing.n_columns), 1.2 + 0.42 * (drawing.top - drawing.bottom)))
    palette = style.Palette(result)
    sides, colors = palette.sides, palette.colors
    shifts = edges["mean_shift"].values
    largest = abs(shifts[0]) or 1.0
    is_pale = is_doubtful(bounds(edges, "mean_shift"), floor_of(result))
    for name, route, shift, pale in reversed(list(zip(names, drawing.routes, shifts, is_pale, strict=True))):
        strength = (abs(shift) / largest) ** 0.5
        _, dashes = INPUTS.get(ends_of(name)[2], INPUTS[""])
        opacity = style.PALE if pale else 0.65 + 0.3 * strength
        look = {"linestyle": dashes, "linewidth": 0.5 + WIDEST * strength, "alpha": opacity}
        ax.plot(*route.T, color=colors[int(sides.sign * shift < 0)], **look)
    for node, place in drawing.nodes.items():
        face = "#FCEBC8" if node.startswith("MLP") else "white"
        box = {"boxstyle": "round,pad=0.22", "facecolor": face, "edgecolor": style.BLACK, "linewidth": 0.6}
        ax.text(
            *place,
            node.removeprefix("head ").replace("MLP ", "MLP\n"),
            ha="center",
            va="center",
            fontsize="small",
            bbox=box,
            zorder=3,
        )
    keys = [Line2D([], [], color=color, label=does) for color, does in zip(colors, sides.words, strict=True)]
    keys += [Line2D([], [], color=style.BLACK, linestyle=dashes, label=text) for text, dashes in INPUTS.values()]
    keys.append(Line2D([], [], color=style.GREY, linewidth=0.5 + WIDEST, label=f"a shift of {largest:.2g}"))
    title = in_margin_units("Shifts", result) + style.pale_note(is_pale)
    ax.legend(handles=keys, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, title=title, handlelength=3)
    ax.set_title(f"{n_all:,} edges" if len(names) == n_all else f"The largest {len(names)} of {n_all:,} edges")
    ax.set(xlim=(-0.5, drawing.n_columns - 0.5), ylim=(drawing.bottom, drawing.top))
    ax.set_axis_off()
    return ax


@overlaid
def faithfulness(found: xr.Dataset, *, ax: Axes | None = None, **look: Unpack[Look]) -> Axes:
    """Faithfulness and error in the test, by size, beside random circuits and the circuit's complement.

    Example:
        >>> found = tlt.find_circuit(model, prompts, sources="zeros", metric="kl", size=40, method="ranked", steps=1)
        >>> ax = tlt.plot.faithfulness(found)
    """
    found = current(found, kind="circuit")
    curves = {
        "faithfulness": "circuit",
        "error": "its error by prompt",
        "complement_faithfulness": "all but the circuit",
        "random_faithfulness": "random edges",
    }
    ax = style.axes(ax)
    pen = Pen(ax, len(curves), **look)
    sizes = found["size"].values
    for index, (name, text) in enumerate(curves.items()):
        style.band(ax, sizes, bounds(found, name), **pen(text, index, marker="o", markersize=3))
    ax.axhline(1, color=style.GREY, linewidth=0.6)
    ax.axvline(found.attrs["chosen_size"], color=style.GREY, linewidth=0.6, linestyle=":")
    ax.set_xscale("log")
    ax.set_xticks(sizes[np.r_[True, sizes[1:] > 1.3 * sizes[:-1]]])
    ax.xaxis.set(major_formatter=ScalarFormatter(), minor_locator=NullLocator())
    return style.finish(
        ax, f"Share of the gap, on {found.sizes['prompt']:,} {tested_on(found)} prompts", "Edges", zero=True
    )
