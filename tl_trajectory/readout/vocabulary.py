"""The measure over the whole vocabulary: top tokens, entropy and the KL baselines."""

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from ..engine.budget import Budget
from ..models.unembedding import Unembedding
from .measures import Decisions, Measure, Tensors

TOP = 5


class Distributions(Measure):
    """Distributions are over `tokens` if given.

    `token_margin`, the lead of the final top token over `token_competitor`, starts at the embeddings.
    """

    def __init__(self, tokens: Tensor | None, n_top: int, budget: Budget) -> None:
        self.budget = budget
        self.tokens = tokens
        self.n_top = n_top
        self.size = 14 * n_top

    def measure(self, decisions: Decisions) -> Tensors:
        unembedding = decisions.lens.unembedding
        embedding = decisions.lens.features(decisions.captured.stack("embedding"), -1)
        features = torch.cat([embedding, decisions.features], 1)
        choice = decisions.final_logits.argmax(-1)
        step = self.budget.at_once(features.shape[1] * len(unembedding.weight))
        parts = zip(features.split(step), choice.split(step), strict=True)
        chunks = [self._chunk(unembedding, *part) for part in parts]
        dims = ("prompt", "layer", "rank")
        joined = {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
        return {name: (dims[: values.ndim], values) for name, values in joined.items()}

    def _chunk(
        self, unembedding: Unembedding, features: Float[Tensor, "prompt layer features"], choice: Int[Tensor, " prompt"]
    ) -> dict[str, Tensor]:
        logits = unembedding.logits(features)
        lead, competitor = token_lead(logits, choice)
        kept = logits[:, 1:] if self.tokens is None else logits[:, 1:, self.tokens]
        log_p = unembedding.widen(kept).log_softmax(-1)
        p = log_p.exp()
        top = log_p.topk(min(self.n_top, log_p.shape[-1]))
        adjacent = (p[:, :-1] * (log_p[:, :-1] - log_p[:, 1:])).sum(-1)
        return {
            "token_margin": lead,
            "token_competitor": competitor,
            "top_token_id": (top.indices if self.tokens is None else self.tokens[top.indices]).int(),
            "top_probability": top.values.exp().float(),
            "entropy": -(p * log_p).sum(-1),
            "kl": pad(adjacent, (1, 0), value=torch.nan),
            "kl_to_last": (p * (log_p - log_p[:, -1:])).sum(-1),
        }


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) along the last axis, in nats."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def token_lead(
    logits: Float[Tensor, "prompt layer vocabulary"], token: Int[Tensor, " prompt"]
) -> tuple[Tensor, Tensor]:
    """A token's margin against the whole vocabulary, and the best other token."""
    index = token[:, None, None].expand(-1, logits.shape[1], 1)
    competitor = logits.scatter(-1, index, -torch.inf).max(-1)
    return logits.gather(-1, index)[..., 0] - competitor.values, competitor.indices
