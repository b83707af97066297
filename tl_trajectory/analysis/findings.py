"""What a run's numbers say, in a few plain sentences."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import TrajectoryError, listing
from ..results.schema import Array
from .comparison import compare
from .decomposition import has_terms, least_biased_terms
from .margins import best, margin_unit
from .parents import parents_of, row_name
from .regimes import default_tail, regime_names, skipped_in_tail, stability
from .statistics import mean_interval

FEW = 32  # prompts, below which intervals are not shown to cover
NAMES = {"mlp": "the MLP", "cross_attention": "cross-attention", "edit": "the edit", "lens": "the lens's translators"}


def _share(row: pd.Series | dict[Any, float], name: str) -> str:
    return f"{row[name]:.0%} [{row[name + '_low']:.0%}, {row[name + '_high']:.0%}]"


def _change(estimate: Array | list[float], run: xr.Dataset) -> str:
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
    if "commitment_layer" in row:
        sentences += _where_answers_form(run, unit)
    if has_terms(run) and run.sizes["layer"] > 1:
        sentences += _what_moves(run)
    return sentences


def _where_answers_form(run: xr.Dataset, unit: str) -> list[str]:
    settled = stability(run).dropna("prompt", subset=["commitment_layer"])
    layers = settled["commitment_layer"].values
    if not len(layers):
        return [f"None of the {unit} commits: every final margin is within the floor."]
    sentences = [
        f"{len(layers):,} of the {run.sizes['prompt']:,} {unit} commit. The median of those {len(layers):,} does "
        f"so at layer {np.median(layers):g}, of layers 0 to {run.sizes['layer'] - 1}."
    ]
    # An answer that never leads commits at once, which says nothing of where right ones form.
    of_correct = layers[np.isin(settled["regime"].values, ["stable_correct", "unstable_correct"])]
    if 0 < len(of_correct) < len(layers):
        sentences.append(f"For the {len(of_correct):,} correct ones among them, it is layer {np.median(of_correct):g}.")
    return sentences


def _what_moves(run: xr.Dataset) -> list[str]:
    terms = least_biased_terms(run).isel(layer=slice(1, None))
    totals = mean_interval(terms.values.sum(1), parents_of(run)).T
    clear = []
    unclear = []
    for index in np.argsort(-np.abs(totals[:, 0])):
        component = str(terms["component"].values[index])
        name = NAMES.get(component, component.replace("_", " "))
        mean, low, high = totals[index]
        if low <= 0 <= high:
            unclear.append(name)
            continue
        peak = terms["layer"].values[(np.sign(mean) * terms.values[..., index].mean(0)).argmax()]
        clear.append(f"{name} moves it by {_change(totals[index], run)}, most at layer {peak}")
    sentences = [f"From layer 1 on, for the mean margin: {'; '.join(clear)}."] if clear else []
    return sentences + ([f"No clear total effect is seen for {' or '.join(unclear)}."] if unclear else [])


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
    if "choice_tokens" in run and "normalize" not in run.attrs:
        sentences += _length_bias(run)
    if (n := row.get("n_parents", row["n"])) < FEW:
        sentences.append(f"With {n:.0f} independent prompt(s), the intervals may be too narrow.")
    lens = run.attrs.get("lens", "")
    if lens.startswith("tuned"):
        sentences.append("The lens is fitted, so it can show what a layer holds before the model uses it.")
    elif lens:
        sentences.append("The plain lens reads early layers poorly, so an answer may form before it shows.")
    if "table_term" in run:
        sentences.append("The table's terms are the paper's, which are biased against the MLP.")
    return sentences


def _length_bias(run: xr.Dataset) -> list[str]:
    lengths = np.where(run["option_rank"].values >= 0, run["choice_tokens"].values, np.nan)
    shortest = np.nanmin(lengths, 1, keepdims=True)
    are_unequal = (lengths > shortest).any(1)
    if not are_unequal.any():
        return []
    leader = best(run["score"].values, run["option_rank"].values)
    is_shortest = np.take_along_axis(lengths, leader, 1) == shortest
    shares = is_shortest[are_unequal].mean(0)
    return [
        f"A summed log-probability favours short choices. Of the {are_unequal.sum():,} prompts whose choices differ in "
        f"length, a shortest one leads in {shares[0]:.0%} at layer 0, and in {shares[-1]:.0%} at the last. "
        'To see whether regimes follow length, compare margins(run, normalize="tokens").'
    ]


def contrasts(conditions: dict[Any, xr.Dataset]) -> list[str]:
    """Each condition against the first, where they hold the same prompts."""
    (first_name, first), *others = conditions.items()
    sentences = []
    for name, run in others:
        sentence = f"{name} and {first_name} cannot be paired prompt by prompt."
        with suppress(TrajectoryError):
            change = {key: values.item() for key, values in compare(first, run).items() if not values.ndim}
            sentence = f"From {first_name} to {name}, {_share(change, 'flip_share')} of the choices change"
            if "mean_final_shift" in change and margin_unit(first) == margin_unit(run):
                shift = [change[f"mean_final_shift{end}"] for end in ("", "_low", "_high")]
                sentence += f", and the final margin moves by {_change(shift, run)}"
            sentence += "."
        sentences.append(sentence)
    return sentences
