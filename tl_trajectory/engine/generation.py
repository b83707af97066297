"""Writing tokens one at a time, under effects whose positions run on past the prompt.

With the key-value cache, rows are padded on the left and only the newest column is fed. Effects that need whole rows,
and models whose cache fails its check, run every token again at each step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..errors import TrajectoryError
from ..models.loading.sizes import is_out_of_memory
from ..models.unembedding import Unembedding
from ..models.wiring.attention import rotary_limit
from ..models.wiring.capabilities import expect_equal, probe_ids
from ..models.wiring.hooks import Tap, paused
from ..models.wiring.sites import OVER_KEYS, Site, lies_in_a_block
from .jobs import Call, Job, Rewiring
from .recording import outputs, record
from .runner import Runner
from .writing import Placement, patch_taps, place_in_row, skip_taps

MOST_ROWS = 64
PIECE = 128
FEWEST_IN_A_PIECE = 16
PATTERN_OF_A_PIECE = 1 << 21  # numbers for each head, beyond which pieces get shorter
TOKENS_A_BATCH = 8  # times as many as a pass takes, since most only lie in the cache
HOTTEST = 1e30  # beyond this temperature nothing changes, but float32 overflows


class Stepper(Protocol):
    """Gives the next logits of each row, over (row, vocabulary), once it is told each row's newest token."""

    def __call__(self, newest: Sequence[int] | None) -> Tensor: ...


class Whole:
    """Runs each row from its start."""

    def __init__(self, runner: Runner, jobs: Sequence[Job]) -> None:
        self.runner = runner
        self.jobs = list(jobs)
        self.unembedding = Unembedding.of(runner.net)

    def __call__(self, newest: Sequence[int] | None) -> Tensor:
        if newest is not None:
            self.jobs = list(map(self._longer, self.jobs, newest))
        recorded = record(self.runner, self.jobs, [self.runner.wiring.sites.last_output])
        return self.unembedding.logits(self.unembedding.features(torch.cat([stream[0] for (stream,) in recorded])))

    def _longer(self, job: Job, token: int) -> Job:
        if self.runner.net.single_step:
            return replace(job, steps=(*job.steps, token), reads=[1 + len(job.steps)])
        return replace(job, ids=np.append(job.ids, token), reads=[len(job.ids)])


class Cached:
    """Feeds only new tokens, as long as the cache holds what a whole pass would compute.

    A patch acts on the columns that are fed, which are known, and not guessed from a shape.

    Attributes:
        piece: The most columns that are fed at once, since the model's own attention holds their whole pattern.
        taps: Further hooks, after the edits.
        traced_ids: The traced stack's tokens so far. Those before the column `start` are in the cache.
        on_whole_rows: The hook points at which a function of the user's sees every token, at every step.
    """

    def __init__(self, runner: Runner, jobs: Sequence[Job], n_new: int, piece: int | None) -> None:
        self.runner = runner
        self.piece = piece
        self.taps: list[Tap] = []
        self.net = net = runner.net
        self.skipped = jobs[0].effects.skipped
        lengths = np.array([len(job.ids) for job in jobs])
        width = int(lengths.max())
        is_real = (
            np.arange(width) < lengths[:, None] if net.single_step else np.arange(width) >= width - lengths[:, None]
        )
        ids = np.full(is_real.shape, jobs[0].ids[0])
        ids[is_real] = np.concatenate([job.ids for job in jobs])
        self.ids, self.mask = (
            torch.as_tensor(values, dtype=torch.long, device=net.device) for values in (ids, is_real)
        )
        self.traced_ids = self.ids
        if net.single_step:
            self.traced_ids = torch.full_like(self.ids[:, :1], net.config.decoder_start_token_id)
        patches = [patch for job in jobs for patch in job.effects.patches]
        self.on_whole_rows = {str(patch.sites[0].point) for patch in patches if patch.positions is None}
        self.start = 0
        self.state: dict[str, object] = {}
        self.placements = []
        for row, job in enumerate(jobs):
            length = net.n_positions(len(job.ids))
            self.placements += place_in_row(job.effects, row, length + n_new, net.n_positions(width) - length)

    def __call__(self, newest: Sequence[int] | None) -> Tensor:
        net = self.net
        if newest is not None:
            column = torch.as_tensor(newest, device=net.device)[:, None]
            self.traced_ids = torch.cat([self.traced_ids, column], 1)
            self.mask = self.mask if net.single_step else torch.cat([self.mask, torch.ones_like(column)], 1)
        # Past this limit every token has other rotary angles, also those that are in the cache.
        crosses_the_limit = self.start <= rotary_limit(net) < self.traced_ids.shape[1]
        if self.on_whole_rows or crosses_the_limit:
            self.start = 0
            self.state = {}
            self.piece = None
        fed = self.traced_ids[:, self.start :]
        for piece in fed.split(self.piece or fed.shape[1], 1):
            logits = self._feed(piece)
        return logits

    def _feed(self, fed: Tensor) -> Tensor:
        end = self.start + fed.shape[1]
        placements = [own for placement in self.placements if len((own := self._within(placement, end)).rows)]
        unfired: set[str] = set()
        taps = [*patch_taps(placements, unfired), *skip_taps(self.runner.wiring, self.skipped), *self.taps]
        self.start = end
        mask = self.mask if self.net.single_step else self.mask[:, :end]
        last_only = all(map(lies_in_a_block, self.on_whole_rows))
        logits = self.net.step(self.ids, fed, mask, taps, self.state, last_only)
        if unfired:
            raise TrajectoryError(f"{min(unfired)} never fired, since this model does not use its point. Use another.")
        return logits

    def _within(self, placement: Placement, end: int) -> Placement:
        is_fed = (self.start <= placement.columns) & (placement.columns < end)
        order, patch, offsets, rows, columns = placement
        return Placement(order, patch, offsets[is_fed], rows[is_fed], columns[is_fed] - self.start)


def check_cache(runner: Runner) -> None:
    """Record whether the cache gives what whole passes do, also for rows that are padded."""
    net = runner.net
    wiring = runner.wiring
    if "cache" in wiring.problems:
        return
    jobs = [Job(ids := probe_ids(net, n, n).numpy(), [net.n_positions(len(ids)) - 1]) for n in (6, 3)]
    plain = Runner(net, wiring)

    def compare(some: list[Job], otherwise: str) -> None:
        cached = Cached(plain, some, 2, 4 if wiring.supports("packed layout") else None)
        whole = Whole(plain, some)
        for newest in (None, *probe_ids(net, 2 * len(some)).view(2, -1).tolist()):
            expect_equal(net, cached(newest), whole(newest), otherwise)

    with paused(net.modules), plain.ready():
        wiring.attempt(
            "padded cache", lambda: compare(jobs, "padding on the left changes its logits"), needs=["padding"]
        )
        if wiring.supports("padded cache"):
            wiring.problems["cache"] = ""
        else:
            wiring.attempt("cache", lambda: compare(jobs[:1], "its key-value cache changes its logits"))


def _piece(runner: Runner, jobs: Sequence[Job]) -> int | None:
    """None where a prompt must be fed whole: to a recurrent layer, or to a function of the user's."""
    is_called = any(isinstance(patch.action, Call) for job in jobs for patch in job.effects.patches)
    if runner.layout != "packed" or is_called:
        return None
    longest = max(len(job.ids) for job in jobs)
    piece = int(np.clip(PATTERN_OF_A_PIECE // longest, FEWEST_IN_A_PIECE, PIECE))
    return piece if runner.net.device.type == "cpu" else 4 * piece


def own_outputs(runner: Runner, jobs: Sequence[Job]) -> Tensor:
    """`outputs` by the model's own attention, each job alone. Long prompts go through the cache, in linear memory."""
    plain = runner.plain()
    piece = _piece(runner, jobs)
    if not piece or max(len(job.ids) for job in jobs) <= 4 * piece:
        return outputs(plain, jobs)
    check_cache(runner)
    if not runner.wiring.supports("cache"):
        return outputs(plain, jobs)
    sites = runner.wiring.sites.of("output")
    newest: dict[Site, Tensor] = {}

    def keep(site: Site, stream: Tensor, hook: object) -> None:
        newest[site] = stream[0, -1].clone()

    by_job = []
    with plain.ready():
        for job in jobs:
            cached = Cached(plain, [replace(job, ids=job.ids[: job.reads[0] + 1])], 0, piece)
            cached.taps = [Tap(site.point, partial(keep, site)) for site in sites]
            cached(None)
            by_job.append(torch.stack([newest[site].cpu() for site in sites]))
    return torch.stack(by_job)


@dataclass(frozen=True)
class Written:
    """What followed one job.

    Attributes:
        ids: With the token that ended them, if any did.
        log_probability: Of those, without a temperature.
        top_log_probability: That of the likeliest first token.
        leads: For each of the ids, by how many logits it came ahead of the next best token.
    """

    ids: list[int]
    log_probability: float
    top_log_probability: float
    leads: Sequence[float] = ()


@dataclass(frozen=True)
class Writer:
    """Continues jobs.

    Attributes:
        is_done: Takes a job's index and its new ids.
        seeds: For each job, that of its own random numbers, so that its text does not depend on its batch.
    """

    runner: Runner
    most: int
    is_done: Callable[[int, list[int]], bool]
    temperature: float
    seeds: Sequence[int]

    def write(self, jobs: Sequence[Job], tick: Callable[[float], object]) -> list[Written]:
        """`tick` is told how many jobs are done."""
        runner = self.runner
        check_cache(runner)
        is_cached = runner.wiring.supports("cache") and not any(map(_needs_whole_rows, jobs))
        may_pad = not is_cached or (runner.may_pad and runner.wiring.supports("padded cache"))
        may_pad &= max(len(job.ids) for job in jobs) + self.most <= rotary_limit(runner.net) or not is_cached
        waiting = sorted(range(len(jobs)), key=lambda index: len(jobs[index].ids))
        written: dict[int, Written] = {}
        most_rows = min(runner.most, MOST_ROWS)
        with runner.ready():
            while waiting:
                shortest = len(jobs[waiting[0]].ids)
                longest = 2 * shortest + self.most if may_pad else shortest
                n_rows = min(most_rows, max(1, TOKENS_A_BATCH * runner.tokens // (shortest + self.most)))
                members = [index for index in waiting[:n_rows] if len(jobs[index].ids) <= longest]
                some = [jobs[index] for index in members]
                try:
                    stepper = (
                        Cached(runner, some, self.most, _piece(runner, some)) if is_cached else Whole(runner, some)
                    )
                    written |= zip(members, self._batch(stepper, members, some, tick), strict=True)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    if len(members) == 1:
                        raise TrajectoryError(f"Memory ran out on {some[0].name} alone. Write fewer tokens.") from error
                    most_rows = len(members) // 2
                    continue
                del waiting[: len(members)]
        return [written[index] for index in range(len(jobs))]

    def _batch(
        self, stepper: Stepper, members: list[int], jobs: list[Job], tick: Callable[[float], object]
    ) -> list[Written]:
        generators = [torch.Generator().manual_seed(self.seeds[index]) for index in members]
        ids: list[list[int]] = [[] for _ in members]
        leads: list[list[float]] = [[] for _ in members]
        totals = np.zeros(len(members))
        is_open = np.ones(len(members), bool)
        newest = None
        for step in range(self.most):
            log_p = stepper(newest).float().log_softmax(-1)
            scores = self._scores(log_p, generators)
            chosen = scores.argmax(-1)
            best, second = scores.topk(2).values.T
            lead = (best - second).tolist()
            newest = chosen.tolist()
            own = log_p.gather(1, chosen[:, None])[:, 0].cpu().numpy()
            if np.isnan(own[is_open]).any():
                name = jobs[int(np.argmax(np.isnan(own) & is_open))].name
                raise TrajectoryError(f"{name} has NaN logits at new token {step}. Check the edits and the dtype.")
            if not step:
                tops = log_p.amax(-1).tolist()
            totals[is_open] += own[is_open]
            for row in np.flatnonzero(is_open):
                ids[row].append(newest[row])
                leads[row].append(lead[row])
                is_open[row] = not self.is_done(members[row], ids[row])
            tick(len(members) / self.most * (1 if is_open.any() else self.most - step))
            if not is_open.any():
                break
        return list(map(Written, ids, totals, tops, leads))

    def _scores(self, log_p: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
        """The largest under Gumbel noise is a sample, and rounding rarely changes which that is.

        The temperature scales the noise, since logits that are divided by a tiny one overflow.
        """
        if not self.temperature:
            return log_p
        uniform = torch.stack([torch.rand(log_p.shape[1], generator=own, device="cpu") for own in generators])
        above_zero = uniform.to(log_p.device).clamp(min=torch.finfo(uniform.dtype).tiny)
        gumbel = -above_zero.log().neg().log()
        return log_p + min(self.temperature, HOTTEST) * gumbel


def _needs_whole_rows(job: Job) -> bool:
    """A cache holds no pattern, and drops the keys that a window has left."""
    patches = job.effects.patches
    over_keys = (patch.positions is not None and patch.sites[0].component in OVER_KEYS for patch in patches)
    return bool(job.effects.masks) or any(over_keys) or any(isinstance(patch.action, Rewiring) for patch in patches)
