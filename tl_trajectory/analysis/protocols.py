"""The statistics of each experiment, which follow from its per-prompt results alone."""

import numpy as np
import xarray as xr

from ..results.schema import Array, Variables, objects, with_variables
from .comparison import borderline, flip_statistics
from .effects import span_statistics
from .statistics import bootstrap, mean_interval, ratio, share_interval, with_bounds

PAIR_GROUPS = ("same_answer", "other_answer", "all", "control")
AGREEMENT: tuple[str, ...] = (
    "mean_live_shift",
    "mean_replay_shift",
    "live_positive_share",
    "replay_positive_share",
    "sign_agreement",
    "correlation",
)


def skip_statistics(result: xr.Dataset) -> xr.Dataset:
    """Table 3's columns for each window."""
    near = borderline(result["choice_margin"].values)
    found = flip_statistics(
        result["flipped"].values, result["choice_shift"].values, near, ("window",), result.attrs["seed"]
    )
    return with_variables(result, {"borderline": (("prompt",), near)} | found)


def substitution_statistics(result: xr.Dataset) -> xr.Dataset:
    """Live against replayed shifts in each group of pairs. Intervals resample targets and sources."""
    kind, estimates, counts = result["pair"].values, [], []
    live, replayed = (np.nan_to_num(result[name].values) for name in ("live_shift", "replay_shift"))
    for group in PAIR_GROUPS:
        inside = np.isin(kind, PAIR_GROUPS[:2] if group == "all" else [group])
        counts.append(inside.sum())
        estimates.append(_agreement(live, replayed, inside, result.attrs["seed"]))
    variables: Variables = {"n_pairs": (("pairs",), np.array(counts))}
    for name, estimate in zip(AGREEMENT, np.stack(estimates).transpose(2, 1, 0), strict=True):
        variables |= with_bounds(name, ("pairs",), estimate)
    return with_variables(result.assign_coords(pairs=objects(PAIR_GROUPS)), variables)


def _agreement(live: Array, replayed: Array, inside: Array, seed: int) -> Array:
    if not inside.any():
        return np.full((3, len(AGREEMENT)), np.nan)
    used = np.ix_(inside.any(1), inside.any(0))
    x, y, inside = live[used], replayed[used], inside[used]
    moments = [np.ones_like(x), x, y, x > 0, y > 0, np.sign(x) == np.sign(y), x * x, y * y, x * y]

    def statistic(targets: Array, sources: Array) -> Array:
        n, *sums = (((targets @ (moment * inside)) * sources).sum(1) for moment in moments)
        mx, my, px, py, agree, xx, yy, xy = (ratio(total, n) for total in sums)
        variances = [
            np.where(square - mean**2 > 1e-12 * square, square - mean**2, 0) for square, mean in ((xx, mx), (yy, my))
        ]
        return np.stack([mx, my, px, py, agree, ratio(xy - mx * my, np.sqrt(variances[0] * variances[1]))], 1)

    n, m = inside.shape
    if m == 1:  # one source for all: the interval is for that source
        bounds = bootstrap([n], lambda targets: statistic(targets, np.ones((len(targets), 1))), seed)
    elif inside.sum() == n == m:  # one to one: the pairs are independent
        bounds = bootstrap([n], lambda targets: statistic(targets, np.ones((len(targets), m))), seed)
    else:
        bounds = bootstrap([n, m], statistic, seed)
    return np.concatenate([statistic(np.ones((1, n)), np.ones((1, m))), bounds])


def order_statistics(result: xr.Dataset) -> xr.Dataset:
    """How often the choice and the regime survive every rotation, and each label's share of the lead by layer."""
    exists, seed = result["choice"].values != "", result.attrs["seed"]
    variables: Variables = {}
    for name in ("choice", "regime"):
        same = np.where(exists, result[name].values == result[name].values[:, :1], np.nan)[:, 1:]
        always = np.nanmin(same, 1) == 1
        variables[f"{name}_survives"] = (("prompt",), always)
        variables |= with_bounds(f"same_{name}_always", (), share_interval(always))
        variables |= with_bounds(f"same_{name}_share", (), mean_interval(np.nanmean(same, 1), seed))
    variables |= with_bounds("label_preference", ("layer", "option"), mean_interval(result["lead_share"].values, seed))
    return with_variables(result, variables)


STATISTICS = {
    "skip_sweep": skip_statistics,
    "substitution_sweep": substitution_statistics,
    "span_effects": span_statistics,
    "order_control": order_statistics,
}


def with_statistics(result: xr.Dataset) -> xr.Dataset:
    """An experiment's per-prompt results with their statistics; any other result as it is."""
    kind = result.attrs["kind"]
    return STATISTICS[kind](result) if kind in STATISTICS else result
