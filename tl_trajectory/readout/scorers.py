"""Scorers turn prompts into jobs, and streams into the scores of options. Every experiment uses one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..engine.jobs import Effects, Job
from ..errors import TrajectoryError
from ..models.lens import Lens, Streams
from ..models.option_tokens import option_words
from ..models.tokens import Encoded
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
        groups: The tokens of each option, where options are tokens.
    """

    answers: Answers

    def __init__(self, lens: Lens, prompts: Sequence[Prompt], groups: Mapping[str, list[int]]) -> None:
        self.lens = lens
        self.groups = groups
        self.has_options = any(labels_of(prompt) for prompt in prompts)
        self.width = max(2, *(len(prompt.options) for prompt in prompts))

    def parts(self, encoded: Sequence[Encoded], effects: Sequence[Effects]) -> list[Part]:
        """The passes of these prompts, whose rows count from 0."""
        parts = []
        for row, (tokens, its_effects) in enumerate(zip(encoded, effects, strict=True)):
            name = tokens.prompt.name
            jobs = [
                Job(answer.ids, (tokens.position, *answer.reads), its_effects, name, answer.steps)
                for answer in tokens.continuations
            ]
            jobs = jobs or [Job(tokens.ids, (tokens.position,), its_effects, name)]
            parts += [Part(row, number, tokens, job) for number, job in enumerate(jobs)]
        return parts

    @abstractmethod
    def score(
        self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, first: int = 0, details: bool = False
    ) -> Scores:
        """The scores of a batch, from streams over its distinct reads. `places` gives each part's own among those."""


class TokenScorer(Scorer):
    """An option's score is the largest logit of its group of tokens, at the decision position."""

    answers = "token"

    def score(
        self, parts: Sequence[Part], places: Sequence[Array], streams: Streams, first: int = 0, details: bool = False
    ) -> Scores:
        features = self.lens.features(streams, first)
        decisions = torch.as_tensor([of_part[0] for of_part in places], device=features.device)
        return {"score": self.table([part.encoded.prompt for part in parts]).scores(features[decisions])}

    def table(self, prompts: Sequence[Prompt]) -> "OptionTable":
        """The options of these prompts."""
        return OptionTable(self, prompts)


class OptionTable:
    """The options of one batch, in each prompt's own order, and the few rows of the unembedding that they need.

    Attributes:
        tokens: Each option's group, filled up with its first token, over (prompt, option, group).
        is_present: Whether a prompt has such an option.
    """

    def __init__(self, scorer: TokenScorer, prompts: Sequence[Prompt]) -> None:
        self.unembedding = scorer.lens.unembedding
        numbers: dict[tuple[str, ...], int] = {}
        which = [numbers.setdefault(option_words(prompt), len(numbers)) for prompt in prompts]
        size = max((len(scorer.groups[word]) for words in numbers for word in words), default=1)
        tokens = np.zeros((len(numbers), scorer.width, size), int)
        for row, words in zip(tokens, numbers, strict=True):
            for place, word in enumerate(words):
                group = scorer.groups[word]
                row[place] = group + group[:1] * (size - len(group))
        is_present = np.arange(scorer.width) < np.array([[len(words)] for words in numbers])
        distinct, index = np.unique(tokens, return_inverse=True)
        device = self.unembedding.weight.device
        self.tokens = torch.as_tensor(tokens[which], device=device)
        self.is_present = torch.as_tensor(is_present[which], device=device)
        self.index = torch.as_tensor(index.reshape(tokens.shape)[which], device=device)
        distinct_tokens = torch.as_tensor(distinct, device=device)
        self.rows = self.unembedding.rows(distinct_tokens)
        self.bias = self.unembedding.bias[distinct_tokens]

    def _logits(self, features: Float[Tensor, "prompt layer features"]) -> Float[Tensor, "prompt layer option group"]:
        """Before any soft cap."""
        logits = features @ self.rows.T + self.bias
        index = self.index.flatten(1)[:, None].expand(-1, features.shape[1], -1)
        return logits.gather(-1, index).unflatten(-1, self.index.shape[1:])

    def scores(self, features: Float[Tensor, "prompt layer features"]) -> Float[Tensor, "prompt layer option"]:
        """Each option's largest logit, rounded to float32; NaN where a prompt has no such option."""
        scores = self.unembedding.capped(self._logits(features).amax(-1)).float()
        return scores.masked_fill(~self.is_present[:, None], torch.nan)

    def lead(self, scores: Float[Tensor, "prompt layer option"], target: Array) -> Float[Tensor, "prompt layer"]:
        """The target's margin over the strongest other option."""
        places = torch.arange(scores.shape[-1], device=scores.device)
        is_target = places == torch.as_tensor(target, device=scores.device)[:, None]
        strongest = scores.masked_fill((is_target | ~self.is_present)[:, None], -torch.inf).amax(-1)
        return scores.masked_fill(~is_target[:, None], -torch.inf).amax(-1) - strongest

    def direction(self, features: Tensor, target: Array, competitor: Array) -> Float[Tensor, "prompt layer features"]:
        """The margin's direction: the difference of the rows of the two options' leading tokens."""
        leading = self._logits(features).argmax(-1)
        prompt = torch.arange(len(features), device=features.device)[:, None]
        layer = torch.arange(features.shape[1], device=features.device)

        def row(options: Array) -> Tensor:
            option = torch.as_tensor(options.copy(), device=features.device)
            return self.rows[self.index[prompt, option, leading[prompt, layer, option]]]

        return row(target[:, None]) - row(competitor)

    def mass(self, logits: Float[Tensor, "prompt vocabulary"]) -> Float[Tensor, " prompt"]:
        """The probability of all of a prompt's option tokens; NaN without options."""
        is_real = self.is_present[..., None].expand_as(self.tokens).flatten(1).to(logits.dtype)
        is_option = torch.zeros_like(logits).scatter_add_(1, self.tokens.flatten(1), is_real) > 0
        return (logits.softmax(-1) * is_option).sum(-1).masked_fill(~self.is_present[:, 0], torch.nan)
