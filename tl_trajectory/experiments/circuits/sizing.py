"""Choosing circuits: those of given sizes, or the smallest that is faithful enough."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...prompts.hashing import digest
from ...results.schema import Array
from ...work.stages import Stages
from .searching import Search

FEWEST_CANDIDATES = 1000
CANDIDATES_AN_EDGE = 10
SMALLEST = 25  # from which sizes double
LARGEST_LEARNED = 1600
ROUNDING = 1e-4
# By size, a circuit's edges.
Circuits = dict[int, Array]


@dataclass(frozen=True)
class Finder:
    """One search, whose finished steps are kept.

    Attributes:
        n_batches: Of a learned search; 0 for a ranked one.
    """

    search: Search
    stages: Stages
    steps: int
    n_batches: int

    @cached_property
    def sums(self) -> Array:
        """See `Search.sums`."""
        return self.stages(f"scores-{self.search.seed}", lambda: self.search.sums(self.steps))

    @cached_property
    def ranked(self) -> Array:
        """All edges, by the size of their scores."""
        return np.argsort(-np.abs(self.sums[1]), kind="stable")

    def order(self, size: int, among_random: bool = False) -> Array:
        """Edges in the order in which a circuit of this size takes them."""
        candidates = self.ranked
        n_candidates = max(FEWEST_CANDIDATES, CANDIDATES_AN_EDGE * size)
        if among_random:
            candidates = candidates[np.random.default_rng(self.search.seed).permutation(len(candidates)) < n_candidates]
        if not self.n_batches:
            return candidates
        name = f"{'random' if among_random else 'learned'}-{size}-{self.search.seed}"
        return self.stages(
            name, lambda: self.search.learned(candidates[:n_candidates], self.sums[1], size, self.n_batches)
        )

    def of_sizes(self, sizes: Sequence[int]) -> Circuits:
        """A lone size comes with the half, quarter and eighth of its edges that it took first."""
        circuits = {size: self.order(size)[:size] for size in sizes}
        if len(sizes) == 1:
            circuits |= {
                sizes[0] // part: circuits[sizes[0]][: sizes[0] // part] for part in (2, 4, 8) if sizes[0] >= part
            }
        return circuits

    def faithfulness(self, edges: Array) -> float:
        """On the searched prompts."""
        return float(self.stages(f"faithfulness-{digest(edges.tolist())}", lambda: self.search.faithfulness(edges)))

    def smallest(self, target: float, largest: int) -> tuple[Circuits, int, bool]:
        """The circuits that were tried, the chosen size, and whether it reaches the target."""

        def reaches(edges: Array) -> bool:
            return self.faithfulness(edges) >= target - ROUNDING

        circuits: Circuits = {}
        for size in doubling(largest):
            circuits[size] = self.ranked[:size]
            # A learned circuit aims at the whole model's metric, and so at a faithfulness of 1.
            if self.n_batches and size <= LARGEST_LEARNED and target <= 1:
                learned = self.order(size)[:size]
                if reaches(learned) or not reaches(circuits[size]):
                    circuits[size] = learned
            if reaches(circuits[size]):
                break
        else:
            return circuits, max(circuits, key=lambda size: self.faithfulness(circuits[size])), False
        edges = circuits[size]
        too_few = max([0, *(smaller for smaller in circuits if smaller < size)])
        while size - too_few > 1:
            middle = (size + too_few) // 2
            size, too_few = (middle, too_few) if reaches(edges[:middle]) else (size, middle)
        return circuits | {size: edges[:size]}, size, True


def doubling(largest: int) -> list[int]:
    """The sizes that are tried."""
    return [*(SMALLEST << power for power in range(32) if SMALLEST << power < largest), largest]
