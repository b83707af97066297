"""`margins`: the same run under another competitor, target, length normalisation or calibration."""

from typing import Literal

import numpy as np
import xarray as xr

from ...errors import TrajectoryError, check_choice, check_flags, is_integer, listing
from ...results.record import Record
from ...results.schema import Array, objects, with_variables
from ...results.setups import require_one_setup, with_setup
from ...stats.groups import field_values
from ...stats.intervals import nanmean
from ..causal.order_control import averaged_run
from .contest import SCORES, Contest, decision_variables, margin_variables, with_options

Normalize = Literal["characters", "tokens"]
FEWEST_TO_CALIBRATE = 4


def margins(
    run: xr.Dataset,
    competitor: Literal["strongest", "final", "soft"] = "strongest",
    *,
    target: Literal["answer", "prediction"] | str | xr.DataArray | None = None,
    normalize: Normalize | None = None,
    calibrate: bool = False,
) -> xr.Dataset:
    """The same run with `margin`, `drift`, `boundary` and `competitor` under another rule.

    Every analysis of the returned run follows that rule. `correct` and `prediction` change only with `normalize`
    and `calibrate`.

    Args:
        run: A run of prompts with options. Or the result of `order_control`, which gives the run of each option
            text's score averaged over all rotations, in which no label is favoured.
        competitor: ``"strongest"`` is the best other option at each layer, ``"final"`` the one
            that is best at the last layer, and ``"soft"`` the log-sum-exp of all others.
        target: What the margin follows in place of the ``"answer"``: the ``"prediction"``, one option for all, or a
            metadata field that holds a label, a choice's text or an index from 0. It is stored as `followed`, and
            regimes are named for it, as in ``stable_B_leads``.
        normalize: Divides the score of each whole choice by its length. ``"characters"`` gives lm-eval's `acc_norm`.
        calibrate: Removes each label's mean score over the run's prompts at each layer, and divides by that layer's
            standard deviation, which is then the margins' unit. The answers should be spread evenly over the labels.

    Example:
        >>> soft = tlt.margins(run, "soft")
        >>> bool((soft.margin <= run.margin).all())
        True
        >>> toward_b = tlt.margins(run, target="B")
    """
    check_choice("competitor", competitor, ("strongest", "final", "soft"))
    check_choice("normalize", normalize, (None, "characters", "tokens"))
    check_flags(calibrate=calibrate)
    is_order_control = isinstance(run, xr.Dataset) and run.attrs.get("kind") == "order_control"
    run = with_options(averaged_run(run) if is_order_control else run)
    if Record(run).answers == "open":
        if competitor != "strongest" or target is not None or normalize or calibrate:
            raise TrajectoryError(
                "An open answer keeps only its own logit and the best other, so it has no other margin."
            )
        return run
    if normalize:
        run = _normalized(run, normalize)
    if calibrate:
        run = _calibrated(run)
    if target is not None:
        run = _following(run, target)
    contest = Contest.of(run, competitor)
    variables = margin_variables(contest, run["score"].values, run["embedding_score"].values, run["option"].values)
    rescored = with_variables(run, variables).assign_attrs(competitor=competitor)
    return with_setup(rescored, run)


def _normalized(run: xr.Dataset, normalize: Normalize) -> xr.Dataset:
    if Record(run).answers != "whole":
        raise TrajectoryError("normalize= is for whole answers, as of Prompt.cloze. These options are one token each.")
    if run.attrs.get("calibrate"):
        raise TrajectoryError("These scores are calibrated already. Pass normalize= and calibrate= in one call.")
    earlier = run[f"choice_{run.attrs['normalize']}"] if "normalize" in run.attrs else 1
    factor = earlier / run[f"choice_{normalize}"].clip(min=1)
    run = run.assign({name: run[name] * factor for name in SCORES if name in run}).assign_attrs(normalize=normalize)
    shortest = run[f"choice_{normalize}"].where(run["option_rank"] >= 0).min("option").values
    return with_variables(run, decision_variables(run, run.attrs["noise"] / shortest))


def _calibrated(run: xr.Dataset) -> xr.Dataset:
    """Every point within a block is calibrated on its own, so that the terms still add up to the drift."""
    require_one_setup(run)
    n_prompts = (run["option_rank"].values >= 0).sum(0)
    if len(rare := run["option"].values[(n_prompts > 0) & (n_prompts < FEWEST_TO_CALIBRATE)]):
        raise TrajectoryError(
            f"Calibration estimates each label's prior, but fewer than {FEWEST_TO_CALIBRATE} prompts have the option "
            f"{listing(rare)}. Trace more prompts, or select those without it."
        )
    deviations = {}
    stored = [name for name in SCORES if name in run]
    for name in stored:
        score = run[name].values.astype(float)
        centered = score - nanmean(score, -1)[..., None]
        centered -= nanmean(centered)
        deviation = np.sqrt(nanmean(nanmean(centered**2), -1))[..., None]
        # Where all prompts agree, as in the embedding of a shared last token, only rounding is left.
        rounding = max(run.attrs["noise"], 1e-6 * np.nan_to_num(np.abs(score)).max())
        deviations[name] = np.where(deviation > rounding, deviation, np.inf)
        run = run.assign({name: run[name].copy(data=centered / deviations[name])})
    noise = run.attrs["noise"] / deviations["score"][-1, 0]
    return with_variables(run, decision_variables(run, noise)).assign_attrs(calibrate=1)


def _following(run: xr.Dataset, target: str | xr.DataArray) -> xr.Dataset:
    if not isinstance(target, str | xr.DataArray):
        raise TrajectoryError(
            f"target={target!r} must be an option's label, a metadata field, or an array over prompt."
        )
    name = target if isinstance(target, str) else str(target.name or "labelling")
    is_option = isinstance(target, str) and target in run.indexes["option"]
    if is_option and target in Record(run).metadata:
        raise TrajectoryError(
            f"{target!r} is both an option and a metadata field. For the field, pass run[{target!r}]."
        )
    if isinstance(target, str) and target == "answer":
        plain = run.drop_vars("followed", errors="ignore") if Record(run).target else run.copy()
        plain.attrs = {key: value for key, value in run.attrs.items() if key != "target"}
        return plain
    if "followed" in run and not Record(run).target:
        raise TrajectoryError("This run has a metadata field named 'followed', which target= would replace. Rename it.")
    if isinstance(target, str) and target == "prediction":
        labels = objects([""] * run.sizes["prompt"])
    elif is_option:
        labels = _labels(run, objects([target] * run.sizes["prompt"]), name)
    else:
        labels = _labels(run, field_values(run, target), name)
    return with_variables(run, {"followed": (("prompt",), labels)}).assign_attrs(target=name)


def _labels(run: xr.Dataset, values: Array, name: str) -> Array:
    """The option that each prompt's value stands for."""
    options = run["option"].values
    rank = run["option_rank"].values
    texts = run["choice_text"].values if "choice_text" in run else np.broadcast_to(options, rank.shape)
    labels = []
    for id, value, own_rank, own_texts in zip(run["prompt"].values, values, rank, texts, strict=True):
        is_match = (options == str(value)) | (own_texts == str(value))
        if is_integer(value):
            is_match |= own_rank == value
        matches = options[is_match & (own_rank >= 0)]
        if len(matches) != 1:
            raise TrajectoryError(
                f"target={name!r} is {value!r} for prompt {id!r}, which must stand for exactly one of its options, "
                f"{listing(options[own_rank >= 0])}. Give labels, or select the other prompts."
            )
        labels.append(matches[0])
    return objects(labels)
