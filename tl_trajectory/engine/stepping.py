"""The next logits of rows that grow by a token at a time, under effects whose positions run on past the prompt.

With the key-value cache, a beginning that several prompts share is fed once, and its row is then copied.
Padding goes in where they part, so that all prompts end in one column. Effects that need whole rows, and models
whose cache fails its check, run every token again at each step.
"""

import copy
from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..errors import TrajectoryError
from ..models.cache import Cache
from ..models.network import Network
from ..models.unembedding import Unembedding
from ..models.wiring.attention import packing_limit, rotary_limit, shortest_reach
from ..models.wiring.capabilities import expect_equal, probe_ids
from ..models.wiring.hooks import Spliced, Tap, paused
from ..models.wiring.sites import OVER_KEYS, Site, lies_in_a_block
from ..results.schema import Array
from .jobs import Job, Patch, Rewiring
from .layouts.rows import PATTERN_COPIES
from .layouts.tree_paths import path_of, shared_length, sort_key
from .recording import outputs, record
from .runner import Runner
from .shared_keys import SharedKeys
from .writing import Placement, patch_taps, place_in_row, skip_taps

PADDING = -1  # stands in a path where the mark of what is done to a token would
COPIES_OF_THE_STREAM = 12  # as which a block's other activations count
FEWEST_FED = 128  # tokens that a pass may take however long their patterns are, since each pass copies the cache
PASS_OVERHEAD = 1 / 32  # what one more pass costs, as a share of a full one


class Whole:
    """Runs each row from its start. There is a row for each job, until `select` is called.

    Attributes:
        new: Over (row, step), the tokens that follow the jobs.
        hooks: Those that stay attached from step to step, until `close`.
    """

    def __init__(self, runner: Runner, jobs: Sequence[Job]) -> None:
        self.runner = runner
        self.net = runner.net
        self.jobs = list(jobs)
        self.new = np.empty((len(jobs), 0), int)
        self.hooks = ExitStack()

    def start(self) -> Tensor:
        """The next logits, over (row, vocabulary), from all of the rows' tokens."""
        recorded = record(self.runner, self._grown(), [self.runner.wiring.sites.last_output])
        unembedding = Unembedding.of(self.net)
        return unembedding.logits(unembedding.features(torch.cat([stream[0] for (stream,) in recorded])))

    def step(self, newest: Array) -> Tensor:
        """The next logits, after one more token in each row."""
        self.new = np.column_stack([self.new, newest])
        return self.start()

    def select(self, rows: Array) -> None:
        """Go on with these rows. One that is named several times is copied."""
        self.jobs = [self.jobs[row] for row in rows]
        self.new = self.new[rows]

    def fork(self) -> Self:
        """A copy, which can go on while this one waits."""
        return copy.copy(self)

    def close(self) -> None:
        """Leave the model without hooks."""
        self.hooks.close()

    def _grown(self) -> list[Job]:
        rows = zip(self.jobs, self.new, strict=True)
        if self.net.single_step:
            return [replace(job, steps=tuple(new), reads=[len(new)]) for job, new in rows]
        return [replace(job, ids=np.append(job.ids, new), reads=[len(job.ids) + len(new) - 1]) for job, new in rows]


class Cached(Whole):
    """Feeds only new tokens, as long as the cache holds what a whole pass would compute.

    A patch acts on the columns that are fed, which are known, and not guessed from a shape.

    Attributes:
        n_new: The most tokens that will follow.
        taps: Further hooks, after the edits.
        on_whole_rows: The hook points at which a function of the user's sees every token, at every step.
        is_steady: Whether every new token gets the same edits, so that the same hooks serve each step.
        sources: For each row, the row of the cache that it continues; None once that is its own.
        unfired: The labels of the user's functions that are attached, and have not run yet.
    """

    def __init__(self, runner: Runner, jobs: Sequence[Job], n_new: int, taps: Sequence[Tap] = ()) -> None:
        super().__init__(runner, jobs)
        self.n_new = n_new
        self.taps = taps
        patches = [patch for job in jobs for patch in job.effects.patches]
        self.on_whole_rows = {str(patch.sites[0].point) for patch in patches if patch.positions is None}
        self.is_steady = not any(_varies(patch, job, self.net) for job in jobs for patch in job.effects.patches)
        self.cache: Cache | SharedKeys = Cache(self.net)
        self.sources: Array | None = None
        self.unfired: set[str] = set()

    def start(self) -> Tensor:
        jobs = self._grown()
        self.cache = cache = self._empty_cache(jobs)
        is_split = may_split(self.runner, jobs)
        paths = self._paths(jobs, is_split)
        width = max(map(len, paths))
        sees_all = is_split and width + self.n_new <= shortest_reach(self.net)
        columns = _columns(paths, has_gaps=sees_all)
        grid = np.full((len(jobs), width, 2), (paths[0][0, 0], PADDING))
        for row, own_columns, path in zip(grid, columns, paths, strict=True):
            row[own_columns] = path
        order, shared = _sorted(list(grid))
        sources = np.zeros(len(jobs), int)  # in that order
        for piece in _pieces(self.runner, shared, width) if is_split else [range(width)]:
            is_distinct = shared < piece.stop
            if piece.start and is_distinct.sum() > sources[-1] + 1:
                cache.select(sources[is_distinct])
            sources = is_distinct.cumsum() - 1
            fed = order[is_distinct]
            self._hook([(jobs[index], columns[index] - piece.start) for index in fed], len(piece))
            cells = grid[fed, piece.start : piece.stop]
            logits = self._feed(cells[..., 0], cells[..., 1] != PADDING)
        self.sources = sources[np.argsort(order)]
        if sees_all and SharedKeys.can_follow(cache, self.runner.wiring):
            self.cache = SharedKeys(cache, self.runner.wiring)
        return logits[self._on_device(self.sources).to(logits.device)]

    def select(self, rows: Array) -> None:
        super().select(rows)
        self.sources = rows if self.sources is None else self.sources[rows]

    def fork(self) -> Self:
        twin = super().fork()
        twin.cache = copy.deepcopy(self.cache, {id(own): own for own in (self.net, self.runner.wiring.sites)})
        return twin

    def step(self, newest: Array) -> Tensor:
        self.new = np.column_stack([self.new, newest])
        n_steps = self.new.shape[1]
        # Past this limit every token has other rotary angles, also those in the cache. Such rows have one length.
        if self.on_whole_rows or len(self.jobs[0].ids) + n_steps - 1 == rotary_limit(self.net):
            return self.start()
        if self.sources is not None or not self.is_steady:
            lengths = [self.net.n_positions(len(job.ids)) + n_steps for job in self.jobs]
            self._hook([(job, np.arange(1 - length, 1)) for job, length in zip(self.jobs, lengths, strict=True)], 1)
        if self.sources is not None:
            self.cache.select(self.sources)
            self.sources = None
        return self._feed(newest[:, None], np.ones((len(newest), 1)))

    def _empty_cache(self, jobs: Sequence[Job]) -> Cache:
        if not self.net.single_step:
            return Cache(self.net)
        lengths = np.array([len(job.ids) for job in jobs])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(is_real.shape, jobs[0].ids[0])
        ids[is_real] = np.concatenate([job.ids for job in jobs])
        return Cache(self.net, self._on_device(is_real), self._on_device(ids))

    def _paths(self, jobs: Sequence[Job], is_split: bool) -> list[Array]:
        """The traced stack's tokens, each beside a mark. Jobs that are fed whole are marked by their own number."""
        if is_split:
            marks: dict[Hashable, int] = {}
            return [path_of(job, marks) for job in jobs]
        net = self.net
        traced = [(net.config.decoder_start_token_id, *job.steps) if net.single_step else job.ids for job in jobs]
        return [np.column_stack([ids, np.full(len(ids), number)]) for number, ids in enumerate(traced)]

    def _hook(self, rows: Iterable[tuple[Job, Array]], width: int) -> None:
        """Attach the effects of each row's job, given its positions' columns. Those from 0 up to `width` are fed."""
        placements = []
        for row, (job, columns) in enumerate(rows):
            for order, patch, offsets, own_rows, positions in place_in_row(job.effects, row, len(columns)):
                patched = columns[positions]
                if (is_fed := (patched >= 0) & (patched < width)).any():
                    placements.append(Placement(order, patch, offsets[is_fed], own_rows[is_fed], patched[is_fed]))
        skipping = skip_taps(self.runner.wiring, self.jobs[0].effects.skipped)
        attending = self.cache.taps() if isinstance(self.cache, SharedKeys) else []
        taps = [*patch_taps(placements, self.unfired), *skipping, *attending, *self.taps]
        self.hooks.close()
        self.hooks.enter_context(self.net.hooked(taps))

    def _feed(self, ids: Array, is_real: Array) -> Tensor:
        last_only = all(map(lies_in_a_block, self.on_whole_rows))
        logits = self.cache.feed(self._on_device(ids), self._on_device(is_real), last_only)
        if self.unfired:
            label = min(self.unfired)
            raise TrajectoryError(f"{label} never fired, since this model does not use its point. Use another.")
        return logits

    def _on_device(self, values: Array) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.net.device)


def _varies(patch: Patch, job: Job, net: Network) -> bool:
    """Whether a patch has values of their own for the tokens that follow a job."""
    goes_on = bool(patch.positions and patch.positions[-1] >= net.n_positions(len(job.ids)))
    return goes_on and patch.values is not None and patch.values.shape[1] > 1


def _sorted(paths: Sequence[Array]) -> tuple[Array, Array]:
    """The order of a walk through the paths' tree, and in that order how much each shares with the one before."""
    order = sorted(range(len(paths)), key=lambda index: sort_key(paths[index]))
    walked = [paths[index] for index in order]
    return np.array(order), np.array([0, *map(shared_length, walked, walked[1:])])


def _columns(paths: Sequence[Array], has_gaps: bool) -> list[Array]:
    """The column of each token: as late as can be, if with gaps it has one column in all paths that share it."""
    width = max(map(len, paths))
    columns = [np.arange(width - len(path), width) for path in paths]
    if has_gaps:
        order, shared = _sorted(paths)
        neighbours = list(zip(order, order[1:], shared[1:], strict=False))
        for first, second, n_shared in [*neighbours, *reversed(neighbours)]:
            common = slice(min(n_shared, len(paths[first]) - 1, len(paths[second]) - 1))
            earliest = np.minimum(columns[first][common], columns[second][common])
            columns[first][common] = columns[second][common] = earliest
    return columns


def _pieces(runner: Runner, shared: Array, width: int) -> list[range]:
    """The columns of each pass. One ends with the budget, or where feeding rows that have not parted yet costs more."""
    tokens = runner.budget.tokens
    config = runner.net.model.cfg
    n_distinct = np.searchsorted(np.sort(shared), np.arange(width), "right")
    pieces = []
    start = 0
    while start < width:
        ends = np.arange(start, min(width, start + tokens)) + 1
        n_fed = n_distinct[ends - 1] * (ends - start)
        n_repeated = n_fed - n_distinct[ends - 1].cumsum()
        fits = (n_fed <= tokens) & (n_repeated <= PASS_OVERHEAD * tokens)
        # Patterns may take as much as the activations of a full pass, so that memory is linear in the length.
        is_light = PATTERN_COPIES * config.n_heads * n_fed * ends <= COPIES_OF_THE_STREAM * config.d_model * tokens
        fits &= is_light | (n_fed <= FEWEST_FED)
        pieces.append(range(start, start + max(1, int(fits.sum()))))
        start = pieces[-1].stop
    return pieces


def may_split(runner: Runner, jobs: Sequence[Job]) -> bool:
    """Whether prompts may be fed in pieces. A recurrent layer needs them whole, and so may a function of the user's."""
    if runner.layout != "packed" or max(len(job.ids) for job in jobs) > packing_limit(runner.net):
        return False
    return not any(len(span) > 1 and span[1] < len(job.ids) for job in jobs for span in job.effects.called_spans())


def may_cache(runner: Runner, jobs: Sequence[Job]) -> bool:
    """Whether the model's cache works, and these jobs' effects can act on just the tokens that are fed."""
    check_cache(runner)
    needs_all = any(job.effects.masks or any(map(_needs_all_tokens, job.effects.patches)) for job in jobs)
    return runner.wiring.supports("cache") and not needs_all


def _needs_all_tokens(patch: Patch) -> bool:
    """A cache holds no pattern and no edges, and a spliced point sees keys only once they have joined it."""
    spliced = {site.point.part for site in patch.sites if isinstance(site.point, Spliced)}
    over_keys = patch.sites[0].component in OVER_KEYS or bool(spliced & {"key", "value"})
    return (over_keys and patch.positions is not None) or isinstance(patch.action, Rewiring)


def check_cache(runner: Runner) -> None:
    """Record whether the cache gives what whole passes do, also for rows that are padded, shared, copied or dropped."""
    net = runner.net
    wiring = runner.wiring
    if "cache" in wiring.problems:
        return
    longer = probe_ids(net, 6, 6).numpy()
    shorter = np.array([longer[0], *probe_ids(net, 2, 3).tolist()])
    jobs = [Job(ids, [net.n_positions(len(ids)) - 1]) for ids in (longer, shorter)]
    plain = Runner(net, wiring)
    runners = [plain, replace(plain, layout="packed", tokens=6)] if wiring.supports("packed layout") else [plain]

    def logits_of(stepper: Whole) -> Tensor:
        with closing(stepper):
            logits = [stepper.start()]
            for rows in (np.array([-1, 0, 0]), np.array([2, 0])):
                stepper.select(rows)
                logits.append(stepper.step(probe_ids(net, len(rows)).numpy()))
        return torch.cat([own.cpu() for own in logits])

    def compare(some: list[Job], otherwise: str) -> None:
        wanted = logits_of(Whole(plain, some))
        for own in runners:
            expect_equal(net, logits_of(Cached(own, some, 2)), wanted, otherwise)

    with paused(net.modules), plain.ready():
        wiring.attempt("padded cache", lambda: compare(jobs, "padding changes its logits"), needs=["padding"])
        if wiring.supports("padded cache"):
            wiring.problems["cache"] = ""
        else:
            wiring.attempt("cache", lambda: compare(jobs[:1], "its key-value cache changes its logits"))


def own_outputs(runner: Runner, jobs: Sequence[Job]) -> Tensor:
    """`outputs` by the model's own attention, each job alone. Long prompts go through the cache, in linear memory."""
    plain = runner.plain()
    is_long = len(_pieces(runner, np.zeros(1, int), max(len(job.ids) for job in jobs))) > 1
    if not (is_long and may_split(runner, jobs) and may_cache(runner, jobs)):
        return outputs(plain, jobs)
    sites = runner.wiring.sites.of("output")
    newest: dict[Site, Tensor] = {}

    def keep(site: Site, stream: Tensor, hook: object) -> None:
        newest[site] = stream[0, -1].clone()

    taps = [Tap(site.point, partial(keep, site)) for site in sites]
    by_job = []
    with plain.ready():
        for job in jobs:
            with closing(Cached(runner, [replace(job, ids=job.ids[: job.reads[0] + 1])], 0, taps)) as cached:
                cached.start()
            by_job.append(torch.stack([newest[site].cpu() for site in sites]))
    return torch.stack(by_job)
