"""What a run's numbers say, in a few plain sentences."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import TrajectoryError
from .comparison import compare
from .decomposition import has_terms, least_biased_terms
from .margins import margin_unit
from .parents import parents_of
from .regimes import regime_names, stability
from .statistics import mean_interval

FEW = 32  # prompts, below which intervals are not shown to cover
NAMES = {"mlp": "the MLP", "cross_attention": "cross-attention", "edit": "the edit", "lens": "the lens's translators"}


def _share(row: Any, name: str) -> str:
    return f"{row[name]:.0%} [{row[name + '_low']:.0%}, {row[name + '_high']:.0%}]"


def _change(estimate: Any, run: xr.Dataset) -> str:
    interval = "" if np.isnan(estimate[1]) else f" [{estimate[1]:+.2f}, {estimate[2]:+.2f}]"
    return f"{estimate[0]:+.2f}{interval} {margin_unit(run)}"


def findings(run: xr.Dataset, row: pd.Series) -> list[str]:
    """How well the model does, where its answers form and what moves them. `row` is the run's `summary`."""
    unit = {"tokens": "positions", "steps": "cuts"}.get(run.attrs.get("rows", ""), "prompts")
    sentences = []
    if "accuracy" in row and not np.isnan(row["accuracy_low"]):
        sentences.append(f"The model is right on {_share(row, 'accuracy')} of the {unit} that have an answer.")
    if "settling_step" in row:
        sentences.append(
            f"Over a chain of thought, the final answer holds from sentence {row['settling_step']:.1f} on average."
        )
    if "commitment_layer" in row:
        layers = stability(run)["commitment_layer"].dropna("prompt").values
        last = run.sizes["layer"] - 1
        sentences.append(
            f"{len(layers):,} of the {run.sizes['prompt']:,} {unit} commit. The median of those {len(layers):,} does "
            f"so at layer {np.median(layers):g}, of layers 0 to {last}."
            if len(layers)
            else f"None of the {unit} commits: every final margin is within the floor."
        )
    if has_terms(run) and run.sizes["layer"] > 1:
        sentences += _what_moves(run)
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


def cautions(run: xr.Dataset, row: pd.Series, condition: str = "") -> list[str]:
    """What to distrust, besides the warnings of `summary`."""
    sentences = []
    if present := [name for name in regime_names(map(str, row.index)) if name in row]:
        largest = max(present, key=lambda name: row[name])
        sentences.append(
            f"Regimes depend on the tail and the floor. The largest{condition and ' in ' + condition}, "
            f"{largest.replace('_', '-')}, has {row[largest]:,.0f} here, and from {row[largest + '_fewest']:,.0f} to "
            f"{row[largest + '_most']:,.0f} under other reasonable settings."
        )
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
