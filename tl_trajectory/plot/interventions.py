"""Figures of interventions and of the split by heads."""

from typing import Any, Unpack

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..analysis.catalog import current
from ..analysis.causal.shifts import floor_of, is_clear
from ..analysis.causal.span_effects import best_effect
from ..analysis.decisions.contest import require_traced_margin
from ..errors import check_choice
from ..results.selection import require
from ..results.setups import require_one_setup
from ..stats.independence import groups_of
from ..stats.intervals import bounds, mean_interval
from . import style
from .labels import in_margin_units, label, literal
from .series import Look, Pen, overlaid, side_by_side
from .style import band, finish, line

MOST_ROLES = 20


@overlaid
def skip_sweep(sweep: xr.Dataset, *, ax: Axes | None = None, **look: Unpack[Look]) -> Axes:
    """The share of choices that flip when each window is skipped, with intervals; under another metric, its mean shift.

    Example:
        >>> ax = tlt.plot.skip_sweep(tlt.skip_sweep(model, prompts, width=2))
    """
    sweep = current(sweep, kind="skip_sweep")
    ax = style.axes(ax, (6.6, 3.5))
    starts = sweep["window"].values
    width = sweep.attrs["width"]
    x_label = f"First of {width} skipped blocks" if width > 1 else "Skipped block"
    if sweep.attrs["metric"] != "margin":
        band(ax, starts, bounds(sweep, "mean_shift"), **Pen(ax, **look)(None, marker="o", markersize=4))
        return finish(ax, in_margin_units("Mean shift", sweep), x_label, zero=True)
    pen = Pen(ax, 2, **look)
    is_first = not ax.has_data()
    shares = {"flip_share": ("all prompts", "o"), "borderline_flip_share": ("borderline fifth", "s")}
    for index, (name, (text, marker)) in enumerate(shares.items()):
        estimate = 100 * bounds(sweep, name)
        x = starts - 0.13 + 0.26 * index + 0.06 * (len(ax.containers) // 2)
        series = pen(text, index, linestyle="", marker=marker, markerfacecolor="white" if index else None)
        ax.errorbar(x, estimate[0], style.whiskers(estimate), markersize=4, linewidth=1, **series)
    # Each kind has half of the height, so that a window of both kinds shows both.
    for name, color, bottom in (("fragile", style.RED, 0.5), ("critical", style.GREEN, 0)):
        if name not in sweep or not is_first:
            continue
        for start in starts[sweep[name].values]:
            ax.axvspan(
                start - 0.45, start + 0.45, bottom, bottom + 0.5, color=color, alpha=0.18, linewidth=0, label=name
            )
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set_ylim(-2, 102)
    return finish(ax, "Choices that flip (%)", x_label)


@side_by_side
def substitution(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Each pair's live shift against its replayed one. On the diagonal the replay is right.

    Under another metric than the margin nothing is replayed, so it shows each group's mean live shift.

    Example:
        >>> live = tlt.substitution_sweep(model, "mlp", [3], targets=prompts[:4], sources=prompts[4:8])
        >>> ax = tlt.plot.substitution(live)
    """
    result = current(result, kind="substitution_sweep")
    ax = style.axes(ax, (6.2, 3.7))
    ax.set_title(f"Substituting {label(result.attrs['component'])}")
    if "replay_shift" not in result:
        estimate = bounds(result, "mean_live_shift")
        ax.errorbar(list(map(label, result["pairs"].values)), estimate[0], style.whiskers(estimate), fmt="o")
        return finish(ax, in_margin_units("Mean live shift", result), "Pairs", zero=True, legend=False)
    for i, (name, marker) in enumerate((("same_answer", "o"), ("other_answer", "x"), ("control", "^"))):
        if (inside := result["pair"].values == name).any():
            text = f"{label(name)} (r = {result['correlation'].sel(pairs=name).item():.2f})"
            x, y = (result[f"{kind}_shift"].values[inside] for kind in ("replay", "live"))
            look: dict[str, Any] = {"color": line(None, i)["color"], "marker": marker, "alpha": 0.6, "linewidths": 0.7}
            ax.scatter(x, y, 12, label=text, zorder=4 - i % 2, rasterized=True, **look)
    ax.axline((0, 0), slope=1, color=style.GREY, linestyle="--", linewidth=1, label="live = replay")
    ax.axvline(0, color=style.BLACK, linewidth=0.6)
    return finish(ax, in_margin_units("Live shift", result), in_margin_units("Replayed shift", result), zero=True)


@overlaid
def replay(result: xr.Dataset, *, ax: Axes | None = None, **look: Unpack[Look]) -> Axes:
    """The targets' mean margin as recorded and as replayed.

    Example:
        >>> ax = tlt.plot.replay(tlt.replay(run, "mlp", [2, 3], targets=run.prompt))
    """
    result = require(result, kind="replay")
    ax = style.axes(ax)
    pen = Pen(ax, 2, **look)
    ax.plot(result["layer"], result["margin"], **pen("recorded"))
    ax.plot(result["layer"], result["replayed_margin"], **pen("replayed", 1, linestyle="--"))
    action = "Removing" if result.attrs["pairing"] == "removal" else "Substituting"
    ax.set_title(f"{action} {label(result.attrs['component'])} ({result.attrs['method']} terms)")
    return finish(ax, in_margin_units("Mean margin", result), zero=True)


@overlaid
def margin_shift(comparison: xr.Dataset, *, ax: Axes | None = None, **look: Unpack[Look]) -> Axes:
    """The mean shift of the margin by layer from `compare`, with its paired interval and the parting layer.

    Example:
        >>> ax = tlt.plot.margin_shift(tlt.compare(run, tlt.trace(model, prompts, edits=tlt.SkipBlocks([1]))))
    """
    comparison = current(comparison, "mean_margin_shift", kind="comparison")
    ax = style.axes(ax)
    series = Pen(ax, **look)(None)
    band(ax, comparison["layer"], bounds(comparison, "mean_margin_shift"), **series)
    if not np.isnan(parting := float(comparison.get("parting_layer", np.nan))):
        ax.axvline(parting, color=series["color"], linestyle=":", linewidth=1, label=style.once(ax, "parting layer"))
    return finish(ax, in_margin_units("Shift of the margin", comparison), zero=True)


@side_by_side
def span_effects(result: xr.Dataset, *, centered: bool = True, ax: Axes | None = None) -> Axes:
    """The effects of spans by role: every span, and the mean as a bar, blue where it supports the answer.

    They are the centred effects, and with ``centered=False`` the paper's.

    Example:
        >>> ax = tlt.plot.span_effects(tlt.span_effects(model, prompts[:4]))
    """
    result = current(result, kind="span_effects")
    name = best_effect(result) if centered else "effect"
    mean = "role_" + name.replace("effect", "mean")
    n_roles = result.sizes["role"]
    is_sure = is_clear(bounds(result, mean), floor_of(result))
    shown = np.lexsort([-np.abs(result[mean]), ~is_sure])[:MOST_ROLES]
    result = result.isel(role=shown).sortby(mean)
    roles = result["role"].values
    estimate = bounds(result, mean)
    rng = np.random.default_rng(0)
    ax = style.axes(ax, (6.4, 1.2 + min(0.4 * len(roles), 4.4)))
    for y, role in enumerate(roles):
        effects = result[name].values[result["span_role"].values == role]
        jitter = y + rng.uniform(-0.25, 0.25, len(effects))
        ax.scatter(effects, jitter, 7, style.GREY, linewidths=0, rasterized=True, label=None if y else "one span")
    is_pale = ~is_clear(estimate, floor_of(result))
    faces = style.faces(estimate[0], is_pale)
    ax.errorbar(estimate[0], range(len(roles)), xerr=style.whiskers(estimate), fmt="|", color=style.BLACK, linewidth=1)
    ax.barh(range(len(roles)), estimate[0], 0.7, color=faces, zorder=0)
    ax.axvline(0, color=style.BLACK, linewidth=0.6)
    ax.set_yticks(range(len(roles)), [label(role) for role in roles])
    if n_roles > len(roles):
        ax.set_title(f"{len(roles)} of {n_roles}: the largest, with intervals beyond 0 first")
    return finish(ax, "", in_margin_units(f"Lost by removal: {label(name)}", result) + style.pale_note(is_pale))


@side_by_side
def heads(run: xr.Dataset, *, span: str | None = None, ax: Axes | None = None) -> Axes:
    """Each head's mean direct attribution: its part of the final margin. A dot marks one whose interval holds 0.

    With `span`, it shows what the head adds from that span to the margin of its own layer, which is its local term.

    Example:
        >>> ax = tlt.plot.heads(tlt.trace(model, prompts[:4], keep="heads"), span="question")
    """
    run = require(run, "head_term")
    check_choice("span", span, [None, *run["span"].values])
    require_traced_margin(run, "The split by heads")
    require_one_setup(run)
    terms = run.get("head_direct_term", run["head_term"]) if span is None else run["head_span_term"].sel(span=span)
    quantity = "direct attribution" if terms.name == "head_direct_term" else "local term"
    values, low, high = mean_interval(terms.values, groups_of(run))
    ax = style.axes(ax, (5.0, 3.9))
    image = ax.imshow(values, aspect="auto", origin="lower", interpolation="nearest", **style.about_zero(values))
    has_dots = style.dot_unsure(ax, image, values, (low <= 0) & (high >= 0))
    ax.set(
        xlabel="Head  (· interval holds 0)" if has_dots else "Head",
        ylabel="Layer",
        title="" if span is None else f"From the span {literal(span)}",
    )
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True))
    style.colorbar(image, ax, f"Mean {quantity} (logits)")
    return ax


@side_by_side
def label_preference(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """How often each label leads by layer, over all rotations of `order_control`.

    Example:
        >>> ax = tlt.plot.label_preference(tlt.order_control(model, prompts[:4]))
    """
    result = current(result, kind="order_control")
    ax = style.axes(ax)
    estimate = 100 * bounds(result, "label_preference")
    for i, option in enumerate(result["option"].values):
        band(ax, result["layer"], estimate[..., i], label=literal(option), **line(None, i))
    return finish(ax, "Label leads (% of rotations)")
