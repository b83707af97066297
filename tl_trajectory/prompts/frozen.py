"""The read-only mappings that a prompt holds."""

from typing import Any, NoReturn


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
