"""Pairing prompts with their sources, token by token. Every edit and sweep that overwrites goes through here."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, takewhile
from typing import NamedTuple

from ..engine.jobs import Action, Effects, Job, Subspace
from ..engine.layouts.tree_paths import shared_length
from ..engine.recording import Recording, by_shape, width_of
from ..errors import TrajectoryError, listing, warn
from ..models.text.tokens import Encoded
from ..models.wiring.graph import working_dtype
from ..models.wiring.sites import Site
from ..prompts.prompt import Prompt
from ..results.schema import resolve_layers
from .plan import Plan, Scope
from .positions import Positions, Slots
from .source_model import SourceModel
from .sources import HERE, Given, Mean, Own, SourceRule, Zeros
from .units import Unit

ANY = "any token"  # the slot of a source that is written at every patched token


class Alignment(NamedTuple):
    """The positions of one pass that are overwritten, and the rows of a recording that they get; zeros without one.

    Attributes:
        along: The subspace to which the writing is confined.
    """

    positions: list[int]
    rows: list[int]
    recording: Recording | None
    along: Subspace | None = None

    @classmethod
    def of(cls, slots: Slots, recording: Recording | None, along: Subspace | None = None) -> "Alignment":
        """Those of the slots that the recording has."""
        if recording is None:
            return cls([at for at, _ in slots], [], None, along)
        if ANY in recording.row_of:
            return cls([at for at, _ in slots], [0] * len(slots), recording, along)
        matched = [(at, recording.row_of[slot]) for at, slot in slots if slot in recording.row_of]
        return cls([at for at, _ in matched], [row for _, row in matched], recording, along)

    def within(self, length: int) -> "Alignment":
        """Those of its positions that a pass of this length has."""
        n = bisect_left(self.positions, length)
        return self._replace(positions=self.positions[:n], rows=self.rows[:n])

    def differing(self, encoded: Encoded, first_edited: int) -> "Alignment":
        """Without the tokens that a decoder computes just as in a lone source, since all up to them is the same."""
        if not (self.recording and self.recording.is_lone) or self.recording.read_at:
            return self
        job = self.recording.jobs[0]
        n_same = min(first_edited, shared_length(encoded.ids[:, None], job.ids[:, None]))
        pairs = zip(self.positions, self.rows, strict=True)
        n_alike = len(list(takewhile(lambda pair: pair[0] == job.reads[pair[1]] < n_same, pairs)))
        return self._replace(positions=self.positions[n_alike:], rows=self.rows[n_alike:])

    def effects(self, units: Sequence[Unit]) -> Effects:
        """What overwrites these units. The recording must have been made."""
        action: Action | Subspace = self.along or "write"
        if self.recording is None or not self.positions:
            return Effects(tuple(unit.patch(self.positions, None, action, "zeros") for unit in units if self.positions))
        is_run = len(set(self.rows)) == 1 or self.rows == list(range(self.rows[0], self.rows[-1] + 1))
        rows = slice(self.rows[0], self.rows[-1] + 1) if is_run else self.rows  # a slice copies nothing
        key = (self.recording, str(rows))
        patches = [unit.patch(self.positions, self.recording.values(unit.sites, rows), action, key) for unit in units]
        return Effects(tuple(patches))


@dataclass
class SourcePairing:
    """Pairs prompts with their sources at some positions, and says what must be recorded of those at some units.

    Attributes:
        edit: What asks for this, for messages.
        along: The subspace to which the writing is confined.
        asks: Whether a source always takes its prompt's options and answer, and not only where its passes need them.
    """

    scope: Scope
    source: SourceRule
    positions: Positions
    units: Sequence[Unit]
    asks: bool = False
    edit: object = None
    along: Subspace | None = None

    def __post_init__(self) -> None:
        self.is_mean = isinstance(self.source, Mean)
        if self.positions.align == "pooled" and not self.is_mean:
            raise TrajectoryError('align="pooled" averages over tokens, so it is for a mean. Give reference prompts.')
        self.by_id = self.source.of(self.scope.prompts)
        self.sites = {site for unit in self.units for site in unit.sites}
        self.groups = by_shape(self.sites, self.scope.net.block_devices)
        self._shapes: dict[Recording | None, list[Encoded]] = {}  # a source for each length and set of spans
        self._recordings: dict[Hashable, Recording] = {}
        self._held: set[Recording] = set()
        self._has_warned = False
        place = self.source.place
        is_alike_anywhere = isinstance(self.source, Given) or place.position is not None
        if is_alike_anywhere and (self.groups[0][0].component == "pattern" or self.positions.align == "pooled"):
            raise TrajectoryError(
                'A pattern, and a mean under align="pooled", are read where they are written. Give source prompts '
                "without a position= of their own."
            )
        self.read = self.positions if place.position is None else Positions(place.position)
        if place.model is not None and place.model not in self.scope.source_models:
            self.scope.source_models[place.model] = SourceModel(place.model, self.scope.encoder)
        self.model = None if place.model is None else self.scope.source_models[place.model]
        self._read_at = {} if place == HERE else {site: self._site_read_for(site) for site in self.sites}
        self._given = []
        if isinstance(self.source, Given):
            net = self.scope.net
            self._given = [self.source.at(group, net.n_layers).to(working_dtype(net)) for group in self.groups]

    def _site_read_for(self, site: Site) -> Site:
        layer = self.source.place.layer
        if layer is None and self.model is None:
            return site
        if site.component == "features":
            raise TrajectoryError("A dictionary belongs to one block of one model. Leave out layer= and model=.")
        owner = self.model or self.scope
        if self.model and layer is None:
            depths = (owner.net.n_layers, self.scope.net.n_layers)
            self.model.require_same("depth", *depths, "Say which block is read, with layer=.")
        owner.wiring.require("stream edits" if site.component in ("input", "output") else "branch edits", owner.net)
        read = owner.wiring.sites.at(
            site.component, *resolve_layers(site.layer if layer is None else layer, owner.net.n_layers)
        )
        if read.shape != site.shape:
            raise TrajectoryError(
                f"Block {read.layer} of {owner.net.name} has {site.component} of the shape {read.shape}, which do not "
                f"fit the {site.shape} of block {site.layer} of {self.scope.net.name}. Patch another component."
            )
        return read

    def recordings(self, target: Encoded, sources: Sequence[Prompt] | None = None) -> Sequence[Recording | None]:
        """One for all of a prompt's passes, or one for each where they need different values. None stands for zeros."""
        if isinstance(self.source, Given):
            row = self.source.row_of(target.prompt)
            if row not in self._recordings:
                self._recordings[row] = Recording([], self.groups, [[ANY]], given=[own[row] for own in self._given])
            return [self._recordings[row]]
        sources = self._sources_of(target) if sources is None else sources
        if not sources:
            return [None]
        answers = self._answers(target)
        asked = [_asking(sources[0], target.prompt)] if self.asks and not self.is_mean else sources
        written = None if self.read is self.positions else self.positions.in_order(self.scope.net, target)
        keys = [(id(sources) if self.is_mean else asked[0], answer, written) for answer in answers or [None]]
        for number, key in enumerate(keys):
            if key not in self._recordings:
                prompts = [_asking(source, target.prompt) for source in sources] if answers else asked
                self._recordings[key] = self._recording(
                    [self.encode(prompt) for prompt in prompts], number if answers else None, written
                )
        return [self._recordings[key] for key in keys]

    def _sources_of(self, target: Encoded) -> Sequence[Prompt]:
        if isinstance(self.source, Own) and target.prompt.origin != target.prompt.id:  # a row must not see its future
            self.scope.encoded_sources[target.prompt] = target
            return [target.prompt]
        return self.by_id[target.prompt.origin]

    def _answers(self, target: Encoded) -> list[Hashable]:
        """What sets each pass apart, where a source must be fed the same answer to stand for it."""
        net = self.scope.net
        prompt = target.prompt
        n_added = [len(answer.ids) - len(target.ids) for answer in target.continuations]
        if net.kind == "encoder":  # the whole text sees how many masks there are
            return [*n_added] if any(n_added) else []
        has_tokens = any(n_added) or any(answer.steps for answer in target.continuations)
        takes_answers = has_tokens and "all" in self.read.names and not self.is_mean
        text_sees_answers = bool(net.single_step and prompt.ending) or not prompt.text
        texts = prompt.choices or prompt.options or [str(prompt.answer)]
        return [(text, prompt.ending, prompt.join) for text in texts] if takes_answers or text_sees_answers else []

    def encode(self, source: Prompt) -> Encoded:
        known = self.scope.encoded_sources
        if source not in known:
            known[source] = self.scope.encoder.encode(source)
        if self.model:
            self.model.require_fit(known[source])
        return known[source]

    def scored(self, target: Encoded) -> Encoded:
        """A prompt's lone source, with its id, options and answer."""
        source = self.encode(_asking(self._sources_of(target)[0], target.prompt))
        return replace(source, prompt=replace(source.prompt, id=target.prompt.id))

    def _recording(
        self, sources: Sequence[Encoded], number: int | None, written: Sequence[Hashable] | None
    ) -> Recording:
        """`number` is the answer whose pass is recorded, if any. A source's own position goes to `written` slots."""
        net = self.scope.net
        jobs = []
        all_slots = []
        for source in sources:
            slots = self.read.offered(net, source)
            if written is not None:
                slots = self._renamed(slots, written)
            job = Job(source.ids, (), name=source.prompt.name)
            if number is not None:
                slots = self.read.in_passes(net, source, slots, apart=True)[number]
                job = replace(job, ids=source.continuations[number].ids, steps=source.continuations[number].steps)
            jobs.append(replace(job, reads=[at for at, _ in slots] or [0]))
            all_slots.append(slots or [(0, None)])  # it lacks every name, and so offers what nothing asks for
        names = [[slot for _, slot in slots] for slots in all_slots]
        if len({ANY in own for own in names}) > 1:
            raise TrajectoryError(
                f"Some references have one token at {self.read.given!r}, and others several. Name one."
            )
        groups = by_shape(set(self._read_at.values())) or self.groups
        recording = Recording(jobs, groups, names, read_at=self._read_at, model=self.model)
        if self.read is self.positions:
            self._shapes[recording] = list({(len(source.ids), *source.spans): source for source in sources}.values())
        return recording

    def _renamed(self, slots: Slots, written: Sequence[Hashable]) -> Slots:
        """The tokens at a source's own position, with the slots to which they go."""
        if len(slots) == 1 and "all" not in self.read.names:
            return [(slots[0][0], ANY)]
        if len(slots) != len(written) or self.positions.is_lenient:
            raise TrajectoryError(
                f"The source has {len(slots)} tokens at {self.read.given!r}, to write at {self.positions.given!r}. "
                'Name one token, as in "subject[-1]", or as many as are patched. A list in over= takes one.'
            )
        return [(at, slot) for (at, _), slot in zip(slots, written, strict=True)]

    def alignments(
        self, target: Encoded, slots: Slots, recordings: Sequence[Recording | None], positions: Positions | None = None
    ) -> list[Alignment]:
        """For each pass, or for all at once, what some slots of a prompt's text get. `positions` chose those."""
        passes = (positions or self.positions).in_passes(self.scope.net, target, slots, apart=len(recordings) > 1)
        return [Alignment.of(own, recording, self.along) for own, recording in zip(passes, cycle(recordings))]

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
        is_recorded = not isinstance(self.source, Zeros | Given)
        writes_at_new_tokens = targets[0].n_new and self.positions.goes_on and is_recorded
        if writes_at_new_tokens and (has_pattern or not is_for_any_token):
            raise TrajectoryError(
                f"{self.edit} has no meaning for new tokens, since its source has no counterpart for them. Name a "
                "span or an index as its position=. Zeros and arrays go on, and so does a mean at the decision or with "
                'align="pooled".'
            )
        partly = []
        for target in targets:
            slots = self.positions.slots(net, target)
            recordings = self.recordings(target)
            for source in self._shapes.get(recordings[0], ()):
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
