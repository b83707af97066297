"""A variable whose rows lie in many shards and are read only when they are asked for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr
from xarray.core import indexing

from ...errors import TrajectoryError
from ..schema import Array


class ShardedArray(xr.backends.BackendArray):
    """Row i is row ``rows[i]`` of the file ``paths[shards[i]]``."""

    def __init__(self, name: str, like: Array, paths: Sequence[Path], shards: Array, rows: Array) -> None:
        self.name = name
        self.paths = [path.resolve() for path in paths]
        self.shards = shards
        self.rows = rows
        self.shape = (len(rows), *like.shape[1:])
        self.dtype = like.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        shards = np.atleast_1d(self.shards[key[0]])
        rows = np.atleast_1d(self.rows[key[0]])
        rest = [np.arange(size)[part] for size, part in zip(self.shape[1:], key[1:], strict=True)]
        layers = np.atleast_1d(rest[0])
        start = min(layers.tolist(), default=0)
        stop = max(layers.tolist(), default=-1) + 1
        inner = np.ix_(layers - start, *map(np.atleast_1d, rest[1:]))
        sizes = (stop - start, *self.shape[2:])
        whole = all(np.array_equal(part.ravel(), np.arange(size)) for part, size in zip(inner, sizes, strict=True))
        out = np.empty((len(rows), *(part.size for part in rest)), self.dtype)
        for shard in np.unique(shards):
            here = np.flatnonzero(shards == shard)
            wanted, inverse = np.unique(rows[here], return_inverse=True)
            try:
                with h5py.File(self.paths[shard], "r", locking=False) as file:
                    values = file[self.name][wanted, start:stop][inverse]
            except OSError as error:
                raise TrajectoryError(f"{self.paths[shard]} can no longer be read. Load the folder again.") from error
            out[here] = values if whole else values[(slice(None), *inner)]
        return out.reshape(np.shape(self.rows[key[0]]) + tuple(part.size for part in rest if part.ndim))

    def as_variable(self, dims: tuple[str, ...]) -> xr.Variable:
        return xr.Variable(dims, indexing.LazilyIndexedArray(self))
