"""Joining the shards that separate jobs wrote."""

from collections.abc import Iterable
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np
import xarray as xr

from ..errors import TrajectoryError, collected, warn
from ..results.doubts import keeps_doubts, with_doubts
from ..results.storage import netcdf
from ..results.storage.atomic import write_bytes
from ..results.storage.folder import RunFolder, Shard
from ..results.storage.sameness import Evidence, mismatches
from ..results.storage.writer import WHOLE, claimed
from .catalog import kind_of, with_statistics


@keeps_doubts
def merge(folders: str | Path | Iterable[str | Path], out: str | Path | None = None) -> xr.Dataset:
    """Join folders that were written with ``shard=(i, n)``, and return the whole result.

    The shards are copied into `out`. Where all jobs wrote to one folder, give just that. Every part
    holds the same few prompts, and parts that disagree on those are refused.

    Example:
        >>> parts = [tlt.trace(model, prompts, out=f"part{i}", shard=(i, 2)) for i in range(2)]
        >>> whole = tlt.merge(["part0", "part1"], out="whole")
    """
    sources = [RunFolder(path) for path in ([folders] if isinstance(folders, str | Path) else folders)]
    if not sources or (out is None and len(sources) > 1):
        raise TrajectoryError("Give one folder to finish in place, or several and out= for the result.")
    target = RunFolder(out or sources[0].path)
    parts = {source.path.resolve(): source for source in sources}
    frame = sources[0].frame()
    if frame.attrs["user_hooks"]:
        raise TrajectoryError("Shards made under hooks on the model cannot be compared. Pass those as tlt.Hook edits.")
    with ExitStack() as writing, claimed(target, WHOLE, until=writing) as writer:
        if target.is_started() or target.shards():
            writer.finished()
            parts[target.path.resolve()] = target
        shards = _of_the_same_work(list(parts.values()))
        if not target.is_started():
            writer.start(frame)
        if len(parts) > 1 or target.path.resolve() not in parts:
            writer.adopt(shards)
        for source in sources:
            if source.sentinels.exists() and not target.sentinels.exists():
                write_bytes(target.sentinels, source.sentinels.read_bytes())
        result = with_statistics(with_doubts(target.assemble(), collected()))
        writer.store_result(result)
    return result


def _of_the_same_work(parts: list[RunFolder]) -> list[Shard]:
    """The shards of all parts, once their descriptions and their numbers agree."""
    frames = [part.frame() for part in parts]
    for part, frame in zip(parts[1:], frames[1:], strict=True):
        if lines := mismatches(frames[0], frame):
            raise TrajectoryError(f"{parts[0].path} and {part.path} hold different work: {'; '.join(lines)}.")
    shards = [[shard for shard, _ in part.opened_shards()] for part in parts]
    if len(parts) > 1:
        _compare_numbers(parts, shards, Evidence.of(kind_of(frames[0]), *frames))
    return [shard for of_part in shards for shard in of_part]


def _compare_numbers(parts: list[RunFolder], shards: list[list[Shard]], evidence: Evidence) -> None:
    sentinels = {part: netcdf.read(part.sentinels) for part in parts if part.sentinels.exists()}
    if any("random" in sample.attrs for sample in sentinels.values()):
        warn("A hook is random or keeps a state, so these parts are compared by their settings alone.")
        return
    rows = np.concatenate([np.empty(0, int), *(sample["prompt"].values for sample in sentinels.values())])
    samples = {}
    for part, of_part in zip(parts, shards, strict=True):
        samples[part] = [sentinels[part]] if part in sentinels else evidence.stored(of_part, rows)
        if of_part and not samples[part]:
            warn(f"{part.path} shares no computed prompt with the other parts, so only its settings are compared.")
    first = next(iter(sentinels), parts[0])
    others = [part for part in parts if part is not first]
    for second in others:
        for one, other in product(samples[first], samples[second]):
            if difference := evidence.disagreement(one, other):
                raise TrajectoryError(
                    f"{first.path} and {second.path} hold different work: {difference}, "
                    "so a hook, the weights or the model's configuration was not the same."
                )
