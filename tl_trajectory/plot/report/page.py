"""One self-contained HTML page for a run, for several conditions, or for any other result."""

import html
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any, cast

import jinja2
import numpy as np
import xarray as xr
from plotly.offline import get_plotlyjs

from ...analysis.catalog import kind_of
from ...errors import check_count, check_seed, refuse_mapping
from ...results.record import Record
from ...results.schema import FORMAT_VERSION, Result
from ...results.selection import conditions_of, require, with_prompt_dimension
from ...results.storage.atomic import refuse_existing, write_bytes
from ...stats.groups import By
from .explorer import explorer_data, require_own_effects, sampled
from .privacy import without_paths
from .sections import Section, section_of
from .terms import explained

MOST_PROMPTS = 3000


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
    """A page that tells each result's findings, shows its figures, and leads on to its prompts. It needs no network.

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
    content: dict[str, object] = {}
    if kind_of(first).name == "run" or effects is not None:
        first = require(first)
        conditions = {name: require(result) for name, result in conditions.items()}
        if effects is not None:
            effects = with_prompt_dimension(require(without_paths(effects), kind="span_effects"))
            require_own_effects(first, effects)
            further.insert(0, effects)
        content = _explorer(first, conditions, effects, max_prompts, seed)
    sections = [section_of(conditions or {"": first}, by), *(section_of({"": result}) for result in further)]
    _number_equal_titles(sections)
    choosers = [data for section in sections for _, data in section.choosers]
    models = ", ".join(dict.fromkeys(result.attrs["model"] for result in conditions.values() or [first]))
    content |= {"models": models, "sections": sections, "cell_data": _json(choosers), "asset": _asset}
    pages = jinja2.Environment(autoescape=True)
    pages.filters["explained"] = partial(explained, set())
    page = pages.from_string(_asset("report.html")).render(
        attrs=first.attrs, record=Record, version=FORMAT_VERSION, **content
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
        "n": run.sizes["prompt"],
        "seed": seed,
        "plotly": get_plotlyjs(),
    }


def _number_equal_titles(sections: list[Section]) -> None:
    titles = [section.title for section in sections]
    for place, (section, title) in enumerate(zip(sections, titles, strict=True)):
        if titles.count(title) > 1:
            section.title = f"{title} ({titles[: place + 1].count(title)})"
