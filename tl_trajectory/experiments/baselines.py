"""The trace that an experiment needs before it knows what to run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from ..edits.base import Edit
from ..errors import TrajectoryError
from ..models.loading.load_model import ModelOrName
from ..prompts.prompt import Prompt
from ..results.storage.folder import RunFolder
from ..results.storage.writer import refuse_foreign
from ..work.resuming import ANOTHER_FOLDER
from ..work.settings import Settings
from .running import loaded
from .tracing.keeping import Keep
from .tracing.trace import trace


def traced_first(
    model: ModelOrName,
    prompts: Sequence[Prompt],
    edits: Sequence[Edit],
    options: Mapping[str, Any],
    kind: str,
    decides: str,
    keep: Keep = (),
) -> tuple[ModelOrName, Settings, xr.Dataset]:
    """The model and the settings to go on with, and the run, which is stored within `out` as ``baseline``."""
    settings = Settings.of(options, prompts)
    if settings.shard:
        raise TrajectoryError(f"All shards must use the same {decides}. Trace the prompts first, and pass run=.")
    if settings.out is not None:
        refuse_other_work(RunFolder(settings.out), kind, settings.overwrite)
    if not settings.workers:
        model = loaded(model, settings)
        options = {**options, "load": None}
    own_options: dict[str, Any] = {**options, "out": settings.out and Path(settings.out) / "baseline"}
    run = trace(model, prompts, edits=edits, keep=keep, **own_options)
    return model, Settings.of(options, prompts), run


def refuse_other_work(folder: RunFolder, kind: str, overwrite: bool) -> None:
    """The baseline is written before the experiment can compare itself with what the folder holds."""
    refuse_foreign(folder, overwrite)
    if folder.is_started() and folder.manifest().kind != kind and not overwrite:
        raise TrajectoryError(
            f"{folder.path} holds other work, of the kind {folder.manifest().kind!r}. {ANOTHER_FOLDER}"
        )
