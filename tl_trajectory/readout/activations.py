"""The measures that keep activations as they are: attention patterns, and those at a hook point."""

from collections.abc import Sequence

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from torch.nn.functional import pad

from ..engine.reading import Read
from ..models.network import Network
from ..models.text.tokens import Encoded, Encoder
from ..models.wiring.sites import OVER_KEYS, Site
from ..results.schema import with_variables
from .measures import LAYERS, Decisions, Measure, Tensors
from .outcomes import token_texts

# The dimensions that an activation may have, by its component. Any other takes the first that fits.
DIMS = {
    "neurons": ("neuron",),
    "heads": ("head", "d_head"),
    "query": ("head", "d_head"),
    "key": ("kv_head", "d_head"),
    "value": ("kv_head", "d_head"),
}
ANY_DIMS = [("hidden",), *DIMS.values(), ("head", "hidden")]


def _over_keys(values: Tensor, encoded: Sequence[Encoded], n_keys: int) -> Tensor:
    """Values over (prompt, ..., key), with NaN after each prompt's last token."""
    lengths = torch.as_tensor([len(own.ids) for own in encoded], device=values.device)
    is_absent = torch.arange(n_keys, device=values.device) >= lengths.view(-1, *[1] * (values.ndim - 1))
    return pad(values, (0, n_keys - values.shape[-1])).masked_fill(is_absent, torch.nan)


def with_keys(frame: xr.Dataset, encoder: Encoder, encoded: Sequence[Encoded]) -> xr.Dataset:
    """A frame with the text and the span of each token that can be attended to."""
    tokens, spans = np.full((2, len(encoded), max(len(own.ids) for own in encoded)), "", object)
    for row, own in enumerate(encoded):
        tokens[row, : len(own.ids)] = token_texts(encoder.tokenizer, own.ids)
        for name, positions in own.spans.items():
            spans[row, positions] = name
    return with_variables(frame, {"key_token": (("prompt", "key"), tokens), "key_span": (("prompt", "key"), spans)})


class Patterns(Measure):
    """Where each head attends from the decision position. A head or a pattern that a block lacks is NaN."""

    names = ("pattern", "key", "key_token", "key_span")

    def __init__(self, sites: Sequence[Site], n_keys: int) -> None:
        self.n_keys = n_keys
        self.n_heads = max(site.shape[0] for site in sites)
        self.reads = {"pattern": Read(sites)}
        self.coords = {"head": np.arange(self.n_heads)}
        self.size = self.n_heads * n_keys

    def measure(self, decisions: Decisions) -> Tensors:
        shape = (*decisions.outputs.shape[:2], self.n_heads, self.n_keys)
        patterns = torch.full(shape, torch.nan, device=decisions.outputs.device)
        for layer, values in decisions.captured.values["pattern"].items():
            patterns[:, layer, : values.shape[1]] = _over_keys(values.float(), decisions.encoded, self.n_keys)
        return {"pattern": ((*LAYERS, "head", "key"), patterns)}


class HookPoint(Measure):
    """The activation at a point that the user names."""

    names = ("neuron", "kv_head", "d_head", "key")
    size = 1024

    def __init__(self, name: str, site: Site, net: Network, n_keys: int) -> None:
        self.name = name
        self.site = site
        self.n_keys = n_keys
        config = net.model.cfg
        n_shared = getattr(config, "n_key_value_heads", None) or config.n_heads
        sizes = (config.d_model, getattr(config, "d_mlp", None), config.n_heads, n_shared, config.d_head, n_keys)
        self.sizes = dict(zip(("hidden", "neuron", "head", "kv_head", "d_head", "key"), sizes, strict=True))
        self.reads = {name: Read([site])}

    def measure(self, decisions: Decisions) -> Tensors:
        values = decisions.captured.values[self.name][self.site.layer].float()
        likely = [DIMS.get(self.site.component, ()), *ANY_DIMS]
        if self.site.component in OVER_KEYS:
            values = _over_keys(values, decisions.encoded, self.n_keys)
            likely = [("head", "key")]
        fitting = (dims for dims in likely if tuple(map(self.sizes.get, dims)) == values.shape[1:])
        dims = next(fitting, tuple(f"{self.name}:{axis}" for axis in range(values.ndim - 1)))
        return {self.name: (("prompt", *dims), values)}
