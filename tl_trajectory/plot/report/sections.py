"""What the report shows of one result, or of named ones of one kind."""

import base64
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ...analysis.catalog import kind_of
from ...analysis.reporting.cells import edge_name
from ...analysis.reporting.conclusions import conclusions, row_of, untold_caveats
from ...analysis.reporting.finding import Account
from ...analysis.reporting.runs import cautions
from ...analysis.reporting.summary import summary
from ...analysis.reporting.tables import attributed, readable
from ...results.kind import Phrase
from ...results.schema import Result
from ...results.selection import with_prompt_dimension
from ...stats.groups import By, Groups
from ..gallery import MOST_PANELS, View, picture, plots_of, plots_of_conditions
from .changes import changes_of
from .choosers import chooser_data
from .terms import terms_of

MOST_RANKED = 30  # rows of a table that is sorted by size
MOST_ROWS = 400  # of any other


@dataclass
class Section:
    """One part of a page.

    Attributes:
        results: By name; "" for a single one.
        warnings, cautions: What to distrust: beside the findings, and further down.
        changes: Lists of the texts whose score changed, each under a note.
        rows: The table's header and rows. `extent` says which they are, if not all.
        figures: Each one's view, content, and width in inches.
    """

    title: str
    method: str
    results: dict[Any, Any]
    accounts: list[tuple[str, Account]]
    warnings: list[str]
    cautions: list[str]
    choosers: list[tuple[str, dict[str, Any]]]
    changes: list[tuple[str, list[Any]]]
    rows: list[Any]
    extent: str
    figures: list[tuple[View, str, float]]
    terms: dict[str, tuple[str, str]]


def section_of(named: dict[Any, Any], by: By = None) -> Section:
    """The groups of a run split its table and figures. Those of another result are shown as conditions are."""
    first = next(iter(named.values()))
    kind = kind_of(first)
    is_run = kind.name == "run"
    given = first if list(named) == [""] else named
    table = summary(given, by=by)
    whole = summary(given) if is_run and by is not None else table
    parts = named if by is None or is_run else _by_group(named, by)
    drawn = parts if len(parts) <= MOST_PANELS else named
    accounts = conclusions(parts, whole)
    caveats = untold_caveats(whole, accounts)
    if is_run:
        caveats += attributed({name: cautions(named[name], row_of(whole, row)) for row, name in enumerate(named)})
    plots = plots_of(first, by) if list(drawn) == [""] else plots_of_conditions(drawn, by)
    cited = {name: account.findings for name, account in accounts}
    choosers = {str(name): chooser_data(result, cited.get(str(name), ())) for name, result in drawn.items()}
    shown, extent = _main_rows(table, bool(kind.ranked_by))
    return Section(
        title=_text(kind.title, first) or kind.name.replace("_", " ").capitalize(),
        method=" ".join(dict.fromkeys(_text(kind.method, result) for result in named.values())),
        results=named,
        accounts=accounts,
        warnings=whole.attrs["warnings"] if is_run else caveats,
        cautions=caveats if is_run else [],
        choosers=[(name, data) for name, data in choosers.items() if data],
        changes=changes_of(named),
        rows=list(zip(*_cells(shown), strict=True)) if is_run else _cells(shown),
        extent=extent,
        figures=[_pictured(view) for view in plots.values() if view.caption],
        terms=terms_of(named.values()),
    )


def _pictured(view: View) -> tuple[View, str, float]:
    figure = view.figure()
    return view, base64.b64encode(picture(figure, "png", 130)).decode(), figure.get_figwidth()


def _text(text: Phrase, result: Result) -> str:
    return text if isinstance(text, str) else text(result)


def _by_group(results: dict[Any, Result], by: By) -> dict[Any, Result]:
    parts: dict[Any, Result] = {}
    for name, result in results.items():
        result = with_prompt_dimension(result)
        groups = Groups.to_pool(result, by)
        for group, members in zip(groups.names, groups.members(), strict=True):
            parts[f"{name}, {group}" if name != "" else str(group)] = result.isel(prompt=members)
    return parts


def _main_rows(table: pd.DataFrame, is_ranked: bool) -> tuple[pd.DataFrame, str]:
    """Those of each condition and group, and what they are of the whole."""
    most = MOST_RANKED if is_ranked else MOST_ROWS
    levels = [name for name in table.index.names[:-1] if name in ("condition", "group")]
    shown = table.groupby(level=levels, sort=False).head(most) if levels else table.head(most)
    if "edge" in table.index.names:
        shown = shown.rename(index=edge_name, level="edge")
    which = "largest" if is_ranked else "first"
    return shown, f": the {which} {len(shown):,} of {len(table):,} rows" if len(shown) < len(table) else ""


def _cells(table: pd.DataFrame) -> list[list[str]]:
    """The header, and then the rows."""
    text = readable(table)
    labels = [", ".join(map(str, key if isinstance(key, tuple) else [key])) for key in text.index]
    header = [", ".join(str(name or "") for name in text.index.names), *map(str, text.columns)]
    return [header, *([label, *row] for label, row in zip(labels, text.to_numpy().tolist(), strict=True))]
