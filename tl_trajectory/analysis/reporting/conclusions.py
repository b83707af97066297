"""What any result says, in the few plain sentences that the report and the command line open with."""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ...results.schema import Array, Result
from ...stats.independence import groups_of
from ...stats.intervals import mean_spread
from ..catalog import restated
from ..causal.find_circuit import tested_on
from ..causal.shifts import beyond, floor_of, is_doubtful
from ..causal.steering import steering_finding
from .cells import ENDS, Cells, cells_of
from .findings import FEW, contrasts, findings, resting_on

METRICS = {"kl": "the KL divergence", "log_probability": "the log-probability"}


def row_of(table: pd.DataFrame, place: int) -> pd.Series:
    """One run's row of a summary, without the columns that only the other runs have."""
    row = table.iloc[place]
    return row.drop([name for name in row.index[row.isna()] if not name.endswith(("_low", "_high", "_layer"))])


def conclusions(results: Mapping[Any, Result], table: pd.DataFrame) -> list[tuple[str, list[str]]]:
    """Sentences under the name of their result, or under "". For runs, `table` is their summary with no groups."""
    kind = next(iter(results.values())).attrs["kind"]
    if kind == "run":
        runs: dict[Any, Any] = dict(results)
        told = [(str(name), findings(run, row_of(table, place))) for place, (name, run) in enumerate(runs.items())]
        return [*(("", [sentence]) for sentence in contrasts(runs)), *told]
    if kind not in BY_KIND:
        return []
    current = {str(name): restated(result) for name, result in results.items()}
    return [(name, BY_KIND[kind](own) + resting_on(own.attrs.get("n_groups"))) for name, own in current.items()]


def _number(estimate: Any, style: str = "") -> str:
    value, low, high = map(float, estimate)
    style = style or ("+.2f" if abs(value) >= 0.1 else "+.2g")  # a probability or a KL may be tiny
    return f"{value:{style}}" + ("" if np.isnan(low) else f" [{low:{style}}, {high:{style}}]")


def _stored(result: xr.Dataset, name: str, style: str) -> str:
    return _number([result[name + end] for end in ENDS], style)


def _metric(result: xr.Dataset) -> str:
    metric = result.attrs.get("metric", "margin")
    is_known = metric in ("margin", "probability", "probability_difference")
    return f"the {metric.replace('_', ' ')}" if is_known else METRICS.get(metric, "the metric")


def _listed(cells: Cells, is_told: Array) -> str:
    texts = [f"{name}, {_number(own)}" for name, own in zip(cells.names, cells.estimate.T, strict=True)]
    return "; ".join(compress(texts, is_told))


def _only_rounding(result: xr.Dataset, what: str) -> list[str]:
    return [f"No {what} moves {_metric(result)} by more than rounding can, which is {floor_of(result):.2g}."]


def _of_a_map(result: xr.Dataset) -> list[str]:
    cells = cells_of(result, 3)
    if cells is None or not cells.names:
        return []
    left = beyond(cells.estimate[0], floor_of(result))
    what = "edit" if "edit" in cells.places else "cell"
    if not left.any():
        return _only_rounding(result, what)
    kind = "estimated " if result.attrs.get("method", "exact") != "exact" else ""
    n_prompts = result.sizes["prompt"]
    if result.attrs.get("n_groups", n_prompts) < FEW:
        return [
            f"The largest {kind}mean shifts of {_metric(result)} are at {_listed(cells, left != 0)}.",
            f"They describe these {n_prompts} prompt(s), which are too few to tell them from the luck of the draw.",
        ]
    _, spread = mean_spread(cells.values, groups_of(result))
    # The largest of many cells is favoured by luck, hence Bonferroni's correction. Skewed shifts need it at 1%.
    is_clear = spread.p_value(left) < 0.01 / cells.n_all
    if not is_clear.any():
        return [f"None of the largest of the {cells.n_all:,} {what}s moves {_metric(result)} clearly beyond chance."]
    return [f"The largest clear {kind}shifts of {_metric(result)} are at {_listed(cells, is_clear)}."]


def _of_edges(result: xr.Dataset) -> list[str]:
    cells = cells_of(result, 3)
    if cells is None:
        return []
    is_told = beyond(cells.estimate[0], floor_of(result)) != 0
    if not is_told.any():
        return _only_rounding(result, "edge")
    kind = "estimated " if result.attrs["method"] != "exact" else ""
    sentences = [
        f"The largest {kind}shifts of {_metric(result)} are those of {_listed(cells, is_told)}.",
        f"They are picked from {cells.n_all:,} edges, which their intervals do not allow for.",
    ]
    if unclear := list(compress(cells.names, is_told & is_doubtful(cells.estimate, floor_of(result)))):
        sentences.append(f"Chance or rounding could explain {' and '.join(unclear)}.")
    return sentences


def _of_a_circuit(result: xr.Dataset) -> list[str]:
    size = result.attrs["chosen_size"]
    if size not in result.indexes["size"] or np.isnan((own := result.sel(size=size))["faithfulness"]):
        return []
    return [
        f"On {tested_on(result)} prompts, {size:,} of the {result.sizes['edge']:,} edges keep "
        f"{_stored(own, 'faithfulness', 'z.0%')} of the gap between the prompts and their sources.",
        f"A single prompt is off by {_stored(own, 'error', 'z.0%')} of that gap on average.",
        f"As many random edges keep {_stored(own, 'random_faithfulness', 'z.0%')}, and the model without the circuit "
        f"keeps {_stored(own, 'complement_faithfulness', 'z.0%')}.",
    ]


def _of_a_direction(result: xr.Dataset) -> list[str]:
    if "layer" not in result.dims:
        return []
    middle = result.isel(layer=result.sizes["layer"] // 2)  # the best layer would be favoured by luck
    auc = _stored(middle, "auc", ".2f")
    return [f"At layer {int(middle['layer'])}, halfway, the direction has a held-out AUC of {auc}. Chance is 0.5."]


def _of_a_comparison(result: xr.Dataset) -> list[str]:
    return [f"{_stored(result, 'flip_share', '.0%')} of the choices change."] if "flip_share" in result else []


def _of_skips(result: xr.Dataset) -> list[str]:
    if "window" not in result.dims:
        return []
    shares = result["flip_share"]
    return [
        f"Skipping {result.attrs['width']} block(s) changes from {float(shares.min()):.0%} of the choices, starting at "
        f"block {int(shares.idxmin())}, to {float(shares.max()):.0%}, starting at block {int(shares.idxmax())}."
    ]


BY_KIND: dict[str, Callable[[xr.Dataset], list[str]]] = {
    "patch_sweep": _of_a_map,
    "sweep": _of_a_map,
    "edge_sweep": _of_edges,
    "circuit": _of_a_circuit,
    "direction": _of_a_direction,
    "steering_sweep": lambda result: [steering_finding(result)],
    "comparison": _of_a_comparison,
    "skip_sweep": _of_skips,
}
