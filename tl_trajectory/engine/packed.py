"""The packed layout: a prefix tree in which each distinct token is computed once, with no padding.

Sorted jobs are the tree in depth-first order, so a batch is a run of consecutive nodes, and all that
it needs of earlier batches is the keys and values along one path. Each node is fed as a row of one
token at its true position, which makes the model's own eager attention trivial. Hooks read q, k and
v, compute attention over the tree in small tiles, and write the result to `hook_z`. So the cost is
linear in the batch, where one long row under a mask would cost its square. Where the model allows it,
those hooks also leave its own attention an empty q and k, and so no work at all.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from ..edits.patches import OnDevice, Placed
from ..edits.plan import Job, Plan
from ..models.attention import Attention
from ..models.hooks import Tap
from ..results.schema import Array

# Keys and values along a path of the tree, by variant and layer.
Carry = dict[tuple[int, int], tuple[Tensor, Tensor]]
# In the last block these parts run only for the tokens that are read.
THINNED = ("attn.q", "attn.o", "mlp")


def _path(job: Job, marks: dict[Hashable, int]) -> Array:
    """A job's tokens up to its decision position, each marked with what is done to it."""
    path = job.encoded.ids[: job.encoded.position + 1].astype(np.int64)
    if job.patches or job.hidden:
        done: dict[int, tuple[Hashable, ...]] = dict.fromkeys(job.hidden, ("hidden",))
        for patch in job.patches:
            for position in patch.positions:
                done[position] = (*done.get(position, ()), patch.key, patch.positions.start)
        for position, mark in done.items():
            if position < len(path):
                path[position] += marks.setdefault(mark, len(marks) + 1) << 32
    return path


def sort_key(path: Array) -> bytes:
    """Orders token sequences as a depth-first walk of their prefix tree."""
    return path.astype(">u8").tobytes()


def shared_length(first: Array, second: Array) -> int:
    """The length of the common prefix."""
    n = min(len(first), len(second))
    differ = np.flatnonzero(first[:n] != second[:n])
    return int(differ[0]) if len(differ) else n


class PackedBatch:
    """Consecutive nodes of the tree. Nodes are numbered with the carried path first."""

    def __init__(self, layout: "PackedLayout", start: int, end: int) -> None:
        self.layout, self.net = layout, layout.plan.net
        self.jobs = [layout.jobs[i] for i in layout.order[start:end]]
        self.n_carried = carried = layout.carried(start)
        shared = [carried, *layout.shared[start + 1 : end]]
        paths = layout.paths[start:end]
        total = carried + sum(len(path) - n for path, n in zip(paths, shared, strict=True))
        tokens, positions, hidden = np.zeros(total, int), np.zeros(total, int), np.zeros(total, bool)
        subtree_end = np.full(total, total)
        self.placed: list[Placed] = []
        nodes, count, reads = np.arange(carried), carried, []
        for job, path, n in zip(self.jobs, paths, shared, strict=True):
            subtree_end[nodes[n:]] = count
            nodes = np.concatenate([nodes[:n], np.arange(count, count + len(path) - n)])
            count += len(path) - n
            tokens[nodes], positions[nodes] = path & 0xFFFFFFFF, np.arange(len(path))
            hidden[nodes[[position for position in job.hidden if position < len(path)]]] = True
            reads.append(nodes[-1] - carried)
            for patch in job.patches:  # a node is patched by the job that adds it, and so only once
                new = np.arange(max(patch.positions.start, n), min(patch.positions.stop, len(path)))
                if len(new):
                    self.placed.append((patch, new - patch.positions.start, nodes[new] - carried, np.zeros_like(new)))
        self.ids = torch.as_tensor(tokens[carried:, None], device=self.net.device)
        self.positions = torch.as_tensor(positions[carried:, None], device=self.net.device)
        self.reads, self.reads_last = OnDevice(np.array(reads), np.zeros(len(reads), int)), True
        self.read_nodes = OnDevice(np.unique(reads))
        self.passed_on = OnDevice(nodes[: layout.carried(end)])
        self.tiles = self._tiles(subtree_end, hidden, np.array(reads) + carried + 1)
        self.carry: Carry = {}

    def _tiles(self, subtree_end: Array, hidden: Array, job_ends: Array) -> list[tuple[slice, OnDevice]]:
        """Runs of queries, each with the keys that any of them sees and an additive mask over those."""
        size, tiles, start, device = self.layout.tile, [], self.n_carried, self.net.device
        ends_at, is_hidden = (torch.as_tensor(x, device=device) for x in (subtree_end, hidden))
        while start < len(hidden):
            end = min(start + size, len(hidden))
            # Ending with a job spares the next tile the keys of this job's own tokens.
            if end < len(hidden) and len(ends := job_ends[(job_ends > start + size // 3) & (job_ends <= end)]):
                end = int(ends.max())
            keys = torch.as_tensor(np.flatnonzero(subtree_end[:end] > start), device=device)
            queries = torch.arange(start, end, device=device)[:, None]
            visible = (keys <= queries) & (queries < ends_at[keys]) & (~is_hidden[keys] | is_hidden[queries])
            mask = torch.zeros_like(visible, dtype=self.net.dtype).masked_fill_(~visible, -torch.inf)
            tiles.append((slice(start - self.n_carried, end - self.n_carried), OnDevice(keys, mask)))
            start = end
        return tiles

    def inputs(self, variant: int, layers: Sequence[int]) -> tuple[list[Tap], dict[str, Any]]:
        """The hooks and model inputs of one pass through these layers."""
        return [tap for layer in layers for tap in self._attention(variant, layer)], {"position_ids": self.positions}

    def _attention(self, variant: int, layer: int) -> list[Tap]:
        attention, seen = self.layout.attention[layer], dict[str, Tensor]()

        def attend(z: Tensor, hook: Any) -> Tensor:
            d_head = z.shape[-1] or seen["q"].shape[-1]
            q, k, v = (seen.pop(name).reshape(len(z), -1, d_head).to(z.dtype) for name in "qkv")
            if self.n_carried:
                past = self.layout.carry[variant, layer]
                k, v = torch.cat([past[0], k]), torch.cat([past[1], v])
            (kept,) = self.passed_on.like(z)
            self.carry[variant, layer] = (k[kept], v[kept])
            result = torch.empty_like(q)
            for queries, tile in self.tiles:
                keys, mask = tile.like(z)
                seen_k, seen_v = (x.index_select(0, keys).transpose(0, 1) for x in (k, v))
                result[queries] = attention(q[queries].transpose(0, 1), seen_k, seen_v, mask).transpose(0, 1)
            return rearrange(result, "node head d_head -> node 1 head d_head")

        def take(name: str, x: Tensor, hook: Any) -> Tensor | None:
            seen[name] = x
            if self.layout.hollow and name != "v":
                return x[:, :0, :, :0] if name == "q" else x[..., :0]
            return None

        names = {"q": attention.query, "k": attention.key, "v": attention.value}
        return [
            *(Tap(name, partial(take, key)) for key, name in names.items()),
            Tap(attention.result, attend, True),
        ]

    def last_taps(self, layer: int) -> list[Tap]:
        """Hooks by which the last block works only on tokens that are read, keys and values aside."""

        def narrow(x: Tensor, hook: Any) -> Tensor:
            return x[self.read_nodes.like(x)[0]]

        def widen(x: Tensor, hook: Any) -> Tensor:
            return x.new_zeros(len(self.ids), *x.shape[1:]).index_copy_(0, self.read_nodes.like(x)[0], x)

        hook = self.net.hook
        return [
            tap
            for part in self.layout.thinned
            for tap in (Tap(hook(layer, f"{part}.hook_in"), narrow), Tap(hook(layer, f"{part}.hook_out"), widen, True))
        ]


class PackedLayout:
    """Cuts the tree of some jobs into batches, and carries shared keys and values between them."""

    def __init__(self, plan: Plan, jobs: Sequence[Job], *, thin: bool, hollow: bool) -> None:
        self.plan, self.jobs, self.hollow, net = plan, jobs, hollow, plan.net
        marks: dict[Hashable, int] = {}
        paths = [_path(job, marks) for job in jobs]
        self.order = sorted(range(len(jobs)), key=lambda i: sort_key(paths[i]))
        self.paths = [paths[i] for i in self.order]
        self.shared = [0, *map(shared_length, self.paths, self.paths[1:])]
        self.attention = [Attention.of(net, layer) for layer in range(net.n_layers)]
        self.thinned = [part for part in THINNED if thin and net.has(f"{part}.hook_in")]
        self.tile = 128 if net.device.type == "cpu" else 1024
        self.carry: Carry = {}

    def carried(self, start: int) -> int:
        """How many nodes a batch that begins here takes over. The node that it reads is never one."""
        return min(self.shared[start], len(self.paths[start]) - 1) if start < len(self.paths) else 0

    def batch(self, start: int, tokens: int, most: int) -> tuple[PackedBatch, int, int]:
        """The batch that begins at `start` in `order`, where it ends, and its tokens."""
        end, size = start + 1, len(self.paths[start]) - self.carried(start)
        while end < len(self.paths) and end - start < most:
            if size + (more := max(1, len(self.paths[end]) - self.shared[end])) > tokens:
                break
            end, size = end + 1, size + more
        return PackedBatch(self, start, end), end, size

    def finish(self, batch: Any) -> None:
        """Take over a batch's keys and values once it has succeeded, so that a failed one can be tried again."""
        self.carry = batch.carry
