"""Checks of a prompt's parts. Each takes the `name` by which messages refer to the prompt."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from ..errors import TrajectoryError, is_integer, listing, refuse_mapping

MAX_OPTIONS = 1000


def checked_options(name: str, options: Sequence[str]) -> tuple[str, ...]:
    """None, or at least two distinct labels."""
    refuse_mapping("options", options, "a list of labels")
    labels = tuple(options)
    if isinstance(options, str) or not all(isinstance(label, str) and label.strip() for label in labels):
        raise TrajectoryError(f"{name} has options {options!r}. Give a list of non-empty strings.")
    if len(labels) == 1 or len(labels) > MAX_OPTIONS:
        raise TrajectoryError(f"{name} has {len(labels)} option(s), but needs from 2 to {MAX_OPTIONS}.")
    if len(set(labels)) < len(labels):
        raise TrajectoryError(f"{name} lists an option twice: {listing(labels)}.")
    return labels


def choice_texts(name: str, choices: Sequence[str]) -> tuple[str, ...]:
    """Texts in a fixed order, none of them empty."""
    is_list = isinstance(choices, Iterable) and not isinstance(choices, str | Mapping | set | frozenset)
    texts = tuple(choices) if is_list else ()
    if not is_list or not all(isinstance(text, str) and text.strip() for text in texts):
        raise TrajectoryError(f"{name} has choices {choices!r:.200}. Give a list of non-empty texts.")
    return tuple(map(str, texts))


def answer_label(name: str, answer: Any, labels: Sequence[str]) -> Any:
    """An answer that is an index as its label, and any other as it is."""
    if not is_integer(answer) or not len(labels):
        return answer
    if not 0 <= answer < len(labels):
        raise TrajectoryError(f"{name} has answer {answer}, but its options count from 0 to {len(labels) - 1}.")
    return labels[answer]


def checked_spans(name: str, text: str, spans: Mapping[str, Any]) -> dict[str, tuple[int, int]]:
    """Disjoint spans, each as its start and end in the text."""
    placed = {str(key): _placed(f"{name}: span {key!r}", text, span) for key, span in spans.items()}
    for earlier, later in pairwise(sorted(placed, key=placed.__getitem__)):
        if placed[later][0] < placed[earlier][1]:
            raise TrajectoryError(
                f"{name}: spans {earlier!r} {placed[earlier]} and {later!r} {placed[later]} overlap. "
                "Make them disjoint."
            )
    return placed


def _placed(name: str, text: str, span: object) -> tuple[int, int]:
    if isinstance(span, str):
        start = text.find(span)
        if start < 0 or text.find(span, start + 1) >= 0:
            raise TrajectoryError(f"{name} is {span!r}, which must occur exactly once. Give (start, end).")
        span = (start, start + len(span))
    if isinstance(span, tuple | list) and len(span) == 2 and all(map(is_integer, span)):
        start, end = span
        if 0 <= start < end <= len(text):
            return int(start), int(end)
    raise TrajectoryError(f"{name} is {span!r}. Give (start, end) with 0 ≤ start < end ≤ {len(text)}.")
