"""Prompts and their sources, ready to run under any edges."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr
from torch import Tensor

from ...edits.circuit import Senders, rewired, shape_of
from ...edits.pairing import Alignment
from ...edits.positions import Align
from ...edits.sources import SourceRule
from ...engine.jobs import Rewiring
from ...engine.recording import width_of
from ...errors import TrajectoryError
from ...models.loading.load_model import Model
from ...models.text.tokens import Encoded
from ...models.wiring.sites import Site
from ...prompts.prompt import Prompt
from ...readout.metrics import Metric
from ...results.kind import Kind
from ...results.schema import Array
from ...stats.independence import groups_of_prompts
from ...work.settings import Settings
from ..frames import frame_of
from ..integrating import by_site, own_recordings
from ..measuring import Change, Round, rounding_floor
from ..session import open_session


@dataclass(frozen=True)
class PairedRound:
    """A round of prompts whose sources are recorded. Lists run over its parts.

    Attributes:
        alignments: The tokens at which a pass can differ from its source's.
        records: The source's senders there.
        own: The passes' own senders there, side by side.
    """

    study: "Study"
    prompts: Round
    alignments: list[Alignment]
    records: list[Tensor]
    own: dict[Site, Tensor]

    def changes(self, rewirings: Sequence[Rewiring], rows: Iterable[int]) -> Iterator[Change]:
        """For each of some prompts in turn, counted anew, its change under each rewiring."""
        for number, row in enumerate(rows):
            passes = self.prompts.passes[row]
            for rewiring in rewirings:
                yield Change(number, [rewired(rewiring, self.alignments[at], self.records[at]) for at in passes])

    def shifts(self, rewirings: Sequence[Rewiring]) -> Array:
        """How far the metric moves, over (prompt, rewiring)."""
        n_prompts = len(self.prompts.encoded)
        return self.prompts.measure(self.changes(rewirings, range(n_prompts))).shift.reshape(n_prompts, -1)

    def exact_shifts(self, edges: Array) -> Array:
        """The same, if one edge alone is patched."""
        return self.shifts([self.study.only([edge], keeps=False) for edge in edges])


class Study:
    """A model, prompts, their sources and a metric."""

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Prompt],
        source: SourceRule,
        align: Align | None,
        metric: Metric,
        settings: Settings,
    ) -> None:
        self.session = open_session(model, prompts, settings)
        self.metric = metric
        self.source = source
        self.align = align
        self.groups = groups_of_prompts(self.session.prompts, settings.groups)
        self._full = np.full(len(self.session.prompts), np.nan)  # of those that have run
        self.senders = Senders(self.session.scope, source, align, asks=True)
        self.graph = self.senders.graph
        self.senders.pairing.check(self.session.encoded)
        if not any(own.positions for encoded in self.session.encoded for own in self._alignments(encoded)):
            raise TrajectoryError("Every source equals its prompt, so no edge can matter. Give sources that differ.")

    @cached_property
    def floor(self) -> float:
        return rounding_floor(self.session, self.metric)

    def _alignments(self, encoded: Encoded) -> list[Alignment]:
        alignments = self.senders.pairing.whole_alignments(encoded)
        return [alignment.differing(encoded, len(encoded.ids)) for alignment in alignments]

    def full(self, rows: Array) -> Array:
        """The metric of these prompts."""
        if np.isnan(self._full[rows]).any():
            self._full[rows] = Round.of(self.session, self.metric, rows).before
        return self._full[rows]

    def held(self, encoded: Encoded, steps: int | None = None) -> int:
        """How many numbers are held for a prompt: copies of its senders, and for estimates its slopes and scores."""
        n_positions = sum(len(own.positions) for own in self._alignments(encoded)) * max(1, len(encoded.continuations))
        senders = n_positions * width_of(self.graph.sites, 0)
        if steps is None:
            return 2 * senders
        return 4 * senders + 2 * max(1, steps) * n_positions * width_of(self.watched(), 0) + 4 * self.graph.n_edges

    def watched(self, first: int = 0) -> list[Site]:
        """The sites whose slopes give those of all receivers from a block on."""
        sites = []
        for block in self.graph.blocks[first:]:
            sites += [block.input, *(own.site for own in block.projections), block.branches[0].site]
            sites.append(block.branches[-1].site)
        return [*sites, self.graph.blocks[-1].output]

    def frame(self, kind: Kind, **settings: object) -> xr.Dataset:
        """That of a result over these prompts."""
        own = {"metric": self.metric.name, "sources": str(self.source), "align": self.align or "start"}
        settings = {"rounding_floor": self.floor} | settings
        graph = json.dumps(shape_of(self.graph))
        return frame_of(self.session, kind.name, kind.variables, graph=graph, **own, **settings)

    def only(self, edges: Iterable[int], keeps: bool = True) -> Rewiring:
        """A circuit, or its complement."""
        return Rewiring(self.graph, np.fromiter(edges, int), keeps)

    def pairs(self, rows: Array, with_own: bool = False) -> PairedRound:
        """Run these prompts and their sources, in one pass where they open alike."""
        pairing = self.senders.pairing
        prompts = Round.of(self.session, self.metric, rows)
        by_prompt = list(map(self._alignments, prompts.encoded))
        alignments = []
        for part in prompts.parts:
            passes = by_prompt[part.row]
            alignments.append(passes[part.number % len(passes)].within(len(part.job.ids)))
        positions = [alignment.positions for alignment in alignments]
        own = own_recordings(prompts, pairing.groups, positions) if with_own else []
        prompts.run([*pairing.needs(prompts.encoded), *own])
        self._full[rows] = prompts.before
        activations = by_site(pairing.groups, [(recording, slice(None)) for recording in own])
        return PairedRound(self, prompts, alignments, list(map(self.senders.record_of, alignments)), activations)
