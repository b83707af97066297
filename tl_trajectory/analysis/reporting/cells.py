"""The cells of a sweep, or the edges of a circuit, as findings, each with its value for every prompt."""

import re
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from ...results.record import Record
from ...results.schema import Array
from ...results.setups import READ_AT
from ...stats.independence import group_numbers
from ...stats.intervals import Spread, bounds, by_group, mean_spread, ratio, t_quantile
from ..catalog import kind_of
from ..causal.find_circuit import tested_on
from ..causal.shifts import beyond, floor_of, is_doubtful
from .finding import FEW, Count, Finding, is_from_prompts, metric_of

N_NAMED = 3  # of each sign
LEVEL = 0.001  # of Bonferroni's correction; at 1%, a tenth of the maps of skewed noise had a finding
NODES = {r"a(\d+)\.h": r"head \1.", r"a(\d+)\.kv": r"kv \1.", r"a(\d+)": r"attn \1", r"m(\d+)": r"MLP \1"}
INPUTS = {"q": " (query)", "k": " (key)", "v": " (value)", "": ""}


@dataclass(frozen=True)
class Sides:
    """What the sign of a shift means.

    Attributes:
        sign: That of a shift on the first side.
        words: What a cell on each side does.
        is_of_parts: Whether a cell is a part of the model. If not, it is an edit, which only raises or lowers.
    """

    sign: int
    words: tuple[str, str]
    is_of_parts: bool = True


def sides_of(result: xr.Dataset) -> Sides:
    """A part supports the answer if replacing it lowers the metric. Of better sources, it does if writing it raises."""
    metric = metric_of(result)
    gap = 0.0
    if "recovery" in result and result["recovery"].notnull().any():
        gap = float(result["source_gap"])
    elif "faithfulness" in result and result["faithfulness"].notnull().any() and is_from_prompts(result):
        gap = float((result["empty_metric"] - result["final_metric"]).mean())
    sources = result.attrs.get("sources", "")
    adds_something = not gap and (sources.startswith("array") or READ_AT in sources)
    if adds_something or "edit" in result.coords or "dose" in result.coords:
        return Sides(1, (f"raises {metric}", f"lowers {metric}"), is_of_parts=False)
    if Record(result).metric == "kl":
        return Sides(1, ("supports the model's output", "works against the model's output"))
    aim = ("a high metric" if metric == "the metric" else "the answer") + (" in the sources" if gap > 0 else "")
    return Sides(1 if gap > 0 else -1, (f"supports {aim}", f"works against {aim}"))


@dataclass(frozen=True)
class Cells:
    """Some cells, from the largest mean to the smallest.

    Attributes:
        places: Each one's index along each dimension.
        means: Over all prompts.
        confirmed: Over the prompts that did not choose it; None where it was not chosen.
        values: Over (prompt, cell); NaN where the result keeps none.
        n_all: How many there are, these included.
        noun: What one of them is called.
    """

    places: dict[str, Array]
    means: list[Finding]
    confirmed: list[Finding | None]
    values: Array
    n_all: int
    noun: str

    @property
    def headlines(self) -> list[Finding]:
        """Each one's best value."""
        return [confirmed or mean for mean, confirmed in zip(self.means, self.confirmed, strict=True)]


def is_unsure(finding: Finding, result: xr.Dataset) -> bool:
    """Whether chance or rounding could explain it, even with no correction."""
    return bool(is_doubtful(np.array(finding.estimate), floor_of(result)))


def cells_of(result: xr.Dataset, most: int) -> Cells | None:
    """The largest cells of a restated result, with the few largest of each sign and all confirmed ones; or None."""
    effect = next((name for name in kind_of(result).effects if f"mean_{name}" in result), None)
    if effect is None or "prompt" not in result.dims:
        return None
    means = result[f"mean_{effect}"]
    means = means.where(result["kept"]) if "chosen_size" in result.attrs else means
    is_confirmed = result.get("confirmed_shift", means * np.nan).notnull().values.ravel()
    chosen = _largest(means.values.ravel(), most, is_confirmed)
    if not len(chosen):
        return None
    places = dict(zip(map(str, means.dims), np.unravel_index(chosen, means.shape), strict=True))
    noun = next((dim for dim in ("edge", "edit") if dim in places), "cell")
    n_all = int(means.count())
    values = _of_edges(result, chosen) if noun == "edge" else at_cells(result[effect], places)
    has_value = ~np.isnan(values) | (noun == "edge")
    found = _findings(result, f"mean_{effect}", places, has_value, "prompts", n_all, noun)
    if "chosen_size" in result.attrs:  # its prompts are those of the test, and its means those of the search
        n_searched = int(re.findall(r"\d+", result.attrs["searched"])[0])
        searched = Count(n_searched, n_searched, "searched prompts")
        found = [replace(own, count=searched, is_clear=None, correction="uncorrected") for own in found]
    confirmed: list[Finding | None] = [None] * len(found)
    if is_confirmed.any():
        is_held = has_value & ~result["chooses"].values.astype(bool)[:, None]
        held = _findings(result, "confirmed_shift", places, is_held, "held-out prompts", is_confirmed.sum(), noun)
        is_exact = "exact_shift" in result
        confirmed = [
            None if np.isnan(own.value) else replace(own, is_estimated=own.is_estimated and not is_exact)
            for own in held
        ]
    return Cells(places, found, confirmed, values, n_all, noun)


def _largest(means: Array, most: int, is_wanted: Array) -> Array:
    order = np.argsort(-np.abs(means), kind="stable")[: int((~np.isnan(means)).sum())]
    is_positive = means[order] > 0
    rank_in_sign = np.where(is_positive, is_positive.cumsum(), (~is_positive).cumsum())
    return np.asarray(order[(np.arange(len(order)) < most) | (rank_in_sign <= N_NAMED) | is_wanted[order]])


def at_cells(effects: xr.DataArray, places: dict[str, Array]) -> Array:
    """Some cells over (prompt, cell), from their indices by dimension. A large map is read one layer at a time."""
    (dim, rows), *others = places.items()
    values = np.empty((effects.sizes["prompt"], len(rows)))
    for row in np.unique(rows):
        of_row = effects.variable.isel({dim: row}).transpose("prompt", ...).values
        columns = [indices[rows == row] for _, indices in others]
        values[:, rows == row] = of_row[:, *columns].reshape(len(values), -1)
    return values


def _of_edges(result: xr.Dataset, chosen: Array) -> Array:
    for name, dim in (("exact_shift", "audited"), ("shift", "kept_edge")):
        if name in result:
            return result[name].reindex({dim: result["edge"].values[chosen]}).transpose("prompt", dim).values
    return np.full((result.sizes["prompt"], len(chosen)), np.nan)


def driver_rows(result: xr.Dataset) -> str:
    """What a reader calls the prompts of `Cells.values`."""
    return f"{tested_on(result)} prompts" if "chosen_size" in result.attrs else "prompts"


def _findings(
    result: xr.Dataset, quantity: str, places: dict[str, Array], has_value: Array, rows: str, n_tests: int, noun: str
) -> list[Finding]:
    """The stored estimates of some cells. The largest of many is favoured by luck, hence Bonferroni's correction."""
    estimates = np.stack([end[*places.values()] for end in bounds(result, quantity)], dtype=float)
    groups = group_numbers(result)
    _, of_nothing = mean_spread(np.where(has_value, 0, np.nan), groups)
    p_values = _spread_of(estimates, of_nothing.degrees).p_value(beyond(estimates[0], floor_of(result)))
    n_groups = (by_group(has_value, groups) > 0).sum(0)
    corrected = f"at {LEVEL:.1%}, " + (f"corrected for {n_tests:,} {noun}s" if n_tests > 1 else "uncorrected")
    is_tested = n_groups.max() >= FEW
    labels = zip(*(result[dim].values[indices] for dim, indices in places.items()), strict=True)
    return [
        Finding(
            quantity,
            tuple(estimates[:, cell].tolist()),
            Count(int(has_value[:, cell].sum()), int(n_groups[cell]), rows),
            subject=_name(dict(zip(places, own, strict=True)), result.attrs.get("width", 1)),
            correction=corrected if is_tested else "uncorrected",
            is_clear=bool(p_values[cell] < LEVEL / n_tests) if is_tested else None,
            is_estimated=result.attrs.get("method", "exact") != "exact",
        )
        for cell, own in enumerate(labels)
    ]


def _spread_of(estimates: Array, degrees: Array) -> Spread:
    """The one whose `around` gave these intervals. A sweep of edges keeps nothing else from which to test."""
    t = t_quantile(degrees)
    below = estimates[0] - estimates[1]
    above = estimates[2] - estimates[0]
    error = np.minimum(below, above) / t
    return Spread(error, degrees, np.nan_to_num(ratio(6 * (above - below), error * (2 * t**2 + 1))))


def _name(labels: dict[str, object], width: int) -> str:
    (dim, first), *others = labels.items()
    if dim in ("edit", "edge"):
        return str(first) if dim == "edit" else edge_name(str(first))
    is_window = width > 1 and isinstance(first, np.integer)
    depth = f"layers {first}–{int(str(first)) + width - 1}" if is_window else f"layer {first}"
    if others and others[0][0] not in ("position", "span", "dose") and not is_window:
        return f"{others[0][0]} {first}.{others[0][1]}"
    return ", ".join([depth, *(f"{dim} {label:g}" if dim == "dose" else f"{dim} {label}" for dim, label in others)])


def ends_of(edge: str) -> tuple[str, str, str]:
    """An edge's two nodes, named as in a map, and the letter of the head's input that it feeds."""
    for pattern, name in NODES.items():
        edge = re.sub(pattern, name, edge)
    sender, receiver = edge.split("->")
    node, _, letter = receiver.removesuffix(">").partition("<")
    return sender, node, letter


def edge_name(edge: str) -> str:
    """``a9.h9->a10.h7<v>`` as ``head 9.9 → head 10.7 (value)``."""
    sender, receiver, letter = ends_of(edge)
    return f"{sender} → {receiver}{INPUTS[letter]}"
