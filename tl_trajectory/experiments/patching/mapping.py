"""Filling the maps of some prompts."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from ...edits.plan import Plan
from ...edits.source_model import SourceModel
from ...edits.sources import Mean, Zeros
from ...edits.units import Unit
from ...engine.jobs import NO_EFFECTS, Effects, Mask
from ...lenses.lens import Lens
from ...models.network import turn_on
from ...models.text.tokens import Encoded
from ...prompts.hashing import prompt_rng
from ...readout.metrics import Metric
from ...readout.scorers import Part
from ...readout.sheets import Readings
from ...results.schema import Array, Variables
from ...work.tasks import Tick, share_of
from ..integrating import own_recordings
from ..measuring import Change, Round
from .estimates import Estimator, audited
from .grid import ColumnAlignments, Grid
from .paths import Paths


@dataclass(frozen=True)
class Mapper:
    """One sweep's way to fill maps.

    Attributes:
        redrawn: The edits under each further draw of their noise. Every number is the mean over all draws.
        estimator: None where every cell is exact.
        audit: How many cells of each prompt are exact beside their estimates.
        top: Over (row, column), further cells that are exact in every prompt.
    """

    grid: Grid
    metric: Metric
    redrawn: Sequence[Plan]
    paths: Paths | None
    estimator: Estimator | None
    audit: int
    seed: int
    top: Array | bool = False

    def compute(self, rows: Array, tick: Tick) -> Variables:
        grid = self.grid

        def held(encoded: Encoded) -> int:
            n_weights = grid.n_cells * grid.n_positions(encoded) if grid.over == "expert" else 0
            return grid.pairing.held(encoded) + (self.estimator.held(encoded) if self.estimator else n_weights)

        return grid.session.in_rounds(self._round, held, 2 * self.audit if self.estimator else grid.n_cells)(rows, tick)

    def _round(self, rows: Array, tick: Tick) -> Variables:
        grid = self.grid
        first = Round.of(grid.session, self.metric, rows)
        by_draw = [first, *(replace(first, parts=grid.session.parts(first.encoded, plan)) for plan in self.redrawn)]
        of_sources = self._record(first)
        columns = [grid.alignments(part) for part in first.parts if part.number == 0]
        states = np.stack(list(map(grid.states, columns)))
        is_run = states == 1
        if grid.over == "expert":
            is_run &= np.any([self._moved_experts(prompts, columns) for prompts in by_draw], 0)
        exact = shift = np.zeros_like(states, np.float32 if grid.is_large else float) * states
        maps = {"shift": shift}
        if self.estimator:
            estimates, farthest = self.estimator(by_draw, columns, is_run, 2 * self.audit)
            shift[is_run] = estimates[is_run]
            for row, own in enumerate(first.encoded):
                rng = prompt_rng(self.seed, own.prompt.id)
                is_run[row] &= audited(is_run[row], estimates[row], farthest[row], self.audit, rng) | self.top
            exact = np.full_like(shift, np.nan)
            maps |= {"exact_shift": exact} if self.audit else {}
        cells = np.argwhere(is_run).tolist()
        tick = share_of(tick, len(rows), len(by_draw))
        values = [self._exact(prompts, columns, cells, of_sources, tick) for prompts in by_draw]
        means = {name: np.mean([own[name] for own in values], 0) for name in values[0]}
        exact[is_run] = means.pop("shift")
        dims = ("prompt", "layer", grid.dim) if grid.dim else ("prompt", "layer")
        variables: Variables = {name: (dims, values if grid.dim else values[..., 0]) for name, values in maps.items()}
        return variables | {name: (("prompt",), values) for name, values in means.items()}

    def _record(self, prompts: Round) -> Readings:
        """Record what is written, and read the sources; NaN unless they have a pass of their own."""
        pairing = self.grid.pairing
        scorer = self.grid.session.scorer
        scored = list(map(pairing.scored, prompts.encoded)) if pairing.source.has_gap else []
        parts = scorer.parts(scored, [[NO_EFFECTS]] * len(scored))
        reader = _on_model(prompts, pairing.model, parts) if pairing.model and parts else prompts
        with turn_on(reader.session.net.model):
            read = reader.read(parts, pairing.needs(prompts.encoded))
        return read or dict.fromkeys(("score", "terms"), np.full((len(prompts.encoded), scorer.width), np.nan))

    def _moved_experts(self, prompts: Round, columns: Sequence[ColumnAlignments]) -> Array:
        """Over (prompt, row, expert): whether a patch changes its weight. Most run in neither pass."""
        grid = self.grid
        units = [Unit(group) for group in grid.pairing.groups]
        by_part = [(part, grid.of_part(columns[part.row], part)[0]) for part in prompts.parts]
        recordings = own_recordings(prompts, grid.pairing.groups, [alignment.positions for _, alignment in by_part])
        prompts.run(recordings)
        is_moved = np.zeros((len(columns), grid.session.net.n_layers, len(grid.columns)), bool)
        patched = [(part, alignment) for part, alignment in by_part if alignment.positions]
        for (part, alignment), recording in zip(patched, recordings, strict=True):
            for patch in alignment.effects(units).patches:
                weights = recording.values(patch.sites)
                differs = weights != (0 if patch.values is None else patch.values.to(weights))
                layers = [site.layer for site in patch.sites]
                is_moved[part.row, layers, : weights.shape[-1]] |= differs.any(1).cpu().numpy()
        return np.stack([is_moved[:, [site.layer for site in own]].any(1) for own in grid.windows.values()], 1)

    def _exact(
        self,
        prompts: Round,
        columns: Sequence[ColumnAlignments],
        cells: Sequence[Sequence[int]],
        of_sources: Readings,
        tick: Tick,
    ) -> dict[str, Array]:
        """Under one draw: the shift of each of these cells, and each prompt's own values and its source's."""
        changes = (Change(at, self.grid.effects(prompts.encoded[at], columns[at], *cell)) for at, *cell in cells)
        to_run = self.paths.changes(prompts, changes) if self.paths else changes
        measured = prompts.measure(to_run, share_of(tick, 1, len(cells)))
        values = {"shift": measured.shift}
        for name, read in {"final": measured.own, "source": of_sources}.items():
            values[f"{name}_margin"] = prompts.margins(read)
            if self.metric.name != "margin":
                values[f"{name}_metric"] = prompts.values(read)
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
            columns = grid.alignments(session.scorer.parts([encoded], [edited])[0])
            is_run = grid.states(columns) == 1
            firsts = [min(own[0].positions, default=0) if own and layout == "packed" else 0 for own in columns]
            cones = (is_run * depths[:, None] * (length - np.array(firsts))).sum()
            n_run = is_run.sum() * (self._share_of_experts(columns) if grid.over == "expert" else 1)
            n_run = min(self.audit, n_run) if self.estimator else n_run
            n_patches += int(n_run)
            costs.append(n_whole * length + cones * n_run / max(1, is_run.sum()))
        n_draws = 1 + len(self.redrawn)
        return n_patches * n_draws, np.array(costs) * n_draws

    def _share_of_experts(self, columns: ColumnAlignments) -> float:
        """At most this share of the experts runs at the patched positions, in a prompt or its source."""
        source = self.grid.pairing.source
        n_positions = sum(len(own.positions) for own in columns[0] or ())
        n_running = self.grid.session.scope.wiring.experts_a_token * n_positions * (1 if source == Zeros() else 2)
        return 1 if isinstance(source, Mean) else min(1, n_running / len(self.grid.columns))


def _on_model(prompts: Round, model: SourceModel, parts: Sequence[Part]) -> Round:
    """A round that reads these passes on another model, through that one's own final norm and unembedding."""
    session = prompts.session
    scorer = copy(session.scorer)
    scorer.lens = Lens.of(model.net, "raw" if scorer.lens.name == "raw" else "norm")
    scope = replace(session.scope, net=model.net, wiring=model.wiring)
    other = replace(session, scope=scope, scorer=scorer, runner=model.runner(part.job for part in parts))
    return Round(
        other, replace(prompts.metric, scorer=scorer, last=model.net.n_layers - 1, of_target=prompts.metric), []
    )
