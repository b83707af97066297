"""Estimating the shift of every edge: its sender's change · the metric's gradient at its receiver."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ...edits.sources import Prompted
from ...edits.units import Unit
from ...engine.gradients import Slope
from ...models.wiring.graph import Block, Graph, Projection, working_dtype
from ...models.wiring.sites import Site
from ...results.schema import Array
from ...stats.independence import count
from ...stats.intervals import POWERS, sums_of_totals
from ...work.tasks import Tick
from ..integrating import Route
from .study import Pairs, Study

TOKENS_AT_ONCE = 384  # of the prompts of one round
POSITIONS_AT_ONCE = 32


def summed_shifts(study: Study, bundles: Sequence[Array], edges: Array, steps: int | None, tick: Tick) -> Array:
    """For each bundle of whole groups of prompts, the `power_sums` of their shifts. Without steps those are exact."""
    rows = np.concatenate([own[np.argsort(study.groups[own], kind="stable")] for own in bundles])
    bundle_of = np.repeat(np.arange(len(bundles)), list(map(len, bundles)))
    ends_group = np.diff(study.groups[rows], append=-1) != 0
    powers = POWERS if count(study.groups) < len(study.groups) else POWERS[:4]
    sums = np.zeros((len(bundles), len(powers), len(edges)))
    total = np.zeros(len(edges))
    size = 0
    for places in study.session.rounds(rows, TOKENS_AT_ONCE):
        pairs = study.pairs(rows[places], with_own=steps is not None)
        shifts = pairs.exact_shifts(edges) if steps is None else estimates(pairs, edges, steps)
        for place, own in zip(places, shifts, strict=True):
            total = total + own
            size += 1
            if ends_group[place]:
                sums[bundle_of[place]] += sums_of_totals(total[None], np.array([size]), powers)
                total = np.zeros(len(edges))
                size = 0
        tick(len(places))
    return sums


def estimates(pairs: Pairs, edges: Array, steps: int) -> Array:
    """Over (prompt, edge)."""
    study = pairs.study
    graph = study.graph
    receivers, senders = (ends[edges] for ends in graph.edges)
    positions = [filling.positions for filling in pairs.fillings]
    totals = np.zeros((len(pairs.full), len(edges)))
    for route, first, served in _routes(pairs, steps):
        is_served = np.isin(senders, served)
        if not is_served.any():
            continue
        sites = [site for block in graph.blocks[first:] for site in _watched(block)] + [graph.blocks[-1].output]
        by_part = route.slopes(study.session, pairs.gauge, pairs.parts, pairs.targets, sites, positions)
        for pieces in _pieces([record.shape[1] for record in pairs.records]):
            changes = [_changes(graph, pairs.own[part], pairs.records[part][0], some) for part, some in pieces]
            slopes = _stacked(graph, [(by_part[part], some) for part, some in pieces])
            for (part, _), products in zip(pieces, _products(graph, first, changes, slopes), strict=True):
                totals[pairs.parts[part].row] += np.where(is_served, products[receivers, senders], 0)
    return totals


def _pieces(lengths: Sequence[int]) -> Iterator[list[tuple[int, slice]]]:
    """Parts, each with some of its positions, in groups that go through the weights together."""
    group: list[tuple[int, slice]] = []
    for part, length in enumerate(lengths):
        for start in range(0, length, POSITIONS_AT_ONCE):
            group.append((part, slice(start, min(length, start + POSITIONS_AT_ONCE))))
            if sum(some.stop - some.start for _, some in group) >= POSITIONS_AT_ONCE:
                yield group
                group = []
    if group:
        yield group


def _routes(pairs: Pairs, steps: int) -> Iterator[tuple[Route, int, range]]:
    """Each with its first block, and the senders that it serves. Only a prompt has embeddings that can be moved."""
    study = pairs.study
    graph = study.graph
    if not steps or isinstance(study.source, Prompted):
        yield Route(steps, [study.senders.embedding] if steps else [], pairs.fillings), 0, range(len(graph.senders))
        return
    yield Route(steps, [Unit((graph.blocks[0].input,))], pairs.fillings), 0, range(1)
    for branch in (branch for block in graph.blocks for branch in block.branches):
        yield Route(steps, [Unit((branch.heads or branch.site,))], pairs.fillings), branch.site.layer, branch.senders


def _watched(block: Block) -> list[Site]:
    return [block.input, *(own.site for own in block.projections), block.branches[0].site, block.branches[-1].site]


def _stacked(graph: Graph, pieces: Sequence[tuple[Sequence[dict[Site, Slope]], slice]]) -> dict[Site, Slope]:
    """Over (step, position, ...), with the pieces' positions side by side."""

    def stack(site: Site, field: int) -> Tensor:
        by_piece = [torch.stack([step[site][field][some] for step in steps]) for steps, some in pieces]
        return torch.cat(by_piece, 1).to(graph.net.device, working_dtype(graph.net))

    return {site: Slope(stack(site, 0), stack(site, 1)) for site in pieces[0][0][0]}


def _changes(graph: Graph, own: dict[Site, Tensor], record: Tensor, positions: slice) -> Tensor:
    """Each sender's output in the source minus its own, over (sender, position × d), before any block's scale."""

    def change(site: Site) -> Tensor:
        source = record[positions, graph.columns[site]].unflatten(1, site.shape)
        like = (graph.net.device, working_dtype(graph.net))
        return source.to(*like) - own[site][positions].to(*like)

    changes = [change(graph.blocks[0].input)[None]]
    scale = 1.0
    for block in graph.blocks:
        for branch in block.branches:
            moved = change(branch.heads or branch.site) / scale
            changes.append(moved[None] if branch.weight is None else moved.transpose(0, 1) @ branch.weight.to(moved))
        scale *= block.scale
    return torch.cat(changes).flatten(1)


def _products(graph: Graph, first: int, changes: Sequence[Tensor], slopes: dict[Site, Slope]) -> Array:
    """Over (piece, receiver, sender), for the receivers from block `first` on."""
    products = changes[0].new_zeros(len(changes), len(graph.receivers), len(graph.senders))
    widths = [own.shape[1] for own in changes]
    scales = np.cumprod([1.0, *(block.scale for block in graph.blocks)])

    def enter(receiver: int, gradients: Tensor, layer: int) -> None:
        n_before = graph.n_before[receiver]
        for piece, own in enumerate(gradients.flatten(1).split(widths, 1)):
            product = own @ changes[piece][:n_before].T
            products[piece, receiver : receiver + len(gradients), :n_before] = product * scales[layer]

    for layer, block in enumerate(graph.blocks[first:], first):
        at_input, after_mixers, after_mlp = (
            slopes[site].gradient.mean(0) for site in (block.input, block.branches[0].site, block.branches[-1].site)
        )
        rest = at_input - after_mixers
        for projection in block.projections:
            gradients = _through_the_norm(block, projection, slopes)
            enter(projection.receivers[0], gradients, layer)
            rest = rest - gradients.sum(0)
        if block.entry is not None:
            enter(block.entry, rest[None], layer)
        if block.mlp is not None:
            enter(block.mlp, (after_mixers - after_mlp)[None], layer)
    enter(len(graph.receivers) - 1, slopes[graph.blocks[-1].output].gradient.mean(0)[None], -1)
    return np.asarray(products.cpu().numpy())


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
