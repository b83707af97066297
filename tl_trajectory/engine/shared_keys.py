"""Attention of new tokens over their prompts' keys and values, of which no row and no head needs a copy."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..models.cache import Cache
from ..models.wiring.attention import Attention
from ..models.wiring.capabilities import Wiring
from ..models.wiring.hooks import Tap
from ..results.schema import Array
from .reading import OnDevice

PARTS = ("query", "key", "value")


class SharedKeys:
    """Goes on from a cache of prompts, which the model's own attention would copy at every step, for each row and head.

    As in the prefix tree, each new token is fed alone at its true position, and hooks compute its attention.

    Attributes:
        prompts: For each layer, the keys and the values, over (prompt, key head, column, d_head).
        new: Likewise over (row, key head, step, d_head), from the first step on.
        sources: The prompt of each row.
        slots: Those, and each row's place among the `n_places` of its prompt.
    """

    def __init__(self, cache: Cache, wiring: Wiring) -> None:
        self.net = cache.net
        self.sites = wiring.sites
        self.scales = [Attention.of(self.net, query).scale for query in wiring.sites.of("query")]
        self.prompts = [(layer.keys, layer.values) for layer in cache.state["past_key_values"].layers]
        self.new: dict[int, list[Tensor]] = {}
        self.is_padding = cache.mask == 0
        self.positions = cache.mask.sum(1, keepdim=True)
        self.sources = np.arange(len(cache.mask))

    @staticmethod
    def can_follow(cache: Cache, wiring: Wiring) -> bool:
        """Whether attention is plain, in a model that has the packed layout."""
        net = cache.net
        return not net.providers and all(Attention.of(net, query).is_fused for query in wiring.sites.of("query"))

    def select(self, rows: Array) -> None:
        """Keep just these rows, in this order. One that is named several times is copied."""
        index = OnDevice(rows)
        self.new = {layer: list(map(index.pick, both)) for layer, both in self.new.items()}
        self.is_padding = index.pick(self.is_padding)
        self.positions = index.pick(self.positions)
        self.sources = self.sources[rows]
        places = pd.Series(self.sources).groupby(self.sources).cumcount().to_numpy(copy=True)
        self.slots = OnDevice(self.sources, places)
        self.n_places = int(places.max()) + 1

    def feed(self, ids: Tensor, is_real: Tensor, last_only: bool) -> Tensor:
        """The logits after one more token in each row. The `taps` must be attached."""
        model = self.net.model.original_model
        output = model(input_ids=ids, attention_mask=is_real, position_ids=self.positions, use_cache=False)
        self.positions = self.positions + 1
        logits: Tensor = output.logits[:, -1]
        return logits

    def taps(self) -> list[Tap]:
        """Hooks that replace each block's attention."""
        taken: dict[str, Tensor] = {}

        def take(component: str, activation: Tensor, hook: object) -> None:
            taken[component] = activation

        def attend(layer: int, z: Tensor, hook: object) -> Tensor:
            by_head = (taken.pop(name).reshape(len(z), -1, 1, z.shape[-1]).to(z.dtype) for name in PARTS)
            return self._attend(layer, *by_head).reshape(z.shape)

        takers = [Tap(site.point, partial(take, name)) for name in PARTS for site in self.sites.of(name)]
        return takers + [Tap(site.point, partial(attend, site.layer), first=True) for site in self.sites.of("heads")]

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if layer in self.new:
            k, v = (torch.cat(both, 2) for both in zip(self.new[layer], (k, v), strict=True))
        self.new[layer] = [k, v]
        keys, values = self.prompts[layer]
        q = q.reshape(len(q), k.shape[1], -1, q.shape[-1]) * (self.scales[layer] or q.shape[-1] ** -0.5)
        is_padding = self.is_padding.to(q.device)[:, None, None]
        scores = torch.cat([self._times_prompts(q, keys.mT).masked_fill(is_padding, -torch.inf), q @ k.mT], -1)
        pattern = scores.softmax(-1, dtype=torch.promote_types(v.dtype, torch.float32)).to(v.dtype)
        on_the_prompt, on_new_tokens = pattern.split([keys.shape[2], k.shape[2]], -1)
        return self._times_prompts(on_the_prompt, values) + on_new_tokens @ v

    def _times_prompts(self, by_row: Tensor, by_prompt: Tensor) -> Tensor:
        """Each row's product with its own prompt's matrices, where all rows of a prompt take one product."""
        sources, places = self.slots.like(by_row)
        _, n_key_heads, group, width = by_row.shape
        stacked = by_row.new_zeros(len(by_prompt), n_key_heads, self.n_places, group, width)
        stacked[sources, :, places] = by_row
        products = stacked.flatten(2, 3) @ by_prompt.to(by_row.dtype)
        return products.unflatten(2, (self.n_places, group))[sources, :, places]
