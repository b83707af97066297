"""Changing a run folder, one writer for each part, and never a file that is not ours."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import xarray as xr
from filelock import FileLock, Timeout

from ...errors import TrajectoryError, listing, notify
from ..record import Record
from ..schema import Array, Variables, with_variables
from . import netcdf
from .atomic import PARTIAL, write_bytes
from .folder import HASH_LENGTH, ROW, Manifest, RunFolder, Shard, is_intact, is_large, refuse_sharing, variables_of
from .outputs import remove_outputs

PartOfSplit = tuple[int, int]  # i of n
WHOLE: PartOfSplit = (0, 1)
START_LOCK = ".start.lock"
LEFTOVER = re.compile(rf"\.[0-9a-f]{{32}}{re.escape(PARTIAL)}")
WRITER_LOCK = re.compile(r"\.writer-(\d+)-of-(\d+)\.lock")


def rows_of_part(n_prompts: int, part: PartOfSplit) -> Array:
    """Parts are cut by row, so that they do not depend on the layout that each machine chooses."""
    return np.array_split(np.arange(n_prompts), part[1])[part[0]]


def refuse_foreign(folder: RunFolder, overwrite: bool | None) -> None:
    """Refuse a place that is no run folder, yet holds a lens, or a file with a name that a run needs."""
    if folder.path.is_file():
        raise TrajectoryError(f"{folder.path} is a file, but a run needs a folder. Choose another name.")
    if folder.is_started() or _has_lost_its_manifest(folder):
        return
    needed = (folder.manifest_file, folder.prompts, folder.sentinels, folder.result, folder.path / "shards")
    # Another part of a split may have started the folder in the meantime.
    if (clash := [path.name for path in needed if path.exists()]) and not _has_lost_its_manifest(folder):
        raise TrajectoryError(f"{folder.path} is no run folder, yet holds {listing(clash)}. Choose another.")
    if not folder.is_started():
        refuse_sharing(folder.path, "a run", overwrite)


def _has_lost_its_manifest(folder: RunFolder) -> bool:
    if not (folder.path / START_LOCK).exists():
        return False
    try:
        return "prompt_hash" in netcdf.read(folder.prompts)
    except TrajectoryError:
        return False


class PartWriter:
    """The right to write one part of a folder.

    Attributes:
        alone: Whether no other part was being written when this one began.
    """

    def __init__(self, folder: RunFolder, part: PartOfSplit, alone: bool) -> None:
        self.folder = folder
        self.part = part
        self.alone = alone

    def start(self, frame: xr.Dataset) -> None:
        """Remove the work that the folder holds, and begin this."""
        folder = self.folder
        content = netcdf.encode(frame)
        earlier = Manifest.read(folder.manifest_file)
        result_is_ours = earlier is None or earlier.kind != "run"  # a run is its shards
        if folder.result.exists() and not result_is_ours and frame.attrs["kind"] != "run":
            raise TrajectoryError(f"{folder.result} is not part of the run there, and would be replaced. Move it.")
        remove_outputs(folder.path)
        if result_is_ours:
            folder.result.unlink(missing_ok=True)
        for old in (folder.sentinels, *folder.shards(), folder.manifest_file):
            old.unlink(missing_ok=True)
        write_bytes(folder.prompts, content)
        Manifest(frame.attrs["kind"], frame.sizes["prompt"]).write(folder.manifest_file)

    def adopt(self, shards: list[Shard]) -> None:
        """Make checked shards this folder's own, and copy those that lie elsewhere."""
        manifest = self.folder.manifest()
        if (adopting := manifest.adopting(shards)) != manifest:
            adopting.write(self.folder.manifest_file)
        for shard in shards:
            if not (copy := self.folder.path / "shards" / shard.path.name).exists():
                write_bytes(copy, shard.path.read_bytes())

    def finished(self) -> list[Shard]:
        """The intact shards. A damaged one is named and set aside."""
        for path in self.folder.shards():
            if not is_intact(path):
                notify(f"The shard {path} is damaged, so its prompts are run again.")
                path.replace(path.with_suffix(".damaged"))
        return [shard for shard, _ in self.folder.opened_shards()]

    def add(self, rows: Array, variables: Variables, layout: str, doubts: Sequence[str]) -> None:
        """Store the results of the prompts at these rows, with what has been warned of."""
        shard = xr.Dataset(attrs={"layout": layout, "run": self.folder.manifest().run, "doubts": json.dumps(doubts)})
        content = netcdf.encode(with_variables(shard, {ROW: (("prompt",), rows), **variables}), sealed=False)
        name = hashlib.sha256(content).hexdigest()[:HASH_LENGTH]
        write_bytes(self.folder.path / "shards" / f"{name}.nc", content)

    def discard(self, rows: Array, shards: list[Shard]) -> None:
        """Remove the results of these rows, and all that was made from them."""
        remove_outputs(self.folder.path)
        if self.folder.manifest().kind != "run":
            self.folder.result.unlink(missing_ok=True)
        for shard in shards:
            stays = ~np.isin(shard.rows, rows)
            if stays.all():
                continue
            if stays.any():
                content = netcdf.read(shard.path).isel(prompt=stays)
                self.add(shard.rows[stays], variables_of(content), content.attrs["layout"], Record(content).doubts)
            shard.path.unlink()

    def store_result(self, result: xr.Dataset) -> None:
        """Keep a finished experiment's statistics beside its shards; a run or a phase is its shards."""
        if result.attrs["kind"] not in ("run", "phase"):
            by_prompt = [name for name, own in result.items() if own.dims[:1] == ("prompt",)]
            large = [name for name in by_prompt if is_large(str(name), result[name].shape)]
            write_bytes(self.folder.result, netcdf.encode(result.drop_vars(large)))

    def require_space(self, n_bytes: int) -> None:
        """Refuse work that will not fit on the disk."""
        if n_bytes > (free := shutil.disk_usage(self.folder.path).free):
            raise TrajectoryError(
                f"This needs about {n_bytes / 1e6:,.1f} MB, but {self.folder.path} has {free / 1e6:,.1f} MB free. "
                "Free some space, or keep less."
            )


@contextmanager
def claimed(
    folder: RunFolder, part: PartOfSplit, until: ExitStack, overwrite: bool | None = None
) -> Iterator[PartWriter]:
    """Claim a part for as long as `until` lasts. Within the block, no other writer can start."""
    try:
        refuse_foreign(folder, overwrite)
        folder.path.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.path / START_LOCK):
            alone = _no_other_writer(folder, part)
            until.enter_context(FileLock(folder.path / ".writer-{}-of-{}.lock".format(*part), timeout=0))
            yield PartWriter(folder, part, alone)
            for path in [*folder.path.glob(".*"), *folder.path.glob("shards/.*")]:
                if alone and LEFTOVER.fullmatch(path.name):  # of a write that was killed
                    path.unlink(missing_ok=True)
    except OSError as error:
        raise TrajectoryError(f"Could not write to {folder.path}: {error}.") from error


def _no_other_writer(folder: RunFolder, part: PartOfSplit) -> bool:
    """Only the other parts of one split may be written at the same time."""
    alone = True
    for path in folder.path.glob(".writer-*.lock"):
        if not (numbers := WRITER_LOCK.fullmatch(path.name)):
            continue
        try:
            with FileLock(path, timeout=0):
                continue
        except Timeout:
            alone = False
        if int(numbers[2]) != part[1] or int(numbers[1]) == part[0]:
            raise TrajectoryError(f"Another process is writing to {folder.path}. Wait for it, or use another folder.")
    return alone
