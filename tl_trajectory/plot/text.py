"""Figures that are made of tokens and text."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from ..analysis.causal.span_effects import best_effect
from ..errors import check_choice
from ..results.schema import Array
from . import style
from .labels import drawable, in_margin_units, label, literal, visible
from .series import side_by_side

COLUMNS = 72


def ink(color: Sequence[float] | Array) -> str:
    """The colour of text that can be read on this one."""
    return "white" if np.dot(color[:3], [0.299, 0.587, 0.114]) < 0.5 else "black"


@side_by_side
def top_tokens(
    result: xr.Dataset,
    item: Any = None,
    *,
    side: Literal["top", "bottom"] = "top",
    ax: Axes | None = None,
) -> Axes:
    """Layer × top token: a prompt's logit lens, or a group's tokens from `centroid_tokens`.

    `item` is the prompt's id or the group, where there are several.

    Example:
        >>> ax = tlt.plot.top_tokens(tlt.trace(model, "The capital of France is", keep="vocabulary"))
    """
    if result.attrs.get("kind") == "centroid_tokens":
        groups = list(result["group"].values)
        item = groups[0] if item is None and len(groups) == 1 else item
        check_choice("item", item, groups)
        check_choice("side", side, ("top", "bottom"))
        part = result.sel(group=item, side=side)
        title = str(item)
        name = "Change in the centroid (logits)"
        tokens = part["token"].values
        values = part["change"].values
        scale = style.about_zero(part["change"])
    else:
        part = style.one_prompt(result, item, "top_token").isel(prompt=0)
        title = part["text"].item()
        name = "Probability"
        tokens = part["top_token"].values
        values = part["top_probability"].values
        scale = {"cmap": "Blues", "vmin": 0, "vmax": 1}
    ax = style.axes(ax, (1.8 + 1.1 * tokens.shape[1], 1.1 + 0.21 * len(tokens)))
    width, height = style.inches(ax)
    cell = (width - 1.2) / tokens.shape[1]
    most = int(np.clip(20 * cell, 7, 16))
    size = style.fitting(cell, (height - 0.7) / len(tokens), most)
    image = ax.imshow(values, aspect="auto", origin="lower", interpolation="nearest", **scale)
    for (row, column), token in np.ndenumerate(tokens):
        text = literal(visible(token), most)
        shade = image.to_rgba(np.nan_to_num(values[row, column]))
        ax.text(column, row, text, ha="center", va="center", fontsize=size, color=ink(shade))
    ax.set_xticks(range(tokens.shape[1]), [str(rank + 1) for rank in range(tokens.shape[1])])
    stride = math.ceil(len(tokens) / max(2, int(5 * height)))
    ax.set_yticks(range(0, len(tokens), stride), [str(layer) for layer in part["layer"].values[::stride]])
    ax.set(xlabel="Rank", ylabel="Layer", title=literal(title, int(11 * width)))
    style.colorbar(image, ax, [ax], name)
    return ax


def _wrapped(text: str, columns: int) -> list[list[tuple[int, str]]]:
    """Lines of (index in the text, what is drawn), broken between words."""
    lines: list[list[tuple[int, str]]] = [[]]
    for word in re.finditer(r"\n|\S{1,24}[^\S\n]?|\s", text):
        cells = [(index, drawable(text[index])) for index in range(*word.span()) if text[index] != "\n"]
        if word[0] == "\n" or _width(lines[-1] + cells) > columns:
            lines.append([])
        lines[-1] += cells
    return lines


def _width(cells: list[tuple[int, str]]) -> int:
    text = "".join(shown for _, shown in cells)
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


@side_by_side
def span_text(result: xr.Dataset, prompt: str | None = None, *, ax: Axes | None = None) -> Axes:
    """A prompt's text with each span shaded by its effect: blue helped the answer, red hurt it.

    Example:
        >>> ax = tlt.plot.span_text(tlt.span_effects(model, prompts[0]))
    """
    part = style.one_prompt(result, prompt, kind="span_effects").isel(prompt=0)
    text = part["text"].item()
    effects = part[best_effect(part)].values
    owner = np.full(len(text), -1)
    for span in np.flatnonzero(~np.isnan(effects)):
        owner[part["span_start"].values[span] : part["span_end"].values[span]] = span
    scale = style.about_zero(effects)
    colors = mpl.cm.ScalarMappable(mpl.colors.Normalize(scale["vmin"], scale["vmax"]), scale["cmap"])
    ax = style.axes(ax, (6.6, max(2.0, 0.6 + 0.21 * len(_wrapped(text, COLUMNS)))))
    width, height = style.inches(ax)
    columns = int(np.clip(16 * (width - 0.9), 24, COLUMNS))
    lines = _wrapped(text, columns)
    size = style.fitting((width - 0.9) / columns, (height - 0.4) / len(lines), 1)
    fonts = ["DejaVu Sans Mono", *mpl.rcParams["font.family"]]
    for y, cells in enumerate(lines):
        x = 0
        for index, group in groupby(cells, lambda cell: owner[cell[0]]):
            run = list(group)
            color = colors.to_rgba(effects[index]) if index >= 0 else (1, 1, 1)
            ax.barh(y, _width(run), 0.92, x, color=color)
            for cell in run:  # one character at a time, so that the text fits its shading in any font
                ax.text(x, y, cell[1], va="center", family=fonts, fontsize=size, color=ink(color), parse_math=False)
                x += _width([cell])
    ax.set(
        xlim=(0, columns),
        ylim=(max(len(lines), 6) - 0.5, -0.5),
        title=f"Answer: {literal(part['answer'].item() or 'unknown')}",
    )
    ax.set_axis_off()
    style.colorbar(colors, ax, [ax], in_margin_units(label(best_effect(part)).capitalize(), result))
    return ax
