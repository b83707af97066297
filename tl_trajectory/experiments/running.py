"""Running a task on a model: here, where threads take turns, or on workers that each load it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xarray as xr

from ..errors import TrajectoryError
from ..lenses.lens import check_lens
from ..models.loading.load_model import Model, ModelOrName, load_model
from ..models.loading.origins import is_tekken, origin_of, plain_tokenizer
from ..models.network import Network, turn_on
from ..work.execute import execute
from ..work.placement import Needs
from ..work.settings import Settings
from ..work.tasks import Local, Task
from ..work.workers import ray_pool


def loaded(model: ModelOrName, settings: Settings) -> Model:
    """The model itself, if a name was given."""
    if isinstance(model, str | Path):
        return load_model(model, **(settings.load or {}))
    if settings.load:
        raise TrajectoryError("load= is for a model that is given by name, but this one is already loaded.")
    return model


def run_task(model: ModelOrName, settings: Settings, build: Callable[[Model], Task]) -> xr.Dataset:
    """The result of the task that `build` makes for the loaded model."""
    check_lens(settings.lens)
    if settings.workers:
        return _on_workers(model, settings, build)
    model = loaded(model, settings)
    with turn_on(model):
        return execute(Local(build(model)), settings)


def _on_workers(model: ModelOrName, settings: Settings, build: Callable[[Model], Task]) -> xr.Dataset:
    name, load, weights = worker_recipe(model, settings)

    def setup(threads: int) -> Task:
        torch.set_num_threads(threads)
        return build(load_model(name, **load))

    device = torch.device(load["device"]).type if load.get("device") else None
    with ray_pool(setup, Needs(settings.workers or 1, device, "device_map" in load)) as pool:
        if any(pool.outline.frame.attrs.get(key, value) != value for key, value in weights.items()):
            raise TrajectoryError(
                f"Workers load {name!r} anew, but this model's weights differ. Save it, and pass that folder."
            )
        return execute(pool, settings)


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
