"""The statistics of `find_circuit`, on its held-out prompts."""

import json
from collections.abc import Iterator

import numpy as np
import xarray as xr

from ...results.kind import Kind, with_intervals
from ...results.schema import Result, Variables, along_first_axis, with_variables
from ...stats.independence import group_numbers, groups_of
from ...stats.intervals import ratio_interval, with_bounds
from ..reporting.finding import Account, Count, metric_of, source_words
from .shifts import SHIFT_VARIABLES, floor_of, marked

OF_METRICS = {
    "faithfulness": "circuit_metric",
    "complement_faithfulness": "complement_metric",
    "random_faithfulness": "random_metric",
    "random_search_faithfulness": "random_search_metric",
}
LARGE_ERROR = 0.5


def circuit_statistics(result: xr.Dataset) -> xr.Dataset:
    """Faithfulness and error by size."""
    full = result["final_metric"].values
    empty = result["empty_metric"].values
    gap = (full - empty) * (abs(np.mean(full - empty)) > floor_of(result))
    groups = groups_of(result)
    variables: Variables = {}
    for name, metric in OF_METRICS.items():
        if metric in result:
            values = result[metric].values
            gains = values - along_first_axis(empty, values.ndim)
            estimate = ratio_interval(gains, along_first_axis(gap, values.ndim), groups)
            variables |= with_bounds(name, ("size",) * (values.ndim - 1), estimate)
    distances = np.abs(result["circuit_metric"].values - full[:, None])
    error = ratio_interval(distances, np.sign(gap.mean()) * gap[:, None], groups)
    variables |= with_bounds("error", ("size",), error.clip(0))
    result = marked(with_variables(result, variables))
    return result.assign_attrs(doubts=json.dumps(_doubts(result)))


def tested_on(result: Result) -> str:
    """The word for the prompts on which a circuit is judged."""
    return "searched" if result.attrs.get("n_searched_too") else "held-out"


def _doubts(result: xr.Dataset) -> list[str]:
    size = result.attrs["chosen_size"]
    if size not in result.indexes["size"]:
        return []
    chosen = result.sel(size=size)
    faithfulness = float(chosen["faithfulness"])
    target = result.attrs.get("target_faithfulness", -np.inf)
    if not result.attrs.get("reached", 1):
        return [
            f"No circuit of up to {result['size'].values.max():,} edges reaches faithfulness={target}. The one that "
            f"came nearest is kept, with {size:,} edges and {faithfulness:.2f} on {tested_on(result)} prompts."
        ]
    if np.isnan(faithfulness):
        return ["Faithfulness is undefined: the tested prompts do not clearly differ from their sources. Use more."]
    if chosen["faithfulness_high"] < target:
        return [
            f"The circuit reaches faithfulness={target} where it was found, but only {faithfulness:.2f} in its test."
        ]
    if faithfulness > 1 - LARGE_ERROR / 2 and chosen["error"] > LARGE_ERROR:
        return [
            f"The circuit's faithfulness of {faithfulness:.2f} hides an error of {float(chosen['error']):.2f}: it "
            "overshoots, or misses in both directions. Try a larger size=."
        ]
    return []


def _caveat(result: xr.Dataset) -> str:
    caveat = (
        f"The kept circuit has {result.attrs['chosen_size']:,} edges. Faithfulness and error are of "
        f"{tested_on(result)} prompts, {result['prompt'].size:,} in all. The edges' mean shifts are of the prompts "
        "that chose them."
    )
    return " ".join([caveat, *_tell_control(result, Count(0, 0), Account())])


def _tell_control(result: xr.Dataset, tested: Count, account: Account) -> Iterator[str]:
    if "random_search_faithfulness" in result:
        reached = account.cite(result, "random_search_faithfulness", tested, "z.2f")
        yield f"The same search among random edges reaches {reached}."


def _method(circuit: xr.Dataset) -> str:
    return (
        f"The circuit is {circuit.attrs['chosen_size']:,} of the model's {circuit.sizes['edge']:,} edges, and all "
        f"others carry {source_words(circuit)}. Its faithfulness is the share that it keeps of the gap in "
        f"{metric_of(circuit)} between the whole model and one with no edge left."
    )


def _tell(result: xr.Dataset, account: Account) -> Iterator[str]:
    size = result.attrs["chosen_size"]
    if size not in result.indexes["size"] or np.isnan((row := result.sel(size=size))["faithfulness"]):
        return
    tested = Count.of(group_numbers(result), f"{tested_on(result)} prompts")
    names = ("faithfulness", "error", "random_faithfulness", "complement_faithfulness")
    kept, error, random, rest = (account.cite(row, name, tested, "z.0%", subject=f"{size:,} edges") for name in names)
    yield f"On {tested}, the circuit keeps {kept} of the gap. A single prompt is off by {error} of it on average."
    yield f"As many random edges keep {random}, and the model without the circuit keeps {rest}."
    yield from _tell_control(result, tested, account)


CIRCUIT = Kind(
    "circuit",
    method=_method,
    tell=_tell,
    effects=("shift",),
    rows=("size",),
    details=(("edge",), ("prompt",), ("prompt", "size"), ()),
    variables=(
        *"edge size kept kept_share kept_edge shift final_metric empty_metric".split(),
        *OF_METRICS.values(),
        *SHIFT_VARIABLES,
        *with_intervals(["error", *OF_METRICS]),
    ),
    statistics=circuit_statistics,
    caveat=_caveat,
    over={"size": ("circuit_metric", "complement_metric", "random_metric")},
    evidence=("final_metric", "empty_metric"),
    decided=("circuit_metric",),
)
