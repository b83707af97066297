"""What a run's numbers say, in a few plain sentences."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ...errors import TrajectoryError, listing
from ...results.provenance import UNFITTED
from ...results.schema import Array, Result
from ...stats.independence import groups_of, row_name
from ...stats.intervals import mean_interval, mean_spread, nanmean
from ...stats.ranks import rank_interval
from ..decisions.compare import compare
from ..decisions.contest import has_target, margin_unit
from ..decisions.decompose import decompose, has_terms
from ..decisions.regimes import default_tail, regime_names, skipped_in_tail, stability
from .cells import ENDS
from .doubts import is_at_chance

FEW = 32  # groups of prompts, below which intervals are not shown to cover
SMALLEST = 0.005  # a term that would print as 0.00 is no finding
NAMES = {"mlp": "the MLP", "cross_attention": "cross-attention", "edit": "the edit", "lens": "the lens's translators"}


def _share(row: pd.Series | dict[Any, float], name: str) -> str:
    return f"{row[name]:.0%} [{row[name + '_low']:.0%}, {row[name + '_high']:.0%}]"


def _change(estimate: Array | list[float], run: Result) -> str:
    interval = "" if np.isnan(estimate[1]) else f" [{estimate[1]:+.2f}, {estimate[2]:+.2f}]"
    return f"{estimate[0]:+.2f}{interval} {margin_unit(run)}"


def findings(run: xr.Dataset, row: pd.Series) -> list[str]:
    """How well the model does, where its answers form and what moves them. `row` is the run's `summary`."""
    unit = row_name(run)
    sentences = []
    if "first_accuracy" in row:
        sentences.append(
            f"The model is right on {_share(row, 'first_accuracy')} of the prompts with no reasoning, and on "
            f"{_share(row, 'last_accuracy')} with the whole chain."
        )
    elif "accuracy" in row and not np.isnan(row["accuracy_low"]):
        sentences.append(f"The model is right on {_share(row, 'accuracy')} of the {unit} that have an answer.")
    if "settling_step" in row:
        sentences.append(f"Its final answer holds from sentence {row['settling_step']:.1f} of the chain on average.")
    if (n_broken := row.get("empty_chains", 0) + row.get("unfinished_chains", 0)) > 0:
        sentences.append(f"{n_broken:,.0f} chain(s) are empty or unfinished, and no evidence of when answers settle.")
    if is_at_chance(run):
        sentences.append("Accuracy is not clearly above chance, so the layers cannot show where right answers form.")
    elif "commitment_layer" in row:
        sentences += _where_answers_form(run, unit)
    if has_terms(run) and run.sizes["layer"] > 1:
        sentences += _what_moves(run)
    return sentences + (resting_on(row.get("n_groups")) if sentences else [])


def resting_on(n_groups: float | None) -> list[str]:
    """How many groups the evidence is, where a result has fewer than prompts."""
    if n_groups is None:
        return []
    return [f"The intervals rest on {n_groups:,.0f} group(s), since prompts of one text, parent or item count as one."]


def _where_answers_form(run: xr.Dataset, unit: str) -> list[str]:
    """An answer that never leads commits at once, which says nothing of where answers form. So those are left out."""
    layers = stability(run)["commitment_layer"].values[run["margin"].values[:, -1] > 0]
    committed = layers[~np.isnan(layers)]
    if not has_target(run).all():
        followed = "What the margin follows" if has_target(run).any() else "The model's choice"
    elif target := run.attrs.get("target"):
        followed = f"The target, {target},"
    else:
        followed = "The right answer"
    sentences = [f"{followed} leads at the end in {len(layers):,} of the {run.sizes['prompt']:,} {unit}."]
    if len(committed):
        last_layer = run.sizes["layer"] - 1
        sentences.append(f"It typically commits at layer {np.median(committed):g}, of layers 0 to {last_layer}.")
    if n_unsettled := len(layers) - len(committed):
        sentences.append(f"In {n_unsettled:,} of them it never does." if len(committed) else "It never commits.")
    return sentences


def _name(component: str) -> str:
    return NAMES.get(component, component.replace("_", " "))


def _what_moves(run: xr.Dataset) -> list[str]:
    terms = decompose(run, "excess") if "stage_score" in run else None
    if terms is None or np.isnan(terms.values).all():
        return _without_a_baseline(decompose(run).isel(layer=slice(1, None)))
    terms = terms.isel(layer=slice(1, None))
    groups = groups_of(run)
    totals, spread = mean_spread(terms.values.sum(1), groups)
    # Each component is one more chance of a false finding, hence Bonferroni's correction.
    is_clear = (spread.p_value(totals) < 0.05 / len(totals)) & (np.abs(totals) > max(run.attrs["noise"], SMALLEST))
    estimates = spread.around(totals).T
    names = [_name(component) for component in terms["component"].values]
    clear = []
    for index in np.argsort(-np.abs(totals)):
        if is_clear[index]:
            _, _, worst_rank = rank_interval(terms.values[..., index], groups)
            layer_means = nanmean(terms.values[..., index])
            is_peak = (worst_rank == 1) & (layer_means * totals[index] > 0)
            peak = "".join(f", most at layer {layer}" for layer in terms["layer"].values[is_peak])
            clear.append(f"{names[index]} moves it by {_change(estimates[index], run)}{peak}")
    sentences = [f"Beyond chance, for the mean margin from layer 1 on: {'; '.join(clear)}."] if clear else []
    if unclear := [name for name, has_effect in zip(names, is_clear, strict=True) if not has_effect]:
        sentences.append(f"No clear effect beyond chance is seen for {' or '.join(unclear)}.")
    return sentences


def _without_a_baseline(terms: xr.DataArray) -> list[str]:
    totals = mean_interval(terms.values.sum(1), groups_of(terms)).T
    by_component = zip(terms["component"].values, totals, strict=True)
    listed = "; ".join(f"{_name(component)}, {_change(total, terms)}" for component, total in by_component)
    return [
        f"From layer 1 on, the mean {terms.attrs['method']} terms are: {listed}.",
        "They describe these margins, and are not tested against any baseline.",
    ]


def cautions(run: xr.Dataset, row: pd.Series) -> list[str]:
    """What to distrust, besides the warnings of `summary`."""
    sentences = []
    if present := [name for name in regime_names(map(str, row.index)) if name in row]:
        largest = max(present, key=lambda name: row[name])
        sentences.append(
            "Regimes depend on the tail and the floor. The largest, "
            f"{largest.replace('_', '-')}, has {row[largest]:,.0f} here, and from {row[largest + '_fewest']:,.0f} to "
            f"{row[largest + '_most']:,.0f} under other reasonable settings."
        )
        if skipped := skipped_in_tail(run, default_tail(run.sizes["layer"])):
            sentences.append(
                f"Block {listing(skipped)} of the tail is skipped. The margin cannot move there, which makes "
                "prompts look stable."
            )
    if (n := row.get("n_groups", row["n"])) < FEW:
        sentences.append(f"With {n:.0f} independent prompt(s), the intervals may be too narrow.")
    lens = run.attrs.get("lens", "")
    if lens and lens not in UNFITTED:
        sentences.append("The lens is fitted, so it can show what a layer holds before the model uses it.")
    elif lens:
        sentences.append("The plain lens reads early layers poorly, so an answer may form before it shows.")
    if "table_term" in run:
        sentences.append("The table's terms are the paper's, which are biased against the MLP.")
    return sentences


def contrasts(conditions: dict[Any, xr.Dataset]) -> list[str]:
    """Each condition against the first, where they hold the same prompts."""
    (first_name, first), *others = conditions.items()
    sentences = []
    for name, run in others:
        sentence = f"{name} and {first_name} cannot be paired prompt by prompt."
        with suppress(TrajectoryError):
            change = {key: values.item() for key, values in compare(first, run).items() if not values.ndim}
            sentence = f"From {first_name} to {name}, {_share(change, 'flip_share')} of the choices change"
            sentence += _final_shift(change, run) if margin_unit(first) == margin_unit(run) else "."
        sentences.append(sentence)
    return sentences


def _final_shift(change: dict[Any, float], run: xr.Dataset) -> str:
    """The end of a contrast's sentence."""
    excess = [change.get(f"mean_excess_shift{end}", np.nan) for end in ENDS]
    shift = [change.get(f"mean_final_shift{end}", np.nan) for end in ENDS]
    if excess[1] > SMALLEST or excess[2] < -SMALLEST:
        return f", and beyond chance the final margin moves by {_change(excess, run)}."
    if not np.isnan(excess[1]):
        return ". No clear shift of the final margin beyond chance is seen."
    if not np.isnan(shift[0]):
        return f", and the final margin differs by {_change(shift, run)}, which is not tested against any baseline."
    return "."
