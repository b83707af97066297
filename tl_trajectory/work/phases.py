"""Work that must be done before a result's own, such as a search. Each phase is a task, in a folder within `out`."""

from collections.abc import Iterable
from dataclasses import replace

import xarray as xr
from filelock import FileLock

from ..analysis.catalog import PHASE
from ..errors import TrajectoryError
from ..prompts.hashing import digest
from ..results.schema import objects
from ..results.storage.folder import RunFolder
from ..results.storage.writer import refuse_foreign
from .execute import execute
from .resuming import ANOTHER_FOLDER
from .settings import Settings
from .workers import Pool


def phase_frame(frame: xr.Dataset, rows: Iterable[object], **settings: object) -> xr.Dataset:
    """That of a phase of the work which `frame` describes. Its rows may be anything, such as searches."""
    attrs = {name: value for name, value in frame.attrs.items() if name not in ("groups", "metadata", "n_groups")}
    attrs["prompts"] = digest(frame["prompt_hash"].values.tolist())
    attrs["n_unanswered"] = int((frame["answer"].values == "").sum())
    return xr.Dataset(coords={"prompt": objects(map(str, rows))}, attrs=attrs | settings | {"kind": PHASE.name})


def refuse_other_work(settings: Settings, kind: str) -> None:
    """Phases are written before the result can be compared with what its folder holds."""
    if settings.out is None:
        return
    folder = RunFolder(settings.out)
    refuse_foreign(folder, settings.overwrite)
    if folder.is_started() and folder.manifest().kind != kind and not settings.overwrite:
        raise TrajectoryError(
            f"{folder.path} holds other work, of the kind {folder.manifest().kind!r}. {ANOTHER_FOLDER}"
        )


def execute_phase(pool: Pool, name: str, settings: Settings, survives: bool) -> xr.Dataset:
    """A phase's result, whole in every shard. One that `survives` is not overwritten if it is this very work."""
    in_memory = replace(settings, out=None, shard=None, overwrite=False)
    if settings.out is None:
        return execute(pool, in_memory)
    whole = RunFolder(settings.out)
    folder = RunFolder(whole.path / name)
    if whole.is_started() and not folder.is_started() and not settings.overwrite:
        return execute(pool, in_memory)  # the folder may hold other work, and must then stay as it is
    stored = replace(in_memory, out=folder.path)
    folder.path.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.path / ".lock"):  # the first shard writes it, and the others wait
        try:
            return execute(pool, replace(stored, overwrite=settings.overwrite and not (survives or settings.shard)))
        except TrajectoryError:
            may_replace = not whole.is_started() if settings.shard else survives
            if not (settings.overwrite and may_replace):
                raise
            return execute(pool, replace(stored, overwrite=True))
