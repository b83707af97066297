"""Figures of `patch_sweep`."""

from typing import Any, Literal, get_args

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..analysis.catalog import current, kind_of
from ..analysis.causal.patch_sweep import map_dims, map_title
from ..analysis.causal.shifts import floor_of, is_doubtful
from ..analysis.reporting.cells import cells_of, is_unsure, sides_of
from ..errors import TrajectoryError, check_choice, check_count
from ..results.schema import Array
from ..stats.intervals import bounds
from . import style
from .labels import in_margin_units, literal
from .series import side_by_side
from .style import finish

MapValue = Literal["recovery", "mean_shift"]
MOST_COLUMNS = 400


def _value(sweep: xr.Dataset, value: MapValue | None) -> str:
    check_choice("value", value, (None, *get_args(MapValue)))
    has_recovery = "recovery" in sweep and bool(sweep["recovery"].notnull().any())
    value = value or ("mean_shift" if "confirmed_shift" in sweep else None)
    if value == "recovery" and not has_recovery:
        raise TrajectoryError("This sweep has no recovery, which needs source prompts whose margins clearly differ.")
    return value or ("recovery" if has_recovery else "mean_shift")


def _scale_label(sweep: xr.Dataset, name: str) -> str:
    if name == "recovery":
        return "Recovery (1 = the source)"
    return in_margin_units("Mean shift" if sweep.attrs.get("method", "exact") == "exact" else "Estimated shift", sweep)


def _sign(sweep: xr.Dataset, name: str) -> int:
    """That of the values which are blue."""
    return 1 if name == "recovery" else sides_of(sweep).sign


def _doubtful(sweep: xr.Dataset) -> Array:
    """Over (layer, column): whether chance or rounding could explain a cell."""
    return is_doubtful(bounds(sweep, "mean_shift"), floor_of(sweep)).reshape(len(sweep["rank"]), -1)


def _thin_columns(sweep: xr.Dataset) -> dict[int, int]:
    """The count of each column that at most half of the prompts have."""
    counts = sweep["n"].values.reshape(sweep.sizes["layer"], -1).max(0)
    return {column: count for column, count in enumerate(counts) if 0 < count <= counts.max() / 2}


def _column_labels(sweep: xr.Dataset, dim: str) -> list[str]:
    """A position shows the first prompt's token, with a star where the others' differ. A thin column has its count."""
    labels = [literal(column, 24) for column in sweep[dim].values]
    if dim == "position" and "token" in sweep:
        for column, tokens in enumerate(sweep["token"].transpose("position", "prompt").values):
            present = [token for token in tokens if token] or [""]
            star = "*" if len(set(present)) > 1 else ""
            labels[column] = f"{literal(present[0].strip(' ') or '␣', 14)}{star} {labels[column]}"
    for column, count in _thin_columns(sweep).items():
        labels[column] += f" (n={count})"
    return labels


def _layer_labels(sweep: xr.Dataset) -> list[str]:
    width = sweep.attrs["width"]
    return [f"{first}–{first + width - 1}" if width > 1 else str(first) for first in sweep["layer"].values]


@side_by_side
def patch_map(sweep: xr.Dataset, value: MapValue | None = None, *, ax: Axes | None = None) -> Axes:
    """The map, blue where a part supports the answer. A dot marks a visible cell that chance or rounding explains.

    `value` is by default the recovery, where there is one. A column that at most half of the prompts have is hatched,
    and does not set the colour scale. A map of whole layers is a curve with its intervals.

    Example:
        >>> ax = tlt.plot.patch_map(tlt.patch_sweep(model, prompts[:4], "attention", sources="zeros", over="head"))
    """
    sweep = current(sweep, kind="patch_sweep")
    name = _value(sweep, value)
    dims = map_dims(sweep)
    if len(dims) == 1:
        return _by_layer(sweep, name, style.axes(ax))
    estimate = sweep[name].values
    n_columns = estimate.shape[1]
    if n_columns > MOST_COLUMNS:
        return _scattered(sweep, name, style.axes(ax))
    ax = style.axes(ax, (float(np.clip(2.6 + 0.24 * n_columns, 3.6, 11)), 4.2))
    ax.set_facecolor("#E4E4E4")  # shows through where no prompt has a cell
    thin = list(_thin_columns(sweep))
    scale = style.about_zero(np.delete(estimate, thin, 1), _sign(sweep, name))
    palette = style.Palette(sweep)
    scale |= {} if palette.sides.is_of_parts else {"cmap": "PiYG"}
    image = ax.imshow(estimate, aspect="auto", origin="lower", interpolation="nearest", **scale)
    for column in thin:
        ax.axvspan(column - 0.5, column + 0.5, fill=False, hatch="////", edgecolor=style.GREY, linewidth=0)
    has_dots = style.dot_unsure(ax, image, estimate, _doubtful(sweep))
    width, height = style.inches(ax)
    most_rows = min(16, max(2, int(4 * height)))
    style.thinned_ticks(ax.yaxis, _layer_labels(sweep), most_rows)
    ax.set(ylabel="Layer", title=literal(map_title(sweep), 60))
    notes = ["· within chance or rounding"] if has_dots else []
    if thin:
        notes.append("hatched: few prompts")
    are_numbers = dims[1] in ("head", "expert")
    label_width = 0.2 if are_numbers else 0.12
    most_columns = max(2, int((width - 1.2) / label_width))
    labels = _column_labels(sweep, dims[1])
    style.thinned_ticks(ax.xaxis, labels, most_columns, rotation=0 if are_numbers else 90)
    if dims[1] == "position" and any("* " in text for text in labels):
        notes.insert(0, "* varies")
    ax.set_xlabel(f"{dims[1].capitalize()}\n{';  '.join(notes)}".strip())
    style.colorbar(image, ax, f"{_scale_label(sweep, name)}\n{palette.legend()}")
    return ax


def _scattered(sweep: xr.Dataset, name: str, ax: Axes) -> Axes:
    """Thousands of columns would hide the few that matter, so each cell is a point over its layer."""
    values = sweep[name].values
    n_columns = values.shape[1]
    x = sweep["layer"].values[:, None] + 0.7 * (np.arange(n_columns) / n_columns - 0.5)
    palette = style.Palette(sweep)
    # Pale points would add up to a full colour where they overlap.
    colors = np.where(_sign(sweep, name) * values >= 0, *palette.colors)
    ax.scatter(x, values, 6, np.where(_doubtful(sweep), style.GREY, colors).ravel(), linewidths=0, rasterized=True)
    for cell in np.argsort(-np.abs(np.nan_to_num(values)), None)[:6]:
        text = f" {sweep['layer'].values[cell // n_columns]}.{sweep[map_dims(sweep)[1]].values[cell % n_columns]}"
        ax.text(x.flat[cell], values.flat[cell], text, fontsize="x-small", va="center")
    ax.set_title(f"{literal(map_title(sweep), 60)}: each {map_dims(sweep)[1]}")
    finish(ax, _scale_label(sweep, name), zero=True)
    ax.set_xlabel(
        f"Layer\n{palette.legend()}" + ("\ngrey: within chance or rounding" if _doubtful(sweep).any() else "")
    )
    return ax


def _by_layer(sweep: xr.Dataset, name: str, ax: Axes) -> Axes:
    estimate = bounds(sweep, name)
    is_pale = _doubtful(sweep).ravel()
    places = np.arange(len(is_pale))
    style.band(ax, places, estimate, color=style.GREY)
    palette = style.Palette(sweep)
    faces = style.faces(_sign(sweep, name) * estimate[0], is_pale, palette.colors)
    ax.scatter(places, estimate[0], 30, faces, linewidths=0, zorder=3)
    style.thinned_ticks(ax.xaxis, _layer_labels(sweep), 12 if sweep.attrs["width"] == 1 else 8)
    ax.set_title(literal(map_title(sweep), 60))
    return finish(ax, _scale_label(sweep, name), f"Layer\n{palette.legend()}{style.pale_note(is_pale)}", zero=True)


@side_by_side
def top_cells(sweep: xr.Dataset, n: int = 10, value: MapValue | None = None, *, ax: Axes | None = None) -> Axes:
    """The largest cells of a map, or edits of a `sweep`, with intervals of value and rank. Unclear ones are pale.

    Example:
        >>> ax = tlt.plot.top_cells(tlt.patch_sweep(model, prompts[:4], "attention", sources="zeros", over="head"))
    """
    check_count("n", n)
    is_of_edits = kind_of(sweep).name == "sweep"
    sweep = current(sweep, kind="sweep" if is_of_edits else "patch_sweep")
    name = _value(sweep, value)
    if (cells := cells_of(sweep, n)) is None:
        raise TrajectoryError("No cell of this selection has a value. Select others.")
    places = [indices[:n] for indices in cells.places.values()]
    shown = sweep.drop_dims("prompt").isel({dim: xr.Variable("cell", own[:n]) for dim, own in cells.places.items()})
    estimate = bounds(shown, name)
    rows = np.arange(estimate.shape[1])
    ax = style.axes(ax, (5.8, 1.6 + 0.24 * len(rows)))
    is_pale = np.array([is_unsure(mean, sweep) for mean in cells.means[:n]])
    palette = style.Palette(sweep)
    faces = style.faces(_sign(sweep, name) * estimate[0], is_pale, palette.colors)
    ax.barh(rows, estimate[0], 0.7, color=faces, xerr=style.whiskers(estimate), error_kw={"linewidth": 1})
    if "confirmed_shift" in sweep and name == "mean_shift":
        confirmed = bounds(shown, "confirmed_shift")
        look: dict[str, Any] = {"fmt": "D", "color": style.BLACK, "markerfacecolor": "white", "markersize": 4}
        ax.errorbar(confirmed[0], rows + 0.25, xerr=style.whiskers(confirmed), linewidth=1, label="confirmed", **look)
        ax.legend(loc="best")
    ax.axvline(0, color=style.BLACK, linewidth=0.6)
    names = [literal(mean.subject, 40) for mean in cells.means[:n]]
    if (dim := list(cells.places)[-1]) in ("position", "span"):  # those show their token, and any small count
        layers, columns = _layer_labels(sweep), _column_labels(sweep, dim)
        names = [f"layer {layers[row]}, {columns[column]}" for row, column in zip(*places, strict=True)]
    ax.set_yticks(rows, names)
    ax.invert_yaxis()
    _, best, worst = bounds(shown, "rank")
    if not np.isnan(best).any():
        ranges = [f"{low:.0f}" + (f"–{high:.0f}" if high > low else "") for low, high in zip(best, worst, strict=True)]
        ax.secondary_yaxis("right", ylabel="Rank (95%)").set_yticks(rows, ranges)
    ax.set_title("" if is_of_edits else literal(map_title(sweep), 60))
    return finish(ax, "", f"{_scale_label(sweep, name)}\n{palette.legend()}{style.pale_note(is_pale)}", legend=False)


@side_by_side
def gradient_audit(sweep: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The gradient's estimate of each audited cell against its exact shift. On the diagonal it is right.

    Example:
        >>> estimated = tlt.patch_sweep(model, prompts[:2], "mlp", sources="zeros", over=None, method="gradient")
        >>> ax = tlt.plot.gradient_audit(estimated)
    """
    sweep = current(sweep, kind="patch_sweep")
    if "exact_shift" not in sweep:
        raise TrajectoryError(
            'This sweep has no audit. That comes with method="gradient" or "integrated", unless audit=0.'
        )
    is_audited = sweep["exact_shift"].notnull().values
    ax = style.axes(ax, (4.8, 3.8))
    layer = sweep["layer"].broadcast_like(sweep["shift"]).values[is_audited]
    exact = sweep["exact_shift"].values[is_audited]
    points = ax.scatter(exact, sweep["shift"].values[is_audited], 14, layer, linewidths=0, alpha=0.8, rasterized=True)
    ax.axline((0, 0), slope=1, color=style.GREY, linestyle="--", linewidth=1)
    ax.xaxis.set_major_locator(MaxNLocator(6))
    ax.set_title(f"r = {float(sweep['audit_correlation']):.2f}, error {float(sweep['audit_error']):.0%}")
    style.colorbar(points, ax, "Layer", integer=True)
    return finish(ax, in_margin_units("Estimated shift", sweep), in_margin_units("Exact shift", sweep), legend=False)
