"""Written texts as evidence: their scores, and how those change between two conditions."""

import json
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ...errors import TrajectoryError, check_arguments, listing, warn
from ...prompts.prompt import Prompt
from ...results.kind import Kind
from ...results.provenance import differences, provenance
from ...results.record import Record
from ...results.schema import Array, Variables, objects, with_variables
from ...results.selection import require, with_prompt_dimension
from ...stats.independence import count, derived_from, group_numbers, groups_of, require_one_sample
from ...stats.intervals import as_cells, mean_interval, nanmean, with_bounds
from ...stats.shares import share_interval, shift_of_share, wilson
from ..reporting.finding import Account, Count

ASKED = "asked"
SIDES = ("before", "after")
LIMIT = "hit_limit"
# The attributes whose differences a comparison names.
TOLD = "model revision weights dtype tokenization edits user_hooks max_new_tokens stop temperature top_p".split()


def asked_of(prompt: Prompt) -> str:
    """What a scoring function needs of a prompt besides its text and metadata, as JSON."""
    options = dict(zip(prompt.options, prompt.word_sets, strict=True)) if prompt.word_sets else prompt.options
    return json.dumps({"options": options, "answer": prompt.answer, "choices": prompt.choices}, default=int)


def score_texts(completions: xr.Dataset, **functions: Callable[[str, Prompt], float]) -> xr.Dataset:
    """Score each text that `generate` wrote. It needs no model, so a stored result serves too.

    Each function adds a variable of its name. `summary` then gives its mean with an interval over prompts, `compare`
    its paired change between two conditions, and `plot.text_scores` draws any number of them. A text that hit the limit
    is scored as it stands, and `hit_limit_share` says how many did.

    Args:
        completions: From `generate`. Scores that it has already stay, unless one of that name is given again.
        **functions: Each is called as ``function(text, prompt)``, and gives a number or a truth value. The prompt has
            the `text`, `id`, `options`, `choices`, `answer` and `meta` that it was given.

    Example:
        >>> written = tlt.generate(model, prompts[:4], n=3, temperature=1, max_new_tokens=4)
        >>> scored = tlt.score_texts(written, names_it=lambda text, prompt: prompt.answer in text)
        >>> table = tlt.summary(scored)
    """
    completions = with_prompt_dimension(require(completions, "completion", kind=COMPLETIONS.name))
    if not functions:
        raise TrajectoryError('Name a function that scores, as in refuses=lambda text, prompt: "sorry" in text.')
    earlier = score_names(completions)
    names = list(dict.fromkeys([*earlier, *functions]))
    taken = {*completions.variables, *COMPLETIONS.variables, "sample", "parent", "n", "n_groups"} - set(earlier)
    taken |= {name + end for name in [*names, f"{LIMIT}_share"] for end in ("_low", "_high")} | {f"{LIMIT}_share"}
    if clashing := taken.intersection(names):
        raise TrajectoryError(
            f"The result or its summary has a variable {listing(sorted(map(str, clashing)))}. Rename the score."
        )
    prompts = _prompts(completions)
    scores: Variables = {}
    for name, function in functions.items():
        check_arguments(name, function, "text", "prompt")
        values = list(map(function, completions["completion"].values, prompts))
        for value, id in zip(values, completions["prompt"].values, strict=True):
            if not (isinstance(value, numbers.Real | np.bool_) and np.isfinite(float(value))):
                raise TrajectoryError(f"{name}= gave {value!r} for text {id!r}. Return a finite number or a bool.")
        scores[name] = (("prompt",), np.array(values, float))
    return with_variables(completions, scores).assign_attrs(scores=json.dumps(names))


def score_names(result: xr.Dataset) -> list[str]:
    """Those of the scores that some completions, or a comparison of them, hold."""
    return [name for name in Record(result).scores if name in result or f"{name}_shift" in result]


def _has_samples(completions: xr.Dataset) -> bool:
    if "parent" not in completions or "sample" not in completions:
        return False
    ids = map("{}/{}".format, completions["parent"].values, completions["sample"].values)
    return list(ids) == list(completions["prompt"].values)


def _origins(completions: xr.Dataset) -> Array:
    """The id of each text's prompt."""
    return completions["parent" if _has_samples(completions) else "prompt"].values


def _prompts(completions: xr.Dataset) -> list[Prompt]:
    fields = {name: completions[name].values.tolist() for name in completions.attrs["metadata"] if name in completions}
    all_asked = completions[ASKED].values if ASKED in completions else ["{}"] * completions.sizes["prompt"]
    prompts = []
    for row, (id, text, asked) in enumerate(
        zip(_origins(completions), completions["text"].values, all_asked, strict=True)
    ):
        meta = {name.removeprefix("meta_"): own[row] for name, own in fields.items() if own[row] is not None}
        prompts.append(Prompt(text, id=id, meta=meta, **json.loads(asked)))
    return prompts


def _by_prompt(completions: xr.Dataset) -> tuple[xr.Dataset, dict[str, Array]]:
    """A row for each prompt, and the texts and scores over (prompt, sample), with NaN where a prompt has fewer."""
    completions = with_prompt_dimension(require(completions, "completion", LIMIT, kind=COMPLETIONS.name))
    require_one_sample(completions)
    if not score_names(completions):
        raise TrajectoryError("These completions have no scores. Give them some with score_texts.")
    row, ids = pd.factorize(_origins(completions))
    sample = pd.Series(row).groupby(row).cumcount().to_numpy()
    tables = {}
    for name in [*score_names(completions), LIMIT, "completion"]:
        tables[name] = np.full((len(ids), sample.max() + 1), np.nan, object if name == "completion" else float)
        tables[name][row, sample] = completions[name].values
    firsts = completions.isel(prompt=sample == 0).drop_vars(["sample"] * _has_samples(completions))
    return firsts.assign_coords(prompt=objects(ids)), tables


def _is_truth(values: Array) -> bool:
    return bool(np.isin(values[~np.isnan(values)], (0, 1)).all())


def _estimate(scores: Array, groups: Array) -> Array:
    """(mean, low, high) of scores over (prompt, sample)."""
    means = nanmean(scores, 1)
    if not _is_truth(scores):
        return mean_interval(means, groups)
    if scores.size == count(groups):
        return share_interval(means)
    # A few prompts may hold most cases, and be missed. So one that always has the score is added, and one that never.
    share, low, high = share_interval(means, groups)
    _, *widest = wilson(share, np.array(count(groups)))  # as with one text a group
    padded = share_interval(np.r_[means, 0, 1], np.r_[groups, -1, -2]).clip(*widest)
    return np.array([share, min(low, padded[1]), max(high, padded[2])])


def score_table(completions: xr.Dataset) -> pd.DataFrame:
    """One row, with the number of prompts, each score's mean over them, and the share of texts that hit the limit."""
    prompts, tables = _by_prompt(completions)
    groups = group_numbers(prompts)
    row: dict[str, Any] = {"n": len(groups)} | ({"n_groups": count(groups)} if count(groups) < len(groups) else {})
    for name in [*score_names(completions), LIMIT]:
        row |= as_cells({f"{LIMIT}_share" if name == LIMIT else name: _estimate(tables[name], groups)})
    return pd.DataFrame(row, pd.Index([completions.attrs["model"]], name="model"))


def pairing_order(before: xr.Dataset, after: xr.Dataset, noun: str) -> Array:
    """The row of `after` for each prompt of `before`. `noun` is what an error calls the two."""
    ids = before["prompt"].values
    if odd := set(ids) ^ set(after["prompt"].values):
        raise TrajectoryError(
            f"The {noun} have different prompts: {len(odd)} ids are in one only ({listing(sorted(odd))}). "
            "Select the shared ones with .sel, or give matching prompts the same id."
        )
    return np.asarray(after.indexes["prompt"].get_indexer(ids))


def comparison_attrs(kind: str, before: xr.Dataset, after: xr.Dataset, names: list[str], text: str) -> dict[str, Any]:
    """They say which of the attributes `names` differ, and how many paired prompts do in the variable `text`."""
    told = differences(before.attrs, after.attrs, names)
    if changed := int((before[text].values != after[text].values).sum()):
        told.append(f"the text of {changed} prompt(s)")
        if before.attrs["template"] == after.attrs["template"]:
            warn(f"{changed} prompt(s) share an id but not their text, and are compared as pairs.")
    return provenance(kind, before, differences="; ".join(told), after=json.dumps(after.attrs, default=str))


def how_compared(comparison: xr.Dataset) -> str:
    """Its direction, and what differs between its two sides."""
    differing = comparison.attrs["differences"] or "nothing that is recorded"
    return f"Every change is the later minus the first. What differs: {differing}."


def compare_texts(before: xr.Dataset, after: xr.Dataset) -> xr.Dataset:
    """Two sets of scored completions, prompt by prompt. They may have different numbers of samples."""
    prompts, earlier = _by_prompt(before)
    others, later = _by_prompt(after)
    if odd := earlier.keys() ^ later.keys():
        raise TrajectoryError(f"Only one condition has the score {listing(sorted(odd))}. Score both alike.")
    order = pairing_order(prompts, others, "conditions")
    attrs = comparison_attrs(TEXT_COMPARISON.name, prompts, others.isel(prompt=order), TOLD, "text")
    attrs["scores"] = json.dumps(score_names(before))
    n_samples = max(own[LIMIT].shape[1] for own in (earlier, later))
    variables: Variables = {"text": (("prompt",), prompts["text"].values)}
    for name in earlier:
        for side, table in zip(SIDES, (earlier[name], later[name][order]), strict=True):
            padded = pd.DataFrame(table).reindex(columns=range(n_samples))
            values = padded.to_numpy(object, na_value="") if name == "completion" else padded.to_numpy(float)
            variables[f"{name}_{side}"] = (("prompt", "sample"), values)
    result = with_variables(xr.Dataset(coords={"prompt": prompts["prompt"].values}, attrs=attrs), variables)
    return derived_from(prompts, result, _comparison_statistics)


def _comparison_statistics(result: xr.Dataset) -> xr.Dataset:
    groups = groups_of(result)
    variables: Variables = {}
    for name in [*Record(result).scores, LIMIT]:
        before, after = (result[f"{name}_{side}"].transpose("prompt", "sample").values for side in SIDES)
        shift = nanmean(after, 1) - nanmean(before, 1)
        interval = shift_of_share if _is_truth(before) and _is_truth(after) else mean_interval
        variables[f"{name}_shift"] = (("prompt",), shift)
        variables |= with_bounds(f"mean_{name}_shift", (), interval(shift, groups))
    return with_variables(result, variables)


def changed_texts(comparison: xr.Dataset) -> pd.DataFrame:
    """Both versions of each text of which a score changed, with their scores. The k-th samples of a prompt pair up."""
    names = score_names(comparison)
    columns = [f"{name}_{side}" for name in ["completion", *names] for side in SIDES]
    table = with_prompt_dimension(comparison)[["text", *columns]].to_dataframe(["prompt", "sample"])
    is_changed = [(table[f"{name}_after"] - table[f"{name}_before"]).abs() > 0 for name in names]
    return table.loc[np.any(is_changed, 0), ["text", *columns]]


def _tell_changes(comparison: xr.Dataset, account: Account) -> Iterator[str]:
    prompts = Count.of(group_numbers(comparison))
    for name in score_names(comparison):
        yield f"Over {prompts}, “{name}” changes by {account.cite(comparison, f'mean_{name}_shift', prompts)}."
    cut_off = account.cite(comparison, f"mean_{LIMIT}_shift", prompts, "+.0%")
    yield f"The share of texts that hit the limit changes by {cut_off}."


def _tell_scores(completions: xr.Dataset, account: Account) -> Iterator[str]:
    if not score_names(completions):
        return
    row = score_table(completions).iloc[0]
    prompts = Count(int(row["n"]), int(row.get("n_groups", row["n"])))
    for name in score_names(completions):
        yield f"Over {prompts}, the mean of “{name}” is {account.cite(row, name, prompts, '.3g')}."
    yield f"{account.cite(row, f'{LIMIT}_share', prompts, '.0%')} of the texts hit the limit."


COMPLETIONS = Kind(
    "completions",
    method="The model continues each prompt.",
    tell=_tell_scores,
    rows=("prompt",),
    details=(("prompt",),),
    variables=(*"completion n_new_tokens log_probability top_log_probability new_id new_token".split(), LIMIT, ASKED),
    evidence=("top_log_probability", "new_id", "log_probability", "lead"),
)
TEXT_COMPARISON = Kind(
    "text_comparison",
    method=lambda change: f"The scores of two sets of texts are paired by prompt. {how_compared(change)}",
    tell=_tell_changes,
    details=(("prompt",), ("prompt", "sample")),
    statistics=_comparison_statistics,
)
