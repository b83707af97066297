"""What moved the margin: attention, the MLP, or a change of competitor."""

from dataclasses import replace
from functools import partial
from typing import Literal, get_args

import numpy as np
import xarray as xr

from ...errors import TrajectoryError, check_choice
from ...results.kind import Kind
from ...results.provenance import provenance
from ...results.schema import Array, Variables, objects
from ...results.selection import require
from ...results.setups import require_one_setup, with_setup
from ...stats.independence import groups_of, prompt_coords
from ...stats.intervals import mean_interval, with_bounds
from ...stats.shares import share_interval
from ..causal.patch_sweep import map_ranks
from ..reporting.largest import tell_peak
from .chance import Chance
from .contest import SCORES, Contest, require_traced_margin, with_options

Method = Literal["net", "excess", "step", "written", "direct", "heads", "experts", "routing"]
# What a block may do to the stream, in order. Where the MLP is the last, the block's output is its stage.
STEPS = ("attention", "state_space", "cross_attention", "mlp", "per_layer_input", "layer_scale")
# For each method, the kind of its result, the run's variable, and the array's name.
OF_EXPERTS = {
    "experts": ("expert_terms", "expert_direct_term", "term"),
    "routing": ("routing", "expert_weight", "weight"),
}
BIASED = (
    "Step terms, which are the paper's, are biased against a block's last sublayer and in favour of `switch`, "
    "even on pure noise."
)
NET = "Net terms also move in a model that knows nothing. Excess terms leave that out."
FIRST_LAYER = "Layer 0's terms mostly cancel the arbitrary readout of the embeddings, and are no finding."


def step_terms(
    contest: Contest, score: Array, embedding_score: Array, stage_score: Array, stages: list[str], net: bool = False
) -> dict[str, Array]:
    """Each component's change of the margin over (prompt, layer). They add up to the drift."""
    margin_in = contest.own_margin if net else contest.margin
    margin_at = {stage: margin_in(stage_score[:, :, i]) for i, stage in enumerate(stages)}

    def reached(stage: str, otherwise: Array) -> Array:
        """Joined to an edited run, an unedited one has NaN at the stages that only edits need."""
        return np.where(np.isnan(margin_at[stage]), otherwise, margin_at[stage]) if stage in margin_at else otherwise

    margin = contest.margin(score)
    earlier = np.concatenate([contest.own_margin(embedding_score[:, None]), margin[:, :-1]], 1)
    previous = margin_in(np.concatenate([embedding_score[:, None], score[:, :-1]], 1))
    translated = reached("translated", previous)
    start = reached("input", translated)
    terms = {}
    end = start
    steps = [step for step in STEPS if step in margin_at or step == "mlp"]
    for step in steps:
        after = reached(step, margin)
        terms[step] = after - end
        end = after
    if "mlp_alone" in margin_at:  # parallel branches have no order, so take the mean of both
        terms["attention"] = (terms["attention"] + end - margin_at["mlp_alone"]) / 2
        terms["mlp"] = end - start - terms["attention"]
    if not net:
        terms["switch"] = previous - earlier
    if "input" in margin_at:
        terms["edit"] = start - translated + margin - end
    if "translated" in margin_at:
        terms["lens"] = translated - previous
    return terms


def has_terms(run: xr.Dataset) -> bool:
    """Whether `decompose` accepts this run."""
    return "table_term" in run or ("stage_score" in run and bool((run["option_rank"].values >= 0).any(1).all()))


def decompose(run: xr.Dataset, method: Method | None = None) -> xr.DataArray:
    """What each component did to the margin, over (prompt, layer, component), in the margin's unit.

    ``"net"`` is the default: `attention` (any token mixer) and `mlp` are the changes of the margin across each
    sublayer, with every point read against its own strongest competitor. Where they apply there are also
    `cross_attention`, `state_space`, `per_layer_input`, `layer_scale`, `edit` (what a hook wrote to the stream) and
    `lens` (the change of a tuned lens's translator). They add up to `run.drift`. Those of layer 0 mostly cancel the
    embeddings' readout. A run from `from_table` has only its table's terms, and gives those.

    ``"excess"`` is what is left of the net terms beyond chance. Use it to claim that a component helps or hurts: under
    random answers its mean is 0. It is NaN where chance is undefined, and ``attrs["caveat"]`` then says why.

    ``"written"`` splits each branch's net term in two: what it wrote, and as `mlp_rescale` and so on, what it did by
    changing the scale that the final norm divides by.

    ``"step"`` is the paper's definition, and **is biased**. It reads a whole block against the competitor at its
    output, and `switch` is what changing to that competitor did. So `switch` is never negative, and the last sublayer
    pays for it: on pure noise the MLP seems to hurt.

    ``"direct"`` is the direct logit attribution of each branch, with the final norm scale and competitor held fixed.
    With the embeddings' and biases' share these add up to the final margin before any soft cap. ``"heads"`` gives it
    for each head of a run with ``keep="heads"``, over (prompt, layer, head); its `summary` ranks them.

    With ``keep="experts"``, ``"experts"`` gives it for each routed expert, over (prompt, layer, expert). ``"routing"``
    gives their weights. Its `summary` has the `share` of prompts in which each runs, and with `by` compares groups.

    Example:
        >>> terms = tlt.decompose(run)
        >>> list(terms.component.values)
        ['attention', 'mlp']
    """
    run = require(run)
    method = default_method(run) if method is None else method
    check_choice("method", method, get_args(Method))
    if method in ("direct", "heads", "experts", "written"):
        _require_linear_margin(run, method)
    coords = prompt_coords(run) | {"layer": run["layer"].values}
    if method == "heads":
        values = require(run, "head_term", "head_direct_term")["head_direct_term"].values.astype(float)
        attrs = provenance("head_terms", run, method=method)
        coords["head"] = run["head"].values
        return with_setup(xr.DataArray(values, coords, ("prompt", "layer", "head"), "term", attrs), run)
    if method in OF_EXPERTS:
        kind, variable, name = OF_EXPERTS[method]
        by_expert = require(run, variable)[variable].dropna("layer", how="all")
        coords |= {dim: by_expert[dim].values for dim in ("layer", "expert")}
        attrs = provenance(kind, run, method=method)
        return with_setup(xr.DataArray(by_expert.values.astype(float), coords, by_expert.dims, name, attrs), run)
    terms = _terms(run, method)
    values = np.stack(list(terms.values()), -1)
    if "table_term" not in run and np.isnan(values).any():
        raise TrajectoryError("These prompts were joined from runs whose blocks have different parts. Decompose each.")
    attrs = provenance("terms", run, method=method)
    if method == "excess":
        require_one_setup(run)
        chance = Chance.of(run)
        values = chance.excess(partial(_net_terms_if_answer, run))
        attrs["caveat"] = chance.note()
    coords["component"] = objects(terms)
    return with_setup(xr.DataArray(values, coords, ("prompt", "layer", "component"), "term", attrs), run)


def default_method(run: xr.Dataset) -> Literal["net", "step"]:
    """Net terms, but for a table, which holds only the paper's."""
    return "step" if "table_term" in run else "net"


def _terms_of_scores(run: xr.Dataset, contest: Contest, net: bool) -> dict[str, Array]:
    score, embedding_score, stage_score = (run[name].values for name in SCORES)
    return step_terms(contest, score, embedding_score, stage_score, list(run["stage"].values), net)


def _net_terms_if_answer(run: xr.Dataset, answer: Array) -> Array:
    contest = Contest(run["score"].values, run["option_rank"].values, answer, run.attrs["competitor"])
    return np.stack(list(_terms_of_scores(run, contest, net=True).values()), -1)


def _require_linear_margin(run: xr.Dataset, method: str) -> None:
    what = "The split of what is written from how it rescales" if method == "written" else "Direct attribution"
    if "answers" in run.attrs:
        raise TrajectoryError(
            f"{what} needs a margin that is linear in the stream, but that of {run.attrs['answers']} "
            'answers is not. Use method="net".'
        )
    require_traced_margin(run, what)
    if method == "written" and run.attrs["competitor"] != "strongest":
        raise TrajectoryError(f"{what} follows the strongest competitor. Use the run as it was traced.")


def _stored(run: xr.Dataset, name: str) -> dict[str, Array]:
    terms = {label: run[name].sel(component=label).values.astype(float) for label in run["component"].values}
    return terms | ({"edit": np.nan_to_num(terms["edit"])} if "edit" in terms else {})


def _terms(run: xr.Dataset, method: Method) -> dict[str, Array]:
    if method == "direct":
        return _stored(with_options(run, "direct_term"), "direct_term")
    if "table_term" in run:
        if method != "step":
            raise TrajectoryError(
                f"A table holds only its own terms. {method!r} ones need every option's score within each block."
            )
        return _stored(run, "table_term")
    run = with_options(run, "stage_score")
    score = run["score"].values
    contest = Contest.of(run)
    if not np.allclose(contest.margin(score), run["margin"].values, atol=1e-6):
        raise TrajectoryError(
            "This run's margins no longer follow from its scores. Select prompts, not options, and join only "
            "runs with the same competitor rule."
        )
    terms = _terms_of_scores(run, contest, net=method != "step")
    if method == "written":
        for branch, rescaling in _stored(require(run, "rescale_term"), "rescale_term").items():
            if branch != "edit":
                terms[branch] = terms[branch] - rescaling
                terms[f"{branch}_rescale"] = rescaling
    return terms


def _mean_terms(terms: xr.DataArray) -> xr.Dataset:
    terms = terms.transpose("prompt", "layer", ...)
    mean = mean_interval(terms.values, groups_of(terms))
    ranks = {} if "component" in terms.dims else {"rank": map_ranks(terms, mean[0], groups_of(terms))}
    return _over_cells(terms, {"mean_term": mean, **ranks})


def _mean_routing(weights: xr.DataArray) -> xr.Dataset:
    """The share of the prompts in which each expert runs, and its mean weight over all."""
    groups = groups_of(weights)
    share = share_interval(np.sign(np.abs(weights.values)), groups)
    return _over_cells(weights, {"share": share, "mean_weight": mean_interval(weights.values, groups)})


def _over_cells(values: xr.DataArray, estimates: dict[str, Array]) -> xr.Dataset:
    cells = values.isel(prompt=0, drop=True)
    variables: Variables = {}
    for name, estimate in estimates.items():
        variables |= with_bounds(name, tuple(map(str, cells.dims)), estimate)
    return xr.Dataset(variables, cells.coords, values.attrs).transpose("layer", ...)


def _caveat(terms: xr.DataArray) -> str:
    method = terms.attrs["method"]
    caveats = [{"step": BIASED, "net": NET, "excess": terms.attrs.get("caveat", "")}.get(method, "")]
    if method != "direct" and 0 in terms["layer"].values:
        caveats.append(FIRST_LAYER)
    return " ".join(caveats).strip()


TERMS = Kind(
    "terms",
    method="The margin is split into a term for each part of each block.",
    rows=("layer", "component"),
    statistics=_mean_terms,
    caveat=_caveat,
)
HEAD_TERMS = Kind(
    "head_terms",
    method="The margin is split into what each head writes.",
    tell=tell_peak("mean_term", "The largest mean term"),
    rows=("layer", "head"),
    ranked_by="rank",
    statistics=_mean_terms,
)
EXPERT_TERMS = replace(
    HEAD_TERMS,
    name="expert_terms",
    method="The margin is split into what each routed expert writes.",
    rows=("layer", "expert"),
)
ROUTING = Kind(
    "routing",
    method="A router chooses a few experts for each token. These are its choices at the decision.",
    tell=tell_peak("share", "The largest share of prompts in which one expert runs", ".0%"),
    rows=("layer", "expert"),
    statistics=_mean_routing,
)
