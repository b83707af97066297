"""The data of the report's explorer, as plain lists."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.colors import to_hex

from ...analysis.causal.span_effects import best_effect
from ...analysis.decisions.contest import margin_unit
from ...analysis.decisions.decompose import decompose, has_terms
from ...analysis.decisions.regimes import as_of_an_answer, stability
from ...errors import TrajectoryError, listing
from ...results.provenance import differences
from ...results.schema import Array
from ...stats.parents import row_name
from .. import style
from ..labels import visible
from ..series import condition_colors

SAME_AS_THE_RUN = ("weights", "dtype", "stack", "lens", "tokenization", "edits", "user_hooks")
TOP_TOKENS = 3


def _numbers(values: Array) -> Any:
    """Rounded for the page, with null for NaN."""
    values = np.asarray(values, float)
    return np.where(np.isfinite(values), values.round(3), None).tolist()  # type: ignore[call-overload]


def _texts(values: xr.DataArray) -> list[str]:
    return ["" if value is None else str(value) for value in values.values.tolist()]


def sampled(run: xr.Dataset, most: int, seed: int, wanted: Array) -> xr.Dataset:
    """At most so many rows, the `wanted` ids first and then random ones. Those of one parent stay together."""
    if run.sizes["prompt"] <= most:
        return run
    unit = np.unique(run["parent" if "rows" in run.attrs else "prompt"].values, return_inverse=True)[1]
    turn = np.random.default_rng(seed).permutation(unit.max() + 1)[unit]
    rows = np.lexsort((turn, ~run.indexes["prompt"].isin(wanted)))[:most]
    return run.isel(prompt=np.sort(rows))


def explorer_data(run: xr.Dataset, conditions: dict[Any, xr.Dataset], effects: xr.Dataset | None) -> dict[str, Any]:
    """`run` holds the rows that are shown, of the first of any conditions."""
    fields = [name for name in run.attrs["metadata"] if name in run and run[name].dims == ("prompt",)]
    data: dict[str, Any] = {name: _texts(run[name]) for name in ("prompt", "answer", "prediction") if name in run}
    data |= {"fields": [[name, _texts(run[name])] for name in fields], "colors": style.NAMED, "cycle": style.CYCLE}
    data |= {"layers": run.sizes["layer"], "pieces": _pieces(run, effects), "rows": row_name(run)}
    if not np.isnan(run["margin"].values).any():
        settled = stability(run)
        data |= {"regime": settled["regime"].values.tolist(), "margin": _numbers(run["margin"].values)}
        data |= {name: _numbers(settled[name].values) for name in ("tail_boundary", "tail_flips", "commitment_layer")}
        data["colors"] = style.NAMED | {name: style.NAMED[as_of_an_answer(name)] for name in set(data["regime"])}
        data["conditions"] = _conditions(run, conditions)
        if run.attrs.get("rows") == "steps":
            data |= {name: _texts(run[name]) for name in ("parent", "step", "sentence")}
    if "answer_rank" in run:
        data["rank"] = _numbers(run["answer_rank"].values + 1)
    elif "score" in run:
        data |= {"scores": _scores(run), "unit": margin_unit(run), "has_choices": "choice_text" in run}
    if has_terms(run):
        terms = decompose(run).transpose("prompt", "component", "layer")
        data |= {"components": terms["component"].values.tolist(), "terms": _numbers(terms.values[..., 1:])}
    if "top_token" in run:
        top = run[["top_token", "top_probability"]].isel(rank=slice(TOP_TOKENS))
        tokens, numbers = np.unique(top["top_token"].values, return_inverse=True)
        data |= {"tokens": list(map(visible, tokens)), "top": numbers.reshape(top["top_token"].shape).tolist()}
        data["percent"] = (100 * top["top_probability"].values).round().astype(int).tolist()
    return data


def _conditions(run: xr.Dataset, conditions: dict[Any, xr.Dataset]) -> list[Any]:
    """Each one's name, colour and margins; null for a prompt that it lacks."""
    colors = map(to_hex, condition_colors(list(conditions)))
    margins = (_numbers(other["margin"].reindex(prompt=run["prompt"].values).values) for other in conditions.values())
    return list(zip(map(str, conditions), colors, margins, strict=True))


def _scores(run: xr.Dataset) -> list[Any]:
    """For each prompt its options: their names, whether they are the answer, and their scores less the mean."""
    labels = run["option"].values
    names = np.broadcast_to(labels, run["option_rank"].shape)
    if "choice_text" in run:
        names = names + ". " + run["choice_text"].fillna("").values
    scores = []
    for own_names, answer, score, rank in zip(
        names, run["answer"].values, run["score"].values, run["option_rank"].values, strict=True
    ):
        options = [option for option in np.argsort(rank) if rank[option] >= 0]
        mean = score[:, options].mean(1) if options else 0
        scores.append([[own_names[i], labels[i] == answer, _numbers(score[:, i] - mean)] for i in options])
    return scores


def _question_starts(run: xr.Dataset) -> list[int]:
    """A run of the first release does not say, but its templates put a blank line before the question."""
    if "question_start" in run:
        return [int(start) for start in run["question_start"].fillna(0).values]
    return [text.rfind("\n\n") + 2 if run.attrs["template"] and "\n\n" in text else 0 for text in run["text"].values]


def _pieces(run: xr.Dataset, effects: xr.Dataset | None) -> list[Any]:
    """For each prompt, what precedes its question and the rest: lists of [text, span, effect] or [text]."""
    if "text" not in run:
        return [[[], [[str(id)]]] for id in run["prompt"].values]
    spans: dict[str, list[Any]] = {}
    if effects is not None:
        columns = (effects[name].values for name in ("prompt", "span_start", "span_end", best_effect(effects)))
        for id, starts, ends, values in zip(*columns, strict=True):
            of_prompt = zip(starts, ends, effects["span"].values, values, strict=True)
            spans[id] = sorted((start, *rest) for start, *rest in of_prompt if start >= 0)
    pieces = []
    for id, text, cut in zip(run["prompt"].values, run["text"].values, _question_starts(run), strict=True):
        pieces.append([_marked(text, *bounds, spans.get(id, [])) for bounds in ((0, cut), (cut, len(text)))])
    return pieces


def _marked(text: str, first: int, last: int, spans: list[Any]) -> list[Any]:
    pieces: list[Any] = []
    for start, end, name, effect in spans:
        start = max(start, first)
        end = min(end, last)
        if start < end:
            pieces += [[text[first:start]], [text[start:end], name, _numbers(effect)]]
            first = end
    return [piece for piece in (*pieces, [text[first:last]]) if piece[0]]


def require_own_effects(run: xr.Dataset, effects: xr.Dataset) -> None:
    """Refuse span effects of other prompts, or of another model."""
    if lines := differences({"metric": "margin", **run.attrs}, effects.attrs, ("metric", *SAME_AS_THE_RUN)):
        raise TrajectoryError(f"effects= was not measured as this run was. What differs: {'; '.join(lines)}.")
    ids = effects["prompt"].values
    rows = run.indexes["prompt"].get_indexer(ids)
    is_odd = rows < 0
    for name in ("text", "answer"):
        is_odd |= run[name].values[rows] != effects[name].values
    if is_odd.any():
        raise TrajectoryError(
            f"effects= has prompts that the run lacks, or with other text or answers: {listing(ids[is_odd])}."
        )
