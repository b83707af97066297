"""A decoder as a graph: what writes to the stream, what reads from it, and the edges between the two.

Senders and receivers are numbered in the order in which they run.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ...errors import TrajectoryError, listing
from ...results.schema import Array, objects
from ..network import Network, tensors
from ..unembedding import Norm, Unembedding
from .capabilities import CheckFailed, Wiring, distance, probe_ids
from .examining import watch
from .hooks import Point, evaluating, paused, unwrapped
from .outputs import OutputMap, layer_scales
from .sites import PROJECTIONS, Site

LETTERS = {"attention": "a", "state_space": "s", "mlp": "m"}


@dataclass(frozen=True)
class BranchSenders:
    """The senders of one branch: the whole of it, or each of its heads.

    Attributes:
        weight: For heads, their part of the output matrix, over (head, d_head, d).
        bias: For heads, what the branch writes besides them. It is no sender's, so no edge can patch it.
    """

    site: Site
    senders: range
    heads: Site | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


@dataclass(frozen=True)
class Projection:
    """The receivers of one input of attention. Each makes ``weight · norm(stream) + bias``, over (head, width)."""

    site: Site
    receivers: range
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Block:
    """One block's part of the graph.

    Attributes:
        norm: Ahead of the projections.
        entry: The receiver that takes the block's input as it is: a mixer without projections, or a parallel MLP.
        mlp: The receiver that takes the stream after the mixers, unless the block is parallel.
        branches: The mixers in the order in which they run, and then the MLP.
        scale: What the block multiplies the stream by at its end.
    """

    input: Site
    output: Site
    norm: Norm | None
    projections: Sequence[Projection]
    entry: int | None
    mlp: int | None
    branches: Sequence[BranchSenders]
    scale: float

    def normed(self, stream: Tensor) -> Tensor:
        """What the projections multiply."""
        return self.norm(stream) if self.norm else stream


@dataclass
class Graph:
    """The graph of one model. Edges are numbered by receiver, and then by sender.

    Attributes:
        n_before: For each receiver, how many senders have an edge to it.
        sender_layers, receiver_layers: The block of each.
    """

    net: Network
    wiring: Wiring
    blocks: list[Block] = field(default_factory=list)
    senders: list[str] = field(default_factory=lambda: ["input"])
    receivers: list[str] = field(default_factory=list)
    n_before: list[int] = field(default_factory=list)
    sender_layers: list[int] = field(default_factory=lambda: [0])
    receiver_layers: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, net: Network, wiring: Wiring) -> "Graph":
        """Heads are senders and receivers of their own wherever a short pass shows that they can be."""
        if not net.causal:
            raise CheckFailed("it is no decoder")
        if wiring.block == "post_norm":
            raise CheckFailed("it normalises the stream itself after each branch, so the senders do not add up")
        if others := set(wiring.branches) - LETTERS.keys():
            raise CheckFailed(f"its blocks also have a {listing(others)}, which reaches them outside the stream")
        points = [site.point for name in ("input", "heads", *wiring.branches) for site in wiring.sites.of(name)]
        inputs = [net.hook(layer, name) for layer in range(net.n_layers) for name in PROJECTIONS.values()]
        with paused(net.modules), evaluating(net.modules):
            seen = watch(net, probe_ids(net, 4)[None].to(net.device), [*points, *filter(net.points.get, inputs)])
        graph = cls(net, wiring)
        unembedding = Unembedding.of(net)
        for layer, scale in enumerate(layer_scales(net)):
            graph._add_block(unembedding, layer, scale, seen)
        graph._add_receivers(["logits"], net.n_layers - 1)
        return graph

    def _add_block(self, unembedding: Unembedding, layer: int, scale: float, seen: Mapping[Point, Tensor]) -> None:
        wiring = self.wiring
        sites = wiring.sites
        mixers = [sites.at(name, layer) for name in wiring.branches if name != "mlp"]
        mixers.sort(key=lambda site: list(seen).index(site.point))
        heads = sites.by_component.get("heads", {}).get(layer) if wiring.mixers[layer] == "attention" else None
        norm = _first_norm(self.net, layer)
        stream = seen[sites.at("input", layer).point]
        projections = self._add_projections(heads, norm, stream, seen) if heads else []
        unsplit = [site for site in mixers if not (projections and site.component == "attention")]
        is_parallel = wiring.block == "parallel"
        if is_parallel and unsplit:
            raise CheckFailed("its mixer and its MLP share one input, which cannot be split")
        entry = mlp = None
        if unsplit or is_parallel:
            (entry,) = self._add_receivers([f"{LETTERS[unsplit[0].component] if unsplit else 'm'}{layer}"], layer)
        branches = [self._add_branch(site, heads, unembedding, seen) for site in mixers]
        if not is_parallel:
            (mlp,) = self._add_receivers([f"m{layer}"], layer)
        branches.append(self._add_branch(sites.at("mlp", layer), None, unembedding, seen))
        ends = (sites.at("input", layer), sites.at("output", layer))
        self.blocks.append(Block(*ends, norm, projections, entry, mlp, branches, scale))

    def _add_projections(
        self, heads: Site, norm: Norm | None, stream: Tensor, seen: Mapping[Point, Tensor]
    ) -> list[Projection]:
        net = self.net
        stream = stream.to(net.device, working_dtype(net))
        splits = self.wiring.splits
        found = {}
        for letter, suffix in PROJECTIONS.items():
            point = net.hook(heads.layer, suffix)
            if point not in seen or (parameters := _projection(net, heads.layer, letter)) is None:
                return []
            weight, bias = parameters
            actual = seen[point].flatten(1)
            if point not in splits:
                made = (norm(stream) if norm else stream) @ weight.to(stream).T + bias.to(stream)
                splits[point] = made.shape == actual.shape and distance(made, actual) <= net.tolerance
            if not splits[point]:
                return []
            count = heads.shape[0] if letter == "q" else len(weight) // heads.shape[1]
            found[letter] = (point, weight.unflatten(0, (count, -1)), bias.unflatten(0, (count, -1)))
        projections = []
        for letter, (point, weight, bias) in found.items():
            kind = "h" if len(weight) == heads.shape[0] else "kv"
            names = [f"a{heads.layer}.{kind}{head}<{letter}>" for head in range(len(weight))]
            site = Site(f"{letter}_projection", heads.layer, point, tuple(seen[point].shape[1:]))
            projections.append(Projection(site, self._add_receivers(names, heads.layer), weight, bias))
        return projections

    def _add_branch(
        self, site: Site, heads: Site | None, unembedding: Unembedding, seen: Mapping[Point, Tensor]
    ) -> BranchSenders:
        name = f"{LETTERS[site.component]}{site.layer}"
        if heads and site.component == "attention":
            output = OutputMap.of(self.net, unembedding, heads)
            is_plain = output.norm is None and output.weight.is_floating_point()
            splits = self.wiring.splits
            if is_plain and site.point not in splits:
                made = output(unembedding.widen(seen[heads.point]))
                splits[site.point] = distance(made, seen[site.point] * site.scale) <= self.net.tolerance
            if is_plain and splits[site.point]:
                senders = self._add_senders([f"{name}.h{head}" for head in range(heads.shape[0])], site.layer)
                weight = output.weight.unflatten(0, heads.shape)
                if output.multiplier != 1:
                    weight = weight * output.multiplier
                bias = None if output.bias is None else output.bias * output.multiplier
                return BranchSenders(site, senders, heads, weight, bias)
        return BranchSenders(site, self._add_senders([name], site.layer))

    def _add_senders(self, names: list[str], layer: int) -> range:
        self.senders += names
        self.sender_layers += [layer] * len(names)
        return range(len(self.senders) - len(names), len(self.senders))

    def _add_receivers(self, names: list[str], layer: int) -> range:
        self.receivers += names
        self.receiver_layers += [layer] * len(names)
        self.n_before += [len(self.senders)] * len(names)
        return range(len(self.receivers) - len(names), len(self.receivers))

    @cached_property
    def sites(self) -> list[Site]:
        """Those at which the senders are recorded."""
        branches = [branch for block in self.blocks for branch in block.branches]
        return [self.blocks[0].input, *(site for own in branches for site in (own.site, own.heads) if site)]

    @cached_property
    def columns(self) -> dict[Site, slice]:
        """Where each of those lies in a token's record, which holds them all side by side."""
        ends = np.cumsum([0, *(np.prod(site.shape) for site in self.sites)])
        return {site: slice(start, end) for site, start, end in zip(self.sites, ends, ends[1:], strict=False)}

    @cached_property
    def zero_record(self) -> Tensor:
        """A token's record where every sender writes zeros. An attention then still writes its bias."""
        record = torch.zeros(self.columns[self.sites[-1]].stop, dtype=working_dtype(self.net), device=self.net.device)
        for block in self.blocks:
            for branch in block.branches:
                if branch.bias is not None:
                    record[self.columns[branch.site]] = branch.bias.to(record)
        return record

    @cached_property
    def first_edges(self) -> Array:
        """Each receiver's first edge, and then the number of all edges."""
        return np.cumsum([0, *self.n_before])

    @property
    def n_edges(self) -> int:
        return int(self.first_edges[-1])

    @cached_property
    def edges(self) -> tuple[Array, Array]:
        """Each edge's receiver and sender."""
        receivers, senders = np.nonzero(np.arange(len(self.senders)) < np.array(self.n_before)[:, None])
        return receivers, senders

    def names(self, edges: Array | slice = slice(None)) -> pd.Index:
        """Those of some edges, or of all. As objects, a million strings need no conversion there and back."""
        receivers, senders = (ends[edges] for ends in self.edges)
        return pd.Index((objects(self.senders) + "->")[senders] + objects(self.receivers)[receivers], dtype=object)

    def numbers(self, names: Iterable[str]) -> Array:
        """The edges of these names, in the graph's order."""
        senders = {name: number for number, name in enumerate(self.senders)}
        starts = self.first_edges
        receivers = {name: range(starts[number], starts[number + 1]) for number, name in enumerate(self.receivers)}
        numbers = set()
        for name in names:
            sender, _, receiver = str(name).partition("->")
            if senders.get(sender, np.inf) >= len(receivers.get(receiver, ())):
                examples = self.names(np.linspace(0, self.n_edges - 1, 6).astype(int))
                raise TrajectoryError(
                    f"{self.net.name} has no edge {name!r}. An edge joins a sender to a later receiver, as in "
                    f"{listing(examples)}."
                )
            numbers.add(receivers[receiver][senders[sender]])
        return np.array(sorted(numbers), int)


def working_dtype(net: Network) -> torch.dtype:
    """The precision in which senders and directions are added up."""
    return torch.promote_types(net.dtype, torch.float32)


def _first_norm(net: Network, layer: int) -> Norm | None:
    module = dict(net.blocks[layer].named_children()).get("ln1")
    if module is None:
        return None
    norm = Norm.of(module, net.model.cfg.d_model, net.device, net.dtype)
    return replace(norm, gain=norm.gain.to(working_dtype(net)), shift=norm.shift.to(working_dtype(net)))


def _projection(net: Network, layer: int, letter: str) -> tuple[Tensor, Tensor] | None:
    """The weight over (output, d) and the bias; None if they are quantised."""
    attention = net.blocks[layer].attn
    if net.is_bridge:
        weight, bias = tensors(unwrapped(getattr(attention, letter)), "weight", "bias")
    else:  # shared keys and values are stored under names that begin with an underscore
        names = [f"{kind}_{letter.upper()}" for kind in "Wb"]
        weight, bias = tensors(attention, *(f"_{name}" if hasattr(attention, f"_{name}") else name for name in names))
        weight = weight.mT.flatten(0, 1)
    if weight is None or not weight.is_floating_point() or weight.shape[1] != net.model.cfg.d_model:
        return None
    return weight, weight.new_zeros(len(weight)) if bias is None else bias.flatten()
