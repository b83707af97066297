"""Prompts and their sources, ready to run under any edges."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr
from torch import Tensor

from ...edits.circuit import Senders, rewired, shape_of
from ...edits.positions import Align
from ...edits.sources import Prompted, SourceRule
from ...edits.supply import Filling
from ...engine.jobs import Rewiring
from ...engine.reading import Captured, Reading
from ...engine.recording import by_site, recording
from ...errors import TrajectoryError
from ...models.loading.load_model import Model
from ...models.text.tokens import Encoded
from ...models.wiring.sites import Site
from ...prompts.prompt import Prompt
from ...readout.metrics import Gauge, Metric
from ...readout.scorers import Part
from ...readout.sheets import Change, ScoreSheet, final_scores
from ...results.kind import Kind
from ...results.schema import Array
from ...stats.independence import groups_of_prompts
from ...work.settings import Settings
from ..frames import frame_of
from ..rounding import rounding_floor
from ..session import open_session

CHANGES_AT_ONCE = 4096


@dataclass(frozen=True)
class Pairs:
    """Some prompts whose sources are recorded. Lists run over `parts`.

    Attributes:
        fillings: The tokens at which a pass can differ from its source's.
        records: The source's senders there.
        own: The pass's own senders there, by site.
        full: Each prompt's metric, for the option in `targets`.
    """

    study: "Study"
    gauge: Gauge
    parts: list[Part]
    fillings: list[Filling]
    records: list[Tensor]
    own: list[dict[Site, Tensor]]
    targets: Array
    full: Array

    def under(self, rewirings: Sequence[Rewiring], rows: Iterable[int]) -> tuple[list[Part], list[Change]]:
        """The parts of some prompts, counted anew, and for each prompt in turn its change under each rewiring."""
        parts = []
        changes: list[Change] = []
        for number, row in enumerate(rows):
            passes = [index for index, part in enumerate(self.parts) if part.row == row]
            parts += [self.parts[index]._replace(row=number) for index in passes]
            for rewiring in rewirings:
                changes.append((number, [rewired(rewiring, self.fillings[at], self.records[at]) for at in passes]))
        return parts, changes

    def values(self, rewirings: Sequence[Rewiring]) -> Array:
        """The metric over (prompt, rewiring)."""
        n = len(self.full)
        step = max(1, CHANGES_AT_ONCE // n)
        columns = [np.empty((n, 0))]
        for start in range(0, len(rewirings), step):
            parts, changes = self.under(rewirings[start : start + step], range(n))
            _, after = final_scores(self.study.session.runner, self.gauge, parts, changes)
            columns.append(self.gauge.values(after, self.targets.repeat(len(after) // n)).reshape(n, -1))
        return np.concatenate(columns, 1)

    def exact_shifts(self, edges: Array) -> Array:
        """How far the metric moves if one edge alone is patched, over (prompt, edge)."""
        patched = self.values([self.study.only([edge], keeps=False) for edge in edges])
        return np.asarray(patched - self.full[:, None])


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
        self.senders = Senders(self.session.scene, source, align, asks=True)
        self.graph = self.senders.graph
        self.senders.supply.check(self.session.encoded)
        if not any(own.positions for encoded in self.session.encoded for own in self._fillings(encoded)):
            raise TrajectoryError("Every source equals its prompt, so no edge can matter. Give sources that differ.")

    @cached_property
    def floor(self) -> float:
        """See `rounding_floor`."""
        return rounding_floor(self.session, self.metric)

    def _fillings(self, encoded: Encoded) -> list[Filling]:
        fillings = self.senders.supply.whole_fillings(encoded)
        return [filling.differing(encoded, len(encoded.ids)) for filling in fillings]

    def n_routes(self, steps: int) -> int:
        """Along how many ways gradients are integrated."""
        return 1 if isinstance(self.source, Prompted) or not steps else 1 + 2 * len(self.graph.blocks)

    def full(self, rows: Array) -> Array:
        """The metric of these prompts."""
        if not np.isnan(self._full[rows]).any():
            return self._full[rows]
        session = self.session
        gauge = session.gauge(self.metric, rows)
        before, _ = final_scores(session.runner, gauge, session.parts(session.rows(rows)))
        return gauge.values(before, gauge.targets(before, [encoded.prompt for encoded in session.rows(rows)]))

    def frame(self, kind: Kind, **settings: object) -> xr.Dataset:
        """That of a result over these prompts."""
        own = {"metric": self.metric.name, "sources": str(self.source), "align": self.align or "start"}
        settings = {"rounding_floor": self.floor} | settings
        return frame_of(
            self.session, kind.name, kind.variables, graph=json.dumps(shape_of(self.graph)), **own, **settings
        )

    def only(self, edges: Iterable[int], keeps: bool = True) -> Rewiring:
        """A circuit, or its complement."""
        return Rewiring(self.graph, np.fromiter(edges, int), keeps)

    def pairs(self, rows: Array, with_own: bool = False) -> Pairs:
        """Run these prompts and their sources, in one pass where they open alike."""
        session = self.session
        supply = self.senders.supply
        encoded = session.rows(rows)
        parts = session.parts(encoded)
        by_prompt = list(map(self._fillings, encoded))
        fillings = [by_prompt[part.row][part.number % len(by_prompt[part.row])] for part in parts]
        gauge = session.gauge(self.metric, rows)
        sheet = ScoreSheet(gauge, parts, session.scene.wiring.sites.last_output)
        recorded: dict[int, list[Tensor]] = {}
        recorder = recording(supply.groups, [len(part.job.ids) for part in parts], recorded)

        def consume(captured: Captured) -> None:
            sheet.consume(captured)
            if with_own:
                recorder.consume(captured)

        fillings = [filling.within(len(part.job.ids)) for part, filling in zip(parts, fillings, strict=True)]
        jobs = [
            replace(part.job, reads=(*part.job.reads, *(filling.positions if with_own else ())))
            for part, filling in zip(parts, fillings, strict=True)
        ]
        reading = Reading({**recorder.reads, **sheet.reading.reads}, consume)
        supply.record_for(encoded, session.runner, (jobs, reading))
        own = []
        for index, stacks in sorted(recorded.items()):
            own.append(by_site(supply.groups, [stack[:, len(parts[index].job.reads) :] for stack in stacks]))
        before = sheet.scores[:, 0]
        targets = gauge.targets(before, [own.prompt for own in encoded])
        records = list(map(self.senders.record_of, fillings))
        self._full[rows] = gauge.values(before, targets)
        return Pairs(self, gauge, parts, fillings, records, own, targets, self._full[rows])
