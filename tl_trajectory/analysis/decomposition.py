"""What moved the margin: attention, the MLP, or a change of competitor."""

from typing import Literal

import numpy as np
import xarray as xr
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from ..errors import TrajectoryError, check_choice
from ..results.kind import Kind
from ..results.provenance import provenance
from ..results.schema import Array, objects
from ..results.selection import require, require_distinct, require_one_setup
from .margins import Contest, with_options
from .parents import parents_of, prompt_coords
from .statistics import bootstrap, mean_interval, ratio, with_bounds

# What a block may do to the stream, in order. Where the MLP is the last, the block's output is its stage.
STEPS = ("attention", "state_space", "cross_attention", "mlp", "per_layer_input", "layer_scale")


def step_terms(
    contest: Contest, score: Array, embedding_score: Array, stage_score: Array, stages: list[str]
) -> dict[str, Array]:
    """Each component's change of the margin over (prompt, layer). They add up to the drift."""
    at = {stage: contest.margin(stage_score[:, :, i]) for i, stage in enumerate(stages)}

    def reached(stage: str, otherwise: Array) -> Array:
        """Joined to an edited run, an unedited one has NaN at the stages that only edits need."""
        return np.where(np.isnan(at[stage]), otherwise, at[stage]) if stage in at else otherwise

    margin = contest.margin(score)
    earlier = np.concatenate([contest.embedding_margin(embedding_score), margin[:, :-1]], 1)
    previous = contest.margin(np.concatenate([embedding_score[:, None], score[:, :-1]], 1))
    translated = reached("translated", previous)
    start = reached("input", translated)
    terms, end = {}, start
    for step in (step for step in STEPS if step in at or step == "mlp"):
        after = reached(step, margin)
        terms[step] = after - end
        end = after
    if "mlp_alone" in at:  # parallel branches have no order, so take the mean of both
        terms["attention"] = (terms["attention"] + end - at["mlp_alone"]) / 2
        terms["mlp"] = end - start - terms["attention"]
    terms["switch"] = previous - earlier
    if "input" in at:
        terms["edit"] = start - translated + margin - end
    if "translated" in at:
        terms["lens"] = translated - previous
    return terms


def has_terms(run: xr.Dataset) -> bool:
    """Whether `decompose` accepts this run."""
    return "table_term" in run or ("stage_score" in run and bool((run["option_rank"].values >= 0).any(1).all()))


def decompose(run: xr.Dataset, method: Literal["step", "direct"] = "step") -> xr.DataArray:
    """What each component did to the margin, over (prompt, layer, component), in logits.

    With ``"step"``, `attention` and `mlp` are the changes of the margin across each sublayer against
    the competitor at the block's output, and `switch` is what changing to that competitor did. Where
    they apply there are also `cross_attention`, `state_space`, `per_layer_input`, `layer_scale`, `edit` (what a hook
    wrote to the stream) and `lens` (the change of a tuned lens's translator). `attention` is any token mixer.
    The components add up to `run.drift`.

    With ``"direct"``, each is the direct logit attribution of a branch's output, with the final norm
    scale and competitor held fixed. With the embeddings' and biases' share they add up to the final
    margin before any soft cap.

    Example:
        >>> terms = tlt.decompose(run)
        >>> bool(abs(terms.sum("component") - run.drift).max() < 1e-6)
        True
    """
    check_choice("method", method, ("step", "direct"))
    run = require(run)
    if method == "direct" and "answers" in run.attrs:
        raise TrajectoryError(
            f"Direct attribution needs a margin that is linear in the stream, but that of {run.attrs['answers']} "
            'answers is not. Use method="step".'
        )
    if method == "direct" or "table_term" in run:
        name = "direct_term" if method == "direct" else "table_term"
        run = with_options(run, name) if method == "direct" else run
        values, components = run[name].values.astype(float), list(run["component"].values)
        values[np.isnan(values) & (run["component"].values == "edit")] = 0
    else:
        run = with_options(run, "stage_score")
        score, embedding, staged = (run[name].values for name in ("score", "embedding_score", "stage_score"))
        contest = Contest.of(run)
        if not np.allclose(contest.margin(score), run["margin"].values, atol=1e-6):
            raise TrajectoryError(
                "This run's margins no longer follow from its scores. Select prompts, not options, and join only "
                "runs with the same competitor rule."
            )
        terms = step_terms(contest, score, embedding, staged, list(run["stage"].values))
        values, components = np.stack(list(terms.values()), -1), list(terms)
    if "table_term" not in run and np.isnan(values).any():
        raise TrajectoryError("These prompts were joined from runs whose blocks have different parts. Decompose each.")
    coords = prompt_coords(run) | {"layer": run["layer"].values, "component": objects(components)}
    return xr.DataArray(
        values, coords, ("prompt", "layer", "component"), "term", provenance("terms", run, method=method)
    )


def drift_regression(run: xr.Dataset, *, test_share: float = 0.3, seed: int = 0) -> xr.Dataset:
    """The paper's check: drift regressed on the attention and MLP terms, from layer 1.

    Gives `r2` on held-out prompts with its interval, each `coefficient`, and the `intercept`. What
    it misses is the `switch` term, which `decompose` gives exactly.

    Example:
        >>> r2 = float(tlt.drift_regression(run).r2)
    """
    run = require(run)
    require_distinct(run)
    require_one_setup(run)
    terms = decompose(run)
    names = [name for name in terms["component"].values if name.endswith(("attention", "mlp"))]
    x, y = terms.sel(component=names).values[:, 1:], run["drift"].values[:, 1:]
    parents = parents_of(run)
    parents = np.arange(len(x)) if parents is None else parents
    n_parents = int(parents.max()) + 1
    n_test = round(test_share * n_parents)
    if not 0 < n_test < n_parents or x.shape[1] == 0:
        raise TrajectoryError(
            f"{n_parents} prompt(s) of {y.shape[1] + 1} layer(s) cannot be split with test_share={test_share}."
        )
    turn = np.argsort(np.random.default_rng(seed).permutation(n_parents))[parents]
    test, train = np.split(np.argsort(turn, kind="stable"), [(turn < n_test).sum()])
    fit = LinearRegression().fit(x[train].reshape(-1, len(names)), y[train].ravel())
    truth, predicted = y[test], x[test] @ fit.coef_ + fit.intercept_
    by_row = ((truth - predicted) ** 2, truth, truth**2, np.ones_like(truth))
    errors, sums, squares, sizes = (np.bincount(turn[test], values.sum(1)) for values in by_row)

    def r2(counts: Array) -> Array:
        return 1 - ratio(counts @ errors, counts @ squares - (counts @ sums) ** 2 / (counts @ sizes))

    estimate = np.r_[r2_score(truth.ravel(), predicted.ravel()), bootstrap([n_test], r2, seed)]
    variables = with_bounds("r2", (), estimate) | {"coefficient": (("component",), fit.coef_)}
    attrs = provenance("drift_regression", run, test_share=test_share, seed=seed)
    return xr.Dataset(variables | {"intercept": ((), fit.intercept_)}, {"component": objects(names)}, attrs)


def _mean_terms(terms: xr.DataArray) -> xr.Dataset:
    """The mean of each term, with its interval."""
    rows = terms.isel(prompt=0, drop=True)
    means = with_bounds(
        "mean_term", tuple(map(str, rows.dims)), mean_interval(terms.values, 0, parents=parents_of(terms))
    )
    return xr.Dataset(means, rows.coords, terms.attrs).transpose("layer", "component")


TERMS = Kind("terms", rows=("layer", "component"), statistics=_mean_terms)
DRIFT_REGRESSION = Kind("drift_regression")
