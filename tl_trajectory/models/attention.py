"""What the fast layout and the split by heads need to know of a model's attention."""

from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor

from .head import Head, Norm, tensors, unwrapped
from .hooks import Tap
from .network import Network

# Families whose packed layout the test suite compares with the plain one at length.
TESTED = frozenset({"gpt2", "llama", "qwen2", "mistral", "gpt_neox", "gemma2", "olmo2", "mixtral"})


def attention_module(net: Network, component: str) -> str:
    """The name, within a block, of the module behind ``"attention"`` or ``"cross_attention"``."""
    if component == "cross_attention":
        return "cross_attn"
    return "self_attn" if net.single_step else "attn"


def rotary_limit(net: Network) -> float:
    """The length beyond which rotary angles depend on how long a row is."""
    rope = getattr(net.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return float(rope.get("original_max_position_embeddings") or net.config.original_max_position_embeddings)
    return float("inf")


def packing_limit(net: Network) -> float:
    """The length up to which every token attends to all before it, with fixed rotary angles."""
    config = net.config.get_text_config() if net.is_bridge else net.config
    windows = (getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size"))
    return min([rotary_limit(net), *(size for size in windows if isinstance(size, int) and size > 0)])


@dataclass(frozen=True)
class Attention:
    """One block's attention as ``softmax(cap(scale · q·k)) · v``, and where q, k, v and the result pass."""

    query: str
    key: str
    value: str
    result: str
    scale: float | None
    cap: float | None

    @classmethod
    def of(cls, net: Network, layer: int) -> "Attention":
        """Raises LookupError where attention has a part that this form lacks."""
        module = unwrapped(net.blocks[layer].attn)
        if getattr(module, "sinks", None) is not None or getattr(net.config, "clip_qkv", None):
            raise LookupError("its attention has sinks or clipping")
        rot = "rot_" if net.hook(layer, "attn.hook_rot_q") in net.points else ""
        query, key, value, result = (net.hook(layer, f"attn.hook_{part}") for part in (f"{rot}q", f"{rot}k", "v", "z"))
        scale, cap = getattr(module, "scaling", None), getattr(module, "attn_logit_softcapping", None)
        return cls(query, key, value, result, scale, cap)

    def __call__(
        self,
        q: Float[Tensor, "head query d_head"],
        k: Float[Tensor, "kv_head key d_head"],
        v: Float[Tensor, "kv_head key d_head"],
        mask: Float[Tensor, "query key"],
    ) -> Float[Tensor, "head query d_head"]:
        if not self.cap:
            attend = torch.nn.functional.scaled_dot_product_attention
            if q.is_cuda:  # its fused kernel takes a mask only with as many key heads as query heads
                k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
            return attend(q[None], k[None], v[None], mask, scale=self.scale, enable_gqa=len(q) != len(k))[0]
        grouped = rearrange(q, "(kv group) q d -> kv group q d", kv=len(k))
        scores = grouped @ k[:, None].mT * (self.scale or q.shape[-1] ** -0.5)
        pattern = (self.cap * torch.tanh(scores / self.cap) + mask).softmax(-1, dtype=torch.float32).to(v.dtype)
        return rearrange(pattern @ v[:, None], "kv group q d -> (kv group) q d")


def masking_taps(net: Network, hidden: Bool[Tensor, "batch pos"]) -> list[Tap]:
    """Hooks by which no position outside the hidden ones attends to them."""
    blocked = hidden[:, None, None, :] & ~hidden[:, None, :, None]

    def hide(scores: Tensor, hook: Any) -> Tensor:
        return scores.masked_fill(blocked.to(scores.device), torch.finfo(scores.dtype).min)

    return [Tap(net.hook(layer, "attn.hook_attn_scores"), hide) for layer in range(net.n_layers)]


class OutputMap:
    """The way from one block's heads to the stream: W_O, then any norm or multiplier on the branch."""

    def __init__(self, net: Network, head: Head, component: str) -> None:
        self.net, self.head, self.module = net, head, attention_module(net, component)
        self.has_norm = "ln1_post" in dict(net.blocks[0].named_children())

    def _weights(self, layer: int) -> tuple[Float[Tensor, "z d"], Tensor | None]:
        attention = getattr(self.net.blocks[layer], self.module)
        if not self.net.is_bridge:
            return rearrange(attention.W_O.detach(), "head d_head d -> (head d_head) d"), attention.b_O.detach()
        output = unwrapped(attention.o)
        weight, bias = tensors(output, "weight", "bias")
        return weight.T if isinstance(output, torch.nn.Linear) else weight, bias

    def _project(self, layer: int, z: Tensor) -> Tensor:
        weight, bias = self._weights(layer)
        output = z.flatten(-2) @ self.head.widen(weight)
        return output if bias is None else output + self.head.widen(bias)

    def _norm(self, layer: int) -> Norm:
        return Norm.of(
            self.net.blocks[layer].ln1_post, self.net.model.cfg.d_model, self.head.bias.device, self.net.dtype
        )

    def _multiplier(self, layer: int) -> float:
        return float(getattr(self.net.blocks[layer], "residual_contribution_scale", 1.0))

    def __call__(self, layer: int, z: Float[Tensor, "batch head d_head"]) -> Float[Tensor, "batch d"]:
        """What the heads together add to the stream."""
        output = self._project(layer, z)
        return (self._norm(layer)(output) if self.has_norm else output) * self._multiplier(layer)

    def pull_back(
        self, layer: int, direction: Float[Tensor, "batch d"], z: Float[Tensor, "batch head d_head"]
    ) -> Float[Tensor, "batch head d_head"]:
        """Carry a direction in the stream back to each head's output, with any norm's scale held fixed."""
        if self.has_norm:
            direction = self._norm(layer).pull_back(direction, self._project(layer, z))
        weight = self._weights(layer)[0]
        dtype = torch.promote_types(weight.dtype, torch.float32)
        pulled = direction.to(weight.device, dtype) @ weight.to(dtype).T
        return self.head.widen(pulled).reshape(z.shape) * self._multiplier(layer)
