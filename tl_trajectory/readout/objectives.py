"""Differentiating a metric under changes of some prompts' passes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..engine.gradients import Slope, slopes
from ..engine.jobs import Variant
from ..engine.reading import Captured
from ..engine.runner import Runner
from ..models.wiring.sites import Site
from ..results.schema import Array
from .metrics import Gauge
from .scorers import Part
from .sheets import Change, final_scores, own_places, variants_of

# Takes the metric of some changes, and the numbers of those, and gives what is summed.
Loss = Callable[[Tensor, list[int]], Tensor]


class Objective:
    """The sum over some changes of the metric, or of a loss. `targets` are the options that the prompts follow."""

    def __init__(
        self,
        runner: Runner,
        gauge: Gauge,
        parts: Sequence[Part],
        changes: Sequence[Change],
        targets: Array,
        loss: Loss = lambda values, numbers: values,
    ) -> None:
        self.runner = runner
        self.gauge = gauge
        self.loss = loss
        self.jobs = [part.job for part in parts]
        variants, self.parts = variants_of(parts, changes)
        self.variants = [replace(variant, key=None) for variant in variants]
        self.targets = targets[[row for row, _ in changes]]
        # A prompt's passes may run in different batches, so each is differentiated with the others' values held.
        self.held = final_scores(runner, gauge, parts, changes)[1] if len(variants) > len(changes) else None

    def __call__(self, captured: Captured) -> Tensor:
        parts = [self.parts[member] for member in captured.members]
        numbers = [part.row for part in parts]
        places = own_places(parts, captured)
        rows = self.gauge.score(parts, places, captured.stack("output"), self.gauge.last)["score"][:, 0]
        if self.held is not None:
            rows = torch.where(rows.isnan(), torch.as_tensor(self.held[numbers]).to(rows), rows)
        targets = torch.as_tensor(self.targets[numbers], device=rows.device)
        return self.loss(self.gauge.metric.value(rows[:, self.gauge.scorer.width :], targets), numbers).sum()

    def slopes(self, sites: Sequence[Site], positions: Sequence[Sequence[int]]) -> list[dict[Site, Slope]]:
        """For each variant, those at the positions that are given for its job."""
        variants = [
            Variant.of(self.jobs, own.base, own.added, (*own.job.reads, *positions[own.base])) for own in self.variants
        ]
        trimmed = []
        for variant, found in zip(variants, slopes(self.runner, self.jobs, variants, sites, self), strict=True):
            first = len(self.jobs[variant.base].reads)
            trimmed.append({site: Slope(own.activation[first:], own.gradient[first:]) for site, own in found.items()})
        return trimmed
