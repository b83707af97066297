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
from ..models.wiring.sites import OVER_KEYS, Site
from ..results.schema import Array
from .jobs import Job, Variant
from .reading import LAST, NOTHING, Captured, OnDevice, Read, Reading, by_position, with_keys
from .recording import width_of
from .runner import Runner, Trunks

# Float16 has a narrow range, so a backward pass starts from gradients of the first size that does not overflow.
STARTING_SIZES = (16, 2**-2, 2**-8)

# Makes a number from the last block's output in a batch of variants.
Scalar = Callable[[Captured], Tensor]


class Slope(NamedTuple):
    """An activation, and the objective's gradient there."""

    activation: Tensor
    gradient: Tensor


def slopes(
    runner: Runner,
    jobs: Sequence[Job],
    variants: Sequence[Variant],
    rows: Sequence[Array],
    sites: Sequence[Site],
    objective: Scalar,
) -> dict[Site, Slope]:
    """Over (row, ...), beside each site's block while the budget allows.

    `rows` says for each variant where its last reads go. No variant may have a key.
    """
    n_rows = sum(map(len, rows))
    n_keys = max(len(job.ids) for job in jobs)
    place = runner.budget.place(2 * n_rows * width_of(sites, n_keys))
    found: dict[Site, Slope] = {}

    def consume(captured: Captured) -> None:
        watched = captured.watched
        gradients, scales = _scaled_gradients(objective, captured, list(watched.values()), by_member=True)
        own_rows = [rows[member] for member in captured.members]
        reads = [places[len(places) - len(own) :] for places, own in zip(captured.places, own_rows, strict=True)]
        index = OnDevice(np.concatenate(reads), np.concatenate(own_rows))

        def at_reads(whole: Tensor, site: Site) -> Tensor:
            picked = captured.pick(by_position(whole, site))[index.like(whole)[0]]
            return with_keys(picked, n_keys) if site.component in OVER_KEYS else picked

        read_scales = scales[index.like(scales)[0]]
        for (site, activation), gradient in zip(watched.items(), gradients, strict=True):
            values = at_reads(activation.detach(), site) * site.scale
            rates = at_reads(gradient, site).to(working_dtype(runner.net))
            rates = rates / (site.scale * read_scales.to(rates)).view(-1, *[1] * (rates.ndim - 1))
            if site not in found:
                found[site] = Slope(*(own.new_zeros(n_rows, *own.shape[1:], device=place) for own in (values, rates)))
            for whole, own in zip(found[site], (values, rates), strict=True):
                whole[index.like(whole)[1]] = own.to(whole.device)

    runner.run(jobs, NOTHING, variants, Reading({LAST: Read(runner.wiring.sites.last_output)}, consume, sites))
    return found


def backward(
    runner: Runner, jobs: Sequence[Job], variants: Sequence[Variant], objective: Scalar, by: Tensor, trunks: Trunks
) -> None:
    """Add the objective's gradient to ``by.grad``, where the variants' effects depend on that tensor."""
    by_batch: dict[frozenset[int], Tensor] = {}

    def consume(captured: Captured) -> None:
        if captured.stack(LAST).requires_grad:
            (gradient,), scales = _scaled_gradients(objective, captured, [by], by_member=False)
            for members in [members for members in by_batch if not members.isdisjoint(captured.members)]:
                del by_batch[members]  # memory ran out, and that whole batch runs again
            by_batch[frozenset(captured.members)] = gradient / scales[0].to(gradient)

    runner.run(jobs, NOTHING, variants, Reading({LAST: Read(runner.wiring.sites.last_output)}, consume, ()), trunks)
    for gradient in by_batch.values():
        by.grad = gradient if by.grad is None else by.grad + gradient


def _scaled_gradients(
    objective: Scalar, captured: Captured, inputs: Sequence[Tensor], by_member: bool
) -> tuple[Sequence[Tensor], Tensor]:
    """The objective's gradients by the inputs, and for each read the power of two by which they are too large.

    Members can differ by many orders of magnitude, so where no input is shared each has a scale of its own.
    """
    ((layer, output),) = captured.values[LAST].items()
    wide = output.detach().to(wide_dtype(output.device)).requires_grad_()
    value = objective(replace(captured, values={LAST: {layer: wide}}))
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
