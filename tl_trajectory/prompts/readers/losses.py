"""Saying all that a reader of prompts could otherwise miss."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from ...errors import listing, warn
from ..prompt import Prompt
from .columns import KEYS, Columns
from .items import Item
from .rows import Row, Table
from .wording import is_lettered

PASSAGE = re.compile(r"(.*_)?(context|passage|article|premise|support|story|paragraph|background)s?")
NUMBERED = re.compile(r"(.*(?:option|choice|ans|answer|sol|ending|distractor|op|candidate))[ _]?(?:\d|[a-e])")
LONG = 80  # characters, in the median row; in plain texts, which often come with a reply, three times as many
REPEATED_ANSWER = (
    "have another option with the text of their answer, which counts as wrong (leave them out with where=)"
)


def warn_of_left_out_columns(columns: Columns, names: Sequence[str], rows: Sequence[Row], table: Table) -> None:
    """Name columns that look like a part of the question, but become metadata."""
    left_out = [name for name in names if name not in columns.used(names) and name not in columns.accounted]
    has_options = bool(columns.option_fields or columns.words)
    for name in left_out:
        lengths = [len(value) for row in rows if isinstance(value := row.values.get(name), str) and value.strip()]
        if lengths and (PASSAGE.fullmatch(name) or median(lengths) > (LONG if has_options else 3 * LONG)):
            warn(
                f"The column {name!r} of {table.name} becomes metadata, and is not shown to the model. "
                f"Show it with passage={name!r}, or confirm that with ignore={name!r}."
            )
    families: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if match := NUMBERED.fullmatch(name):
            families[match[1]].append(name)
    for family in families.values():
        if len(family) > 1 and (unused := [name for name in family if name in left_out]):
            warn(f"The columns {listing(unused)} of {table.name} look like options. Pass choices= or ignore=.")
    if not has_options and columns.answer is None and set(KEYS).intersection(left_out):
        warn(
            f"{table.name} has answers but no recognised options, so it is read as plain text. "
            "Pass choices=, or answer= for open answers."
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
    return item.passage, item.text, tuple(item.turns), *sorted(item.choices)
