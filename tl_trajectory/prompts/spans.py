"""Changed copies of a prompt that keep its spans in place."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise

import regex

from ..errors import TrajectoryError, listing
from .prompt import Prompt
from .sentences import sentence_spans

# Chinese and Japanese are written without spaces, so there each character counts.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}"
WORD = regex.compile(rf" ?(?:[{UNSPACED}]|[\w--[{UNSPACED}]]+(?:['’-][\w--[{UNSPACED}]]+)*)", regex.V1)


def span_of(prompt: Prompt, name: str) -> tuple[int, int]:
    if name not in prompt.spans:
        raise TrajectoryError(f"{prompt.name} has no span {name!r}. Its spans are: {listing(prompt.spans, 12)}.")
    start, end = prompt.spans[name]
    return start, end


def _rewrite(prompt: Prompt, texts: Mapping[str, str]) -> tuple[str, dict[str, tuple[int, int]]]:
    """The text and spans after giving some spans new text."""
    text = ""
    spans = {}
    done = 0
    for name, (start, end) in sorted(prompt.spans.items(), key=lambda item: item[1]):
        text += prompt.text[done:start]
        if part := texts.get(name, prompt.text[start:end]):
            spans[name] = (len(text), len(text) + len(part))
        text = text + part
        done = end
    return text + prompt.text[done:], spans


def delete_spans(prompt: Prompt, names: Iterable[str]) -> Prompt:
    gone = {name: "" for name in names if span_of(prompt, name)}
    text, spans = _rewrite(prompt, gone)
    if not text.strip() and prompt.answer_kind == "whole" and not prompt.is_chat:
        return replace(prompt, text="", spans={})
    if not text.strip():
        raise TrajectoryError(f"Deleting {listing(gone)} leaves nothing of {prompt.name}. Delete a smaller span.")
    return replace(prompt, text=text, spans=spans)


def split_into(prompt: Prompt, unit: str) -> Prompt:
    """Split the ``question`` span, or else the whole text, into the spans ``sentence_1`` … or ``word_1`` …

    A word takes the space before it along, so that deleting it leaves no double space.
    """
    if not prompt.text:
        raise TrajectoryError(f"{prompt.name} has an empty context, so it has no {unit}s.")
    whole = (0, prompt._cue_start() if prompt.is_chat else len(prompt.text))
    start, end = prompt.spans.get("question", whole)
    text = prompt.text[start:end]
    kept = {name: span for name, span in prompt.spans.items() if span[1] <= start or span[0] >= end}
    if unit == "word":
        parts = [match.span() for match in WORD.finditer(text)]
    else:
        later = [sentence_start for sentence_start, _ in sentence_spans(text, prompt.options)[1:]]
        parts = list(pairwise([len(text) - len(text.lstrip()), *later, len(text)]))
    return replace(prompt, spans=kept | {f"{unit}_{i}": (start + a, start + b) for i, (a, b) in enumerate(parts, 1)})


def rotate_options(prompt: Prompt, steps: int) -> Prompt:
    """Move every option's text, and the answer with it, `steps` labels further down."""
    if prompt.answer_kind in ("whole", "open"):
        raise TrajectoryError(
            f"{prompt.name} has {prompt.answer_kind} answers, which its text does not list, so they have no order to "
            "rotate. Use Prompt.multiple_choice."
        )
    labels = prompt.choices or prompt.options
    for label, members in zip(labels, prompt.word_sets, strict=False):
        if any(str(member).strip(" ().:").casefold() != label.casefold() for member in members):
            raise TrajectoryError(
                f"{prompt.name}: the set {label!r} holds more than spellings of its label, and may not fit another "
                "option's text, so the options cannot be rotated. Use Prompt.multiple_choice."
            )
    bodies = []
    for label in labels:
        start, end = span_of(prompt, f"option_{label}")
        if not prompt.text.startswith(label, start):
            raise TrajectoryError(f"{prompt.name}: span option_{label} must start with its label to be rotated.")
        bodies.append(prompt.text[start + len(label) : end])
    moved = {f"option_{label}": label + bodies[(i - steps) % len(labels)] for i, label in enumerate(labels)}
    text, spans = _rewrite(prompt, moved)
    answer = prompt.answer and prompt.options[(prompt.options.index(prompt.answer) + steps) % len(labels)]
    return replace(prompt, text=text, spans=spans, answer=answer)


def question_start(prompt: Prompt) -> int:
    """The character at which the instruction and the worked examples end, if the text opens with them."""
    start = 0
    if getattr(prompt.spans, "text", None) == prompt.text:  # one token's row keeps the spans of its whole text
        opening = [prompt.spans[name] for name in ("instruction", "examples") if name in prompt.spans]
        for span_start, end in sorted(opening):
            start = end if span_start == start else start
    return start if start < len(prompt.text) else 0
