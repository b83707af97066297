"""The core of every experiment: run some prompts, run them again under changes, and subtract."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import xarray as xr

from ..analysis.decisions.contest import Contest, answer_places, final_margin
from ..edits.plan import Plan, effects_of
from ..engine.jobs import Effects, Job, Variant
from ..engine.reading import NOTHING, Reading
from ..engine.recording import Recording, record, run_recordings
from ..engine.selfcheck import rounding_step
from ..models.text.tokens import Encoded
from ..readout.metrics import BoundMetric, Loss, Metric, Objective
from ..readout.scorers import Part
from ..readout.sheets import Reader, Readings, Sheet
from ..results.kind import Kind
from ..results.schema import Array, Variables, over, spaced
from ..stats.intervals import mean_spread
from ..work.tasks import Each, Outline, Task, Tick, ignore, share_of
from .frames import frame_of
from .session import Session

BYTES_A_CHANGE = 40  # about, in a result
# For the rounding floor:
MOST_PROMPTS = 64  # on which rounding is measured
# Where it is far below any effect, a few prompts are enough, with a wide allowance.
FEWEST_PROMPTS = 2
ALLOWANCE = 10


class Change(NamedTuple):
    """Something that is done to one prompt of a round.

    Attributes:
        effects: For each of the prompt's passes, or for all alike. They add to those of the session's edits.
        text: Other tokens that take the prompt's place. `effects` are then all that is done to them.
    """

    row: int
    effects: Sequence[Effects]
    text: Encoded | None = None


@dataclass(frozen=True)
class Measured:
    """What some changes did.

    Attributes:
        before: Each prompt's metric.
        after: The metric under each change.
        shift: After − before. It is exactly 0 for a change that does nothing.
        rows: Each change's prompt.
        own, changed: All that was read of each prompt, and under each change.
        is_open: Whether the two scores are those of an open answer and its competitor.
    """

    before: Array
    after: Array
    shift: Array
    rows: Array
    own: Readings
    changed: Readings
    is_open: bool

    @property
    def flipped(self) -> Array:
        """Whether each change alters the model's choice, as in `compare`. It needs `BoundMetric.read_token`."""
        return np.asarray(self._choices(self.changed) != self._choices(self.own)[self.rows])

    def by_prompt(self, dim: str, **by_change: Array) -> Variables:
        """Values of the changes over (prompt, `dim`), where every prompt has as many."""
        return over(("prompt", dim), **{name: own.reshape(len(self.before), -1) for name, own in by_change.items()})

    def _choices(self, readings: Readings) -> Array:
        """An option's place, or else a number below 0 for each token."""
        scores = readings["score"]
        is_token = scores[:, 0] <= scores[:, 1] if self.is_open else np.isnan(scores[:, 0])
        return np.where(is_token, -1 - readings.get("token", np.nan), choices_in(scores))


def choices_in(scores: Array) -> Array:
    """The leading option of each row."""
    return Contest.in_own_order(scores[:, None], np.full(len(scores), -1)).choice


@dataclass
class Round:
    """Some prompts of a session whose sources are held at once, and a metric.

    Attributes:
        parts: The prompts' own passes.
        own: What was read of those when they first ran.
    """

    session: Session
    metric: BoundMetric
    parts: list[Part]
    own: Readings | None = None

    @classmethod
    def of(cls, session: Session, metric: Metric, rows: Iterable[int]) -> "Round":
        """These prompts under the session's edits. The KL first runs them unedited."""
        rows = list(rows)
        given = [session.scope.encoder.encode(session.prompts[row]) for row in rows if metric.name == "kl"]
        parts = session.parts(given, Plan())
        jobs = [replace(part.job, reads=part.job.reads[:1]) for part in parts]
        recorded = zip(parts, record(session.runner, jobs, [session.scope.wiring.sites.last_output]), strict=True)
        unedited = {(part.encoded.prompt.id, part.number): stream[0] for part, (stream,) in recorded}
        bound = BoundMetric(metric, session.scorer, session.net.n_layers - 1, session.given, unedited)
        return cls(session, bound, session.parts(session.rows(rows)))

    def only(self, rows: Array) -> "Round":
        """Some of its prompts, counted anew. They must have run."""
        assert self.own is not None
        parts = [self.parts[index]._replace(row=new) for new, row in enumerate(rows) for index in self.passes[row]]
        return replace(self, parts=parts, own={name: values[rows] for name, values in self.own.items()})

    @cached_property
    def encoded(self) -> list[Encoded]:
        return [part.encoded for part in self.parts if part.number == 0]

    @cached_property
    def jobs(self) -> list[Job]:
        return [part.job for part in self.parts]

    @cached_property
    def passes(self) -> dict[int, list[int]]:
        """For each prompt, the indices of its parts."""
        by_row = defaultdict(list)
        for index, part in enumerate(self.parts):
            by_row[part.row].append(index)
        return by_row

    @cached_property
    def targets(self) -> Array:
        """The option that each prompt follows: its answer, or else its own choice."""
        answers = answer_places([own.prompt for own in self.encoded])
        return answers if (answers >= 0).all() else np.where(answers >= 0, answers, choices_in(self.run()["score"]))

    @property
    def before(self) -> Array:
        """Each prompt's metric."""
        return self.values(self.run())

    def values(self, readings: Readings) -> Array:
        """The metric, from what was read of one text for each prompt."""
        return self.metric.values(readings["terms"], self.targets)

    def margins(self, readings: Readings) -> Array:
        """Likewise the margin."""
        return final_margin(readings["score"], self.targets)

    def read(self, parts: Sequence[Part], recordings: Iterable[Recording] = ()) -> Readings:
        """Run any passes as they are. They share their batches with the recordings that are still to be made."""
        sheet = Sheet([self.metric.read], parts)
        reading = sheet.reading(self.session.scope.wiring.sites)
        run_recordings(self.session.runner, recordings, [part.job for part in parts], reading)
        return sheet.columns

    def run(self, recordings: Sequence[Recording] = ()) -> Readings:
        """What is read of the prompts' own passes, which run only once. The recordings are made too."""
        if self.own is None:
            self.own = self.read(self.parts, recordings)
        run_recordings(self.session.runner, recordings)
        return self.own

    def changes_by(self, plans: Sequence[Plan]) -> list[Change]:
        """Those that each of these plans makes, for each prompt in turn. This records their sources."""
        session = self.session
        in_place = iter(effects_of([plan for plan in plans if not plan.rewriters], self.encoded, session.runner))
        by_plan = []
        for plan in plans:
            texts: Sequence[Encoded | None] = [None] * len(self.encoded)
            if plan.rewriters:
                texts = rewritten = [session.scope.encoder.encode(plan.rewrite(own.prompt)) for own in self.encoded]
            effects = (session.plan + plan).effects(rewritten, session.runner) if plan.rewriters else next(in_place)
            by_plan.append(list(map(Change, range(len(texts)), effects, texts)))
        return [change for of_prompt in zip(*by_plan, strict=True) for change in of_prompt]

    def measure(
        self, changes: Iterable[Change], tick: Tick = ignore, readers: Sequence[Reader] = (), also: Reading = NOTHING
    ) -> Measured:
        """Run the prompts and the changes. `tick` is told how many changes are done.

        `readers` give further values of both, and `also` reads more of the prompts' own passes.
        """
        rows: list[int] = []
        is_idle: list[bool] = []
        pieces: list[Readings] = []
        for some in in_batches(changes, 2 * self.session.runner.budget.variants):
            rows += [change.row for change in some]
            is_idle += [change.text is None and not any(change.effects) for change in some]
            own, piece = self._run_changes(some, tick, [self.metric.read, *readers], also)
            pieces.append(piece)
        changed = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
        self.own = self.own or own
        before = self.values(own)
        after = self.metric.values(changed["terms"], self.targets[rows])
        shift = np.where(is_idle, 0, after - before[rows])
        return Measured(before, after, shift, np.array(rows, int), own, changed, self.session.scorer.answers == "open")

    def _run_changes(
        self, changes: Sequence[Change], tick: Tick, readers: Sequence[Reader], also: Reading
    ) -> tuple[Readings, Readings]:
        """What is read of the prompts, and under these changes. Other texts run beside the prompts."""
        sites = self.session.scope.wiring.sites
        n_prompts = len(self.encoded)
        rewritten = {number: change.text for number, change in enumerate(changes) if change.text}
        other_parts = self.session.scorer.parts([*rewritten.values()], [changes[own].effects for own in rewritten])
        parts = [*self.parts, *(part._replace(row=n_prompts + part.row) for part in other_parts)]
        variants, varied_parts = self.variants(changes)
        tick = share_of(tick, len(changes), len(parts) + len(variants))
        of_texts = Sheet(readers, parts, tick)
        of_variants = Sheet(readers, varied_parts, tick)
        jobs = [part.job for part in parts]
        self.session.runner.run(jobs, of_texts.reading(sites) + also, variants, of_variants.reading(sites))
        changed = {}
        for name, values in of_texts.columns.items():
            changed[name] = np.full((len(changes), *values.shape[1:]), np.nan)
            changed[name][: of_variants.n_rows] = of_variants.columns.get(name, np.nan)
            changed[name][list(rewritten)] = values[n_prompts:]
        return {name: values[:n_prompts] for name, values in of_texts.columns.items()}, changed

    def variants(self, changes: Sequence[Change]) -> tuple[list[Variant], list[Part]]:
        """A variant of each pass for each change that keeps the text, and its part, whose row counts the changes."""
        variants = []
        parts = []
        for number, change in enumerate(changes):
            for index, effects in zip(() if change.text else self.passes[change.row], cycle(change.effects)):
                variants.append(Variant.of(self.jobs, index, effects, key=effects))
                parts.append(Part(number, *self.parts[index][1:]))
        return variants, parts

    def objective(self, changes: Sequence[Change], loss: Loss | None = None) -> tuple[list[Variant], Objective]:
        """The variants by which some changes are differentiated. Each needs tokens of its own, and so has no key."""
        variants, parts = self.variants(changes)
        held = self.measure(changes).changed["terms"] if len(variants) > len(changes) else None
        targets = self.targets[[change.row for change in changes]]
        return [replace(own, key=None) for own in variants], Objective(self.metric, parts, targets, held, loss)


def sweep_task(
    session: Session,
    metric: Metric,
    frame: xr.Dataset,
    plans: Sequence[Plan],
    variables_of: Callable[[Round, Measured], Variables],
    further_reader: Callable[[BoundMetric], Reader] | None = None,
    unit: str = "prompts",
) -> Task:
    """Work that tries each plan on its own on every prompt. A round's changes run over (prompt, plan)."""

    def compute(rows: Array, tick: Tick) -> Variables:
        prompts = Round.of(session, metric, rows)
        readers: list[Reader] = [prompts.metric.read_token]
        if further_reader:
            readers.append(further_reader(prompts.metric))
        measured = prompts.measure(prompts.changes_by(plans), share_of(tick, 1, len(plans)), readers)
        return variables_of(prompts, measured)

    outline = Outline(frame, session.order(), session.lengths() * len(plans), BYTES_A_CHANGE * len(plans), unit=unit)
    return Task(outline, session.in_rounds(compute, n_changes=len(plans)))


def in_batches(items: Iterable[Each], size: int) -> Iterator[list[Each]]:
    """Lists of so many items, of which there is at least one."""
    rest = iter(items)
    yield list(islice(rest, size))
    while some := list(islice(rest, size)):
        yield some


def measured_frame(session: Session, kind: Kind, metric: Metric, **settings: object) -> xr.Dataset:
    """The frame of a result of shifts, with their metric and its rounding floor."""
    frame = frame_of(session, kind.name, kind.variables, metric=metric.name, **settings)
    return frame.assign_attrs(rounding_floor=rounding_floor(session, metric))


def rounding_floor(session: Session, metric: Metric) -> float:
    """The size of the mean move plus two standard errors, when some prompts' inputs are moved by a rounding step.

    Where the noise is negligible, it stands for the floor of a margin or a log-probability, which it bounds.
    """
    wiring = session.scope.wiring
    is_precise = wiring.is_precise(session.net)
    if is_precise and metric.name in ("margin", "log_probability"):
        return session.noise
    rows = spaced(len(session.encoded), FEWEST_PROMPTS if is_precise else MOST_PROMPTS)
    steps = [rounding_step(session.net, wiring, len(own.ids)) for own in session.rows(rows)]
    changes = [Change(row, [step]) for row, step in enumerate(steps)]
    moves = Round.of(session, metric, rows).measure(changes).shift
    mean, spread = mean_spread(moves)
    error = abs(mean) if np.isnan(spread.error) else spread.error
    return float(np.nan_to_num(abs(mean) + 2 * error)) * (ALLOWANCE if is_precise else 1)
