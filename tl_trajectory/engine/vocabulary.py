"""The one pass over the whole vocabulary: top tokens, entropy and the KL baselines."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..models.head import Head
from .passes import Tensors

TOP = 5
LOGITS = 1 << 24  # the most that are held at once


def vocabulary_pass(
    head: Head,
    tokens: Tensor | None,
    embedding: Float[Tensor, "job 1 features"],
    features: Float[Tensor, "job layer features"],
    choice: Int[Tensor, " job"],
) -> Tensors:
    """Distributions are over `tokens` if given. `token_margin`, the lead of `choice`, starts at the embeddings."""
    features = torch.cat([embedding, features], 1)
    step = max(1, LOGITS // (features.shape[1] * len(head.weight)))
    parts = [_part(head, tokens, *part) for part in zip(features.split(step), choice.split(step), strict=True)]
    dims = ("prompt", "layer", "rank")
    return {name: (dims[: first.ndim], torch.cat([part[name] for part in parts])) for name, first in parts[0].items()}


def _part(head: Head, tokens: Tensor | None, features: Tensor, choice: Tensor) -> dict[str, Tensor]:
    logits = head.logits(features)
    chosen = choice[:, None, None].expand(-1, logits.shape[1], 1)
    rival = logits.scatter(-1, chosen, -torch.inf).max(-1)
    found = {"token_margin": logits.gather(-1, chosen)[..., 0] - rival.values, "token_rival": rival.indices}
    log_p = head.widen(logits[:, 1:] if tokens is None else logits[:, 1:, tokens]).log_softmax(-1)
    p, top = log_p.exp(), log_p.topk(min(TOP, log_p.shape[-1]))
    entropy = -(p * log_p).sum(-1)
    adjacent = (p[:, :-1] * (log_p[:, :-1] - log_p[:, 1:])).sum(-1)
    return found | {
        "top_token_id": (top.indices if tokens is None else tokens[top.indices]).int(),
        "top_probability": top.values.exp().float(),
        "entropy": entropy,
        "kl": torch.cat([torch.full_like(entropy[:, :1], torch.nan), adjacent], 1),
        "kl_to_last": (p * (log_p - log_p[:, -1:])).sum(-1),
    }
