"""How far rounding alone moves a margin between one batch or layout and another."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..edits.plan import Job
from ..models.head import Head
from ..models.hooks import paused
from ..models.tokens import Encoded
from ..results.schema import NOTICEABLE
from .passes import Runner
from .selfcheck import outputs

N_PROMPTS, N_TOKENS = 8, 256
DEVIATIONS = 3.0
HEADROOM = 1.25  # for the prompts that are not in the sample


def noise_on(fastest: Runner, head: Head, encoded: Sequence[Encoded], option_tokens: Sequence[int]) -> float:
    """A bound on the noise of any layer's margin, in logits.

    Where the self-check leaves no doubt that it is tiny, that estimate stands. Otherwise a few of the
    prompts run unedited, in the fastest layout and alone. The bound is the larger of what their options'
    margins moved, and three deviations of a margin between any two tokens at the noisiest layer.
    """
    net, wiring = fastest.plan.net, fastest.plan.wiring
    if wiring.noise < NOTICEABLE and net.dtype.itemsize >= 4:
        return wiring.noise
    by_length = sorted(encoded, key=lambda item: len(item.ids))
    places = np.unique(np.linspace(0, len(encoded) - 1, N_PROMPTS).round().astype(int))
    jobs = [Job(by_length[place]) for place in places]
    # Experiments often trace the same prompts many times over.
    key = (net.fingerprint, fastest.layout, head.norm is None, head.translators is None, tuple(option_tokens))
    sample = (key, [(job.encoded.ids.tobytes(), job.encoded.position) for job in jobs])
    if wiring.last_measured[0] != sample:
        wiring.last_measured = (sample, _measure(fastest, head, jobs, option_tokens))
    return wiring.last_measured[1]


def _measure(fastest: Runner, head: Head, jobs: list[Job], option_tokens: Sequence[int]) -> float:
    with paused(fastest.plan.net.modules):
        together = outputs(fastest, jobs)
        alone = outputs(replace(fastest, layout="plain", most=1), jobs)
    moved = head.features(together) - head.features(alone)
    device = head.weight.device
    any_tokens = moved @ head.rows(torch.arange(min(N_TOKENS, len(head.weight)), device=device)).T
    deviation = float((2 * any_tokens.var(-1).mean(0)).sqrt().max())
    options = moved @ head.rows(torch.tensor(list(option_tokens or [0])[:N_TOKENS], device=device)).T
    widest = float((options.amax(-1) - options.amin(-1)).max())
    return max(DEVIATIONS * deviation, HEADROOM * widest)
