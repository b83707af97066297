"""Collecting the scores of prompts and of their variants, batch by batch."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle

import numpy as np

from ..engine.jobs import Effects, Variant
from ..engine.reading import Captured, Read, Reading
from ..engine.runner import Runner
from ..models.wiring.sites import Site
from ..results.schema import Array
from ..work.tasks import Tick
from .scorers import Part, Scoring

# A row among some prompts, and further effects on each of its passes, or on all alike.
Change = tuple[int, Sequence[Effects]]


def ignore(done: float) -> None:
    """A `Tick` that reports nothing."""


def merge_scores(whole: Array, rows: Sequence[int], part_scores: Array) -> None:
    """Enter the scores that parts have, since each choice of a prompt may come in another batch."""
    is_scored = ~np.isnan(part_scores)
    part, *others = np.nonzero(is_scored)
    whole[np.asarray(rows)[part], *others] = part_scores[is_scored]


def own_places(parts: Sequence[Part], captured: Captured) -> list[Array]:
    """Those of the members' reads that their parts ask for. Others may follow."""
    return [places[: len(part.job.reads)] for part, places in zip(parts, captured.places, strict=True)]


class ScoreSheet:
    """Scores at the outputs of consecutive blocks.

    Attributes:
        scores: Over (row, layer, option), in each prompt's own order.
    """

    def __init__(self, scorer: Scoring, parts: Sequence[Part], outputs: Sequence[Site], tick: Tick = ignore) -> None:
        """`tick` is told how many parts are done."""
        self.scorer = scorer
        self.parts = parts
        self.outputs = outputs
        self.tick = tick
        n_rows = max((part.row for part in parts), default=-1) + 1
        self.scores = np.full((n_rows, len(outputs), scorer.width), np.nan)

    @property
    def reading(self) -> Reading:
        """What fills the sheet."""
        return Reading({"output": Read(self.outputs)}, self.consume)

    def consume(self, captured: Captured) -> None:
        """Enter one batch."""
        parts = [self.parts[member] for member in captured.members]
        places = own_places(parts, captured)
        scores = self.scorer.score(parts, places, captured.stack("output"), self.outputs[0].layer)["score"]
        merge_scores(self.scores, [part.row for part in parts], scores.cpu().numpy())
        self.tick(len(parts))


def variants_of(parts: Sequence[Part], changes: Sequence[Change]) -> tuple[list[Variant], list[Part]]:
    """The variants of every pass of each changed prompt, and their parts, whose rows count the changes."""
    passes: dict[int, list[int]] = defaultdict(list)
    for index, part in enumerate(parts):
        passes[part.row].append(index)
    jobs = [part.job for part in parts]
    variants = []
    varied_parts = []
    for number, (row, effects) in enumerate(changes):
        for index, own in zip(passes[row], cycle(effects)):
            variants.append(Variant.of(jobs, index, own, key=own))
            varied_parts.append(Part(number, *parts[index][1:]))
    return variants, varied_parts


def share_of(tick: Tick, n_prompts: float, n_parts: int) -> Tick:
    """A `Tick` that takes parts, of which all together stand for so many prompts."""
    return lambda done: tick(done * n_prompts / max(1, n_parts))


def final_scores(
    runner: Runner, scorer: Scoring, parts: Sequence[Part], changes: Sequence[Change] = (), tick: Tick = ignore
) -> tuple[Array, Array]:
    """The last layer's scores of each prompt and of each change, over (…, option). `tick` takes shares of the work."""
    last_output = runner.wiring.sites.last_output
    variants, varied_parts = variants_of(parts, changes)
    tick = share_of(tick, 1, len(parts) + len(variants))
    before = ScoreSheet(scorer, parts, last_output, tick)
    after = ScoreSheet(scorer, varied_parts, last_output, tick)
    runner.run([part.job for part in parts], before.reading, variants, after.reading)
    return before.scores[:, 0], after.scores[:, 0]
