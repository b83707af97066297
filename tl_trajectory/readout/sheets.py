"""Collecting named values of prompts and of their variants at the last layer, batch by batch."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from ..engine.reading import LAST, Captured, Read, Reading
from ..lenses.lens import Streams
from ..models.wiring.sites import Sites
from ..results.schema import Array
from ..work.tasks import Tick, ignore
from .scorers import Part

# Takes some passes, the places of their reads, and the last block's outputs there. It gives named values over
# (pass, ...), with NaN for what another pass of the same prompt gives.
Reader = Callable[[Sequence[Part], Sequence[Array], Streams], dict[str, Tensor]]
# By name, values over (row, ...).
Readings = dict[str, Array]


def merge_scores(whole: Array, rows: Sequence[int], part_scores: Array) -> None:
    """Enter the scores that parts have, since each choice of a prompt may come in another batch."""
    is_scored = ~np.isnan(part_scores)
    part, *others = np.nonzero(is_scored)
    whole[np.asarray(rows)[part], *others] = part_scores[is_scored]


def own_places(parts: Sequence[Part], captured: Captured) -> list[Array]:
    """Those of the members' reads that their parts ask for. Others may follow."""
    return [places[: len(part.job.reads)] for part, places in zip(parts, captured.places, strict=True)]


class Sheet:
    """Collects what some readers give for each row of some parts. `tick` is told how many parts are done."""

    def __init__(self, readers: Sequence[Reader], parts: Sequence[Part], tick: Tick = ignore) -> None:
        self.readers = readers
        self.parts = parts
        self.tick = tick
        self.n_rows = max((part.row for part in parts), default=-1) + 1
        self.columns: Readings = {}

    def reading(self, sites: Sites) -> Reading:
        return Reading({LAST: Read(sites.last_output)}, self._consume)

    def _consume(self, captured: Captured) -> None:
        parts = [self.parts[member] for member in captured.members]
        places = own_places(parts, captured)
        streams = captured.stack(LAST)
        for reader in self.readers:
            for name, values in reader(parts, places, streams).items():
                if name not in self.columns:
                    self.columns[name] = np.full((self.n_rows, *values.shape[1:]), np.nan)
                merge_scores(self.columns[name], [part.row for part in parts], values.cpu().numpy())
        self.tick(len(parts))
