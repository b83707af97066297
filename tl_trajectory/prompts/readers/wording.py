"""From an item to a prompt: by letters, by words, by answer texts, or with an open answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...errors import TrajectoryError
from ..prompt import Prompt
from ..template import Template, letters
from .items import Item

SOURCE = "source"  # the metadata field that holds the text with which a prompt is paired


@dataclass(frozen=True)
class Wording:
    """The arguments of `read_prompts` that shape every prompt."""

    template: Template | None
    shuffles: bool
    examples_as_turns: bool

    def prompt(self, item: Item, examples: Sequence[Prompt] = ()) -> Prompt:
        """The item's prompt, with any paired text in the same wording among its metadata."""
        if item.paired_text is not None:
            if SOURCE in item.meta:
                raise TrajectoryError(f"its column {SOURCE!r} would be replaced by the paired text. Rename that column")
            other = replace(item, text=item.paired_text, paired_text=None)
            item = replace(item, meta=item.meta | {SOURCE: self.prompt(other, examples).text})
        if is_lettered(item):
            arguments: dict[str, Any] = {"id": item.id, "meta": item.meta, "template": self.template}
            shown = () if self.examples_as_turns else examples
            prompt = Prompt.multiple_choice(
                item.text, item.choices, item.index, passage=item.passage, examples=shown, **arguments
            )
            return prompt.with_examples(examples, as_turns=True) if self.examples_as_turns else prompt
        if self.template or (self.shuffles and not (item.choices and item.columns.score_by == "texts")):
            raise TrajectoryError("it is not written out with a list of choices, so it takes no template or shuffling")
        prompt = _conversation(item) if item.turns else _as_it_is(item)
        return prompt.with_examples(examples, as_turns=self.examples_as_turns or prompt.is_chat)


def is_lettered(item: Item) -> bool:
    """Whether an item is written out as a question with lettered choices."""
    columns = item.columns
    return bool(columns.choices) and columns.score_by in (None, "letters") and not (columns.verbatim or item.turns)


def _gold(item: Item) -> str | None:
    return item.answer if item.index is None else item.choices[item.index]


def _conversation(item: Item) -> Prompt:
    if item.columns.score_by == "texts":
        return Prompt.chat(item.turns, answer=item.index, choices=item.choices, id=item.id, meta=item.meta)
    options = () if item.columns.score_by == "open" else item.choices
    return Prompt.chat(item.turns, options, _gold(item), id=item.id, meta=item.meta)


def _as_it_is(item: Item) -> Prompt:
    columns = item.columns
    text, spans = _context(item)
    if columns.score_by == "texts":
        choices = list(map(columns.continuation or str, item.choices))
        ending = ""
        if columns.has_blank:
            if item.text.count("_") != 1:
                raise TrajectoryError("its sentence must have exactly one blank")
            text, after = item.text.split("_")
            ending = after.strip()
            spans = {}
        return Prompt.cloze(text, choices, item.index, ending=ending, id=item.id, spans=spans, meta=item.meta)
    if columns.score_by == "open":
        if (gold := _gold(item)) is None:
            raise TrajectoryError("it has no answer, so it has no open answer to follow")
        return Prompt(text, answer=(columns.continuation or str)(gold), id=item.id, spans=spans, meta=item.meta)
    options = (item.labels or letters(len(item.choices))) if columns.choices else item.choices
    return Prompt(text, options, None if item.index is None else options[item.index], item.id, spans, item.meta)


def _context(item: Item) -> tuple[str, dict[str, tuple[int, int]]]:
    """The text that is fed, and its spans. A question gets lm-eval's wording."""
    columns = item.columns
    if item.context is not None:
        return item.context, _found_spans(item, item.context)
    is_question = bool(columns.choices) and not columns.verbatim
    parts = {"passage": item.passage and item.passage + "\n", "question": item.text}
    if is_question:
        parts |= {"question": f"Question: {item.text}\n", "cue": "Answer:"}
    text = ""
    spans = {}
    for name, part in parts.items():
        if part and (is_question or name == "passage"):
            spans[name] = (len(text), len(text) + len(part))
        text += part
    return text, spans


def _found_spans(item: Item, text: str) -> dict[str, tuple[int, int]]:
    """In a layout's own wording: the passage up to the question's line, that line, and a closing cue."""
    spans = {}
    cue_start = text.rfind("\n") + 1 if text.endswith(("\nAnswer:", "\nA:")) else len(text)
    question_at = text.rfind(item.text, 0, cue_start)
    if question_at >= 0 and "\n" in text[:cue_start]:
        question_start = text.rfind("\n", 0, question_at) + 1
        if item.passage and question_start:
            spans["passage"] = (0, question_start)
        spans["question"] = (question_start, cue_start)
    return spans | ({"cue": (cue_start, len(text))} if cue_start < len(text) else {})
