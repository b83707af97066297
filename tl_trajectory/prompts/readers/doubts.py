"""Cautions about the rows that were read, and about columns that look like a part of the prompt but are left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from statistics import median

from ...errors import TrajectoryError, listing, warn
from ..prompt import Prompt
from .answers import split_solution
from .columns import KEYS
from .fields import is_missing
from .items import Item
from .rows import Table, most
from .wording import is_lettered

REPEATED_ANSWER = (
    "have another option with the text of their answer, which counts as wrong (leave them out with where=)"
)
PASSAGE = re.compile(r"(.*[_ ])?(context|passage|article|premise|support|story|paragraph|background)s?")
NUMBERED = re.compile(r"(.*(?:option|choice|ans|answer|sol|ending|distractor|op|candidate))[ _]?(?:\d|[a-e])")
LISTS = ("endings", "candidates", "alternatives", "answer_choices", "answer_options")
ANSWER_COLUMN = re.compile(r"((best|right|true|gold|final)[_ ])?(answers?|solution|key)|correct[_ ].+|ground[_ ]truth")
# Showing such a column would give the answer away.
TELLING = re.compile(r"answer|solution|expla|rational|reason|justif|cot|chain|thought|target|output|response|complet")
LONG = 80  # characters, in the median row; in plain texts, which often come with a reply, three times as many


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


def check_left_out(items: Sequence[Item], asked: Collection[str], table: Table) -> None:
    """Refuse a column that is plainly the passage, the options or the answer, and warn of other long ones."""
    columns = items[0].columns
    known = {*asked, *table.meta, *columns.ignored, *columns.accounted}
    names = dict.fromkeys(name for item in items for name in item.meta if name not in known)
    left_out = [name for name in names if not all(is_missing(item.meta.get(name)) for item in items)]
    _refuse_options(left_out, asked, items[0], table)
    _refuse_answer(left_out, items, table)
    for name in left_out:
        _check_text(name, items, table)


def _refuse_options(left_out: Sequence[str], asked: Collection[str], item: Item, table: Table) -> None:
    stems = {name: match[1] for name in (*left_out, *asked) if (match := NUMBERED.fullmatch(name))}
    sizes = Counter(stems.values())
    unused = [name for name in left_out if name in stems and sizes[stems[name]] > 1]
    if not item.choices:
        unused += [name for name in left_out if name in LISTS]
    if unused:
        raise TrajectoryError(
            f"The columns {listing(unused)} of {table.name} look like options, but would not be used. "
            "Name them with choices=, or drop them with ignore=."
        )


def _refuse_answer(left_out: Sequence[str], items: Sequence[Item], table: Table) -> None:
    columns = items[0].columns
    if columns.answer is not None or any(item.index is not None for item in items):
        return
    for name in left_out:
        if name in KEYS or (ANSWER_COLUMN.fullmatch(name) and (items[0].choices or "answer" in name)):
            options = "" if items[0].choices else ", with any options as choices= or options="
            raise TrajectoryError(
                f"The column {name!r} of {table.name} looks like the answer, but would not be used. "
                f"Pass answer={name!r}{options}, or drop it with ignore={name!r}."
            )


def _check_text(name: str, items: Sequence[Item], table: Table) -> None:
    texts = [(item, text) for item in items if isinstance(text := item.meta.get(name), str) and text]
    are_labels = most(re.fullmatch(r"[\w-]+", text, re.ASCII) for _, text in texts)
    if not texts or are_labels or most(text in item.text or text in item.passage for item, text in texts):
        return
    is_chat = items[0].columns.messages is not None
    show = "add it to the turns with a function as messages=" if is_chat else f"show it with passage={name!r}"
    said = f"The column {name!r} of {table.name} is not shown to the model"
    if PASSAGE.fullmatch(name) or (is_chat and name in ("system", "system_prompt")):
        raise TrajectoryError(
            f"{said}, though it looks like a part of the prompt. Either {show}, or drop it with ignore={name!r}."
        )
    is_long = median(len(text) for _, text in texts) > (LONG if items[0].choices else 3 * LONG)
    if is_long and not TELLING.search(name) and not most(split_solution(text) for _, text in texts):
        warn(f"{said}, and becomes metadata. If the question needs it, {show}, or else drop it with ignore={name!r}.")
