"""The way from a block's heads to the stream, and from there to the end."""

from dataclasses import dataclass

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from ..network import Network, tensors
from ..unembedding import Norm, Unembedding
from .hooks import Spliced, unwrapped
from .sites import Site, attention_modules


def layer_scales(net: Network) -> list[float]:
    """The factor by which each block multiplies the whole stream at its end, as in Gemma 4."""
    blocks = map(unwrapped, net.blocks)
    return [float(tensors(block, "layer_scalar")[0]) if hasattr(block, "layer_scalar") else 1.0 for block in blocks]


def branch_multiplier(block: object) -> float:
    """The factor by which a block multiplies what its attention and its MLP write, as in Granite."""
    return float(getattr(block, "residual_contribution_scale", 1.0))


@dataclass(frozen=True)
class OutputMap:
    """W_O, and then any norm or multiplier on the branch."""

    weight: Float[Tensor, "z d"]
    bias: Tensor | None
    norm: Norm | None
    multiplier: float
    unembedding: Unembedding

    @classmethod
    def of(cls, net: Network, unembedding: Unembedding, heads: Site) -> "OutputMap":
        block = net.blocks[heads.layer]
        attention_name = attention_modules(net.single_step)[heads.component.removesuffix("heads")]
        if net.is_bridge:
            if isinstance(heads.point, Spliced):
                projection = unwrapped(unwrapped(getattr(block, heads.point.module)).out_proj)
            else:
                projection = unwrapped(getattr(block, attention_name).o)
            weight, bias = tensors(projection, "weight", "bias")
            weight = weight.T if isinstance(projection, torch.nn.Linear) else weight
        else:
            attention = getattr(block, attention_name)
            weight = rearrange(attention.W_O.detach(), "head d_head d -> (head d_head) d")
            bias = attention.b_O.detach()
        norm = None
        if "ln1_post" in dict(block.named_children()):
            norm = Norm.of(block.ln1_post, weight.shape[1], unembedding.bias.device, net.dtype)
        return cls(weight, bias, norm, branch_multiplier(block), unembedding)

    def _project(self, z: Tensor) -> Tensor:
        output = z.flatten(-2) @ self.unembedding.widen(self.weight)
        return output if self.bias is None else output + self.unembedding.widen(self.bias)

    def __call__(self, z: Float[Tensor, "batch head d_head"]) -> Float[Tensor, "batch d"]:
        """What the heads together add to the stream."""
        output = self._project(z)
        return (self.norm(output) if self.norm else output) * self.multiplier

    def pull_back(
        self, direction: Float[Tensor, "batch d"], z: Float[Tensor, "batch head d_head"]
    ) -> Float[Tensor, "batch head d_head"]:
        """Carry a direction in the stream back to each head's output, with any norm's scale held fixed."""
        if self.norm:
            direction = self.norm.pull_back(direction, self._project(z))
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        pulled = direction.to(self.weight.device, dtype) @ self.weight.to(dtype).T
        return self.unembedding.widen(pulled).reshape(z.shape) * self.multiplier
