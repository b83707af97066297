"""`Circuit`: the edit under which only some edges carry the prompt's own activations."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

import numpy as np
import torch
import xarray as xr

from ..analysis.load import load
from ..engine.jobs import NO_EFFECTS, Effects, Patch, Rewiring
from ..engine.selfcheck import checked_graph
from ..errors import TrajectoryError, check_flags, listing
from ..models.wiring.graph import Graph
from ..models.wiring.sites import Site
from ..prompts.collection import Prompts
from ..prompts.hashing import digest
from ..results.record import Record
from ..results.schema import Array
from ..results.selection import require
from ..results.storage import circuit_json
from .base import Edit
from .pairing import Alignment, SourcePairing
from .plan import Plan, Scope
from .positions import Align, Positions
from .sources import SourceRule, Sources, source_of
from .units import ByLayer, Members, Unit


class Senders:
    """What every sender writes in the sources of some prompts."""

    def __init__(self, scope: Scope, source: SourceRule, align: Align | None, asks: bool = False) -> None:
        if scope.net.user_hooks():
            raise TrajectoryError("Edges set the stream, and would undo the hooks that are on the model. Remove those.")
        self.graph = checked_graph(scope.net, scope.wiring)
        self.embedding = Unit(scope.wiring.sites.of("embedding"))
        units = [Unit((site,)) for site in (*self.graph.sites, *self.embedding.sites)]
        self.pairing = SourcePairing(scope, source, Positions("all", align), units, asks)

    def record_of(self, alignment: Alignment) -> torch.Tensor:
        """The source's senders side by side, over (1, position, ...). The alignment's recording must be recorded."""
        if alignment.recording is None:
            return self.graph.zero_record.expand(1, len(alignment.positions), -1)
        by_site: dict[Site, torch.Tensor] = {}
        for group in self.pairing.groups:
            by_site |= dict(zip(group, alignment.recording.values(group, alignment.rows).flatten(2), strict=True))
        parts = [by_site[site] for site in self.graph.sites]
        return torch.cat([part.to(parts[0].device) for part in parts], -1)[None]


def rewired(rewiring: Rewiring, alignment: Alignment, record: torch.Tensor) -> Effects:
    """What patches these edges in one pass."""
    if not (alignment.positions and rewiring.layers):
        return NO_EFFECTS
    first = rewiring.graph.blocks[min(rewiring.layers)].input
    return Effects((Patch((first,), alignment.positions, record, action=rewiring),))


@dataclass(frozen=True, repr=False, eq=False)
class Circuit(Edit):
    """Let only some edges carry the prompt's own activations. Every other edge carries the source's.

    The stream that a run then reads after each block is what the logits have received so far. So the last layer is the
    circuit's answer, and the terms of `decompose` are what reaches it.

    Attributes:
        edges: Names such as ``"a5.h5->a8.h6<v>"``, a result of `find_circuit`, or the path of one, which may be in the
            JSON of EAP-IG and MIB. Or heads and MLPs, such as ``["a9.h9", "m0"]`` or ``{9: [6, 9]}``: those keep all
            their edges, and every other head and MLP writes what it does in the source.
        source: As for `Substitute`. Under ``"zeros"`` an attention's output bias stays, as when `Ablate` zeroes its
            heads.
        complement: Patch only the circuit instead, which tests whether it is needed.
        align: See `Ablate`.
        reference: The prompts of the mean; by default those that are run.

    Example:
        >>> circuit = tlt.Circuit(["input->m0", "m0->a2.h1<q>", "a2.h1->logits"], prompts[0], align="end")
        >>> alone = tlt.trace(model, prompts[:4], edits=circuit)
    """

    edges: Iterable[str] | ByLayer | xr.Dataset | str | Path
    source: Sources
    _: KW_ONLY
    complement: bool = False
    align: Align | None = None
    reference: Prompts | None = None
    _source: SourceRule = field(init=False)
    _shape: Mapping[str, int] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        check_flags(complement=self.complement)
        names, shape = _named(self.edges)
        object.__setattr__(self, "edges", tuple(dict.fromkeys(names)))
        object.__setattr__(self, "_shape", shape)
        object.__setattr__(self, "_source", source_of(self.source, self.reference, argument="source"))
        if len({"->" in name for name in names}) > 1:
            raise TrajectoryError("A circuit is given as edges, or as heads and MLPs, but these names hold both.")

    @property
    def _names(self) -> Sequence[str]:
        return self.edges  # type: ignore[return-value]

    def __repr__(self) -> str:
        what = "head(s) and MLP(s)" if self._names and "->" not in self._names[0] else "edge(s)"
        more = ", complement=True" * self.complement + (f", align={self.align!r}" if self.align else "")
        return f"Circuit(<{len(self._names)} {what} {digest(sorted(self._names))}>, source={self._source}{more})"

    def _rewiring(self, graph: Graph) -> Rewiring:
        if self._shape and self._shape != {name: shape_of(graph)[name] for name in self._shape}:
            raise TrajectoryError(f"The circuit is of a model with {self._shape}, which {graph.net.name} is not.")
        if not self._names or "->" in self._names[0]:
            edges = graph.numbers(circuit_json.with_shared_heads(self._names, graph.receivers))
        else:
            if unknown := [name for name in self._names if name not in graph.senders[1:]]:
                known = listing(graph.senders[1:], 20)
                raise TrajectoryError(f"{graph.net.name} has no head or MLP {listing(unknown)}. It has {known}.")
            listed = [*map(graph.senders.index, self._names), *[0] * (not self.complement)]
            edges = np.flatnonzero(np.isin(graph.edges[1], listed))
        return Rewiring(graph, edges, keeps=not self.complement)

    def _resolve(self, scope: Scope) -> Plan:
        senders = Senders(scope, self._source, self.align)
        senders.pairing.edit = self
        rewiring = self._rewiring(senders.graph)
        plan = senders.pairing.plan(lambda alignment: rewired(rewiring, alignment, senders.record_of(alignment)))
        return plan + Plan(inside=((self, range(scope.net.n_layers)),), edits_stream=True)


def shape_of(graph: Graph) -> dict[str, int]:
    """What a circuit's file records of its model."""
    config = graph.net.model.cfg
    is_parallel = graph.blocks[0].mlp is None
    sizes = {"n_layers": graph.net.n_layers, "n_heads": int(config.n_heads), "d_model": int(config.d_model)}
    return sizes | {"parallel_attn_mlp": is_parallel}


def _named(edges: object) -> tuple[list[str], Mapping[str, int]]:
    """The names, and what is known of their model."""
    if isinstance(edges, str | Path) and "->" not in str(edges):
        if Path(edges).suffix == ".json":
            return circuit_json.read(Path(edges).expanduser())
        edges = load(edges)
    if isinstance(edges, xr.Dataset):
        found = require(edges, "kept", kind="circuit")
        kept: Array = found["edge"].values[found["kept"].values]
        return kept.tolist(), dict(Record(found).graph)
    if isinstance(edges, Mapping):
        return [f"a{layer}.h{head}" for layer, heads in Members.of("edges", edges).items() for head in heads], {}
    listed = edges.values if isinstance(edges, xr.DataArray) else edges
    names = list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise TrajectoryError(f'{wrong[0]!r} is no name of an edge, a head or an MLP, such as "a9.h9->logits".')
    return list(map(str, names)), {}
