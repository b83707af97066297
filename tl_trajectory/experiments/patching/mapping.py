"""Filling the maps of some prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...analysis.margins import Contest, answer_places, final_margin
from ...engine.jobs import Variant
from ...readout.scorers import Part
from ...readout.sheets import ScoreSheet, final_scores, share_of, variants_of
from ...results.schema import Array, Variables, fill
from ...work.tasks import Tick
from .estimates import audited, estimate, linearise
from .grid import Cell, Grid
from .paths import Paths
from .sources import Values, Zeros

ROUNDS_IN_A_BATCH = 3  # the prompts of a round take this many times fewer tokens than a batch, which keeps memory flat
# A row among the prompts of a round, and one of its cells.
Owned = tuple[int, Cell]


@dataclass(frozen=True)
class Mapper:
    """One sweep's way to fill maps.

    Attributes:
        audit: How many cells of each prompt are exact where the rest are estimated; None where all are exact.
    """

    grid: Grid
    sources: Zeros
    paths: Paths | None
    audit: int | None
    seed: int

    def compute(self, rows: Array, tick: Tick) -> Variables:
        """The variables of these prompts."""
        variables: Variables = {}
        for places in self._rounds(rows):
            fill(variables, len(rows), places, self._round(rows[places], share_of(tick, len(places), 1)))
        return variables

    def _rounds(self, rows: Array) -> Iterator[Array]:
        session = self.grid.session
        tokens = np.cumsum([len(session.encoded[row].ids) for row in rows])
        numbers = (tokens - 1) // max(1, session.runner.tokens // ROUNDS_IN_A_BATCH)
        return (np.flatnonzero(numbers == number) for number in np.unique(numbers))

    def _round(self, rows: Array, tick: Tick) -> Variables:
        session = self.grid.session
        pairs = [self.sources.pairs[row] for row in rows]
        values, source_scores = self.sources.record(pairs, self.grid.groups)
        parts = session.parts([pair.encoded for pair in pairs])
        answers = answer_places(pair.encoded.prompt for pair in pairs)
        shift = np.full((len(pairs), *self.grid.shape), np.nan)
        cells: list[Owned] = []
        first_parts = [part for part in parts if part.number == 0]
        for part in first_parts:
            first_edited = part.job.effects.first_position(len(part.job.ids))
            for cell in self.grid.cells(pairs[part.row], first_edited):
                shift[part.row, *cell.place] = 0
                if cell.positions:
                    cells.append((part.row, cell))
        exact = shift
        if self.audit is not None:
            before, _ = final_scores(session.runner, session.scorer, parts)
            linearised = linearise(self.grid, parts, pairs, values, Contest.in_own_order(before[:, None], answers))
            estimates, distances = np.array([estimate(cell, linearised[row]) for row, cell in cells]).reshape(-1, 2).T
            shift[_index(cells)] = estimates
            cells = self._to_audit(cells, estimates, distances, [pair.encoded.prompt.id for pair in pairs])
            exact = np.full(shift.shape, np.nan)
        before, after = self._exact_scores(parts, cells, values, tick)
        target = Contest.in_own_order(before[:, None], answers).target
        margin = final_margin(before, target)
        owners = _index(cells)[0]
        exact[_index(cells)] = final_margin(after, target[owners]) - margin[owners] if cells else 0
        source_margin = np.full(len(pairs), np.nan) if source_scores is None else final_margin(source_scores, target)
        maps = {"shift": shift} if self.audit is None else {"shift": shift, "exact_shift": exact}
        dims = ("prompt", "layer") if self.grid.over is None else ("prompt", "layer", self.grid.over)
        variables: Variables = {name: (dims, grid if self.grid.over else grid[..., 0]) for name, grid in maps.items()}
        return variables | {"final_margin": (("prompt",), margin), "source_margin": (("prompt",), source_margin)}

    def _to_audit(self, cells: list[Owned], estimates: Array, distances: Array, ids: Sequence[object]) -> list[Owned]:
        owners = _index(cells)[0]
        chosen = []
        for row, prompt_id in enumerate(ids):
            of_prompt = np.flatnonzero(owners == row)
            picks = audited(estimates[of_prompt], distances[of_prompt], self.audit or 0, self.seed, prompt_id)
            chosen += [cells[of_prompt[pick]] for pick in picks]
        return chosen

    def _exact_scores(
        self, parts: Sequence[Part], cells: Sequence[Owned], values: Sequence[Values], tick: Tick
    ) -> tuple[Array, Array]:
        """The final scores of each prompt, and of each of these cells."""
        session = self.grid.session
        changes = [(row, cell.effects(values[row])) for row, cell in cells]
        if self.paths is None or not cells:
            return final_scores(session.runner, session.scorer, parts, changes, tick)
        senders, sender_parts = variants_of(parts, changes)
        reached = [pair for pair in zip(self.paths.variants(parts, senders), sender_parts, strict=True) if pair[0]]
        variants: list[Variant] = [variant for variant, _ in reached if variant]
        last_output = session.scene.wiring.sites.last_output
        unpatched = ScoreSheet(session.scorer, parts, last_output)
        reached_parts = [part for _, part in reached]
        patched = ScoreSheet(session.scorer, reached_parts, last_output, share_of(tick, 1, len(variants)))
        session.runner.run([part.job for part in parts], unpatched.reading, variants, patched.reading)
        after = unpatched.scores[[row for row, _ in cells], 0]
        rows = sorted({part.row for part in reached_parts})
        after[rows] = patched.scores[rows, 0]
        return unpatched.scores[:, 0], after

    def work(self) -> tuple[int, Array]:
        """How many patches run, and each prompt's cost in tokens that pass all blocks."""
        session = self.grid.session
        n_layers = session.net.n_layers
        n_patches = 0
        costs = []
        for pair in self.sources.pairs:
            length = len(pair.source_rows)
            cells = [cell for cell in self.grid.cells(pair, 0 if session.edits else None) if cell.positions]
            firsts = [cell.positions[0] if session.runner.layout == "packed" else 0 for cell in cells]
            starts = [0 if session.runner.layout == "plain" else cell.sites[0].first_block for cell in cells]
            cones = sum((length - first) * (n_layers - start) for first, start in zip(firsts, starts, strict=True))
            n_run = len(cells) if self.audit is None else min(self.audit, len(cells))
            n_patches += n_run
            n_whole = 2 if self.audit is None else 5  # the prompt and its source, and the passes of a gradient
            costs.append(n_whole * length + cones / n_layers * n_run / max(1, len(cells)))
        return n_patches, np.array(costs)


def _index(cells: Sequence[Owned]) -> tuple[Array, ...]:
    return tuple(np.array([(row, *cell.place) for row, cell in cells], int).reshape(-1, 3).T)
