"""Edits resolved against one model, and what they ask of each pass."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import TrajectoryError, is_integer, listing
from ..models.hooks import Tap, stop, storing
from ..models.network import Network
from ..models.tokens import Encoded, Encoder
from ..models.wiring import Wiring
from ..prompts.prompt import Prompt
from .patches import Patch, Placed, patch_taps, skip_taps

Position = int | str


@dataclass(frozen=True, slots=True)
class Job:
    """One pass of one prompt: its tokens, its patches, and the positions hidden from attention."""

    encoded: Encoded
    patches: tuple[Patch, ...] = ()
    hidden: tuple[int, ...] = ()


@dataclass
class Plan:
    """Edits, resolved against one model. Each edit adds its part in `Edit.join`.

    Attributes:
        ids: The ids of the prompts that will be edited, in order.
        skipped: The blocks that pass their input on.
        whole_rows: Hooks that see whole rows, each with its edit's slot.
        inside: For each edit that acts inside blocks, those blocks.
        edits_stream: Whether anything but attention and MLPs may write to the stream.
        needs_plain: Why the fast layouts cannot serve, if they cannot.
        sees_unread: Whether a function of the user's sees positions other than the decision position.
        checks: Run after each batch.
    """

    net: Network
    wiring: Wiring
    encoder: Encoder
    ids: Sequence[str] = ()
    skipped: set[int] = field(default_factory=set)
    rewriters: list[Callable[[Prompt], Prompt]] = field(default_factory=list)
    patchers: list[Callable[[Sequence[Encoded]], list[Patch]]] = field(default_factory=list)
    validators: list[Callable[[Encoded], object]] = field(default_factory=list)
    masked: list[str] = field(default_factory=list)
    whole_rows: list[tuple[int, Tap]] = field(default_factory=list)
    inside: list[tuple[object, Iterable[int]]] = field(default_factory=list)
    edits_stream: bool = False
    needs_plain: str = ""
    sees_unread: bool = False
    checks: list[Callable[[], None]] = field(default_factory=list)

    def add(self, edits: Iterable[Any]) -> None:
        """Resolve edits, and refuse any that another would keep from acting."""
        for slot, edit in enumerate(edits):
            edit.join(self, slot)
        for edit, layers in self.inside:
            if idle := sorted(self.skipped.intersection(layers)):
                raise TrajectoryError(f"{edit!r} would never fire in block {listing(idle)}, which is skipped.")

    def rewrite(self, prompt: Prompt) -> Prompt:
        """The prompt after the edits that change its text."""
        for rewriter in self.rewriters:
            prompt = rewriter(prompt)
        return prompt

    def validate(self, encoded: Encoded) -> None:
        """Raise now what `jobs` would raise later."""
        self.hidden(encoded, self.masked)
        for validator in self.validators:
            validator(encoded)

    def jobs(self, encoded: Sequence[Encoded]) -> list[Job]:
        """The passes of these prompts; this runs the model on any sources."""
        patches = [patcher(encoded) for patcher in self.patchers]
        return [Job(e, tuple(part[i] for part in patches), self.hidden(e, self.masked)) for i, e in enumerate(encoded)]

    def hidden(self, encoded: Encoded, names: Iterable[str]) -> tuple[int, ...]:
        """The positions that masking these spans hides."""
        return tuple(sorted({position for name in names for position in self.removable(encoded, name)}))

    def removable(self, encoded: Encoded, name: str) -> range:
        """The tokens of a span that may be deleted or masked."""
        tokens = encoded.span(name)
        if not self.net.single_step and encoded.position in tokens:
            raise TrajectoryError(f"{encoded.prompt.name}: span {name!r} holds the decision position, so it must stay.")
        return self._reachable(encoded, tokens, name)

    def positions(self, encoded: Encoded, position: Position) -> range:
        """The positions of the traced stack that ``"decision"``, ``"all"``, a span or an index means."""
        if position == "decision" or (position == "all" and self.net.single_step):
            return range(encoded.position, encoded.position + 1)
        if self.net.single_step:
            raise TrajectoryError(
                f'The decoder runs one step, so it has no position {position!r}. Edit it at "decision", '
                'or pass stack="encoder".'
            )
        n = len(encoded.ids)
        if isinstance(position, str):
            return range(n) if position == "all" else self._reachable(encoded, encoded.span(position), position)
        if not (is_integer(position) and -n <= position < n):
            raise TrajectoryError(f"position={position!r} is out of range: {encoded.prompt.name} has {n} tokens.")
        return self._reachable(encoded, range(position % n, position % n + 1), position)

    def _reachable(self, encoded: Encoded, tokens: range, position: Position) -> range:
        if self.net.causal and tokens.start > encoded.position:
            raise TrajectoryError(
                f"{encoded.prompt.name}: {position!r} lies after the decision position, so an edit there does nothing."
            )
        return tokens

    def record(
        self, encoded: Sequence[Encoded], suffix: str, layers: Sequence[int], position: Position
    ) -> list[Tensor]:
        """Each prompt's unedited activations at one site, over (layer, position, ...), on the CPU."""
        net, found = self.net, []
        for item in encoded:
            store: dict[int, Tensor] = {}
            taps = [Tap(net.hook(layer, suffix), storing(store, layer)) for layer in layers]
            ids = torch.as_tensor(item.ids, dtype=torch.long, device=net.device)[None]
            net.forward(ids, [*taps, Tap(taps[-1].name, stop)])
            where = self.positions(item, position)
            found.append(torch.stack([store[layer][0, where.start : where.stop].cpu() for layer in layers]))
        return found

    def taps(self, placed: Sequence[Placed], skipped: Iterable[int]) -> list[Tap]:
        """The hooks of one batch, in the order of the edits; skipping comes last so that it sees edited inputs."""
        slots = {item[0].slot for item in placed}
        patches = [(slot, tap) for slot in slots for tap in patch_taps([p for p in placed if p[0].slot == slot])]
        ordered = sorted([*patches, *self.whole_rows], key=lambda pair: pair[0])
        return [*(tap for _, tap in ordered), *skip_taps(self.net, self.wiring, skipped)]


def place(patches: Iterable[Patch], row: int, offset: int = 0) -> list[Placed]:
    """Where a prompt's patches lie when it has a row of its own that starts at column `offset`."""
    return [
        (patch, np.arange(len(patch.positions)), np.full(len(patch.positions), row), np.array(patch.positions) + offset)
        for patch in patches
    ]
