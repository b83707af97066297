"""The model's own way from the stream to the logits, applied without firing a hook."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import linear
from transformers.activations import ACT2FN

from .kernels import fastest_linear
from .network import Network, tensors
from .wiring.hooks import paused, unwrapped

CHUNK = 1 << 22  # numbers of the unembedding that are widened at a time


def wide_dtype(device: torch.device) -> torch.dtype:
    """The precision of readouts."""
    return torch.float32 if device.type == "mps" else torch.float64


@dataclass(frozen=True)
class Norm:
    """A layer norm or an RMS norm, in wide precision: ``gain · centered / scale + shift``."""

    gain: Tensor
    shift: Tensor
    eps: float
    centers: bool

    @classmethod
    def of(cls, module: Any, width: int, device: torch.device, dtype: torch.dtype) -> "Norm":
        """Read a module's parameters, and find by trial whether it centres and whether its gain is 1 + w."""
        module = unwrapped(module)
        wide = wide_dtype(device)
        weight, bias = tensors(module, "w", "b") if hasattr(module, "w") else tensors(module, "weight", "bias")
        gain = torch.ones(width, device=device, dtype=wide) if weight is None else weight.to(device, wide)
        shift = torch.zeros_like(gain) if bias is None else bias.to(device, wide)
        eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", 1e-5)
        probe = torch.linspace(0, 2, width, device=device if weight is None else weight.device, dtype=dtype)[None, None]
        with paused(module.modules()), torch.no_grad():
            wanted = module(probe).to(device, wide)
        forms = [cls(gain + offset, shift, eps, centers) for offset in (0, 1) for centers in (True, False)]
        errors = torch.stack([(form(probe.to(device, wide)) - wanted).norm() for form in forms])
        return forms[int(errors.argmin())]

    def centered(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centers else x

    def scale(self, x: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch 1"]:
        """What the norm divides by."""
        return (self.centered(x).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def __call__(self, x: Float[Tensor, "*batch d"], scale_of: Tensor | None = None) -> Float[Tensor, "*batch d"]:
        return self.centered(x) / self.scale(x if scale_of is None else scale_of) * self.gain + self.shift

    def pull_back(
        self, direction: Float[Tensor, "*batch d"], x: Float[Tensor, "*batch d"]
    ) -> Float[Tensor, "*batch d"]:
        """The input direction that moves the output along `direction`, with the scale of `x` held fixed."""
        return self.centered(direction * self.gain) / self.scale(x)


@dataclass(frozen=True)
class Unembedding:
    """``logits = cap(scale · W · features(stream) + bias)``.

    Attributes:
        transform: The dense layer and activation that open a masked language model's head.
        projection: A linear map between the norm and W, as in OPT-350m.
        room: How many numbers the work may hold on the device.
    """

    weight: Float[Tensor, "vocabulary features"]
    bias: Float[Tensor, " vocabulary"]
    scale: float
    cap: float | None
    norm: Norm | None
    transform: Callable[[Tensor], Tensor] | None
    projection: Tensor | None
    room: int = 0

    @classmethod
    def of(cls, net: Network) -> "Unembedding":
        """The unembedding as the model's weights now are."""
        model = net.model
        unembed = unwrapped(model.unembed)
        if net.is_bridge:
            weight, bias = tensors(unembed, "weight", "bias")
        else:
            weight = unembed.W_U.detach().T
            bias = unembed.b_U.detach()
        device = weight.device
        wide = wide_dtype(device)
        scale = model.adapter.output_logits_scale() if net.is_bridge else 1.0
        bias = torch.zeros(len(weight), device=device, dtype=wide) if bias is None else bias.to(device, wide) * scale
        if getattr(net.config, "scale_decoder_outputs", False):
            scale *= net.config.d_model**-0.5
        parts = dict(model.named_children())
        transform = projection = norm = None
        if "mlm_head" in parts:
            dense = [tensor.to(device, wide) for tensor in tensors(unwrapped(parts["mlm_head"]), "weight", "bias")]
            activation = ACT2FN[getattr(net.config, "hidden_act", "gelu")]

            def transform(x: Tensor) -> Any:
                return activation(linear(x, *dense))

        if "project_out" in parts:
            projection = tensors(unwrapped(parts["project_out"]), "weight")[0].to(device, wide)
        if (final := parts.get(f"{net.prefix}ln_final")) is not None:
            norm = Norm.of(final, (weight if projection is None else projection).shape[1], device, net.dtype)
        cap = model.cfg.output_logits_soft_cap
        return cls(weight, bias, scale, cap if cap and cap > 0 else None, norm, transform, projection)

    def widen(self, x: Tensor) -> Tensor:
        """Move a tensor to the readout's device and precision."""
        return x.to(self.bias.device, self.bias.dtype)

    def features(
        self, stream: Float[Tensor, "*batch d"], scale_of: Tensor | None = None
    ) -> Float[Tensor, "*batch features"]:
        """What W multiplies. With `scale_of`, the norm divides by the scale of that stream."""
        x = self.widen(stream)
        x = self.transform(x) if self.transform else x
        x = self.norm(x, scale_of) if self.norm else x
        return x if self.projection is None else x @ self.projection.T

    def pull_back(
        self, direction: Float[Tensor, "*batch features"], stream: Float[Tensor, "*batch d"]
    ) -> Float[Tensor, "*batch d"]:
        """Carry a direction in feature space back to the stream, holding the norm's scale at `stream`."""
        direction = direction if self.projection is None else direction @ self.projection
        return self.norm.pull_back(direction, self.widen(stream)) if self.norm else direction

    def rows(self, tokens: Int[Tensor, "*batch"] | slice) -> Float[Tensor, "*batch features"]:
        """Some rows of the scaled W."""
        return self.widen(self.weight[tokens]) * self.scale

    def capped(self, logits: Tensor) -> Tensor:
        """Apply the model's soft cap, if it has one."""
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def _step(self, on_cpu: int) -> int:
        """How many rows of W are taken at a time. On a CPU they are few enough to stay in its cache."""
        return on_cpu if self.weight.device.type == "cpu" else max(1, 16 * CHUNK // self.weight.shape[1])

    def chunks(self, tokens: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """The scaled W and the bias in wide precision, a few rows at a time."""
        step = self._step(on_cpu=max(1, CHUNK // 8 // self.weight.shape[1]))
        whole = [slice(start, start + step) for start in range(0, len(self.weight), step)]
        for part in whole if tokens is None else tokens.split(step):
            yield self.rows(part), self.bias[part]

    def rates(self, directions: Float[Tensor, "row d"]) -> Float[Tensor, "row vocabulary"]:
        """What each direction in the last stream adds to the centred logits, at a norm of scale 1, on the CPU."""
        directions = self.widen(directions)
        if self.transform:  # such a head is not linear, so the direction is read as a stream
            directions = self.features(directions)
        elif self.norm:
            directions = self.norm.centered(directions) * self.norm.gain
        directions = directions if self.projection is None else directions @ self.projection.T
        rates = torch.cat([directions @ rows.T for rows, _ in self.chunks()], 1)
        return (rates - rates.mean(1, keepdim=True)).float().cpu()

    @cached_property
    def _matrix(self) -> Tensor:
        """W in float32 or better, unless the copy would take over half of the room. Then slices are cast in turn."""
        has_room = 4 * self.weight.numel() <= self.room
        return self.weight.to(torch.promote_types(self.weight.dtype, torch.float32)) if has_room else self.weight

    def logit_slices(self, features: Float[Tensor, "row features"], width: int = 0) -> Iterator[tuple[int, Tensor]]:
        """The logits of some tokens at a time, in float32 or better, each with its first token."""
        width = width or self._step(on_cpu=1024)
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        scaled = (features * self.scale).to(dtype)
        bias = self.bias.to(dtype)
        product = fastest_linear(scaled)
        for first in range(0, len(self.weight), width):
            tokens = slice(first, first + width)
            yield first, self.capped(product(scaled, self._matrix[tokens].to(dtype), bias[tokens]))

    def logits(self, features: Float[Tensor, "*batch features"]) -> Float[Tensor, "*batch vocabulary"]:
        """Logits over the whole vocabulary, in float32 or better."""
        is_cast = self._matrix.itemsize < 4
        width = self._step(on_cpu=max(1, CHUNK // self.weight.shape[1])) if is_cast else len(self.weight)
        slices = [logits for _, logits in self.logit_slices(features.flatten(0, -2), width)]
        return (torch.cat(slices, -1) if is_cast else slices[0]).unflatten(0, features.shape[:-1])
