"""Figures of interventions and of the split by heads."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..analysis.catalog import current
from ..errors import check_choice
from ..results.selection import require
from . import style
from .style import MARGIN, band, bounds, finish, label, line, literal, styled


@styled
def skip_sweep(sweep: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The share of choices that flip when each window is skipped, with intervals.

    Example:
        >>> ax = tlt.plot.skip_sweep(tlt.skip_sweep(model, prompts, width=2))
    """
    sweep, ax = current(sweep, kind="skip_sweep"), style.axes(ax, (6.6, 3.5))
    x, width = np.arange(sweep.sizes["window"]), sweep.attrs["width"]
    series = (("flip_share", "all prompts", "o", -0.13), ("borderline_flip_share", "borderline fifth", "s", 0.13))
    for i, (name, text, marker, shift) in enumerate(series):
        estimate = 100 * bounds(sweep, name)
        ax.errorbar(
            x + shift,
            estimate[0],
            style.whiskers(estimate),
            fmt=marker,
            color=style.CYCLE[i],
            label=text,
            markersize=4,
            linewidth=1,
        )
    for name, color in (("fragile", style.RED), ("critical", style.GREEN)):
        for place in x[sweep[name].values] if name in sweep else ():
            ax.axvspan(place - 0.45, place + 0.45, color=color, alpha=0.15, linewidth=0, label=name)
    names = [f"{start}–{start + width - 1}" if width > 1 else str(start) for start in sweep["window"].values]
    ax.set_xticks(x, names, rotation=90 * (len(x) > 9))
    ax.set_ylim(-2, 102)
    return finish(ax, "Choices that flip (%)", "Skipped blocks")


@styled
def substitution(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Each pair's live shift against its replayed one. On the diagonal the replay is right.

    Example:
        >>> live = tlt.substitution_sweep(model, "mlp", [3], targets=prompts[:4], sources=prompts[4:8])
        >>> ax = tlt.plot.substitution(live)
    """
    result, ax = current(result, kind="substitution_sweep"), style.axes(ax, (6.2, 3.7))
    for i, (name, marker) in enumerate((("same_answer", "o"), ("other_answer", "x"), ("control", "^"))):
        if (inside := result["pair"].values == name).any():
            text = f"{label(name)} (r = {result['correlation'].sel(pairs=name).item():.2f})"
            x, y = (result[shift].values[inside] for shift in ("replay_shift", "live_shift"))
            ax.scatter(
                x,
                y,
                12,
                style.CYCLE[i],
                marker=marker,
                alpha=0.6,
                linewidths=0.7,
                label=text,
                zorder=4 - i % 2,
                rasterized=True,
            )
    ax.axline((0, 0), slope=1, color=style.GREY, linestyle="--", linewidth=1, label="live = replay")
    ax.axvline(0, color=style.BLACK, linewidth=0.6)
    ax.set_title(f"Substituting {label(result.attrs['component'])}")
    return finish(ax, "Live shift (logits)", "Replayed shift (logits)", zero=True)


@styled
def replay(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The targets' mean margin as recorded and as replayed.

    Example:
        >>> ax = tlt.plot.replay(tlt.replay(run, "mlp", [2, 3], targets=run.prompt))
    """
    result, ax = require(result, kind="replay"), style.axes(ax)
    ax.plot(result["layer"], result["margin"], color=style.BLACK, label="recorded")
    ax.plot(result["layer"], result["replayed_margin"], "--", color=style.ORANGE, label="replayed")
    ax.set_title(
        f"{'Removing' if result.attrs['pairing'] == 'removal' else 'Substituting'} {label(result.attrs['component'])}"
    )
    return finish(ax, f"Mean {MARGIN.lower()}", zero=True)


@styled
def margin_shift(comparison: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The mean shift of the margin by layer from `compare`, with its paired interval.

    Example:
        >>> ax = tlt.plot.margin_shift(tlt.compare(run, tlt.trace(model, prompts, edits=tlt.SkipBlocks([1]))))
    """
    comparison, ax = current(comparison, "mean_margin_shift", kind="comparison"), style.axes(ax)
    band(ax, comparison["layer"], bounds(comparison, "mean_margin_shift"), None, color=style.BLUE)
    return finish(ax, "Margin after − before (logits)", zero=True)


@styled
def span_effects(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The effects of spans by role: every span, and the mean with its interval.

    Example:
        >>> ax = tlt.plot.span_effects(tlt.span_effects(model, prompts[:4]))
    """
    result = current(result, kind="span_effects")
    result = result.sortby("role_mean")
    roles, estimate, rng = result["role"].values, bounds(result, "role_mean"), np.random.default_rng(0)
    ax = style.axes(ax, (6.4, 1.2 + 0.4 * len(roles)))
    for y, role in enumerate(roles):
        effects = result["effect"].values[result["span_role"].values == role]
        jitter = y + rng.uniform(-0.25, 0.25, len(effects))
        ax.scatter(
            effects, jitter, 7, style.SKY, alpha=0.5, linewidths=0, rasterized=True, label=None if y else "one span"
        )
    ax.errorbar(
        estimate[0],
        range(len(roles)),
        xerr=style.whiskers(estimate),
        fmt="o",
        color=style.BLACK,
        markersize=4,
        label="mean",
    )
    ax.axvline(0, color=style.BLACK, linewidth=0.6)
    ax.set_yticks(range(len(roles)), [label(role) for role in roles])
    return finish(ax, "", "Effect: margin before − after removal (logits)")


@styled
def heads(run: xr.Dataset, *, span: str | None = None, ax: Axes | None = None) -> Axes:
    """Each head's mean term, or the part of it that comes from one span.

    Example:
        >>> ax = tlt.plot.heads(tlt.trace(model, prompts[:4], keep="heads"), span="question")
    """
    run = require(run, "head_term")
    check_choice("span", span, [None, *run["span"].values])
    values = (run["head_term"] if span is None else run["head_span_term"].sel(span=span)).mean("prompt")
    ax = style.axes(ax, (5.0, 3.9))
    image = ax.imshow(values, aspect="auto", interpolation="nearest", **style.about_zero(values))
    ax.set(xlabel="Head", ylabel="Layer", title="" if span is None else f"From the span {literal(span)}")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True))
    style.colorbar(image, ax, [ax], "Mean change of margin (logits)")
    return ax


@styled
def label_preference(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """How often each label leads by layer, over all rotations of `order_control`.

    Example:
        >>> ax = tlt.plot.label_preference(tlt.order_control(model, prompts[:4]))
    """
    result, ax = current(result, kind="order_control"), style.axes(ax)
    estimate = 100 * bounds(result, "label_preference")
    for i, option in enumerate(result["option"].values):
        band(ax, result["layer"], estimate[..., i], literal(option), **line(None, i))
    return finish(ax, "Rotations in which the label leads (%)")
