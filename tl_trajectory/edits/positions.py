"""Where in the text an edit or a cell acts, and which token of a source stands for which of a prompt.

Each token gets a slot from the name by which it was chosen, and tokens with equal slots correspond.
"""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

from ..errors import TrajectoryError, check_choice, is_integer, listing, refuse_mapping
from ..models.network import Network
from ..models.text.tokens import Encoded

Name = str | int
Position = Name | Sequence[Name]
Align = Literal["end", "spans", "pooled"]
Slots = list[tuple[int, Hashable]]  # positions, each with its slot

PART_OF_SPAN = re.compile(r"(?P<span>.+)\[(?:(?P<index>-?\d+)|(?P<start>-?\d+)?:(?P<stop>-?\d+)?)\]")
ANSWER = "a token of the answer"
POOL = "any token but the first"


def as_position(position: Position, argument: str = "position") -> Position:
    """The argument, checked and in a form that can be hashed."""
    refuse_mapping(argument, position, "one position or a list of them")
    if isinstance(position, str) or is_integer(position):
        return position
    several = tuple(position) if isinstance(position, Iterable) else ()
    if not several or not all(isinstance(one, str) or is_integer(one) for one in several):
        raise TrajectoryError(
            f'{argument}={position!r} must be "decision", "all", a token index, a span such as "subject", '
            'a part of one such as "subject[-1]" or "subject[1:-1]", or a list of those.'
        )
    return tuple(one if isinstance(one, str) else int(one) for one in several)


@dataclass(frozen=True)
class Positions:
    """Named positions, and the rule by which they correspond.

    Attributes:
        align: By default each name pairs with itself, from its last token; ``"all"`` from its first.
        is_lenient: Whether a prompt may lack a name, and its source have another number of tokens there.
    """

    given: Position
    align: Align | None = None
    is_lenient: bool = False

    def __post_init__(self) -> None:
        check_choice("align", self.align, (*get_args(Align), None))

    @cached_property
    def names(self) -> Sequence[Name]:
        return self.given if isinstance(self.given, tuple | list) else (self.given,)

    def slots(self, net: Network, encoded: Encoded) -> Slots:
        """Those of a prompt's text, in order. A token that two names choose belongs to the first."""
        return sorted(dict(reversed(self._named(net, encoded))).items())

    def in_order(self, net: Network, encoded: Encoded) -> tuple[Hashable, ...]:
        """Its slots alone, in the order in which they are named."""
        chosen = set(self.slots(net, encoded))
        return tuple(slot for at, slot in dict.fromkeys(self._named(net, encoded)) if (at, slot) in chosen)

    def offered(self, net: Network, source: Encoded) -> Slots:
        """Those of a source's text."""
        is_by_name = self.align in (None, "pooled")
        return self._named(net, source) if is_by_name else list(enumerate(self._aligned(net, source)))

    def in_passes(self, net: Network, encoded: Encoded, slots: Slots, apart: bool = False) -> list[Slots]:
        """Slots of the text as they lie in each answer's pass, and under ``"all"`` those of the answer's own tokens.

        Where one list can serve every pass, there is only that, unless they are wanted `apart`.
        """
        if encoded.n_new:
            return [slots + self._new_slots(net, encoded, slots)]
        all_added = [_answer_tokens(net, encoded, number) for number in range(len(encoded.continuations))]
        if not (apart or (net.kind == "encoder" and any(all_added))):
            all_added = [max(all_added, key=len)] if any(all_added) else []
        passes = []
        for added in all_added:
            before = [(at, slot) for at, slot in slots if at < added.start]
            after = [(at + len(added), slot) for at, slot in slots if at >= added.start]
            answer: Slots = [(at, POOL if self.align == "pooled" else (ANSWER, at - added.start)) for at in added]
            passes.append(before + answer + after if "all" in self.names else before + after)
        return passes or [slots]

    @property
    def goes_on(self) -> bool:
        """Whether an edit here also acts on generated tokens."""
        return "all" in self.names or "decision" in self.names

    def _new_slots(self, net: Network, encoded: Encoded, slots: Slots) -> Slots:
        """Each generated token is a decision, and so gets what that does."""
        first = net.n_positions(len(encoded.ids))
        slot = POOL if self.align == "pooled" else dict(slots).get(encoded.position)
        return [(at, slot) for at in range(first, first + encoded.n_new - 1) if self.goes_on]

    def require_fit(self, net: Network, encoded: Encoded, source: Encoded, is_mean: bool) -> None:
        """Refuse a source, or a reference of a mean, whose tokens this rule cannot pair with a prompt's."""
        role = "reference" if is_mean else "source"
        if self.align == "spans" and not (encoded.spans and encoded.spans.keys() == source.spans.keys()):
            raise TrajectoryError(
                f"{encoded.prompt.name} has the spans {listing(encoded.spans)}, and its {role} "
                f'{listing(source.spans)}, so they cannot be aligned by spans. Give both the same, or pass align="end".'
            )
        for name in () if self.align else self.names:
            if name != "all" and (is_mean or self.is_lenient):
                continue
            n_patched = len(tokens_of(net, encoded, name))
            n_offered = len(tokens_of(net, source, name))
            is_prefix = name == "all" and encoded.whole_spans is not None and n_patched < n_offered
            if n_patched != n_offered and not is_prefix:
                rules = 'align="end", align="spans" or align="pooled"' if is_mean else 'align="end" or align="spans"'
                raise TrajectoryError(
                    f"At {name!r}, {encoded.prompt.name} has {n_patched} tokens to patch, but its {role} has "
                    f"{n_offered}. They must have as many, unless {rules} says how they correspond."
                )

    def _named(self, net: Network, encoded: Encoded) -> Slots:
        slots: Slots = []
        for name in self.names:
            try:
                tokens = tokens_of(net, encoded, name)
            except TrajectoryError:
                if self.is_lenient:
                    continue
                raise
            origin = 0 if name == "all" else tokens.stop
            slots += [(at, (name, at - origin)) for at in tokens if at < len(encoded.ids)]
        if self.align is None:
            return slots
        aligned = self._aligned(net, encoded)
        return [(at, aligned[at]) for at, _ in slots]

    def _aligned(self, net: Network, encoded: Encoded) -> Sequence[Hashable]:
        """Every token's slot under `align`."""
        length = net.n_positions(len(encoded.ids))
        if self.align == "pooled":  # the first token's activations are far larger than the others'
            return [0, *[POOL] * (length - 1)]
        return range(-length, 0) if self.align == "end" or net.single_step else _span_slots(encoded)


def _span_slots(encoded: Encoded) -> list[Hashable]:
    """Tokens count from the end of their span, or of the gap between two spans."""
    slots: dict[int, Hashable] = {}
    gap_start = 0
    length = len(encoded.ids)
    spans = sorted(encoded.spans.items(), key=lambda item: item[1].start)
    for number, (name, tokens) in enumerate([*spans, ("", range(length, length))]):
        slots |= {at: (number, at - tokens.start) for at in range(gap_start, tokens.start)}
        slots |= {at: (name, at - tokens.stop) for at in tokens}
        gap_start = max(gap_start, tokens.stop)
    return [slots[at] for at in range(length)]


def _answer_tokens(net: Network, encoded: Encoded, number: int) -> range:
    """The positions that an answer adds to its pass."""
    answer = encoded.continuations[number]
    if net.single_step:
        return range(1, 1 + len(answer.steps))
    start = encoded.position + 1 if net.kind == "encoder" else len(encoded.ids)
    return range(start, start + len(answer.ids) - len(encoded.ids))


def tokens_of(net: Network, encoded: Encoded, name: Name) -> range:
    """The positions of the traced stack that one name stands for. A row of a longer text may not reach them."""
    if name == "decision":
        return range(encoded.position, encoded.position + 1)
    if name == "all":
        return range(net.n_positions(len(encoded.ids)))
    if net.single_step:
        raise TrajectoryError(
            f'The decoder runs one step, so it has no position {name!r}. Edit it at "decision", '
            'or pass stack="encoder".'
        )
    return tokens_in_text(net, encoded, name)


def tokens_in_text(net: Network, encoded: Encoded, name: Name) -> range:
    """The tokens of an index, a span or a part of one."""
    is_row = encoded.whole_spans is not None
    span, index, part = name, None, slice(None)
    if not isinstance(name, str):
        index = int(name)
    elif name not in encoded.prompt.spans and (match := PART_OF_SPAN.fullmatch(name)):
        span = match["span"]
        index, *ends = (int(text) if text else None for text in match.group("index", "start", "stop"))
        part = slice(*ends)
    if not isinstance(span, str):
        whole = range(len(encoded.ids))
    else:
        whole = encoded.whole_spans[span] if encoded.whole_spans and span in encoded.whole_spans else encoded.span(span)
    tokens = whole[part if index is None else slice(index, index + 1 or None)]
    if not (tokens or is_row):
        raise TrajectoryError(
            f"position={name!r} is out of range: {encoded.prompt.name} has {len(whole)} tokens there."
        )
    if net.causal and tokens.start > encoded.position and not is_row:
        raise TrajectoryError(
            f"{encoded.prompt.name}: {name!r} lies after the decision position, so an edit there does nothing."
        )
    return tokens
