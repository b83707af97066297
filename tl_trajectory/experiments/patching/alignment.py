"""Which token of a source stands for which token of a prompt.

Each token gets a slot, and tokens with equal slots correspond.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from ...edits.positions import Position, positions_in
from ...errors import TrajectoryError, listing
from ...models.network import Network
from ...models.tokens import Encoded

Align = Literal["end", "spans"]
# For each position that can be patched, its slot.
Slots = dict[int, Hashable]


@dataclass(frozen=True)
class Alignment:
    """One rule for slots.

    Attributes:
        rule: ``"start"`` counts tokens, and ``"named"`` the user's `positions`; both need as many on each side.
    """

    net: Network
    rule: Align | Literal["start", "named"]
    positions: Position

    def slots(self, encoded: Encoded) -> Slots:
        """The slots of one prompt."""
        if self.rule == "named":
            named = positions_in(self.net, encoded, self.positions, with_answers=False)
            return {position: number for number, position in enumerate(named)}
        length = self.net.n_positions(len(encoded.ids))
        if self.rule == "spans" and not self.net.single_step:
            return _span_slots(encoded)
        return {position: position - length if self.rule == "end" else position for position in range(length)}

    def require_fit(self, encoded: Encoded, other: Encoded, role: str) -> None:
        """Refuse a source or a reference that this rule cannot align with a prompt."""
        name = encoded.prompt.name
        if self.rule == "spans":
            if not encoded.spans or encoded.spans.keys() != other.spans.keys():
                raise TrajectoryError(
                    f"{name} has the spans {listing(encoded.spans)}, and its {role} {listing(other.spans)}, so they "
                    'cannot be aligned by spans. Give both the same, or pass align="end".'
                )
        elif self.rule != "end":
            n_patched = len(self.slots(encoded))
            n_offered = len(self.slots(other))
            if n_patched != n_offered:
                raise TrajectoryError(
                    f"{name} has {n_patched} tokens to patch, but its {role} has {n_offered}. "
                    'Say how they correspond, with align="end" or align="spans".'
                )


def _span_slots(encoded: Encoded) -> Slots:
    """Tokens count from the end of their span, or of the gap between two spans."""
    slots: Slots = {}
    gap_start = 0
    spans = sorted(encoded.spans.items(), key=lambda item: item[1].start)
    for number, (name, tokens) in enumerate([*spans, ("", range(len(encoded.ids), len(encoded.ids)))]):
        slots |= {position: (number, position - tokens.start) for position in range(gap_start, tokens.start)}
        slots |= {position: (name, position - tokens.stop) for position in tokens}
        gap_start = max(gap_start, tokens.stop)
    return slots
