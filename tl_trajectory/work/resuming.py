"""Resuming by evidence.

Fingerprints of weights, settings and hook functions name what differs, but always miss something. So
before a folder is continued, or returned as finished, a few of its prompts are computed again.
"""

import re

import numpy as np
import xarray as xr

from ..analysis.catalog import kind_of
from ..errors import TrajectoryError, warn
from ..results.record import Record
from ..results.schema import Array, spaced
from ..results.storage import netcdf
from ..results.storage.atomic import write_bytes
from ..results.storage.folder import OPEN_PARTLY, Shard, rows_of
from ..results.storage.sameness import Evidence, mismatches
from ..results.storage.upgrades import unproven_rows
from ..results.storage.writer import PartWriter, rows_of_part
from .tasks import Chunks, ignore
from .workers import Pool

N_CHECKED = 4
ANOTHER_FOLDER = "Use another folder, or pass overwrite=True to start again."
HOOK_FINGERPRINT = re.compile(r"<[0-9a-f]{8}>")
START_AGAIN = f"Nothing in it was changed. {OPEN_PARTLY} {ANOTHER_FOLDER}"
KEEP_PARTS = "Other parts are stored there, so it is not overwritten. Use another folder, or delete this one."
RANDOM = (
    "Computing the same prompts twice gave different numbers, so a hook is random or keeps a state. "
    "Stored prompts cannot be checked against it, and are trusted."
)


def begin_or_resume(writer: PartWriter, pool: Pool, overwrite: bool) -> list[Shard]:
    """Start the folder, or make sure that it holds this very work. Return the shards that stay."""
    folder = writer.folder
    frame = pool.outline.frame
    if overwrite and not writer.alone:
        raise TrajectoryError(f"Another process is writing to {folder.path}, so it is not overwritten.")
    if not folder.is_started() and (folder.shards() or folder.manifest_file.exists()) and not overwrite:
        raise TrajectoryError(f"{folder.path} has lost its manifest. Restore it, or pass overwrite=True.")
    check = _Check(writer, pool, KEEP_PARTS if overwrite else START_AGAIN)
    if not folder.is_started() or (overwrite and not _holds_other_parts(writer)):
        writer.start(frame)
        shards = []
    else:
        redone = rows_of_part(frame.sizes["prompt"], writer.part) if overwrite else np.empty(0, int)
        shards = check.same_work(redone)
        writer.adopt(shards)
        if overwrite:
            writer.discard(redone, shards)
            shards = writer.finished()
    if writer.part[1] > 1 and not folder.sentinels.exists():
        check.store_sentinels()
    return shards


def _holds_other_parts(writer: PartWriter) -> bool:
    if writer.part[1] == 1:
        return False
    own_rows = rows_of_part(writer.folder.manifest().n_prompts, writer.part)
    return len(np.setdiff1d(rows_of(writer.finished()), own_rows)) > 0


class _Check:
    """Compares a folder with what a pool computes now."""

    def __init__(self, writer: PartWriter, pool: Pool, remedy: str) -> None:
        self.writer = writer
        self.folder = writer.folder
        self.pool = pool
        self.remedy = remedy
        self.frame = pool.outline.frame

    def _refusal(self, what: str) -> TrajectoryError:
        return TrajectoryError(f"{self.folder.path} holds other work. What differs: {what}. {self.remedy}")

    def _compute(self, evidence: Evidence, rows: Array) -> xr.Dataset:
        chunks = Chunks(self.pool.outline, rows, is_check=True)
        samples = [evidence.sample(*chunk) for chunk in self.pool.results(chunks, ignore)]
        return xr.concat(samples, "prompt")

    def same_work(self, redone: Array) -> list[Shard]:
        """The folder's shards, once all but the rows that are `redone` are known to be this work."""
        stored = self.folder.frame()
        if Record(stored).user_hooks or Record(self.frame).user_hooks:
            raise TrajectoryError(
                f"{self.folder.path} is not resumed, since hooks on the model cannot be compared. "
                f"Pass them as tlt.Hook edits. {self.remedy}"
            )
        named = "; ".join(mismatches(stored, self.frame))
        # A hook that keeps a log or a count changes its own fingerprint. Then every stored prompt is compared.
        if named and (not self.writer.alone or mismatches(_without_hashes(stored), _without_hashes(self.frame))):
            raise self._refusal(named)
        shards = self.writer.finished()
        evidence = Evidence.of(kind_of(stored), stored, self.frame)
        rows = np.setdiff1d(rows_of(shards), redone)
        by_cost = rows[np.argsort(self.pool.outline.cost[rows], kind="stable")]
        unproven = unproven_rows(self.folder.manifest().run, (shard.rows for shard in shards))
        checked = rows[np.isin(rows, [*by_cost[spaced(len(rows), N_CHECKED)], *unproven])]
        samples = evidence.stored(shards, checked)
        if self.folder.sentinels.exists() and (not len(rows) or self.writer.part[1] > 1):
            samples.append(netcdf.read(self.folder.sentinels))
        self._require_agreement(evidence, samples, named)
        if named:
            self._require_agreement(evidence, evidence.stored(shards, np.setdiff1d(rows, checked)), named)
        return shards

    def _require_agreement(self, evidence: Evidence, samples: list[xr.Dataset], named: str) -> None:
        if not samples:
            return
        rows = np.unique(np.concatenate([sample["prompt"].values for sample in samples]))
        now = self._compute(evidence, rows)
        for sample in samples:
            if not (difference := evidence.disagreement(sample, now)):
                continue
            if named:
                raise self._refusal(f"{named}; computed again, {difference}")
            if evidence.disagreement(now, self._compute(evidence, rows)):
                warn(RANDOM)
                return
            raise self._refusal(
                f"computed again, {difference}, so a hook, the weights or the model's configuration has changed"
            )

    def store_sentinels(self) -> None:
        """Compute the few prompts by which `merge` compares parts without a model."""
        evidence = Evidence.of(kind_of(self.frame), self.frame)
        by_length = np.argsort(self.frame["n_tokens"].values, kind="stable")
        rows = np.sort(by_length[spaced(len(by_length), N_CHECKED)])
        sentinels = self._compute(evidence, rows)
        has_hook = HOOK_FINGERPRINT.search(self.frame.attrs["edits"])
        if has_hook and evidence.disagreement(sentinels, self._compute(evidence, rows)):
            sentinels.attrs["random"] = 1
        write_bytes(self.folder.sentinels, netcdf.encode(sentinels))


def _without_hashes(frame: xr.Dataset) -> xr.Dataset:
    return frame.assign_attrs(edits=HOOK_FINGERPRINT.sub("", frame.attrs["edits"]))
