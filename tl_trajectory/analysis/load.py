"""`load`: opening a stored result, or as much of one as is finished."""

from pathlib import Path

import xarray as xr

from ..errors import TrajectoryError, check_flags
from ..results.storage.files import read
from ..results.storage.folder import RunFolder
from .catalog import with_statistics


def load(path: str | Path, *, partial: bool = False) -> xr.Dataset:
    """Open a saved result or a run folder. No code is run, and torch is not imported.

    A DataArray that was saved comes back as one. A file is read whole.
    Of a folder, the large variables stay on disk until they are used.

    Args:
        path: The file or the folder.
        partial: Open the finished prompts of an unfinished folder, also while it is being written.
            ``attrs["unfinished"]`` then counts them. They are no random sample: similar prompts run together.

    Example:
        >>> tlt.load(tlt.save(run, "copy.nc")).identical(run)
        True
    """
    check_flags(partial=partial)
    path = Path(path).expanduser()
    if not path.exists():
        raise TrajectoryError(f"{path} does not exist.")
    if not path.is_dir():
        return read(path)
    folder = RunFolder(path)
    if folder.result.is_file() and not (folder.is_started() or folder.shards()):  # an analysis from the command line
        return read(folder.result)
    result = folder.assemble(partial=partial)
    if result.attrs["kind"] == "run" or "unfinished" in result.attrs or not folder.result.exists():
        return with_statistics(result)
    stored = read(folder.result)
    return stored.assign({name: own.variable for name, own in result.items() if name not in stored})
