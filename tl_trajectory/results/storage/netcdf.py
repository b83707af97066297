"""Datasets as netCDF-4, with every string, name and attribute coming back as it went in.

xarray's own codec reads strings at a fixed width and cannot write NUL, None or mixed objects, so
this module talks to h5netcdf. What netCDF cannot hold is written as JSON and marked so.
"""

import io
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

import h5netcdf
import h5py
import numpy as np
import xarray as xr

from ...errors import TrajectoryError
from ..schema import FORMAT_VERSION, Array, objects, prompt_chunks, variable
from ..setups import note_settings
from . import sealing
from .upgrades import upgraded

SEALED = "tlt_sealed"  # says that a checksum follows, so that losing it is noticed too
UNWRITABLE = re.compile("[\0\ud800-\udfff]")
PLAIN_NAME = re.compile(r"(?!tlt_)[a-z][a-z0-9_]{0,100}")


def _is_plain(value: object) -> bool:
    return isinstance(value, str) and not UNWRITABLE.search(value)


def _tagged(value: object) -> object:
    """A value as JSON data, with a tag on what JSON would confuse."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _tagged(list(value))}
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    raise TrajectoryError(
        f"{value!r} is a {type(value).__name__}, which cannot be saved. Use strings, numbers, None, lists or dicts."
    )


def to_json(value: object) -> str:
    """A value as the text that `_from_json` restores."""
    return json.dumps(_tagged(value))


def _from_json(text: str) -> Any:
    return json.loads(text, object_hook=lambda tag: tuple(tag["tuple"]) if "tuple" in tag else dict(tag["dict"]))


def _write_attrs(target: Any, attrs: Mapping[Any, Any]) -> None:
    target.attrs["tlt_attrs"] = to_json(attrs)
    for name, value in attrs.items():  # copies, for other netCDF tools
        if PLAIN_NAME.fullmatch(str(name)) and (_is_plain(value) or type(value) is float or name == "format_version"):
            target.attrs[name] = value


def _encoded(values: Array) -> tuple[Array, str]:
    if values.dtype.kind in "OUT":
        items = values.ravel().tolist()
        if all(map(_is_plain, items)):
            return objects(items).reshape(values.shape), "text"
        return objects(map(to_json, items)).reshape(values.shape), "json"
    if values.dtype.kind in "iuf":
        return values, "number"
    if values.dtype.kind in "bmM":
        return values.view(f"i{values.dtype.itemsize}"), values.dtype.str
    raise TrajectoryError(f"Values of type {values.dtype} cannot be saved. Convert them to numbers or strings.")


def write(result: xr.Dataset, path: Path) -> None:
    """Write a Dataset and its checksum; a lazily read variable is copied a part at a time."""
    with path.open("w+b", buffering=0) as file:
        _write(result, file, sealed=True)
    with path.open("r+b") as file:
        sealing.seal(file)


def encode(result: xr.Dataset, sealed: bool = True) -> bytes:
    buffer = io.BytesIO()
    _write(result, buffer, sealed)
    if sealed:
        sealing.seal(buffer)
    return buffer.getvalue()


def _write(result: xr.Dataset, target: IO[bytes], sealed: bool) -> None:
    names = [*result.dims, *result.variables]
    stored = {name: name if PLAIN_NAME.fullmatch(str(name)) else f"tlt_{i}" for i, name in enumerate(names)}
    shielded = sealing.Shielded(target)
    with h5netcdf.File(shielded, "w") as file:
        _write_attrs(file, {**result.attrs, "format_version": FORMAT_VERSION})
        if sealed:
            file.attrs[SEALED] = 1
        file.dimensions = {stored[dim]: size for dim, size in result.sizes.items()}
        for name, source in result.variables.items():
            dims = tuple(stored[dim] for dim in source.dims)
            if source.dtype.kind in "iuf" and source.dims[:1] == ("prompt",) and source.size:
                encoding = "number"
                out = file.create_variable(stored[name], dims, source.dtype)
                for rows, values in prompt_chunks(xr.DataArray(source)):
                    out[rows] = values
                    shielded.check()
            else:
                values, encoding = _encoded(np.asarray(source.values))
                dtype = h5py.string_dtype() if values.dtype == object else values.dtype
                out = file.create_variable(stored[name], dims, dtype)
                if values.size:
                    out[...] = values
            _write_attrs(out, source.attrs)
            out.attrs["tlt_variable"] = to_json([name, list(source.dims), encoding, name in result.coords])
    shielded.check()


def _decoded(dataset: Any, encoding: str, shape_only: bool) -> Array:
    if shape_only:
        return np.broadcast_to(np.zeros((), dataset.dtype), dataset.shape)
    if encoding == "number":
        return np.asarray(dataset[...])
    if encoding not in ("text", "json"):
        return np.asarray(dataset[...]).view(encoding)
    items = np.asarray(dataset.asstr()[...], dtype=object).ravel().tolist()
    shared: dict[str, str] = {}  # one object for each distinct string
    values = map(_from_json, items) if encoding == "json" else (shared.setdefault(item, item) for item in items)
    return objects(values).reshape(dataset.shape)


def check_version(version: object, path: Path) -> None:
    """Refuse a file that a later release wrote."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise TrajectoryError(
            f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade tl_trajectory."
        )


def read(path: Path, shape_only: Callable[[str, tuple[int, ...]], bool] | None = None) -> xr.Dataset:
    """Read a file and close it. Where `shape_only` holds for a name and a shape, the variable gets no values."""
    data: dict[Any, xr.Variable] = {}
    coords: dict[Any, xr.Variable] = {}
    try:
        has_checksum = sealing.verify(path)
        with h5py.File(path, "r", locking=False) as file:
            if "tlt_attrs" not in file.attrs:
                raise TrajectoryError(f"{path} was not written by tl_trajectory.save. Open it with xarray.")
            check_version(np.ravel(file.attrs["format_version"])[0], path)
            if SEALED in file.attrs and not has_checksum:
                raise sealing.damaged(path)
            attrs = _from_json(file.attrs["tlt_attrs"])
            for dataset in file.values():
                if "tlt_variable" in dataset.attrs:
                    name, dims, encoding, is_coord = _from_json(dataset.attrs["tlt_variable"])
                    is_shape_only = bool(shape_only and shape_only(name, dataset.shape))
                    item = variable(tuple(dims), _decoded(dataset, encoding, is_shape_only))
                    item.attrs = _from_json(dataset.attrs["tlt_attrs"])
                    (coords if is_coord else data)[name] = item
    except (OSError, KeyError, ValueError) as error:
        raise TrajectoryError(f"{path} is damaged, or is no saved result: {error}") from error
    result = upgraded(xr.Dataset(data, coords, attrs))
    note_settings(result)
    return result
