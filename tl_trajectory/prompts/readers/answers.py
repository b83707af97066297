"""Reading an answer column: letters, numbers from 0 or from 1, or the options' own texts."""

import re
from collections.abc import Sequence

from ...errors import TrajectoryError
from ..template import letters
from .rows import BadRow

FORMATS = ("letter", "index0", "index1", "text")
DECORATED = re.compile(r"[(\[]?\s*(\w+?)(?:\.0)?\s*[)\]]?[.:]?")


class Ambiguous(TrajectoryError):  # noqa: N818
    """The rows that were read do not settle how their answers are meant."""


def bare(answer: object) -> str:
    """An answer without case, space, brackets or a closing stop."""
    text = str(answer).strip().lower()
    return match[1] if (match := DECORATED.fullmatch(text)) else text


def letter_index(answer: object) -> int | None:
    """The place of ``b`` or ``(B)`` in the alphabet; None for anything but one letter."""
    text = bare(answer)
    return ord(text) - ord("a") if len(text) == 1 and "a" <= text <= "z" else None


def readings(answer: str, choices: Sequence[str], labels: Sequence[str] = ()) -> dict[str, int]:
    """The option that the answer means under each format in which it is valid."""
    text = bare(answer)
    number = int(text) if text.isdecimal() and len(text) < 6 else None
    matches = [i for i, choice in enumerate(choices) if choice.strip() == answer.strip()]
    matches = matches or [i for i, choice in enumerate(choices) if choice.strip().lower() == answer.strip().lower()]
    own_letters = [label.lower() for label in letters(len(choices))]
    own_labels = [bare(label) for label in labels]
    index_by_format = {
        "label": own_labels.index(text) if text in own_labels else None,
        "letter": own_letters.index(text) if text in own_letters else None,
        "index0": number,
        "index1": None if number is None else number - 1,
        "text": matches[0] if len(matches) == 1 else None,
    }
    return {name: index for name, index in index_by_format.items() if index is not None and 0 <= index < len(choices)}


def formats_of(all_readings: Sequence[dict[str, int]], source: str) -> tuple[str, ...]:
    """The formats in which a whole column is read, the first that fits a row being used."""
    counts = {name: sum(name in index_by_format for index_by_format in all_readings) for name in FORMATS}
    n_labels = sum("label" in index_by_format for index_by_format in all_readings)
    if 2 * n_labels >= len(all_readings) > 0 and n_labels >= counts["text"]:
        return "label", "letter", "text"
    leaders = [name for name in FORMATS if counts[name] == max(counts.values())]
    if counts["letter"] == len(all_readings) or not any(counts.values()):
        return ("letter",)
    meanings_by_row = [{name: of_row.get(name) for name in leaders} for of_row in all_readings]
    if {"letter", "text"} <= set(leaders) and any(_is_letter_or_text(row) for row in meanings_by_row):
        raise Ambiguous(f"The answers in {source} could be letters or the options' texts. Pass answer_format=.")
    if "letter" not in leaders and any(len(set(row.values())) > 1 for row in meanings_by_row):
        meanings = {"index0": "count from 0", "index1": "count from 1", "text": "be the options' texts"}
        raise Ambiguous(
            f"The answers in {source} could {' or '.join(meanings[name] for name in leaders)}. "
            f"Settle it with {' or '.join(f'answer_format={name!r}' for name in leaders)}."
        )
    if leaders[0].startswith("index"):
        # Both a 0 and an n among n options: which rows are the bad ones depends on the format.
        other = "index1" if leaders[0] == "index0" else "index0"
        if any(other in index_by_format and leaders[0] not in index_by_format for index_by_format in all_readings):
            raise TrajectoryError(
                f"Some answers in {source} count from 0 and others from 1. "
                "Pass answer_format='index0' or 'index1' to have the bad rows named."
            )
        return leaders[0], "letter"
    return ("letter", "text") if leaders[0] == "letter" else ("text", "letter")


def _is_letter_or_text(meanings: dict[str, int | None]) -> bool:
    """Whether an answer is one option as a letter, and another as a text."""
    return len({meanings["letter"], meanings["text"]} - {None}) > 1


def resolve(answer: str, index_by_format: dict[str, int], formats: Sequence[str], n_choices: int) -> int:
    """One row's answer as an index."""
    for name in formats:
        if name in index_by_format:
            return index_by_format[name]
    if formats[0] == "label":
        raise BadRow(f"its key {answer!r} is none of its labels; if the keys are no labels, pass answer_format=")
    raise BadRow(f"the answer {answer!r} is not exactly one of its {n_choices} options")
