"""The phase that scores edges. It keeps running sums on the model's device, since each prompt has so many shifts."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import xarray as xr

from ...edits.sources import Prompted
from ...models.unembedding import wide_dtype
from ...prompts.hashing import digest
from ...results.schema import Array, Variables
from ...stats.independence import count
from ...stats.intervals import POWERS
from ...work.phases import phase_frame
from ...work.tasks import Outline, Task, Tick, share_of
from .scoring import estimates
from .study import Study

# Stored shifts are summed in a few bundles of prompts, which are what is resumed and what workers share.
MOST_BUNDLES = 32
MOST_SUMS = 1 << 23
N_BINS = 64  # into which the edges of a bundle's first prompt are added, as the evidence of its work


def summing_task(study: Study, frame: xr.Dataset, edges: Array, steps: int | None, note: str = "") -> Task:
    """Its rows are bundles of whole groups of prompts. Without steps the shifts are exact."""
    lengths = study.session.lengths()
    n_groups = count(study.groups)
    settings = study.session.settings
    n_bundles = int(np.clip(MOST_SUMS // (4 * len(edges)), 4, MOST_BUNDLES)) if settings.out or settings.workers else 1
    of_bundles = np.array_split(np.arange(n_groups), min(n_groups, n_bundles))
    bundles = [np.flatnonzero(np.isin(study.groups, own)) for own in of_bundles]

    def compute(numbers: Array, tick: Tick, most: int | None = None) -> Variables:
        chosen = [bundles[number][:most] for number in numbers]
        sums, bins = summed_shifts(study, chosen, edges, steps, share_of(tick, len(chosen), sum(map(len, chosen))))
        return {"sums": (("prompt", "power", "edge"), sums), "shift": (("prompt", "bin"), bins)}

    n_routes = 1 if isinstance(study.source, Prompted) or not steps else 1 + 2 * len(study.graph.blocks)
    n_passes = len(lengths) * (2 + (len(edges) if steps is None else 2 * max(1, steps) * n_routes))
    note = f"{len(edges):,} edges of {len(lengths):,} prompt(s): at most the work of {n_passes:,} forward passes{note}"
    own_frame = phase_frame(frame, range(len(bundles)), bundled=digest(study.groups.tolist()))
    cost = np.array([lengths[rows].sum() for rows in bundles])
    outline = Outline(own_frame, np.arange(len(bundles)), cost, 80 * len(edges), note, "bundles of prompts")
    return Task(outline, compute, partial(compute, most=1))


def summed_shifts(
    study: Study, bundles: Sequence[Array], edges: Array, steps: int | None, tick: Tick
) -> tuple[Array, Array]:
    """For each bundle of whole groups, the sums of `POWERS` of its shifts, and those of its first prompt in bins."""
    rows = np.concatenate([own[np.argsort(study.groups[own], kind="stable")] for own in bundles])
    bundle_of = np.repeat(np.arange(len(bundles)), list(map(len, bundles)))
    ends_group = np.diff(study.groups[rows], append=-1) != 0
    sizes = np.zeros(len(rows))
    sizes[ends_group] = np.diff(np.flatnonzero(ends_group), prepend=-1)
    opens_bundle = np.diff(bundle_of, prepend=-1) != 0
    powers = POWERS if count(study.groups) < len(study.groups) else POWERS[:4]
    device = study.session.net.device
    sums = torch.zeros(len(bundles), len(powers), len(edges), dtype=wide_dtype(device), device=device)
    bins = sums.new_zeros(len(bundles), N_BINS)
    bin_of = torch.arange(len(edges), device=device) % N_BINS
    unfinished = sums.new_zeros(len(edges))  # the total of a group that goes on in the next round

    def matrix(values: Array) -> torch.Tensor:
        return torch.as_tensor(values).to(sums)

    for places in study.session.rounds(rows, partial(study.held, steps=steps), len(edges) if steps is None else 0):
        pairs = study.pairs(rows[places], with_own=steps is not None)
        shifts = matrix(pairs.exact_shifts(edges)) if steps is None else estimates(pairs, edges, steps).to(sums)
        is_in_bundle = np.arange(len(bundles))[:, None] == bundle_of[places]
        bins.index_add_(1, bin_of, matrix(is_in_bundle & opens_bundle[places]) @ shifts)
        ends = ends_group[places]
        group_of = torch.as_tensor(np.cumsum(ends) - ends, device=device)
        totals = sums.new_zeros(ends.sum() + 1, len(edges)).index_add_(0, group_of, shifts)
        totals[0] += unfinished
        unfinished = totals[-1]
        for number, (of_total, of_size) in enumerate(powers):
            sums[:, number] += matrix(is_in_bundle[:, ends] * sizes[places][ends] ** of_size) @ totals[:-1] ** of_total
        tick(len(places))
    return sums.cpu().numpy(), bins.cpu().numpy()
