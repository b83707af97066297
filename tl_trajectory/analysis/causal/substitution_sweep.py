"""The statistics of `substitution_sweep`."""

import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xarray as xr

from ...results.kind import Kind, with_intervals
from ...results.schema import Array, Variables, objects, with_variables
from ...stats.intervals import Spread, jackknife_parts, ratio, root, with_bounds
from ...stats.shares import dependent_share, wilson
from .replay import FEW_SOURCES, bias_of_terms, doubts_of_sources

PAIR_GROUPS = ("same_answer", "other_answer", "all", "control")
MEANS = ("mean_live_shift", "mean_replay_shift")
SHARES = ("live_positive_share", "replay_positive_share", "sign_agreement")
AGREEMENT = (*MEANS, *SHARES, "correlation")
FROZEN = ("mean_frozen_shift", "frozen_correlation")
CONTRASTS = ("wrong_source", "matched_wrong_source", "letter_free_mean", "frozen_patch")
LARGEST_MISMATCH = 0.25  # of the matched leads' mean, as a share of the sources'


class _Pairs(NamedTuple):
    """Some cells of the table, as each one's target and source."""

    target: Array
    source: Array

    def units(self) -> list[Array]:
        """The independent draws behind the pairs, as a number for each pair. One source alone is taken as given."""
        _, target = np.unique(self.target, return_inverse=True)
        _, source = np.unique(self.source, return_inverse=True)
        is_one_to_one = len(target) == target.max() + 1 == source.max() + 1
        return [target] if is_one_to_one or source.max() == 0 else [target, source]

    def sums(self, values: Array) -> list[Array]:
        """From values over (pair, column), the sums over (unit, column) for each kind of unit."""
        return [np.stack([np.bincount(unit, column) for column in values.T], 1) for unit in self.units()]

    def mean(self, values: Array) -> tuple[Array, Spread]:
        """The mean of each column, with a jackknife over targets and over sources."""
        counted = np.c_[values, np.ones(len(values))]
        rests = [counted.sum(0) - sums for sums in self.sums(counted)]
        return values.mean(0), Spread.of(*(jackknife_parts(ratio(rest[:, :-1], rest[:, -1:])) for rest in rests))

    def shares(self, values: Array) -> Array:
        """(share, low, high) over column."""
        units = self.units()
        if len(units) == 1:
            return wilson(values.mean(0), np.array(len(values)))
        return dependent_share(*self.mean(values), most=3 * min(unit.max() + 1 for unit in units))

    def correlation(self, first: Array, second: Array) -> Array:
        """(r, low, high), by a jackknife of Fisher's z.

        The jackknife cannot see outlying sources that were not drawn. So the variance is at least twice Fisher's own
        for as many pairs as there are sources, or targets if those are fewer.
        """
        moments = np.stack([np.ones_like(first), first, second, first**2, second**2, first * second], 1)
        r = _correlation(moments.sum(0))
        rests = [_correlation(moments.sum(0) - sums) for sums in self.sums(moments)]
        shrink = 0.99  # near ±1, z itself would magnify the rounding of the shifts
        spread = Spread.of(*(jackknife_parts(np.arctanh(shrink * rest)) for rest in rests))
        fewest = min(unit.max() + 1 for unit in self.units())
        spread = replace(spread, error=np.maximum(spread.error, (2 / max(1, fewest - 3)) ** 0.5))
        ends = np.tanh(spread.around(np.arctanh(shrink * r))[1:]) / shrink
        return np.r_[r, ends.clip(-1, 1)]


def _correlation(sums: Array) -> Array:
    x, y, xx, yy, xy = np.moveaxis(ratio(sums[..., 1:], sums[..., :1]), -1, 0)
    correlation = (xy - x * y) / (_deviation(x, xx) * _deviation(y, yy))
    return np.asarray(correlation.clip(-1, 1))


def _deviation(mean: Array, mean_square: Array) -> Array:
    """NaN where only rounding is left."""
    variance = mean_square - mean**2
    return root(np.where(variance > 1e-12 * mean_square, variance, 0))


def substitution_statistics(result: xr.Dataset) -> xr.Dataset:
    """Live against replayed and frozen shifts in each group of pairs, and the same-answer pairs against controls."""
    result = result.drop_dims(["pairs", "contrast"], errors="ignore")
    kind = result["pair"].values
    groups = {name: _Pairs(*np.nonzero(kind == name)) for name in PAIR_GROUPS}
    groups["all"] = _Pairs(*np.nonzero((kind == "same_answer") | (kind == "other_answer")))
    estimates = [_agreement(result, pairs) for pairs in groups.values()]
    variables: Variables = {"n_pairs": (("pairs",), np.array([len(pairs.target) for pairs in groups.values()]))}
    names = AGREEMENT if "replay_shift" in result else (MEANS[0], SHARES[0])
    for name in (*names, *(FROZEN if "frozen_shift" in result else ())):
        by_group = [of_group.get(name, np.full(3, np.nan)) for of_group in estimates]
        variables |= with_bounds(name, ("pairs",), np.stack(by_group, 1))
    result = with_variables(result.assign_coords(pairs=objects(PAIR_GROUPS)), variables)
    n_sources = len(set(groups["all"].source))
    doubts = doubts_of_sources(n_sources)
    if not doubts and 0 < (n_controls := len(set(groups["control"].source))) < FEW_SOURCES:
        doubts.append(f"Only {n_controls} control(s) are used, so read their intervals as conditional on them.")
    if "source_lead" in result and len(groups["same_answer"].target):  # the first release had no such controls
        result, mismatch = _with_contrasts(result, groups["same_answer"])
        doubts += mismatch
    return result.assign_attrs(doubts=json.dumps(doubts))


def _agreement(result: xr.Dataset, pairs: _Pairs) -> dict[str, Array]:
    if not len(pairs.target):
        return {}
    live = result["live_shift"].values[pairs]
    replayed = result.get("replay_shift", result["live_shift"]).values[pairs]  # only margins are replayed
    mean, spread = pairs.mean(np.stack([live, replayed], 1))
    estimates = dict(zip(MEANS, spread.around(mean).T, strict=True))
    signs = np.stack([live > 0, replayed > 0, np.sign(live) == np.sign(replayed)], 1).astype(float)
    estimates |= dict(zip(SHARES, pairs.shares(signs).T, strict=True))
    estimates["correlation"] = pairs.correlation(live, replayed)
    if "frozen_shift" in result:
        frozen = result["frozen_shift"].values[pairs]
        mean, spread = pairs.mean(frozen[:, None])
        estimates |= dict(zip(FROZEN, (spread.around(mean)[:, 0], pairs.correlation(live, frozen)), strict=True))
    return estimates


def _with_contrasts(result: xr.Dataset, same: _Pairs) -> tuple[xr.Dataset, list[str]]:
    """Every same-answer pair is set against a control's shift on the same target."""
    live = result["live_shift"].values
    lead = result["source_lead"].values
    is_control = result["pair"].values == "control"
    estimates = {"letter_free_mean": _contrast(same, live[same], result["letter_free_shift"].values[same.target])}
    if "frozen_shift" in result:
        estimates["frozen_patch"] = _contrast(same, live[same], result["frozen_shift"].values[same])
    doubts = []
    if (has_controls := is_control.any(1)[same.target]).any():
        pairs = _Pairs(same.target[has_controls], same.source[has_controls])
        n_pairs = np.bincount(pairs.target, minlength=len(live))
        even = ratio(is_control, is_control.sum(1, keepdims=True)) * n_pairs[:, None]
        matched = _nearest_controls(pairs, is_control, lead)
        estimates["wrong_source"] = _against_sources(pairs, live, np.nan_to_num(even))
        estimates["matched_wrong_source"] = _against_sources(pairs, live, matched)
        wanted = lead[pairs].mean()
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
    return with_variables(result.assign_coords(contrast=objects(names)), variables), doubts


def _nearest_controls(pairs: _Pairs, is_control: Array, lead: Array) -> Array:
    """For each cell of a control, how many of its target's sources it is the nearest to in its lead."""
    counts = np.zeros(lead.shape)
    for target in np.unique(pairs.target):
        controls = np.flatnonzero(is_control[target])
        sources = pairs.source[pairs.target == target]
        distance = np.abs(lead[target, sources, None] - lead[target, controls])
        np.add.at(counts[target], controls[distance.argmin(1)], 1)
    return counts


def _contrast(pairs: _Pairs, live: Array, control: Array) -> Array:
    """The control's mean shift, and (difference, low, high)."""
    difference, spread = pairs.mean((live - control)[:, None])
    return np.r_[control.mean(), spread.around(difference)[:, 0]]


def _against_sources(pairs: _Pairs, live: Array, weight: Array) -> Array:
    """As `_contrast`, for controls that were drawn too. `weight` says for how many pairs each of their cells stands."""
    weighted = weight * np.nan_to_num(live)
    control = ratio(weighted.sum(1), weight.sum(1))[pairs.target]
    _, spread = pairs.mean((live[pairs] - control)[:, None])
    is_used = weight.any(0)
    rests = ratio(weighted.sum() - weighted.sum(0), weight.sum() - weight.sum(0))[is_used]
    of_controls = Spread.of(jackknife_parts(-rests[:, None]))
    difference = np.array([live[pairs].mean() - control.mean()])
    if is_used.sum() > 1:
        spread += of_controls
    return np.r_[control.mean(), spread.around(difference)[:, 0]]


SUBSTITUTION_SWEEP = Kind(
    "substitution_sweep",
    rows=("pairs",),
    details=(("prompt", "source"), ("contrast",)),
    figures=("substitution",),
    variables=(
        *"source pairs pair live_shift replay_shift final_margin n_pairs".split(),
        *"frozen_shift source_lead letter_free_shift contrast contrast_control_shift".split(),
        *with_intervals([*AGREEMENT, *FROZEN, "contrast_difference"]),
    ),
    statistics=substitution_statistics,
    caveat=bias_of_terms,
    over={"source": ("pair", "live_shift", "replay_shift", "frozen_shift", "source_lead")},
    evidence=("final_margin",),
    decided=("live_shift",),
)
