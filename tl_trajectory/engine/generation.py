"""Writing texts: as many at once as the budget holds, each by random numbers of its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..errors import TrajectoryError
from ..models.loading.sizes import is_out_of_memory
from ..models.wiring.attention import rotary_limit
from ..results.schema import Array
from ..work.tasks import Tick
from .jobs import Job
from .layouts.rows import PATTERN_COPIES
from .layouts.tree_paths import sort_key
from .runner import Runner
from .sampling import Sampling
from .stepping import COPIES_OF_THE_STREAM, Cached, Whole, may_cache, may_split

COPIES_OF_THE_LOGITS = 6  # which choosing a token holds at once
FINISHED_SHARE = 1 / 8  # of the rows, at which those are dropped, since that copies the cache


@dataclass
class Written:
    """One text that followed a job.

    Attributes:
        ids: With the token that ended them, if any did.
        log_probability: Of those, without a temperature.
        top_log_probability: That of the likeliest first token.
        leads: For each of the ids, by how many logits it came ahead of the next best token.
    """

    ids: list[int] = field(default_factory=list)
    log_probability: float = 0
    top_log_probability: float = 0
    leads: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class _Text:
    """One that is being written, after the job with this index."""

    job: int
    name: str
    stream: np.random.Generator
    written: Written = field(default_factory=Written)


@dataclass(frozen=True)
class Writer:
    """Continues jobs. The texts of a job share one pass over it.

    Attributes:
        is_done: Takes a job's index and a text's new ids.
        seeds: For each job, one for each of its texts, so that a text depends on no other.
    """

    runner: Runner
    most: int
    is_done: Callable[[int, list[int]], bool]
    sampling: Sampling
    seeds: Sequence[Sequence[int]]

    def write(self, jobs: Sequence[Job], tick: Tick) -> list[Written]:
        """The texts of each job in turn. `tick` is told how many are done."""
        is_cached = may_cache(self.runner, jobs)
        texts: list[_Text] = []
        most_rows = self.runner.most
        with self.runner.ready():
            for waiting in self._of_similar_length(jobs, is_cached):
                n_fitting = self._n_fitting([jobs[index] for index in waiting], is_cached)
                while waiting:
                    n_rows = min(most_rows, n_fitting)
                    n_texts = np.cumsum([len(self.seeds[index]) for index in waiting[:n_rows]])
                    members = waiting[: max(1, int((n_texts <= n_rows).sum()))]
                    some = [jobs[index] for index in members]
                    try:
                        stepper = Cached(self.runner, some, self.most) if is_cached else Whole(self.runner, some)
                        texts += self._batch(stepper, members, n_rows, tick)
                    except (RuntimeError, MemoryError) as error:
                        most_rows = self._fewer_rows(min(n_rows, int(n_texts[len(members) - 1])), some[0], error)
                        continue
                    del waiting[: len(members)]
        return [text.written for text in sorted(texts, key=lambda text: text.job)]

    def _fewer_rows(self, n_rows: int, job: Job, error: BaseException) -> int:
        """After memory has run out. A single row is fed in smaller pieces. Any other error is raised again."""
        if not is_out_of_memory(error):
            raise error
        if n_rows > 1:
            return n_rows // 2
        if self.runner.tokens == 1:
            raise TrajectoryError(f"Memory ran out on {job.name} alone. Write fewer tokens.") from error
        self.runner.tokens //= 2
        return 1

    def _of_similar_length(self, jobs: Sequence[Job], is_cached: bool) -> Iterator[list[int]]:
        """The jobs that may share a batch, with those side by side that begin alike."""
        runner = self.runner
        may_pad = not is_cached or (runner.may_pad and runner.wiring.supports("padded cache"))
        padded_up_to = rotary_limit(runner.net) - self.most if is_cached else np.inf
        lengths = np.array([len(job.ids) for job in jobs])
        shortest = lengths.min()
        while shortest < np.inf:
            longest = max(shortest, min(2 * shortest + self.most, padded_up_to)) if may_pad else shortest
            members = np.flatnonzero((shortest <= lengths) & (lengths <= longest))
            yield sorted(members.tolist(), key=lambda index: sort_key(jobs[index].ids))
            shortest = min(lengths[lengths > longest], default=np.inf)

    def _n_fitting(self, jobs: Sequence[Job], is_cached: bool) -> int:
        """How many rows of these jobs' length the budget holds, with their keys, values and logits."""
        budget = self.runner.budget
        config = self.runner.net.model.cfg
        longest = max(len(job.ids) for job in jobs)
        held = COPIES_OF_THE_LOGITS * config.d_vocab_out
        if is_cached:
            n_key_heads = config.n_key_value_heads or config.n_heads
            held += 2 * config.n_layers * n_key_heads * config.d_head * (longest + self.most)
        if is_cached and not may_split(self.runner, jobs):
            held += longest * (PATTERN_COPIES * config.n_heads * longest + COPIES_OF_THE_STREAM * config.d_model)
        return max(1, min(budget.tokens, budget.numbers // int(held)))

    def _batch(self, stepper: Whole, members: list[int], n_rows: int, tick: Tick) -> list[_Text]:
        """One pass over these jobs, and then their texts, at most `n_rows` at a time."""
        texts = [
            _Text(index, job.name, np.random.default_rng([self.sampling.seed, seed]))
            for index, job in zip(members, stepper.jobs, strict=True)
            for seed in self.seeds[index]
        ]
        sources = np.repeat(np.arange(len(members)), [len(self.seeds[index]) for index in members])
        with closing(stepper):
            logits = stepper.start()
            for first in range(0, len(texts), n_rows):
                some = slice(first, first + n_rows)
                own = stepper.fork() if some.stop < len(texts) else stepper
                own.select(sources[some])
                self._continue(own, logits[torch.as_tensor(sources[some], device=logits.device)], texts[some], tick)
        return texts

    def _continue(self, stepper: Whole, logits: Tensor, texts: list[_Text], tick: Tick) -> None:
        """Write these texts to their ends, from their first logits."""
        is_open = np.ones(len(texts), bool)
        for n_left in reversed(range(self.most)):
            n_open = is_open.sum()
            tokens = self._add_tokens(logits, texts, is_open)
            tick((n_open + n_left * (n_open - is_open.sum())) / self.most)
            if not (n_left and is_open.any()):
                return
            if (~is_open).mean() >= FINISHED_SHARE:
                rows = np.flatnonzero(is_open)
                stepper.select(rows)
                texts = [texts[row] for row in rows]
                tokens = tokens[rows]
                is_open = is_open[rows]
            logits = stepper.step(tokens)

    def _add_tokens(self, logits: Tensor, texts: list[_Text], is_open: Array) -> Array:
        """Choose each row's token, add it to the open texts, and close those that it ends. A step waits only here."""
        log_p = logits.float().log_softmax(-1)
        chosen, leads = self.sampling.choose(log_p, [text.stream for text in texts])
        own = log_p.gather(1, chosen[:, None])[:, 0]
        outcomes = torch.stack([chosen.float(), own, leads, log_p.amax(-1)], 1).tolist()
        for row in np.flatnonzero(is_open):
            token, log_probability, lead, top = outcomes[row]
            text = texts[row]
            written = text.written
            if math.isnan(log_probability):
                step = len(written.ids)
                raise TrajectoryError(f"{text.name} has NaN logits at new token {step}. Check the edits and the dtype.")
            if not written.ids:
                written.top_log_probability = top
            written.ids.append(int(token))
            written.leads.append(lead)
            written.log_probability += log_probability
            is_open[row] = not self.is_done(text.job, written.ids)
        return np.array([token for token, *_ in outcomes], int)
