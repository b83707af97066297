"""Running a task on a model: here, where threads take turns, or on workers that each load it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
import xarray as xr

from ..errors import TrajectoryError
from ..lenses.lens import check_lens
from ..models.loading.load_model import Model, ModelOrName, load_model
from ..models.loading.origins import is_tekken, origin_of, plain_tokenizer
from ..models.network import Network, turn_on
from ..work.execute import execute
from ..work.phases import execute_phase, refuse_other_work
from ..work.placement import WorkerNeeds
from ..work.settings import Settings
from ..work.tasks import Task
from ..work.workers import Pool, ray_workers

Prepared = TypeVar("Prepared")


@contextmanager
def in_turn(model: ModelOrName, settings: Settings) -> Iterator[Model]:
    """The model itself, if a name was given, while no other thread uses it."""
    if isinstance(model, str | Path):
        model = load_model(model, **(settings.load or {}))
    elif settings.load:
        raise TrajectoryError("load= is for a model that is given by name, but this one is already loaded.")
    with turn_on(model):
        yield model


@dataclass(frozen=True)
class Work(Generic[Prepared]):
    """A model that is ready for one experiment, here or on each worker. It runs the tasks that are built from that."""

    settings: Settings
    pool_for: Callable[[Callable[[Prepared], Task]], Pool]

    def phase(self, name: str, build: Callable[[Prepared], Task], survives: bool = False) -> xr.Dataset:
        """What a task gives that the result's own depends on. See `execute_phase`."""
        return execute_phase(self.pool_for(build), name, self.settings, survives)

    def result(self, build: Callable[[Prepared], Task]) -> xr.Dataset:
        return execute(self.pool_for(build), self.settings)


@contextmanager
def working(
    model: ModelOrName, settings: Settings, prepare: Callable[[Model], Prepared], kind: str = ""
) -> Iterator[Work[Prepared]]:
    """Load the model once, and `prepare` what all tasks share. Work with phases names the `kind` of its result."""
    check_lens(settings.lens)
    if kind:
        refuse_other_work(settings, kind)
    if not settings.workers:
        with in_turn(model, settings) as model:
            prepared = prepare(model)
            yield Work(settings, lambda build: build(prepared))
        return
    name, load, weights = worker_recipe(model, settings)

    def setup(threads: int) -> Prepared:
        torch.set_num_threads(threads)
        return prepare(load_model(name, **load))

    def checked_pool(build: Callable[[Prepared], Task]) -> Pool:
        pool = pool_for(build)
        if any(pool.outline.frame.attrs.get(key, value) != value for key, value in weights.items()):
            raise TrajectoryError(
                f"Workers load {name!r} anew, but this model's weights differ. Save it, and pass that folder."
            )
        return pool

    device = torch.device(load["device"]).type if load.get("device") else None
    with ray_workers(setup, WorkerNeeds(settings.workers, device, "device_map" in load)) as pool_for:
        yield Work(settings, checked_pool)


def as_it_is(model: Model) -> Model:
    return model


def run_task(model: ModelOrName, settings: Settings, build: Callable[[Model], Task]) -> xr.Dataset:
    """The result of work without phases."""
    with working(model, settings, as_it_is) as work:
        return work.result(build)


def worker_recipe(model: ModelOrName, settings: Settings) -> tuple[str, dict[str, Any], dict[str, str]]:
    """The name and arguments by which a worker loads the model, and the fingerprints that it must find."""
    load = dict(settings.load or {})
    weights = {}
    if not isinstance(model, str | Path):
        with turn_on(model):
            net = Network(model, settings.stack)
            origin = origin_of(model)
            if net.user_hooks():
                raise TrajectoryError("Hooks on the model cannot be sent to workers. Pass them as tlt.Hook edits.")
            weights = {"weights": net.fingerprint, "weights_checksum": net.checksum}
            # The user may have changed it. One with code of its own can be loaded, but not sent.
            if model.tokenizer is not None and not (origin.trust_remote_code or is_tekken(model.tokenizer)):
                load.setdefault("tokenizer", plain_tokenizer(model))
        # Each worker numbers its own GPUs from 0, so only the type of device carries over.
        placement = {"device_map": "auto"} if model.cfg.n_devices > 1 else {"device": net.device.type}
        if load.keys() & {"device", "device_map"}:
            placement = {}
        model = origin.name
        load = {**origin.arguments, "dtype": net.dtype, **placement, **load}
    return str(Path(model).resolve() if Path(model).exists() else model), load, weights
