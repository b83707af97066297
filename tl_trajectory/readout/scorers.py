"""Scorers turn prompts into jobs, and streams into the scores of options. Every experiment uses one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..engine.budget import Budget
from ..engine.jobs import Effects, Job
from ..errors import TrajectoryError
from ..lenses.lens import Lens, Streams
from ..models.text.option_tokens import Group
from ..models.text.tokens import Encoded
from ..prompts.prompt import Prompt
from ..results.schema import Array, labels_of

Answers = Literal["token", "whole", "open"]
# Over (part, layer, ...). "score" runs over each prompt's own options, and is NaN for those that a part does not score.
Scores = dict[str, Tensor]


class Part(NamedTuple):
    """One of the passes of a prompt. Its first read is the decision position.

    Attributes:
        row: Where its scores go.
        number: Which of the prompt's passes it is.
    """

    row: int
    number: int
    encoded: Encoded
    job: Job


def answers_of(prompts: Sequence[Prompt]) -> Answers:
    """How these prompts are scored, which must be in one way."""
    examples: dict[Answers, Prompt] = {}
    for prompt in prompts:
        examples.setdefault("token" if prompt.answer_kind == "none" else prompt.answer_kind, prompt)
    if len(examples) > 1:
        first, second, *_ = examples.values()
        raise TrajectoryError(
            f"{first.name} and {second.name} have different kinds of answer, {first.answer_kind} and "
            f"{second.answer_kind}, whose scores mean different things. Trace each kind on its own."
        )
    return next(iter(examples))


class Scorer(ABC):
    """One way to score answers.

    Attributes:
        width: The most options of any prompt, and at least 2.
    """

    answers: Answers

    def __init__(self, lens: Lens, prompts: Sequence[Prompt], budget: Budget) -> None:
        self.lens = lens
        self.budget = budget
        self.has_options = any(labels_of(prompt) for prompt in prompts)
        self.width = max(2, *(len(prompt.options) for prompt in prompts))

    def parts(self, encoded: Sequence[Encoded], effects: Sequence[Sequence[Effects]]) -> list[Part]:
        """The passes of these prompts, whose rows count from 0. A prompt has effects for each pass, or one for all."""
        parts = []
        for row, (tokens, by_pass) in enumerate(zip(encoded, effects, strict=True)):
            name = tokens.prompt.name
            jobs = [
                Job(answer.ids, (tokens.position, *answer.reads), own, name, answer.steps)
                for answer, own in zip(tokens.continuations, cycle(by_pass))
            ]
            jobs = jobs or [Job(tokens.ids, (tokens.position,), by_pass[0], name)]
            parts += [Part(row, number, tokens, job) for number, job in enumerate(jobs)]
        return parts

    def log_probabilities(
        self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, layer: int
    ) -> Float[Tensor, "part option"] | None:
        """Those of the options at one layer; None where the scores are those already."""
        return None

    @abstractmethod
    def score(
        self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, first: int = 0, details: bool = False
    ) -> Scores:
        """The scores of a batch, from streams over its distinct reads. `places` gives each part's own among those."""


class TokenScorer(Scorer):
    """At the decision position, a word scores the largest logit of its tokens, and a set their log-sum-exp.

    Attributes:
        groups: Gives the tokens of each option of a prompt.
    """

    answers = "token"

    def __init__(
        self, lens: Lens, prompts: Sequence[Prompt], budget: Budget, groups: Callable[[Prompt], tuple[Group, ...]]
    ) -> None:
        super().__init__(lens, prompts, budget)
        self.groups = groups

    def score(
        self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, first: int = 0, details: bool = False
    ) -> Scores:
        features = self.lens.features(streams, first)
        decisions = torch.as_tensor([of_part[0] for of_part in places], device=features.device)
        return {"score": OptionTable(self, [part.encoded for part in parts]).scores(features[decisions])}

    def log_probabilities(self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, layer: int) -> Tensor:
        decisions = torch.as_tensor([of_part[0] for of_part in places], device=streams.device)
        features = self.lens.features(streams[decisions], layer)
        normaliser = self.lens.unembedding.logits(features).logsumexp(-1)
        return OptionTable(self, [part.encoded for part in parts]).log_masses(features)[:, 0] - normaliser


class OptionTable:
    """The options of one batch, in each prompt's own order, and the few rows of the unembedding that they need.

    Attributes:
        tokens: Each option's group, filled up with its first token, over (prompt, option, group).
        is_filling: Whether a place among those only fills up.
        is_set: Whether a prompt's options are sets; None if none are.
        is_present: Whether a prompt has such an option.
    """

    def __init__(self, scorer: TokenScorer, encoded: Sequence[Encoded]) -> None:
        self.unembedding = scorer.lens.unembedding
        numbers: dict[tuple[Group, ...], int] = {}
        which = [numbers.setdefault(scorer.groups(own.prompt), len(numbers)) for own in encoded]
        size = max((len(group) for groups in numbers for group in groups), default=1)
        tokens = np.zeros((len(numbers), scorer.width, size), int)
        counts = np.zeros((len(numbers), scorer.width), int)
        for row, groups in enumerate(numbers):
            for place, group in enumerate(groups):
                tokens[row, place] = group + group[:1] * (size - len(group))
                counts[row, place] = len(group)
        distinct, index = np.unique(tokens, return_inverse=True)
        device = self.unembedding.weight.device
        self.tokens = torch.as_tensor(tokens[which], device=device)
        self.is_present = torch.as_tensor(counts[which] > 0, device=device)
        self.is_filling = torch.as_tensor(np.arange(size) >= counts[which, :, None].clip(1), device=device)
        is_set = [bool(own.prompt.word_sets) for own in encoded]
        self.is_set = torch.as_tensor(is_set, device=device)[:, None, None] if any(is_set) else None
        self.index = torch.as_tensor(index.reshape(tokens.shape)[which], device=device)
        distinct_tokens = torch.as_tensor(distinct, device=device)
        self.rows = self.unembedding.rows(distinct_tokens)
        self.bias = self.unembedding.bias[distinct_tokens]

    def _logits(self, features: Float[Tensor, "prompt layer features"]) -> Float[Tensor, "prompt layer option group"]:
        """Before any soft cap."""
        logits = features @ self.rows.T + self.bias
        index = self.index.flatten(1)[:, None].expand(-1, features.shape[1], -1)
        return logits.gather(-1, index).unflatten(-1, self.index.shape[1:])

    def _of_members(self, logits: Tensor) -> Tensor:
        """The logits as the model gives them, with each token of a group counted once."""
        return self.unembedding.capped(logits).masked_fill(self.is_filling[:, None], -torch.inf)

    def scores(self, features: Float[Tensor, "prompt layer features"]) -> Float[Tensor, "prompt layer option"]:
        """Each option's score, rounded to float32; NaN where a prompt has no such option."""
        logits = self._logits(features)
        scores = self.unembedding.capped(logits.amax(-1))
        if self.is_set is not None:
            scores = torch.where(self.is_set, self._of_members(logits).logsumexp(-1), scores)
        return scores.float().masked_fill(~self.is_present[:, None], torch.nan)

    def log_masses(self, features: Float[Tensor, "prompt layer features"]) -> Float[Tensor, "prompt layer option"]:
        """The log-sum-exp of each option's tokens; NaN where a prompt has no such option."""
        return self._of_members(self._logits(features)).logsumexp(-1).masked_fill(~self.is_present[:, None], torch.nan)

    def lead(self, scores: Float[Tensor, "prompt layer option"], target: Array) -> Float[Tensor, "prompt layer"]:
        """The target's margin over the strongest other option."""
        places = torch.arange(scores.shape[-1], device=scores.device)
        is_target = places == torch.as_tensor(target, device=scores.device)[:, None]
        strongest = scores.masked_fill((is_target | ~self.is_present)[:, None], -torch.inf).amax(-1)
        return scores.masked_fill(~is_target[:, None], -torch.inf).amax(-1) - strongest

    def direction(self, features: Tensor, target: Array, competitor: Array) -> Float[Tensor, "prompt layer features"]:
        """The margin's direction: the difference of the rows of the two options' leading tokens.

        A set has the mean of its tokens' rows, weighted by their probabilities, which is its score's gradient.
        """
        logits = self._logits(features)
        weights = torch.zeros_like(logits).scatter_(-1, logits.argmax(-1, keepdim=True), 1.0)
        if self.is_set is not None:
            weights = torch.where(self.is_set[..., None], self._of_members(logits).softmax(-1), weights)
        places = np.arange(logits.shape[2])
        signs = (places == target[:, None, None]).astype(int) - (places == competitor[..., None])
        signed = weights * torch.as_tensor(signs, device=weights.device)[..., None]
        index = self.index.flatten(1)[:, None].expand(-1, logits.shape[1], -1)
        by_token = weights.new_zeros(*logits.shape[:2], len(self.rows)).scatter_add_(-1, index, signed.flatten(2))
        return by_token @ self.rows

    def mass(self, logits: Float[Tensor, "prompt vocabulary"]) -> Float[Tensor, " prompt"]:
        """The probability of all of a prompt's option tokens; NaN without options."""
        is_real = self.is_present[..., None].expand_as(self.tokens).flatten(1).to(logits.dtype)
        is_option = torch.zeros_like(logits).scatter_add_(1, self.tokens.flatten(1), is_real) > 0
        return (logits.softmax(-1) * is_option).sum(-1).masked_fill(~self.is_present[:, 0], torch.nan)
