"""Recording activations, for sources and for checks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from ..models.wiring.sites import OVER_KEYS, Site
from .jobs import Job, Variant
from .reading import Captured, Read, Reading
from .runner import Runner

# Sites whose activations have one shape, so that they can be stacked and make one patch.
SiteGroup = tuple[Site, ...]
NOTHING = Reading({}, lambda captured: None)


def by_shape(sites: Iterable[Site]) -> list[SiteGroup]:
    """Sites in groups of one component. In some families the heads' size differs between blocks."""
    ordered = sorted(sites, key=lambda site: (site.component, site.shape, site.layer))
    return [tuple(group) for _, group in groupby(ordered, key=lambda site: (site.component, site.shape))]


def recording(groups: Sequence[SiteGroup], lengths: Sequence[int], into: dict[int, list[Tensor]]) -> Reading:
    """A reading that stores each member's activations on the CPU, for each group over (site, read, ...)."""

    def consume(captured: Captured) -> None:
        stacks = [captured.stack(str(number)).cpu().transpose(0, 1) for number in range(len(groups))]
        for member, places in zip(captured.members, captured.places, strict=True):
            into[member] = [
                stack[:, places, :, : lengths[member]] if group[0].component in OVER_KEYS else stack[:, places]
                for group, stack in zip(groups, stacks, strict=True)
            ]

    return Reading({str(number): Read(group) for number, group in enumerate(groups)}, consume)


def record(
    runner: Runner, jobs: Sequence[Job], groups: Sequence[SiteGroup], also: tuple[Sequence[Job], Reading] | None = None
) -> list[list[Tensor]]:
    """For each job and group, the activations over (site, read, ...). `also` are further jobs that share the passes."""
    recorded: dict[int, list[Tensor]] = {}
    recorder = recording(groups, [len(job.ids) for job in jobs], recorded)
    other_jobs, other = also or ((), NOTHING)

    def consume(captured: Captured) -> None:
        for reading, first, count in ((recorder, 0, len(jobs)), (other, len(jobs), len(other_jobs))):
            members = zip(captured.members, captured.places, strict=True)
            if own := {member - first: places for member, places in members if 0 <= member - first < count}:
                reading.consume(replace(captured, members=list(own), places=list(own.values())))

    if jobs or other_jobs:
        runner.run([*jobs, *other_jobs], Reading({**recorder.reads, **other.reads}, consume))
    return [recorded[index] for index in range(len(jobs))]


def record_variants(
    runner: Runner, jobs: Sequence[Job], variants: Sequence[Variant], groups: Sequence[SiteGroup]
) -> list[list[Tensor]]:
    """For each variant and group, the activations over (site, read, ...)."""
    recorded: dict[int, list[Tensor]] = {}
    lengths = [len(variant.job.ids) for variant in variants]
    runner.run(jobs, NOTHING, variants, recording(groups, lengths, recorded))
    return [recorded[index] for index in range(len(variants))]


def outputs(runner: Runner, jobs: Sequence[Job]) -> Tensor:
    """Every block's output at each job's first read, over (job, layer, d)."""
    recorded = record(runner, jobs, [runner.wiring.sites.of("output")])
    return torch.stack([values[:, 0] for (values,) in recorded])


def by_site(groups: Sequence[SiteGroup], stacks: Sequence[Tensor]) -> dict[Site, Tensor]:
    """One job's record, over (read, ...) for each site."""
    return {
        site: own for group, stack in zip(groups, stacks, strict=True) for site, own in zip(group, stack, strict=True)
    }
