"""`save` and `load`."""

import shutil
from pathlib import Path
from typing import Any

import xarray as xr

from ..errors import TrajectoryError
from . import netcdf
from .atomic import refuse_existing, replacing
from .folder import RunFolder

# A DataArray is stored as the one variable of a Dataset, whose attribute of this name holds its name.
ARRAY = "data_array"


def save(result: xr.Dataset | xr.DataArray, path: str | Path, *, overwrite: bool = False) -> Path:
    """Write any result to one netCDF-4 file, whole or not at all, and return its path.

    Example:
        >>> path = tlt.save(run, "run.nc")
    """
    path = Path(path).expanduser()
    if not isinstance(result, xr.Dataset | xr.DataArray):
        raise TrajectoryError(f"save takes a Dataset or a DataArray and then a path, not a {type(result).__name__}.")
    refuse_existing(path, overwrite)
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name=ARRAY).assign_attrs({ARRAY: result.name})
    with replacing(path) as temporary:
        if result.nbytes > shutil.disk_usage(path.parent).free:
            raise TrajectoryError(f"{path} needs {result.nbytes / 1e6:,.1f} MB, more than its disk has free.")
        netcdf.write(result, temporary)
    return path


def load(path: str | Path) -> Any:
    """Open a saved result or a finished run folder. No code is run, and torch is not imported.

    A file is read whole. Of a folder, the large variables stay on disk until they are used.

    Example:
        >>> tlt.load(tlt.save(run, "copy.nc")).identical(run)
        True
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise TrajectoryError(f"{path} does not exist.")
    folder = RunFolder(path)
    if folder.result.is_file() and not (folder.is_started() or folder.shards()):  # an analysis from the CLI
        path = folder.result
    elif path.is_dir():
        result: xr.Dataset = folder.assemble()
        if result.attrs["kind"] == "run":
            return result
        if not folder.result.exists():
            raise TrajectoryError(f"{path} has all its shards but no statistics yet. Run merge on it.")
        path = folder.result
    result = netcdf.read(path)
    return result[ARRAY].rename(result.attrs[ARRAY]) if ARRAY in result.attrs else result
