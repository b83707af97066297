"""Doing a task's work: in memory or into a folder that can be resumed, here or on workers."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import xarray as xr
from tqdm import tqdm

from ..analysis.catalog import with_statistics
from ..errors import TrajectoryError
from ..models.loading import load_model
from ..results.folder import RunFolder, fill
from ..results.schema import Array, Variables, with_variables
from .options import Options

SECONDS = 15.0  # the work that a chunk should take, and so about what a kill costs
CHUNK_BYTES = 1 << 26
CHUNK_PROMPTS = 2048

Tick = Callable[[float], object]


@dataclass(frozen=True)
class Outline:
    """What is known of a task before it runs.

    Attributes:
        frame: The prompts and provenance.
        order: The rows of the frame in the order in which they batch best.
        cost: For each row, its work in tokens.
    """

    frame: xr.Dataset
    order: Array
    cost: Array
    bytes_per_prompt: int


@dataclass(frozen=True)
class Task:
    """Work for each prompt. `compute(rows, tick)` gives those rows' variables, and reports prompts done."""

    outline: Outline
    compute: Callable[[Array, Tick], Variables]


class Chunks:
    """Hands out rows in chunks that each take about `SECONDS`, judging by those before."""

    def __init__(self, outline: Outline, rows: Array, timed: bool, first_cost: float) -> None:
        self.rows, self.start, self.timed = rows, 0, timed
        self.total_cost = np.r_[0, np.cumsum(outline.cost[rows])]
        self.cost = outline.cost
        self.budget = first_cost if timed else np.inf
        self.most = int(np.clip(CHUNK_BYTES // outline.bytes_per_prompt, 1, CHUNK_PROMPTS))

    def take(self) -> Array | None:
        """The next rows, or None when there are no more."""
        if self.start == len(self.rows):
            return None
        end = int(np.searchsorted(self.total_cost, self.total_cost[self.start] + self.budget, "right")) - 1
        start, self.start = self.start, min(max(end, self.start + 1), self.start + self.most)
        return self.rows[start : self.start]

    def took(self, rows: Array, seconds: float) -> None:
        """Learn from a finished chunk. Growth is limited, since shared prefixes make the rate uneven."""
        if self.timed:
            self.budget = self.cost[rows].sum() * min(4.0, SECONDS / max(seconds, 1e-9))


class Pool(Protocol):
    """Whatever computes the chunks of one task."""

    outline: Outline

    def results(self, chunks: Chunks, tick: Tick) -> Iterator[tuple[Array, Variables]]:
        """Each chunk's rows and variables, in any order."""


class Local:
    """Computes in this process."""

    def __init__(self, task: Task) -> None:
        self.task, self.outline = task, task.outline

    def results(self, chunks: Chunks, tick: Tick) -> Iterator[tuple[Array, Variables]]:
        """Each chunk's rows and variables."""
        while (rows := chunks.take()) is not None:
            began = time.perf_counter()
            variables = self.task.compute(rows, tick)
            chunks.took(rows, time.perf_counter() - began)
            yield rows, variables


def loaded(model: Any, options: Options) -> Any:
    """The model itself, if a name was given."""
    if isinstance(model, str | Path):
        return load_model(model, **(options.load or {}))
    if options.load:
        raise TrajectoryError("load= is for a model that is given by name, but this one is already loaded.")
    return model


def execute(model: Any, options: Options, build: Callable[[Any], Task]) -> xr.Dataset:
    """Run the task that `build` makes for the loaded model."""
    with ExitStack() as stack:
        pool: Pool
        if options.workers:
            from .workers import ray_pool

            pool = stack.enter_context(ray_pool(model, options, build))
        else:
            pool = Local(build(loaded(model, options)))
        outline = pool.outline
        if options.out is None:
            whole: Variables = {}
            for rows, variables in _work(pool, outline.order, options):
                fill(whole, len(outline.order), rows, variables)
            return with_statistics(with_variables(outline.frame, whole))
        folder, (index, count) = RunFolder(options.out), options.shard or (0, 1)
        # Parts are cut by row, so that they do not depend on the layout that each machine chooses.
        if not len(mine := np.array_split(np.arange(len(outline.order)), count)[index]):
            raise TrajectoryError(f"Shard {index} of {count} is empty, as there are {len(outline.order)} prompts.")
        stack.enter_context(folder.writing(outline.frame, options.overwrite, (index, count)))
        todo = outline.order[np.isin(outline.order, np.setdiff1d(mine, folder.finished_rows()))]
        if len(todo):
            folder.require_space(size := len(todo) * outline.bytes_per_prompt)
            if options.progress:
                print(
                    f"{len(todo)} of {len(mine)} prompts to run, about {size / 1e6:,.1f} MB in {folder.path}",
                    file=sys.stderr,
                )
            for rows, variables in _work(pool, todo, options):
                folder.add(rows, variables, outline.frame.attrs["layout"])
        if count > 1:
            return with_statistics(folder.assemble(mine).assign_attrs(shard=f"{index}/{count}"))
        result = with_statistics(folder.assemble())
        if len(todo) or not folder.result.exists():
            folder.store_result(result)
        return result


def _work(pool: Pool, rows: Array, options: Options) -> Iterator[tuple[Array, Variables]]:
    chunks = Chunks(pool.outline, rows, bool(options.out or options.workers), options.batch_tokens or 512)
    style = "{l_bar}{bar}| {n:.0f}/{total} prompts [{elapsed}<{remaining}]"
    with tqdm(total=len(rows), disable=not options.progress, delay=2, leave=False, bar_format=style) as bar:
        yield from pool.results(chunks, lambda n: bar.update(min(n, len(rows) - bar.n)))
