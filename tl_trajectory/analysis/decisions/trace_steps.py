"""How answers form over a chain of thought."""

import numpy as np
import pandas as pd
import xarray as xr

from ...stats.independence import count, group_numbers
from ...stats.intervals import as_cells, mean_interval
from ...stats.shares import share_interval
from .contest import predictions_of
from .rollouts import FEWEST, has_rollouts


def whole_chains(run: xr.Dataset) -> list[np.ndarray]:
    """The rows, in the order of their steps, of each chain that is not empty or unfinished and has all its cuts."""
    step = run["step"].values
    n_steps = run["n_steps"].values
    is_broken = n_steps == 0
    if "chain_status" in run:
        is_broken |= run["chain_status"].values == "unfinished"
    chains = []
    for rows in pd.Series(step).groupby(run["parent"].values, sort=False).indices.values():
        steps, first_of_each = np.unique(step[rows], return_index=True)
        if len(steps) == n_steps[rows[0]] + 1 and not is_broken[rows[0]]:
            chains.append(rows[first_of_each])
    return chains


def settling(predictions: np.ndarray) -> tuple[float, float, float]:
    """One chain's settling step, that as a share of its length, and its agreement."""
    agrees = predictions == predictions[-1]
    n_steps = len(predictions) - 1
    step = len(predictions) - np.cumprod(agrees[::-1]).sum()
    return step, step / n_steps, agrees[:-1].mean()


def _broken_counts(run: xr.Dataset) -> dict[str, float]:
    if "chain_status" not in run:
        return {}
    statuses = pd.Series(run["chain_status"].values).groupby(run["parent"].values).first()
    return {f"{status}_chains": int((statuses == status).sum()) for status in ("empty", "unfinished")}


def step_summary(run: xr.Dataset) -> dict[str, float]:
    """Means over whole chains, with intervals, and the numbers of chains that are left out.

    `settling_step` is the first cut from which the last cut's prediction holds, and `settling_share` that step over the
    chain's length. `agreement` is the share of the earlier cuts that predict what the last one does.
    `decisive_share` is that of the chains in which rollouts name a sentence.
    """
    chains = whole_chains(run)
    counts = _broken_counts(run)
    if has_rollouts(run):
        counts["unfinished_rollout_share"] = run["n_unfinished"].values.mean() / run.sizes["rollout"]
    if not chains:
        return counts
    prediction = predictions_of(run)
    by_chain = [settling(prediction[rows]) for rows in chains]
    steps, shares, agreements = np.array(by_chain).T
    firsts = [rows[0] for rows in chains]
    of_chains = group_numbers(run)[firsts]
    groups = of_chains if count(of_chains) < len(chains) else None
    estimates = {
        "settling_step": mean_interval(steps, groups),
        "settling_share": share_interval(shares, groups),
        "agreement": share_interval(agreements, groups),
    }
    correct = run["correct"].values.astype(float)
    if not np.isnan(correct).all():
        estimates["first_accuracy"] = share_interval(correct[firsts], groups)
        estimates["last_accuracy"] = share_interval(correct[[rows[-1] for rows in chains]], groups)
    if has_rollouts(run) and run.sizes["rollout"] >= FEWEST:
        has_decisive = np.array([run["is_decisive"].values[rows].any() for rows in chains])
        estimates["decisive_share"] = share_interval(has_decisive, groups)
    return counts | as_cells(estimates)
