"""Jobs as paths of a prefix tree."""

from collections.abc import Hashable

import numpy as np

from ...results.schema import Array
from ..jobs import Call, Job


def path_length(job: Job) -> int:
    """How many of a job's tokens must run: up to its last read, or the last that a function of the user's sees."""
    last = max([*job.reads, *(span[-1] for span in job.effects.called_spans())])
    return min(last + 1, len(job.ids))


def first_own(job: Job, position: int) -> int:
    """The position from which a job must run, if it must from `position`: no read or called span lies partly before."""
    position = min(position, *job.reads)
    for span in sorted(job.effects.called_spans(), key=lambda span: -span[-1]):
        if span[0] < position <= span[-1]:
            position = span[0]
    return position


def path_of(job: Job, marks: dict[Hashable, int]) -> Array:
    """A job's tokens, each beside a number for what is done to it. `marks` collects those numbers."""
    length = path_length(job)
    done: dict[int, list[Hashable]] = {}
    for mask in job.effects.masks:
        for position in mask.positions:
            done.setdefault(position, []).append(("hidden", mask.layers))
    for patch in job.effects.patches:
        key = patch if patch.key is None else patch.key
        if isinstance(patch.action, Call) and patch.positions:  # it may carry a later token to an earlier one
            key = (key, job.ids[: patch.positions[-1] + 1].tobytes())
        for offset, position in enumerate(patch.positions or ()):
            done.setdefault(position, []).append((key, offset))
    path = np.zeros((length, 2), np.int64)
    path[:, 0] = job.ids[:length]
    for position, changes in done.items():
        if position < length:
            path[position, 1] = marks.setdefault(tuple(changes), len(marks) + 1)
    return path


def sort_key(path: Array) -> bytes:
    """Orders paths, or plain token ids, as a depth-first walk of their tree."""
    return path.astype(">u4").tobytes()


def shared_length(first: Array, second: Array) -> int:
    """The length of two paths' common prefix."""
    length = min(len(first), len(second))
    differing = np.flatnonzero((first[:length] != second[:length]).any(1))
    return int(differing[0]) if len(differing) else length
