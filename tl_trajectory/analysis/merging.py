"""Joining the shards that separate jobs wrote."""

from collections.abc import Iterable
from pathlib import Path

import xarray as xr

from ..errors import TrajectoryError
from ..results.atomic import write_bytes
from ..results.folder import RunFolder, mismatches
from .catalog import with_statistics


def merge(folders: str | Path | Iterable[str | Path], out: str | Path | None = None) -> xr.Dataset:
    """Join folders that were written with ``shard=(i, n)``, and return the whole result.

    The shards are copied into `out`. Where all jobs wrote to one folder, give just that.

    Example:
        >>> parts = [tlt.trace(model, prompts, out=f"part{i}", shard=(i, 2)) for i in range(2)]
        >>> whole = tlt.merge(["part0", "part1"], out="whole")
    """
    sources = [RunFolder(path) for path in ([folders] if isinstance(folders, str | Path) else folders)]
    if not sources or (out is None and len(sources) > 1):
        raise TrajectoryError("Give one folder to finish in place, or several and out= for the result.")
    target, frame = RunFolder(out or sources[0].path), sources[0].frame()
    for source in sources[1:]:
        if found := mismatches(frame, source.frame()):
            raise TrajectoryError(f"{sources[0].path} and {source.path} hold different work: {'; '.join(found)}.")
    if frame.attrs["user_hooks"]:
        raise TrajectoryError("Shards made under hooks on the model cannot be compared. Pass those as tlt.Hook edits.")
    with target.writing(frame):
        target.finished_rows()
        for shard in (shard for source in sources for shard in source.intact_shards()):
            if not (copy := target.path / "shards" / shard.name).exists():
                write_bytes(copy, shard.read_bytes())
        result = with_statistics(target.assemble())
        target.store_result(result)
    return result
