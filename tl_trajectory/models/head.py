"""The model's own head, applied to a stream from any layer without firing a hook."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import linear
from transformers.activations import ACT2FN

from ..errors import TrajectoryError, warn
from .hooks import paused
from .network import Network

CHUNK = 1 << 22  # numbers of the unembedding that are widened at a time


def wide_dtype(device: torch.device) -> torch.dtype:
    """The precision of readouts."""
    return torch.float32 if device.type == "mps" else torch.float64


def unwrapped(module: Any) -> Any:
    """The Hugging Face module inside a bridge component; any other module as it is."""
    return getattr(module, "original_component", module)


def tensors(module: Any, *names: str) -> list[Any]:
    """A module's tensors by name, fetched if they are offloaded; None for those that it lacks."""
    with align_module_device(module):
        found = [getattr(module, name, None) for name in names]
        return [tensor.detach() if isinstance(tensor, Tensor) else None for tensor in found]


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
        module, wide = unwrapped(module), wide_dtype(device)
        weight, w, bias, b = tensors(module, "weight", "w", "bias", "b")
        weight, bias = weight if w is None else w, bias if b is None else b
        gain = torch.ones(width, device=device, dtype=wide) if weight is None else weight.to(device, wide)
        shift = torch.zeros_like(gain) if bias is None else bias.to(device, wide)
        eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", 1e-5)
        probe = torch.linspace(0, 2, width, device=device if weight is None else weight.device, dtype=dtype)[None, None]
        with paused(module.modules()), torch.no_grad():
            wanted = module(probe).to(device, wide)
        forms = [cls(gain + offset, shift, eps, centers) for offset in (0, 1) for centers in (True, False)]
        return min(forms, key=lambda form: float((form(probe.to(device, wide)) - wanted).norm()))

    def _centered(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centers else x

    def scale(self, x: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch 1"]:
        """What the norm divides by."""
        return (self._centered(x).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def __call__(self, x: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch d"]:
        return self._centered(x) / self.scale(x) * self.gain + self.shift

    def pull_back(
        self, direction: Float[Tensor, "*batch d"], x: Float[Tensor, "*batch d"]
    ) -> Float[Tensor, "*batch d"]:
        """The input direction that moves the output along `direction`, with the scale of `x` held fixed."""
        return self._centered(direction * self.gain) / self.scale(x)


@dataclass(frozen=True)
class Head:
    """``logits = cap(scale · W · features(stream) + bias)``.

    Attributes:
        transform: The dense layer and activation that open a masked language model's head.
        projection: A linear map between the norm and W, as in OPT-350m.
        translators: A tuned lens: weights and biases for the input of each block.
    """

    weight: Float[Tensor, "vocabulary features"]
    bias: Float[Tensor, " vocabulary"]
    scale: float
    cap: float | None
    norm: Norm | None
    transform: Callable[[Tensor], Tensor] | None
    projection: Tensor | None
    translators: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, net: Network) -> "Head":
        """The head as the model's weights now are."""
        model, unembed = net.model, unwrapped(net.model.unembed)
        if net.is_bridge:
            weight, bias = tensors(unembed, "weight", "bias")
        else:
            weight, bias = unembed.W_U.detach().T, unembed.b_U.detach()
        device, wide = weight.device, wide_dtype(weight.device)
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

    def with_lens(self, lens: str | Path, net: Network) -> "Head":
        """This head under ``"norm"``, ``"raw"`` or the tuned lens in a folder."""
        if lens == "norm":
            return self
        if net.weight_processing != "none":
            raise TrajectoryError(
                f"lens={lens!r} needs the published weights, but this model's are folded or centred. "
                "Load it with tlt.load_model."
            )
        if lens == "raw":  # a masked language model has no final norm: the one in its head stays
            return self if self.transform else replace(self, norm=None)
        weights, biases = (self.widen(tensor) for tensor in _read_tuned_lens(Path(lens), net))
        return replace(self, translators=(weights, biases))

    def widen(self, x: Tensor) -> Tensor:
        """Move a tensor to the head's device and precision."""
        return x.to(self.bias.device, self.bias.dtype)

    def features(self, stream: Float[Tensor, "batch layer d"], first: int = 0) -> Float[Tensor, "batch layer features"]:
        """What W multiplies. The streams are outputs of blocks from `first` on; -1 is the embeddings."""
        x = self.translate(self.widen(stream), first)
        x = self.transform(x) if self.transform else x
        x = self.norm(x) if self.norm else x
        return x if self.projection is None else x @ self.projection.T

    def translate(self, x: Float[Tensor, "batch layer d"], first: int) -> Float[Tensor, "batch layer d"]:
        """Apply the tuned lens, if there is one."""
        if self.translators is None:
            return x
        weights, biases = (part[first + 1 : first + 1 + x.shape[1]] for part in self.translators)
        return x + einsum(x, weights, "b l i, l o i -> b l o") + biases

    def pull_back(
        self, direction: Float[Tensor, "batch layer features"], stream: Float[Tensor, "batch layer d"], first: int = 0
    ) -> Float[Tensor, "batch layer d"]:
        """Carry a direction in feature space back to the stream, holding the norm's scale at `stream`."""
        direction = direction if self.projection is None else direction @ self.projection
        if self.norm:
            direction = self.norm.pull_back(direction, self.translate(self.widen(stream), first))
        if self.translators is None:
            return direction
        weights = self.translators[0][first + 1 : first + 1 + stream.shape[1]]
        return direction + einsum(direction, weights, "b l o, l o i -> b l i")

    def rows(self, tokens: Int[Tensor, "*batch"]) -> Float[Tensor, "*batch features"]:
        """Some rows of the scaled W."""
        return self.widen(self.weight[tokens]) * self.scale

    def capped(self, logits: Tensor) -> Tensor:
        """Apply the model's soft cap, if it has one."""
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def chunks(self, tokens: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """The scaled W and the bias in wide precision, a few rows at a time."""
        tokens = torch.arange(len(self.weight), device=self.weight.device) if tokens is None else tokens
        for part in tokens.split(max(1, CHUNK // self.weight.shape[1])):
            yield self.rows(part), self.bias[part]

    def logits(self, features: Float[Tensor, "*batch features"]) -> Float[Tensor, "*batch vocabulary"]:
        """Logits over the whole vocabulary, in float32 or better."""
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        features = (features * self.scale).to(dtype)
        if self.weight.dtype == dtype:
            product = linear(features, self.weight)
        else:
            parts = self.weight.split(max(1, CHUNK // self.weight.shape[1]))
            product = torch.cat([linear(features, part.to(dtype)) for part in parts], -1)
        return self.capped(product + self.bias.to(dtype))


def check_lens(lens: object) -> None:
    """Refuse anything but the name of a lens, or the folder of a tuned one."""
    is_folder = isinstance(lens, str | Path) and (Path(lens) / "config.json").is_file()
    if lens not in ("norm", "raw") and not is_folder:
        raise TrajectoryError(f"lens={lens!r} is not known. Use 'norm', 'raw' or the folder of a tuned lens.")


def _read_tuned_lens(folder: Path, net: Network) -> tuple[Tensor, Tensor]:
    """Translators for the input of each block, and a zero one for the last block's output."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        params = torch.load(folder / "params.pt", map_location="cpu", weights_only=True)
        shape = (config["num_hidden_layers"], config["d_model"])
        weights, biases = ([params[f"{i}.{part}"] for i in range(shape[0])] for part in ("weight", "bias"))
    except Exception as error:  # torch reports a damaged or unsafe file in many ways
        raise TrajectoryError(
            f"{folder} is no tuned lens: it needs config.json, and params.pt with plain tensors "
            f"({type(error).__name__})."
        ) from error
    if shape != (net.n_layers, net.model.cfg.d_model) or weights[0].shape != (shape[1],) * 2:
        raise TrajectoryError(
            f"The lens in {folder} has {shape[0]} layers of width {shape[1]}, but {net.name} has "
            f"{net.n_layers} of width {net.model.cfg.d_model}."
        )
    base = Path(str(config.get("base_model_name_or_path"))).name
    if base.lower() != Path(net.name).name.lower():
        warn(f"The lens in {folder} was trained for {base}, and is applied to {net.name}.")
    return torch.stack([*weights, torch.zeros_like(weights[0])]), torch.stack([*biases, torch.zeros_like(biases[0])])
