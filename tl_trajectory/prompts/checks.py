"""Checks of a prompt's parts. Each takes the `name` by which messages refer to the prompt."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ..errors import TrajectoryError, is_integer, listing
from .frozen import Options, SetNames, Spans, WordSet

if TYPE_CHECKING:
    from .prompt import Prompt

MAX_OPTIONS = 1000


def checked_options(name: str, options: Options) -> tuple[str, ...]:
    """None, or at least two distinct labels. Those of sets keep their members."""
    if isinstance(options, SetNames):
        return options
    labels = tuple(options)
    is_list = not isinstance(options, str | set | frozenset)
    if not is_list or not all(isinstance(label, str) and label.strip() for label in labels):
        raise TrajectoryError(f"{name} has options {options!r}. Give a list of non-empty strings.")
    if len(labels) == 1 or len(labels) > MAX_OPTIONS:
        raise TrajectoryError(f"{name} has {len(labels)} option(s), but needs from 2 to {MAX_OPTIONS}.")
    if len(set(labels)) < len(labels):
        raise TrajectoryError(f"{name} lists an option twice: {listing(labels)}.")
    if not isinstance(options, Mapping):
        return labels
    return SetNames.of(labels, [_word_set(name, label, members) for label, members in options.items()])


def _word_set(name: str, label: str, members: Iterable[str | int]) -> WordSet:
    is_list = isinstance(members, Iterable) and not isinstance(members, str | bytes | Mapping)
    listed = list(members) if is_list else []
    if not listed or not all(is_integer(word) or (isinstance(word, str) and word.strip()) for word in listed):
        raise TrajectoryError(
            f"{name}: the option {label!r} is {members!r:.80}. Sets of options take a list of words or token ids "
            "for each name, not a dictionary of single texts or empty lists. For whole texts, use Prompt.cloze."
        )
    if isinstance(members, set | frozenset):  # whose order changes from one process to the next
        listed.sort(key=str)
    return tuple(str(word) if isinstance(word, str) else int(word) for word in listed)


def checked_choices(name: str, prompt: "Prompt") -> tuple[str, ...]:
    """A new prompt's choices, once they fit its other fields."""
    choices = choice_texts(name, prompt.choices)
    if choices and len(choices) != len(prompt.options):
        raise TrajectoryError(
            f"{name} has {len(choices)} choices but {len(prompt.options)} options. Prompt.cloze labels them for you."
        )
    if choices and isinstance(prompt.options, Mapping | SetNames) and not prompt.first_token:
        raise TrajectoryError(f"{name} has sets of words and choices. Give one or the other.")
    if not isinstance(prompt.ending, str) or prompt.ending.isspace():
        raise TrajectoryError(f"{name} has ending={prompt.ending!r}. Give the text that follows every choice.")
    if (prompt.ending or prompt.first_token) and not choices:
        raise TrajectoryError(f"{name} has no choices, so it takes neither ending= nor first_token=.")
    if prompt.ending and prompt.first_token:
        raise TrajectoryError(f"{name} has an ending, which is scored whole. Leave out first_token=.")
    if prompt.first_token and len(set(choices)) < len(choices):
        raise TrajectoryError(f"{name} lists an option twice: {listing(choices)}.")
    return choices


def check_answer(prompt: "Prompt") -> None:
    """Refuse an answer that is no option and no text, and a join that is no text."""
    if not isinstance(prompt.join, str | None):
        raise TrajectoryError(f'{prompt.name} has join={prompt.join!r}. Give a text, such as "" or " ".')
    if prompt.answer is None:
        return
    if prompt.options and prompt.answer not in prompt.options:
        raise TrajectoryError(
            f"{prompt.name} has answer {prompt.answer!r}, but its options are {listing(prompt.options, 12)}. "
            "Correct the answer or add the option."
        )
    if not (isinstance(prompt.answer, str) and prompt.answer.strip()):
        raise TrajectoryError(
            f"{prompt.name} has answer {prompt.answer!r} and no options. Give the answer's text, or add the options."
        )


def check_unicode(prompt: "Prompt") -> None:
    """Refuse text that no tokenizer takes."""
    turns = [content for _, content in prompt.history]
    words = [word for members in prompt.word_sets for word in members if isinstance(word, str)]
    answers = [prompt.answer or "", prompt.join or "", prompt.ending, *prompt.options, *prompt.choices, *words]
    for text in (prompt.text, *answers, *turns):
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TrajectoryError(f"{prompt.name} has invalid Unicode at character {error.start}.") from None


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


def checked_spans(name: str, text: str, spans: Mapping[str, Any]) -> Spans:
    """Disjoint spans, each as its start and end in the text."""
    _refuse_stale(name, text, spans)
    placed = Spans({str(key): _placed(f"{name}: span {key!r}", text, span) for key, span in spans.items()})
    placed.text = text
    for earlier, later in pairwise(sorted(placed, key=placed.__getitem__)):
        if placed[later][0] < placed[earlier][1]:
            raise TrajectoryError(
                f"{name}: spans {earlier!r} {placed[earlier]} and {later!r} {placed[later]} overlap. "
                "Make them disjoint."
            )
    return placed


def _refuse_stale(name: str, text: str, spans: Mapping[str, Any]) -> None:
    """`dataclasses.replace` with a new text hands on the spans of the old one."""
    old = getattr(spans, "text", None)
    if old is None or old == text:
        return
    if stale := [key for key, (start, end) in spans.items() if old[start:end] != text[start:end]]:
        raise TrajectoryError(
            f"{name} has a new text but the old spans, so {listing(stale)} would hold other characters. Use "
            "replace_text or insert_text, which move the spans. If their places are right, pass spans=dict(spans)."
        )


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
