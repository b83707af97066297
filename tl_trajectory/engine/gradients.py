"""Gradients at sites.

They are taken on variants, each with tokens of its own, so only a variant's cone keeps a graph.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.wiring.sites import Site
from .jobs import Job, Variant
from .reading import Captured, Read, Reading, by_position
from .recording import NOTHING
from .runner import Runner, Trunks

# Makes a number from the last block's ``"output"`` in a batch of variants.
Objective = Callable[[Captured], Tensor]


class Slope(NamedTuple):
    """An activation over (read, ...), and the objective's gradient there."""

    activation: Tensor
    gradient: Tensor


def slopes(
    runner: Runner, jobs: Sequence[Job], variants: Sequence[Variant], sites: Sequence[Site], objective: Objective
) -> list[dict[Site, Slope]]:
    """For each variant, those at its reads. No two variants may hold the very same effects."""
    by_variant: dict[int, dict[Site, Slope]] = {}

    def consume(captured: Captured) -> None:
        watched = captured.watched
        gradients = torch.autograd.grad(objective(captured), list(watched.values()), materialize_grads=True)
        found: dict[int, dict[Site, Slope]] = {member: {} for member in captured.members}
        places = torch.cat([torch.as_tensor(own, device="cpu") for own in captured.places])
        sizes = list(map(len, captured.places))
        for (site, activation), gradient in zip(watched.items(), gradients, strict=True):
            values = captured.pick(by_position(activation.detach(), site)).cpu()[places].mul_(site.scale)
            rates = captured.pick(by_position(gradient, site)).cpu()[places].div_(site.scale)
            for member, *slope in zip(captured.members, values.split(sizes), rates.split(sizes), strict=True):
                found[member][site] = Slope(*slope)
        by_variant.update(found)

    runner.run(jobs, NOTHING, variants, Reading({"output": Read(runner.wiring.sites.last_output)}, consume, sites))
    return [by_variant[number] for number in range(len(variants))]


def backward(
    runner: Runner, jobs: Sequence[Job], variants: Sequence[Variant], objective: Objective, by: Tensor, trunks: Trunks
) -> None:
    """Add the objective's gradient to ``by.grad``, where the variants' effects depend on that tensor."""

    def consume(captured: Captured) -> None:
        if (value := objective(captured)).requires_grad:
            value.backward(inputs=[by])

    runner.run(jobs, NOTHING, variants, Reading({"output": Read(runner.wiring.sites.last_output)}, consume, ()), trunks)
