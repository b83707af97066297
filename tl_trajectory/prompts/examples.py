"""Answered prompts as few-shot examples, in the text or as earlier turns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import TrajectoryError
from .joining import joined
from .turns import Turn, insert_after_system

if TYPE_CHECKING:
    from .prompt import Prompt


def after_examples(prompt: "Prompt", examples: Sequence["Prompt"], as_turns: bool) -> "Prompt":
    if "examples" in prompt.spans:
        raise TrajectoryError(f"{prompt.name} has examples already. Give all of them at once.")
    if as_turns:
        turns = [turn for example in examples for turn in _example_turns(example)]
        return replace(prompt, history=insert_after_system(prompt.history, turns))
    shots = "".join(example_text(example) + "\n\n" for example in examples)
    _, at = prompt.spans.get("instruction", (0, 0))
    own_spans = prompt.spans or ({"question": (0, len(prompt.text))} if prompt.text else {})
    return prompt._with_inserted(at, shots, "examples", own_spans)


def example_text(example: "Prompt") -> str:
    """A prompt's own question, behind any instruction and examples, and its answer."""
    starts = [example.spans[name][0] for name in ("passage", "question") if name in example.spans]
    start = min(starts, default=example.spans.get("examples", (0, 0))[1])
    return _answered(example, example.text[start:])


def _example_turns(example: "Prompt") -> list[Turn]:
    start, end = example.spans.get("examples", (0, 0))
    cue_start = example._cue_start()
    message = (example.text[:start] + example.text[end:cue_start]).strip()
    if not message:
        raise TrajectoryError(f"{example.name} has no context, so it cannot be a turn. Show the examples as text.")
    return [("user", message), ("assistant", _answered(example, example.text[cue_start:]))]


def _answered(example: "Prompt", text: str) -> str:
    """`text`, continued by the example's right answer."""
    name = example.name
    if example.answer is None:
        raise TrajectoryError(f"{name} has no answer, so it cannot be a few-shot example.")
    if any(role == "user" for role, _ in example.history):
        raise TrajectoryError(f"{name} has earlier turns, so it cannot be a few-shot example.")
    reply: str | int = example.answer
    if example.word_sets:
        reply = example.word_sets[example.options.index(example.answer)][0]
    elif example.choices:
        reply = example.choices[example.options.index(example.answer)]
    if not isinstance(reply, str):
        raise TrajectoryError(f"{name} has a token id as its answer, so it cannot be a few-shot example. Give a word.")
    return joined(name, joined(name, text, reply, example.join), example.ending, example.join)
