"""The second paper's counterfactual bookkeeping, which runs no model."""

import json
from collections.abc import Iterable, Iterator, Sized
from typing import Literal, get_args

import numpy as np
import pandas as pd
import xarray as xr

from ...errors import TrajectoryError, check_choice, check_seed, listing, refuse_mapping
from ...prompts.prompt import Prompt
from ...results.kind import Kind
from ...results.provenance import provenance
from ...results.schema import Array, Layers, resolve_layers
from ...results.selection import require
from ...stats.independence import count, group_numbers, require_one_sample, with_group_count
from ...stats.intervals import with_bounds
from ...stats.pairs import Pairs, all_differences
from ..catalog import warned
from ..decisions.decompose import BIASED, decompose, default_method
from ..decisions.regimes import FLOOR, as_of_an_answer, regimes
from ..reporting.finding import Account, Count

Pairing = Literal["all", "first", "one_to_one"]
PAIRINGS = get_args(Pairing)
ReplayedTerms = Literal["net", "step"]
FEW_SOURCES = 8
Ids = str | Iterable[str | Prompt] | xr.DataArray


def require_some(prompts: Sized, role: str) -> None:
    """Refuse an empty set of targets or sources."""
    if not len(prompts):
        wanted = "stable-correct" if role == "source" else "wrong"
        raise TrajectoryError(
            f"There is no {role} prompt (the paper uses the {wanted} ones). Trace more, or choose others."
        )


def wrong_and_settled(run: xr.Dataset, tail: int | None = None, floor: float = FLOOR) -> tuple[list[str], list[str]]:
    """The ids of the paper's targets and sources."""
    regime = regimes(run, tail=tail, floor=floor).to_series().map(as_of_an_answer)
    return list(regime.index[regime.str.endswith("_wrong")]), list(regime.index[regime == "stable_correct"])


def doubts_of_sources(n_sources: int) -> list[str]:
    """What an interval means when there are few sources. Those of one group count once."""
    if n_sources == 1:
        return ["There is one source, so the intervals are conditional on it. Another may give quite another result."]
    if n_sources < FEW_SOURCES:
        return [f"There are only {n_sources} sources, so read the intervals as conditional on them. Use more."]
    return []


def _rows(run: xr.Dataset, ids: Ids, role: str) -> Array:
    refuse_mapping(f"{role}s", ids, "a list of ids")
    if isinstance(ids, xr.DataArray):
        ids = np.atleast_1d(ids.values)
    listed = [ids] if isinstance(ids, str) else ids
    names = pd.Index([str(id.id if isinstance(id, Prompt) else id) for id in listed])
    require_some(names, role)
    rows: Array = run.indexes["prompt"].get_indexer(names)
    if (bad := (rows < 0) | names.duplicated()).any():
        raise TrajectoryError(f"These {role} ids are not in the run, or are given twice: {listing(names[bad])}.")
    return rows


def pair_up(n_targets: int, n_sources: int, pairing: str, seed: int) -> tuple[Array, Array]:
    """Target and source indices of the pairs under ``"first"`` or ``"one_to_one"``."""
    if pairing == "first":
        return np.arange(n_targets), np.zeros(n_targets, int)
    rng = np.random.default_rng(seed)
    n = min(n_targets, n_sources)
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
    method: ReplayedTerms | None = None,
) -> xr.Dataset:
    """Replay margins with a component's recorded terms removed, or replaced by those of sources.

    Gives `n_pairs`, the `mean_shift` of the final margin and its `positive_share`, with intervals
    over groups of prompts; and over `layer` the mean `margin` and `replayed_margin`. Later layers
    do not react, as they do in `substitution_sweep`.

    Args:
        run: A run that `decompose` accepts.
        component: One of its components.
        layers: The blocks whose terms are changed.
        targets: Prompt ids; in the paper, the wrong prompts.
        sources: Prompt ids; in the paper, the stable-correct ones. Without them the terms are removed.
        pairing: ``"all"`` pairs, the ``"first"`` source for every target, or a seeded ``"one_to_one"``.
        seed: For the pairing.
        method: Which terms; see `decompose`. By default they are ``"net"``, and for a table its own. The paper's,
            ``"step"``, are biased against the MLP.

    Example:
        >>> ids = run.prompt.values
        >>> int(tlt.replay(run, "mlp", [2, 3], targets=ids[:5], sources=ids[5:8]).n_pairs)
        15
    """
    check_seed(seed)
    check_choice("pairing", pairing, PAIRINGS)
    run = require(run)
    method = default_method(run) if method is None else method
    check_choice("method", method, get_args(ReplayedTerms))
    require_one_sample(run)
    terms = decompose(run, method)
    check_choice("component", component, list(terms["component"].values))
    chosen = list(resolve_layers(layers, run.sizes["layer"]))
    is_chosen = np.isin(run["layer"].values, chosen)
    term = np.where(is_chosen, terms.sel(component=component).values, 0).cumsum(1)
    if not chosen or np.isnan(term).any():
        raise TrajectoryError(f"There are no {component} terms on the layers {chosen}.")
    rows = _rows(run, targets, "target")
    groups = group_numbers(run)
    if sources is None:
        source_rows = rows[:0]
        source_terms = np.zeros((1, term.shape[1]))
        source_groups = np.zeros(len(rows), int)
    else:
        source_rows = _rows(run, sources, "source")
        if pairing != "all":
            kept, partners = pair_up(len(rows), len(source_rows), pairing, seed)
            rows = rows[kept]
            source_rows = source_rows[partners]
        source_terms = term[source_rows]
        source_groups = groups[source_rows]
    doubts = [] if sources is None else doubts_of_sources(count(source_groups))
    target_terms = term[rows]
    if pairing == "all" and len(source_terms) > 1:
        n_pairs = len(target_terms) * len(source_terms)
        mean, positive = all_differences(target_terms[:, -1], source_terms[:, -1], groups[rows], source_groups)
    else:
        n_pairs = len(target_terms)
        pairs = Pairs(groups[rows], np.broadcast_to(source_groups, n_pairs))
        shift = source_terms[:, -1:] - target_terms[:, -1:]
        estimate, spread = pairs.mean(shift)
        mean = spread.around(estimate)[:, 0]
        positive = pairs.shares(shift > 0)[:, 0]
    margin = run["margin"].values[rows].mean(0)
    variables = with_bounds("mean_shift", (), mean) | with_bounds("positive_share", (), positive)
    variables |= {
        "margin": (("layer",), margin),
        "replayed_margin": (("layer",), margin + source_terms.mean(0) - target_terms.mean(0)),
    }
    settings = {"component": component, "layers": str(chosen), "pairing": "removal" if sources is None else pairing}
    attrs = provenance("replay", run, seed=seed, method=method, doubts=json.dumps(doubts), **settings)
    result = xr.Dataset({"n_pairs": n_pairs, **variables}, {"layer": run["layer"].values}, attrs)
    return warned(with_group_count(result, groups[np.union1d(rows, source_rows)]))


def bias_of_terms(result: xr.Dataset) -> str:
    """The caveat of a replay of step terms."""
    return BIASED if result.attrs["method"] == "step" else ""


def _tell(result: xr.Dataset, account: Account) -> Iterator[str]:
    n = int(result["n_pairs"])
    text = "the final margin shifts by {mean_shift}. It rises in {positive_share:.0%} of them."
    yield from account.told(text, result, Count(n, n, "prompts" if result.attrs["pairing"] == "removal" else "pairs"))


REPLAY = Kind(
    "replay",
    method="A component's recorded terms are exchanged or removed. No model is run.",
    tell=_tell,
    details=(("layer",),),
    caveat=bias_of_terms,
)
