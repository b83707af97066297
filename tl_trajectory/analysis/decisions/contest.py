"""Margins, drift and boundary distance, from option scores."""

from collections.abc import Iterable

import numpy as np
import xarray as xr
from scipy.special import logsumexp

from ...errors import TrajectoryError, listing
from ...prompts.prompt import Prompt
from ...results.kind import Kind
from ...results.record import Record
from ...results.schema import OPEN_OPTIONS, Array, Result, Variables, answer_place
from ...results.selection import require

SCORES = ("score", "embedding_score", "stage_score")


def best(score: Array, rank: Array) -> Array:
    """The top option of ``score[prompt, ..., option]``; a tie goes to the prompt's first."""
    score = np.where(np.isnan(score), -np.inf, score)
    rank = np.where(rank < 0, rank.shape[1], rank)
    rank = np.expand_dims(rank, tuple(range(1, score.ndim - 1)))
    return np.where(score == score.max(-1, keepdims=True), rank, rank.shape[-1] + 1).argmin(-1)


def pick(score: Array, option: Array) -> Array:
    """The scores of one option, which is given over the leading dimensions of `score`."""
    index = option.reshape(option.shape + (1,) * (score.ndim - option.ndim))
    return np.take_along_axis(score, index, -1)[..., 0]


class Contest:
    """Who competes with whom, for scores over (prompt, layer, option).

    Attributes:
        target: The answer, or without one the final choice, over prompt.
        competitor: The option that the margin is taken against, over (prompt, layer).
    """

    def __init__(self, score: Array, rank: Array, answer: Array, rule: str = "strongest") -> None:
        self.rank = rank
        self.rule = rule
        self.choice = best(score[:, -1], rank)
        self.target = np.where(answer >= 0, answer, self.choice)
        self.competitor = best(self._others(score), rank)
        if rule == "final":
            self.competitor = np.broadcast_to(self.competitor[:, -1:], self.competitor.shape)

    @classmethod
    def of(cls, run: xr.Dataset, rule: str | None = None) -> "Contest":
        """The contest of a run, by default under the run's own competitor rule."""
        rule = rule or run.attrs["competitor"]
        return cls(run["score"].values, run["option_rank"].values, answer_index(run), rule)

    @classmethod
    def in_own_order(cls, score: Array, answer: Array) -> "Contest":
        """The contest of scores in each prompt's own order, with NaN after its last option."""
        return cls(score, np.where(np.isnan(score[:, -1]), -1, np.arange(score.shape[-1])), answer)

    def _others(self, score: Array) -> Array:
        is_target = np.arange(score.shape[-1]) == self.target[:, None, None]
        return np.where(is_target | np.isnan(score), -np.inf, score)

    def margin(self, score: Array, competitor: Array | None = None) -> Array:
        """The target's lead in any scores over (prompt, layer, option)."""
        score = score.astype(np.float64)
        if self.rule == "soft":
            return pick(score, self.target) - logsumexp(self._others(score), axis=-1)
        return pick(score, self.target) - pick(score, self.competitor if competitor is None else competitor)

    def own_margin(self, score: Array) -> Array:
        """The target's lead over the competitor that the rule picks from these very scores."""
        competitor = self.competitor[:, -1:] if self.rule == "final" else best(self._others(score), self.rank)
        return self.margin(score, competitor)


def margin_unit(result: Result) -> str:
    """The unit of a result's margins, and so of their drifts, terms and shifts."""
    if result.attrs.get("calibrate"):
        return "standard deviations"
    if length := result.attrs.get("normalize"):
        return f"nats per {length.removesuffix('s')}"
    return "nats" if Record(result).answers == "whole" else "logits"


def answer_places(prompts: Iterable[Prompt]) -> Array:
    """Each prompt's answer as a place among its own options; -1 where there is none."""
    return np.array([answer_place(prompt) for prompt in prompts], int)


def final_margin(score: Array, target: Array) -> Array:
    """The target's lead in scores over (prompt, option), in each prompt's own order."""
    return Contest.in_own_order(score[:, None], target).margin(score[:, None])[:, 0]


def _targets(result: xr.Dataset) -> Array:
    """What each prompt's margin follows; "" for its final choice."""
    targets: Array = result["followed" if Record(result).target else "answer"].values
    return targets


def has_target(run: xr.Dataset) -> Array:
    """Whether each prompt's margin follows something that was given, and not the model's own choice."""
    return _targets(run) != "" if "answer" in run else np.array(True)


def answer_index(result: xr.Dataset) -> Array:
    """Each prompt's answer, or other target, as an index into `option`; -1 where there is none."""
    if Record(result).answers == "open":
        return np.where(has_target(result), result.indexes["option"].get_loc(OPEN_OPTIONS[0]), -1)
    index = {label: i for i, label in enumerate(result["option"].values)} | {"": -1}
    if lost := set(_targets(result)) - index.keys():
        raise TrajectoryError(f"This run lacks the option {listing(lost)}. Select prompts, not options.")
    return np.array([index[answer] for answer in _targets(result)])


def path_variables(margin: Array, start: Array) -> Variables:
    """Margin, drift and boundary distance; `start` is the margin before block 0."""
    dims = ("prompt", "layer")
    return {
        "margin": (dims, margin),
        "drift": (dims, np.diff(margin, axis=1, prepend=start)),
        "boundary": (dims, np.abs(margin)),
    }


def margin_variables(contest: Contest, score: Array, embedding_score: Array, labels: Array) -> Variables:
    """The variables that depend on the competitor rule."""
    competitor = np.where((contest.rank >= 0).any(1, keepdims=True), labels[contest.competitor], "")
    path = path_variables(contest.margin(score), contest.own_margin(embedding_score[:, None]))
    return path | {"competitor": (("prompt", "layer"), competitor)}


def choice_leads(run: xr.Dataset) -> Array:
    """How far each prompt's final choice is ahead of the next option."""
    final = run["score"].values[:, -1:]
    no_answers = np.full(len(final), -1)
    return Contest(final, run["option_rank"].values, no_answers).margin(final)[:, 0]


def decision_variables(run: xr.Dataset, noise: Array | float) -> Variables:
    """The final choices that follow from a run's scores."""
    lead = choice_leads(run)
    choice = best(run["score"].values[:, -1], run["option_rank"].values)
    prediction = run["option"].values[choice]
    is_correct = (prediction == run["answer"].values) & (lead > 0)
    is_answered = run["answer"].values != ""
    return {
        "prediction": (("prompt",), prediction),
        "correct": (("prompt",), is_correct if is_answered.all() else np.where(is_answered, is_correct, np.nan)),
        "tied": (("prompt",), lead == 0),
        "within_noise": (("prompt",), lead < noise),
    }


def has_traced_margin(run: xr.Dataset) -> bool:
    """Whether the margin still follows what it was traced along."""
    return not (Record(run).target or run.attrs.get("calibrate"))


def require_traced_margin(run: xr.Dataset, what: str) -> None:
    """Refuse what was measured along the margin as it was traced, once `margins` has changed that."""
    if not has_traced_margin(run):
        raise TrajectoryError(f"{what} follows the margin as it was traced, not target= or calibrate=. Use that run.")


def with_options(run: xr.Dataset, *names: str) -> xr.Dataset:
    """A run in which every prompt has options."""
    run = require(run, "score", *names)
    if len(bare := run["prompt"].values[(run["option_rank"].values < 0).all(1)]):
        raise TrajectoryError(f"These prompts have no options: {listing(bare)}. Select the others with run.sel.")
    return run


def with_margins(run: xr.Dataset) -> xr.Dataset:
    """A run in which every prompt has a margin at every layer."""
    run = require(run, "margin")
    if len(bare := run["prompt"].values[np.isnan(run["margin"].values).any(1)]):
        raise TrajectoryError(
            f'These prompts have no margins: {listing(bare)}. Give them options, or trace with keep="vocabulary" '
            "to follow the top token."
        )
    return run


RUN = Kind(
    "run",
    title="Decisions by layer",
    method="The margin is read after every layer, as if the model stopped there.",
    evidence=("score", "final_lead", "new_id", "log_probability", "lead"),
    decided=("mean_logit", "entropy"),
)


def predictions_of(run: xr.Dataset, *others: xr.Dataset) -> Array:
    """For each row, a value that is equal where the prediction is, in this run and in the `others`."""
    texts: Array = run["prediction"].values
    if not all("prediction_id" in each for each in (run, *others)):
        return texts
    # Tokens that hold part of a character all print as �, so their ids decide.
    return texts + "/" + run["prediction_id"].values.astype(str).astype(object)
