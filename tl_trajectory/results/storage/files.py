"""Writing a result to a file, and reading it back."""

import shutil
from pathlib import Path
from typing import cast

import xarray as xr

from ...errors import TrajectoryError
from . import circuit_json, netcdf
from .atomic import refuse_existing, replacing, write_bytes
from .upgrades import with_floor

# A DataArray is stored as the one variable of a Dataset, whose attribute of this name holds its name.
ARRAY = "data_array"


def save(result: xr.Dataset | xr.DataArray, path: str | Path, *, overwrite: bool = False) -> Path:
    """Write any result to one netCDF-4 file, whole or not at all, and return its path.

    A result of `find_circuit` under a name that ends in ``.json`` is written as EAP-IG and MIB read it.

    Example:
        >>> path = tlt.save(run, "run.nc")
    """
    path = Path(path).expanduser()
    if not isinstance(result, xr.Dataset | xr.DataArray):
        raise TrajectoryError(f"save takes a Dataset or a DataArray and then a path, not a {type(result).__name__}.")
    refuse_existing(path, overwrite)
    if path.suffix == ".json" and isinstance(result, xr.Dataset) and result.attrs.get("kind") == "circuit":
        write_bytes(path, circuit_json.encode(result))
        return path
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name=ARRAY).assign_attrs({ARRAY: result.name})
    with replacing(path) as temporary:
        if result.nbytes > shutil.disk_usage(path.parent).free:
            raise TrajectoryError(f"{path} needs {result.nbytes / 1e6:,.1f} MB, more than its disk has free.")
        netcdf.write(result, temporary)
    return path


def read(path: Path) -> xr.Dataset:
    """The result in a file that `save` wrote."""
    result = with_floor(netcdf.read(path))
    return cast(xr.Dataset, result[ARRAY].rename(result.attrs[ARRAY])) if ARRAY in result.attrs else result
