"""Tables in which each estimate stands with its interval: on screen, in LaTeX and in Markdown."""

import html
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pylatexenc.latexencode import RULE_DICT, UnicodeToLatexConversionRule, UnicodeToLatexEncoder

MOST_FORMATTED = 5000  # rows; a longer table prints as pandas has it
# A row must not open with [ or *, and text fonts have other signs at <, > and |. Cyrillic macros need more packages.
TABULAR = {"[": "{[}", "]": "{]}", "*": "{*}", "<": r"\textless", ">": r"\textgreater", "|": r"\textbar", "–": "--"}
OWN_RULE = UnicodeToLatexConversionRule(RULE_DICT, str.maketrans(TABULAR) | {c: chr(c) for c in range(0x400, 0x530)})
LATEX = UnicodeToLatexEncoder(
    conversion_rules=[OWN_RULE, "defaults"],
    replacement_latex_protection="braces-after-macro",
    unknown_char_warning=False,
)
MINUS = re.compile(r"(^|\{\[\}| )-(?=\d)")  # a hyphen that is the sign of a number, in escaped text


class IntervalTable(pd.DataFrame):
    """A DataFrame that shows `x`, `x_low` and `x_high` as ``x [low, high]``. The columns themselves stay numbers."""

    @property
    def _constructor(self) -> "type[IntervalTable]":
        return IntervalTable

    def __repr__(self) -> str:
        with pd.option_context("display.max_colwidth", None):
            return "\n".join([repr(self._shown()), *self.attrs.get("caveats", ())])

    def _repr_html_(self) -> Any:
        with pd.option_context("display.max_colwidth", None):
            page = self._shown()._repr_html_()
        return page and page + "".join(f"<p>{html.escape(note)}</p>" for note in self.attrs.get("caveats", ()))

    def _shown(self) -> Any:
        return pd.DataFrame(self) if len(self) > MOST_FORMATTED else readable(self)

    def latex(self, digits: int = 3) -> str:
        """A ``tabular`` for the booktabs package. All text is escaped."""
        n_labels, (header, *rows) = _cells(self, digits, LATEX.unicode_to_latex)
        rows = [[MINUS.sub(r"\1$-$", cell) for cell in row] for row in rows]
        lines = [" & ".join(row) + r" \\" for row in rows]
        alignment = "l" * n_labels + "r" * (len(header) - n_labels)
        opening = rf"\begin{{tabular}}{{{alignment}}}"
        heading = " & ".join(header) + r" \\"
        return "\n".join([opening, r"\toprule", heading, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}", ""])

    def markdown(self, digits: int = 3) -> str:
        """A pipe table. All text is escaped."""
        special = re.compile(r"[\\`*|<>&~$!]|\b_|_\b|(?<=\])[(\[]")
        n_labels, (header, *rows) = _cells(self, digits, lambda text: special.sub(r"\\\g<0>", text))
        rule = ["---"] * n_labels + ["---:"] * (len(header) - n_labels)
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _cells(table: pd.DataFrame, digits: int, escape: Callable[[str], str]) -> tuple[int, list[list[str]]]:
    """How many columns hold labels, and the header and the rows."""
    text = readable(table, digits)
    labels = text.index.to_frame(index=False).astype(str)
    rows = [[name or "" for name in text.index.names] + list(text.columns)]
    rows += np.c_[labels.to_numpy(object), text.to_numpy(object)].tolist()
    return labels.shape[1], [[escape(" ".join(str(cell).split())) for cell in row] for row in rows]


def readable(table: pd.DataFrame, digits: int = 3) -> pd.DataFrame:
    """A table as text, with each interval beside its estimate, also where it has been transposed."""
    table = pd.DataFrame(table)
    if not (table.columns.is_unique and table.columns.nlevels == 1):
        return table
    if table.index.is_unique and any(f"{name}_low" in table.index for name in table.index if isinstance(name, str)):
        return readable(table.T.infer_objects(), digits).T
    cells = {}
    ends = set()
    for name in table.columns:
        names = [name, f"{name}_low", f"{name}_high"]
        has_interval = all(column in table for column in names)
        values = table[names if has_interval else [name]]
        text = values.map(_formatter(values, digits)).astype(object)
        cells[name] = text[name]
        if has_interval:
            ends.update(names[1:])
            interval = " [" + text[names[1]] + ", " + text[names[2]] + "]"
            cells[name] = cells[name] + interval.where(table[names[1]].notna(), "")
    shown = pd.DataFrame({name: text for name, text in cells.items() if name not in ends}, table.index)
    return shown.rename_axis(columns=table.columns.name)


def _formatter(values: pd.DataFrame, digits: int) -> Callable[[Any], str]:
    numbers = values.select_dtypes("number").stack().dropna()
    are_counts = bool((numbers % 1 == 0).all())

    def text(value: Any) -> str:
        if not isinstance(value, float | np.floating):
            return str(value)
        if np.isnan(value):
            return "–"
        if are_counts:
            return f"{value:z.0f}"
        return f"{value:.1e}" if 0 < abs(float(value)) < 0.5 * 10**-digits else f"{value:z.{digits}f}"

    return text


def attributed(notes_by_name: Mapping[Any, Sequence[str]]) -> list[str]:
    """Each note once, behind the name of its result unless all results have it."""
    notes = []
    for name, of_result in notes_by_name.items():
        for note in of_result:
            is_of_all = all(note in others for others in notes_by_name.values())
            notes.append(note if is_of_all else f"{name}: {note}")
    return list(dict.fromkeys(notes))
