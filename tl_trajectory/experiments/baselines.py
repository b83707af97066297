"""The trace that an experiment needs before it knows what to run."""

from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from ..analysis.reporting.doubts import warn_of_readout
from ..edits.base import Edit
from ..errors import TrajectoryError
from ..models.loading.load_model import Model
from ..models.network import Network
from ..prompts.prompt import Prompt
from ..work.tasks import Task
from .running import Work
from .session import open_session
from .tracing.keeping import Keep, Keeping, run_task_of


def traced_first(
    work: Work[Model], prompts: Sequence[Prompt], edits: Sequence[Edit], decides: str, keep: Keep = ()
) -> xr.Dataset:
    """A run, as the phase ``baseline``. Other machines would round it otherwise, so shards cannot share one."""
    settings = work.settings
    if settings.shard:
        raise TrajectoryError(f"All shards must use the same {decides}. Trace the prompts first, and pass run=.")
    keeping = Keeping.of(keep)

    def build(model: Model) -> Task:
        return run_task_of(open_session(model, prompts, settings, edits, needs=keeping.needs), keeping)

    run = work.phase("baseline", build)
    warn_of_readout(run)
    return run


def require_own_run(attrs: Mapping[str, Any], net: Network, decides: str) -> None:
    """Refuse a run of another model."""
    if (attrs["weights"], attrs["stack"]) != (net.fingerprint, net.stack):
        raise TrajectoryError(f"run= was traced with another model or stack, so its {decides} are not this one's.")
