"""Reading a run folder: a manifest, the prompts, and shards that are each named by their own hash.

A shard is written whole or not at all and is never changed, so no crash and no second writer can
corrupt finished work. What is finished is always worked out from the shards themselves.
"""

import hashlib
import json
import math
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import xarray as xr

from ...errors import TrajectoryError
from ..doubts import with_doubts
from ..record import Record
from ..schema import FORMAT_VERSION, Array, Variables, fill, with_variables
from ..variables import LARGE, MAY_BE_LARGE
from . import netcdf
from .atomic import write_bytes
from .lazy import ShardedArray
from .upgrades import partly_stored, upgraded_manifest, with_floor

ROW = "prompt_row"
HASH_LENGTH = 24
MANY = 8192
SHARD_NAME = re.compile(rf"[0-9a-f]{{{HASH_LENGTH}}}\.nc")
OPEN_PARTLY = "To open the finished prompts, load it with partial=True."
PARAMETERS = "params.pt"  # of a lens


@dataclass(frozen=True)
class Manifest:
    """The contents of ``manifest.json``, which says that a folder is ours and which shards belong to it.

    Attributes:
        run: A random name that every shard of this folder carries.
        adopted: Shards with another name, which were checked when they were merged or resumed.
    """

    kind: str
    n_prompts: int
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    adopted: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "Manifest | None":
        """None if there is no such file, or if it is damaged or another program's."""
        try:
            stored = upgraded_manifest(json.loads(path.read_bytes()))
            manifest = cls(stored["kind"], stored["n_prompts"], stored["run"], tuple(stored["adopted"]))
            netcdf.check_version(stored["format_version"], path)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return manifest

    def write(self, path: Path) -> None:
        write_bytes(path, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode())

    def adopting(self, shards: Sequence["Shard"]) -> "Manifest":
        """This manifest, with a name for its run, and with these shards as its own too."""
        run = self.run or uuid.uuid4().hex
        strangers = {shard.path.name for shard in shards if shard.run != run}
        return Manifest(self.kind, self.n_prompts, run, tuple(sorted(strangers.union(self.adopted))))


@dataclass(frozen=True)
class Shard:
    """An intact shard.

    Attributes:
        rows: The rows of the folder's prompts that it holds.
        run: The name of the run that wrote it.
    """

    path: Path
    rows: Array
    run: str


def is_large(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a variable over (prompt, ...) stays on disk until it is used."""
    return name in LARGE or (name in MAY_BE_LARGE and math.prod(shape[1:]) >= MANY)


def is_intact(path: Path) -> bool:
    """Whether a shard file still has the hash that is its name."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:HASH_LENGTH] == path.stem


def rows_of(shards: Sequence[Shard]) -> Array:
    """The distinct rows that these shards hold, in order."""
    return np.unique(np.concatenate([np.empty(0, int), *(shard.rows for shard in shards)]))


def variables_of(dataset: xr.Dataset) -> Variables:
    """A shard's variables, without its row numbers."""
    stored = dataset.drop_vars(ROW).variables
    return {str(name): (tuple(map(str, values.dims)), values.values) for name, values in stored.items()}


class RunFolder:
    """The files of one long run or experiment."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.manifest_file = self.path / "manifest.json"
        self.prompts = self.path / "prompts.nc"
        self.sentinels = self.path / "sentinels.nc"  # a few prompts that every part of a split computes
        self.result = self.path / "result.nc"  # an experiment's finished statistics

    def is_started(self) -> bool:
        """Whether the folder has a manifest of ours."""
        return Manifest.read(self.manifest_file) is not None

    def manifest(self) -> Manifest:
        """The manifest, which must be there."""
        if (manifest := Manifest.read(self.manifest_file)) is not None:
            return manifest
        if self.manifest_file.exists():
            raise TrajectoryError(f"{self.manifest_file} is damaged, or belongs to another program.")
        raise TrajectoryError(f"{self.path} is no run folder: it has no {self.manifest_file.name}.")

    def frame(self) -> xr.Dataset:
        """The prompts and settings that the folder was started with."""
        self.manifest()
        return netcdf.read(self.prompts)

    def shards(self) -> list[Path]:
        """Every shard file. Other files beside them are the user's."""
        return sorted(path for path in self.path.glob("shards/*.nc") if SHARD_NAME.fullmatch(path.name))

    def opened_shards(self) -> Iterator[tuple[Shard, xr.Dataset]]:
        """Every shard with its small variables. One that is damaged, or from another run, is an error."""
        manifest = self.manifest()
        adopted = set(manifest.adopted)
        for path in self.shards():
            if not is_intact(path):
                raise TrajectoryError(f"The shard {path} is damaged. Run the same command again to redo it.")
            content = netcdf.read(path, is_large)
            shard = Shard(path, content[ROW].values, content.attrs["run"])
            if (shard.run != manifest.run and path.name not in adopted) or shard.rows.max() >= manifest.n_prompts:
                raise TrajectoryError(
                    f"The shard {path} is from another run. Remove it; to join the parts of one run, use merge."
                )
            yield shard, content

    def assemble(self, rows: Array | None = None, partial: bool = False) -> xr.Dataset:
        """All prompts, those at `rows`, or the finished ones, as one Dataset whose large variables stay on disk."""
        frame = self.frame()
        n = frame.sizes["prompt"]
        shard_of = np.full(n, -1)
        row_of = np.zeros(n, int)
        paths: list[Path] = []
        layouts = set()
        doubts = []
        shapes = set()
        lacking: set[str] = set()
        small: Variables = {}
        large: Variables = {}
        for shard, content in self.opened_shards():
            shard_of[shard.rows] = len(paths)
            row_of[shard.rows] = np.arange(len(shard.rows))
            paths.append(shard.path)
            layouts.add(content.attrs["layout"])
            doubts.append(tuple(Record(content).doubts))
            variables = variables_of(content)
            shapes.add((shard.run, frozenset((name, values.shape[1:]) for name, (_, values) in variables.items())))
            lacking = partly_stored(shapes, self.path)
            large |= {name: item for name, item in variables.items() if is_large(name, item[1].shape)}
            fill(small, n, shard.rows, {name: item for name, item in variables.items() if name not in large})
        if partial and paths and (shard_of < 0).any():
            rows = np.flatnonzero(shard_of >= 0)
            frame.attrs["unfinished"] = f"{len(rows)} of {n}"
        wanted = np.arange(n) if rows is None else rows
        if missing := int((shard_of[wanted] < 0).sum()):
            raise TrajectoryError(
                f"{self.path} is unfinished: {missing} of {len(wanted)} prompts are missing. "
                "Run the same command again to resume, or merge the other shards into it."
                + (f" {OPEN_PARTLY}" if paths else "")
            )
        result = with_variables(frame, small).assign_attrs(layout="+".join(sorted(layouts)))
        result = with_doubts(result, chain(*sorted(doubts)))
        for name, (dims, like) in large.items():
            result[name] = ShardedArray(name, like, paths, shard_of, row_of).as_variable(dims)
        result = with_floor(result.drop_vars(lacking))
        return result if rows is None else result.isel(prompt=rows)


def refuse_sharing(path: Path, work: Literal["a run", "an analysis", "a lens"], overwrite: bool | None) -> None:
    """Each sort of work has tables of the same names. `overwrite` is None where the user has no such argument."""
    folder = RunFolder(path)
    holds = {
        "a run": folder.is_started(),
        "an analysis": folder.result.exists() and not folder.is_started(),
        "a lens": (folder.path / PARAMETERS).exists(),
    }
    others = [other for other, is_there in holds.items() if is_there and other != work]
    if others and not overwrite:
        remedy = "" if overwrite is None else ", or pass overwrite=True to write beside it and replace its tables"
        raise TrajectoryError(f"{folder.path} holds {others[0]}. Give {work} a folder of its own{remedy}.")
