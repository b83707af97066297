"""One self-contained HTML page for a run."""

import base64
import html
import json
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import xarray as xr
from plotly.offline import get_plotlyjs

from ..analysis.decomposition import decompose, has_terms
from ..analysis.regimes import stability
from ..analysis.summary import readable, summary
from ..errors import TrajectoryError, listing
from ..results.atomic import refuse_existing, write_bytes
from ..results.provenance import differences
from ..results.schema import FORMAT_VERSION, Array
from ..results.selection import require, with_prompt_dimension
from . import style
from .gallery import gallery, png

SAME_AS_THE_RUN = ("weights", "dtype", "stack", "lens", "tokenization", "edits", "user_hooks")
CAPTIONS = {
    "regimes": "Share of prompts in each regime",
    "margins": "Margins by regime",
    "state_motion": "State against motion",
    "contributions": "What moves the margin, with 95% intervals",
    "steps": "The margin by reasoning step and layer",
    "first_token_grid": "Top tokens by layer, for the last tokens of the first text",
    "heads": "Attention terms by head",
    "baselines": "Coherence of logit updates, beside the scalar baselines",
    "rotation": "Rotation of the mean update",
    "span_cosine": "How each span of layers aligns with the whole path",
    "span_effects": "Span effects by role",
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
    run: xr.Dataset, path: str | Path | None = None, *, effects: xr.Dataset | None = None, overwrite: bool = False
) -> Report:
    """A page with a run's summary, warnings and figures, and an explorer of its prompts. It needs no network.

    Args:
        run: Any run.
        path: Where to write the page; it is also returned, and shows inline in a notebook.
        effects: From `span_effects` on some or all of the run's prompts.
        overwrite: Replace a file that is there.

    Example:
        >>> page = tlt.report(run, "report.html")
    """
    run, path = require(run), None if path is None else Path(path).expanduser()
    if path:
        refuse_existing(path, overwrite)
    table, data, drawn = summary(run), _explorer(run), [*gallery(run)]
    if effects is not None:
        data["effects"] = _effects(run, with_prompt_dimension(require(effects, kind="span_effects")))
        drawn += gallery(with_prompt_dimension(effects))
    figures = [
        (CAPTIONS[name], base64.b64encode(png(f, 130)).decode(), f.get_figwidth())
        for name, f in drawn
        if name in CAPTIONS
    ]
    assets = {
        name: resources.files(__package__).joinpath(f"report.{name}").read_text("utf-8")
        for name in ("html", "css", "js")
    }
    # Users' text is only ever a value: escaped in the page, and JSON that cannot close its element.
    page = jinja2.Template(assets["html"], autoescape=True).render(
        version=FORMAT_VERSION,
        attrs=run.attrs,
        summary={name.replace("_", " "): text for name, text in readable(table).iloc[0].items()},
        warnings=table.attrs["warnings"],
        figures=figures,
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
        css=assets["css"],
        js=assets["js"],
        plotly=get_plotlyjs(),
    )
    if path:
        write_bytes(path, page.encode("utf-8", "backslashreplace"))
    return Report(page, path)


def _numbers(values: Array) -> Any:
    """Rounded for the page, with null for NaN."""
    values = np.asarray(values, float)
    return np.where(np.isfinite(values), values.round(3), None).tolist()  # type: ignore[call-overload]


def _explorer(run: xr.Dataset) -> dict[str, Any]:
    def texts(name: str) -> list[str]:
        return ["" if value is None else str(value) for value in run[name].values.tolist()]

    fields = [name for name in run.attrs["metadata"] if name in run and run[name].dims == ("prompt",)]
    data: dict[str, Any] = {name: texts(name) for name in ("prompt", "text", "answer", "prediction") if name in run}
    data |= {"fields": [[name, texts(name)] for name in fields], "colors": style.NAMED, "cycle": style.CYCLE}
    if not np.isnan(run["margin"].values).any():
        settled = stability(run)
        data |= {"regime": settled["regime"].values.tolist(), "margin": _numbers(run["margin"].values)}
        data |= {name: _numbers(settled[name].values) for name in ("tail_boundary", "tail_flips", "commitment_layer")}
    if "score" in run:
        all_labels = np.broadcast_to(run["option"].values, run["option_rank"].shape)
        if "choice_text" in run:
            all_labels = all_labels + ". " + run["choice_text"].fillna("").values
        rows = zip(all_labels, run["score"].values, run["option_rank"].values, strict=True)
        data["scores"] = [
            [[labels[i], _numbers(score[:, i] - score[:, rank >= 0].mean(1))] for i in np.argsort(rank) if rank[i] >= 0]
            for labels, score, rank in rows
        ]
    if has_terms(run):
        terms = decompose(run)
        data |= {"components": terms["component"].values.tolist(), "terms": _numbers(terms.values.transpose(0, 2, 1))}
    return data


def _effects(run: xr.Dataset, effects: xr.Dataset) -> list[Any]:
    """For each prompt its text in pieces, each with its span's name and effect; None where there are none."""
    if lines := differences(run.attrs, effects.attrs, SAME_AS_THE_RUN):
        raise TrajectoryError(f"effects= was not measured as this run was. What differs: {'; '.join(lines)}.")
    ids, rows = effects["prompt"].values, run.indexes["prompt"].get_indexer(effects["prompt"].values)
    odd = rows < 0
    for name in ("text", "answer"):
        odd |= run[name].values[rows] != effects[name].values
    if odd.any():
        raise TrajectoryError(
            f"effects= has prompts that the run lacks, or with other text or answers: {listing(ids[odd])}."
        )
    found: list[Any] = [None] * run.sizes["prompt"]
    columns = (effects[name].values for name in ("text", "span_start", "span_end", "effect"))
    for row, text, starts, ends, values in zip(rows, *columns, strict=True):
        pieces, done = [], 0
        for start, end, name, value in sorted(zip(starts, ends, effects["span"].values, values, strict=True)):
            if start >= 0:
                pieces += [[text[done:start]], [text[start:end], name, _numbers(value)]]
                done = end
        found[row] = [*pieces, [text[done:]]]
    return found
