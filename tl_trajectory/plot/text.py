"""Figures that are made of tokens and text."""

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
from ..errors import check_choice, check_count
from ..results.schema import Array
from ..results.selection import require
from . import style
from .labels import drawable, in_margin_units, label, literal, visible
from .series import side_by_side

COLUMNS = 72
UNIT_COLUMNS = 100
MOST_UNITS = 12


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
    style.thinned_ticks(ax.yaxis, list(map(str, part["layer"].values)), max(2, int(5 * height)))
    ax.set(xlabel="Rank", ylabel="Layer", title=literal(title, int(11 * width)))
    style.colorbar(image, ax, name)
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


def _width(cells: Sequence[tuple[object, str]]) -> int:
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
    shades = [*(colors.to_rgba(effect) for effect in effects), (1, 1, 1)]
    for y, cells in enumerate(lines):
        _write(ax, y, [(shades[owner[index]], shown) for index, shown in cells], size)
    ax.set(
        xlim=(0, columns),
        ylim=(max(len(lines), 6) - 0.5, -0.5),
        title=f"Answer: {literal(part['answer'].item() or 'unknown')}",
    )
    ax.set_axis_off()
    style.colorbar(colors, ax, in_margin_units(label(best_effect(part)).capitalize(), result))
    return ax


@side_by_side
def units(described: xr.Dataset, n: int = 4, *, ax: Axes | None = None) -> Axes:
    """Each unit's first `n` contexts, shaded by its activation, under the tokens that it promotes.

    Example:
        >>> ax = tlt.plot.units(tlt.describe_units(model, ["What is the sum?", "Mary is John."], "mlp", {1: 3}))
    """
    check_count("n", n)
    described = require(described, "token", kind="units")
    described = described if "unit" in described.dims else described.expand_dims("unit")
    n_units = described.sizes["unit"]
    described = described.isel(unit=slice(MOST_UNITS))
    n_lines = described.sizes["unit"] * (min(n, described.sizes["rank"]) + 1.5)
    ax = style.axes(ax, (8.0, 0.5 + 0.22 * n_lines))
    size = style.fitting(style.inches(ax)[0] / (UNIT_COLUMNS + 3), style.inches(ax)[1] / (n_lines + 1), 1)
    y = 0.0
    for unit in (described.isel(unit=number) for number in range(described.sizes["unit"])):
        promoted = " ".join(map(visible, unit["promoted"].values[:6]))
        ax.text(0, y, literal(f"{unit['unit'].item()} promotes {promoted}", 90), va="center", fontweight="bold")
        shares = np.nan_to_num(unit["token_activation"].values / (float(unit["activation"].max()) or 1)).clip(0, 1)
        for tokens, own in zip(unit["token"].values[:n], shares, strict=False):
            y += 1
            cells = [
                (index, drawable(character))
                for index, token in enumerate(tokens)
                for character in token.replace("\n", "↵")
            ]
            while _width(cells) > UNIT_COLUMNS:
                cells.pop(0)
            _write(ax, y, [(mpl.colormaps["Oranges"](0.7 * own[index]), text) for index, text in cells], size)
        y += 1.5
    ax.set(xlim=(0, UNIT_COLUMNS), ylim=(n_lines - 0.5, -0.7))
    ax.set_title(f"The first {MOST_UNITS} of {n_units} units" if n_units > MOST_UNITS else "")
    ax.set_axis_off()
    return ax


def _write(ax: Axes, y: float, cells: Sequence[tuple[Sequence[float], str]], size: float) -> None:
    """A line of characters, each on its colour. One at a time, so that the text fits its shading in any font."""
    fonts = ["DejaVu Sans Mono", *mpl.rcParams["font.family"]]
    x = 0
    for color, group in groupby(cells, lambda cell: tuple(cell[0])):
        run = list(group)
        ax.barh(y, _width(run), 0.92, x, color=color)
        for cell in run:
            ax.text(x, y, cell[1], va="center", family=fonts, fontsize=size, color=ink(color), parse_math=False)
            x += _width([cell])
