"""The points within a block at which options are scored, so that each component gets its own term."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..engine.reading import Captured, Read
from ..lenses.lens import Lens, Streams
from ..models.network import Network
from ..models.wiring.capabilities import Wiring
from ..models.wiring.outputs import layer_scales
from ..results.schema import Array

MIDPOINTS = ("after_attention", "after_mlp")


def branch_outputs(captured: Captured, name: str) -> Streams:
    """What a branch wrote in every block; zeros in those that are skipped."""
    written = captured.values[name]
    outputs = captured.values["output"]
    by_layer = [written[layer] if layer in written else torch.zeros_like(outputs[layer]) for layer in sorted(outputs)]
    return torch.stack(by_layer, 1)


@dataclass(frozen=True)
class Stages:
    """One model's stages.

    Attributes:
        names: Those that are scored. Where the MLP ends a block and nothing is edited, its stage is the output.
        edited: Whether something besides the branches may have written to the stream.
        scales: What each block multiplies the stream by at its end.
    """

    wiring: Wiring
    names: Sequence[str]
    edited: bool
    scales: Sequence[float]

    @classmethod
    def of(cls, net: Network, wiring: Wiring, lens: Lens, edited: bool, skipped: frozenset[int]) -> "Stages":
        """The stages of a model whose blocks can be split."""
        own_scales = layer_scales(net)
        steps = [*wiring.branches, *(["layer_scale"] if set(own_scales) != {1.0} else [])]
        names = []
        if lens.translators is not None:
            names.append("translated")
        if edited:
            names.append("input")
        names += steps[: steps.index("mlp")]
        if wiring.block == "parallel":
            names.append("mlp_alone")
        if edited or steps[-1] != "mlp":
            names += steps[steps.index("mlp") :]
        scales = [1.0 if layer in skipped else scale for layer, scale in enumerate(own_scales)]
        return cls(wiring, names, edited, scales)

    @property
    def later_scales(self) -> Array:
        """For each block, what its own scale and all later ones multiply a vector by that is added within it."""
        return np.cumprod(self.scales[::-1])[::-1].copy()

    def reads(self) -> dict[str, Read]:
        """What must be read besides the blocks' outputs and the embeddings."""
        components = [*self.wiring.branches, *(name for name in MIDPOINTS if self.wiring.sites.has(name))]
        if self.edited or self.wiring.block == "post_norm":
            components.append("input")
        return {name: Read(self.wiring.sites.of(name)) for name in components}

    def streams(self, captured: Captured) -> dict[str, Streams]:
        """The stream at each stage, summed in the model's own precision and order."""
        previous = torch.cat([captured.stack("embedding"), captured.stack("output")[:, :-1]], 1)
        stream = captured.stack("input") if "input" in captured.values else previous
        streams = {"translated": previous, "input": stream}
        if "mlp_alone" in self.names:
            streams["mlp_alone"] = stream + branch_outputs(captured, "mlp")
        for name in self.wiring.branches:
            if f"after_{name}" in captured.values:
                midpoints = captured.values["input"] | captured.values[f"after_{name}"]  # a skipped block has none
                stream = torch.stack([midpoints[layer] for layer in sorted(midpoints)], 1)
            else:
                stream = stream + branch_outputs(captured, name)
            streams[name] = stream
        streams["layer_scale"] = stream * self.scale_column(stream) if "layer_scale" in self.names else stream
        return streams

    def scale_column(self, like: Tensor) -> Tensor:
        """The blocks' scales, over (layer, 1)."""
        return torch.tensor(self.scales, dtype=like.dtype, device=like.device)[:, None]
