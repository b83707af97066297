"""Where a map's values come from: prompts, the mean over a reference set, or zeros."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ...edits.sources import REFERENCES_AT_ONCE, Sources, source_finder, source_job
from ...engine.jobs import NO_EFFECTS
from ...engine.reading import Captured, Reading
from ...engine.recording import SiteGroup, record, recording
from ...errors import TrajectoryError, listing, warn
from ...models.sites import Site
from ...models.tokens import Encoded
from ...prompts.prompt import Prompt
from ...readout.sheets import ScoreSheet
from ...results.schema import Array
from ..session import Session
from .alignment import Alignment

ABSENT = -1
# For each site, what is written at each of a prompt's positions; None for zeros.
Values = dict[Site, Tensor] | None


@dataclass(frozen=True)
class Pair:
    """A prompt, and how its source lies against it.

    Attributes:
        source_rows: For each position, the source's row of values, or `ABSENT`.
        n_alike: How many leading tokens are the source's own, so that a patch there changes nothing.
    """

    encoded: Encoded
    source_rows: Array
    source: Encoded | None = None
    n_alike: int = 0


def _source_rows(alignment: Alignment, encoded: Encoded, row_of: dict[Hashable, int]) -> Array:
    source_rows = np.full(alignment.net.n_positions(len(encoded.ids)), ABSENT)
    for position, slot in alignment.slots(encoded).items():
        source_rows[position] = row_of.get(slot, ABSENT)
    return source_rows


def _by_site(groups: Sequence[SiteGroup], stacks: Sequence[Tensor], source_rows: Array) -> Values:
    values: dict[Site, Tensor] = {}
    for group, stack in zip(groups, stacks, strict=True):
        values.update(zip(group, stack[:, source_rows.clip(0)], strict=True))
    return values


class Zeros:
    """The base of all sources, which writes zeros.

    Attributes:
        pairs: One for each of the session's prompts.
    """

    def __init__(self, session: Session) -> None:
        self.session = session
        self.pairs = []
        for encoded in session.encoded:
            length = session.net.n_positions(len(encoded.ids))
            self.pairs.append(Pair(encoded, np.arange(length)))

    def record(self, pairs: Sequence[Pair], groups: Sequence[SiteGroup]) -> tuple[list[Values], Array | None]:
        """Each pair's values, and the sources' final scores on their prompts' options, if they are prompts."""
        return [None] * len(pairs), None

    def lengths(self, pair: Pair) -> set[int]:
        """The numbers of tokens of the prompts that a pair's values come from."""
        return {len(pair.source.ids)} if pair.source else set()


class Mean(Zeros):
    """The mean, in each slot, over the reference prompts that have that slot."""

    def __init__(self, session: Session, reference: Sequence[Prompt], alignment: Alignment) -> None:
        self.session = session
        self.alignment = alignment
        self.reference = [session.scene.encoder.encode(prompt) for prompt in reference]
        for encoded in self.reference:
            alignment.require_fit(session.encoded[0], encoded, "reference")
        for encoded in session.encoded:
            alignment.require_fit(encoded, self.reference[0], "reference")
        slots = dict.fromkeys(slot for encoded in self.reference for slot in alignment.slots(encoded).values())
        self.row_of = {slot: row for row, slot in enumerate(slots)}
        self.pairs = [Pair(encoded, _source_rows(alignment, encoded, self.row_of)) for encoded in session.encoded]
        self.means: list[Tensor] = []

    def record(self, pairs: Sequence[Pair], groups: Sequence[SiteGroup]) -> tuple[list[Values], Array | None]:
        self.means = self.means or self._means(groups)
        return [_by_site(groups, self.means, pair.source_rows) for pair in pairs], None

    def lengths(self, pair: Pair) -> set[int]:
        return {len(encoded.ids) for encoded in self.reference}

    def _means(self, groups: Sequence[SiteGroup]) -> list[Tensor]:
        totals: list[Tensor] = []
        counts = torch.zeros(len(self.row_of), device="cpu")
        for start in range(0, len(self.reference), REFERENCES_AT_ONCE):
            some = self.reference[start : start + REFERENCES_AT_ONCE]
            all_slots = [self.alignment.slots(encoded) for encoded in some]
            jobs = [source_job(encoded, list(slots)) for encoded, slots in zip(some, all_slots, strict=True)]
            for slots, stacks in zip(all_slots, record(self.session.runner, jobs, groups), strict=True):
                rows = [self.row_of[slot] for slot in slots.values()]
                if not totals:
                    shapes = [(len(stack), len(counts), *stack.shape[2:]) for stack in stacks]
                    totals = [torch.zeros(shape, dtype=torch.float64, device="cpu") for shape in shapes]
                counts[rows] += 1
                for total, stack in zip(totals, stacks, strict=True):
                    total[:, rows] += stack
        return [(total / counts.view(-1, *[1] * (total.ndim - 2))).to(self.session.net.dtype) for total in totals]


class Prompted(Zeros):
    """Each prompt's own source, which runs without the edits."""

    def __init__(self, session: Session, sources: Sources, alignment: Alignment) -> None:
        self.session = session
        source_of = source_finder(sources, session.scene.ids, "patch_sweep")
        encode = cache(session.scene.encoder.encode)
        self.pairs = []
        equal = []
        for encoded in session.encoded:
            source = encode(_asking_the_same(source_of(encoded.prompt.id), encoded.prompt))
            alignment.require_fit(encoded, source, "source")
            source_rows = _source_rows(alignment, encoded, {slot: at for at, slot in alignment.slots(source).items()})
            self.pairs.append(Pair(encoded, source_rows, source, self._n_alike(encoded, source, source_rows)))
            if np.array_equal(source.ids, encoded.ids):
                equal.append(encoded.prompt.id)
        if equal and not session.edits:
            warn(f"{len(equal)} source(s) equal their prompts, so patching them changes nothing: {listing(equal)}.")

    def _n_alike(self, encoded: Encoded, source: Encoded, source_rows: Array) -> int:
        if not self.session.net.causal or self.session.user_hooks:
            return 0
        length = min(len(encoded.ids), len(source.ids))
        is_in_place = (source_rows[:length] == np.arange(length)) | (source_rows[:length] == ABSENT)
        return int(np.cumprod(is_in_place & (encoded.ids[:length] == source.ids[:length])).sum())

    def record(self, pairs: Sequence[Pair], groups: Sequence[SiteGroup]) -> tuple[list[Values], Array | None]:
        session = self.session
        sources = [pair.source for pair in pairs if pair.source]
        parts = session.scorer.parts(sources, [NO_EFFECTS] * len(sources))
        sheet = ScoreSheet(session.scorer, parts, session.scene.wiring.sites.last_output)
        # A source's first pass is also read at every position that its prompt takes values from.
        n_extra = [0 if part.number else int(pairs[part.row].source_rows.max()) + 1 for part in parts]
        jobs = [replace(part.job, reads=[*part.job.reads, *range(n)]) for part, n in zip(parts, n_extra, strict=True)]
        recorded: dict[int, list[Tensor]] = {}
        recorder = recording(groups, [len(sources[part.row].ids) for part in parts], recorded)

        def consume(captured: Captured) -> None:
            n_own = [len(parts[member].job.reads) for member in captured.members]
            by_member = list(zip(captured.places, n_own, strict=True))
            sheet.consume(replace(captured, places=[places[:n] for places, n in by_member]))
            recorder.consume(replace(captured, places=[places[n:] for places, n in by_member]))

        session.runner.run(jobs, Reading({**sheet.reading.reads, **recorder.reads}, consume))
        firsts = [recorded[index] for index, part in enumerate(parts) if part.number == 0]
        values = [_by_site(groups, stacks, pair.source_rows) for pair, stacks in zip(pairs, firsts, strict=True)]
        return values, sheet.scores[:, 0]


def _asking_the_same(source: Prompt, prompt: Prompt) -> Prompt:
    """The source's text with the prompt's options and answer."""
    if not source.text and prompt.answer_kind != "whole":
        raise TrajectoryError(f"The source of {prompt.name} has no text.")
    asked = ("options", "answer", "choices", "ending", "first_token", "join")
    answers = {name: getattr(prompt, name) for name in asked}
    return replace(source, **answers)
