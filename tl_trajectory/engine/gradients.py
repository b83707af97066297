"""Gradients at sites. They use padded rows, since a shared node would add up different prompts' gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..models.network import Network
from ..models.wiring.attention import rotary_limit
from ..models.wiring.hooks import Tap, evaluating
from ..models.wiring.sites import Site
from .jobs import Job
from .layouts.batches import Batch
from .layouts.rows import RowLayout
from .passes import Pass
from .reading import Captured, Read, by_position
from .runner import Runner

MEMORY_SHARE = 3  # a pass that keeps all for its backward pass takes this many times fewer tokens


class Slope(NamedTuple):
    """An activation over (row, position, ...), and the objective's gradient there."""

    activation: Tensor
    gradient: Tensor


def run_with_gradients(
    runner: Runner,
    jobs: Sequence[Job],
    sites: Sequence[Site],
    objective: Callable[[Captured], Tensor],
    consume: Callable[[list[int], dict[Site, Slope]], None],
) -> None:
    """For each batch, differentiate a number that `objective` makes from the last block's ``"output"``.

    `consume` gets the indices of the batch's jobs, which are its rows.
    """
    net = runner.net
    runner = replace(runner, tokens=max(1, runner.tokens // MEMORY_SHARE))
    one_pass = Pass(net, runner.wiring, net.n_layers - 1, runner.layout != "plain", to_the_end=False)
    own_rows = {index: replace(job, ids=job.ids.copy()) for index, job in enumerate(jobs)}
    may_pad = runner.may_pad and max(len(job.ids) for job in jobs) <= rotary_limit(net)
    layout = RowLayout(net, runner.wiring, own_rows, may_pad=may_pad, shares_encoder=False)
    start = 0
    with evaluating(net.modules), _frozen(net), torch.enable_grad():
        while start < len(jobs):
            batch = layout.trunk(start, runner.tokens, runner.most)
            try:
                consume(batch.members, _slopes(one_pass, batch, sites, objective))
            except (RuntimeError, MemoryError) as error:
                runner.halve(batch, error)
                continue
            start += len(batch.members)


@contextmanager
def _frozen(net: Network) -> Iterator[None]:
    """Keep nothing for the weights' gradients."""
    trainable = [weights for weights in net.model.parameters() if weights.requires_grad]
    try:
        for weights in trainable:
            weights.requires_grad_(False)
        yield
    finally:
        for weights in trainable:
            weights.requires_grad_(True)


def _slopes(
    one_pass: Pass, batch: Batch, sites: Sequence[Site], objective: Callable[[Captured], Tensor]
) -> dict[Site, Slope]:
    activations: dict[Site, Tensor] = {}

    def watching(site: Site) -> Tap:
        def watch(activation: Tensor, hook: object) -> Tensor:
            activations[site] = activation.clone() if activation.requires_grad else activation.detach().requires_grad_()
            return activations[site].clone()

        return Tap(site.point, watch)

    reads = {"output": Read(one_pass.wiring.sites.last_output)}
    captured = one_pass.run(batch, reads, after_edits=[watching(site) for site in sites])
    gradients = torch.autograd.grad(objective(captured), list(activations.values()), materialize_grads=True)
    return {
        site: Slope(by_position(activation.detach(), site) * site.scale, by_position(gradient, site) / site.scale)
        for (site, activation), gradient in zip(activations.items(), gradients, strict=True)
    }
