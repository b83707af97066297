"""Letting the model reason on from each cut of a chain, and reading where that leads."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from ...engine.generation import Written
from ...engine.sampling import Sampling
from ...models.text.tokens import Encoded, FixedIds
from ...readout.metrics import Metric
from ...results.schema import Array, Variables, by_label, objects
from ...work.tasks import Task, Tick, ignore, share_of
from ..measuring import Round
from ..session import Session
from ..steering.generate import Decoder, text_evidence, write
from .cuts import Chain, cue_line
from .questions import Question

BY_ROLLOUT = ("prompt", "rollout")


@dataclass(frozen=True)
class Cut:
    """A place in a chain from which the model goes on.

    Attributes:
        question: Its opening holds all of the reasoning that the model did not write.
        before: The text ahead of that.
        ids: The tokens that the model wrote up to here.
    """

    question: Question
    step: int
    before: str
    ids: list[int]

    @classmethod
    def all_of(cls, question: Question, chain: Chain) -> list["Cut"]:
        """Those of a chain. They share the text before it, so that they differ by their sentences alone."""
        ends = [0, *(end for end, _ in chain.steps)]
        if chain.ids is not None:
            written = [list(chain.ids[: bisect_left(chain.edges, end)]) for end in ends]
            return [cls(question, step, question.rendered.text, ids) for step, ids in enumerate(written)]
        openings = [question.reasoning(chain, end) for end in ends]
        before = question.before(openings[:2][-1])
        return [cls(replace(question, opening=own), step, before, []) for step, own in enumerate(openings)]

    def followed_by(self, new: Sequence[int], is_closed: bool = True) -> Encoded:
        """Its tokens and then these, and the cue if it `is_closed`."""
        ids = [*self.ids, *new]
        text = self._text(ids)
        # No span ends among these tokens, so their inner edges need not be found.
        written = FixedIds(ids, [0, *[len(text) - 1] * (len(ids) - 1), len(text)]) if text else None
        return self.question.row(self.step, self.before, self.question.opening + text, written, {}, is_closed)

    def ahead_of_the_cue(self, new: list[int]) -> list[int]:
        """These new ids, up to any line that starts with the cue."""
        ids = self.ids + new
        line = cue_line(self._text(ids), self.question.cue, self.question.turn, self.question.opening)
        if line is None:
            return new
        n_kept = bisect_right(range(len(ids) + 1), line.start(), key=lambda end: len(self._text(ids[:end]))) - 1
        return ids[len(self.ids) : n_kept]

    def _text(self, ids: list[int]) -> str:
        return str(self.question.encoder.tokenizer.decode(ids))


def longest_rollouts(cuts: Sequence[Cut], most: int) -> list[Encoded]:
    """For each chain, a row as long as any that will be read. They decide the layout, and must fit the context."""
    last_cuts = {cut.question.prompt.id: cut for cut in cuts}.values()
    return [cut.followed_by([int(cut.followed_by([]).ids[-1])] * most) for cut in last_cuts]


@dataclass(frozen=True)
class Rollouts:
    """`n` continuations of every cut of a run.

    Attributes:
        writing: Has a row for each cut, which is still open.
        reading: Is ready for the longest rollout.
    """

    cuts: Sequence[Cut]
    writing: Session
    reading: Session
    sampling: Sampling
    n: int

    @property
    def most(self) -> int:
        """The limit of a rollout's tokens."""
        return self.writing.encoded[0].n_new

    def added_to(self, run: Task) -> Task:
        """The work of a run of these cuts, with their rollouts. A stored cut is checked by its first rollout too."""
        outline = run.outline
        rank = outline.frame["option_rank"].values

        def compute(rows: Array, tick: Tick) -> Variables:
            written = self._written(rows, self.n, self.sampling, share_of(tick, 1, self.n))
            checked = text_evidence(written[:: self.n], self.most)
            del checked["lead"]
            return run.compute(rows, ignore) | self._outcomes(rows, written, rank[rows]) | checked

        def evidence(rows: Array, tick: Tick) -> Variables:
            written = self._written(rows, 1, replace(self.sampling, rounding=self.writing.noise), ignore)
            return run.compute(rows, ignore) | text_evidence(written, self.most)

        n_rollouts = len(self.cuts) * self.n
        outline = replace(
            outline,
            cost=outline.cost + self.n * self.most,
            bytes_per_prompt=outline.bytes_per_prompt + 4 * (self.n + 1) * (self.most + rank.shape[1]),
            note=f"{len(self.cuts):,} cuts get {n_rollouts:,} rollouts: up to {n_rollouts * self.most:,} tokens.",
            unit="cuts",
        )
        return Task(outline, self.writing.in_rounds(compute, n_changes=self.n), evidence)

    def _written(self, rows: Array, n: int, sampling: Sampling, tick: Tick) -> list[Written]:
        starts = self.writing.rows(rows)
        cuts = {start.prompt.id: self.cuts[row] for start, row in zip(starts, rows, strict=True)}

        def is_answered(id: str | None, new: list[int]) -> bool:
            return cuts[id].question.is_answered(cuts[id].ids + new)

        samples = [range(n)] * len(rows)
        return write(self.writing, starts, [self.writing.plan], self.most, sampling, samples, is_answered, tick)

    def _outcomes(self, rows: Array, written: Sequence[Written], rank: Array) -> Variables:
        decoder = Decoder(self.writing)
        cuts = [self.cuts[row] for row in rows.repeat(self.n)]
        kept = [cut.ahead_of_the_cue(decoder.without_end(own.ids)) for cut, own in zip(cuts, written, strict=True)]
        shares = self._shares(list(map(Cut.followed_by, cuts, kept))).reshape(len(rows), self.n, -1)
        forced = self._shares([self.cuts[row].followed_by([]) for row in rows])
        is_unfinished = np.array([len(ids) == self.most for ids in kept])
        return {
            "rollout_text": (BY_ROLLOUT, objects(map(decoder.completion, kept)).reshape(len(rows), -1)),
            "rollout_share": ((*BY_ROLLOUT, "option"), by_label(shares, rank)),
            "forced_share": (("prompt", "option"), by_label(forced, rank)),
            "n_unfinished": (("prompt",), is_unfinished.reshape(len(rows), -1).sum(1)),
        }

    def _shares(self, closed: Sequence[Encoded]) -> Array:
        """Each option's share of the options' probability; for an open answer, its probability and the rest."""
        session = replace(self.reading, encoded=closed)
        metric = Metric.of("log_probability", session.prompts)
        rounds = session.rounds(np.arange(len(closed)))
        log_p = np.concatenate([Round.of(session, metric, rows).run()["terms"] for rows in rounds])
        if session.scorer.answers == "open":
            return np.c_[np.exp(log_p[:, 0]), -np.expm1(log_p[:, 0])]
        return np.asarray(softmax(np.nan_to_num(log_p, nan=-np.inf), 1))
