"""Attention over a prefix tree and its branches, in small tiles.

Each node is fed as a row of one token at its true position, which makes the model's own attention trivial. Hooks read
q, k and v, compute attention over the tree, and write the heads' outputs. So the cost is linear in the batch, where one
long row under a mask would cost its square. A long run of tokens that no other text shares needs no mask at all.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.wiring.attention import Attention
from ...results.schema import Array
from ..reading import OnDevice

TRUNK = -1
# The blocks in which a mask acts; None for all.
MaskLayers = tuple[int, ...] | None


class Nodes(NamedTuple):
    """Tokens of a tree in depth-first order, and then their copies in branches.

    Attributes:
        origin: The trunk's node that this one is, or is a copy of.
        subtree_end: The trunk's first node after `origin` that does not descend from it.
        branch: `TRUNK`, or the number of the branch.
        fork: The position from which a branch has its own copies. Before it, it sees the trunk's nodes.
    """

    position: Array
    origin: Array
    subtree_end: Array
    branch: Array
    fork: Array


@dataclass(frozen=True)
class Tile:
    """A run of queries, the keys that any of them sees, and an additive mask over those, unless it is just causal."""

    queries: slice
    keys_and_mask: OnDevice


class Tiling:
    """The tiles of one batch, whose queries are the last nodes."""

    def __init__(self, nodes: Nodes, hidden: dict[MaskLayers, Array], starts: Array, ends: Array, like: Tensor) -> None:
        """`starts` gives each query's first block, and `ends` the queries after which a tile ends most cheaply."""
        self.nodes = nodes
        self.hidden = hidden
        self.starts = starts
        self.ends = ends
        self.n_earlier = len(nodes.position) - len(starts)
        self.like = like
        self.size, self.most_kept = (128, 1 << 24) if like.device.type == "cpu" else (1024, 1 << 28)
        self.longest = int(nodes.position.max()) + 1
        self.known: dict[object, list[Tile]] = {}

    def attend(self, layer: int, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The heads' outputs over (query, head, d_head). Nodes that are not yet born are absent from the end."""
        mixed = q.new_empty(*q.shape[:2], v.shape[-1])
        for tile in self._tiles(layer, attention):
            if tile.queries.start >= len(q):
                break
            keys, *masks = tile.keys_and_mask.like(q)
            seen_keys = k.index_select(0, keys).transpose(0, 1)
            seen_values = v.index_select(0, keys).transpose(0, 1)
            queries = q[tile.queries].transpose(0, 1)
            mask = masks[0] if masks else None
            mixed[tile.queries] = attention(queries, seen_keys, seen_values, mask).transpose(0, 1)
        return mixed

    def _tiles(self, layer: int, attention: Attention) -> Iterable[Tile]:
        window = attention.window if attention.window and attention.window < self.longest else None
        masks = tuple(layers for layers in self.hidden if layers is None or layer in layers)
        tiles = self._cut(window, masks, attention.is_fused)
        if len(self.starts) * (window or self.longest) > self.most_kept:  # so long that each block makes its own masks
            return tiles
        if (key := (window, masks, attention.is_fused)) not in self.known:
            self.known[key] = list(tiles)
        return self.known[key]

    def _cut(self, window: int | None, masks: Sequence[MaskLayers], is_fused: bool) -> Iterator[Tile]:
        end = len(self.starts)
        unshared = self._unshared() if is_fused and not window and not masks else []
        done = 0
        for run in [*unshared, slice(end, end)]:
            for queries in _runs(self.starts, self.ends, self.size, done, run.start):
                yield self._tile(queries, window, masks)
            if run.start < end:
                keys = self._candidates(slice(self.n_earlier + run.start, self.n_earlier + run.stop), None)
                yield Tile(run, OnDevice(keys))
            done = run.stop

    def _unshared(self) -> list[slice]:
        """The runs of queries that each continue the one before, and are longer than the text ahead of them."""
        position, origin, subtree_end, branch, _ = (column[self.n_earlier :] for column in self.nodes)
        continues = (np.diff(position) == 1) & (np.diff(branch) == 0) & (origin[1:] < subtree_end[:-1])
        bounds = [0, *(np.flatnonzero(~continues) + 1).tolist(), len(position)]
        fewest = min(self.size, len(position))
        return [slice(start, end) for start, end in pairwise(bounds) if end - start >= max(fewest, position[start])]

    @cached_property
    def _table(self) -> Tensor:
        return torch.as_tensor(np.stack(self.nodes), dtype=torch.int32, device=self.like.device)

    def _tile(self, queries: slice, window: int | None, masks: Sequence[MaskLayers]) -> Tile:
        of_queries = slice(self.n_earlier + queries.start, self.n_earlier + queries.stop)
        candidates = self._candidates(of_queries, window)
        keys = torch.as_tensor(candidates, device=self.like.device)
        position, origin, _, branch, fork = self._table[:, of_queries, None]
        key_position, key_origin, key_end, key_branch, _ = self._table[:, keys]
        is_ancestor = (key_origin <= origin) & (origin < key_end)
        visible = is_ancestor & ((key_branch == branch) | ((key_branch == TRUNK) & (key_position < fork)))
        if window:
            visible &= position - key_position < window
        if masks:
            is_hidden = np.any([self.hidden[layers] for layers in masks], 0)
            blocked = is_hidden[candidates] & ~is_hidden[of_queries, None]
            visible &= torch.as_tensor(~blocked, device=self.like.device)
        mask = torch.zeros_like(visible, dtype=self.like.dtype).masked_fill_(~visible, -torch.inf)
        return Tile(queries, OnDevice(keys, mask))

    def _candidates(self, of_queries: slice, window: int | None) -> Array:
        """The nodes that some of these queries may see."""
        nodes = self.nodes
        earlier = slice(0, of_queries.stop)
        origins = nodes.origin[of_queries]
        # A key is an ancestor of some query if a query's origin lies in its subtree.
        ordered = np.sort(origins)
        first_within = np.searchsorted(ordered, nodes.origin[earlier])
        is_ancestor = first_within < np.searchsorted(ordered, nodes.subtree_end[earlier])
        is_before_fork = (nodes.branch[earlier] == TRUNK) & (nodes.position[earlier] < nodes.fork[of_queries].max())
        is_seen = is_ancestor & (is_before_fork | (nodes.branch[earlier] >= nodes.branch[of_queries.start]))
        if window:
            is_seen &= nodes.position[earlier] > nodes.position[of_queries].min() - window
        return np.flatnonzero(is_seen)


def _runs(starts: Array, ends: Array, size: int, start: int, stop: int) -> list[slice]:
    """From `start` to `stop`, runs of at most `size` queries that are born together."""
    runs = []
    while start < stop:
        born_together = min(stop, int(np.searchsorted(starts, starts[start], "right")))
        end = min(start + size, born_together)
        # Ending with a job spares the next tile the keys of this job's own tokens.
        good_ends = ends[(ends > start + size // 3) & (ends <= end)]
        if end < born_together and len(good_ends):
            end = int(good_ends.max())
        runs.append(slice(start, end))
        start = end
    return runs
