"""Figures of runs whose rows are the positions, or the reasoning steps, of their parents."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ..analysis.decisions.rollouts import has_rollouts
from ..analysis.decisions.trace_steps import whole_chains
from ..errors import TrajectoryError, check_choice
from ..results.record import Record
from ..results.schema import Array
from ..results.selection import require
from ..results.setups import require_one_setup
from ..stats.independence import group_numbers
from ..stats.intervals import bounds
from ..stats.shares import share_interval
from . import style
from .labels import in_margin_units, literal, visible
from .series import side_by_side
from .text import ink

MOST_TOKENS = 40
SHARES = np.linspace(0, 1, 11)


def _rows_of(run: xr.Dataset, rows: str, maker: str) -> xr.Dataset:
    run = require(run)
    if Record(run).rows != rows:
        raise TrajectoryError(f"This figure draws the result of {maker}.")
    require_one_setup(run)
    return run


def _one_parent(run: xr.Dataset, parent: str | None) -> xr.Dataset:
    parents = list(dict.fromkeys(run["parent"].values))
    parent = parents[0] if parent is None and len(parents) == 1 else parent
    check_choice("parent", parent, parents)
    return run.isel(prompt=run["parent"].values == parent)


def _visible(token: str) -> str:
    return literal(visible(token), 10)


@side_by_side
def token_grid(run: xr.Dataset, parent: str | None = None, *, ax: Axes | None = None) -> Axes:
    """The logit lens over a text: each layer's top token at each position, shaded by the next token's probability.

    `parent` is the prompt's id, where there are several. A bold token is the one that does come next.

    Example:
        >>> ax = tlt.plot.token_grid(tlt.trace_tokens(model, "What is the"))
    """
    run = _one_parent(_rows_of(run, "tokens", "trace_tokens"), parent)
    if run.sizes["prompt"] > MOST_TOKENS:
        raise TrajectoryError(
            f"{run.sizes['prompt']} tokens do not fit in a figure. Select up to {MOST_TOKENS}, as with "
            f"run.isel(prompt=slice(-{MOST_TOKENS}, None))."
        )
    followed = np.where(run["answer"].values != "", run["answer"].values, run["final_token"].values)
    leads = run["answer_rank"].values.T == 0
    top = np.where(leads, followed, run["competitor"].values.T)
    probability = np.exp(run["answer_log_probability"].values.T)
    n_layers, n_tokens = top.shape
    ax = style.axes(ax, (2.0 + 0.68 * n_tokens, 1.5 + 0.2 * n_layers))
    width, height = style.inches(ax)
    longest = max(len(_visible(token)) for token in top.flat)
    size = style.fitting((width - 1.3) / n_tokens, (height - 1.0) / n_layers, longest)
    image = ax.imshow(probability, aspect="auto", origin="lower", interpolation="nearest", cmap="Blues", vmin=0, vmax=1)
    for (layer, column), token in np.ndenumerate(top):
        color = ink(image.to_rgba(probability[layer, column]))
        weight = "bold" if leads[layer, column] and run["answer"].values[column] else "normal"
        ax.text(column, layer, _visible(token), ha="center", va="center", fontsize=size, color=color, weight=weight)
    ax.set_xticks(range(n_tokens), map(_visible, run["token"].values), fontsize=size)
    above = ax.secondary_xaxis("top", xlabel="Next token")
    above.set_xticks(range(n_tokens), [_visible(token or "?") for token in run["answer"].values], fontsize=size)
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set(xlabel="Token", ylabel="Layer")
    style.colorbar(image, ax, "Next token's probability")
    return ax


@side_by_side
def steps(run: xr.Dataset, parent: str | None = None, *, ax: Axes | None = None) -> Any:
    """The margin by reasoning step and layer: of one prompt, or its mean over whole chains by the share that is read.

    With rollouts, a second panel has the answer's probability: forced at once, and after the model has reasoned on. A
    star marks a decisive sentence. Intervals are over the rollouts of one chain, or else over the chains.

    Example:
        >>> ax = tlt.plot.steps(tlt.trace_steps(model, prompts[0], "It is not A. It is not C."))
    """
    run = _rows_of(run, "steps", "trace_steps")
    if parent is not None or len(set(run["parent"].values)) == 1:
        run = _one_parent(run, parent).sortby("step")
        margin = run["margin"].values
        nearest = None
        most = 36 if ax is None or style.inches(ax)[0] > style.NARROW * (1 + has_rollouts(run)) else 12
        pairs = zip(run["step"].values, run["sentence"].values, strict=True)
        labels = [f"{literal(sentence, most) or '(no reasoning)'}  {step}" for step, sentence in pairs]
        status = run["chain_status"].values[0] if "chain_status" in run else ""
        mark = f" ({status} chain)" if status in ("empty", "unfinished") else ""
        texts = {"ylabel": "Sentences read", "title": literal(run["parent"].values[0]) + mark}
        quantity = "Margin"
    else:
        chains = whole_chains(run)
        if not chains:
            raise TrajectoryError("Every chain is empty, unfinished or lacks some steps. Draw one with parent=.")
        nearest = np.array([rows[np.round(SHARES * (len(rows) - 1)).astype(int)] for rows in chains])
        margin = run["margin"].values[nearest].mean(0)
        labels = [f"{share:.0%}" for share in SHARES]
        n_left_out = len(set(run["parent"].values)) - len(chains)
        title = f"{len(chains)} whole chains, {n_left_out} left out" if n_left_out else f"{len(chains)} chains"
        texts = {"ylabel": "Share of the chain read", "title": title}
        quantity = "Mean margin"
    width = 4.8 + 0.06 * max(map(len, labels))
    height = 1.6 + 0.19 * min(len(labels), 40)
    if has_rollouts(run):
        drawn, (ax, beside), _ = style.panels(ax, 2, (width / 2 + 0.6, height), columns=2)
        beside.sharey(ax)
        _rollouts(beside, run, nearest)
    else:
        drawn = ax = style.axes(ax, (width, height))
    image = ax.imshow(margin, aspect="auto", interpolation="nearest", **style.about_zero(margin))
    style.thinned_ticks(ax.yaxis, labels, 40, fontsize="small")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set(xlabel="Layer", **texts)
    style.colorbar(image, drawn, in_margin_units(quantity, run))
    return drawn


def _rollouts(ax: Axes, run: xr.Dataset, rows: Array | None) -> None:
    """Of one chain, or the mean of some `rows` over (chain, share that is read)."""
    estimate = bounds(run, "rollout_probability")
    forced = run["forced_probability"].values
    if rows is not None:
        estimate = share_interval(estimate[0][rows], group_numbers(run)[rows[:, 0]])
        forced = forced[rows].mean(0)
    y = np.arange(len(forced))
    ax.plot(forced, y, ".--", color=style.GREY, label="forced")
    ax.errorbar(estimate[0], y, xerr=style.whiskers(estimate), marker=".", color=style.GREEN, label="rollouts")
    if rows is None and (is_decisive := run["is_decisive"].values.astype(bool)).any():
        ax.scatter(estimate[0][is_decisive], y[is_decisive], 90, style.BLACK, marker="*", zorder=3, label="decisive")
    is_narrow = ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi < 2
    ax.set(xlim=(-0.05, 1.05), xlabel="P(answer)" if is_narrow else "Probability of the answer")
    ax.tick_params(labelleft=False)
    ax.legend(
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=1 if is_narrow else 3,
        handlelength=1.2,
        columnspacing=0.8,
        borderpad=0,
    )
