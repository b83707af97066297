"""Figures of edges and circuits."""

import re
from collections import defaultdict
from typing import Any, Unpack

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.ticker import NullLocator, ScalarFormatter

from ..analysis.catalog import current, kind_of
from ..analysis.causal.find_circuit import tested_on
from ..analysis.causal.shifts import floor_of, is_doubtful
from ..errors import TrajectoryError, check_count
from . import style
from .labels import in_margin_units
from .series import Look, Pen, overlaid, side_by_side

INPUTS: dict[str, tuple[str, Any]] = {
    "<q>": ("to a query", (0, (4, 1.5))),
    "<k>": ("to a key", (0, (1, 1))),
    "": ("to a value, MLP or logits", "-"),
}
WIDEST = 5.0
Place = tuple[float, float]


def _depth(node: str) -> float:
    """Within a block, attention comes before the MLP."""
    if node in ("input", "logits"):
        return -1 if node == "input" else np.inf
    return int(re.findall(r"\d+", node)[0]) + 0.5 * node.startswith("m")


def places_of(pairs: list[tuple[str, str]]) -> dict[str, Place]:
    """A column for each depth that is used. MLPs lie on the lowest line, and heads above it, near their senders."""
    by_depth = defaultdict(list)
    for node in sorted({node for pair in pairs for node in pair}):
        by_depth[_depth(node)].append(node)
    places: dict[str, Place] = {}
    for column, depth in enumerate(sorted(by_depth)):
        nodes = by_depth[depth]
        if depth % 1 == 0.5 or not 0 <= depth < np.inf:
            places[nodes[0]] = (column, 0 if nodes[0].startswith("m") else 0.35)
            continue
        pull = {node: np.mean([places[start][1] for start, end in pairs if end == node] or [0.5]) for node in nodes}
        stagger = (0.3, 0.7, 0.5)[int(depth) % 3]  # so that a long edge rarely runs through a node
        for row, node in enumerate(sorted(nodes, key=pull.__getitem__)):
            places[node] = (column, 0.2 + 0.8 * (row + stagger) / len(nodes))
    return places


def drawn_edges(result: xr.Dataset, most: int) -> xr.Dataset:
    """Those of a circuit, or the largest of a sweep, from small to large."""
    if kind_of(result).name not in ("circuit", "edge_sweep"):
        raise TrajectoryError(f"Expected a result of find_circuit or edge_sweep, but got {result.attrs['kind']!r}.")
    edges = result[["mean_shift", "mean_shift_low", "mean_shift_high"]]
    edges = edges.isel(edge=result["kept"].values) if "kept" in result else edges
    return edges.isel(edge=np.argsort(np.abs(edges["mean_shift"].values), kind="stable")[-most:])


def ends_of(name: str) -> tuple[str, str]:
    """The two nodes of an edge."""
    sender, receiver = name.split("->")
    return sender, receiver.partition("<")[0]


@side_by_side
def circuit(result: xr.Dataset, most: int | None = None, *, ax: Axes | None = None) -> Axes:
    """The graph, from the input on the left to the logits on the right.

    A blue edge raises the metric, so that patching it lowers that, and a red one lowers it. Widths follow the square
    root of the mean shift, and dashes tell which input of a head an edge feeds. An edge that is not clear is pale.
    `most` draws only the largest edges: by default 200 of a circuit, and 50 of an `edge_sweep`.

    Example:
        >>> ax = tlt.plot.circuit(tlt.edge_sweep(model, prompts[:2], sources=prompts[2], align="end", audit=0), 20)
    """
    check_count("most", most)
    edges = drawn_edges(result, most or (200 if "kept" in result else 50))
    pairs = list(map(ends_of, edges["edge"].values))
    places = places_of(pairs)
    n_columns = int(max(column for column, _ in places.values())) + 1
    ax = style.axes(ax, (float(np.clip(0.56 * n_columns + 1, 6, 16)), 5.6))
    largest = float(np.abs(edges["mean_shift"]).max()) or 1.0
    is_pale = is_doubtful(style.bounds(edges, "mean_shift"), floor_of(result))
    for name, shift, pale in zip(edges["edge"].values, edges["mean_shift"].values, is_pale, strict=True):
        sender, receiver = ends_of(name)
        strength = (abs(shift) / largest) ** 0.5
        _, dashes = INPUTS.get(name[-3:], INPUTS[""])
        opacity = style.PALE if pale else 0.65 + 0.3 * strength
        look = {"linestyle": dashes, "linewidth": 0.5 + WIDEST * strength, "alpha": opacity}
        curve = _curve(places[sender], places[receiver], {"<q>": 0.018, "<k>": -0.018}.get(name[-3:], 0))
        ax.add_patch(PathPatch(curve, fill=False, edgecolor=style.BLUE if shift <= 0 else style.RED, **look))
    for node, place in places.items():
        face = "#FCEBC8" if node.startswith("m") else "white"
        box = {"boxstyle": "round,pad=0.22", "facecolor": face, "edgecolor": style.BLACK, "linewidth": 0.6}
        ax.text(*place, node, ha="center", va="center", fontsize="small", bbox=box, zorder=3)
    keys = [
        Line2D([], [], color=color, label=f"{verb} it")
        for verb, color in (("raises", style.BLUE), ("lowers", style.RED))
    ]
    keys += [Line2D([], [], color=style.BLACK, linestyle=dashes, label=text) for text, dashes in INPUTS.values()]
    keys.append(Line2D([], [], color=style.GREY, linewidth=0.5 + WIDEST, label=f"a shift of {largest:.2g}"))
    title = in_margin_units("The metric", result) + style.pale_note(is_pale)
    ax.legend(handles=keys, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, title=title, handlelength=3)
    n_all = int(result["kept"].sum()) if "kept" in result else result.sizes["edge"]
    ax.set_title(f"{n_all:,} edges" if len(pairs) == n_all else f"The largest {len(pairs)} of {n_all:,} edges")
    ax.set(xlim=(-0.6, n_columns - 0.4), ylim=(-0.2, 1.02))
    ax.set_axis_off()
    return ax


def _curve(start: Place, end: Place, offset: float) -> Path:
    """It leaves and arrives level. Between MLPs it sags, so as to pass under those between."""
    length = end[0] - start[0]
    sag = 0.24 * (1 - np.exp(-length / 6)) if start[1] == end[1] and length > 1 else 0
    points = [
        start,
        (start[0] + length / 2, start[1] - sag),
        (end[0] - length / 2, end[1] + offset - sag),
        (end[0], end[1] + offset),
    ]
    return Path(points, [Path.MOVETO, *[Path.CURVE4] * 3])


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
    pen = Pen.on(ax, len(curves), **look)
    sizes = found["size"].values
    for index, (name, text) in enumerate(curves.items()):
        style.band(ax, sizes, style.bounds(found, name), **pen(text, index, marker="o", markersize=3))
    ax.axhline(1, color=style.GREY, linewidth=0.6)
    ax.axvline(found.attrs["chosen_size"], color=style.GREY, linewidth=0.6, linestyle=":")
    ax.set_xscale("log")
    ax.set_xticks(sizes[np.r_[True, sizes[1:] > 1.3 * sizes[:-1]]])
    ax.xaxis.set(major_formatter=ScalarFormatter(), minor_locator=NullLocator())
    return style.finish(ax, f"Share of the gap, on {tested_on(found)} prompts", "Edges", zero=True)
