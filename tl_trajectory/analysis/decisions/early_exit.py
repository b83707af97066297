"""What stopping at each layer would give and cost."""

import numpy as np
import xarray as xr

from ...errors import TrajectoryError
from ...results.kind import Kind, with_intervals
from ...results.provenance import provenance
from ...results.record import Record
from ...results.schema import Array, Variables, objects, with_variables
from ...results.selection import require
from ...stats.independence import among, derived_from, groups_of, require_one_sample
from ...stats.intervals import nanmean, with_bounds
from ...stats.shares import auc_interval, auc_parts, placements, share_interval
from ..reporting.largest import tell_peak
from .contest import best, with_options
from .regimes import checked_tail

PREDICTORS = ("steadiness", "lead", "layers_held")
COVERAGES = np.arange(1, 11) / 10
BY_PREDICTOR = ("layer", "predictor")


def early_exit(run: xr.Dataset, *, tail: int | None = None) -> xr.Dataset:
    """What stopping at each layer, with the option that leads there, would give; and whether errors can be foreseen.

    Over `layer`: `accuracy`, `agreement` with the final choice, and the `saved_share` of the blocks. Each `predictor`
    uses only that layer and earlier ones, and never the gold answer:

    - ``lead``: how far the leading option is ahead of the next;
    - ``layers_held``: for how many layers it has led;
    - ``steadiness``: the least lead over the last `tail` layers, counted as negative where another option led.

    Over `layer`, `lead_auc` and so on are the chance that a right choice has more `confidence` than a wrong one.
    Over (layer, predictor, coverage), `risk` is the share of errors among that share of the most confident prompts; all
    that tie with the last are taken too, and `covered` is their true share. Where no prompt has an answer, an error
    is a choice that is not the final one.

    Args:
        run: A run of prompts with options. Others, and open answers, need ``keep="vocabulary"``.
        tail: See `stability`.

    Example:
        >>> exits = tlt.early_exit(run)
        >>> float(exits.agreement[-1])
        1.0
    """
    run = require(run)
    require_one_sample(run)
    tail = checked_tail(run.sizes["layer"], tail, 0)
    choice, lead, is_correct = _choices(run)
    is_answered = run["answer"].values[:, None] != ""
    variables: Variables = {
        "exit_correct": (("prompt", "layer"), np.where(is_answered, is_correct, np.nan)),
        "exit_agrees": (("prompt", "layer"), choice == choice[:, -1:]),
        "confidence": (("prompt", *BY_PREDICTOR), _confidence(choice, lead, tail)),
    }
    coords = {"prompt": run["prompt"].values, "layer": run["layer"].values, "predictor": objects(PREDICTORS)}
    result = with_variables(xr.Dataset(coords=coords, attrs=provenance("early_exit", run, tail=tail)), variables)
    return derived_from(run, result, exit_statistics)


def _choices(run: xr.Dataset) -> tuple[Array, Array, Array]:
    """Over (prompt, layer): what leads, by how much, and whether it is the answer."""
    is_open = Record(run).answers == "open"
    if "score" in run and not is_open:
        score = with_options(run)["score"].values
        choice = best(score, run["option_rank"].values)
        ascending = np.sort(np.nan_to_num(score, nan=-np.inf))
        lead = ascending[..., -1] - ascending[..., -2]
        is_answer = run["option"].values[choice] == run["answer"].values[:, None]
        return choice, lead, is_answer & (lead > 0)
    if run.sizes.get("rank", 0) < 2:
        raise TrajectoryError(
            'early_exit needs options, or the two top tokens of each layer. Trace with keep="vocabulary".'
        )
    log_p = np.log(run["top_probability"].values.clip(1e-38))
    return run["top_token_id"].values[..., 0], log_p[..., 0] - log_p[..., 1], run["margin"].values > 0


def _confidence(choice: Array, lead: Array, tail: int) -> Array:
    """Over (prompt, layer, predictor)."""
    confidence = np.empty((*choice.shape, len(PREDICTORS)))
    for layer in range(choice.shape[1]):
        was_same = choice[:, : layer + 1] == choice[:, layer, None]
        signed_lead = np.where(was_same, 1, -1) * lead[:, : layer + 1]
        layers_held = np.cumprod(was_same[:, ::-1], 1).sum(1)
        confidence[:, layer] = np.stack([signed_lead[:, -tail:].min(1), lead[:, layer], layers_held], 1)
    return confidence


def exit_statistics(result: xr.Dataset) -> xr.Dataset:
    result = result.drop_vars(with_intervals(f"{name}_auc" for name in PREDICTORS), errors="ignore")
    result = result.drop_dims("coverage", errors="ignore").assign_coords(coverage=COVERAGES)
    groups = groups_of(result)
    correct = result["exit_correct"].values
    agrees = result["exit_agrees"].values
    variables = with_bounds("accuracy", ("layer",), share_interval(correct, groups))
    variables |= with_bounds("agreement", ("layer",), share_interval(agrees, groups))
    variables["saved_share"] = (("layer",), 1 - (result["layer"].values + 1) / result.attrs["n_layers"])
    is_answered = ~np.isnan(correct[:, 0])
    rows = is_answered if is_answered.any() else ~is_answered
    is_right = correct == 1 if is_answered.any() else agrees
    confidence = result["confidence"].transpose("prompt", *BY_PREDICTOR).values[rows]
    is_right = is_right[rows]
    groups = among(groups, rows)
    auc = np.empty((3, *confidence.shape[1:]))
    risk = np.empty((*auc.shape, len(COVERAGES)))
    covered = np.empty(risk.shape[1:])
    n_taken = np.ceil(np.round(COVERAGES * len(confidence), 6)).astype(int)
    for layer, predictor in np.ndindex(confidence.shape[1:]):
        trust = confidence[:, layer, predictor]
        auc[:, layer, predictor] = _auc(trust, is_right[:, layer], groups)
        least = np.sort(trust)[::-1][n_taken - 1]
        is_taken = trust[:, None] >= least
        risk[:, layer, predictor] = share_interval(np.where(is_taken, ~is_right[:, layer, None], np.nan), groups)
        covered[layer, predictor] = is_taken.mean(0)
    variables |= with_bounds("risk", (*BY_PREDICTOR, "coverage"), risk)
    variables["covered"] = ((*BY_PREDICTOR, "coverage"), covered)
    for predictor, name in enumerate(result["predictor"].values):  # so that the table by layer has them
        variables |= with_bounds(f"{name}_auc", ("layer",), auc[..., predictor])
    return with_variables(result, variables)


def _auc(confidence: Array, is_right: Array, groups: Array | None) -> Array:
    placed = placements(confidence, is_right)
    units = np.arange(len(placed)) if groups is None else groups
    rarest = min(len(np.unique(units[members])) for members in (is_right, ~is_right))
    return auc_interval(nanmean(placed[is_right]), auc_parts(placed, is_right, groups), rarest)


EARLY_EXIT = Kind(
    "early_exit",
    method="The option that leads at a layer is taken as the choice, as if the model stopped there.",
    tell=tell_peak("accuracy", "The best accuracy", ".0%"),
    rows=("layer",),
    details=((*BY_PREDICTOR, "coverage"),),
    statistics=exit_statistics,
    over={"layer": ("exit_correct", "exit_agrees", "confidence"), "predictor": ("confidence",)},
)
