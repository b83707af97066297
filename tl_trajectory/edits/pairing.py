"""Pairing prompts with their sources, token by token. Every edit and sweep that overwrites goes through here."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple

from ..engine.jobs import Effects, Job
from ..engine.layouts.tree_paths import shared_length
from ..engine.recording import Recording, by_shape, width_of
from ..errors import TrajectoryError, listing, warn
from ..models.text.tokens import Encoded
from ..prompts.prompt import Prompt
from .plan import Plan, Scope
from .positions import Positions, Slots
from .sources import Mean, SourceRule, Zeros
from .units import Unit


class Alignment(NamedTuple):
    """The positions of one pass that are overwritten, and the rows of a recording that they get; zeros without one."""

    positions: list[int]
    rows: list[int]
    recording: Recording | None

    @classmethod
    def of(cls, slots: Slots, recording: Recording | None) -> "Alignment":
        """Those of the slots that the recording has."""
        if recording is None:
            return cls([at for at, _ in slots], [], None)
        matched = [(at, recording.row_of[slot]) for at, slot in slots if slot in recording.row_of]
        return cls([at for at, _ in matched], [row for _, row in matched], recording)

    def within(self, length: int) -> "Alignment":
        """Those of its positions that a pass of this length has."""
        n = bisect_left(self.positions, length)
        return Alignment(self.positions[:n], self.rows[:n], self.recording)

    def differing(self, encoded: Encoded, first_edited: int) -> "Alignment":
        """Without the tokens that a decoder computes just as in a lone source, since all up to them is the same."""
        if not (self.recording and self.recording.is_lone):
            return self
        job = self.recording.jobs[0]
        n_same = min(first_edited, shared_length(encoded.ids[:, None], job.ids[:, None]))
        pairs = zip(self.positions, self.rows, strict=True)
        n_alike = len(list(takewhile(lambda pair: pair[0] == job.reads[pair[1]] < n_same, pairs)))
        return Alignment(self.positions[n_alike:], self.rows[n_alike:], self.recording)

    def effects(self, units: Sequence[Unit]) -> Effects:
        """What overwrites these units. The recording must have been made."""
        if self.recording is None or not self.positions:
            return Effects(tuple(unit.patch(self.positions, None, key="zeros") for unit in units if self.positions))
        is_run = self.rows == list(range(self.rows[0], self.rows[-1] + 1))
        rows = slice(self.rows[0], self.rows[-1] + 1) if is_run else self.rows  # a slice copies nothing
        key = (self.recording, str(rows))
        return Effects(
            tuple(unit.patch(self.positions, self.recording.values(unit.sites, rows), key=key) for unit in units)
        )


@dataclass
class SourcePairing:
    """Pairs prompts with their sources at some positions, and says what must be recorded of those at some units.

    Attributes:
        edit: What asks for this, for messages.
        asks: Whether a source always takes its prompt's options and answer, and not only where its passes need them.
    """

    scope: Scope
    source: SourceRule
    positions: Positions
    units: Sequence[Unit]
    asks: bool = False
    edit: object = None

    def __post_init__(self) -> None:
        self.is_mean = isinstance(self.source, Mean)
        if self.positions.align == "pooled" and not self.is_mean:
            raise TrajectoryError('align="pooled" averages over tokens, so it is for a mean. Give reference prompts.')
        self.by_id = self.source.of(self.scope.prompts)
        self.sites = {site for unit in self.units for site in unit.sites}
        self.groups = by_shape(self.sites)
        self._shapes: dict[Recording | None, list[Encoded]] = {None: []}  # a source for each length and set of spans
        self._recordings: dict[Hashable, Recording] = {}
        self._held: set[Recording] = set()
        self._has_warned = False

    def recordings(self, target: Encoded, sources: Sequence[Prompt] | None = None) -> Sequence[Recording | None]:
        """One for all of a prompt's passes, or one for each where they need different values. None stands for zeros."""
        sources = self.by_id[target.prompt.origin] if sources is None else sources
        if not sources:
            return [None]
        answers = self._answers(target)
        asked = [_asking(sources[0], target.prompt)] if self.asks and not self.is_mean else sources
        keys = [(id(sources) if self.is_mean else asked[0], answer) for answer in answers or [None]]
        for number, key in enumerate(keys):
            if key not in self._recordings:
                prompts = [_asking(source, target.prompt) for source in sources] if answers else asked
                self._recordings[key] = self._recording(
                    [self.encode(prompt) for prompt in prompts], number if answers else None
                )
        return [self._recordings[key] for key in keys]

    def _answers(self, target: Encoded) -> list[Hashable]:
        """What sets each pass apart, where a source must be fed the same answer to stand for it."""
        net = self.scope.net
        prompt = target.prompt
        n_added = [len(answer.ids) - len(target.ids) for answer in target.continuations]
        if net.kind == "encoder":  # the whole text sees how many masks there are
            return [*n_added] if any(n_added) else []
        has_tokens = any(n_added) or any(answer.steps for answer in target.continuations)
        takes_answers = has_tokens and "all" in self.positions.names and not self.is_mean
        text_sees_answers = bool(net.single_step and prompt.ending) or not prompt.text
        texts = prompt.choices or prompt.options or [str(prompt.answer)]
        return [(text, prompt.ending, prompt.join) for text in texts] if takes_answers or text_sees_answers else []

    def encode(self, source: Prompt) -> Encoded:
        """A source's tokens."""
        known = self.scope.encoded_sources
        if source not in known:
            known[source] = self.scope.encoder.encode(source)
        return known[source]

    def scored(self, target: Encoded) -> Encoded:
        """A prompt's lone source, with its id, options and answer."""
        source = self.encode(_asking(self.by_id[target.prompt.origin][0], target.prompt))
        return replace(source, prompt=replace(source.prompt, id=target.prompt.id))

    def _recording(self, sources: Sequence[Encoded], number: int | None) -> Recording:
        """`number` is the answer whose pass is recorded; None for the text alone."""
        net = self.scope.net
        jobs = []
        all_slots = []
        for source in sources:
            slots = self.positions.offered(net, source)
            job = Job(source.ids, (), name=source.prompt.name)
            if number is not None:
                slots = self.positions.in_passes(net, source, slots, apart=True)[number]
                job = replace(job, ids=source.continuations[number].ids, steps=source.continuations[number].steps)
            jobs.append(replace(job, reads=[at for at, _ in slots] or [0]))
            all_slots.append(slots or [(0, None)])  # it lacks every name, and so offers what nothing asks for
        recording = Recording(jobs, self.groups, [[slot for _, slot in slots] for slots in all_slots])
        self._shapes[recording] = list({(len(source.ids), *source.spans): source for source in sources}.values())
        return recording

    def alignments(
        self, target: Encoded, slots: Slots, recordings: Sequence[Recording | None], positions: Positions | None = None
    ) -> list[Alignment]:
        """For each pass, or for all at once, what some slots of a prompt's text get. `positions` chose those."""
        passes = (positions or self.positions).in_passes(self.scope.net, target, slots, apart=len(recordings) > 1)
        return [Alignment.of(own, recordings[number % len(recordings)]) for number, own in enumerate(passes)]

    def whole_alignments(self, target: Encoded) -> list[Alignment]:
        """Those of all its positions, from the prompt's own source."""
        slots = self.positions.slots(self.scope.net, target)
        return self.alignments(target, slots, self.recordings(target))

    def held(self, target: Encoded) -> int:
        """How many numbers are held for this prompt's sake. A mean serves all prompts alike."""
        if self.is_mean or self.source == Zeros():
            return 0
        n_positions = sum(len(own.row_of) for own in self.recordings(target) if own)
        return n_positions * width_of(self.sites, len(target.ids))

    def needs(self, targets: Sequence[Encoded]) -> list[Recording]:
        """What must be recorded for these prompts. The values of all other sources are let go."""
        return self.only([recording for target in targets for recording in self.recordings(target)])

    def only(self, recordings: Sequence[Recording | None]) -> list[Recording]:
        """These recordings, once the values of all others are let go."""
        wanted = dict.fromkeys(recording for recording in recordings if recording)
        for stale in self._held - wanted.keys():
            stale.stacks = ()
        self._held = set(wanted)
        return list(wanted)

    def check(self, targets: Sequence[Encoded]) -> None:
        """Refuse prompts that their sources do not fit, and tell once of tokens that stay as they are."""
        net = self.scope.net
        has_pattern = self.units[0].sites[0].component == "pattern" and not net.single_step
        is_for_any_token = self.is_mean and ("all" not in self.positions.names or self.positions.align == "pooled")
        writes_at_new_tokens = targets[0].n_new and self.positions.goes_on and self.source != Zeros()
        if writes_at_new_tokens and (has_pattern or not is_for_any_token):
            raise TrajectoryError(
                f"{self.edit} has no meaning for new tokens, since its source has no counterpart for them. Name a "
                "span or an index as its position=. Zeros go on, and so does a mean at the decision or with "
                'align="pooled".'
            )
        partly = []
        for target in targets:
            slots = self.positions.slots(net, target)
            recordings = self.recordings(target)
            for source in self._shapes[recordings[0]]:
                self.positions.require_fit(net, target, source, self.is_mean)
                if has_pattern and len(source.ids) != len(target.ids):
                    raise TrajectoryError(
                        f"{target.prompt.name} and its source differ in length, so no pattern fits both."
                    )
            if slots and not Alignment.of(slots, recordings[0]).positions:
                raise TrajectoryError(
                    f"No token of {target.prompt.name} that is to be patched has a counterpart in its source."
                )
            wanted = self.positions.in_passes(net, target, slots, apart=len(recordings) > 1)
            filled = self.alignments(target, slots, recordings)
            if sum(len(alignment.positions) for alignment in filled) < sum(map(len, wanted)):
                partly.append(target.prompt.id)
        if partly and not self._has_warned:
            self._has_warned = True
            has_answers = "all" in self.positions.names and self.is_mean and targets[0].continuations
            which = "tokens, such as those of the answers, with" if has_answers else "tokens with"
            warn(f"In {len(partly)} prompt(s), {which} no counterpart in the source stay unpatched: {listing(partly)}.")

    def plan(self, effects_of: Callable[[Alignment], Effects]) -> Plan:
        """That of an edit which writes the sources in some way."""

        def maker(target: Encoded) -> list[Effects]:
            return list(map(effects_of, self.whole_alignments(target)))

        return Plan(sources=(self,), makers=(maker,))


def _asking(source: Prompt, prompt: Prompt) -> Prompt:
    """The source's text with the prompt's options and answer."""
    if not source.text and prompt.answer_kind != "whole":
        raise TrajectoryError(f"The source of {prompt.name} has no text.")
    asked = ("options", "answer", "choices", "ending", "first_token", "is_compact", "join")
    return replace(source, **{name: getattr(prompt, name) for name in asked})
