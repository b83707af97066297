"""Letting a model write its chains of thought, each once."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from filelock import FileLock

from ...errors import TrajectoryError
from ...models.loading.load_model import Model, ModelOrName
from ...results.storage.folder import RunFolder
from ...work.settings import Settings
from ...work.tasks import Task
from ..running import run_task
from ..steering.generate import NO_TOKEN


def written_ids(model: ModelOrName, settings: Settings, build: Callable[[Model], Task]) -> Sequence[list[int]]:
    """The tokens of every chain.

    With `out` they are stored, and stay under `overwrite` if they are this very work's.
    """
    own = replace(settings, out=None, shard=None, overwrite=False)
    if settings.out is None:
        chains = run_task(model, own, build)
    else:
        folder = RunFolder(settings.out).path / "chains"
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):  # every shard needs all chains, so the first writes them and the others wait
            try:
                chains = run_task(model, replace(own, out=folder), build)
            except TrajectoryError:
                if not settings.overwrite or (settings.shard and RunFolder(settings.out).is_started()):
                    raise
                chains = run_task(model, replace(own, out=folder, overwrite=True), build)
    return [row[row != NO_TOKEN].tolist() for row in chains["new_id"].values]
