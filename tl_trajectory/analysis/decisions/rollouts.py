"""Where a chain of thought was heading at each cut, and which sentences changed that."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from ...results.kind import with_intervals
from ...results.record import Record
from ...results.schema import Array, with_variables
from ...results.storage.sameness import OF_A_TEXT
from ...stats.intervals import ratio, with_bounds
from ...stats.shares import difference_of_shares, wilson
from ..reporting.finding import Account, Count

FEWEST = 8  # rollouts, below which no sentence is named
ROLLOUT_VARIABLES = (
    *"rollout rollout_text rollout_share forced_share forced_probability n_unfinished is_decisive new_token".split(),
    *with_intervals(["rollout_probability", "sentence_effect"]),
    *OF_A_TEXT,
)


def has_rollouts(run: xr.Dataset) -> bool:
    """Whether it is a result of ``trace_steps(rollouts=n)``."""
    return "rollouts" in run.attrs and "rollout_share" in run


def rollout_statistics(run: xr.Dataset) -> xr.Dataset:
    """Each cut's probability of the answer, and each sentence's effect. They are NaN where a cut is missing."""
    n = run.sizes["rollout"]
    n_steps = run["n_steps"].values
    last_prediction = np.append(run["prediction"].values, "")[_rows_at(run, n_steps)]
    followed = np.where(run["answer"].values != "", run["answer"].values, last_prediction)
    is_followed = run["option"].values == followed[:, None]
    if Record(run).answers == "open":
        is_followed = run["option_rank"].values == 0

    def of_the_answer(shares: xr.DataArray) -> Array:
        return ratio(np.where(is_followed, shares.transpose("prompt", "option"), 0).sum(1), is_followed.sum(1))

    after = of_the_answer(run["rollout_share"].mean("rollout"))
    before = np.append(after, np.nan)[_rows_at(run, run["step"].values - 1)]
    # The score test, since Newcombe's interval at such levels would name a sentence in up to 12% of chains by chance.
    pooled = (after + before) / 2
    z = ratio(np.abs(after - before), np.sqrt(2 * (pooled * (1 - pooled)).clip(0) / n))
    is_decisive = (2 * scipy.stats.norm.sf(z) * n_steps < 0.05) & (n >= FEWEST)
    variables = with_bounds("rollout_probability", ("prompt",), wilson(after, np.array(n)))
    variables |= with_bounds("sentence_effect", ("prompt",), difference_of_shares(after, before, n))
    variables["is_decisive"] = (("prompt",), is_decisive)
    variables["forced_probability"] = (("prompt",), of_the_answer(run["forced_share"]))
    return with_variables(run.drop_vars(OF_A_TEXT, errors="ignore"), variables)  # those only check a folder


def _rows_at(run: xr.Dataset, steps: Array) -> Array:
    """For each row, that of its own chain at another step; -1 where the run lacks it."""
    parents = run["parent"].values
    cuts = pd.MultiIndex.from_arrays([parents, run["step"].values])
    return np.asarray(cuts.get_indexer(pd.MultiIndex.from_arrays([parents, steps])))


def tell_rollouts(run: xr.Dataset, account: Account) -> Iterator[str]:
    """Which sentences are decisive: all of one chain, and the few strongest of several."""
    n = run.sizes["rollout"]
    n_chains = len(set(run["parent"].values))
    decisive = np.flatnonzero(run["is_decisive"].values)
    if n < FEWEST:
        yield f"It takes {FEWEST} rollouts a cut to name a sentence, so {n} are too few to name one."
    elif not len(decisive):
        yield f"In {n} rollouts a cut, no sentence clearly changes where the reasoning leads."
    elif n_chains > 1:
        n_turning = len(set(run["parent"].values[decisive]))
        yield f"{n_turning} of {n_chains} chains have a decisive sentence. Chance alone gives one in about one of 20."
        decisive = decisive[np.argsort(-np.abs(run["sentence_effect"].values[decisive]))[:3]]
    for cut in (run.isel(prompt=row) for row in decisive):
        name = f"{cut['step'].item()} of {cut['parent'].item()}"
        tested = {"correction": f"corrected for {cut['n_steps'].item()} sentences", "is_clear": True}
        effect = account.cite(cut, "sentence_effect", Count(n, n, "rollouts a cut"), "+.2f", subject=name, **tested)
        yield (
            f"Sentence {name}, “{cut['sentence'].item()}”, changes the probability that the reasoning ends in the "
            f"answer by {effect}, in {effect.count}."
        )
    if n_unfinished := int(run["n_unfinished"].sum()):
        yield f"{n_unfinished:,} of the {n * run.sizes['prompt']:,} rollouts hit the limit, and are read as they stand."
