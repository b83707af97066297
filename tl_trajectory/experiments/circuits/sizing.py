"""The phases that choose circuits: those of given sizes, or the smallest that is faithful enough."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr

from ...prompts.hashing import digest
from ...results.schema import Array, Variables, over
from ...stats.independence import count
from ...work.phases import phase_frame
from ...work.tasks import Outline, Task, Tick
from .searching import BATCH, Search

FEWEST_CANDIDATES = 1000
CANDIDATES_AN_EDGE = 10
SMALLEST = 25  # from which sizes double
LARGEST_LEARNED = 1600
ROUNDING = 1e-4
# By size, a circuit's edges.
Circuits = dict[int, Array]


class Goal(NamedTuple):
    """What one search looks for.

    Attributes:
        repeat: Above 0, the prompts are resampled and scored again.
        target: The faithfulness that is wanted, if any. `too_few` edges are known to miss it.
    """

    size: int
    repeat: int = 0
    among_random: bool = False
    target: float | None = None
    too_few: int = 0


# Runs some searches as the phase of this name.
Searching = Callable[[str, Sequence[Goal]], xr.Dataset]


@dataclass(frozen=True)
class Finder:
    """Searches that start from the edges' scores.

    Attributes:
        n_batches: Of a learned search; 0 for a ranked one.
    """

    search: Search
    scores: Array
    steps: int
    n_batches: int

    @cached_property
    def ranked(self) -> Array:
        """All edges, by the size of their scores."""
        return np.argsort(-np.abs(self.scores), kind="stable")

    def task(self, frame: xr.Dataset, goals: Sequence[Goal]) -> Task:
        """For each goal its `edges`; and with a target, their `faithfulness` and how many of them are `needed`."""
        widest = max(goal.size for goal in goals)

        def evidence(rows: Array, tick: Tick) -> Variables:
            study = self.search.study
            circuits = [study.only(self.ranked[:size]) for size in (0, *(goals[row].size for row in rows))]
            shifts = study.pairs(self.search.rows[:BATCH]).shifts(circuits).T
            return {"shift": (("prompt", "checked"), np.stack([np.r_[shifts[0], own] for own in shifts[1:]]))}

        def compute(rows: Array, tick: Tick) -> Variables:
            edges = np.full((len(rows), widest), -1)
            faithfulness, needed = np.zeros((2, len(rows)))
            for place, goal in enumerate(goals[row] for row in rows):
                if goal.target is None:
                    found = self._resampled(goal.repeat).circuit(goal.size, goal.among_random)
                else:
                    found, faithfulness[place], needed[place] = self._attempt(goal.size, goal.target, goal.too_few)
                edges[place, : len(found)] = found
                tick(1)
            by_goal = over(("prompt",), faithfulness=faithfulness, needed=needed)
            checked = evidence(rows, tick) if self.search.study.session.settings.out else {}
            return by_goal | checked | {"edges": (("prompt", "place"), edges)}

        own_frame = phase_frame(frame, goals, ranking=digest(self.ranked[: CANDIDATES_AN_EDGE * widest].tolist()))
        cost = np.full(len(goals), 1e9)  # each is a chunk of its own
        return Task(Outline(own_frame, np.arange(len(goals)), cost, 8 * widest, unit="searches"), compute, evidence)

    def circuit(self, size: int, among_random: bool = False) -> Array:
        """So many edges, in the order in which they are taken."""
        candidates = self.ranked
        n_candidates = max(FEWEST_CANDIDATES, CANDIDATES_AN_EDGE * size)
        if among_random:
            candidates = candidates[np.random.default_rng(self.search.seed).permutation(len(candidates)) < n_candidates]
        if self.n_batches:
            candidates = self.search.learned(candidates[:n_candidates], self.scores, size, self.n_batches)
        return candidates[:size]

    def _resampled(self, repeat: int) -> "Finder":
        if not repeat:
            return self
        seed = self.search.seed + repeat
        groups = self.search.study.groups
        drawn = np.random.default_rng(seed).choice(count(groups), count(groups))
        rows = np.concatenate([np.flatnonzero(groups == group) for group in drawn])
        search = Search(self.search.study, rows, seed, self.search.gap)
        return Finder(search, search.scores(self.steps), self.steps, self.n_batches)

    def _attempt(self, size: int, target: float, too_few: int) -> tuple[Array, float, int]:
        """A circuit, its faithfulness, and how many of its first edges reach the target; 0 if all do not."""
        # A learned circuit aims at the whole model's metric, and so at a faithfulness of 1.
        learns = self.n_batches and size <= LARGEST_LEARNED and target <= 1
        edges = self.circuit(size) if learns else self.ranked[:size]
        target -= ROUNDING
        reached = self.search.faithfulness(edges)
        if learns and reached < target and (of_ranked := self.search.faithfulness(self.ranked[:size])) >= target:
            edges, reached = self.ranked[:size], of_ranked
        if reached < target:
            return edges, reached, 0
        while size - too_few > 1:
            middle = (size + too_few) // 2
            size, too_few = (middle, too_few) if self.search.faithfulness(edges[:middle]) >= target else (size, middle)
        return edges, reached, size


def of_sizes(searching: Searching, sizes: Sequence[int]) -> Circuits:
    """A lone size comes with the half, quarter and eighth of its edges that it took first."""
    found = searching("searches", list(map(Goal, sizes)))["edges"].values
    if len(sizes) > 1:
        return {size: edges[:size] for size, edges in zip(sizes, found, strict=True)}
    return {sizes[0] // part: found[0, : sizes[0] // part] for part in (1, 2, 4, 8) if sizes[0] >= part}


def smallest(searching: Searching, target: float, largest: int) -> tuple[Circuits, int, bool]:
    """The circuits that were tried, the chosen size, and whether it reaches the target."""
    circuits: Circuits = {}
    reached = {}
    for size in doubling(largest):
        found = searching(f"search-{size}", [Goal(size, target=target, too_few=max(circuits, default=0))])
        circuits[size] = found["edges"].values[0]
        reached[size] = found["faithfulness"].item()
        if needed := int(found["needed"].item()):
            return circuits | {needed: circuits[size][:needed]}, needed, True
    return circuits, max(reached, key=reached.__getitem__), False


def doubling(largest: int) -> list[int]:
    """The sizes that are tried."""
    return [*(SMALLEST << power for power in range(32) if SMALLEST << power < largest), largest]
