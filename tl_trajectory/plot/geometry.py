"""Figures of the Logit-Trajectory paper."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..analysis.catalog import current
from ..errors import check_choice
from ..results.schema import Array
from ..results.selection import require
from . import style
from .style import band, bounds, finish, label, line, styled

Geometries = xr.Dataset | Iterable[xr.Dataset]
MAPS = {
    "magnitude": "Size of the mean update (logits)",
    "cosine": "Cosine with the whole path",
    "mean": "Mean logit change, scaled to 0–1",
    "token_mean": "Mean change per layer (logits)",
    "token_variance": "Variance of change per layer",
}
BASELINES = {"kl": "KL of adjacent layers (nats)", "hidden_cosine": "Cosine of adjacent states"}
BASELINES["logit_cosine"] = "Cosine of adjacent logits"


def _groups(geometry: xr.Dataset) -> list[xr.Dataset]:
    return [geometry.isel(group=i) for i in range(geometry.sizes["group"])] if "group" in geometry.dims else [geometry]


def _curves(geometries: Geometries) -> tuple[Iterator[tuple[Array, xr.Dataset, str, dict[str, Any]]], str]:
    """Each group's x, data, name and style; and the x label. Models of unequal depth share relative depth."""
    given = [current(g, kind="geometry") for g in ([geometries] if isinstance(geometries, xr.Dataset) else geometries)]
    relative, several = (len({g.attrs[name] for g in given}) > 1 for name in ("n_layers", "model"))

    def curves() -> Iterator[tuple[Array, xr.Dataset, str, dict[str, Any]]]:
        for i, part in enumerate(part for geometry in given for part in _groups(geometry)):
            name, layer = part["group"].item(), part["layer"].values
            words = [style.model_name(part)] * several + [label(name)] * (not several or name != "all")
            yield layer / (part.attrs["n_layers"] - 1) if relative else layer, part, ", ".join(words), line(name, i)

    return curves(), "Relative depth" if relative else "Layer"


@styled
def span_map(geometry: xr.Dataset, kind: str = "cosine", *, ax: Any = None) -> Any:
    """A layer × layer map for each group, on one scale. Two fields give rows and columns.

    `kind` is ``"cosine"``, ``"magnitude"`` or ``"mean"``; for the result of `token_span_map` it is
    ``"token_mean"`` or ``"token_variance"``.

    Example:
        >>> axes = tlt.plot.span_map(tlt.aggregate(run, by="subject"), "magnitude")
    """
    check_choice("kind", kind, MAPS)
    geometry = current(geometry, f"span_{kind}", kind="token_span_map" if kind.startswith("token") else "geometry")
    parts, values = _groups(geometry), geometry[f"span_{kind}"].values
    values = values.reshape(len(parts), *values.shape[-2:])
    places, columns, fields = list(range(len(parts))), None, geometry.attrs["by"]
    if len(fields) == 2 and len(parts) > 1 and all(field in geometry.coords for field in fields):
        row, column = (np.unique(geometry[field].values.astype(str), return_inverse=True)[1] for field in fields)
        row, column = (row, column) if row.max() <= column.max() else (column, row)
        columns = int(column.max()) + 1
        places = (row * columns + column).tolist()
    drawn, axs, columns = style.panels(ax, max(places) + 1, (2.0, 2.2) if len(parts) > 4 else (2.6, 2.6), columns)
    defined = values[~np.isnan(values)]
    scale: dict[str, Any] = {
        "cmap": "viridis",
        "vmin": defined.min(initial=np.inf),
        "vmax": defined.max(initial=-np.inf),
    }
    if kind == "mean" or not defined.size:
        low, high = (reduce.reduce(values, axis=(1, 2), keepdims=True) for reduce in (np.fmin, np.fmax))
        values, scale = (values - low) / np.where(high > low, high - low, 1), scale | {"vmin": 0, "vmax": 1}
    elif kind == "token_mean":
        scale = style.about_zero(values)
    for place in set(range(len(axs))) - set(places):
        axs[place].set_axis_off()
    for place, part, matrix in zip(places, parts, values, strict=True):
        panel = axs[place]
        image = panel.imshow(matrix, interpolation="nearest", **scale)
        panel.set(xlabel="End layer" * (place + columns not in places), ylabel="Start layer" * (place % columns == 0))
        panel.set_title("\n".join(map(label, str(part["group"].item()).split(" / "))))
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True))
    style.colorbar(image, drawn, axs, MAPS[kind])
    return drawn


@styled
def coherence(geometry: Geometries, *, held_out: bool = False, ax: Axes | None = None) -> Axes:
    """Coherence by layer with its interval, for each group of one or several results of `aggregate`.

    Example:
        >>> biology = tlt.aggregate(run, by="subject").sel(group="biology")
        >>> ax = tlt.plot.coherence([biology, tlt.aggregate(run)], held_out=True)
    """
    (curves, x_label), ax = _curves(geometry), style.axes(ax)
    for x, part, name, look in curves:
        band(ax, x, bounds(part, "held_out_coherence" if held_out else "coherence"), name, **look)
    return finish(ax, "Held-out coherence" if held_out else "Coherence", x_label)


@styled
def baselines(geometry: xr.Dataset, *, ax: Any = None) -> Any:
    """Coherence beside the scalar baselines, a panel for each.

    Example:
        >>> axes = tlt.plot.baselines(tlt.aggregate(run))
    """
    names = [name for name in BASELINES if name in current(geometry, kind="geometry")]
    drawn, axs, columns = style.panels(ax, 1 + len(names), (3.1, 2.3))
    for x, part, name, look in _curves(geometry)[0]:
        band(axs[0], x, bounds(part, "coherence"), name, **look)
        for panel, baseline in zip(axs[1:], names, strict=True):
            panel.plot(x, part[baseline], label=name, **look)
    for i, (panel, name) in enumerate(zip(axs, ["Coherence", *map(BASELINES.__getitem__, names)], strict=True)):
        finish(panel, name, legend=i == columns - 1)
    return drawn


@styled
def rotation(geometry: Geometries, *, ax: Axes | None = None) -> Axes:
    """The angle between successive centroids, with the fragile and the critical window marked.

    Example:
        >>> ax = tlt.plot.rotation(tlt.aggregate(run, width=1))
    """
    (curves, x_label), ax = _curves(geometry), style.axes(ax)
    markers = {"fragile": "^", "critical": "s"}
    for x, part, name, look in curves:
        ax.plot(x, part["rotation"], label=name, linewidth=1.4, **look)
        for window, marker in markers.items():
            inside = part[window].values
            fill = look["color"] if window == "fragile" else "white"
            ax.plot(
                x[inside],
                part["rotation"].values[inside],
                marker,
                color=look["color"],
                markerfacecolor=fill,
                markersize=6,
            )
    for window, marker in markers.items():
        fill = style.GREY if window == "fragile" else "white"
        ax.plot([], [], marker, color=style.GREY, markerfacecolor=fill, label=f"{window} window")
    return finish(ax, "Rotation (degrees)", x_label)


@styled
def similarity(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Similarity within and between groups for each metric, with intervals.

    Example:
        >>> ax = tlt.plot.similarity(tlt.similarity(run, by="subject"))
    """
    result, ax = require(result, kind="similarity"), style.axes(ax, (6.4, 3.0))
    y = np.arange(result.sizes["metric"])
    for name, shift, color, marker in (("within", -0.12, style.BLUE, "o"), ("between", 0.12, style.ORANGE, "s")):
        x = bounds(result, name)
        ax.errorbar(
            x[0], y + shift, xerr=style.whiskers(x), fmt=marker, color=color, label=f"{name} groups", markersize=4.5
        )
    rows = zip(result["metric"].values, result["gap"].values, strict=True)
    ax.set_yticks(y, [f"{label(metric)} (gap {gap:z.3f})" for metric, gap in rows])
    ax.invert_yaxis()
    return finish(ax, "", "Similarity (cosine)")


@styled
def similarity_matrix(result: xr.Dataset, metric: str = "update", *, ax: Axes | None = None) -> Axes:
    """The group × group similarities of one metric.

    Example:
        >>> ax = tlt.plot.similarity_matrix(tlt.similarity(run, by="subject"))
    """
    check_choice("metric", metric, list(require(result, kind="similarity")["metric"].values))
    names = [label(name) for name in result["group"].values]
    ax = style.axes(ax, (4.2 + 0.2 * len(names), 3.2 + 0.2 * len(names)))
    image = ax.imshow(result["matrix"].sel(metric=metric), cmap="viridis", interpolation="nearest")
    ax.set_xticks(range(len(names)), names, rotation=50, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(names)), names)
    style.colorbar(image, ax, [ax], f"Similarity: {label(metric)}")
    return ax


@styled
def layer_gap(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Where groups part: the gap of the updates at each layer, marked where the corrected p is below 0.05.

    Example:
        >>> ax = tlt.plot.layer_gap(tlt.similarity(run, by="subject"))
    """
    result, ax = require(result, kind="similarity"), style.axes(ax)
    band(ax, result["layer"], bounds(result, "layer_gap"), "gap", color=style.BLUE)
    found = result["layer_gap"].where(result["layer_p_value"] < 0.05)
    ax.plot(result["layer"], found, "o", color=style.BLUE, markersize=4, label="corrected p < 0.05")
    return finish(ax, "Within − between (cosine)", zero=True)


@styled
def probe(sweep: xr.Dataset, metric: str = "auc", *, ax: Axes | None = None) -> Axes:
    """A probe's score against k for each kind of features, ± one standard deviation over seeds.

    Example:
        >>> ax = tlt.plot.probe(tlt.probe(run, "subject", seeds=[0]))
    """
    check_choice("metric", metric, ("auc", "f1", "precision", "recall"))
    sweep, ax = require(sweep, kind="probe_sweep"), style.axes(ax)
    for i, name in enumerate(sweep["features"].values):
        mean, spread = sweep[metric].values[i], sweep[f"{metric}_std"].values[i]
        band(
            ax,
            sweep["k"],
            [mean, mean - spread, mean + spread],
            label(name),
            marker="osD^v"[i % 5],
            markersize=3.5,
            **line(name, i),
        )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax, f"Held-out {metric.upper() if len(metric) < 4 else metric}", "Updates read, k")
