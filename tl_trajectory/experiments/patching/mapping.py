"""Filling the maps of some prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...analysis.decisions.contest import final_margin
from ...edits.plan import Plan
from ...edits.sources import Prompted
from ...engine.jobs import NO_EFFECTS, Effects, Mask
from ...models.text.tokens import Encoded
from ...readout.metrics import Gauge, Metric
from ...readout.scorers import Part
from ...readout.sheets import Change, ScoreSheet, final_scores, share_of
from ...results.schema import Array, Variables, fill
from ...work.tasks import Tick
from .estimates import Estimator, audited
from .grid import Columns, Grid
from .paths import Paths

CELLS_AT_ONCE = 8192
ROUNDS_IN_A_BATCH = 3  # the prompts of a round take this many times fewer tokens than a batch, which keeps memory flat


@dataclass(frozen=True)
class Mapper:
    """One sweep's way to fill maps.

    Attributes:
        draws: The edits under each draw of their noise. Every number is the mean over those.
        estimator: None where every cell is exact.
        audit: How many cells of each prompt are exact beside their estimates.
        top: Over (row, column), further cells that are exact in every prompt.
    """

    grid: Grid
    metric: Metric
    draws: Sequence[Plan]
    paths: Paths | None
    estimator: Estimator | None
    audit: int
    seed: int
    top: Array | bool = False

    def compute(self, rows: Array, tick: Tick) -> Variables:
        """The variables of these prompts."""
        session = self.grid.session
        variables: Variables = {}
        tokens = session.runner.tokens // ROUNDS_IN_A_BATCH // max(1, self.estimator.steps if self.estimator else 1)
        for places in session.rounds(rows, tokens):
            fill(variables, len(rows), places, self._round(rows[places], share_of(tick, len(places), len(self.draws))))
        return variables

    def _round(self, rows: Array, tick: Tick) -> Variables:
        grid = self.grid
        encoded = grid.session.rows(rows)
        gauge = grid.session.gauge(self.metric, rows)
        of_sources = self._record(encoded, gauge)
        all_parts = [grid.session.parts(encoded, plan) for plan in self.draws]
        columns = [grid.fillings(part) for part in all_parts[0] if part.number == 0]
        states = np.stack(list(map(grid.states, columns)))
        is_run = states == 1
        exact = shift = np.zeros_like(states, np.float32 if grid.is_large else float) * states
        maps = {"shift": shift}
        if self.estimator:
            estimates = np.mean([self.estimator(gauge, parts, columns) for parts in all_parts], 0)
            shift[is_run] = estimates[0][is_run]
            for row, own in enumerate(encoded):
                is_run[row] &= audited(is_run[row], estimates[:, row], self.audit, self.seed, own.prompt.id) | self.top
            exact = np.full_like(shift, np.nan)
            maps |= {"exact_shift": exact} if self.audit else {}
        cells = np.argwhere(is_run).tolist()
        by_draw = [self._exact(gauge, parts, columns, cells, of_sources, tick) for parts in all_parts]
        means = {name: np.mean([own[name] for own in by_draw], 0) for name in by_draw[0]}
        exact[is_run] = means.pop("shift")
        dims = ("prompt", "layer", grid.dim) if grid.dim else ("prompt", "layer")
        variables: Variables = {name: (dims, values if grid.dim else values[..., 0]) for name, values in maps.items()}
        return variables | {name: (("prompt",), values) for name, values in means.items()}

    def _record(self, encoded: Sequence[Encoded], gauge: Gauge) -> Array:
        """Record what is written, and give the gauge's rows of the sources; NaN unless they are prompts."""
        session = self.grid.session
        supply = self.grid.supply
        if not isinstance(supply.source, Prompted):
            supply.record_for(encoded, session.runner)
            return np.full((len(encoded), gauge.width), np.nan)
        parts = session.scorer.parts(list(map(supply.scored, encoded)), [[NO_EFFECTS]] * len(encoded))
        sheet = ScoreSheet(gauge, parts, session.scene.wiring.sites.last_output)
        supply.record_for(encoded, session.runner, ([part.job for part in parts], sheet.reading))
        return sheet.scores[:, 0]

    def _exact(
        self,
        gauge: Gauge,
        parts: Sequence[Part],
        columns: Sequence[Columns],
        cells: Sequence[Sequence[int]],
        of_sources: Array,
        tick: Tick,
    ) -> dict[str, Array]:
        """Under one draw: the shift of each of these cells, and each prompt's own values and its source's."""
        encoded = [part.encoded for part in parts if part.number == 0]
        starts = range(0, max(1, len(cells)), CELLS_AT_ONCE)
        shifts = []
        for start in starts:
            some = cells[start : start + CELLS_AT_ONCE]
            changes: list[Change] = [(at, self.grid.effects(encoded[at], columns[at], *cell)) for at, *cell in some]
            changes = self.paths.changes(parts, changes) if self.paths and some else changes
            before, after = final_scores(
                self.grid.session.runner, gauge, parts, changes, share_of(tick, 1, len(starts))
            )
            targets = gauge.targets(before, [own.prompt for own in encoded])
            owners = [at for at, _ in changes]
            moved = gauge.values(after, targets[owners]) - gauge.values(before, targets)[owners]
            shifts.append(np.where([any(effects) for _, effects in changes], moved, 0))
        values = {"shift": np.concatenate(shifts)}
        for name, table in {"final": before, "source": of_sources}.items():
            values[f"{name}_margin"] = final_margin(gauge.scores(table), targets)
            if self.metric.name != "margin":
                values[f"{name}_metric"] = gauge.values(table, targets)
        return values

    def work(self) -> tuple[int, Array]:
        """How many patches run, and each prompt's cost in tokens that pass all blocks."""
        grid = self.grid
        session = grid.session
        layout = session.runner.layout
        starts = np.array([0 if layout == "plain" else window[0].first_block for window in grid.windows.values()])
        depths = 1 - starts / session.net.n_layers
        n_gradients = max(1, self.estimator.steps) if self.estimator else 0
        n_whole = 2 + 3 * n_gradients  # the prompt, its source, and the work of three passes for a gradient
        edited = [Effects(masks=(Mask([0]),)) if session.edits else NO_EFFECTS]
        n_patches = 0
        costs = []
        for encoded in session.encoded:
            length = session.net.n_positions(len(encoded.ids))
            columns = grid.fillings(session.scorer.parts([encoded], [edited])[0])
            is_run = grid.states(columns) == 1
            firsts = [min(own[0].positions, default=0) if own and layout == "packed" else 0 for own in columns]
            cones = (is_run * depths[:, None] * (length - np.array(firsts))).sum()
            n_run = min(self.audit, is_run.sum()) if self.estimator else is_run.sum()
            n_patches += int(n_run)
            costs.append(n_whole * length + cones * n_run / max(1, is_run.sum()))
        return n_patches * len(self.draws), np.array(costs) * len(self.draws)
