"""Estimating every cell of a map from gradients, and choosing the cells that are audited."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from ...edits.pairing import Alignment, SourcePairing
from ...edits.units import Unit
from ...engine.jobs import Subspace
from ...engine.reading import OnDevice, with_keys
from ...engine.recording import by_shape, run_recordings, width_of
from ...models.text.tokens import Encoded
from ...models.wiring.sites import OVER_KEYS, Site
from ...readout.scorers import Part
from ...results.schema import Array
from ..integrating import Route, by_site, own_recordings
from ..measuring import Round
from .grid import ColumnAlignments, Grid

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
    embeddings: SourcePairing | None

    def held(self, encoded: Encoded) -> int:
        """How many numbers are held for a prompt: its activations, its source's, and two for each step."""
        grid = self.grid
        n_copies = 3 + 2 * max(1, self.steps)
        return n_copies * grid.n_positions(encoded) * width_of(grid.pairing.sites, len(encoded.ids)) + 6 * grid.n_cells

    def __call__(
        self, by_draw: Sequence[Round], columns: Sequence[ColumnAlignments], is_run: Array, n_farthest: int
    ) -> tuple[Array, Array]:
        """The estimates over (prompt, row, column), and each prompt's cells whose activations move farthest."""
        shift, change, size = reduce(torch.add, (self._sums(prompts, columns) for prompts in by_draw)) / len(by_draw)
        distance = (change / size.clamp(min=1e-30)).masked_fill(torch.as_tensor(~is_run, device=size.device), -1)
        farthest = distance.flatten(1).topk(min(n_farthest, is_run[0].size)).indices
        return shift.cpu().numpy(), farthest.cpu().numpy()

    def _sums(self, prompts: Round, all_columns: Sequence[ColumnAlignments]) -> Tensor:
        """Over (3, prompt, row, column): the estimate, and the squared sizes of the difference and the activation."""
        grid = self.grid
        groups = grid.pairing.groups
        columns = [grid.of_part(all_columns[part.row], part) for part in prompts.parts]
        joined = [_union(own)._replace(along=grid.pairing.along) for own in columns]
        positions = [alignment.positions for alignment in joined]
        shape = (3, len(all_columns), len(grid.windows), len(grid.columns))
        totals = torch.zeros(shape, dtype=torch.float32, device=grid.session.net.device)
        if not any(positions):
            return totals
        # No step is the prompt's own pass, so integration needs its activations.
        recordings = own_recordings(prompts, groups, positions) if self.steps else []
        if recordings:
            prompts.run(recordings)
        activations = by_site(groups, [(recording, slice(None)) for recording in recordings])
        picks = [
            (own.recording, [row for at in of_part for row in at.rows])
            for own, of_part in zip(joined, columns, strict=True)
        ]
        sources = by_site(groups, [(recording, rows) for recording, rows in picks if recording and rows])
        entries = _entries(prompts.parts, columns, positions)
        windows = list(grid.windows.values())
        for route, rows in self._routes(prompts, joined):
            sites = list({site: None for row in rows for site in windows[row]})
            for site, slope in route.slopes(prompts, sites, positions).items():
                own = activations.get(site, slope.activation[0])
                gradient = slope.gradient.float().mean(0)
                products = _products(site, own, sources.get(site), gradient, entries, grid.pairing.along)
                for row in (row for row in rows if site in windows[row]):
                    self._add(totals[:, :, row], products, entries)
        return totals

    def _add(self, totals: Tensor, products: Tensor, entries: OnDevice) -> None:
        """Add products over (3, entry, ...) to totals over (3, prompt, column)."""
        _, owners, columns = entries.like(totals)
        if self.grid.is_by_member:
            by_member = products.reshape(*products.shape[:3], -1).sum(3).to(totals.device)
            totals[..., : by_member.shape[2]].index_add_(1, owners, by_member)
        else:
            by_entry = products.flatten(2).sum(2).to(totals.device)
            totals.permute(1, 2, 0).index_put_((owners, columns), by_entry.T, accumulate=True)

    def _routes(self, prompts: Round, alignments: Sequence[Alignment]) -> Iterator[tuple[Route, range]]:
        """Each with the map's rows that it serves."""
        windows = list(self.grid.windows.values())
        if not self.steps:
            # An expert has a gradient only where it runs. A move that is within rounding lets the source's run too.
            are_experts = windows[0][0].component == "experts"
            nudge = torch.finfo(self.grid.session.net.dtype).eps / 4
            route = Route(0, list(map(Unit, self.grid.pairing.groups)), alignments, nudge) if are_experts else Route()
            yield route, range(len(windows))
        elif pairing := self.embeddings:
            run_recordings(self.grid.session.runner, pairing.needs(prompts.encoded))
            moved = []
            for part in prompts.parts:
                passes = pairing.whole_alignments(part.encoded)
                moved.append(self.grid.differing(passes[part.number % len(passes)], part))
            yield Route(self.steps, pairing.units, moved), range(len(windows))
        else:
            for row, window in enumerate(windows):
                yield Route(self.steps, list(map(Unit, by_shape(window))), alignments), range(row, row + 1)


def _entries(
    parts: Sequence[Part], columns: Sequence[Sequence[Alignment]], positions: Sequence[Sequence[int]]
) -> OnDevice:
    """For each position that a column patches in a part: its place among all positions, its prompt, and the column."""
    entries = []
    first = 0
    for part, of_part, joined in zip(parts, columns, positions, strict=True):
        place_of = {at: first + place for place, at in enumerate(joined)}
        entries += [(place_of[at], part.row, column) for column, own in enumerate(of_part) for at in own.positions]
        first += len(joined)
    return OnDevice(*np.array(entries).T)


def _products(
    site: Site, activation: Tensor, source: Tensor | None, gradient: Tensor, entries: OnDevice, along: Subspace | None
) -> Tensor:
    """One site's part of the three sums, over (3, entry, ...). The source is over entries, and None for zeros."""
    places = entries.like(gradient)[0]
    own = activation.to(gradient)[places]
    source = torch.zeros_like(own) if source is None else source.to(gradient)
    if site.component in OVER_KEYS:
        own = with_keys(own, gradient.shape[-1])
        source = with_keys(source, gradient.shape[-1])
    difference = along.part_of(source - own, site).to(own) if along else source - own
    return torch.stack([difference * gradient[places], difference.square(), own.square()])


def _union(columns: Sequence[Alignment]) -> Alignment:
    """All positions that some column patches."""
    recording = next((own.recording for own in columns if own.recording), None)
    row_at = {at: row for own in columns for at, row in zip(own.positions, own.rows or own.positions, strict=True)}
    return Alignment(sorted(row_at), [row_at[at] for at in sorted(row_at)] if recording else [], recording)


def audited(is_run: Array, shift: Array, farthest: Array, count: int, rng: np.random.Generator) -> Array:
    """Those of a prompt's cells that are also patched exactly.

    A gradient errs most where the activation moves farthest.
    """
    cells = np.flatnonzero(is_run)
    top = cells[np.argsort(-np.abs(shift[is_run]))[: round(TOP_SHARE * count)]]
    far = [cell for cell in farthest if is_run.flat[cell] and cell not in top][: round(FARTHEST_SHARE * count)]
    shuffled = cells[rng.permutation(len(cells))[: 2 * count]]
    is_audited = np.zeros_like(is_run)
    is_audited.flat[list(dict.fromkeys([*top, *far, *shuffled]))[:count]] = True
    return is_audited
