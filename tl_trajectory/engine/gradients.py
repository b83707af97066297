"""Gradients at sites.

They are taken on variants, each with tokens of its own, so only a variant's cone keeps a graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import TrajectoryError
from ..models.unembedding import wide_dtype
from ..models.wiring.graph import working_dtype
from ..models.wiring.sites import Site
from .jobs import Job, Variant
from .reading import Captured, Read, Reading, by_position
from .recording import NOTHING
from .runner import Runner, Trunks

# Float16 has a narrow range, so a backward pass starts from gradients of the first size that does not overflow.
STARTING_SIZES = (16, 2**-2, 2**-8)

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
        gradients, scales = _scaled_gradients(objective, captured, list(watched.values()), by_member=True)
        found: dict[int, dict[Site, Slope]] = {member: {} for member in captured.members}
        places = torch.cat([torch.as_tensor(own, device="cpu") for own in captured.places])
        sizes = list(map(len, captured.places))
        for (site, activation), gradient in zip(watched.items(), gradients, strict=True):
            values = captured.pick(by_position(activation.detach(), site)).cpu()[places].mul_(site.scale)
            rates = captured.pick(by_position(gradient, site)).to(working_dtype(runner.net))
            rates = (rates / scales.to(rates).view(-1, *[1] * (rates.ndim - 1))).cpu()[places].div_(site.scale)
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
        if captured.stack("output").requires_grad:
            (gradient,), scales = _scaled_gradients(objective, captured, [by], by_member=False)
            gradient = gradient / scales[0].to(gradient)
            by.grad = gradient if by.grad is None else by.grad + gradient

    runner.run(jobs, NOTHING, variants, Reading({"output": Read(runner.wiring.sites.last_output)}, consume, ()), trunks)


def _scaled_gradients(
    objective: Objective, captured: Captured, inputs: Sequence[Tensor], by_member: bool
) -> tuple[Sequence[Tensor], Tensor]:
    """The objective's gradients by the inputs, and for each read the power of two by which they are too large.

    Members can differ by many orders of magnitude, so where no input is shared each has a scale of its own.
    """
    ((layer, output),) = captured.values["output"].items()
    wide = output.detach().to(wide_dtype(output.device)).requires_grad_()
    value = objective(replace(captured, values={"output": {layer: wide}}))
    (start,) = torch.autograd.grad(value, [wide], materialize_grads=True)
    owners = np.zeros(len(start), int)
    for number, places in enumerate(captured.places if by_member else ()):
        owners[places] = number
    index = torch.as_tensor(owners, device=start.device)
    largest = start.new_zeros(len(captured.places)).scatter_reduce(0, index, start.abs().amax(1), "amax")
    to_one = 2 ** -largest.clamp(min=1e-30).log2().ceil()[index]
    may_overflow = output.dtype == torch.float16
    for size in STARTING_SIZES:
        scaled = (start * size * to_one[:, None]).to(output.dtype)
        gradients = torch.autograd.grad(output, inputs, scaled, retain_graph=may_overflow, materialize_grads=True)
        if not may_overflow or torch.stack([own.isfinite().all().to(output.device) for own in gradients]).all():
            return gradients, size * to_one
    raise TrajectoryError('The gradients overflow in float16. Use bfloat16 or float32, or pass method="exact".')
