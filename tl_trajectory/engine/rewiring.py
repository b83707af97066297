"""The hooks that patch edges, in any layout.

A receiver's input is a base stream plus the changes of the senders that have an edge to it. Between blocks the model's
stream holds what the logits have received so far. Within a block it is set to each receiver's input in turn, after it
has been read. Only heads that have an edge get a stream of their own.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..errors import TrajectoryError
from ..models.wiring.graph import Block, BranchSenders, Projection, working_dtype
from ..models.wiring.hooks import Tap
from ..models.wiring.sites import OTHER, Site
from ..results.schema import Array
from .jobs import Effects, Rewiring
from .reading import OnDevice
from .writing import Placement

# Takes some tokens' state and their activation over (token, ...), and gives the new activation, or None.
Step = Callable[["_Rewired", Tensor], Tensor | None]


class _Rewired:
    """The tokens of one pass that have one rewiring.

    Attributes:
        senders, receivers: Those that have an edge. `matrix` holds the edges between them.
        changes: Of the senders that have run, their output minus the source's, over (sender, token, d).
        base: The stream that a receiver without an edge gets.
        received: What the logits have received.
        normed: For each projection of the present block, the normalised inputs of its heads that have an edge.
    """

    def __init__(self, rewiring: Rewiring, placements: Sequence[Placement]) -> None:
        self.graph = graph = rewiring.graph
        self.keeps = rewiring.keeps
        self.records = [_record_of(placement) for placement in placements]
        self.layers = rewiring.layers
        rows = np.concatenate([placement.rows for placement in placements])
        self.cells = OnDevice(rows, np.concatenate([placement.columns for placement in placements]))
        receivers, senders = (ends[rewiring.edges] for ends in graph.edges)
        self.receivers = np.union1d(receivers, [len(graph.receivers) - 1])
        self.senders = np.unique(senders)
        like = torch.empty(0, dtype=working_dtype(graph.net), device=graph.net.device)
        places = OnDevice(np.searchsorted(self.receivers, receivers), np.searchsorted(self.senders, senders)).like(like)
        weights = like.new_ones(len(senders)) if rewiring.weights is None else rewiring.weights.to(like)
        self.matrix = like.new_zeros(len(self.receivers), len(self.senders))
        self.matrix = self.matrix.index_put(tuple(places), weights if self.keeps else -weights)
        self.changes = like.new_zeros(0, len(rows), graph.blocks[0].input.shape[0])
        self.base = self.received = self.entered = self.fed = self.heads = like
        self.normed: dict[Site, Tensor] = {}

    def _source(self, site: Site) -> Tensor:
        columns = self.graph.columns[site]
        return torch.cat([record[:, columns] for record in self.records]).to(self.matrix).unflatten(1, site.shape)

    def _inputs(self, rows: slice, base: Tensor) -> Tensor:
        """Those of some of `receivers`, over (receiver, token, d)."""
        return base + torch.tensordot(self.matrix[rows, : len(self.changes)], self.changes, 1)

    def _input(self, receiver: int | None) -> Tensor:
        rows, own = _among(self.receivers, range(0) if receiver is None else range(receiver, receiver + 1))
        return self._inputs(rows, self.base)[0] if len(own) else self.base

    def _send(self, present: Tensor, site: Site, senders: range, changes: Tensor | None = None) -> Tensor:
        """Take in a branch's output, and give what reaches the logits of it."""
        columns, own = _among(self.senders, senders)
        base = self._source(site) if self.keeps else present
        reaching = base
        if len(own):
            changes = (present - self._source(site))[None] if changes is None else changes
            self.changes = torch.cat([self.changes, changes])
            reaching = base + torch.tensordot(self.matrix[-1, columns], changes, 1)
        self.base = self.base + base
        self.received = self.received + reaching
        return reaching

    def enter(self, stream: Tensor, block: Block) -> Tensor | None:
        if block.input.layer == 0:
            self.base = self.received = torch.zeros_like(stream)
            return self._send(stream, block.input, range(1))
        if block.input.layer - 1 not in self.layers:
            self.base = self.received = stream
        return None

    def feed(self, stream: Tensor, block: Block) -> Tensor:
        self.entered = self.base  # another mixer may run ahead of the projections
        self.fed = self._input(block.entry)
        if block.projections:  # in one product, since each costs a gradient of the size of all changes
            groups = [_among(self.receivers, projection.receivers)[0] for projection in block.projections]
            normed = block.normed(self._inputs(slice(groups[0].start, groups[-1].stop), self.entered))
            by_projection = normed.split([rows.stop - rows.start for rows in groups])
            self.normed = {own.site: inputs for own, inputs in zip(block.projections, by_projection, strict=True)}
        return self.fed

    def project(self, activation: Tensor, block: Block, projection: Projection) -> Tensor | None:
        _, heads = _among(self.receivers, projection.receivers)
        if block.entry is None and not len(heads):
            return None
        by_head = activation.reshape(len(activation), len(projection.weight), -1)
        weight = projection.weight.to(activation)
        bias = projection.bias.to(activation)
        if block.entry is not None:  # the block's input was another receiver's
            by_head = torch.einsum("td,hwd->thw", block.normed(self.entered), weight) + bias
        index = torch.as_tensor(heads, device=activation.device)
        own = (self.normed[projection.site] @ weight[index].mT + bias[index, None]).transpose(0, 1)
        return by_head.index_copy(1, index, own).reshape(activation.shape)

    def show_heads(self, heads: Tensor, branch: BranchSenders) -> Tensor:
        """What reaches the logits of each head, for those who read there."""
        assert branch.heads is not None
        self.heads = heads
        source = self._source(branch.heads)
        columns, own = _among(self.senders, branch.senders)
        shares = heads.new_zeros(len(branch.senders))
        shares[own.tolist()] = self.matrix[-1, columns].detach()
        return (source if self.keeps else heads) + shares[:, None] * (heads - source)

    def restore_heads(self, shown: Tensor) -> Tensor:
        return self.heads

    def send(self, output: Tensor, branch: BranchSenders) -> Tensor:
        changes = None
        _, own = _among(self.senders, branch.senders)
        if branch.heads and branch.weight is not None and len(own):
            moved = (self.heads - self._source(branch.heads))[:, own.tolist()]
            changes = moved.transpose(0, 1) @ branch.weight[own.tolist()].to(moved)
        return self._send(output * branch.site.scale, branch.site, branch.senders, changes) / branch.site.scale

    def feed_mlp(self, output: Tensor, block: Block, branch: BranchSenders) -> Tensor:
        """What a mixer must write for the stream after the mixers to be the MLP's input."""
        if branch is not block.branches[-2]:
            return torch.zeros_like(output)
        return (self._input(block.mlp) - self.fed) / branch.site.scale

    def leave(self, stream: Tensor, block: Block) -> Tensor:
        if block.scale != 1:
            self.base = self.base * block.scale
            self.received = self.received * block.scale
            self.changes = self.changes * block.scale
        return self.received


def _record_of(placement: Placement) -> Tensor:
    """The source's senders at the placed tokens. A run of tokens needs no copy."""
    values = placement.patch.values
    offsets = placement.offsets
    assert values is not None
    is_run = offsets[-1] - offsets[0] + 1 == len(offsets)
    return values[0, offsets[0] : offsets[-1] + 1] if is_run else values[0, offsets]


def _among(numbers: Array, wanted: range) -> tuple[slice, Array]:
    """Where some consecutive senders or receivers lie among sorted ones, and which of them are there."""
    first, end = np.searchsorted(numbers, [wanted.start, wanted.stop]).tolist()
    return slice(first, end), numbers[first:end] - wanted.start


def _steps(block: Block) -> Iterator[tuple[Site, Step, bool]]:
    """What is done at each site of a block, and whether that comes after the site is read."""
    yield block.input, partial(_Rewired.enter, block=block), False
    yield block.input, partial(_Rewired.feed, block=block), True
    for projection in block.projections:
        yield projection.site, partial(_Rewired.project, block=block, projection=projection), False
    for branch in block.branches:
        if branch.heads:
            yield branch.heads, partial(_Rewired.show_heads, branch=branch), False
            yield branch.heads, _Rewired.restore_heads, True
        yield branch.site, partial(_Rewired.send, branch=branch), False
        if block.mlp is not None and branch is not block.branches[-1]:
            yield branch.site, partial(_Rewired.feed_mlp, block=block, branch=branch), True
    yield block.output, partial(_Rewired.leave, block=block), False


def rewiring_taps(placements: Sequence[Placement]) -> tuple[list[Tap], list[Tap]]:
    """The hooks that run before a site is read, and those that run after."""
    by_rewiring: dict[Rewiring, list[Placement]] = {}
    for placement in placements:
        if isinstance(placement.patch.action, Rewiring):
            by_rewiring.setdefault(placement.patch.action, []).append(placement)
    groups = [_Rewired(rewiring, own) for rewiring, own in by_rewiring.items()]
    taps: tuple[list[Tap], list[Tap]] = ([], [])
    for block in groups[0].graph.blocks if groups else ():
        busy = [group for group in groups if block.input.layer in group.layers]
        for site, step, is_late in _steps(block) if busy else ():
            taps[is_late].append(Tap(site.point, partial(_apply, step, busy)))
    return taps


def _apply(step: Step, groups: Sequence[_Rewired], activation: Tensor, hook: object) -> Tensor | None:
    changed = []
    for group in groups:
        rows, columns = group.cells.like(activation)
        if (new := step(group, activation[rows, columns].to(group.matrix))) is not None:
            changed.append((rows, columns, new.to(activation)))
    if not changed:
        return None
    rows, columns, values = (torch.cat(parts) for parts in zip(*changed, strict=True))
    return activation.index_put((rows, columns), values)


def require_room_for_edges(effects: Effects) -> None:
    """Refuse what a circuit would silently undo, since it sets the stream and splits attention by itself."""
    others = [patch for patch in effects.patches if not isinstance(patch.action, Rewiring)]
    n_circuits = len(effects.patches) - len(others)
    is_undone = any(patch.sites[0].actual in ("input", "output", "attention", OTHER) for patch in others)
    if n_circuits and (n_circuits > 1 or is_undone or effects.skipped):
        raise TrajectoryError(
            "A Circuit sets every receiver's input, so it does not go with another Circuit, skipped blocks, or edits "
            "of the stream or of a whole attention. Edit heads, neurons or MLPs instead, or leave their edges out."
        )
