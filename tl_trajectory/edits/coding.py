"""Running a dictionary on a model's activations."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode


class Dictionary(Protocol):
    """Takes activations over (token, d) to features, and back."""

    def encode(self, activations: Tensor, /) -> Tensor: ...

    def decode(self, features: Tensor, /) -> Tensor: ...


def _widened(value: Any) -> Any:
    narrow = (torch.bfloat16, torch.float16)
    if isinstance(value, torch.dtype) and value in narrow:
        return torch.float32
    return value.float() if isinstance(value, Tensor) and value.dtype in narrow else value


class _InFloat32(TorchFunctionMode):
    """Computes with 16-bit weights in float32. Unlike a copy of them, it keeps their gradients and is never stale."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Collection[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        named = {name: _widened(value) for name, value in (kwargs or {}).items()}
        return func(*map(_widened, args), **named)


@dataclass(frozen=True, eq=False)
class Coding:
    """A dictionary that takes activations over (..., d), on any device and in any dtype.

    Attributes:
        centers: Whether it was trained on activations with a mean of 0.
    """

    dictionary: Dictionary
    centers: bool

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Coding) and other.dictionary is self.dictionary and other.centers == self.centers

    def __hash__(self) -> int:
        return id(self.dictionary)

    def _rows(self, activation: Tensor) -> Tensor:
        dictionary = self.dictionary
        held = dictionary.state_dict() if isinstance(dictionary, nn.Module) else getattr(dictionary, "__dict__", {})
        weights = [own for own in held.values() if isinstance(own, Tensor) and own.is_floating_point()]
        rows = activation.flatten(0, -2)
        rows = rows.to(weights[0].device, _widened(weights[0].dtype)) if weights else rows.float()
        return rows - rows.mean(-1, keepdim=True) if self.centers else rows

    def encode(self, activation: Tensor) -> Tensor:
        rows = self._rows(activation)
        with _InFloat32():
            features = self.dictionary.encode(rows)
        return features.to_dense().unflatten(0, activation.shape[:-1])

    def _decode(self, activation: Tensor, features: Tensor) -> Tensor:
        self.encode(activation)  # a normalising dictionary takes its scale from this
        with _InFloat32():
            return self.dictionary.decode(features.flatten(0, -2)).unflatten(0, features.shape[:-1])

    def reconstruct(self, activation: Tensor, features: Tensor) -> Tensor:
        """What some features of this activation stand for, with what a skip connection carries past them."""
        decoded = self._decode(activation, features)
        skip = getattr(self.dictionary, "W_skip", None)
        return decoded if skip is None else decoded + linear(self._rows(activation), _widened(skip)).view_as(decoded)

    def change(self, activation: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """What is added where the features of this activation change."""
        return self._decode(activation, new) - self._decode(activation, old)
