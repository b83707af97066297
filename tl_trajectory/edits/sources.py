"""The prompts whose activations an edit or a map writes: which serves each target, and their mean."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..engine.jobs import Job
from ..engine.recording import record
from ..engine.runner import Runner
from ..errors import TrajectoryError, listing
from ..models.tokens import Encoded
from ..prompts.collection import Prompts, as_prompts
from ..prompts.hashing import digest
from ..prompts.prompt import Prompt, prompt_hash
from .places import Place

REFERENCES_AT_ONCE = 64
Sources = Prompts | Mapping[str, Prompt | str]


def as_sources(sources: Sources) -> Prompt | tuple[Prompt, ...] | dict[str, Prompt]:
    """One source for all targets, one for each in order, or one for each id."""
    if isinstance(sources, Mapping):
        return {str(id): _one_source(source) for id, source in sources.items()}
    if isinstance(sources, Prompt | str):
        return as_prompts(sources)[0]
    return tuple(_one_source(source) for source in sources)


def source_finder(sources: Sources, ids: Sequence[str], user: str) -> Callable[[Any], Prompt]:
    """From a target's id to its source, once every target is known to have one."""
    checked_sources = as_sources(sources)
    if isinstance(checked_sources, Prompt):
        return lambda id: checked_sources
    if not isinstance(checked_sources, Mapping) and len(checked_sources) != len(ids):
        raise TrajectoryError(
            f"{user} has {len(checked_sources)} sources for {len(ids)} prompts. Give one, or one each."
        )
    by_id = checked_sources if isinstance(checked_sources, Mapping) else dict(zip(ids, checked_sources, strict=True))
    missing = [id for id in ids if id not in by_id] if ids else ["a batch without prompts"]
    if missing:
        raise TrajectoryError(f"{user} has no source for {listing(missing)}. Map every target's id to one.")
    return by_id.__getitem__


def described_sources(sources: Sources) -> str:
    """Sources, in a few characters that change when they do."""
    checked_sources = as_sources(sources)
    if isinstance(checked_sources, Mapping):
        return described(checked_sources.values(), list(checked_sources))
    return described(listed_sources(checked_sources))


def listed_sources(sources: Sources) -> list[Prompt]:
    """Every source, whichever target it serves."""
    checked_sources = as_sources(sources)
    if isinstance(checked_sources, Prompt):
        return [checked_sources]
    return list(checked_sources.values() if isinstance(checked_sources, Mapping) else checked_sources)


def _one_source(source: Prompts) -> Prompt:
    first, *others = as_prompts(source)
    if others:
        raise TrajectoryError("Each target takes one source, not several. For their mean, use Ablate(reference=).")
    return first


def described(prompts: Iterable[Prompt], *more: object) -> str:
    """Some prompts, in a few characters that change when they do."""
    hashes = [prompt_hash(prompt) for prompt in prompts]
    return f"<{len(hashes)} prompt(s) {digest(hashes, *more)}>"


def source_job(encoded: Encoded, positions: Sequence[int]) -> Job:
    """The unedited pass that records a source."""
    return Job(encoded.ids, positions, name=encoded.prompt.name)


def mean_activations(runner: Runner, jobs: Sequence[Job], places: Sequence[Place]) -> list[Tensor]:
    """For each place, the mean over all that these jobs read, over (site, 1, ...)."""
    groups = [place.sites for place in places]
    totals: list[Any] = [0] * len(places)
    for start in range(0, len(jobs), REFERENCES_AT_ONCE):
        for stacks in record(runner, jobs[start : start + REFERENCES_AT_ONCE], groups):
            for number, stack in enumerate(stacks):
                totals[number] += stack.double().sum(1, keepdim=True)
    count = sum(len(job.reads) for job in jobs)
    return [(total / count).to(runner.net.dtype) for total in totals]
