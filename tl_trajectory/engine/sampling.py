"""Choosing each row's next token, on the device of its logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor
from torch.nn.functional import pad

COLDEST = 1e-30  # beyond these temperatures nothing changes, but float32 overflows
HOTTEST = 1e30


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen: at a temperature of 0 the likeliest, and otherwise by a draw.

    Attributes:
        top_p: Draws are from the fewest of the likeliest tokens that hold this much of the tempered probability.
        rounding: A draw has no lead if it would differ with that limit moved by so many logits.
    """

    temperature: float = 0
    top_p: float = 1
    seed: int = 0
    rounding: float = 0

    def choose(self, log_p: Tensor, streams: Sequence[np.random.Generator]) -> tuple[Tensor, Tensor]:
        """Each row's token, by its own random numbers, and the logits by which that came ahead of the next best."""
        if not self.temperature:
            return _best(log_p)
        temperature = min(max(self.temperature, COLDEST), HOTTEST)
        scores = (log_p - log_p.amax(-1, keepdim=True)) / temperature
        side = math.ceil(math.sqrt(log_p.shape[1]))
        drawn = np.array([stream.gumbel(size=(2, side)) for stream in streams], np.float32)
        noise = torch.as_tensor(drawn, device=log_p.device)
        tokens, leads = _draw(self._nucleus(scores, 0), noise)
        if self.rounding and self.top_p < 1:
            for widening in (-self.rounding / temperature, self.rounding / temperature):
                other_tokens, _ = _draw(self._nucleus(scores, widening), noise)
                leads = leads.masked_fill(other_tokens != tokens, 0)
        return tokens, leads * temperature

    def _nucleus(self, scores: Tensor, widening: float) -> Tensor:
        """Without the tokens beyond `top_p`. Any that tie with the last one stay, so that order cannot matter."""
        if self.top_p == 1:
            return scores
        ranked = scores.sort(descending=True).values
        is_short = ranked.softmax(-1).cumsum(-1)[:, :-1] < float(expit(logit(self.top_p) + widening))
        last = is_short.sum(-1, keepdim=True)
        first_left_out = (last + 1).clamp(max=scores.shape[1] - 1)
        limit = (ranked.gather(1, last) + ranked.gather(1, first_left_out)) / 2 - widening
        return scores.masked_fill(scores < limit.clamp(max=0), -math.inf)


GREEDY = Sampling()


def _draw(scores: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The largest score under Gumbel noise is a sample of the softmax, and rounding rarely changes which that is.

    First a block of tokens is drawn and then a token within it, so that few random numbers are needed.
    """
    side = noise.shape[-1]
    blocks = pad(scores, (0, side**2 - scores.shape[1]), value=-math.inf).unflatten(1, (side, side))
    block, lead_of_the_block = _best(blocks.logsumexp(-1) + noise[:, 0])
    within = blocks[torch.arange(len(blocks), device=blocks.device), block]
    place, lead_within = _best(within + noise[:, 1])
    return block * side + place, torch.minimum(lead_of_the_block, lead_within)


def _best(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The place of each row's largest score, and its lead."""
    largest, second = scores.topk(2).values.T
    return scores.argmax(-1), largest - second
