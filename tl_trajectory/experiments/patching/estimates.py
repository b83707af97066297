"""Estimating every cell of a map from gradients, and choosing the cells that are audited."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...edits.supply import Filling, Supply
from ...edits.units import Unit
from ...engine.recording import by_shape, by_site, record
from ...models.wiring.sites import OVER_KEYS, Site
from ...prompts.hashing import prompt_rng
from ...readout.metrics import Gauge
from ...readout.scorers import Part
from ...readout.sheets import ScoreSheet
from ...results.schema import Array, answer_place
from ..integrating import Route
from .grid import Columns, Grid

# Of the audited cells, these shares have the largest estimates and the largest changes of the activation.
TOP_SHARE = 0.4
FARTHEST_SHARE = 0.2


@dataclass(frozen=True)
class Estimator:
    """Takes (source − own activation) · gradient.

    Attributes:
        steps: Over which the gradient is averaged; 0 for the one at the prompt's own pass.
        embeddings: Those of the sources, toward which the prompts' are moved. Without them each row's sites are moved.
    """

    grid: Grid
    steps: int
    embeddings: Supply | None

    def __call__(self, gauge: Gauge, parts: Sequence[Part], all_columns: Sequence[Columns]) -> Array:
        """Over (3, prompt, row, column): the estimate, and the squared sizes of the difference and the activation."""
        grid = self.grid
        session = grid.session
        columns = [self._of_pass(all_columns[part.row], part) for part in parts]
        joined = [_union(own) for own in columns]
        positions = [filling.positions for filling in joined]
        targets, activations = self._own_pass(gauge, parts, positions)
        totals = np.zeros((3, len(all_columns), len(grid.windows), len(grid.columns)), np.float32)
        for route, rows in self._routes(parts, joined):
            windows = {row: window for row, window in enumerate(grid.windows.values()) if row in rows}
            sites = list({site: None for window in windows.values() for site in window})
            by_part = route.slopes(session, gauge, parts, targets, sites, positions)
            for index, (part, slopes) in enumerate(zip(parts, by_part, strict=True)):
                for site in sites if positions[index] else ():
                    own = activations[index][site] if self.steps else slopes[0][site].activation
                    gradient = torch.stack([step[site].gradient.float() for step in slopes]).mean(0)
                    sums = self._by_column(site, own, gradient, columns[index], positions[index])
                    for row in (row for row, window in windows.items() if site in window):
                        totals[:, part.row, row, : sums.shape[1]] += sums
        return totals

    def _of_pass(self, columns: Columns, part: Part) -> list[Filling]:
        length = 1 + len(part.job.steps) if self.grid.session.net.single_step else len(part.job.ids)
        return [own[part.number % len(own)].within(length) if own else Filling([], [], None) for own in columns]

    def _own_pass(
        self, gauge: Gauge, parts: Sequence[Part], positions: Sequence[Sequence[int]]
    ) -> tuple[Array, list[dict[Site, Tensor]]]:
        """The option that each prompt follows.

        No step is the prompt's own pass, so integration needs its activations.
        """
        session = self.grid.session
        prompts = [part.encoded.prompt for part in parts if part.number == 0]
        if not self.steps and all(prompt.answer for prompt in prompts):
            return np.array(list(map(answer_place, prompts))), []
        groups = by_shape({site for window in self.grid.windows.values() for site in window})
        jobs = [replace(part.job, reads=own or [0]) for part, own in zip(parts, positions, strict=True) if self.steps]
        sheet = ScoreSheet(gauge, parts, session.scene.wiring.sites.last_output)
        recorded = record(session.runner, jobs, groups, ([part.job for part in parts], sheet.reading))
        return gauge.targets(sheet.scores[:, 0], prompts), [by_site(groups, stacks) for stacks in recorded]

    def _routes(self, parts: Sequence[Part], fillings: Sequence[Filling]) -> Iterator[tuple[Route, range]]:
        """Each with the map's rows that it serves."""
        windows = list(self.grid.windows.values())
        if not self.steps:
            yield Route(), range(len(windows))
        elif supply := self.embeddings:
            supply.record_for([part.encoded for part in parts], self.grid.session.runner)
            moved = []
            for part in parts:
                passes = supply.whole_fillings(part.encoded)
                moved.append(self.grid.differing(passes[part.number % len(passes)], part))
            yield Route(self.steps, supply.units, moved), range(len(windows))
        else:
            for row, window in enumerate(windows):
                yield Route(self.steps, list(map(Unit, by_shape(window))), fillings), range(row, row + 1)

    def _by_column(
        self, site: Site, activation: Tensor, gradient: Tensor, columns: Sequence[Filling], positions: Sequence[int]
    ) -> Array:
        """One site's part of the three sums, over (3, column). `activation` and `gradient` are at these positions."""
        places = np.searchsorted(positions, [at for own in columns for at in own.positions])
        offer = next((own.offer for own in columns if own.offer), None)
        own = activation[places].float()
        source = (
            offer.values((site,), [row for own in columns for row in own.rows])[0] if offer else torch.zeros_like(own)
        )
        keys = slice(min(source.shape[-1], own.shape[-1], gradient.shape[-1]) if site.component in OVER_KEYS else None)
        difference = source[..., keys] - own[..., keys]
        products = torch.stack([difference * gradient[places][..., keys], difference.square(), own[..., keys].square()])
        if self.grid.is_by_member:
            return np.asarray(products.reshape(*products.shape[:3], -1).sum((1, 3)).numpy())
        totals = np.cumsum(np.pad(products.flatten(2).sum(2, dtype=torch.float64).numpy(), ((0, 0), (1, 0))), 1)
        return np.diff(totals[:, np.cumsum([0, *(len(own.positions) for own in columns)])])


def _union(columns: Sequence[Filling]) -> Filling:
    """All positions that some column patches."""
    offer = next((own.offer for own in columns if own.offer), None)
    row_at = {at: row for own in columns for at, row in zip(own.positions, own.rows or own.positions, strict=True)}
    return Filling(sorted(row_at), [row_at[at] for at in sorted(row_at)] if offer else [], offer)


def audited(is_run: Array, estimates: Array, count: int, seed: int, prompt_id: object) -> Array:
    """Those of a prompt's cells that are also patched exactly.

    A gradient errs most where the activation moves farthest.
    """
    shift, change, size = estimates[:, is_run]
    n_top = round(TOP_SHARE * count)
    top = np.argsort(-np.abs(shift))[:n_top]
    by_distance = np.argsort(-change / size.clip(1e-30))[: n_top + count]
    farthest = [cell for cell in by_distance if cell not in top][: round(FARTHEST_SHARE * count)]
    shuffled = prompt_rng(seed, prompt_id).permutation(len(shift))[: 2 * count]
    is_audited = np.zeros_like(is_run)
    is_audited.flat[np.flatnonzero(is_run)[list(dict.fromkeys([*top, *farthest, *shuffled]))[:count]]] = True
    return is_audited
