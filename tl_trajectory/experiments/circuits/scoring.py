"""Estimating the shift of every edge: its sender's change · the metric's gradient at its receiver."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...edits.sources import Prompted
from ...edits.units import Unit
from ...engine.gradients import Slope
from ...engine.reading import OnDevice, side_by_side
from ...models.wiring.graph import Block, Graph, Projection, working_dtype
from ...models.wiring.sites import Site
from ...results.schema import Array
from ..integrating import Route
from .study import PairedRound


def estimates(pairs: PairedRound, edges: Array, steps: int) -> Tensor:
    """Over (prompt, edge), on the model's device."""
    study = pairs.study
    graph = study.graph
    like = torch.empty(0, dtype=working_dtype(graph.net), device=graph.net.device)
    totals = like.new_zeros(len(pairs.prompts.encoded), graph.n_edges)
    positions = [alignment.positions for alignment in pairs.alignments]
    senders = np.unique(graph.edges[1][edges])
    sources = side_by_side(pairs.records)[0]
    for route, first, served in _routes(pairs, steps) if any(positions) else ():
        if not np.isin(senders, served).any():
            continue
        slopes = route.slopes(pairs.prompts, study.watched(first), positions)
        for owners, places in _pieces(pairs):
            index = OnDevice(places.ravel().clip(0))
            changes = _changes(graph, pairs.own, sources, index, like).unflatten(1, places.shape)
            changes = changes * torch.as_tensor(places[..., None] >= 0, device=like.device)
            own_slopes = {site: _at(slope, index, like) for site, slope in slopes.items()}
            rows = torch.as_tensor(owners, device=like.device)
            for receiver, gradients in _at_receivers(graph, first, own_slopes):
                n_before = graph.n_before[receiver]
                sent = slice(served.start, min(served.stop, n_before))
                by_piece = gradients.unflatten(1, places.shape).flatten(2).transpose(0, 1)
                products = by_piece @ changes[sent].flatten(2).permute(1, 2, 0)
                received = totals[:, graph.first_edges[receiver] : graph.first_edges[receiver + len(gradients)]]
                received.unflatten(1, (-1, n_before))[..., sent].index_add_(0, rows, products)
    return totals[:, torch.as_tensor(edges, device=like.device)]


def _pieces(pairs: PairedRound) -> Iterator[tuple[Array, Array]]:
    """Runs of one part's positions that go through the weights together.

    Each gives the prompt of every run, and over (run, position) the places among all positions, filled up with −1.
    """
    graph = pairs.study.graph
    most = pairs.study.session.runner.budget.at_once(len(graph.senders) * graph.blocks[0].input.shape[0])
    ends = np.cumsum([0, *(len(alignment.positions) for alignment in pairs.alignments)])
    runs = []
    for part, first, end in zip(pairs.prompts.parts, ends, ends[1:], strict=False):
        runs += [(min(most, end - start), start, part.row) for start in range(first, end, most)]
    runs.sort(reverse=True)
    while runs:
        longest = runs[0][0]
        lengths, starts, owners = np.array(runs[: most // longest]).T
        offsets = np.arange(longest)
        yield owners, np.where(offsets < lengths[:, None], starts[:, None] + offsets, -1)
        del runs[: len(owners)]


def _at(slope: Slope, index: OnDevice, like: Tensor) -> Slope:
    return Slope(*(values[:, index.like(values)[0]].to(like) for values in slope))


def _routes(pairs: PairedRound, steps: int) -> Iterator[tuple[Route, int, range]]:
    """Each with its first block, and the senders that it serves. Only a prompt has embeddings that can be moved."""
    study = pairs.study
    graph = study.graph
    if not steps or isinstance(study.source, Prompted):
        yield Route(steps, [study.senders.embedding] if steps else [], pairs.alignments), 0, range(len(graph.senders))
        return
    yield Route(steps, [Unit((graph.blocks[0].input,))], pairs.alignments), 0, range(1)
    for branch in (branch for block in graph.blocks for branch in block.branches):
        yield Route(steps, [Unit((branch.heads or branch.site,))], pairs.alignments), branch.site.layer, branch.senders


def _changes(graph: Graph, own: dict[Site, Tensor], sources: Tensor, index: OnDevice, like: Tensor) -> Tensor:
    """Each sender's output in the source minus its own, over (sender, position, d), before any block's scale."""
    record = sources[index.like(sources)[0]].to(like)

    def change(site: Site) -> Tensor:
        return record[:, graph.columns[site]].unflatten(1, site.shape) - own[site][index.like(own[site])[0]].to(like)

    changes = [change(graph.blocks[0].input)[None]]
    scale = 1.0
    for block in graph.blocks:
        for branch in block.branches:
            moved = change(branch.heads or branch.site) / scale
            changes.append(moved[None] if branch.weight is None else moved.transpose(0, 1) @ branch.weight.to(moved))
        scale *= block.scale
    return torch.cat(changes)


def _at_receivers(graph: Graph, first: int, slopes: dict[Site, Slope]) -> Iterator[tuple[int, Tensor]]:
    """From block `first` on: the first of some receivers, and their gradients over (receiver, position, d)."""
    scales = np.cumprod([1.0, *(block.scale for block in graph.blocks)]).tolist()
    for block, scale in zip(graph.blocks[first:], scales[first:], strict=False):
        at_input, after_mixers, after_mlp = (
            slopes[site].gradient.mean(0) for site in (block.input, block.branches[0].site, block.branches[-1].site)
        )
        rest = at_input - after_mixers
        for projection in block.projections:
            gradients = _through_the_norm(block, projection, slopes)
            yield projection.receivers[0], gradients if scale == 1 else scale * gradients
            rest = rest - gradients.sum(0)
        if block.entry is not None:
            yield block.entry, scale * rest[None]
        if block.mlp is not None:
            yield block.mlp, scale * (after_mixers - after_mlp)[None]
    yield len(graph.receivers) - 1, scales[-1] * slopes[graph.blocks[-1].output].gradient.mean(0)[None]


def _through_the_norm(block: Block, projection: Projection, slopes: dict[Site, Slope]) -> Tensor:
    """The mean gradient at each head's own input, over (head, position, d).

    A norm takes x to gain · u + shift, with u = x / σ after any centring. So a gradient g at a head goes back to
    gain · Wᵀg / σ, centred, less u · (g · W(gain · u)) / (d σ). Steps are summed before the one product with W.
    """
    stream = slopes[block.input].activation
    weight = projection.weight.to(stream)
    output, gradient = (values.reshape(*stream.shape[:2], *weight.shape[:2]) for values in slopes[projection.site])
    norm = block.norm
    if norm is None:
        return gradient.mean(0).transpose(0, 1) @ weight
    gradient = gradient / norm.scale(stream)[..., None] / len(stream)
    direct = norm.centered(gradient.sum(0).transpose(0, 1) @ weight * norm.gain)
    along = (gradient * (output - projection.bias.to(stream) - weight @ norm.shift)).sum(-1)
    unit = norm.centered(stream) / norm.scale(stream)
    return direct - torch.einsum("kph,kpd->hpd", along, unit) / stream.shape[-1]
