"""Hiding tokens of padded rows from attention, without moving any position."""

from collections.abc import Iterable
from typing import Literal

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from .hooks import Tap
from .sites import Site

Masking = Literal["scores", "mask_and_positions", "mask"]


def masking_taps(scores: Iterable[Site], hidden: Bool[Tensor, "row position"]) -> list[Tap]:
    """Hooks by which, at these sites, no position outside the hidden ones attends to them."""
    blocked = hidden[:, None, None, :] & ~hidden[:, None, :, None]

    def hide(activation: Tensor, hook: object) -> Tensor:
        own_rows = blocked[: len(activation)].to(activation.device)
        return activation.masked_fill(own_rows, torch.finfo(activation.dtype).min)

    return [Tap(site.point, hide) for site in scores]


def masking_inputs(
    method: Masking | None, hidden: Bool[Tensor, "row position"], real: Int[Tensor, "row position"]
) -> dict[str, Tensor]:
    """The model's inputs that hide tokens in every block, where its scores cannot be edited."""
    inputs = {"attention_mask": real * ~hidden}
    if method == "mask_and_positions":
        inputs["position_ids"] = torch.arange(real.shape[1], device=real.device).expand_as(real)
    return inputs
