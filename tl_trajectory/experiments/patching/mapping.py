"""Filling the maps of some prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...analysis.decisions.contest import final_margin
from ...edits.plan import Plan
from ...edits.sources import Prompted
from ...engine.jobs import NO_EFFECTS
from ...models.text.tokens import Encoded
from ...readout.metrics import Gauge, Metric
from ...readout.scorers import Part
from ...readout.sheets import ScoreSheet, final_scores, share_of
from ...results.schema import Array, Variables, fill
from ...work.tasks import Tick
from .estimates import Owned, audited, estimate
from .grid import Grid
from .paths import Paths

ROUNDS_IN_A_BATCH = 3  # the prompts of a round take this many times fewer tokens than a batch, which keeps memory flat


@dataclass(frozen=True)
class Mapper:
    """One sweep's way to fill maps.

    Attributes:
        draws: The edits under each draw of their noise. Every number is the mean over those.
        audit: How many cells of each prompt are exact where the rest are estimated; None where all are exact.
    """

    grid: Grid
    metric: Metric
    draws: Sequence[Plan]
    paths: Paths | None
    audit: int | None
    seed: int

    def compute(self, rows: Array, tick: Tick) -> Variables:
        """The variables of these prompts."""
        variables: Variables = {}
        for places in self._rounds(rows):
            fill(variables, len(rows), places, self._round(rows[places], share_of(tick, len(places), len(self.draws))))
        return variables

    def _rounds(self, rows: Array) -> Iterator[Array]:
        session = self.grid.session
        tokens = np.cumsum([len(session.encoded[row].ids) for row in rows])
        numbers = (tokens - 1) // max(1, session.runner.tokens // ROUNDS_IN_A_BATCH)
        return (np.flatnonzero(numbers == number) for number in np.unique(numbers))

    def _round(self, rows: Array, tick: Tick) -> Variables:
        session = self.grid.session
        encoded = session.rows(rows)
        gauge = session.gauge(self.metric, rows)
        of_sources = self._record(encoded, gauge)
        all_parts = [session.parts(encoded, plan) for plan in self.draws]
        shift = np.full((len(rows), len(self.grid.windows), len(self.grid.columns)), np.nan)
        cells: list[Owned] = []
        for part in (part for part in all_parts[0] if part.number == 0):
            for cell in self.grid.cells(part.encoded, part.job.effects.first_position(len(part.job.ids))):
                shift[part.row, *cell.place] = 0
                if cell.fillings:
                    cells.append((part.row, cell))
        maps = {"shift": shift}
        if self.audit is not None:
            estimates = np.mean([estimate(session, gauge, parts, cells) for parts in all_parts], 0)
            shift[_index(cells)] = estimates[0]
            cells = audited(cells, estimates, self.audit, self.seed, [own.prompt.id for own in encoded])
            maps["exact_shift"] = np.full(shift.shape, np.nan)
        by_draw = [self._exact(gauge, encoded, parts, cells, of_sources, tick) for parts in all_parts]
        means = {name: np.mean([own[name] for own in by_draw], 0) for name in by_draw[0]}
        maps.get("exact_shift", shift)[_index(cells)] = means.pop("shift")
        dim = self.grid.dim
        dims = ("prompt", "layer", dim) if dim else ("prompt", "layer")
        variables: Variables = {name: (dims, grid if dim else grid[..., 0]) for name, grid in maps.items()}
        return variables | {name: (("prompt",), values) for name, values in means.items()}

    def _record(self, encoded: Sequence[Encoded], gauge: Gauge) -> Array:
        """Record what is written, and give the gauge's rows of the sources; NaN unless they are prompts."""
        session = self.grid.session
        supply = self.grid.supply
        offers = [offer for own in encoded for offer in supply.offers(own)]
        if not isinstance(supply.source, Prompted):
            supply.record(offers, session.runner)
            return np.full((len(encoded), gauge.width), np.nan)
        parts = session.scorer.parts(list(map(supply.scored, encoded)), [[NO_EFFECTS]] * len(encoded))
        sheet = ScoreSheet(gauge, parts, session.scene.wiring.sites.last_output)
        supply.record(offers, session.runner, ([part.job for part in parts], sheet.reading))
        return sheet.scores[:, 0]

    def _exact(
        self,
        gauge: Gauge,
        encoded: Sequence[Encoded],
        parts: Sequence[Part],
        cells: Sequence[Owned],
        of_sources: Array,
        tick: Tick,
    ) -> dict[str, Array]:
        """Under one draw: the shift of each of these cells, and each prompt's own values and its source's."""
        changes = [(row, cell.effects()) for row, cell in cells]
        changes = self.paths.changes(parts, changes) if self.paths and cells else changes
        before, after = final_scores(self.grid.session.runner, gauge, parts, changes, tick)
        targets = gauge.targets(before, [own.prompt for own in encoded])
        owners = _index(cells)[0]
        values = {"shift": gauge.values(after, targets[owners]) - gauge.values(before, targets)[owners]}
        values["shift"][[not any(effects) for _, effects in changes]] = 0  # no receiver comes after its sender
        for name, table in {"final": before, "source": of_sources}.items():
            values[f"{name}_margin"] = final_margin(gauge.scores(table), targets)
            if self.metric.name != "margin":
                values[f"{name}_metric"] = gauge.values(table, targets)
        return values

    def work(self) -> tuple[int, Array]:
        """How many patches run, and each prompt's cost in tokens that pass all blocks."""
        session = self.grid.session
        n_layers = session.net.n_layers
        layout = session.runner.layout
        n_patches = 0
        costs = []
        for encoded in session.encoded:
            length = session.net.n_positions(len(encoded.ids))
            cells = [cell for cell in self.grid.cells(encoded, 0 if session.edits else length) if cell.fillings]
            firsts = [cell.fillings[0].positions[0] if layout == "packed" else 0 for cell in cells]
            starts = [0 if layout == "plain" else cell.units[0].sites[0].first_block for cell in cells]
            cones = sum((length - first) * (n_layers - start) for first, start in zip(firsts, starts, strict=True))
            n_run = len(cells) if self.audit is None else min(self.audit, len(cells))
            n_patches += n_run
            n_whole = 2 if self.audit is None else 5  # the prompt and its source, and the passes of a gradient
            costs.append(n_whole * length + cones / n_layers * n_run / max(1, len(cells)))
        return n_patches * len(self.draws), np.array(costs) * len(self.draws)


def _index(cells: Sequence[Owned]) -> tuple[Array, ...]:
    return tuple(np.array([(row, *cell.place) for row, cell in cells], int).reshape(-1, 3).T)
