"""Patches and skips, and the hook functions that carry them out in any layout."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import TrajectoryError
from ..models.hooks import Tap
from ..models.network import Network
from ..models.wiring import Wiring
from ..results.schema import Array


@dataclass(frozen=True, eq=False)
class Patch:
    """New values for some positions at some hook points.

    Attributes:
        slot: The edit's place in the list; earlier edits act first.
        key: Patches with equal keys do the same to the same tokens, so those can be shared.
        values: Over (hook point, position, ...), where one position serves for all; None for zeros.
        function: Instead of `values`, the user's hook function.
    """

    slot: int
    names: tuple[str, ...]
    positions: range
    key: Hashable
    heads: tuple[int, ...] | None = None
    values: Tensor | None = None
    function: Callable[..., Tensor | None] | None = None


# A patch, which of its positions (as offsets) lie in this batch, and their rows and columns there.
Placed = tuple[Patch, Array, Array, Array]


class OnDevice:
    """Tensors that are copied to each device once, however many layers use them."""

    def __init__(self, *tensors: Any) -> None:
        self.source = [torch.as_tensor(tensor) for tensor in tensors]
        self.copies: dict[torch.device, list[Tensor]] = {}

    def like(self, activation: Tensor) -> list[Tensor]:
        """The tensors, beside this activation."""
        if activation.device not in self.copies:
            self.copies[activation.device] = [tensor.to(activation.device) for tensor in self.source]
        return self.copies[activation.device]


def patch_taps(placed: Sequence[Placed]) -> list[Tap]:
    """For the patches of one edit, a hook at each of its points that serves the whole batch."""
    patch = placed[0][0]
    if patch.function is not None:
        return [Tap(patch.names[0], _calling(patch.function, [OnDevice(r, c) for _, _, r, c in placed]))]
    rows, columns = np.concatenate([item[2] for item in placed]), np.concatenate([item[3] for item in placed])
    parts = [_values_at(p.values, offsets) for p, offsets, _, _ in placed if p.values is not None]
    values = torch.cat(parts, 1) if parts else torch.zeros(len(patch.names))
    data = OnDevice(rows, columns, values, np.array(patch.heads or (), int))
    return [Tap(name, _writing(data, i)) for i, name in enumerate(patch.names)]


def _values_at(values: Tensor, offsets: Array) -> Tensor:
    return values.expand(-1, len(offsets), *values.shape[2:]) if values.shape[1] == 1 else values[:, offsets]


def _writing(data: OnDevice, index: int) -> Callable[..., Tensor]:
    def write(activation: Tensor, hook: Any) -> Tensor:
        rows, columns, values, heads = data.like(activation)
        edited, new = activation.clone(), values[index].to(activation.dtype)
        if len(heads):
            edited[rows[:, None], columns[:, None], heads] = new[:, heads] if new.ndim else new
        else:
            edited[rows, columns] = new
        return edited

    return write


def _calling(function: Callable[..., Tensor | None], places: Sequence[OnDevice]) -> Callable[..., Tensor]:
    def call(activation: Tensor, hook: Any) -> Tensor:
        edited = activation.clone()
        for place in places:  # one prompt at a time, so that the result cannot depend on the batch
            rows, columns = place.like(activation)
            part = edited[rows, columns][None]
            edited[rows, columns] = call_hook(function, part, hook)[0].to(edited.dtype)
        return edited

    return call


def call_hook(function: Callable[..., Tensor | None], activation: Tensor, hook: Any) -> Tensor:
    """The activation after a user's function, which may return a new one or work in place."""
    result = function(activation, hook=hook)
    if result is not None and not (isinstance(result, Tensor) and result.shape == activation.shape):
        raise TrajectoryError(
            f"The hook at {hook.name} got shape {tuple(activation.shape)}, but returned "
            f"{tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__}. "
            "Return that shape or None."
        )
    return activation if result is None else result


def skip_taps(net: Network, wiring: Wiring, layers: Iterable[int]) -> list[Tap]:
    """Hooks that make blocks pass their input on, and make their branches show that they wrote nothing."""
    held: dict[int, Tensor] = {}

    def taps(layer: int) -> list[Tap]:
        def hold(stream: Tensor, hook: Any) -> None:
            held[layer] = stream.clone()

        def restore(stream: Tensor, hook: Any) -> Tensor:
            return held.pop(layer).to(stream.device)

        return [
            Tap(net.hook(layer, wiring.sites["input"]), hold),
            *(Tap(net.hook(layer, wiring.sites[name]), _zero) for name in wiring.branches),
            Tap(net.hook(layer, wiring.sites["output"]), restore, first=True),
        ]

    return [tap for layer in layers for tap in taps(layer)]


def _zero(activation: Tensor, hook: Any) -> Tensor:
    return torch.zeros_like(activation)
