"""The second paper's counterfactual bookkeeping, which runs no model."""

from collections.abc import Iterable, Sized
from typing import Literal, get_args

import numpy as np
import pandas as pd
import xarray as xr

from ..errors import TrajectoryError, check_choice, listing, refuse_mapping
from ..prompts.prompt import Prompt
from ..results.kind import Kind
from ..results.provenance import provenance
from ..results.schema import Array, Layers, resolve_layers
from ..results.selection import require, require_distinct, require_one_setup
from .decomposition import decompose
from .parents import parents_of, require_independent
from .regimes import regimes
from .statistics import bootstrap, mean_interval, with_bounds

Pairing = Literal["all", "first", "one_to_one"]
PAIRINGS = get_args(Pairing)
Ids = str | Iterable[str | Prompt] | xr.DataArray


def require_some(prompts: Sized, role: str) -> None:
    """Refuse an empty set of targets or sources."""
    if not len(prompts):
        wanted = "stable-correct" if role == "source" else "wrong"
        raise TrajectoryError(
            f"There is no {role} prompt (the paper uses the {wanted} ones). Trace more, or choose others."
        )


def wrong_and_settled(run: xr.Dataset, tail: int | None, floor: float) -> tuple[list[str], list[str]]:
    """The ids of the paper's targets and sources."""
    regime = regimes(run, tail=tail, floor=floor).to_series()
    return list(regime.index[regime.str.endswith("_wrong")]), list(regime.index[regime == "stable_correct"])


def _rows(run: xr.Dataset, ids: Ids, role: str) -> Array:
    refuse_mapping(f"{role}s", ids, "a list of ids")
    given = [ids] if isinstance(ids, str) else np.atleast_1d(ids.values) if isinstance(ids, xr.DataArray) else ids
    names = pd.Index([str(id.id if isinstance(id, Prompt) else id) for id in given])
    require_some(names, role)
    rows: Array = run.indexes["prompt"].get_indexer(names)
    if (bad := (rows < 0) | names.duplicated()).any():
        raise TrajectoryError(f"These {role} ids are not in the run, or are given twice: {listing(names[bad])}.")
    return rows


def pair_up(n_targets: int, n_sources: int, pairing: str, seed: int) -> tuple[Array, Array]:
    """Target and source indices of the pairs under ``"first"`` or ``"one_to_one"``."""
    if pairing == "first":
        return np.arange(n_targets), np.zeros(n_targets, int)
    rng, n = np.random.default_rng(seed), min(n_targets, n_sources)
    return np.sort(rng.permutation(n_targets)[:n]), rng.permutation(n_sources)[:n]


def replay(
    run: xr.Dataset,
    component: str,
    layers: Layers,
    *,
    targets: Ids,
    sources: Ids | None = None,
    pairing: Pairing = "all",
    seed: int = 0,
) -> xr.Dataset:
    """Replay margins with a component's recorded terms removed, or replaced by those of sources.

    Gives `n_pairs`, the `mean_shift` of the final margin and its `positive_share`, with intervals
    that resample prompts; and over `layer` the mean `margin` and `replayed_margin`. Later layers
    do not react, as they do in `substitution_sweep`.

    Args:
        run: A run that `decompose` accepts.
        component: One of its components.
        layers: The blocks whose terms are changed.
        targets: Prompt ids; in the paper, the wrong prompts.
        sources: Prompt ids; in the paper, the stable-correct ones. Without them the terms are removed.
        pairing: ``"all"`` pairs, the ``"first"`` source for every target, or a seeded ``"one_to_one"``.
        seed: For the pairing and the intervals.

    Example:
        >>> ids = run.prompt.values
        >>> int(tlt.replay(run, "mlp", [2, 3], targets=ids[:5], sources=ids[5:8]).n_pairs)
        15
    """
    check_choice("pairing", pairing, PAIRINGS)
    run = require(run)
    require_distinct(run)
    require_one_setup(run)
    terms = decompose(run)
    check_choice("component", component, list(terms["component"].values))
    chosen = list(resolve_layers(layers, run.sizes["layer"]))
    term = np.where(np.isin(run["layer"].values, chosen), terms.sel(component=component).values, 0).cumsum(1)
    if not chosen or np.isnan(term).any():
        raise TrajectoryError(f"There are no {component} terms on the layers {chosen}.")
    rows = _rows(run, targets, "target")
    parents = parents_of(run)
    if parents is not None and sources is not None:
        for role, ids in (("target", targets), ("source", sources)):
            require_independent(parents[_rows(run, ids, role)], f"Each {role} of a replay")
    given = np.zeros((1, term.shape[1])) if sources is None else term[_rows(run, sources, "source")]
    if sources is not None and pairing != "all":
        kept, partners = pair_up(len(rows), len(given), pairing, seed)
        rows, given = rows[kept], given[partners]
    own = term[rows]
    if sources is not None and pairing == "all":
        n_pairs, (mean, positive) = len(own) * len(given), _all_pairs(own[:, -1], given[:, -1], seed)
    else:
        own_parents = None if parents is None else parents[rows]
        shift = given[:, -1] - own[:, -1]
        n_pairs, (mean, positive) = (
            len(own),
            mean_interval(np.stack([shift, shift > 0], 1), seed, parents=own_parents).T,
        )
    margin = run["margin"].values[rows].mean(0)
    variables = with_bounds("mean_shift", (), mean) | with_bounds("positive_share", (), positive)
    variables |= {"margin": (("layer",), margin), "replayed_margin": (("layer",), margin + given.mean(0) - own.mean(0))}
    recorded = "removal" if sources is None else pairing
    attrs = provenance("replay", run, component=component, layers=str(chosen), pairing=recorded, seed=seed)
    return xr.Dataset({"n_pairs": n_pairs, **variables}, {"layer": run["layer"].values}, attrs)


def _all_pairs(targets: Array, sources: Array, seed: int) -> Array:
    """The mean and the positive share of source − target, each with its interval, without an n × m table."""
    sources = np.sort(sources)
    n_not_above = np.searchsorted(sources, targets, "right")

    def statistic(of_targets: Array, of_sources: Array) -> Array:
        above = len(sources) - np.pad(of_sources.cumsum(1), ((0, 0), (1, 0)))[:, n_not_above]
        mean = of_sources @ sources / len(sources) - of_targets @ targets / len(targets)
        return np.stack([mean, (of_targets * above).sum(1) / (len(targets) * len(sources))], 1)

    estimate = statistic(np.ones((1, len(targets))), np.ones((1, len(sources))))
    return np.concatenate([estimate, bootstrap([len(targets), len(sources)], statistic, seed)]).T


REPLAY = Kind("replay", details=(("layer",),), figures=("replay",))
