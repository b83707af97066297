"""Running a task on a model: here, where threads take turns, or on workers that each load it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xarray as xr

from ..errors import TrajectoryError
from ..models.loading import load_model
from ..models.network import Network, turn_on
from ..models.origins import origin_of
from ..work.execute import execute
from ..work.placement import Needs
from ..work.tasks import Local, Task
from ..work.workers import ray_pool
from .options import Options


def loaded(model: Any, options: Options) -> Any:
    """The model itself, if a name was given."""
    if isinstance(model, str | Path):
        return load_model(model, **(options.load or {}))
    if options.load:
        raise TrajectoryError("load= is for a model that is given by name, but this one is already loaded.")
    return model


def run_task(model: Any, options: Options, build: Callable[[Any], Task]) -> xr.Dataset:
    """The result of the task that `build` makes for the loaded model."""
    if options.workers:
        return _on_workers(model, options, build)
    model = loaded(model, options)
    with turn_on(model):
        return execute(Local(build(model)), options)


def _on_workers(model: Any, options: Options, build: Callable[[Any], Task]) -> xr.Dataset:
    name, load, weights = worker_recipe(model, options)

    def setup(threads: int) -> Task:
        torch.set_num_threads(threads)
        return build(load_model(name, **load))

    device = torch.device(load["device"]).type if load.get("device") else None
    with ray_pool(setup, Needs(options.workers or 1, device, "device_map" in load)) as pool:
        if any(pool.outline.frame.attrs.get(key, value) != value for key, value in weights.items()):
            raise TrajectoryError(
                f"Workers load {name!r} anew, but this model's weights differ. Save it, and pass that folder."
            )
        return execute(pool, options)


def worker_recipe(model: Any, options: Options) -> tuple[str, dict[str, Any], dict[str, str]]:
    """The name and arguments by which a worker loads the model, and the fingerprints that it must find."""
    load, weights = dict(options.load or {}), {}
    if not isinstance(model, str | Path):
        with turn_on(model):
            net, origin = Network(model, options.stack), origin_of(model)
            if net.user_hooks():
                raise TrajectoryError("Hooks on the model cannot be sent to workers. Pass them as tlt.Hook edits.")
            weights = {"weights": net.fingerprint, "weights_checksum": net.checksum}
        # Each worker numbers its own GPUs from 0, so only the type of device carries over.
        placement = {"device_map": "auto"} if model.cfg.n_devices > 1 else {"device": net.device.type}
        if load.keys() & {"device", "device_map"}:
            placement = {}
        model, load = origin.name, {**origin.arguments, "dtype": net.dtype, **placement, **load}
    return str(Path(model).resolve() if Path(model).exists() else model), load, weights
