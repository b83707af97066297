"""The figure of attention patterns."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from ..errors import TrajectoryError, check_choice
from ..results.schema import Array, as_integers
from ..results.selection import require
from ..results.setups import require_one_setup
from . import style
from .labels import literal, visible
from .series import side_by_side

N_HEADS = 12  # shown by default
MOST_LABELS = 64


def _heads(patterns: xr.DataArray, heads: Mapping[int, int | Iterable[int]] | None) -> list[tuple[int, int]]:
    """By default those that attend least to the first token, where idle heads rest."""
    if heads is None:
        idle = patterns.isel(key=0).mean("prompt").to_series().dropna()
        return sorted(idle.nsmallest(N_HEADS).index)
    if not (isinstance(heads, Mapping) and heads):
        raise TrajectoryError(f"heads={heads!r} must give them by layer, such as {{9: [6, 9]}}.")
    chosen = [(layer, head) for layer, own in heads.items() for head in as_integers("heads", own)]
    for layer, head in chosen:
        check_choice("layer", layer, patterns["layer"].values.tolist())
        check_choice("head", head, patterns["head"].values.tolist())
    return chosen


@side_by_side
def attention(
    run: xr.Dataset,
    heads: Mapping[int, int | Iterable[int]] | None = None,
    prompt: str | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """Where some heads, such as ``{9: [6, 9]}``, attend from the decision position.

    For one prompt the columns are its tokens, and for several the mean attention to each span. For a run of
    `trace_tokens`, it is one head's whole pattern, with a row for each query; `prompt` is then the parent.

    Example:
        >>> ax = tlt.plot.attention(tlt.trace(model, prompts[:4], keep="patterns"), {1: [0, 2], 3: 1})
    """
    run = require(run, "pattern")
    is_by_query = run.attrs.get("rows") == "tokens"
    if is_by_query:
        check_choice("prompt", prompt, [None, *dict.fromkeys(run["parent"].values)])
        run = run.isel(prompt=run["parent"].values == (prompt or run["parent"].values[0]))
    elif prompt is not None:
        run = style.one_prompt(run, prompt)
    require_one_setup(run)
    chosen = _heads(run["pattern"], heads)[: 1 if is_by_query and heads is None else None]
    patterns = np.stack([run["pattern"].sel(layer=layer, head=head).values for layer, head in chosen])
    rows = [f"{layer}.{head}" for layer, head in chosen]
    # A token's text can be empty, as that of SentencePiece's lone space is.
    is_key = (run["key_token"].values[-1] != "") | ~np.isnan(patterns[:, -1]).all(0)
    n_keys = np.flatnonzero(is_key)[-1] + 1
    columns = [literal(visible(token), 14) for token in run["key_token"].values[-1, :n_keys]]
    names = {"xlabel": "Token attended to", "ylabel": "Head"}
    if is_by_query:
        if len(chosen) > 1:
            raise TrajectoryError("A run of trace_tokens shows one head's whole pattern. Choose one head.")
        values = patterns[0, :, :n_keys]
        names |= {"ylabel": "Attending token", "title": f"Head {rows[0]}"}
        rows = [columns[position] for position in run["position"].values]
    elif run.sizes["prompt"] == 1:
        values = patterns[:, 0, :n_keys]
    else:
        values, columns = _by_span(patterns, run["key_span"].values)
        names |= {"xlabel": "Span attended to", "title": f"Mean of {run.sizes['prompt']} prompts"}
    size = np.clip([2.4 + 0.24 * len(columns), 1.8 + 0.24 * len(rows)], [4.2, 2.4], [14, 9])
    ax = style.axes(ax, (size[0], size[1]))
    image = ax.imshow(values, aspect="auto", interpolation="nearest", cmap="Blues", vmin=0, vmax=1)
    style.thinned_ticks(ax.xaxis, columns, MOST_LABELS)
    style.thinned_ticks(ax.yaxis, rows, MOST_LABELS)
    ax.tick_params("x", rotation=90)
    ax.set(**names)
    style.colorbar(image, ax, "Attention")
    return ax


def _by_span(patterns: Array, spans: Array) -> tuple[Array, list[str]]:
    """The mean over prompts of the attention to each span. The first token stands apart, unless a span holds it."""
    names = np.where(spans == "", "(other)", spans)
    names[spans[:, 0] == "", 0] = "(first token)"
    distinct = pd.unique(names.ravel())
    masses = [np.where(names == name, np.nan_to_num(patterns), 0).sum(-1).mean(-1) for name in distinct]
    return np.stack(masses, 1), [literal(name, 24) for name in distinct]
