"""One self-contained HTML page for a run, for several conditions, or for any other result."""

import base64
import html
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, cast

import jinja2
import numpy as np
import pandas as pd
import xarray as xr
from plotly.offline import get_plotlyjs

from ...analysis.catalog import kind_of
from ...analysis.decisions.regimes import FLOOR, default_tail
from ...analysis.reporting.conclusions import conclusions, row_of
from ...analysis.reporting.findings import cautions
from ...analysis.reporting.summary import summary
from ...analysis.reporting.tables import attributed, readable
from ...errors import check_count, check_seed, refuse_mapping
from ...results.schema import FORMAT_VERSION, Result
from ...results.selection import conditions_of, require, with_prompt_dimension
from ...results.storage.atomic import refuse_existing, write_bytes
from ...stats.groups import By, Groups
from ..gallery import MOST_PANELS, Plots, figures, picture, plots_of, plots_of_conditions
from .captions import CAPTIONS, caption_of, title_of
from .choosers import chooser_data
from .explorer import explorer_data, require_own_effects, sampled
from .privacy import without_paths

MOST_PROMPTS = 3000
MOST_ROWS = 15  # of another result's table
ANSWERS = {
    "token": "the answer's logit minus that of the strongest other option",
    "whole": "the log-probability of the answer's whole text minus that of the strongest other choice",
    "open": "the answer's logit minus that of the strongest other token of the vocabulary; for an answer of several "
    "tokens, the least such lead",
}


@dataclass(frozen=True)
class Report:
    """A page, which shows inline as a notebook cell's value."""

    html: str = field(repr=False)
    path: Path | None = None

    def _repr_html_(self) -> str:
        page = html.escape(self.html)
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:820px;border:0" srcdoc="{page}"></iframe>'


def report(
    run: Result | Mapping[Any, Result],
    path: str | Path | None = None,
    *,
    effects: xr.Dataset | None = None,
    results: Result | Iterable[Result] = (),
    by: By = None,
    max_prompts: int = MOST_PROMPTS,
    seed: int = 0,
    overwrite: bool = False,
) -> Report:
    """A page that tells a run's findings, shows its figures, and leads from those to its prompts. It needs no network.

    Args:
        run: A run or any other result, such as a map; or named ones of one kind, such as ``{"plain": a, "hint": b}``.
        path: Where to write the page; it is also returned, and shows inline in a notebook.
        effects: From `span_effects` on some or all of the run's prompts.
        results: Further results to show, such as those of `patch_sweep`.
        by: A metadata field by which the summary and the figures are split, in place of the regime.
        max_prompts: Beyond so many, the explorer shows a sample, and says so. All else is of every prompt.
        seed: For that sample.
        overwrite: Replace a file that is there.

    Example:
        >>> page = tlt.report(run, "report.html", by="subject")
    """
    check_seed(seed)
    check_count("max_prompts", max_prompts)
    path = None if path is None else Path(path).expanduser()
    if path:
        refuse_existing(path, overwrite)
    refuse_mapping("results", None if isinstance(results, xr.Dataset) else results, "a list of results")
    further = [results] if isinstance(results, xr.Dataset | xr.DataArray) else list(results)
    conditions = {name: without_paths(result) for name, result in (conditions_of(run) or {}).items()}
    first: Any = next(iter(conditions.values())) if conditions else without_paths(cast(xr.Dataset, run))
    further = list(map(without_paths, further))
    if kind_of(first).name == "run" or effects is not None:
        first = require(first)
        conditions = {name: require(result) for name, result in conditions.items()}
        if effects is not None:
            effects = with_prompt_dimension(require(without_paths(effects), kind="span_effects"))
            require_own_effects(first, effects)
            further.insert(0, effects)
        content = _of_runs(first, conditions, by) | _explorer(first, conditions, effects, max_prompts, seed)
        sections = []
    else:
        content = {}
        sections = [_section(first, conditions, by)]
    sections += [_section(result, {}, None) for result in further]
    _number_equal_titles(sections)
    choosers = [data for section in sections for _, data in section["choosers"]]
    models = ", ".join(dict.fromkeys(result.attrs["model"] for result in conditions.values() or [first]))
    content |= {name: _asset(f"{name}.js") for name in ("common", "cells")} | {"css": _asset("report.css")}
    content |= {"models": models, "sections": sections, "cell_data": _json(choosers)}
    page = jinja2.Template(_asset("report.html"), autoescape=True).render(
        attrs=first.attrs, version=FORMAT_VERSION, **content
    )
    if path:
        write_bytes(path, page.encode("utf-8", "backslashreplace"))
    return Report(page, path)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _json(data: object) -> str:
    """Users' text in it cannot close its element."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _explorer(
    run: xr.Dataset, conditions: dict[Any, xr.Dataset], effects: xr.Dataset | None, max_prompts: int, seed: int
) -> dict[str, object]:
    with_effects = np.array([]) if effects is None else effects["prompt"].values
    shown = sampled(run, max_prompts, seed, with_effects)
    return {
        "data": _json(explorer_data(shown, conditions, effects)),
        "n_shown": shown.sizes["prompt"],
        "seed": seed,
        "plotly": get_plotlyjs(),
        "js": _asset("explorer.js"),
    }


def _pictures(plots: Plots, result: Result) -> list[tuple[str, str, str, float]]:
    """The title, caption, content and width of each figure that the report has a caption for."""
    captioned = {name: plot for name, plot in plots.items() if name in CAPTIONS}
    pictures = []
    for name, figure in figures(captioned):
        content = base64.b64encode(picture(figure, "png", 130)).decode()
        pictures.append((*caption_of(name, result), content, figure.get_figwidth()))
    return pictures


def _cells(table: pd.DataFrame) -> list[list[str]]:
    """The header, and then the rows."""
    text = readable(table)
    labels = [", ".join(map(str, key if isinstance(key, tuple) else [key])) for key in text.index]
    header = [", ".join(str(name or "") for name in text.index.names), *map(str, text.columns)]
    return [header, *([label, *row] for label, row in zip(labels, text.to_numpy().tolist(), strict=True))]


def _of_runs(first: xr.Dataset, conditions: dict[Any, xr.Dataset], by: By) -> dict[str, object]:
    table = summary(conditions or first)
    runs = conditions or {"": first}
    doubted = {name: cautions(run, row_of(table, place)) for place, (name, run) in enumerate(runs.items())}
    plots = plots_of_conditions(conditions, by) if conditions else plots_of(first, by=by)
    shown = table if by is None else summary(conditions or first, by=by)
    return {
        "n": first.sizes["prompt"],
        "runs": [(str(name), run.attrs, run.sizes["prompt"]) for name, run in runs.items()],
        "findings": conclusions(runs, table),
        "warnings": table.attrs["warnings"],
        "cautions": table.attrs["caveats"] + attributed(doubted),
        "margin": ANSWERS[first.attrs.get("answers", "token")],
        "tails": " or ".join(dict.fromkeys(str(default_tail(run.sizes["layer"])) for run in runs.values())),
        "floor": FLOOR,
        "summary": list(zip(*_cells(shown), strict=True)),
        "figures": _pictures(plots, first),
    }


def _section(first: Result, conditions: dict[Any, Result], by: By) -> dict[str, Any]:
    """Of one result that is no run, or of named ones. Groups are shown as conditions are."""
    table = summary(conditions or first, by=by)
    levels = [name for name in ("condition", "group") if name in table.index.names and (conditions or by is not None)]
    top_rows = table.groupby(level=levels, sort=False).head(MOST_ROWS) if levels else table.head(MOST_ROWS)
    named = conditions or {"": first}
    parts = named if by is None else _by_group(named, by)
    drawn = parts if len(parts) <= MOST_PANELS else named
    told = conclusions(parts, table)
    sentences = {sentence for _, own in told for sentence in own}
    return {
        "title": title_of(first),
        "origins": [(str(name), result.attrs) for name, result in named.items()],
        "findings": told,
        "caveats": [note for note in table.attrs.get("caveats", ()) if not note.endswith(tuple(sentences))],
        "choosers": [(str(name), data) for name, result in drawn.items() if (data := chooser_data(result))],
        "table": _cells(top_rows),
        "n_rows": len(table),
        "figures": _pictures(plots_of(first) if list(drawn) == [""] else plots_of_conditions(drawn, None), first),
    }


def _by_group(results: dict[Any, Result], by: By) -> dict[Any, Result]:
    parts: dict[Any, Result] = {}
    for name, result in results.items():
        result = with_prompt_dimension(result)
        groups = Groups.to_pool(result, by)
        for group, members in zip(groups.names, groups.members(), strict=True):
            parts[f"{name}, {group}" if name != "" else str(group)] = result.isel(prompt=members)
    return parts


def _number_equal_titles(sections: list[dict[str, Any]]) -> None:
    titles = [section["title"] for section in sections]
    for place, (section, title) in enumerate(zip(sections, titles, strict=True)):
        if titles.count(title) > 1:
            section["title"] = f"{title} ({titles[: place + 1].count(title)})"
