"""A prompt's paired text, which follows changes of its wording, and serves as its source in a patch."""

from os.path import commonprefix
from typing import TYPE_CHECKING, Self

from ..errors import TrajectoryError

if TYPE_CHECKING:
    from .prompt import Prompt


class Paired(str):
    """A paired text that knows its prompt's own text, so that it is not used once that has changed without it."""

    own: str

    @classmethod
    def of(cls, text: str, own: str) -> Self:
        paired = cls(text)
        paired.own = own
        return paired

    def moved(self, edge: int, is_end: bool = False) -> int | None:
        """Where a place between two characters of the own text lies in this one; None within what differs."""
        n_before = len(commonprefix([self.own, self]))  # noqa: RUF071
        n_after = len(commonprefix([self.own[n_before:][::-1], self[n_before:][::-1]]))  # noqa: RUF071
        changed_end = len(self.own) - n_after
        if edge <= n_before and not (is_end and edge == changed_end):
            return edge
        return None if edge < changed_end else edge + len(self) - len(self.own)


def paired_source(prompt: "Prompt") -> "Prompt":
    """The paired text as a prompt, with those spans whose edges lie outside what differs."""
    paired = prompt.paired_with
    if not isinstance(paired, Paired):
        raise TrajectoryError(f"{prompt.name} has no paired text. Read it with paired_with=, or pass the sources.")
    if paired.own != prompt.text:
        raise TrajectoryError(
            f"The text of {prompt.name} was changed, and its paired text cannot follow. Give paired_with= anew."
        )
    edges = {name: (paired.moved(start), paired.moved(end, True)) for name, (start, end) in prompt.spans.items()}
    spans = {name: (start, end) for name, (start, end) in edges.items() if start is not None and start < (end or 0)}
    return type(prompt)(str(paired), spans=spans, history=prompt.history, is_chat=prompt.is_chat, tools=prompt.tools)
