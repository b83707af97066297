"""The statistics of `substitution_sweep`."""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from ...results.kind import Kind, with_intervals
from ...results.schema import Array, Variables, objects, with_variables
from ...stats.independence import count, group_numbers
from ...stats.intervals import Spread, by_group, jackknife_parts, ratio, with_bounds
from ...stats.pairs import Pairs
from ..reporting.finding import Account, Count
from .replay import FEW_SOURCES, bias_of_terms, doubts_of_sources
from .shifts import floor_of, is_clear

PAIR_GROUPS = ("same_answer", "other_answer", "all", "control")
MEANS = ("mean_live_shift", "mean_replay_shift")
SHARES = ("live_positive_share", "replay_positive_share", "sign_agreement")
AGREEMENT = (*MEANS, *SHARES, "correlation")
FROZEN = ("mean_frozen_shift", "frozen_correlation")
CONTRASTS = ("wrong_source", "matched_wrong_source", "letter_free_mean", "frozen_patch")
LARGEST_MISMATCH = 0.25  # of the matched leads' mean, as a share of the sources'


class _PairCells(NamedTuple):
    """Some cells of the table: each one's target and source, and the groups of all targets and of all sources."""

    target: Array
    source: Array
    target_groups: Array
    source_groups: Array

    def of(self, table: Array) -> Array:
        """Their values in a table over (target, source)."""
        return np.asarray(table[self.target, self.source])

    @property
    def pairs(self) -> Pairs:
        """The draws behind them."""
        return Pairs(self.target_groups[self.target], self.source_groups[self.source])


def _source_groups(result: xr.Dataset) -> Array:
    """Each source's group, in the numbering of the targets'. `source_group` names a member of it, a target if any."""
    of_targets = group_numbers(result)
    if "source_group" not in result.coords:
        return len(of_targets) + np.arange(result.sizes["source"])
    members = np.atleast_1d(result["source_group"].values)
    target = result.indexes["prompt"].get_indexer(members)
    return np.where(target >= 0, of_targets[target], len(of_targets) + pd.factorize(members)[0])


def substitution_statistics(result: xr.Dataset) -> xr.Dataset:
    """Live against replayed and frozen shifts in each group of pairs, and the same-answer pairs against controls."""
    result = result.drop_dims(["pairs", "contrast"], errors="ignore")
    kind = result["pair"].values
    masks = {name: kind == name for name in PAIR_GROUPS}
    masks["all"] = masks["same_answer"] | masks["other_answer"]
    of_all = {"target_groups": group_numbers(result), "source_groups": _source_groups(result)}
    groups = {name: _PairCells(*np.nonzero(mask), **of_all) for name, mask in masks.items()}
    estimates = [_agreement(result, cells) for cells in groups.values()]
    variables: Variables = {"n_pairs": (("pairs",), np.array([len(cells.target) for cells in groups.values()]))}
    names = AGREEMENT if "replay_shift" in result else (MEANS[0], SHARES[0])
    for name in (*names, *(FROZEN if "frozen_shift" in result else ())):
        by_kind = [of_group.get(name, np.full(3, np.nan)) for of_group in estimates]
        variables |= with_bounds(name, ("pairs",), np.stack(by_kind, 1))
    live = np.stack([variables[name][1] for name in with_intervals(["mean_live_shift"])])
    variables["is_clear"] = (("pairs",), is_clear(live, floor_of(result)))
    result = with_variables(result.assign_coords(pairs=objects(PAIR_GROUPS)), variables)
    n_sources = count(groups["all"].pairs.source)
    doubts = doubts_of_sources(n_sources)
    if not doubts and 0 < (n_controls := count(groups["control"].pairs.source)) < FEW_SOURCES:
        doubts.append(f"Only {n_controls} control(s) are used, so read their intervals as conditional on them.")
    if "source_lead" in result and len(groups["same_answer"].target):
        result, mismatch = _with_contrasts(result, groups["same_answer"])
        doubts += mismatch
    return result.assign_attrs(doubts=json.dumps(doubts))


def _agreement(result: xr.Dataset, cells: _PairCells) -> dict[str, Array]:
    if not len(cells.target):
        return {}
    pairs = cells.pairs
    live = cells.of(result["live_shift"].values)
    replayed = cells.of(result.get("replay_shift", result["live_shift"]).values)  # only margins are replayed
    mean, spread = pairs.mean(np.stack([live, replayed], 1))
    estimates = dict(zip(MEANS, spread.around(mean).T, strict=True))
    floor = floor_of(result)
    signs = np.stack([live > floor, replayed > floor, np.sign(live) == np.sign(replayed)], 1).astype(float)
    estimates |= dict(zip(SHARES, pairs.shares(signs).T, strict=True))
    estimates["correlation"] = pairs.correlation(live, replayed)
    if "frozen_shift" in result:
        frozen = cells.of(result["frozen_shift"].values)
        mean, spread = pairs.mean(frozen[:, None])
        estimates |= dict(zip(FROZEN, (spread.around(mean)[:, 0], pairs.correlation(live, frozen)), strict=True))
    return estimates


def _with_contrasts(result: xr.Dataset, same: _PairCells) -> tuple[xr.Dataset, list[str]]:
    """Every same-answer pair is set against a control's shift on the same target."""
    live = result["live_shift"].values
    lead = result["source_lead"].values
    is_control = result["pair"].values == "control"
    estimates = {"letter_free_mean": _contrast(same, same.of(live), result["letter_free_shift"].values[same.target])}
    if "frozen_shift" in result:
        estimates["frozen_patch"] = _contrast(same, same.of(live), same.of(result["frozen_shift"].values))
    doubts = []
    if (has_controls := is_control.any(1)[same.target]).any():
        cells = same._replace(target=same.target[has_controls], source=same.source[has_controls])
        n_pairs = np.bincount(cells.target, minlength=len(live))
        even = ratio(is_control, is_control.sum(1, keepdims=True)) * n_pairs[:, None]
        matched = _nearest_controls(cells, is_control, lead)
        estimates["wrong_source"] = _against_sources(cells, live, np.nan_to_num(even))
        estimates["matched_wrong_source"] = _against_sources(cells, live, matched)
        wanted = cells.of(lead).mean()
        reached = np.nansum(matched * lead) / matched.sum()
        if abs(wanted - reached) > LARGEST_MISMATCH * abs(wanted):
            doubts.append(
                f"The matched controls lead by {reached:.2f} on average, and the sources by {wanted:.2f}. So part of "
                "their contrast is confidence. Give more controls, or more confident ones."
            )
    names = [name for name in CONTRASTS if name in estimates]
    stacked = np.stack([estimates[name] for name in names], 1)
    variables: Variables = {"contrast_control_shift": (("contrast",), stacked[0])}
    variables |= with_bounds("contrast_difference", ("contrast",), stacked[1:])
    variables["contrast_is_clear"] = (("contrast",), is_clear(stacked[1:], floor_of(result)))
    return with_variables(result.assign_coords(contrast=objects(names)), variables), doubts


def _nearest_controls(cells: _PairCells, is_control: Array, lead: Array) -> Array:
    """For each cell of a control, how many of its target's sources it is the nearest to in its lead."""
    counts = np.zeros(lead.shape)
    for target in np.unique(cells.target):
        controls = np.flatnonzero(is_control[target])
        sources = cells.source[cells.target == target]
        distance = np.abs(lead[target, sources, None] - lead[target, controls])
        np.add.at(counts[target], controls[distance.argmin(1)], 1)
    return counts


def _contrast(cells: _PairCells, live: Array, control: Array) -> Array:
    """The control's mean shift, and (difference, low, high)."""
    difference, spread = cells.pairs.mean((live - control)[:, None])
    return np.r_[control.mean(), spread.around(difference)[:, 0]]


def _against_sources(cells: _PairCells, live: Array, weight: Array) -> Array:
    """As `_contrast`, for controls that were drawn too. `weight` says for how many pairs each of their cells stands."""
    weighted = weight * np.nan_to_num(live)
    control = ratio(weighted.sum(1), weight.sum(1))[cells.target]
    _, spread = cells.pairs.mean((cells.of(live) - control)[:, None])
    totals, sizes = (by_group(table.sum(0), cells.source_groups) for table in (weighted, weight))
    is_used = sizes > 0
    rests = ratio(totals.sum() - totals, sizes.sum() - sizes)[is_used]
    of_controls = Spread.of(jackknife_parts(-rests[:, None]))
    difference = np.array([cells.of(live).mean() - control.mean()])
    if is_used.sum() > 1:
        spread += of_controls
    return np.r_[control.mean(), spread.around(difference)[:, 0]]


def _tell(result: xr.Dataset, account: Account) -> Iterator[str]:
    for pairs, words in {"same_answer": "pairs with the same answer", "all": "pairs"}.items():
        if pairs in result.indexes.get("pairs", ()):
            row = result.sel(pairs=pairs)
            count = Count(int(row["n_pairs"]), int(row["n_pairs"]), words)
            replayed = ", and the replayed one {mean_replay_shift}" * ("mean_replay_shift" in row)
            yield from account.told(f"the live shift is {{mean_live_shift}}{replayed}.", row, count, pairs)


SUBSTITUTION_SWEEP = Kind(
    "substitution_sweep",
    title="Substitution",
    method="Each target gets a source's outputs. The live shift is from running the model, and the replayed one from "
    "adding up recorded terms.",
    tell=_tell,
    rows=("pairs",),
    details=(("prompt", "source"), ("contrast",)),
    variables=(
        *"source source_group pairs pair live_shift replay_shift final_margin n_pairs".split(),
        *"frozen_shift source_lead letter_free_shift contrast contrast_control_shift".split(),
        *("is_clear", "contrast_is_clear"),
        *with_intervals([*AGREEMENT, *FROZEN, "contrast_difference"]),
    ),
    statistics=substitution_statistics,
    caveat=bias_of_terms,
    over={"source": ("pair", "live_shift", "replay_shift", "frozen_shift", "source_lead")},
    evidence=("final_margin",),
    decided=("live_shift",),
)
