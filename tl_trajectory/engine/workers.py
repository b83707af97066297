"""Spreading a task's chunks over Ray workers, each with a model of its own.

Workers send their results back and only the driver writes, so a cluster needs no shared disk.
"""

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..errors import TrajectoryError, warn
from ..models.loading import load_model, origin_of
from ..models.network import Network
from ..results.folder import mismatches
from ..results.schema import Array, Variables
from .execute import Chunks, Outline, Task, Tick
from .options import Options

RETRIES = 3


class Worker:
    """One model and its task. Ray makes it anew if its process dies."""

    def __init__(self, name: str, load: dict[str, Any], build: Callable[[Any], Task], threads: int) -> None:
        self.name, self.load, self.build = name, load, build
        self.task: Task | None = None
        self.notes: list[str] = []
        torch.set_num_threads(threads)

    def _task(self) -> Task:
        if self.task is None:
            with warnings.catch_warnings(record=True) as caught:
                self.task = self.build(load_model(self.name, **self.load))
            self.notes = [str(item.message) for item in caught if item.category.__name__ == "TrajectoryWarning"]
        return self.task

    def outline(self) -> tuple[Outline, list[str]]:
        """The task's outline, and the warnings that making it gave."""
        return self._task().outline, self.notes

    def compute(self, rows: Array) -> tuple[Variables, float]:
        """A chunk's variables, and the seconds that they took."""
        task, began = self._task(), time.perf_counter()
        return task.compute(rows, lambda n: None), time.perf_counter() - began


class RayPool:
    """Keeps every worker busy with one chunk."""

    def __init__(self, ray: Any, actors: list[Any]) -> None:
        self.ray, self.actors = ray, actors
        self.outline, notes = self._get(actors[0].outline.remote())
        for actor in actors[1:]:
            if found := mismatches(self.outline.frame, self._get(actor.outline.remote())[0].frame):
                raise TrajectoryError(f"The workers did not load the same model and prompts: {'; '.join(found)}.")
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
                running[actor.compute.remote(rows)] = (actor, rows)

        for actor in self.actors:
            start(actor)
        while running:
            (reference,), _ = self.ray.wait(list(running))
            (actor, rows), (variables, seconds) = running.pop(reference), self._get(reference)
            chunks.took(rows, seconds)
            start(actor)
            tick(len(rows))
            yield rows, variables


@contextmanager
def ray_pool(model: Any, options: Options, build: Callable[[Any], Task]) -> Iterator[RayPool]:
    """Workers on the cluster that Ray is connected to or that ``RAY_ADDRESS`` names; else on a new local one."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise TrajectoryError("workers= needs Ray. Install it with `pip install ray`.") from None
    name, load, weights = _recipe(model, options)
    count, ours, actors = options.workers or 1, not ray.is_initialized(), []
    if ours:
        local = {} if "RAY_ADDRESS" in os.environ else {"address": "local", "include_dashboard": False}
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **local)
    try:
        resources = ray.cluster_resources()
        gpus = 0 if load.get("device") == "cpu" else resources.get("GPU", 0)
        if 0 < gpus < count:
            raise TrajectoryError(f"workers={count} needs a GPU each, but the cluster has {gpus:.0f}.")
        cpus = min(node["Resources"].get("CPU", 0) or 1 for node in ray.nodes() if node["Alive"])
        per_node = -(-count // sum(node["Alive"] for node in ray.nodes()))
        remote: Any = ray.remote(
            num_cpus=0,
            num_gpus=gpus // count if "device_map" in load else min(gpus, 1),
            max_restarts=RETRIES,
            max_task_retries=RETRIES,
            scheduling_strategy="SPREAD",
        )(Worker)
        actors += [remote.remote(name, load, build, max(1, int(cpus // per_node))) for _ in range(count)]
        for actor in actors:  # so that all load their models at once
            actor.outline.remote()
        pool = RayPool(ray, actors)
        if weights not in (None, pool.outline.frame.attrs["weights"]):
            raise TrajectoryError(
                f"Workers load {name!r} anew, but this model's weights differ. Save it, and pass that folder."
            )
        yield pool
    finally:
        for actor in actors:
            ray.kill(actor)
        if ours:
            ray.shutdown()


def _recipe(model: Any, options: Options) -> tuple[str, dict[str, Any], str | None]:
    """How a worker loads the model, and the weights that it must find."""
    load, weights = dict(options.load or {}), None
    if not isinstance(model, str | Path):
        net, origin = Network(model, options.stack), origin_of(model)
        if net.user_hooks():
            raise TrajectoryError("Hooks on the model cannot be sent to workers. Pass them as tlt.Hook edits.")
        model, weights = origin.name, net.fingerprint
        load = {"dtype": net.dtype, "revision": origin.revision, "trust_remote_code": origin.trust_remote_code} | load
    return str(Path(model).resolve() if Path(model).exists() else model), load, weights
