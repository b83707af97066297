"""From an item to a prompt: by letters, by words, by answer texts, or with an open answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from ...errors import TrajectoryError
from ..checks import checked_options
from ..joining import join_between, usual_join
from ..prompt import Prompt
from ..template import Template, letters
from .faults import BadCall, BadRow
from .fields import as_index
from .items import Item

SpanBounds = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Wording:
    """The arguments of `read_prompts` that shape every prompt."""

    template: Template | None
    shuffles: bool
    examples_as_turns: bool
    join: str | None

    def prompt(self, item: Item) -> Prompt:
        """The item's prompt, with any paired text in the same wording."""
        if item.paired_text is not None:
            own = self.prompt(replace(item, paired_text=None))
            context = item.context and item.context.replace(item.text, item.paired_text)
            other = replace(item, text=item.paired_text, context=context, subject=None, paired_text=None)
            return replace(own, paired_with=self.prompt(other).text)._set(_content=own._content_hash())
        common: dict[str, Any] = {"id": item.id, "meta": item.meta, "join": self.join}
        if is_lettered(item):
            common |= {"passage": item.passage, "template": self.template}
            return Prompt.multiple_choice(item.text, item.choices, item.index, **common)
        if self.template or (self.shuffles and not (item.choices and item.columns.score_by == "texts")):
            raise BadCall(
                f"The text of {item.place} is not written out with a list of choices, so it takes no template= or "
                'shuffle_options=. Leave those out, or pass choices= with score_by="letters" and verbatim=False.'
            )
        prompt = _conversation(item, common) if item.turns else _as_it_is(item, common)
        if not (item.turns or self.examples_as_turns):
            _require_clear_join(item.place, prompt)
        return prompt


def is_lettered(item: Item) -> bool:
    """Whether an item is written out as a question with lettered choices."""
    columns = item.columns
    return bool(columns.choices) and columns.score_by in (None, "letters") and not (columns.verbatim or item.turns)


def _require_clear_join(place: str, prompt: Prompt) -> None:
    words = [word for members in prompt.word_sets for word in members] or prompt.choices or prompt.options
    try:
        for word in words or [prompt.answer]:
            if isinstance(word, str):
                join_between(place, prompt.text, word, prompt.join)
    except TrajectoryError as error:
        raise BadCall(str(error)) from None


def _gold(item: Item) -> str | None:
    return item.answer if item.index is None else item.choices[item.index]


def _words(item: Item) -> Sequence[str]:
    """The options that are read at one token."""
    if not item.sets:
        return item.choices
    sets = [[_token_id(word) if item.columns.token_ids else str(word) for word in words] for words in item.sets]
    return checked_options("it", dict(zip(item.choices, sets, strict=True)))


def _token_id(member: str | int) -> int:
    if as_index(member) < 0:
        raise BadRow(f"its option {member!r} is no token id")
    return as_index(member)


def _conversation(item: Item, common: dict[str, Any]) -> Prompt:
    if item.columns.score_by == "texts":
        return Prompt.chat(item.turns, answer=item.index, choices=item.choices, tools=item.tools, **common)
    options = () if item.columns.score_by == "open" else _words(item)
    return Prompt.chat(item.turns, options, _gold(item), tools=item.tools, **common)


def _as_it_is(item: Item, common: dict[str, Any]) -> Prompt:
    columns = item.columns
    if columns.score_by == "texts" and (columns.has_blank or item.ending):
        text, choices, ending = _around_blank(item) if columns.has_blank else _before_ending(item)
        return Prompt.cloze(text, choices, item.index, ending=ending, **common)
    text, spans = _context(item)
    if columns.score_by not in ("texts", "open"):
        options = (item.labels or letters(len(item.choices))) if columns.choices else _words(item)
        return Prompt(text, options, None if item.index is None else options[item.index], spans=spans, **common)
    gold = _gold(item)
    if columns.score_by == "open" and gold is None:
        raise BadRow("it has no answer, so it has no open answer to follow")
    answers = item.choices if columns.score_by == "texts" else [str(gold)]
    answers = list(map(columns.continuation or str, answers))
    if columns.joins_as_harness and common["join"] is None and not all(_joins_by_space(text, own) for own in answers):
        # lm-eval adds a space in any case, and scores the white space that ends the context with the answer.
        context = text.rstrip()
        common = common | {"join": text[len(context) :] + " "}
        spans = {name: (start, min(end, len(context))) for name, (start, end) in spans.items()}
        text = context
    if columns.score_by == "texts":
        return Prompt.cloze(text, answers, item.index, spans=spans, **common)
    return Prompt(text, answer=answers[0], spans=spans, **common)


def _joins_by_space(text: str, answer: str) -> bool:
    """Whether the two get one space between them, if no join is given."""
    return bool(answer) and usual_join(text, answer) == " " and not (text[-1:] + answer[0]).isdigit()


def _around_blank(item: Item) -> tuple[str, list[str], str]:
    """The words before the blank, what fills it, and what follows it."""
    if item.text.count("_") != 1:
        raise BadRow("its sentence must have exactly one blank")
    before, after = item.text.split("_")
    words, space, opening = before.rpartition(" ")  # a quotation mark may cling to the blank
    choices = [opening + choice for choice in item.choices]
    ending = after.strip()
    needs_space = ending and not all(_joins_by_space(choice, ending) for choice in choices)
    return words + space, choices, " " + ending if needs_space else ending


def _before_ending(item: Item) -> tuple[str, list[str], str]:
    """The context, the choices and the ending. Without a text, the words that open every choice are the context."""
    text, _ = _context(item)
    if text:
        return text, item.choices, item.ending
    words_by_place = zip(*(choice.rstrip().split(" ")[:-1] for choice in item.choices), strict=False)
    shared = "".join(f"{words[0]} " for words in takewhile(lambda words: len(set(words)) == 1, words_by_place))
    shared = shared if shared.strip() else ""
    return shared, [choice.removeprefix(shared) for choice in item.choices], item.ending


def _context(item: Item) -> tuple[str, SpanBounds]:
    """The text that is fed, and its spans. A question gets lm-eval's wording."""
    columns = item.columns
    if item.context is not None:
        return item.context, _found_spans(item, item.context)
    passage = item.passage and item.passage + "\n"
    start = len(passage)
    spans = {"passage": (0, start)} if passage else {}
    if columns.choices and not (columns.verbatim or item.ending):
        question = f"{passage}Question: {item.text}\n"
        text = question + "Answer:"
        return text, spans | {"question": (start, len(question)), "cue": (len(question), len(text))}
    if item.subject:
        spans["subject"] = (start + item.subject[0], start + item.subject[1])
    return passage + item.text, spans


def _found_spans(item: Item, text: str) -> SpanBounds:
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
