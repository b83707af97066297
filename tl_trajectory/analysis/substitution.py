"""The statistics of `substitution_sweep`."""

import numpy as np
import xarray as xr

from ..results.kind import Kind, with_intervals
from ..results.schema import Array, Variables, objects, with_variables
from .statistics import bootstrap, ratio, with_bounds

PAIR_GROUPS = ("same_answer", "other_answer", "all", "control")
AGREEMENT: tuple[str, ...] = (
    "mean_live_shift",
    "mean_replay_shift",
    "live_positive_share",
    "replay_positive_share",
    "sign_agreement",
    "correlation",
)


def substitution_statistics(result: xr.Dataset) -> xr.Dataset:
    """Live against replayed shifts in each group of pairs. Intervals resample targets and sources."""
    result = result.drop_dims("pairs", errors="ignore")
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


SUBSTITUTION_SWEEP = Kind(
    "substitution_sweep",
    rows=("pairs",),
    details=(("prompt", "source"),),
    figures=("substitution",),
    variables=(*"source pairs pair live_shift replay_shift final_margin n_pairs".split(), *with_intervals(AGREEMENT)),
    statistics=substitution_statistics,
    over={"source": ("pair", "live_shift", "replay_shift")},
    evidence=("final_margin",),
    decided=("live_shift",),
)
