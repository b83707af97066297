"""Work for each prompt, cut into chunks."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import xarray as xr
from tqdm.auto import tqdm

from ..results.schema import Array, Variables

SECONDS = 15.0  # the work that a chunk should take, and so about what a kill costs
CHUNK_BYTES = 1 << 26
CHUNK_PROMPTS = 2048

Each = TypeVar("Each")
Tick = Callable[[float], object]
# Gives the variables of some rows, and reports how many are done.
Compute = Callable[[Array, Tick], Variables]


def ignore(done: float) -> None:
    """A `Tick` that reports nothing."""


def share_of(tick: Tick, n_prompts: float, n_parts: int) -> Tick:
    """A `Tick` that takes parts, of which all together stand for so many prompts."""
    return lambda done: tick(done * n_prompts / max(1, n_parts))


@dataclass(frozen=True)
class Outline:
    """What is known of a task before it runs.

    Attributes:
        frame: The prompts and provenance.
        order: The rows of the frame in the order in which they batch best.
        cost: For each row, its work in tokens.
        note: How much work it is, in words; said before it starts.
        unit: What its rows are.
    """

    frame: xr.Dataset
    order: Array
    cost: Array
    bytes_per_prompt: int
    note: str = ""
    unit: str = "prompts"


@dataclass
class Task:
    """Work for each row of an outline.

    Attributes:
        evidence: Gives just what a resumed folder is checked by, where that is far less work.
    """

    outline: Outline
    compute: Compute
    evidence: Compute | None = None

    def run(self, rows: Array, tick: Tick, is_check: bool) -> Variables:
        """The variables of these rows, or their evidence."""
        return (self.evidence if is_check and self.evidence else self.compute)(rows, tick)

    def results(self, chunks: "Chunks", tick: Tick) -> Iterator[tuple[Array, Variables]]:
        """Each chunk's rows and variables, computed in this process."""
        while (rows := chunks.take()) is not None:
            began = time.perf_counter()
            variables = self.run(rows, tick, chunks.is_check)
            chunks.took(rows, time.perf_counter() - began)
            yield rows, variables


def progress_bar(items: Collection[Each], unit: str, is_shown: bool) -> "tqdm[Each]":
    """A bar over these that appears after two seconds; in a notebook, as its widget. Loop over it, or update it."""
    style = "{l_bar}{bar}| {n:.0f}/{total} " + unit + " [{elapsed}<{remaining}]"
    return tqdm(items, disable=not is_shown, delay=2, leave=False, bar_format=style)


class Chunks:
    """Hands out rows in chunks. Given a first `budget`, each takes about `SECONDS`, judging by those before."""

    def __init__(self, outline: Outline, rows: Array, budget: float = np.inf, is_check: bool = False) -> None:
        self.is_check = is_check
        self.rows = rows
        self.start = 0
        self.total_cost = np.r_[0, np.cumsum(outline.cost[rows])]
        self.cost = outline.cost
        self.budget = budget
        self.most = int(np.clip(CHUNK_BYTES // outline.bytes_per_prompt, 1, CHUNK_PROMPTS))

    def take(self) -> Array | None:
        """The next rows, or None when there are no more."""
        if self.start == len(self.rows):
            return None
        start = self.start
        affordable = int(np.searchsorted(self.total_cost, self.total_cost[start] + self.budget, "right")) - 1
        self.start = min(max(affordable, start + 1), start + self.most)
        return self.rows[start : self.start]

    def took(self, rows: Array, seconds: float) -> None:
        """Learn from a finished chunk. Growth is limited, since shared prefixes make the rate uneven."""
        if np.isfinite(self.budget):
            self.budget = self.cost[rows].sum() * min(4.0, SECONDS / max(seconds, 1e-9))
