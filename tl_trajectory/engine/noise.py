"""How far rounding alone moves a margin between one batch or layout and another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..lenses.lens import Lens
from ..models.network import Network
from ..models.wiring.capabilities import Wiring
from ..models.wiring.hooks import paused
from ..results.schema import spaced
from ..work.settings import Settings
from .choosing import NO_NEEDS, runner_for
from .jobs import Effects, Job, Patch
from .recording import outputs, record
from .runner import Runner
from .stepping import own_outputs

N_PROMPTS = 8
N_ROUTERS = 4
N_TOKENS = 256
DEVIATIONS = 3.0
HEADROOM = 1.25  # for the prompts that are not in the sample


def noise_on(
    net: Network, wiring: Wiring, lens: Lens, jobs: Sequence[Job], option_tokens: Sequence[int], tokens: int | None
) -> float:
    """A bound on the noise of any layer's margin, in logits.

    Where the self-check leaves no doubt that it is tiny, that estimate stands. Otherwise a few of the
    prompts run unedited, in the fastest layout and alone. The bound is the larger of what their options'
    margins moved, and three deviations of a margin between any two tokens at the noisiest layer.

    In 16 bits a near tie of a router can go either way. A few prompts may show none, so their experts are exchanged.
    """
    if wiring.is_precise(net):
        return wiring.noise
    by_length = sorted(jobs, key=lambda job: len(job.ids))
    sample = [by_length[place] for place in spaced(len(jobs), N_PROMPTS)]
    # Experiments often trace the same prompts many times over.
    key = (net.fingerprint, lens.name, tuple(option_tokens), [(job.ids.tobytes(), job.reads[0]) for job in sample])
    if wiring.last_measured[0] != key:
        fastest = runner_for(net, wiring, by_length[-1], Settings(batch_tokens=tokens), NO_NEEDS)
        wiring.last_measured = (key, _measure(fastest, lens, sample, option_tokens))
    return wiring.last_measured[1]


def _measure(fastest: Runner, lens: Lens, jobs: list[Job], option_tokens: Sequence[int]) -> float:
    net = fastest.net
    may_reroute = net.dtype.itemsize < 4 and fastest.wiring.supports("expert edits")
    with paused(net.modules):
        features = lens.features(outputs(fastest, jobs))
        others = [own_outputs(fastest, jobs), *(_rerouted(fastest, jobs) if may_reroute else ())]
    return max(_bound(features - lens.features(other), lens, option_tokens) for other in others)


def _rerouted(runner: Runner, jobs: Sequence[Job]) -> Iterator[Tensor]:
    """For each of some blocks, the outputs if the weakest expert at the decision gives way to one that was idle."""
    all_sites = runner.wiring.sites.of("experts")
    sites = [all_sites[place] for place in spaced(len(all_sites), N_ROUTERS)]
    recorded = record(runner, jobs, [(site,) for site in sites])
    for number, site in enumerate(sites):
        rerouted = []
        for job, stacks in zip(jobs, recorded, strict=True):
            weights = stacks[number].clone()
            swapped = torch.stack([weights.where(weights != 0, torch.inf).argmin(), weights.abs().argmin()])
            weights[..., swapped] = weights[..., swapped.flip(0)]
            rerouted.append(replace(job, effects=Effects((Patch((site,), job.reads, weights),))))
        yield outputs(runner, rerouted)


def _bound(moved: Tensor, lens: Lens, option_tokens: Sequence[int]) -> float:
    unembedding = lens.unembedding
    device = unembedding.weight.device
    any_tokens = moved @ unembedding.rows(torch.arange(min(N_TOKENS, len(unembedding.weight)), device=device)).T
    deviation = float((2 * any_tokens.var(-1).mean(0)).sqrt().max())
    options = moved @ unembedding.rows(torch.tensor(list(option_tokens or [0])[:N_TOKENS], device=device)).T
    widest = float((options.amax(-1) - options.amin(-1)).max())
    return max(DEVIATIONS * deviation, HEADROOM * widest)
