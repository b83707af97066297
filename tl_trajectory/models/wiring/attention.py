"""What the prefix tree needs to know of a model's attention."""

from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from ..network import WINDOW_FIELDS, Network, tensors
from .hooks import Spliced, unwrapped
from .sites import Site

# Families whose packed layout the test suite compares with the plain one at length.
TESTED = frozenset("gpt2 llama qwen2 qwen3 mistral gpt_neox gemma2 gemma3_text olmo2 mixtral gpt_oss".split())
# cuDNN's kernel makes a new plan for each shape, and nearly every tile has a shape of its own.
KERNELS = [kernel for name, kernel in SDPBackend.__members__.items() if name not in ("ERROR", "CUDNN_ATTENTION")]


def rotary_limit(net: Network) -> float:
    """The length beyond which rotary angles depend on how long a row is."""
    rope = getattr(net.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return float(rope.get("original_max_position_embeddings") or net.config.original_max_position_embeddings)
    return float("inf")


def packing_limit(net: Network) -> float:
    """The length up to which the prefix tree knows which tokens attend to which, and at what rotary angles."""
    config = net.config.get_text_config() if net.is_bridge else net.config
    sizes = (getattr(config, name, None) for name in ("window_size", "attention_chunk_size"))
    return min([rotary_limit(net), *(size for size in sizes if isinstance(size, int) and size > 0)])


def shortest_reach(net: Network) -> float:
    """The length up to which every block attends to all earlier tokens, however far padding has moved them apart."""
    windows = (_window(net, layer) for layer in range(net.n_layers))
    return min([packing_limit(net), *filter(None, windows)])


def _window(net: Network, layer: int) -> int | None:
    config = net.config.get_text_config()
    followed = {name: getattr(config, name, None) for name in WINDOW_FIELDS - net.leftover_windows}
    layer_types = followed.get("layer_types")
    if layer_types and layer_types[layer] != "sliding_attention":
        return None
    return followed.get("sliding_window") or None


@dataclass(frozen=True)
class Attention:
    """One block's attention as ``softmax(cap(scale · q·k)) · v``.

    Attributes:
        window: How many tokens a query sees, itself included; None for all before it.
        sinks: For each head, the score of a further key that has no value.
    """

    scale: float | None
    cap: float | None
    window: int | None
    sinks: Tensor | None

    @classmethod
    def of(cls, net: Network, query: Site) -> "Attention":
        """The attention whose queries pass a site. Raises LookupError where it has a part that this form lacks."""
        layer = query.layer
        module = unwrapped(net.blocks[layer].attn)
        if getattr(net.config, "clip_qkv", None):
            raise LookupError("its attention has clipping")
        sinks = tensors(module, "sinks")[0] if hasattr(module, "sinks") else None
        scale = 1.0 if isinstance(query.point, Spliced) else getattr(module, "scaling", None)
        return cls(scale, getattr(module, "attn_logit_softcapping", None), _window(net, layer), sinks)

    @property
    def is_fused(self) -> bool:
        """Whether torch has a kernel for it, which never holds the pattern."""
        return not self.cap and self.sinks is None

    def __call__(
        self,
        q: Float[Tensor, "head query d_head"],
        k: Float[Tensor, "kv_head key d_head"],
        v: Float[Tensor, "kv_head key d_head"],
        mask: Float[Tensor, "query key"] | None,
    ) -> Float[Tensor, "head query d_head"]:
        """Without a mask, the keys are one text and the queries its last tokens. That needs a fused kernel."""
        if mask is not None and not self.is_fused:
            return self._step_by_step(q, k, v, mask)
        if q.is_cuda:  # its fused kernel takes a mask only with as many key heads as query heads
            group = len(q) // len(k)
            k = k.repeat_interleave(group, 0)
            v = v.repeat_interleave(group, 0)
        n_idle = k.shape[1] - q.shape[1] if mask is None else 0  # the causal kernel wants a query for each key
        q = pad(q, (0, 0, n_idle, 0)) if n_idle else q
        with sdpa_kernel(KERNELS):
            mixed = scaled_dot_product_attention(
                q[None], k[None], v[None], mask, is_causal=mask is None, scale=self.scale, enable_gqa=len(q) != len(k)
            )
        return mixed[0, :, n_idle:]

    def _step_by_step(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        grouped = rearrange(q, "(kv group) q d -> kv group q d", kv=len(k))
        scores = grouped @ k[:, None].mT * (self.scale or q.shape[-1] ** -0.5)
        if self.cap:
            scores = self.cap * torch.tanh(scores / self.cap)
        scores = scores + mask
        if self.sinks is not None:
            sinks = self.sinks.to(scores).view(len(k), -1, 1, 1)
            scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
        pattern = scores.softmax(-1, dtype=torch.promote_types(v.dtype, torch.float32))
        mixed = pattern[..., : k.shape[1]].to(v.dtype) @ v[:, None]
        return rearrange(mixed, "kv group q d -> (kv group) q d")
