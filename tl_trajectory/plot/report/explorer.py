"""The data of the report's explorer, as plain lists."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.colors import to_hex

from ...analysis.causal.span_effects import best_effect
from ...analysis.decisions.contest import margin_unit, predictions_of
from ...analysis.decisions.decompose import decompose, has_terms
from ...analysis.decisions.regimes import as_of_an_answer, stability
from ...analysis.decisions.rollouts import has_rollouts
from ...analysis.decisions.trace_steps import settling, whole_chains
from ...errors import TrajectoryError, listing
from ...results.provenance import differences
from ...results.record import Record
from ...results.schema import Array
from ...results.variables import FED_TEXT
from ...stats.independence import row_name
from ...stats.intervals import bounds
from .. import style
from ..labels import visible
from ..series import condition_colors

SAME_AS_THE_RUN = ("weights", "dtype", "stack", "lens", "tokenization", "edits", "user_hooks")
TOP_TOKENS = 3
EXACT = 9


def numbers(values: Array, digits: int = 3) -> Any:
    """Rounded for the page, with null for NaN. One that the page rounds again needs `EXACT` digits."""
    values = np.asarray(values, float)
    return np.where(np.isfinite(values), values.round(digits), None).tolist()  # type: ignore[call-overload]


def fed_texts(result: xr.Dataset) -> list[str]:
    """What the model read, where that is not just the prompt's text; else ""."""
    if FED_TEXT not in result or FED_TEXT in result.attrs["metadata"]:
        return [""] * result.sizes["prompt"]
    return [text if isinstance(text, str) else "" for text in result[FED_TEXT].values]


def shown_texts(result: xr.Dataset) -> list[str]:
    """What the model read."""
    texts = result.get("text", result["prompt"]).values
    return [fed or str(text) for fed, text in zip(fed_texts(result), texts, strict=True)]


def _texts(values: xr.DataArray) -> list[str]:
    return ["" if value is None else str(value) for value in values.values.tolist()]


def sampled(run: xr.Dataset, most: int, seed: int, wanted: Array) -> xr.Dataset:
    """At most so many rows, the `wanted` ids first and then random ones. A parent's rows are shown whole or not."""
    if run.sizes["prompt"] <= most:
        return run
    unit = np.unique(run["parent" if "rows" in run.attrs else "prompt"].values, return_inverse=True)[1]
    turn = np.random.default_rng(seed).permutation(unit.max() + 1)[unit]
    order = np.lexsort((turn, ~np.isin(unit, unit[run.indexes["prompt"].isin(wanted)])))
    ends = np.flatnonzero(np.diff(unit[order], append=-1)) + 1
    return run.isel(prompt=np.sort(order[: max(ends[ends <= most], default=ends[0])]))


def explorer_data(run: xr.Dataset, conditions: dict[Any, xr.Dataset], effects: xr.Dataset | None) -> dict[str, Any]:
    """`run` holds the rows that are shown, of the first of any conditions."""
    fields = [name for name in run.attrs["metadata"] if name in run and run[name].dims == ("prompt",)]
    data: dict[str, Any] = {name: _texts(run[name]) for name in ("prompt", "answer", "prediction") if name in run}
    data |= {"fields": [[name, _texts(run[name])] for name in fields], "colors": style.NAMED, "cycle": style.CYCLE}
    data |= {"layers": run.sizes["layer"], "pieces": _pieces(run, effects), "rows": row_name(run)}
    data["fed"] = fed_texts(run)
    if not np.isnan(run["margin"].values).any():
        settled = stability(run)
        data |= {"regime": settled["regime"].values.tolist(), "margin": numbers(run["margin"].values)}
        data |= {name: numbers(settled[name].values) for name in ("tail_boundary", "tail_flips", "commitment_layer")}
        data["colors"] = style.NAMED | {name: style.NAMED[as_of_an_answer(name)] for name in set(data["regime"])}
        data["final"] = numbers(run["margin"].values[:, -1], EXACT)
        if Record(run).rows == "steps":
            data |= {name: _texts(run[name]) for name in ("parent", "step", "sentence")}
            data["settles"] = _settling_steps(run)
        if has_rollouts(run):
            data["sentence_effect"] = numbers(bounds(run, "sentence_effect").T)
            data["is_decisive"] = run["is_decisive"].values.astype(bool).tolist()
    data["conditions"] = _conditions(run, conditions)
    if "answer_rank" in run:
        data["rank"] = numbers(run["answer_rank"].values + 1)
    elif "score" in run:
        data |= {"scores": _scores(run), "unit": margin_unit(run), "has_choices": "choice_text" in run}
    if has_terms(run):
        terms = decompose(run).transpose("prompt", "component", "layer")
        data |= {"components": terms["component"].values.tolist(), "terms": numbers(terms.values[..., 1:])}
    if "top_token" in run:
        top = run[["top_token", "top_probability"]].isel(rank=slice(TOP_TOKENS))
        tokens, places = np.unique(top["top_token"].values, return_inverse=True)
        data |= {"tokens": list(map(visible, tokens)), "top": places.reshape(top["top_token"].shape).tolist()}
        data["percent"] = (100 * top["top_probability"].values).round().astype(int).tolist()
    return data


def _settling_steps(run: xr.Dataset) -> list[int | None]:
    """For each cut of a whole chain, the step from which that chain's last prediction holds."""
    steps = np.full(run.sizes["prompt"], None)
    predictions = predictions_of(run)
    for rows in whole_chains(run):
        steps[rows] = int(settling(predictions[rows])[0])
    return list(steps)


def _conditions(run: xr.Dataset, conditions: dict[Any, xr.Dataset]) -> list[dict[str, Any]]:
    """Each condition's values for the rows that are shown, with null for a prompt that it lacks."""
    listed = []
    texts = np.array(shown_texts(run), object)
    for (name, whole), color in zip(conditions.items(), condition_colors(list(conditions)), strict=True):
        rows = whole.indexes["prompt"].get_indexer(run["prompt"].values)
        other = whole.isel(prompt=rows)
        own_texts = np.array(shown_texts(other), object)
        by_prompt = {
            "margin": numbers(other["margin"].values),
            "final": numbers(other["margin"].values[:, -1], EXACT),
            "text": np.where(own_texts == texts, "", own_texts).tolist(),
        }
        if "prediction" in run and "prediction" in other:
            is_changed = predictions_of(run, other) != predictions_of(other, run)
            by_prompt |= {"prediction": _texts(other["prediction"]), "changed": is_changed.tolist()}
            by_prompt["parts"] = numbers(np.where(is_changed, _parting_layers(run, other), np.nan))
        own = {
            key: [values[at] if row >= 0 else None for at, row in enumerate(rows)] for key, values in by_prompt.items()
        }
        listed.append({"name": str(name), "color": to_hex(color), "layers": other.sizes["layer"], **own})
    return listed


def _leaders(run: xr.Dataset) -> Array:
    """What leads, over (prompt, layer)."""
    if "score" in run and Record(run).answers != "open":
        return np.asarray(run["option"].values[np.nan_to_num(run["score"].values, nan=-np.inf).argmax(-1)])
    followed = np.where(run["answer"].values != "", run["answer"].values, run["prediction"].values)
    leaders = np.where(run["margin"].values > 0, followed[:, None], run["competitor"].values)
    return np.where(np.isnan(run["margin"].values), "", leaders)


def _parting_layers(run: xr.Dataset, other: xr.Dataset) -> Array:
    """The first layer from which the two never again have the same leader; NaN where that cannot be said."""
    if run.sizes["layer"] != other.sizes["layer"]:
        return np.full(run.sizes["prompt"], np.nan)
    n_apart = np.cumprod((_leaders(run) != _leaders(other))[:, ::-1], 1).sum(1)
    return np.where(n_apart > 0, run.sizes["layer"] - n_apart, np.nan)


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
        scores.append([[own_names[i], labels[i] == answer, numbers(score[:, i] - mean)] for i in options])
    return scores


def _question_starts(run: xr.Dataset) -> list[int]:
    """Where the run does not say, its template's last blank line comes before the question."""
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
            pieces += [[text[first:start]], [text[start:end], name, numbers(effect, EXACT)]]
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
