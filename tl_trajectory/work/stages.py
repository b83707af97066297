"""Work that is not done prompt by prompt, such as a search, resumes from its last finished step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xarray as xr

from ..errors import TrajectoryError
from ..results.provenance import differences
from ..results.schema import Array
from ..results.storage.files import read, save
from .resuming import ANOTHER_FOLDER


@dataclass(frozen=True)
class Stages:
    """Computes each named array once.

    Attributes:
        folder: Where they are stored, if anywhere.
        attrs: Describe the work. An array that other work has left is refused, unless all are to be overwritten.
    """

    folder: Path | None
    attrs: dict[str, object]
    overwrite: bool
    known: dict[str, Array] = field(default_factory=dict)

    def __call__(self, name: str, compute: Callable[[], Array]) -> Array:
        if name not in self.known:
            self.known[name] = compute() if self.folder is None else self._stored(self.folder / f"{name}.nc", compute)
        return self.known[name]

    def _stored(self, path: Path, compute: Callable[[], Array]) -> Array:
        if path.exists() and not self.overwrite:
            stored = read(path)
            if lines := differences(stored.attrs, self.attrs):
                cause = f"{path.parents[1]} holds other work. What differs: {'; '.join(lines)}."
                raise TrajectoryError(f"{cause} {ANOTHER_FOLDER}")
            return np.asarray(stored["values"].values)
        values = compute()
        save(xr.Dataset({"values": xr.DataArray(values)}, attrs=self.attrs), path, overwrite=True)
        return values
