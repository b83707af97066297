"""Run folders: a manifest, the prompts, and shards that are each named by their own hash.

A shard is written whole or not at all and is never changed, so no crash and no second writer can
corrupt finished work. What is finished is always worked out from the shards themselves.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import xarray as xr
from filelock import FileLock, Timeout

from ..errors import TrajectoryError, listing, warn
from . import netcdf
from .atomic import PARTIAL, write_bytes
from .lazy import ShardedArray
from .provenance import differences
from .schema import FORMAT_VERSION, LARGE, SETUP, Array, Variables, with_variables

ROW = "prompt_row"


def _encode(dataset: xr.Dataset) -> bytes:
    return netcdf.encode(dataset)


def _is_intact(shard: Path) -> bool:
    with shard.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24] == shard.stem


def mismatches(stored: xr.Dataset, given: xr.Dataset) -> list[str]:
    """What differs between two descriptions of the same work."""
    old, new = stored["prompt"].values, given["prompt"].values
    if not np.array_equal(old, new):
        odd = sorted(set(old) ^ set(new))
        detail = f"in one only: {listing(odd)}" if odd else "in another order"
        return [f"prompts: {len(old)} against {len(new)} ({detail})"]
    found = differences(stored.attrs, given.attrs)
    for name, values in given.drop_vars(SETUP, errors="ignore").variables.items():
        if name not in stored.variables or stored[name].shape != values.shape:
            found.append(f"{name}: changed")
        elif values.dims[:1] == ("prompt",) and not stored.variables[name].equals(values):
            pairs = zip(old, stored[name].values, values.values, strict=True)
            if changed := [id for id, a, b in pairs if netcdf.to_json(a) != netcdf.to_json(b)]:
                found.append(f"{name} of prompt {listing(changed)}")
    return found


class RunFolder:
    """The files of one long run or experiment."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.manifest, self.prompts = self.path / "manifest.json", self.path / "prompts.nc"
        self.result = self.path / "result.nc"  # an experiment's finished statistics

    def frame(self) -> xr.Dataset:
        """The prompts and settings that the folder was started with."""
        try:
            netcdf.check_version(json.loads(self.manifest.read_bytes())["format_version"], self.manifest)
        except FileNotFoundError:
            raise TrajectoryError(f"{self.path} is no run folder: it has no {self.manifest.name}.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise TrajectoryError(f"{self.manifest} is damaged, or belongs to another program.") from error
        return netcdf.read(self.prompts)

    @contextmanager
    def writing(self, frame: xr.Dataset, overwrite: bool = False, part: tuple[int, int] = (0, 1)) -> Iterator[None]:
        """Start the folder or check that it holds the same work, and keep rival writers out."""
        with ExitStack() as stack:
            try:
                self._refuse_foreign()
                self.path.mkdir(parents=True, exist_ok=True)
                with FileLock(self.path / ".start.lock"):
                    alone = self._no_other_writer(part)
                    if overwrite and not alone:
                        raise TrajectoryError(f"Another process is writing to {self.path}, so it is not overwritten.")
                    stack.enter_context(FileLock(self.path / ".writer-{}-of-{}.lock".format(*part), timeout=0))
                    if alone:
                        for leftover in self.path.rglob(f".*{PARTIAL}"):
                            leftover.unlink()
                    self._start(frame, overwrite)
            except OSError as error:
                raise TrajectoryError(f"Could not write to {self.path}: {error}.") from error
            yield

    def _refuse_foreign(self) -> None:
        if self.path.is_file():
            raise TrajectoryError(f"{self.path} is a file, but a run needs a folder. Choose another name.")
        if self.path.exists() and not (self.manifest.exists() or (self.path / ".start.lock").exists()):
            ours = (self.prompts, self.result, self.path / "shards")
            if clash := [path.name for path in ours if path.exists()]:
                raise TrajectoryError(f"{self.path} is no run folder, yet holds {listing(clash)}. Choose another.")

    def _no_other_writer(self, part: tuple[int, int]) -> bool:
        """Only the other parts of one split may be written at the same time."""
        alone = True
        for path in self.path.glob(".writer-*.lock"):
            try:
                with FileLock(path, timeout=0):
                    continue
            except Timeout:
                alone = False
            _, index, _, count = path.stem.split("-")
            if int(count) != part[1] or int(index) == part[0]:
                raise TrajectoryError(f"Another process is writing to {self.path}. Wait for it, or use another folder.")
        return alone

    def _start(self, frame: xr.Dataset, overwrite: bool) -> None:
        if self.manifest.exists() and not overwrite:
            stored = self.frame()
            remedy = "Use another folder, or pass overwrite=True (--overwrite) to start again."
            if stored.attrs.get("user_hooks") or frame.attrs.get("user_hooks"):
                raise TrajectoryError(
                    f"{self.path} is not resumed, since hooks on the model cannot be compared. "
                    f"Pass them as tlt.Hook edits. {remedy}"
                )
            if found := mismatches(stored, frame):
                raise TrajectoryError(f"{self.path} holds other work. What differs: {'; '.join(found)}. {remedy}")
            return
        content = _encode(frame)
        if self.shards() and not overwrite:
            raise TrajectoryError(f"{self.path} has shards but no manifest. Restore it, or pass overwrite=True.")
        for old in (self.manifest, self.result, *self.shards()):
            old.unlink(missing_ok=True)
        write_bytes(self.prompts, content)
        manifest = {"format_version": FORMAT_VERSION, "kind": frame.attrs["kind"], "n_prompts": frame.sizes["prompt"]}
        write_bytes(self.manifest, json.dumps(manifest, indent=1).encode())

    def shards(self) -> list[Path]:
        """Every shard file."""
        return sorted((self.path / "shards").glob("*.nc"))

    def intact_shards(self) -> Iterator[Path]:
        """Every shard file; a damaged one is an error."""
        for shard in self.shards():
            if not _is_intact(shard):
                raise TrajectoryError(f"The shard {shard} is damaged. Run the same command again to redo it.")
            yield shard

    def add(self, rows: Array, variables: Variables, layout: str) -> None:
        """Store the results of the prompts at these rows."""
        content = _encode(with_variables(xr.Dataset(attrs={"layout": layout}), {ROW: (("prompt",), rows), **variables}))
        write_bytes(self.path / "shards" / f"{hashlib.sha256(content).hexdigest()[:24]}.nc", content)

    def finished_rows(self) -> Array:
        """The rows that intact shards hold. A damaged shard is named and set aside."""
        rows = [np.empty(0, int)]
        for shard in self.shards():
            if _is_intact(shard):
                rows.append(netcdf.read(shard, LARGE)[ROW].values)
            else:
                warn(f"The shard {shard} is damaged, so its prompts are run again.")
                shard.replace(shard.with_suffix(".damaged"))
        return np.unique(np.concatenate(rows))

    def require_space(self, n_bytes: int) -> None:
        """Refuse work that will not fit on the disk."""
        if n_bytes > (free := shutil.disk_usage(self.path).free):
            raise TrajectoryError(
                f"This needs about {n_bytes / 1e6:,.1f} MB, but {self.path} has {free / 1e6:,.1f} MB free. "
                "Free some space, or keep less."
            )

    def assemble(self, rows: Array | None = None) -> xr.Dataset:
        """All prompts, or those at `rows`, as one Dataset whose large variables stay on disk."""
        frame, paths = self.frame(), list(self.intact_shards())
        n = frame.sizes["prompt"]
        shard_of, row_of, layouts = np.full(n, -1), np.zeros(n, int), set()
        small: Variables = {}
        large = {}
        for index, path in enumerate(paths):
            shard = netcdf.read(path, LARGE)
            here = shard[ROW].values
            shard_of[here], row_of[here] = index, np.arange(len(here))
            layouts.add(shard.attrs["layout"])
            for name, values in shard.drop_vars(ROW).variables.items():
                if name in LARGE:
                    large[str(name)] = values
                else:
                    fill(small, n, here, {str(name): (tuple(map(str, values.dims)), values.values)})
        wanted = np.arange(n) if rows is None else rows
        if missing := int((shard_of[wanted] < 0).sum()):
            raise TrajectoryError(
                f"{self.path} is unfinished: {missing} of {len(wanted)} prompts are missing. "
                "Run the same command again to resume, or merge the other shards into it."
            )
        result = with_variables(frame, small).assign_attrs(layout="+".join(sorted(layouts)))
        for name, like in large.items():
            result[name] = ShardedArray(name, like, paths, shard_of, row_of).as_variable(like.dims)
        return result if rows is None else result.isel(prompt=rows)

    def store_result(self, result: xr.Dataset) -> None:
        """Keep a finished experiment's statistics beside its shards; a run is its shards."""
        if result.attrs["kind"] != "run":
            write_bytes(self.result, _encode(result))


def fill(whole: Variables, n: int, rows: Array | list[int], part: Variables) -> None:
    """Copy some rows into variables of `n` rows, which are made on first use."""
    for name, (dims, values) in part.items():
        if name not in whole:
            whole[name] = (dims, np.zeros((n, *values.shape[1:]), values.dtype))
        whole[name][1][rows] = values
