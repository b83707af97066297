"""The packed layout: a prefix tree in which each distinct token is computed once, with no padding.

Sorted jobs are the tree in depth-first order. So a trunk is a run of consecutive nodes, and all that it needs of
earlier ones lies along one path, which is carried over. A branch copies the trunk's nodes from its edit on.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...models.network import Network
from ...models.wiring.attention import Attention
from ...models.wiring.capabilities import Wiring
from ...models.wiring.hooks import Tap
from ...models.wiring.sites import THINNED
from ...results.schema import Array
from ..budget import Budget
from ..jobs import Job, Variant
from ..reading import OnDevice, ReadPlaces
from ..writing import Placement
from .batches import Branch, Kept
from .tiles import TRUNK, MaskLayers, Nodes, Tiling
from .tree_paths import first_own, path_length, path_of, shared_length, sort_key


class TreeBatch:
    """Nodes that run in one pass, each as a row. They follow earlier nodes, whose keys and values are known."""

    def __init__(
        self,
        layout: "TreeLayout",
        members: list[int],
        jobs: list[Job],
        routes: Sequence[Array],
        nodes: Nodes,
        tokens: Array,
        starts: Array,
        earlier: Kept,
    ) -> None:
        """A job's route is its node at each position. `tokens` and `starts` are for the nodes that run."""
        self.layout = layout
        self.members = members
        self.jobs = jobs
        self.nodes = nodes
        self.starts = starts
        self.earlier = earlier
        self.kept = Kept()
        self.size: float = len(tokens)
        self.n_nodes = len(nodes.position)
        self.n_earlier = self.n_nodes - len(tokens)
        self.origins = nodes.origin[self.n_earlier :]
        self.ids = torch.as_tensor(tokens[:, None], device=layout.net.device)
        read_rows = [route[np.asarray(job.reads)] - self.n_earlier for job, route in zip(jobs, routes, strict=True)]
        self.cells = ReadPlaces(read_rows, [np.zeros_like(rows) for rows in read_rows])
        self.placements = self._placements(routes)
        ends = np.array([route[-1] + 1 - self.n_earlier for route in routes])
        like = torch.empty(0, dtype=layout.net.dtype, device=layout.net.device)
        self.tiling = Tiling(nodes, self._hidden(routes), starts, ends, like)

    def _placements(self, routes: Sequence[Array]) -> list[Placement]:
        """A node is patched by the first job that reaches it, and so only once."""
        placements = []
        is_done = np.arange(self.n_nodes) < self.n_earlier
        for job, route in zip(self.jobs, routes, strict=True):
            for order, patch in enumerate(job.effects.patches):
                positions = np.asarray(patch.positions)
                patched = route[positions[positions < len(route)]]
                offsets = np.flatnonzero(~is_done[patched])
                if len(offsets):
                    rows = patched[offsets] - self.n_earlier
                    placements.append(Placement(order, patch, offsets, rows, np.zeros_like(rows)))
            is_done[route] = True
        return placements

    def _hidden(self, routes: Sequence[Array]) -> dict[MaskLayers, Array]:
        hidden: dict[MaskLayers, Array] = defaultdict(lambda: np.zeros(self.n_nodes, bool))
        for job, route in zip(self.jobs, routes, strict=True):
            for mask in job.effects.masks:
                positions = np.asarray(mask.positions)
                hidden[mask.layers][route[positions[positions < len(route)]]] = True
        return dict(hidden)

    def prepare(self, layers: Sequence[int]) -> tuple[list[Tap], dict[str, Any]]:
        taps = [tap for layer in layers for tap in self._attention_taps(layer)]
        if self.layout.thinned in layers:
            taps += self._thinning_taps(layers[-1])
        positions = self.nodes.position[self.n_earlier :, None]
        return taps, {"position_ids": torch.as_tensor(positions, device=self.ids.device)}

    def _attention_taps(self, layer: int) -> list[Tap]:
        sites = self.layout.wiring.sites
        heads = sites.at("heads", layer)
        taken: dict[str, Tensor] = {}

        def take(component: str, activation: Tensor, hook: object) -> Tensor | None:
            taken[component] = activation
            if not self.layout.hollow or component == "value":
                return None
            return activation[:, :0, :, :0] if component == "query" else activation[..., :0]

        def by_head(component: str, like: Tensor) -> Tensor:
            return taken.pop(component).reshape(len(like), -1, heads.shape[-1]).to(like.dtype)

        def attend(z: Tensor, hook: object) -> Tensor:
            q = by_head("query", z)
            k = by_head("key", z)
            v = by_head("value", z)
            if self.n_earlier:
                k = torch.cat([self.earlier.keys[layer], k])
                v = torch.cat([self.earlier.values[layer], v])
            self.keep_attention(layer, k, v)
            return self.tiling.attend(layer, self.layout.attention[layer], q, k, v)[:, None]

        takers = [Tap(sites.at(name, layer).point, partial(take, name)) for name in ("query", "key", "value")]
        return [*takers, Tap(heads.point, attend, first=True)]

    def _thinning_taps(self, layer: int) -> list[Tap]:
        net = self.layout.net
        n_rows = int((self.starts <= layer).sum())
        read_rows = OnDevice(self.cells.rows[self.cells.rows < n_rows])

        def narrow(activation: Tensor, hook: object) -> Tensor:
            return read_rows.pick(activation)

        def widen(activation: Tensor, hook: object) -> Tensor:
            wide = activation.new_zeros(n_rows, *activation.shape[1:])
            return wide.index_copy_(0, read_rows.like(activation)[0], activation)

        taps = []
        for entry, exit in THINNED:
            if net.has(entry):
                taps += [Tap(net.hook(layer, entry), narrow), Tap(net.hook(layer, exit), widen, first=True)]
        return taps

    def keep_attention(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Nothing grows from a branch."""

    def keep_output(self, layer: int, stream: Tensor, hook: object) -> None:
        """Nothing grows from a branch."""


class TreeTrunk(TreeBatch):
    """Consecutive nodes of the tree, after the path that is carried over."""

    def __init__(self, layout: "TreeLayout", start: int, end: int, n_carried: int) -> None:
        members = layout.order[start:end]
        paths = layout.paths[start:end]
        shared = [n_carried, *layout.shared[start + 1 : end]]
        n_nodes = n_carried + sum(len(path) - length for path, length in zip(paths, shared, strict=True))
        self.tokens = np.zeros(n_nodes, int)
        positions = np.zeros(n_nodes, int)
        subtree_end = np.full(n_nodes, n_nodes)
        routes = []
        route = np.arange(n_carried)
        count = n_carried
        for path, length in zip(paths, shared, strict=True):
            subtree_end[route[length:]] = count
            route = np.concatenate([route[:length], np.arange(count, count + len(path) - length)])
            count += len(path) - length
            self.tokens[route] = path[:, 0]
            positions[route] = np.arange(len(path))
            routes.append(route)
        self.routes = dict(zip(members, routes, strict=True))
        self.passed_on = OnDevice(route[: layout.shared[end]])
        self.carry = Kept()
        nodes = Nodes(positions, np.arange(n_nodes), subtree_end, np.full(n_nodes, TRUNK), np.zeros(n_nodes, int))
        jobs = [layout.jobs[index] for index in members]
        starts = np.zeros(n_nodes - n_carried, int)
        earlier = _first_nodes(layout.carry, n_carried)
        super().__init__(layout, members, jobs, routes, nodes, self.tokens[n_carried:], starts, earlier)

    def keep_attention(self, layer: int, k: Tensor, v: Tensor) -> None:
        self.carry.keys[layer] = self.passed_on.pick(k)
        self.carry.values[layer] = self.passed_on.pick(v)
        if layer >= self.layout.first_branch_block:
            self.kept.keys[layer] = k
            self.kept.values[layer] = v

    def keep_output(self, layer: int, stream: Tensor, hook: object) -> None:
        whole = torch.cat([self.earlier.outputs[layer], stream]) if self.n_earlier else stream.clone()
        self.kept.outputs[layer] = whole
        self.carry.outputs[layer] = self.passed_on.pick(whole)

    def _route(self, variant: Variant) -> Array:
        return self.routes[variant.base][: path_length(variant.job)]

    def branches(self, variants: Mapping[int, Variant], start: int, last: int) -> list[Branch]:
        together = variants.values()
        attention_follows = start <= last or any(own.job.effects.called_spans() for own in together)
        if attention_follows:
            fork = _fork(variants)
            copied = [self._route(own)[fork:] for own in together]
        else:
            copied = [self._route(own)[np.asarray(own.job.reads)] for own in together]
        is_one_run = attention_follows and len(copied) == 1
        origins = copied[0] if is_one_run else np.unique(np.concatenate(copied))
        return [Branch(variants, start, origins, len(origins))]

    def branch_batch(self, branches: Sequence[Branch]) -> TreeBatch:
        sizes = [len(branch.origins) for branch in branches]
        origins = np.concatenate([branch.origins for branch in branches])
        copies = Nodes(
            self.nodes.position[origins],
            origins,
            self.nodes.subtree_end[origins],
            np.repeat(np.arange(len(branches)), sizes),
            np.repeat([_fork(branch.variants) for branch in branches], sizes),
        )
        routes = []
        count = self.n_nodes
        copy_of = np.arange(self.n_nodes)
        for branch in branches:
            copy_of[branch.origins] = np.arange(count, count + len(branch.origins))
            routes += [copy_of[self._route(own)] for own in branch.variants.values()]
            copy_of[branch.origins] = branch.origins
            count += len(branch.origins)
        jobs = {index: own.job for branch in branches for index, own in branch.variants.items()}
        starts = np.repeat([branch.start for branch in branches], sizes)
        nodes = Nodes(*map(np.concatenate, zip(self.nodes, copies, strict=True)))
        tokens = self.tokens[origins]
        return TreeBatch(self.layout, list(jobs), [*jobs.values()], routes, nodes, tokens, starts, self.kept)


def _fork(variants: Mapping[int, Variant]) -> int:
    """The position from which a branch has its own copies."""
    first = next(iter(variants.values()))
    fork = first.added.first_position(len(first.job.ids))
    while (earlier := min(first_own(own.job, fork) for own in variants.values())) < fork:
        fork = earlier
    return fork


def _first_nodes(carry: Kept, n: int) -> Kept:
    def shortened(by_layer: dict[int, Tensor]) -> dict[int, Tensor]:
        return {layer: tensor[:n] for layer, tensor in by_layer.items()}

    return Kept(shortened(carry.outputs), shortened(carry.keys), shortened(carry.values))


@dataclass(eq=False)
class TreeLayout:
    """Cuts the tree of some jobs into trunks, and carries one path from each to the next.

    Attributes:
        shared: For each path in order, how many nodes it shares with the one before; 0 after the last.
        thinned: The block that works only on the tokens that are read, if any.
        first_branch_block: From here on, trunks keep their keys and values for branches.
    """

    net: Network
    wiring: Wiring
    jobs: dict[int, Job]
    thinned: int | None
    hollow: bool
    first_branch_block: int

    def __post_init__(self) -> None:
        marks: dict[Hashable, int] = {}
        paths = {index: path_of(job, marks) for index, job in self.jobs.items()}
        self.order = sorted(self.jobs, key=lambda index: sort_key(paths[index]))
        self.paths = [paths[index] for index in self.order]
        self.shared = [0, *map(shared_length, self.paths, self.paths[1:]), 0]
        self.attention = [Attention.of(self.net, query) for query in self.wiring.sites.of("query")]
        self.carry = Kept()

    def trunk(self, start: int, budget: Budget, most: int) -> TreeTrunk:
        first = self.jobs[self.order[start]]
        n_carried = first_own(first, self.shared[start])
        size = len(self.paths[start]) - n_carried
        n_reads = len(first.reads)
        common = len(self.paths[start])
        end = start + 1
        while end < len(self.order) and end - start < most:
            job = self.jobs[self.order[end]]
            common = min(common, self.shared[end])
            size += max(1, len(self.paths[end]) - self.shared[end])
            n_reads += len(job.reads)
            # A job that must itself run a part of the carried path begins the next trunk.
            needs_carried = first_own(job, min(common, n_carried)) < min(common, n_carried)
            if size > budget.tokens or n_reads > budget.reads or needs_carried:
                break
            end += 1
        return TreeTrunk(self, start, end, n_carried)

    def finish(self, trunk: TreeTrunk) -> None:
        self.carry = trunk.carry
