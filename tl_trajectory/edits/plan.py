"""Edits, resolved against one model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle

from ..engine.jobs import NO_EFFECTS, Effects, Patch
from ..engine.runner import Runner
from ..errors import TrajectoryError, listing
from ..models.network import Network
from ..models.text.tokens import Encoded, Encoder
from ..models.wiring.capabilities import Wiring
from ..prompts.prompt import Prompt
from .positions import Positions, Slots

# Gives each prompt's effects: one for each of its passes, or one for all. It may run the model on sources.
Maker = Callable[[Sequence[Encoded], Runner], list[list[Effects]]]


@dataclass(frozen=True)
class Scene:
    """What an edit is resolved against.

    Attributes:
        prompts: Those that will be edited, in order, as the user gave them.
    """

    net: Network
    wiring: Wiring
    encoder: Encoder
    prompts: Sequence[Prompt]


@dataclass(frozen=True)
class Plan:
    """What some edits do. Plans add up, in the order in which they act.

    Attributes:
        rewriters: Changes of the text.
        validators: Each raises for some prompts now what its maker would raise later.
        skipped: The blocks that pass their input on.
        inside: For each edit that acts inside blocks, how it prints and those blocks.
        edits_stream: Whether anything but the branches may write to the stream.
        needs_plain: Why the fast layouts cannot serve, if they cannot.
        needs_rows: Likewise for the prefix tree alone.
    """

    rewriters: tuple[Callable[[Prompt], Prompt], ...] = ()
    validators: tuple[Callable[[Sequence[Encoded]], object], ...] = ()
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
        for validator in self.validators:
            validator(encoded)

    def effects(self, encoded: Sequence[Encoded], runner: Runner) -> list[list[Effects]]:
        """All that is done to each of these prompts: to each of its passes, or to all alike."""
        totals = [[Effects(skipped=self.skipped) if self.skipped else NO_EFFECTS]] * len(encoded)
        for maker in self.makers:
            totals = list(map(_added, totals, maker(encoded, runner)))
        return totals


def _added(earlier: list[Effects], later: list[Effects]) -> list[Effects]:
    passes = range(max(len(earlier), len(later)))
    return [first + second for _, first, second in zip(passes, cycle(earlier), cycle(later))]


def for_each(effects_on: Callable[[Encoded], list[Effects]]) -> Plan:
    """The plan of an edit that needs no source."""

    def maker(batch: Sequence[Encoded], runner: Runner | None = None) -> list[list[Effects]]:
        return list(map(effects_on, batch))

    return Plan(validators=(maker,), makers=(maker,))


def at_positions(scene: Scene, positions: Positions, patch: Callable[[Encoded, Slots], Patch]) -> Plan:
    """The plan of an edit that makes one patch of each pass at some positions."""

    def effects_on(encoded: Encoded) -> list[Effects]:
        passes = positions.in_passes(scene.net, encoded, positions.slots(scene.net, encoded))
        return [Effects((patch(encoded, slots),)) if slots else NO_EFFECTS for slots in passes]

    return for_each(effects_on)
