"""What a column means, which most of its rows decide. One odd row never changes how the others are read."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..joining import UNSPACED
from ..template import letters
from .answers import bare, readings, split_solution
from .columns import Columns
from .faults import Ambiguous, BadCall
from .items import Item
from .options import CARRIED_LABEL, carry_labels
from .rows import most

CLOSING_CUE = re.compile(r"(^|\n|[.?!] )(answer|a):\s*\Z", re.IGNORECASE)
AUXILIARY = "(is|are|was|were|do|does|did|can|could|will|would|should|has|have)"
ASKS = re.compile(
    rf"(what|which|who|whose|why|how|name|pick|choose|select|(when |where )?{AUXILIARY})\b", re.IGNORECASE
)
NAMES_IDS = re.compile(r"(.*[_. ])?(idx|ids?|toks?|tokens?)([_. ].*)?")
MOST_DISSENT = 0.25
FIRST_WORD_ID = 256  # below it, tokenizers hold little but bytes and special tokens


def settle_meanings(items: Sequence[Item], source: str) -> Columns:
    """Bring a table's items to one reading, and give the columns as they then are."""
    columns = items[0].columns
    if columns.choices:
        if not columns.keeps_labels and most(carry_labels(item.choices) for item in items):
            _strip_labels(items)
        columns = _with_role_of_choices(columns, items, source)
    _settle_tokens(columns, items, source)
    if columns.score_by == "open" and not (columns.messages or items[0].choices):
        _split_solutions(items)
    if not most(item.subject for item in items):
        for item in items:
            item.subject = None
    return columns


def _strip_labels(items: Sequence[Item]) -> None:
    """Take from the choices the labels that they carry. An answer may be typed with its label or without."""
    for item in items:
        if carry_labels(item.choices):
            item.choices = [CARRIED_LABEL.sub("", choice, 1) for choice in item.choices]
            if item.answer is not None:
                item.readings = readings(item.answer, item.choices, item.labels) | item.readings


def _with_role_of_choices(columns: Columns, items: Sequence[Item], source: str) -> Columns:
    """Whether the text lists the choices already, is continued by them, or is a question to be written out."""
    if columns.verbatim is not None or columns.ending is not None:
        return columns
    if most(map(_lists_its_choices, items)):
        return replace(columns, verbatim=True)
    if most(map(_has_letters_as_choices, items)) or _are_continued(columns, items, source):
        return replace(columns, choices=None, options=columns.choices)
    return columns


def _are_continued(columns: Columns, items: Sequence[Item], source: str) -> bool:
    """Whether the choices are words that follow the texts. A text's shape is weak evidence, so most is not enough."""
    if columns.score_by == "letters":
        return False
    if most(CLOSING_CUE.search(item.text) for item in items):
        return True
    if not columns.may_be_unfinished:
        return False
    verdicts = [_breaks_off(item.text) for item in items]
    for verdict in (True, False):
        if most(own is verdict for own in verdicts) and verdicts.count(not verdict) <= MOST_DISSENT * len(items):
            return verdict
    example = next(item.text for item, verdict in zip(items, verdicts, strict=True) if verdict is not False)
    raise Ambiguous(
        f"The texts in {source}, such as {example[-60:]!r}, could be questions or unfinished sentences. Pass "
        f"options={columns.choices!r} for words that follow each text, or choices={columns.choices!r} for lettered "
        "questions."
    )


def _lists_its_choices(item: Item) -> bool:
    """Whether the text shows each choice on a line of its own, behind its label."""
    if "\n" not in item.text:
        return False
    pairs = zip(item.labels or letters(len(item.choices)), item.choices, strict=False)
    lines = (rf"^\s*\(?{re.escape(label)}[).:]\s*{re.escape(choice.strip())}\s*$" for label, choice in pairs)
    return all(re.search(line, item.text, re.MULTILINE) for line in lines)


def _has_letters_as_choices(item: Item) -> bool:
    labels = tuple(bare(choice).upper() for choice in item.choices)
    return labels == letters(len(labels)) and all(re.search(rf"\b{label}[).:]", item.text, re.I) for label in labels)


def _breaks_off(text: str) -> bool | None:
    """Whether a text stops within a sentence that is no question and has no blank; None if it is too short to tell."""
    text = text.strip()
    is_closed = not (text[-1:].isalnum() or text.endswith(","))
    if is_closed or ASKS.match(text) or "_" in text:
        return False
    return True if len(text.split()) > 2 or UNSPACED.match(text[-1]) else None


def _settle_tokens(columns: Columns, items: Sequence[Item], source: str) -> None:
    """Make all options sets if any is, with members that are all words or all token ids."""
    if columns.token_ids is None and _may_be_token_ids(columns, items):
        raise Ambiguous(
            f"The numbers in {source}, such as {_candidates(items[0])[0]}, could be token ids or numerals. Pass "
            "token_ids=True, with their columns as options=, or token_ids=False to score them as they are written."
        )
    if not (columns.token_ids or any(item.sets for item in items)):
        return
    if not (columns.options or columns.words) or columns.score_by in ("texts", "open"):
        raise BadCall(
            "Token ids and sets of words compete at one token, so pass two or more as options=, with no score_by=."
        )
    for item in items:
        if not item.sets:
            item.sets = [[choice] for choice in item.choices]
            item.choices = list(columns.option_names(len(item.sets)))


def _candidates(item: Item) -> Sequence[str | int]:
    """What is scored, as it was read."""
    if item.sets:
        return [member for members in item.sets for member in members]
    return item.choices or [item.answer or ""]


def _may_be_token_ids(columns: Columns, items: Sequence[Item]) -> bool:
    if columns.words or not most(all(str(word).isdecimal() for word in _candidates(item)) for item in items):
        return False
    fields = columns.option_fields or [columns.answer_name]
    if any(isinstance(field, str) and NAMES_IDS.fullmatch(field.lower()) for field in fields):
        return True
    if any(item.sets for item in items):
        return any(isinstance(word, int) for item in items for word in _candidates(item))
    numerals = (choice for item in items for choice in item.choices if choice.isdecimal() and len(choice) < 7)
    return bool(columns.options) and any(int(numeral) >= FIRST_WORD_ID for numeral in numerals)


def _split_solutions(items: Sequence[Item]) -> None:
    """Where the answers are worked solutions, keep the result as the answer and the rest as ``solution``."""
    parts = [split_solution(item.answer or "") for item in items]
    if not most(parts):
        return
    for item, own in zip(items, parts, strict=True):
        solution, item.answer = own or (None, None)
        item.meta.setdefault("solution", solution)
