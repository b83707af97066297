"""Spreading a task's chunks over Ray workers, each with a model of its own.

Workers send their results back and only the driver writes, so a cluster needs no shared disk.
"""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from ..errors import TrajectoryError, collecting, warn
from ..results.schema import Array, Variables
from ..results.storage.sameness import mismatches
from .placement import WorkerNeeds, place
from .tasks import Chunks, Outline, Task, Tick, ignore

RETRIES = 3

# Loads a worker's model and makes it ready, given its number of threads.
Setup = Callable[[int], Any]
# Makes a task from what that gives.
Build = Callable[[Any], Task]


class Worker:
    """One model, and the task of the present phase. Ray makes it anew if its process dies."""

    def __init__(self, setup: Setup, threads: int) -> None:
        self.prepared = cache(partial(setup, threads))
        self.tasks: dict[str, Task] = {}

    def _task(self, key: str, build: Build) -> Task:
        if key not in self.tasks:
            self.tasks = {key: build(self.prepared())}
        return self.tasks[key]

    def outline(self, key: str, build: Build) -> tuple[Outline, list[str]]:
        """A task's outline, and the warnings that making it gave."""
        with collecting() as notes:
            return self._task(key, build).outline, notes

    def compute(self, key: str, build: Build, rows: Array, is_check: bool) -> tuple[Variables, float, list[str]]:
        """A chunk's variables, the seconds that they took, and their warnings."""
        task = self._task(key, build)
        began = time.perf_counter()
        with collecting() as notes:
            variables = task.run(rows, ignore, is_check)
        return variables, time.perf_counter() - began, notes


class RayPool:
    """Keeps every worker busy with one chunk of a task."""

    def __init__(self, ray: Any, actors: list[Any], build: Build) -> None:
        self.ray = ray
        self.actors = actors
        self.task = (uuid.uuid4().hex, ray.put(build))
        (self.outline, notes), *others = self._get([actor.outline.remote(*self.task) for actor in actors])
        for outline, _ in others:
            if differences := mismatches(self.outline.frame, outline.frame):
                raise TrajectoryError(f"The workers did not load the same model and prompts: {'; '.join(differences)}.")
        for note in notes:
            warn(note)

    def _get(self, reference: Any) -> Any:
        try:
            return self.ray.get(reference)
        except self.ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), TrajectoryError):
                raise TrajectoryError(str(cause)) from None
            if isinstance(error, self.ray.exceptions.RayTaskError):
                raise
            raise TrajectoryError(f"A worker died more than {RETRIES} times. Run again to resume. {error}") from error

    def results(self, chunks: Chunks, tick: Tick) -> Iterator[tuple[Array, Variables]]:
        """Each chunk's rows and variables, as they finish."""
        running: dict[Any, tuple[Any, Array]] = {}

        def start(actor: Any) -> None:
            if (rows := chunks.take()) is not None:
                running[actor.compute.remote(*self.task, rows, chunks.is_check)] = (actor, rows)

        for actor in self.actors:
            start(actor)
        while running:
            (reference,), _ = self.ray.wait(list(running))
            actor, rows = running.pop(reference)
            variables, seconds, notes = self._get(reference)
            for note in notes:
                warn(note)
            chunks.took(rows, seconds)
            start(actor)
            tick(len(rows))
            yield rows, variables


Pool = Task | RayPool  # computes the chunks of one task


@contextmanager
def ray_workers(setup: Setup, needs: WorkerNeeds) -> Iterator[Callable[[Build], RayPool]]:
    """Pools for any tasks, on the same workers.

    Those are on the cluster that Ray is connected to or that ``RAY_ADDRESS`` names; else on a new local one.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise TrajectoryError("workers= needs Ray. Install it with `pip install ray`.") from None
    connects = not ray.is_initialized()
    is_private = connects and "RAY_ADDRESS" not in os.environ
    if connects:
        address = {"address": "local", "include_dashboard": False} if is_private else {}
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **address)
    actors: list[Any] = []
    try:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus, threads = place(needs, nodes, may_grow=not is_private)
        restarts = {"max_restarts": RETRIES, "max_task_retries": RETRIES}
        remote: Any = ray.remote(num_cpus=0, num_gpus=gpus, scheduling_strategy="SPREAD", **restarts)(Worker)
        # Ray drops a large argument once the actor is made, and then cannot restart it, unless it is held here.
        held = ray.put(setup)
        actors += [remote.remote(held, threads) for _ in range(needs.workers)]
        yield partial(RayPool, ray, actors)
    finally:
        for actor in actors:
            ray.kill(actor)
        if connects:
            ray.shutdown()
