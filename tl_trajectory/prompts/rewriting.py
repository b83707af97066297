"""Replacing and inserting text in a prompt, so that its spans follow."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import TrajectoryError
from .pairing import Paired

if TYPE_CHECKING:
    from .prompt import Prompt


def with_replaced(prompt: "Prompt", old: str, new: str) -> "Prompt":
    """The prompt with every `old` replaced by `new`."""
    starts = [match.start() for match in re.finditer(re.escape(old), prompt.text)]
    if not old or not starts:
        raise TrajectoryError(f"{prompt.name} does not hold {old!r}, so there is nothing to replace.")

    def moved(name: str, edge: int) -> int:
        if any(start < edge < start + len(old) for start in starts):
            raise TrajectoryError(f"{prompt.name}: {old!r} crosses an edge of the span {name!r}. Replace less.")
        return edge + (len(new) - len(old)) * sum(start < edge for start in starts)

    spans = {name: (moved(name, start), moved(name, end)) for name, (start, end) in prompt.spans.items()}
    kept = {name: (start, end) for name, (start, end) in spans.items() if start < end}
    paired = prompt.paired_with
    if isinstance(paired, Paired):
        paired = Paired.of(paired.replace(old, new), paired.own.replace(old, new))
    return replace(prompt, text=prompt.text.replace(old, new), spans=kept, paired_with=paired)


def with_inserted(
    prompt: "Prompt", at: int, text: str, span: str | None, old_spans: Mapping[str, tuple[int, int]]
) -> "Prompt":
    """The prompt with `text` in front of the character `at`, as the span `span`."""
    spans = {} if span is None else {span: (at, at + len(text))}
    for name, (start, end) in old_spans.items():
        spans[name] = (start + len(text), end + len(text)) if start >= at else (start, end)
    in_order = dict(sorted(spans.items(), key=lambda item: item[1]))
    longer = prompt.text[:at] + text + prompt.text[at:]
    paired = prompt.paired_with
    if isinstance(paired, Paired) and paired.own == prompt.text and (place := paired.moved(at)) is not None:
        paired = Paired.of(paired[:place] + text + paired[place:], longer)
    return replace(prompt, text=longer, spans=in_order, paired_with=paired)
