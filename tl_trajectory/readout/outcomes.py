"""From scores and token ids to a run's margins and decisions, in NumPy."""

import numpy as np
import xarray as xr
from transformers import PreTrainedTokenizerBase

from ..analysis.decisions.contest import SCORES, Contest, answer_index, final_margin, margin_variables, path_variables
from ..errors import TrajectoryError
from ..results.schema import Array, Variables, along_first_axis, by_label, objects
from .measures import LAYERS, PROMPTS


def token_texts(tokenizer: PreTrainedTokenizerBase, ids: Array) -> Array:
    distinct, inverse = np.unique(ids, return_inverse=True)
    return objects(tokenizer.decode([int(id)]) for id in distinct)[inverse].reshape(ids.shape)


def with_outcomes(
    measured: Variables, frame: xr.Dataset, tokenizer: PreTrainedTokenizerBase, all_answered: bool
) -> Variables:
    """The variables of some rows of a run, whose scores are still in each prompt's own order."""
    variables = dict(measured)
    if not (is_finite := np.isfinite(variables["final_lead"][1])).all():
        culprit = frame["prompt"].values[is_finite.argmin()]
        raise TrajectoryError(f"Prompt {culprit!r} has NaN or infinite logits. Check the model's head.")
    variables["final_token"] = (PROMPTS, token_texts(tokenizer, variables.pop("top_id")[1]))
    outcome = _top_token_outcome(variables, frame, tokenizer)
    if "score" in variables:
        has_options = frame["option_rank"].values.max(1) >= 0
        for name, (dims, values) in _option_outcome(variables, frame, tokenizer).items():
            chosen = along_first_axis(has_options, len(dims))
            outcome[name] = (dims, np.where(chosen, values, outcome[name][1]))
    lead = outcome.pop("lead")[1]
    outcome["tied"] = (PROMPTS, lead == 0)
    outcome["within_noise"] = (PROMPTS, lead < frame.attrs["noise"])
    if all_answered:
        outcome["correct"] = (PROMPTS, outcome["correct"][1].astype(bool))
    return outcome | variables


def _top_token_outcome(variables: Variables, frame: xr.Dataset, tokenizer: PreTrainedTokenizerBase) -> Variables:
    """Without options, the final top token is followed against all others, if the vocabulary was kept."""
    shape = (frame.sizes["prompt"], frame.sizes["layer"] + 1)
    path = np.full(shape, np.nan)
    competitor = np.full(shape, "", object)
    if "token_margin" in variables:
        path = variables.pop("token_margin")[1].astype(np.float64)
        competitor = token_texts(tokenizer, variables.pop("token_competitor")[1])
        dims, top_ids = variables["top_token_id"]
        variables["top_token"] = (dims, token_texts(tokenizer, top_ids))
    return path_variables(path[:, 1:], path[:, :1]) | {
        "competitor": (LAYERS, competitor[:, 1:]),
        "prediction": variables["final_token"],
        "correct": (PROMPTS, np.full(shape[0], np.nan)),
        "lead": variables["final_lead"],
    }


def _option_outcome(variables: Variables, frame: xr.Dataset, tokenizer: PreTrainedTokenizerBase) -> Variables:
    rank = frame["option_rank"].values
    labels = frame["option"].values
    answer = answer_index(frame)
    own_final = variables["score"][1][:, -1]
    for name in variables.keys() & set(SCORES):
        dims, values = variables[name]
        variables[name] = (dims, by_label(values, rank))
    score = variables["score"][1]
    contest = Contest(score, rank, answer)
    outcome = margin_variables(contest, score, variables["embedding_score"][1], labels)
    is_correct = outcome["margin"][1][:, -1] > 0
    prediction = labels[contest.choice]
    if "competitor_id" in variables:
        competitor_id = variables.pop("competitor_id")[1]
        variables["prediction_id"] = (PROMPTS, np.where(is_correct, -1, competitor_id[:, -1]))
        competitor = token_texts(tokenizer, competitor_id)
        outcome["competitor"] = (LAYERS, competitor)
        own_text = np.where(answer >= 0, frame["answer"].values, variables["final_token"][1])
        prediction = np.where(is_correct, own_text, competitor[:, -1])
        variables["option_mass"] = (PROMPTS, np.exp(variables["answer_log_probability"][1][:, -1]))
    elif "option_mass" not in variables:
        variables["option_mass"] = (PROMPTS, np.nansum(np.exp(own_final), -1))
    return outcome | {
        "prediction": (PROMPTS, prediction),
        "correct": (PROMPTS, np.where(answer >= 0, is_correct, np.nan)),
        "lead": (PROMPTS, final_margin(own_final, np.full(len(own_final), -1))),
    }
