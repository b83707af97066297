"""Doing a task's work, in memory or into a folder that can be resumed."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import xarray as xr

from ..analysis.catalog import with_statistics
from ..errors import TrajectoryError, collected
from ..results.schema import Array, Variables, fill, with_variables
from ..results.storage.folder import RunFolder, rows_of
from ..results.storage.writer import WHOLE, claimed, rows_of_part
from .resuming import begin_or_resume
from .settings import Settings
from .tasks import Chunks, progress_bar
from .workers import Pool


def execute(pool: Pool, options: Settings) -> xr.Dataset:
    if options.out is not None:
        return _into_folder(pool, RunFolder(options.out), options)
    outline = pool.outline
    whole: Variables = {}
    for rows, variables in _work(pool, outline.order, options):
        fill(whole, len(outline.order), rows, variables)
    return with_statistics(with_variables(outline.frame, whole))


def _into_folder(pool: Pool, folder: RunFolder, options: Settings) -> xr.Dataset:
    outline = pool.outline
    index, count = options.shard or WHOLE
    own_rows = rows_of_part(len(outline.order), (index, count))
    if not len(own_rows):
        raise TrajectoryError(f"Shard {index} of {count} is empty, as there are {len(outline.order)} prompts.")
    with ExitStack() as writing:
        with claimed(folder, (index, count), until=writing, overwrite=options.overwrite) as writer:
            finished = rows_of(begin_or_resume(writer, pool, options.overwrite))
        todo = outline.order[np.isin(outline.order, np.setdiff1d(own_rows, finished))]
        if len(todo):
            size = len(todo) * outline.bytes_per_prompt
            writer.require_space(size)
            if options.progress:
                left = f"{len(todo)} of {len(own_rows)} {outline.unit}"
                print(f"{left} to run, about {size / 1e6:,.1f} MB in {folder.path}", file=sys.stderr)
            for rows, variables in _work(pool, todo, options):
                writer.add(rows, variables, outline.frame.attrs["layout"], collected())
        if count > 1:
            return with_statistics(folder.assemble(own_rows).assign_attrs(shard=f"{index}/{count}"))
        result = with_statistics(folder.assemble())
        if len(todo) or not folder.result.exists():
            writer.store_result(result)
        return result


def _work(pool: Pool, rows: Array, options: Settings) -> Iterator[tuple[Array, Variables]]:
    chunks = Chunks(pool.outline, rows, (options.batch_tokens or 512) if options.out or options.workers else np.inf)
    if options.progress and pool.outline.note:
        print(pool.outline.note, file=sys.stderr)
    with progress_bar(rows, pool.outline.unit, options.progress) as bar:
        yield from pool.results(chunks, lambda n: bar.update(min(n, len(rows) - bar.n)))
