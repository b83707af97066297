"""What a run's numbers say, in a few plain sentences."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from ...errors import listing
from ...results.provenance import UNFITTED
from ...results.record import Record
from ...stats.independence import group_numbers, groups_of, row_name
from ...stats.intervals import mean_spread, nanmean
from ...stats.ranks import rank_interval
from ..decisions.contest import has_target, margin_unit
from ..decisions.decompose import decompose, has_terms
from ..decisions.regimes import default_tail, regime_names, skipped_in_tail
from ..decisions.rollouts import has_rollouts, tell_rollouts
from ..decisions.trace_steps import whole_chains
from .doubts import is_at_chance
from .finding import FEW, SMALLEST, Account, Count

NAMES = {"mlp": "the MLP", "cross_attention": "cross-attention", "edit": "the edit", "lens": "the lens's translators"}


def tell_run(run: xr.Dataset, row: pd.Series, account: Account) -> Iterator[str]:
    """How well the model does, where its answers form and what moves them. `row` is the run's `summary`."""
    groups = group_numbers(run)
    if "settling_step" in row:
        yield from _of_chains(row, Count.of(groups[[rows[0] for rows in whole_chains(run)]], "whole chains"), account)
    elif "accuracy" in row and not np.isnan(row["accuracy_low"]):
        answered = Count.of(groups[run["correct"].notnull().values], row_name(run))
        yield f"The model is right on {account.cite(row, 'accuracy', answered, '.0%')} of {answered} with an answer."
    for status in ("empty", "unfinished"):
        if row.get(f"{status}_chains", 0) > 0:
            chains = Count.of(groups[np.unique(run["parent"].values, return_index=True)[1]], "chains")
            n_broken = account.cite(row, f"{status}_chains", chains, ",.0f")
            yield f"{n_broken} chain(s) are {status}, and no evidence of when answers settle."
    if has_rollouts(run):
        yield from tell_rollouts(run, account)
    if is_at_chance(run):
        yield "Accuracy is not clearly above chance, so the layers cannot show where right answers form."
    elif "n_leading" in row:
        yield from _where_answers_form(run, row, groups, account)
    if has_terms(run) and run.sizes["layer"] > 1:
        yield from _what_moves(run, row, Count.of(groups, row_name(run)), account)


def _of_chains(row: pd.Series, chains: Count, account: Account) -> Iterator[str]:
    if "first_accuracy" in row:
        first, last = (account.cite(row, f"{end}_accuracy", chains, ".0%") for end in ("first", "last"))
        yield f"The model is right on {first} of the prompts with no reasoning, and on {last} with the whole chain."
    step = account.cite(row, "settling_step", chains, ".1f")
    yield f"Its final answer holds from sentence {step} on average, over {chains}."


def _where_answers_form(run: xr.Dataset, row: pd.Series, groups: np.ndarray, account: Account) -> Iterator[str]:
    """An answer that never leads commits at once, which says nothing of where answers form. So those are left out."""
    if not has_target(run).all():
        followed = "What the margin follows" if has_target(run).any() else "The model's choice"
    elif target := Record(run).target:
        followed = f"The target, {target},"
    else:
        followed = "The right answer"
    of_all = Count.of(groups, row_name(run))
    yield f"{followed} leads at the end in {account.cite(row, 'n_leading', of_all, ',.0f')} of the {of_all}."
    leading = Count.of(groups[run["margin"].values[:, -1] > 0], f"leading {row_name(run)}")
    if not np.isnan(row["leading_commitment_layer"]):
        layer = account.cite(row, "leading_commitment_layer", leading, "g")
        yield f"In those it typically commits at layer {layer}, of layers 0 to {run.sizes['layer'] - 1}."
    if row["n_leading_uncommitted"]:
        yield f"In {account.cite(row, 'n_leading_uncommitted', leading, ',.0f')} of them it never commits."


def _name(component: str) -> str:
    return NAMES.get(component, component.replace("_", " "))


def _what_moves(run: xr.Dataset, row: pd.Series, count: Count, account: Account) -> Iterator[str]:
    unit = margin_unit(run)
    terms = decompose(run, "excess") if "stage_score" in run else None
    if terms is None or np.isnan(terms.values).all():
        terms = decompose(run)
        method = terms.attrs["method"]
        listed = [
            f"{_name(own)}, {account.cite(row, f'{method}_{own}', count, '+.2f')}" for own in terms.component.values
        ]
        yield f"From layer 1 on, the mean {method} terms of {count} are, in {unit}: {'; '.join(listed)}."
        yield "They describe these margins, and are not tested against any baseline."
        return
    terms = terms.isel(layer=slice(1, None))
    totals, spread = mean_spread(terms.values.sum(1), groups_of(run))
    # Each component is one more chance of a false finding, hence Bonferroni's correction.
    is_clear = (spread.p_value(totals) < 0.05 / len(totals)) & (np.abs(totals) > max(run.attrs["noise"], SMALLEST))
    correction = f"corrected for {len(totals)} components"
    clear = []
    unclear = []
    for index in np.argsort(-np.abs(totals)):
        component = terms["component"].values[index]
        stands = bool(is_clear[index])
        total = account.cite(row, f"excess_{component}", count, "+.2f", is_clear=stands, correction=correction)
        if stands:
            clear.append(f"{_name(component)} moves it by {total} {unit}{_peak(terms[..., index], run, total.value)}")
        else:
            unclear.append(f"{_name(component)}, with {total} {unit}")
    if clear:
        yield f"Beyond chance, for the mean margin from layer 1 on: {'; '.join(clear)}."
    if unclear:
        yield f"No clear effect beyond chance is seen for {', or '.join(unclear)}."
    yield f"Those tests are of {count}, and {correction}, so they ask more than an interval without 0."


def _peak(terms: xr.DataArray, run: xr.Dataset, total: float) -> str:
    _, _, worst_rank = rank_interval(terms.values, groups_of(run))
    is_peak = (worst_rank == 1) & (nanmean(terms.values) * total > 0)
    return "".join(f", most at layer {layer}" for layer in terms["layer"].values[is_peak])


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
