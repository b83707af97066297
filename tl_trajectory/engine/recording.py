"""Recording activations, for sources and for checks. They stay on the model's device while the budget allows."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..models.network import Network, turn_on
from ..models.unembedding import wide_dtype
from ..models.wiring.sites import OVER_KEYS, Site
from ..results.schema import Array
from .jobs import Job, Variant
from .reading import NOTHING, Captured, Read, Reading
from .runner import Runner

# Sites whose activations have one shape, so that they can be stacked and make one patch.
SiteGroup = tuple[Site, ...]


def by_shape(sites: Iterable[Site], devices: Sequence[torch.device] = ()) -> list[SiteGroup]:
    """Sites in groups of one component, and of one device if each block's is given.

    In some families the heads' size differs between blocks.
    """
    ordered = sorted(sites, key=lambda site: (site.component, site.shape, site.layer))
    alike = groupby(ordered, key=lambda site: (site.component, site.shape, devices and devices[site.layer]))
    return [tuple(group) for _, group in alike]


def width_of(sites: Iterable[Site], length: int) -> int:
    """How many numbers these sites hold at one position of a pass of this length."""
    return sum(math.prod(site.shape) * (length if site.component in OVER_KEYS else 1) for site in sites)


class OtherModel(Protocol):
    """A model that runs some recordings in the place of the one that is studied."""

    net: Network

    def runner(self, jobs: Iterable[Job]) -> Runner:
        """One for these jobs."""


class Recording:
    """What some jobs have at some sites. Each read has a name, and the reads of one name are averaged.

    Attributes:
        row_of: Each name's row among the values.
        is_lone: Whether nothing is averaged.
        stacks: For each group, its values over (site, row, ...), once they are recorded.
        read_at: For each site that gets the values of another, that one.
        model: The one that runs the jobs, if it is another.
        given: What takes the place of `stacks` where there is no job.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        groups: Sequence[SiteGroup],
        names: Sequence[Sequence[Hashable]] | None = None,
        *,
        read_at: Mapping[Site, Site] | None = None,
        model: OtherModel | None = None,
        given: Sequence[Tensor] = (),
    ) -> None:
        """By default a job's reads are named by their order."""
        names = names or [range(len(job.reads)) for job in jobs]
        self.jobs = jobs
        self.groups = groups
        self.read_at = read_at or {}
        self.model = model
        self.given = given
        self.row_of = {name: row for row, name in enumerate(dict.fromkeys(name for own in names for name in own))}
        self.is_lone = len(jobs) == 1 and len(self.row_of) == len(names[0])
        self.stacks: Sequence[Tensor] = ()
        self._rows = [[self.row_of[name] for name in own] for own in names]
        self._totals: list[Tensor] = []
        self._entered: set[int] = set()

    def values(self, sites: SiteGroup, rows: slice | list[int] = slice(None)) -> Tensor:
        """Those of consecutive sites of one shape, over (site, row, ...)."""
        (number, first), (last_number, last) = (
            self._places[self.read_at.get(site, site)] for site in (sites[0], sites[-1])
        )
        if number != last_number:  # they lie on several devices
            return torch.cat([self.values((site,), rows).to(self.stacks[number].device) for site in sites])
        values = self.stacks[number][first : last + 1, rows]
        return values.expand(len(sites), *values.shape[1:])

    @cached_property
    def _places(self) -> dict[Site, tuple[int, int]]:
        return {site: (number, place) for number, group in enumerate(self.groups) for place, site in enumerate(group)}

    def enter(self, batch: Mapping[SiteGroup, Tensor], places: Mapping[int, Array]) -> None:
        """Take in some of its jobs, whose reads have these places in a batch. A job may come twice."""
        fresh = [number for number in places if number not in self._entered]
        if self.stacks or not fresh:
            return
        reads = np.concatenate([places[number] for number in fresh])
        keys = slice(len(self.jobs[0].ids))
        picked = []
        for group in self.groups:
            values = batch[group][:, reads]
            picked.append(values[..., keys] if group[0].component in OVER_KEYS else values)
        if self.is_lone:
            self.stacks = picked
            return
        rows = np.concatenate([self._rows[number] for number in fresh])
        totals = self._totals or [_zeros(own, len(self.row_of)) for own in picked]
        pairs = zip(totals, picked, strict=True)
        totals = [total.index_add(1, torch.as_tensor(rows, device=own.device), own.to(total)) for total, own in pairs]
        if len(self._entered) + len(fresh) < len(self.jobs):
            self._totals = totals
            self._entered.update(fresh)
            return
        counts = torch.from_numpy(np.bincount(np.concatenate(self._rows)))
        means = [total / counts.to(total).view(-1, *[1] * (total.ndim - 2)) for total in totals]
        self.stacks = [mean.to(picked[0].dtype) for mean in means]
        self._totals = []
        self._entered = set()


def _zeros(like: Tensor, n_rows: int) -> Tensor:
    return like.new_zeros(len(like), n_rows, *like.shape[2:], dtype=wide_dtype(like.device))


def _reading_into(runner: Runner, recordings: Sequence[Recording]) -> Reading:
    """One whose members are the jobs of these recordings, in order."""
    owners = [(recording, number) for recording in recordings for number in range(len(recording.jobs))]
    groups = dict.fromkeys(group for recording in recordings for group in recording.groups)
    names = {f"recorded {number}": group for number, group in enumerate(groups)}
    sizes = (len(own.row_of) * width_of(group, len(own.jobs[0].ids)) for own in recordings for group in own.groups)
    place = runner.budget.place(sum(sizes))

    def consume(captured: Captured) -> None:
        batch = {group: captured.stack(name).transpose(0, 1).to(place) for name, group in names.items()}
        by_recording: dict[Recording, dict[int, Array]] = defaultdict(dict)
        for member, places in zip(captured.members, captured.places, strict=True):
            recording, number = owners[member]
            by_recording[recording][number] = places
        for recording, own_places in by_recording.items():
            recording.enter(batch, own_places)

    return Reading({name: Read(group, stays=True) for name, group in names.items()}, consume)


def run_recordings(
    runner: Runner, recordings: Iterable[Recording], jobs: Sequence[Job] = (), reading: Reading = NOTHING
) -> None:
    """Record those that have no values yet. Further jobs, with a reading of their own, share the passes."""
    wanted = []
    elsewhere = defaultdict(list)
    for recording in [recording for recording in dict.fromkeys(recordings) if not recording.stacks]:
        if recording.given:
            recording.stacks = [values.to(runner.net.device) for values in recording.given]
        elif recording.model and recording.model.net is not runner.net:
            elsewhere[recording.model].append(recording)
        else:
            wanted.append(recording)
    for model, own in elsewhere.items():
        with turn_on(model.net.model):
            run_recordings(model.runner(job for recording in own for job in recording.jobs), own)
    recorded_jobs = [job for recording in wanted for job in recording.jobs]
    recorder = _reading_into(runner, wanted)

    def consume(captured: Captured) -> None:
        for reader, first, count in ((reading, 0, len(jobs)), (recorder, len(jobs), len(recorded_jobs))):
            members = zip(captured.members, captured.places, strict=True)
            if own := {member - first: places for member, places in members if 0 <= member - first < count}:
                reader.consume(replace(captured, members=list(own), places=list(own.values())))

    if jobs or wanted:
        runner.run([*jobs, *recorded_jobs], Reading({**recorder.reads, **reading.reads}, consume))


def record(runner: Runner, jobs: Sequence[Job], groups: Sequence[SiteGroup]) -> list[Sequence[Tensor]]:
    """For each job and group, the activations over (site, read, ...), all on one device."""
    recordings = [Recording([job], groups) for job in jobs]
    run_recordings(runner, recordings)
    return [[values.to(own.stacks[0].device) for values in own.stacks] for own in recordings]


def record_variants(
    runner: Runner, jobs: Sequence[Job], variants: Sequence[Variant], groups: Sequence[SiteGroup]
) -> list[Sequence[Tensor]]:
    """For each variant and group, the activations over (site, read, ...)."""
    recordings = [Recording([variant.job], groups) for variant in variants]
    runner.run(jobs, NOTHING, variants, _reading_into(runner, recordings))
    return [recording.stacks for recording in recordings]


def outputs(runner: Runner, jobs: Sequence[Job]) -> Tensor:
    """Every block's output at each job's first read, over (job, layer, d)."""
    recorded = record(runner, jobs, [runner.wiring.sites.of("output")])
    return torch.stack([values[:, 0] for (values,) in recorded])
