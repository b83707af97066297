"""Cautions about rows that were read."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ...errors import listing, warn
from ..prompt import Prompt
from .items import Item
from .wording import is_lettered

REPEATED_ANSWER = (
    "have another option with the text of their answer, which counts as wrong (leave them out with where=)"
)


def warn_of_doubtful_rows(items: Sequence[Item], prompts: Sequence[Prompt]) -> None:
    """Count each kind of doubt, and name a few of its rows."""
    answers = Counter(prompt.answer for prompt in prompts if prompt.answer)
    if not answers and any(item.choices for item in items):
        others = [name for name in items[0].meta if name != "file"]
        warn(
            f"The prompts have options but no answers. Pass answer= or answer_key=. The columns are: {listing(others)}."
        )
    golds = defaultdict(set)
    for item in items:
        if item.index is not None:
            golds[_question(item)].add(item.choices[item.index])
    notes = defaultdict(list)
    for item, prompt in zip(items, prompts, strict=True):
        doubts = set(item.notes)
        if answers and prompt.answer is None:
            doubts.add("have no answer")
        texts = [text.strip() for text in item.choices]
        if item.index is not None and texts.count(texts[item.index]) > 1:
            doubts.add(REPEATED_ANSWER)
        if len(golds[_question(item)]) > 1:
            doubts.add("ask the same as another row but have another answer (is a passage= missing?)")
        for note in sorted(doubts):
            notes[note].append(item.place)
    for note, places in notes.items():
        warn(f"{len(places)} row(s) {note}: {listing(places, 3)}.")
    for label, n in answers.most_common(1):
        if n >= 10 and n >= 0.9 * answers.total() and is_lettered(items[0]):
            warn(
                f"The answer is {label} in {n} of {answers.total()} questions, so a liking for that label would pass "
                "for skill. Pass shuffle_options=True."
            )


def _question(item: Item) -> tuple[object, ...]:
    return item.passage, item.text, tuple(item.turns), item.ending, repr((item.tools, item.sets)), *sorted(item.choices)
