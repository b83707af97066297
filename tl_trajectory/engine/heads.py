"""Splitting a block's attention term by head, and by the span that each head attends to."""

from typing import Any

import numpy as np
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from ..edits.patches import OnDevice
from ..errors import TrajectoryError, warn
from ..models.attention import OutputMap, attention_module
from ..models.hooks import Tap
from .padded import PaddedBatch
from .passes import Captured, Tensors
from .session import Session

OUTSIDE, EDITED = "(other)", "(edit)"


class HeadSplit:
    """Reads pattern × value while the model runs, and turns it into terms of the margin.

    Attributes:
        component: The attention that reads the prompt; in an encoder-decoder, the cross-attention.
        spans: Every span, tokens outside all spans, and what edits changed in a head's output.
    """

    def __init__(self, session: Session) -> None:
        self.net, self.head = session.net, session.head
        session.wiring.require("heads", self.net)
        if bare := [prompt for prompt in session.prompts if not prompt.options]:
            raise TrajectoryError(f'{bare[0].name} has no options, so it has no margin for keep="heads" to split.')
        if len(session.plan.skipped) == self.net.n_layers:
            raise TrajectoryError('Every block is skipped, so keep="heads" has no heads to read.')
        if not getattr(session.tokenizer, "is_fast", False) and any(prompt.spans for prompt in session.prompts):
            warn(f"This tokenizer gives no offsets, so the split by span puts every token under {OUTSIDE}.")
        self.component = "cross_attention" if self.net.single_step else "attention"
        self.output_map = OutputMap(self.net, self.head, self.component)
        self.edited = bool(session.user_hooks or session.plan.inside)
        self.spans = [*dict.fromkeys(name for prompt in session.prompts for name in prompt.spans), OUTSIDE]
        self.spans += [EDITED] * self.edited

    def suffix(self, part: str) -> str:
        """A hook point of the attention module."""
        return f"{attention_module(self.net, self.component)}.hook_{part}"

    def taps(self, batch: PaddedBatch, store: dict[tuple[str, int], Tensor]) -> list[Tap]:
        """Hooks that keep, for each span, its attention mass and its share of each head's output."""
        owner = np.full(batch.ids.shape, self.spans.index(OUTSIDE))
        for row, job in zip(owner, batch.jobs, strict=True):
            for name, tokens in job.encoded.spans.items():
                row[tokens] = self.spans.index(name)
        membership, seen = OnDevice(np.eye(len(self.spans), dtype=np.float32)[owner]), dict[str, Tensor]()

        def tap(layer: int, part: str) -> Tap:
            def read(activation: Tensor, hook: Any) -> None:
                rows, columns = batch.reads.like(activation)
                seen[part] = (activation[rows, :, columns] if part == "pattern" else activation).float()
                if len(seen) == 2:  # models differ in which comes first
                    pattern, value = seen.pop("pattern"), seen.pop("v")
                    weights = einsum(pattern, membership.like(pattern)[0], "b h k, b k s -> b h s k")
                    value = value.repeat_interleave(pattern.shape[1] // value.shape[2], 2)
                    store["mass", layer] = weights.sum(-1)
                    store["z_by_span", layer] = einsum(weights, value, "b h s k, b k h d -> b h s d")

            return Tap(self.net.hook(layer, self.suffix(part)), read)

        return [tap(layer, part) for layer in range(self.net.n_layers) for part in ("pattern", "v")]

    def terms(self, direction: Float[Tensor, "job layer d"], captured: Captured) -> Tensors:
        """Each head's push along the margin's direction in the stream after attention."""
        z, layers = self.head.widen(captured["z"]), range(self.net.n_layers)
        pulled = torch.stack([self.output_map.pull_back(i, direction[:, i], z[:, i]) for i in layers], 1)
        by_head = (pulled * z).sum(-1)
        by_span = einsum(pulled, self.head.widen(captured["z_by_span"]), "b l h d, b l h s d -> b l h s")
        if self.edited:
            by_span[..., -1] = by_head - by_span.sum(-1)
        dims = ("prompt", "layer", "head", "span")
        return {
            "head_term": (dims[:3], by_head.float()),
            "head_span_term": (dims, by_span.float()),
            "attention_mass": (dims, captured["mass"]),
        }
