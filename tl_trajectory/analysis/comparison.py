"""Two runs, prompt by prompt."""

import json

import numpy as np
import xarray as xr

from ..errors import TrajectoryError, listing, warn
from ..results.provenance import differences, provenance
from ..results.schema import Array, Variables, objects, require, with_variables
from .margins import Contest, margins
from .regimes import FLOOR, regime_names, stability
from .statistics import mean_interval, share_interval, with_bounds

BORDERLINE = 0.2
TOLD = "model revision weights dtype weight_processing stack lens".split()
TOLD += "option_tokens template tokenization edits user_hooks".split()


def borderline(margin: Array) -> Array:
    """The fifth of prompts whose margins are nearest 0."""
    chosen = np.zeros(len(margin), bool)
    chosen[np.argsort(np.abs(margin), kind="stable")[: max(1, round(BORDERLINE * len(margin)))]] = True
    return chosen


def flip_statistics(flipped: Array, shift: Array, is_borderline: Array, dims: tuple[str, ...], seed: int) -> Variables:
    """The columns of the first paper's Table 3, from values over (prompt, *dims)."""
    return (
        with_bounds("flip_share", dims, share_interval(flipped))
        | with_bounds("borderline_flip_share", dims, share_interval(flipped[is_borderline]))
        | with_bounds("mean_choice_shift", dims, mean_interval(shift, seed))
        | {"median_choice_shift": (dims, np.asarray(np.median(shift, 0)))}
    )


def _option_sets(run: xr.Dataset) -> list[frozenset[str]]:
    if "option_rank" not in run:
        return [frozenset()] * run.sizes["prompt"]
    labels = run["option"].values
    return [frozenset(labels[rank >= 0]) for rank in run["option_rank"].values]


def _paired(before: xr.Dataset, after: xr.Dataset) -> xr.Dataset:
    """`after` in the order of `before`, once they are known to ask the same questions."""
    ids = before["prompt"].values
    if odd := set(ids) ^ set(after["prompt"].values):
        raise TrajectoryError(
            f"The runs have different prompts: {len(odd)} ids are in one only ({listing(sorted(odd))}). "
            "Select the shared ones with .sel, or give matching prompts the same id."
        )
    after = after.sel(prompt=ids)
    other = np.array(_option_sets(before)) != np.array(_option_sets(after))
    if (other := other | (before["answer"].values != after["answer"].values)).any():
        raise TrajectoryError(f"These prompts have other options or answers in the two runs: {listing(ids[other])}.")
    return after


def _choice_margins(before: xr.Dataset, after: xr.Dataset) -> tuple[Array, Array]:
    """The lead of the first run's final choice, in each run. Without options only the first is stored."""
    first, second = before["final_lead"].values.astype(float), np.full(before.sizes["prompt"], np.nan)
    if "score" not in before or "score" not in after:
        return first, second
    leads = []
    for run in (before, after):
        index = {label: i for i, label in enumerate(run["option"].values)}
        score, choice = run["score"].values[:, -1:], np.array([index.get(c, 0) for c in before["prediction"].values])
        leads.append(Contest(score, run["option_rank"].values, choice).margin(score)[:, 0])
    return np.where(np.isnan(leads[0]), first, leads[0]), leads[1]


def compare(
    before: xr.Dataset, after: xr.Dataset, *, tail: int | None = None, floor: float = FLOOR, seed: int = 0
) -> xr.Dataset:
    """Pair two runs by prompt id. They may differ in edits, template or model; every shift is after − before.

    For each prompt: `flipped` (the final choice changed), `borderline` (in the fifth nearest a flip
    before), `choice_shift` (of the earlier choice's margin), `final_shift`, both regimes and
    `commitment_shift`; and `margin_shift` by layer where the depths agree. Over prompts: their shares
    and means with paired intervals, `accuracy_shift`, and `regime_moves`. Prompts without options
    give flips alone, unless ``"vocabulary"`` was kept. ``attrs["differences"]`` says what differs.

    Example:
        >>> change = tlt.compare(run, tlt.trace(model, prompts, edits=[tlt.SkipBlocks([1])]))
        >>> table = tlt.summary(change)
    """
    before = require(before, "prediction")
    after = _paired(before, require(after, "prediction"))
    told = differences(before.attrs, after.attrs, TOLD)
    if changed := int((before["prompt_hash"].values != after["prompt_hash"].values).sum()):
        told.append(f"the text of {changed} prompt(s)")
        if before.attrs["template"] == after.attrs["template"]:
            warn(f"{changed} prompt(s) share an id but not their text, and are compared as pairs.")
    if before.attrs["competitor"] != after.attrs["competitor"]:
        raise TrajectoryError("The runs use different competitor rules. Give them the same with tlt.margins.")
    flipped, (lead, later_lead) = (
        before["prediction"].values != after["prediction"].values,
        _choice_margins(before, after),
    )
    each = {"flipped": flipped, "borderline": borderline(lead), "choice_shift": later_lead - lead}
    variables = flip_statistics(flipped, each["choice_shift"], each["borderline"], (), seed)
    gained = after["correct"].values.astype(float) - before["correct"].values
    variables |= with_bounds("accuracy_shift", (), mean_interval(gained, seed))
    coords = {"prompt": before["prompt"].values}
    if not any(np.isnan(run["margin"].values).any() for run in (before, after)):
        first, second = (stability(run, tail=tail, floor=floor) for run in (before, after))
        _warn_of_skipped_tail(before, first.attrs["tail"])
        _warn_of_skipped_tail(after, second.attrs["tail"])
        margin, later = before["margin"].values, _margin_of_same_target(before, after)
        each |= {"final_shift": later[:, -1] - margin[:, -1]}
        each |= {"regime_before": first["regime"].values, "regime_after": second["regime"].values}
        names = regime_names([*each["regime_before"], *each["regime_after"]])
        moves = [[((each["regime_before"] == a) & (each["regime_after"] == b)).sum() for b in names] for a in names]
        variables["regime_moves"] = (("from_regime", "to_regime"), np.array(moves))
        coords |= {"from_regime": objects(names), "to_regime": objects(names)}
        if margin.shape == later.shape:
            coords["layer"] = before["layer"].values
            each["commitment_shift"] = second["commitment_layer"].values - first["commitment_layer"].values
            variables["margin_shift"] = (("prompt", "layer"), later - margin)
            variables |= with_bounds("mean_margin_shift", ("layer",), mean_interval(later - margin, seed))
        for name in each.keys() & {"final_shift", "commitment_shift"}:
            variables |= with_bounds(f"mean_{name}", (), mean_interval(each[name], seed))
    variables |= {name: (("prompt",), values) for name, values in each.items()}
    attrs = provenance(
        "comparison", before, differences="; ".join(told), after=json.dumps(after.attrs, default=str), seed=seed
    )
    return with_variables(xr.Dataset(coords=coords, attrs=attrs), dict(sorted(variables.items())))


def _margin_of_same_target(before: xr.Dataset, after: xr.Dataset) -> Array:
    """Without an answer each run follows its own choice; a shift must follow the earlier run's in both."""
    margin: Array = after["margin"].values
    moved = (before["answer"].values == "") & (before["prediction"].values != after["prediction"].values)
    if not moved.any():
        return margin
    margin = np.where(moved[:, None], np.nan, margin)
    if "score" in after and (moved := moved & (after["option_rank"].values >= 0).any(1)).any():
        part = after[["score", "embedding_score", "option_rank"]].isel(prompt=moved)
        part = with_variables(part, {"answer": (("prompt",), before["prediction"].values[moved])})
        margin[moved] = margins(part, after.attrs["competitor"])["margin"].values
    return margin


def _warn_of_skipped_tail(run: xr.Dataset, tail: int) -> None:
    if inside := [layer for layer in json.loads(run.attrs["skipped_layers"]) if layer > run.sizes["layer"] - tail]:
        warn(
            f"Block {listing(inside)} of the tail is skipped. The margin cannot move there, which makes "
            "trajectories look stable."
        )
