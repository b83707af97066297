"""Figures of the Logit-Trajectory paper."""

from collections.abc import Iterable
from typing import Any, Literal, Unpack

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..analysis.catalog import current
from ..analysis.geometry.aggregate import windows_of
from ..errors import TrajectoryError, check_choice
from ..results.schema import Array
from ..results.selection import require
from ..stats.intervals import bounds
from . import style
from .labels import label, model_name
from .series import Look, Pen, overlaid, side_by_side
from .style import Panels, band, finish, line

Geometries = xr.Dataset | Iterable[xr.Dataset]
MapKind = Literal["magnitude", "cosine", "mean", "token_mean", "token_variance"]
MAPS: dict[MapKind, str] = {
    "magnitude": "Size of the mean update (logits)",
    "cosine": "Cosine with the whole path",
    "mean": "Mean logit change, scaled to 0–1",
    "token_mean": "Mean change per layer (logits)",
    "token_variance": "Variance of change per layer",
}
BASELINES = {
    "kl": "KL of adjacent layers (nats)",
    "hidden_cosine": "Cosine of adjacent states",
    "logit_cosine": "Cosine of adjacent logits",
}


def _groups(geometry: xr.Dataset) -> list[xr.Dataset]:
    return [geometry.isel(group=i) for i in range(geometry.sizes["group"])] if "group" in geometry.dims else [geometry]


def _estimate(name: str, results: list[xr.Dataset], corrected: bool | None) -> str:
    """The variable to draw. By default it is the corrected one, unless the result lacks that."""
    better = name.replace("gap", "corrected_gap") if "gap" in name else f"corrected_{name}"
    if corrected is None:
        is_stored = all(better in result for result in results)
        corrected = is_stored and any(result[better].notnull().any() for result in results)
    for result in results if corrected else ():
        require(result, better, kind=result.attrs["kind"])
    return better if corrected else name


def _curves(geometries: Geometries, ax: Axes, look: Look) -> tuple[list[tuple[Array, xr.Dataset, dict[str, Any]]], str]:
    """Each group's x, data and style; and the x label. Models of unequal depth share relative depth."""
    listed = [geometries] if isinstance(geometries, xr.Dataset) else geometries
    parts = [part for geometry in listed for part in _groups(current(geometry, kind="geometry"))]
    is_relative = len({part.attrs["n_layers"] for part in parts}) > 1
    has_models = len({part.attrs["model"] for part in parts}) > 1
    pen = Pen(ax, len(parts), **look)
    curves = []
    for index, part in enumerate(parts):
        name = part["group"].item()
        words = [model_name(part)] if has_models else []
        if not has_models or name != "all":
            words.append(label(name))
        x = (part["layer"].values + 1) / part.attrs["n_layers"] if is_relative else part["layer"].values
        curves.append((x, part, pen(", ".join(words), index, name)))
    return curves, "Relative depth" if is_relative else "Layer"


@side_by_side
def span_map(
    geometry: xr.Dataset, kind: MapKind = "cosine", *, corrected: bool | None = None, ax: Panels = None
) -> Any:
    """A layer × layer map for each group, on one scale. Two fields give rows and columns.

    `kind` is ``"cosine"``, ``"magnitude"`` or ``"mean"``; for the result of `token_span_map` it is
    ``"token_mean"`` or ``"token_variance"``. The cosine is the corrected one, and with ``corrected=False`` the paper's.

    Example:
        >>> axes = tlt.plot.span_map(tlt.aggregate(run, by="subject"), "magnitude")
    """
    check_choice("kind", kind, MAPS)
    geometry = current(geometry, f"span_{kind}", kind="token_span_map" if kind.startswith("token") else "geometry")
    parts = _groups(geometry)
    name = _estimate(f"span_{kind}", [geometry], corrected)
    values = geometry[name].values
    values = values.reshape(len(parts), *values.shape[-2:])
    places = list(range(len(parts)))
    columns = None
    fields = geometry.attrs["by"]
    if len(fields) == 2 and len(parts) > 1 and all(field in geometry.coords for field in fields):
        codes = [np.unique(geometry[field].values.astype(str), return_inverse=True)[1] for field in fields]
        row, column = sorted(codes, key=np.max)  # the field with more values runs across
        columns = int(column.max()) + 1
        places = (row * columns + column).tolist()
    drawn, axs, columns = style.panels(ax, max(places) + 1, (2.0, 2.2) if len(parts) > 4 else (2.6, 2.6), columns)
    scale = style.scale_of(values)
    if kind == "mean":
        low = np.fmin.reduce(values, axis=(1, 2), keepdims=True)
        high = np.fmax.reduce(values, axis=(1, 2), keepdims=True)
        values = (values - low) / np.where(high > low, high - low, 1)
        scale = {"vmin": 0, "vmax": 1}
    elif kind in ("cosine", "token_mean"):
        scale = style.about_zero(values)
    for place in set(range(len(axs))) - set(places):
        axs[place].set_axis_off()
    for place, part, matrix in zip(places, parts, values, strict=True):
        panel = axs[place]
        image = panel.imshow(matrix, origin="lower", interpolation="nearest", **scale)
        if place + columns not in places:
            panel.set_xlabel("End layer")
        if place % columns == 0:
            panel.set_ylabel("Start layer")
        panel.set_title("\n".join(map(label, str(part["group"].item()).split(" / "))))
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True))
    style.colorbar(image, drawn, MAPS[kind] + (", corrected" if name.startswith("corrected") else ""))
    return drawn


@overlaid
def coherence(
    geometry: Geometries,
    *,
    held_out: bool = False,
    corrected: bool | None = None,
    ax: Axes | None = None,
    **look: Unpack[Look],
) -> Axes:
    """Coherence by layer with its interval, for each group of one or several results of `aggregate`.

    It is the corrected one. ``corrected=False`` gives the paper's, and ``held_out=True`` the held-out one. Those two
    depend on a group's size.

    Example:
        >>> biology = tlt.aggregate(run, by="subject").sel(group="biology")
        >>> ax = tlt.plot.coherence([biology, tlt.aggregate(run)])
    """
    if held_out and corrected:
        raise TrajectoryError("Choose either held_out=True or corrected=True.")
    ax = style.axes(ax)
    curves, x_label = _curves(geometry, ax, look)
    variable = "held_out_coherence" if held_out else _estimate("coherence", [part for _, part, _ in curves], corrected)
    for x, part, series in curves:
        band(ax, x, bounds(part, variable), **series)
    return finish(ax, label(variable).capitalize(), x_label)


@overlaid
def baselines(geometry: xr.Dataset, *, ax: Panels = None, **look: Unpack[Look]) -> Any:
    """Coherence beside the scalar baselines, a panel for each.

    Example:
        >>> axes = tlt.plot.baselines(tlt.aggregate(run))
    """
    names = [name for name in BASELINES if name in current(geometry, kind="geometry")]
    first = _estimate("coherence", [geometry], None)
    drawn, axs, columns = style.panels(ax, 1 + len(names), (3.1, 2.3))
    curves, _ = _curves(geometry, axs[0], look)
    for x, part, series in curves:
        band(axs[0], x, bounds(part, first), **series)
        for panel, baseline in zip(axs[1:], names, strict=True):
            panel.plot(x, part[baseline], **series)
    y_labels = [label(first).capitalize(), *(BASELINES[name] for name in names)]
    for place, panel in enumerate(axs):
        finish(panel, y_labels[place], legend=place == columns - 1)
    return drawn


@overlaid
def rotation(
    geometry: Geometries, *, corrected: bool | None = None, ax: Axes | None = None, **look: Unpack[Look]
) -> Axes:
    """The angle between successive centroids, with the fragile and the critical window marked.

    It is the corrected angle, with its interval. ``corrected=False`` gives the paper's angle and windows, as does a
    geometry that was aggregated so.

    Example:
        >>> ax = tlt.plot.rotation(tlt.aggregate(run, width=1))
    """
    ax = style.axes(ax)
    curves, x_label = _curves(geometry, ax, look)
    # The squares are hollow and the larger, so that a layer of both windows shows both.
    markers: dict[str, dict[str, Any]] = {
        "fragile": {"marker": "^", "markersize": 5, "linestyle": ""},
        "critical": {"marker": "s", "markersize": 9, "linestyle": "", "markerfacecolor": "none"},
    }
    parts = [part for _, part, _ in curves]
    if corrected is None:
        corrected = all(part.attrs["corrected"] for part in parts)
    variable = _estimate("rotation", parts, corrected)
    for x, part, series in curves:
        angles = part[variable].values
        if corrected:
            band(ax, x, bounds(part, variable), **series)
        else:
            ax.plot(x, angles, **series)
        is_as_stored = corrected == part.attrs["corrected"]
        windows = part if is_as_stored else windows_of(angles[None], part.attrs["width"])
        for window, marker in markers.items():
            is_inside = np.ravel(windows[window])
            ax.plot(x[is_inside], angles[is_inside], color=series["color"], **marker)
    for window, marker in markers.items():
        if text := style.once(ax, f"{window} window"):
            ax.plot([], [], color=style.GREY, label=text, **marker)
    return finish(ax, f"{label(variable).capitalize()} (degrees)", x_label)


@side_by_side
def similarity(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Similarity within and between groups for each metric, with intervals.

    Example:
        >>> ax = tlt.plot.similarity(tlt.similarity(run, by="subject"))
    """
    result = require(result, kind="similarity")
    ax = style.axes(ax, (6.0, 3.3))
    y = np.arange(result.sizes["metric"])
    for name, shift, color, marker in (("within", -0.12, style.BLUE, "o"), ("between", 0.12, style.ORANGE, "s")):
        x = bounds(result, name)
        ax.errorbar(
            x[0], y + shift, xerr=style.whiskers(x), fmt=marker, color=color, label=f"{name} groups", markersize=4.5
        )
    gap = _estimate("gap", [result], None)
    rows = zip(result["metric"].values, result[gap].values, strict=True)
    ax.set_yticks(y, [f"{label(metric)}\n({label(gap)} {value:z.3f})" for metric, value in rows])
    ax.invert_yaxis()
    return finish(ax, "", "Similarity (cosine)")


@side_by_side
def similarity_matrix(result: xr.Dataset, metric: str = "update", *, ax: Axes | None = None) -> Axes:
    """The group × group similarities of one metric.

    Example:
        >>> ax = tlt.plot.similarity_matrix(tlt.similarity(run, by="subject"))
    """
    check_choice("metric", metric, list(require(result, kind="similarity")["metric"].values))
    names = [label(name) for name in result["group"].values]
    ax = style.axes(ax, (4.2 + 0.2 * len(names), 3.2 + 0.2 * len(names)))
    matrix = result["matrix"].sel(metric=metric).values
    image = ax.imshow(matrix, interpolation="nearest", **style.scale_of(matrix))
    ax.set_xticks(range(len(names)), names, rotation=50, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(names)), names)
    style.colorbar(image, ax, f"Similarity: {label(metric)}")
    return ax


@overlaid
def layer_gap(
    result: xr.Dataset, *, corrected: bool | None = None, ax: Axes | None = None, **look: Unpack[Look]
) -> Axes:
    """Where groups part: the gap of the updates at each layer, marked where Holm's p is below 0.05.

    It is the corrected gap, and with ``corrected=False`` the paper's.

    Example:
        >>> ax = tlt.plot.layer_gap(tlt.similarity(run, by="subject"))
    """
    result = require(result, kind="similarity")
    ax = style.axes(ax)
    name = _estimate("layer_gap", [result], corrected)
    series = Pen(ax, **look)(label(name.removeprefix("layer_")))
    band(ax, result["layer"], bounds(result, name), **series)
    significant = result[name].where(result["layer_p_value"] < 0.05)
    ax.plot(
        result["layer"], significant, "o", color=series["color"], markersize=4, label=style.once(ax, "Holm p < 0.05")
    )
    return finish(ax, "Within − between (cosine)", zero=True)


@side_by_side
def similarity_by_layer(result: xr.Dataset, *, ax: Panels = None) -> Any:
    """Similarity within and between groups by layer, with a panel for each metric that has layers.

    Example:
        >>> axes = tlt.plot.similarity_by_layer(tlt.similarity(run, by="subject"))
    """
    result = require(result, "within_by_layer", kind="similarity")
    metrics = [metric for metric in result["metric"].values if metric != "end_to_end"]
    drawn, axs, columns = style.panels(ax, len(metrics), (2.8, 2.2))
    for place, (panel, metric) in enumerate(zip(axs, metrics, strict=True)):
        for name, color in (("within", style.BLUE), ("between", style.ORANGE)):
            band(panel, result["layer"], bounds(result.sel(metric=metric), f"{name}_by_layer"), label=name, color=color)
        panel.ticklabel_format(axis="y", useOffset=False)
        finish(panel, "" if place % columns else "Similarity", legend=place == columns - 1)
        panel.set_title(label(metric))
    return drawn


@side_by_side
def probe(
    sweep: xr.Dataset, metric: Literal["auc", "f1", "precision", "recall"] = "auc", *, ax: Axes | None = None
) -> Axes:
    """A probe's score against k for each kind of features.

    The AUC has its interval, and the plain state beside it. The others have ± one standard deviation over seeds.

    Example:
        >>> ax = tlt.plot.probe(tlt.probe(run, "subject", seeds=[0]))
    """
    check_choice("metric", metric, ("auc", "f1", "precision", "recall"))
    sweep = require(sweep, kind="probe_sweep")
    ax = style.axes(ax)
    for i, name in enumerate(sweep["features"].values):
        mean = sweep[metric].values[i]
        spread = sweep[f"{metric}_std"].values[i]
        has_interval = f"{metric}_low" in sweep
        estimate = bounds(sweep, metric)[:, i] if has_interval else np.stack([mean, mean - spread, mean + spread])
        band(ax, sweep["k"], estimate, label=label(name), marker="osD^v"[i % 5], markersize=3.5, **line(name, i))
    if metric == "auc" and "state_auc" in sweep:
        ax.plot(sweep["k"], sweep["state_auc"], "x--", color=style.BLACK, linewidth=1, label="plain state")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return finish(ax, f"Held-out {metric.upper() if len(metric) < 4 else metric}", "Updates read, k")
