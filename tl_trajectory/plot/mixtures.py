"""Figures of a mixture's experts. Among thousands some stand out by luck, so other prompts choose those shown."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..analysis.decisions.decompose import decompose
from ..errors import check_count
from ..results.schema import Array
from ..results.selection import require
from ..results.setups import require_one_setup
from ..stats.groups import By, Groups
from ..stats.independence import among, count, group_numbers, groups_of, held_out, split_by
from ..stats.intervals import mean_interval, nanmean
from ..stats.shares import share_interval
from . import style
from .labels import literal
from .series import side_by_side

SHARE = "Runs at the decision (% of prompts)"
MARKERS = "osD^v"  # the next one each time that the colours run out


@side_by_side
def experts(run: xr.Dataset, n: int = 10, *, ax: Axes | None = None) -> Axes:
    """The experts of the largest mean direct attribution. One whose interval holds 0 is pale.

    Half of the prompts choose the experts, and the means and their intervals are those of the other half.

    Example:
        >>> ax = tlt.plot.experts(tlt.trace(mixture, prompts, keep="experts"))
    """
    check_count("n", n)
    terms = decompose(run, "experts")
    require_one_setup(terms)
    values = terms.values.reshape(len(terms), -1)
    chooses, is_shown = _halves(terms)
    cells = np.argsort(-np.abs(nanmean(values[chooses])), stable=True)[:n]
    estimate = mean_interval(values[is_shown][:, cells], among(groups_of(terms), is_shown))
    is_pale = (estimate[1] <= 0) & (estimate[2] >= 0)
    faces = style.faces(estimate[0], is_pale)
    ax = _rows(terms, cells, is_shown, ax, 0.24)
    ax.barh(range(len(cells)), estimate[0], 0.7, color=faces, xerr=style.whiskers(estimate), error_kw={"linewidth": 1})
    ax.axvline(0, color=style.BLACK, linewidth=0.6)
    note = "\npale: the interval holds 0" if is_pale.any() else ""
    return style.finish(ax, "Layer.expert", f"Mean direct attribution (logits){note}", legend=False)


@side_by_side
def routing(run: xr.Dataset, n: int = 10, *, by: By = None, ax: Axes | None = None) -> Axes:
    """How often each expert runs at the decision position. With `by`, the `n` experts in which the groups differ most.

    Half of the prompts choose those, and the shares and their intervals are those of the other half.

    Example:
        >>> ax = tlt.plot.routing(tlt.trace(mixture, prompts, keep="experts"), by="subject")
    """
    check_count("n", n)
    run = require(run, "expert_weight")
    groups = Groups.to_pool(run, by)
    if len(groups.names) == 1:
        return _map(run["expert_weight"], ax)
    weights = decompose(split_by(run, groups.fields), "routing")
    is_running = np.sign(np.abs(weights.values)).reshape(len(weights), -1)
    chooses, is_shown = _halves(weights)
    cells = np.argsort(-_between(is_running[chooses], groups.index[chooses]), stable=True)[:n]
    ax = _rows(weights, cells, is_shown, ax, 0.12 + 0.07 * len(groups.names))
    for index, name in enumerate(groups.names):
        members = (groups.index == index) & is_shown
        share = 100 * share_interval(is_running[members][:, cells], among(groups_of(weights), members))
        rows = np.arange(len(cells)) + 0.7 * ((index + 0.5) / len(groups.names) - 0.5)
        marker = MARKERS[index // len(style.CYCLE) % len(MARKERS)]
        look = {"label": f"{literal(name)} (n={members.sum()})", "color": style.line(name, index)["color"]}
        ax.errorbar(share[0], rows, xerr=style.whiskers(share), fmt=marker, markersize=3.5, linewidth=1, **look)
    return style.finish(ax, "Layer.expert", SHARE)


def _halves(values: xr.DataArray) -> tuple[Array, Array]:
    """Whether each prompt chooses, and whether it is shown. A lone group of prompts does both, and has no interval."""
    groups = group_numbers(values)
    if count(groups) == 1:
        return groups >= 0, groups >= 0
    chooses = held_out(groups, 0.5, 0, values["prompt"].values.tolist())
    return chooses, ~chooses


def _between(values: Array, labels: Array) -> Array:
    """Each column's sum of squares between the labels."""
    deviations = values - nanmean(values)
    parts = [deviations[labels == label] for label in np.unique(labels)]
    return np.asarray(sum(part.sum(0) ** 2 / len(part) for part in parts))


def _rows(values: xr.DataArray, cells: Array, is_shown: Array, ax: Axes | None, row_height: float) -> Axes:
    """Axes with a row for each of some cells over (layer, expert)."""
    names = [f"{layer}.{expert}" for layer in values["layer"].values for expert in values["expert"].values]
    ax = style.axes(ax, (5.8, 1.4 + row_height * len(cells)))
    ax.set_yticks(range(len(cells)), [names[cell] for cell in cells])
    ax.invert_yaxis()
    ax.set_title("" if is_shown.all() else f"On {is_shown.sum()} held-out prompts")
    return ax


def _map(weights: xr.DataArray, ax: Axes | None) -> Axes:
    ax = style.axes(ax, (5.8, 3.6))
    ax.set_facecolor("#E4E4E4")  # shows through at dense blocks
    shares = 100 * nanmean(np.sign(np.abs(weights.values)))
    image = ax.pcolormesh(weights["expert"], weights["layer"], shares, cmap="Blues", vmin=0, rasterized=True)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True))
    style.colorbar(image, ax, SHARE)
    return style.finish(ax, "Layer", "Expert", legend=False)
