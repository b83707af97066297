"""From what a user calls a position to the positions of the traced stack."""

import re
from collections.abc import Iterable, Sequence
from typing import Literal

from ..errors import TrajectoryError, is_integer, refuse_mapping
from ..models.network import Network
from ..models.tokens import Encoded

OnePosition = Literal["decision", "all"] | str | int
Position = OnePosition | Sequence[OnePosition]
TOKEN_OF_SPAN = re.compile(r"(.+)\[(-?\d+)\]")


def as_position(position: Position) -> Position:
    """The argument, checked and in a form that can be hashed."""
    refuse_mapping("position", position, "one position or a list of them")
    if isinstance(position, str) or is_integer(position):
        return position
    several = tuple(position) if isinstance(position, Iterable) else ()
    if not several or not all(isinstance(one, str) or is_integer(one) for one in several):
        raise TrajectoryError(
            f'position={position!r} must be "decision", "all", a token index, a span such as "subject", '
            'a token of one such as "subject[-1]", or a list of those.'
        )
    return tuple(one if isinstance(one, str) else int(one) for one in several)


def positions_in(net: Network, encoded: Encoded, position: Position, *, with_answers: bool = True) -> Sequence[int]:
    """Ascending positions. With `with_answers`, ``"all"`` takes in the tokens of whole answers too."""
    if isinstance(position, Sequence) and not isinstance(position, str):
        return sorted({at for one in position for at in positions_in(net, encoded, one, with_answers=with_answers)})
    if position == "decision":
        return range(encoded.position, encoded.position + 1)
    if position == "all":
        if net.single_step:
            return range(1 + max((len(answer.steps) for answer in encoded.continuations if with_answers), default=0))
        return range(len(encoded.longest)) if with_answers else _unmoved(net, encoded, range(len(encoded.ids)))
    if net.single_step:
        raise TrajectoryError(
            f'The decoder runs one step, so it has no position {position!r}. Edit it at "decision", '
            'or pass stack="encoder".'
        )
    return _reachable(net, encoded, _named(encoded, position), position)


def _named(encoded: Encoded, position: str | int) -> range:
    if not isinstance(position, str):
        return _one_of(range(len(encoded.ids)), position, encoded, position)
    match = TOKEN_OF_SPAN.fullmatch(position)
    if match is None or position in encoded.prompt.spans:
        return encoded.span(position)
    return _one_of(encoded.span(match[1]), int(match[2]), encoded, position)


def _one_of(tokens: range, index: int, encoded: Encoded, position: Position) -> range:
    if not -len(tokens) <= index < len(tokens):
        raise TrajectoryError(
            f"position={position!r} is out of range: {encoded.prompt.name} has {len(tokens)} tokens there."
        )
    return range(tokens[index], tokens[index] + 1)


def removable(net: Network, encoded: Encoded, name: str) -> range:
    """The tokens of a span that may be deleted or masked."""
    tokens = encoded.span(name)
    if not net.single_step and encoded.position in tokens:
        raise TrajectoryError(f"{encoded.prompt.name}: span {name!r} holds the decision position, so it must stay.")
    return _reachable(net, encoded, tokens, name)


def _reachable(net: Network, encoded: Encoded, tokens: range, position: Position) -> range:
    if net.causal and tokens.start > encoded.position:
        raise TrajectoryError(
            f"{encoded.prompt.name}: {position!r} lies after the decision position, so an edit there does nothing."
        )
    return _unmoved(net, encoded, tokens)


def _unmoved(net: Network, encoded: Encoded, tokens: range) -> range:
    if net.kind == "encoder" and len(encoded.longest) > len(encoded.ids) and tokens[-1] > encoded.position:
        raise TrajectoryError(
            f"{encoded.prompt.name} has an answer of several tokens, whose masks move the text after them. "
            "So only positions up to its mask can be edited."
        )
    return tokens
