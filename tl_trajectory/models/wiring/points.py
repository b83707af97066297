"""What a hook point holds, and whether the model uses a change there, found by running it."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ..network import Network
from .capabilities import probe_ids
from .hooks import Tap, evaluating, paused

N_ROWS = 2
# Primes, so that no other axis, such as that of the heads, passes for the positions.
N_TRACED = 11
N_UNTRACED = 13  # the tokens of an encoder-decoder's other stack


class PointTrial(NamedTuple):
    """What two short passes show of a hook point. One that does not fire in them has neither property.

    Attributes:
        other_axes: Its axes in words, if they do not begin with the rows and the traced positions; else "".
        discards_edits: Whether the logits stay just as they are when its activation is spoilt.
    """

    other_axes: str
    discards_edits: bool


def try_point(net: Network, name: str) -> PointTrial:
    """Run a batch as it is, and again with the activation at this point spoilt."""
    length = min(N_TRACED, net.context or N_TRACED)
    ids = probe_ids(net, N_ROWS * length).view(N_ROWS, -1).to(net.device)
    inputs = {}
    if net.kind == "encoder_decoder":
        untraced = probe_ids(net, N_ROWS * N_UNTRACED).view(N_ROWS, -1).to(net.device)
        ids, inputs["decoder_input_ids"] = (untraced, ids) if net.single_step else (ids, untraced)
    shapes: list[torch.Size] = []
    were_spoilt: list[bool] = []

    def spoil(activation: Tensor, hook: object) -> Tensor:
        # Integers may be indices, so they only change places.
        spoilt = activation * torch.nan if activation.is_floating_point() else activation.roll(1)
        shapes.append(activation.shape)
        were_spoilt.append(not spoilt.equal(activation))
        return spoilt

    with paused(net.modules), evaluating(net.modules), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the bridge warns of some edits that it discards
        plain = net.forward(ids, [Tap(name, lambda activation, hook: None)], last_only=False, **inputs)
        changed = net.forward(ids, [Tap(name, spoil)], last_only=False, **inputs)
    assert plain is not None and changed is not None
    others = [_in_words(shape, length) for shape in shapes if shape[:2] != (N_ROWS, length)]
    return PointTrial(others[0] if others else "", any(were_spoilt) and changed.equal(plain))


def _in_words(shape: torch.Size, length: int) -> str:
    words = {length: "position", N_UNTRACED: "position of the other stack"}
    first_words = words | {N_ROWS: "batch", N_ROWS * length: "batch × position"}
    axes = [(words if axis else first_words).get(size, str(size)) for axis, size in enumerate(shape)]
    return f"({', '.join(axes)})"
