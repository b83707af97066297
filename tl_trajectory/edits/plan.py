"""Edits, resolved against one model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, product
from typing import TYPE_CHECKING

from ..engine.jobs import NO_EFFECTS, Effects, Patch
from ..engine.recording import run_recordings
from ..engine.runner import Runner
from ..errors import TrajectoryError, listing
from ..models.loading.load_model import ModelOrName
from ..models.network import Network
from ..models.text.tokens import Encoded, Encoder
from ..models.wiring.capabilities import Wiring
from ..prompts.prompt import Prompt
from .positions import Positions, Slots
from .source_model import SourceModel

if TYPE_CHECKING:
    from .pairing import SourcePairing

# Gives a prompt's effects, once its sources are recorded: one for each of its passes, or one for all.
Maker = Callable[[Encoded], list[Effects]]


@dataclass(frozen=True)
class Scope:
    """What an edit is resolved against.

    Attributes:
        prompts: Those that will be edited, in order, as the user gave them.
        encoded_sources: Edits share these tokens, and so the passes over them.
        source_models: Likewise the other models that sources name.
    """

    net: Network
    wiring: Wiring
    encoder: Encoder
    prompts: Sequence[Prompt]
    encoded_sources: dict[Prompt, Encoded] = field(default_factory=dict)
    source_models: dict[ModelOrName, SourceModel] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """What some edits do. Plans add up, in the order in which they act.

    Attributes:
        rewriters: Changes of the text.
        validators: Each raises for a prompt now what its maker would raise later.
        skipped: The blocks that pass their input on.
        inside: For each edit that acts inside blocks, how it prints and those blocks.
        edits_stream: Whether anything but the branches may write to the stream.
        needs_plain: Why the fast layouts cannot serve, if they cannot.
        needs_rows: Likewise for the prefix tree alone.
    """

    rewriters: tuple[Callable[[Prompt], Prompt], ...] = ()
    validators: tuple[Callable[[Encoded], object], ...] = ()
    sources: tuple["SourcePairing", ...] = ()
    makers: tuple[Maker, ...] = ()
    skipped: frozenset[int] = frozenset()
    inside: tuple[tuple[object, Sequence[int]], ...] = ()
    edits_stream: bool = False
    needs_plain: str = ""
    needs_rows: str = ""

    def __add__(self, other: "Plan") -> "Plan":
        both = Plan(
            self.rewriters + other.rewriters,
            self.validators + other.validators,
            self.sources + other.sources,
            self.makers + other.makers,
            self.skipped | other.skipped,
            self.inside + other.inside,
            self.edits_stream or other.edits_stream,
            self.needs_plain or other.needs_plain,
            self.needs_rows or other.needs_rows,
        )
        both.require_running(both)
        return both

    def require_running(self, other: "Plan") -> None:
        """Refuse edits that act inside a block which this plan skips."""
        for edit, layers in other.inside:
            if idle := sorted(self.skipped.intersection(layers)):
                raise TrajectoryError(f"{edit} would never fire in block {listing(idle)}, which is skipped.")

    def rewrite(self, prompt: Prompt) -> Prompt:
        """The prompt after the edits that change its text."""
        for rewriter in self.rewriters:
            prompt = rewriter(prompt)
        return prompt

    def validate(self, encoded: Sequence[Encoded]) -> None:
        """Refuse prompts that an edit does not fit."""
        for validator, own in product(self.validators, encoded):
            validator(own)
        for source in self.sources:
            source.check(encoded)

    def held(self, encoded: Encoded) -> int:
        """How many numbers of sources are held for this prompt's sake."""
        return sum(source.held(encoded) for source in self.sources)

    def effects(self, encoded: Sequence[Encoded], runner: Runner) -> list[list[Effects]]:
        """All that is done to each of these prompts: to each of its passes, or to all alike."""
        return effects_of([self], encoded, runner)[0]


def effects_of(plans: Sequence[Plan], encoded: Sequence[Encoded], runner: Runner) -> list[list[list[Effects]]]:
    """The effects of each plan on each prompt. All their sources are recorded in the same passes."""
    sources = [source for plan in plans for source in plan.sources]
    for source in sources:
        source.check(encoded)
    run_recordings(runner, [recording for source in sources for recording in source.needs(encoded)])
    by_plan = []
    for plan in plans:
        totals = [[Effects(skipped=plan.skipped) if plan.skipped else NO_EFFECTS]] * len(encoded)
        for maker in plan.makers:
            totals = list(map(_added, totals, map(maker, encoded)))
        by_plan.append(totals)
    return by_plan


def _added(earlier: list[Effects], later: list[Effects]) -> list[Effects]:
    passes = range(max(len(earlier), len(later)))
    return [first + second for _, first, second in zip(passes, cycle(earlier), cycle(later))]


def for_each(maker: Maker) -> Plan:
    """The plan of an edit that needs no source."""
    return Plan(validators=(maker,), makers=(maker,))


def at_positions(scope: Scope, positions: Positions, patch: Callable[[Encoded, Slots], Patch]) -> Plan:
    """The plan of an edit that makes one patch of each pass at some positions."""

    def effects_on(encoded: Encoded) -> list[Effects]:
        passes = positions.in_passes(scope.net, encoded, positions.slots(scope.net, encoded))
        return [Effects((patch(encoded, slots),)) if slots else NO_EFFECTS for slots in passes]

    return for_each(effects_on)
