"""Option scores of a batch, from the few rows of the unembedding that they need."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from ..models.head import Head
from ..prompts.prompt import Prompt
from ..results.schema import Array


class OptionTable:
    """The options of one batch, in each prompt's own order, on the head's device.

    Attributes:
        tokens: Each option's group, filled up with its first token.
        answer: The answer's place; -1 where there is none.
    """

    def __init__(self, head: Head, groups: Mapping[str, list[int]], prompts: Sequence[Prompt]) -> None:
        self.head = head
        size = max((len(groups[option]) for prompt in prompts for option in prompt.options), default=1)
        width = max(2, *(len(prompt.options) for prompt in prompts))
        tokens = np.zeros((len(prompts), width, size), int)
        for row, prompt in zip(tokens, prompts, strict=True):
            for place, option in enumerate(prompt.options):
                row[place] = (groups[option] + groups[option][:1] * size)[:size]
        device = self.head.weight.device
        self.tokens: Int[Tensor, "job option group"] = torch.as_tensor(tokens, device=device)
        self.valid = torch.as_tensor(np.arange(width) < np.array([[len(p.options)] for p in prompts]), device=device)
        self.answer = torch.tensor([p.options.index(p.answer) if p.answer else -1 for p in prompts], device=device)
        self.rows = self.head.rows(self.tokens)

    def token_logits(self, features: Float[Tensor, "job layer features"]) -> Float[Tensor, "job layer option group"]:
        """The logits of every option token, before any soft cap."""
        return einsum(features, self.rows, "b l d, b o g d -> b l o g") + self.head.bias[self.tokens][:, None]

    def scores(self, features: Float[Tensor, "job layer features"]) -> Float[Tensor, "job layer option"]:
        """Each option's largest logit, rounded to float32; NaN where a prompt has no such option."""
        scores = self.head.capped(self.token_logits(features).amax(-1)).float()
        return scores.masked_fill(~self.valid[:, None], torch.nan)

    def contest(
        self, scores: Float[Tensor, "job layer option"]
    ) -> tuple[Int[Tensor, " job"], Int[Tensor, "job layer"]]:
        """The target, and its strongest competitor at each layer."""
        scores = scores.nan_to_num(-torch.inf, neginf=-torch.inf)
        target = torch.where(self.answer >= 0, self.answer, scores[:, -1].argmax(-1))
        is_target = torch.arange(scores.shape[-1], device=scores.device) == target[:, None, None]
        return target, scores.masked_fill(is_target, -torch.inf).argmax(-1)

    def direction(self, features: Tensor, target: Tensor, competitor: Tensor) -> Float[Tensor, "job layer features"]:
        """The margin's direction: the difference of the rows of the two options' leading tokens."""
        leading = self.token_logits(features).argmax(-1)
        job = torch.arange(len(target), device=target.device)[:, None]
        layer = torch.arange(leading.shape[1], device=target.device)
        first, second = (self.rows[job, o, leading[job, layer, o]] for o in (target[:, None], competitor))
        return first - second


def by_label(scores: Array, rank: Array) -> Array:
    """Scores in each prompt's own order, laid out along a result's `option` dimension."""
    index = rank.reshape(len(rank), *[1] * (scores.ndim - 2), -1).astype(int)
    return np.where(index >= 0, np.take_along_axis(scores, index.clip(0), -1), np.nan)
