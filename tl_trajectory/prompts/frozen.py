"""The read-only collections that a prompt holds."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

WordSet = tuple[str | int, ...]  # words and token ids
Options = Sequence[str] | Mapping[str, Iterable[str | int]]


class FrozenDict(dict[str, Any]):
    """A read-only dictionary that, unlike a mapping proxy, can be sent to a worker."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("A Prompt is frozen. Make a changed copy with dataclasses.replace.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (dict(self),), vars(self)


class Spans(FrozenDict):
    """Spans that remember the text in which they were placed."""

    text: str | None = None


class SetNames(tuple[str, ...]):
    """The names of options that are sets. They carry the members, so a prompt that is given them has the same sets."""

    sets: tuple[WordSet, ...]

    @classmethod
    def of(cls, names: Iterable[str], sets: Iterable[WordSet]) -> "SetNames":
        named = cls(names)
        named.sets = tuple(sets)
        return named
