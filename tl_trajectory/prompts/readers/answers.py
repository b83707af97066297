"""Reading an answer column: letters, numbers from 0 or from 1, truth values, options' texts, or worked solutions."""

import re
from collections.abc import Sequence

from ...errors import TrajectoryError, listing
from ..template import letters
from .faults import Ambiguous, BadRow

FORMATS = ("letter", "index0", "index1", "text", "truth")
MEANINGS = {
    "letter": "be letters",
    "index0": "count from 0",
    "index1": "count from 1",
    "text": "be the options' texts",
    "truth": "be truth values, with 1 for true",
}
TRUE = (
    "true t yes y correct right valid positive pos good acceptable wahr richtig ja oui vrai sí si sì sim verdadero "
    "verdadeiro vero да верно правда 是 对 對 真 正确 はい 正しい 예 네 참 نعم صحيح हाँ"
).split()
FALSE = (
    "false f no n incorrect wrong invalid negative neg bad unacceptable falsch nein nee non faux não falso нет "
    "неверно ложь 否 错 錯 假 偽 错误 いいえ 誤り 아니요 아니오 거짓 لا خطأ नहीं"
).split()
NEGATION = re.compile(r"(?:not[ _-]|non[ _-]?|不)(.+)")
TRUTH_VALUES = {"1": TRUE, "true": TRUE, "yes": TRUE, "0": FALSE, "false": FALSE, "no": FALSE}
DECORATED = re.compile(r"[(\[]?\s*(\w+?)(?:\.0)?\s*[)\]]?[.:]?")
BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})+)\}")
CONCLUSION = re.compile(r"[.!\n]\s?(?:So,? |Thus,? |Therefore,? )?[Tt]he (?:final )?answer is:? ([^\n]{1,40}?)\.?\Z")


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
        "truth": _place_of_truth(text, choices),
    }
    if not matches and text in ("true", "false"):
        index_by_format["text"] = index_by_format["truth"]
    return {name: index for name, index in index_by_format.items() if index is not None and 0 <= index < len(choices)}


def _place_of_truth(answer: str, choices: Sequence[str]) -> int | None:
    """The option that says what a truth value does, among options that affirm and deny."""
    if answer not in TRUTH_VALUES:
        return None
    words = [bare(choice) for choice in choices]
    denied = {match[1] for word in words if (match := NEGATION.fullmatch(word))}.intersection(words)
    if denied and len(words) == 2:  # such as "toxic" and "not toxic"
        words = ["true" if word in denied else "false" for word in words]
    if set(words).isdisjoint(TRUE) or set(words).isdisjoint(FALSE):
        return None
    places = [place for place, word in enumerate(words) if word in TRUTH_VALUES[answer]]
    return places[0] if len(places) == 1 else None


def formats_of(all_readings: Sequence[dict[str, int]], source: str) -> tuple[str, ...]:
    """The formats in which a whole column is read, the first that fits a row being used."""
    counts = {name: sum(name in index_by_format for index_by_format in all_readings) for name in FORMATS}
    n_labels = sum("label" in index_by_format for index_by_format in all_readings)
    if 2 * n_labels >= len(all_readings) > 0 and n_labels >= counts["text"]:
        return "label", "letter", "text"
    if not any(counts.values()):
        return ("letter",)
    # A small number fits as a place by chance, but most answers do not equal an option's text by chance.
    is_mostly_text = 2 * counts["text"] > len(all_readings)
    rivals = [name for name in FORMATS if counts[name] == max(counts.values()) or (name == "text" and is_mostly_text)]
    if any(len({of_row[name] for name in rivals if name in of_row}) > 1 for of_row in all_readings):
        raise Ambiguous(
            f"The answers in {source} could {' or '.join(MEANINGS[name] for name in rivals)}. "
            f"Settle it with {' or '.join(f'answer_format={name!r}' for name in rivals)}."
        )
    leader = max(rivals, key=counts.__getitem__)
    if leader.startswith("index"):
        # Both a 0 and an n among n options: which rows are the bad ones depends on the format.
        other = "index1" if leader == "index0" else "index0"
        if any(other in index_by_format and leader not in index_by_format for index_by_format in all_readings):
            raise TrajectoryError(
                f"Some answers in {source} count from 0 and others from 1. "
                "Pass answer_format='index0' or 'index1' to have the bad rows named."
            )
    return leader, "text" if leader in ("letter", "truth") else "letter"


def resolve(answer: str, index_by_format: dict[str, int], formats: Sequence[str], choices: Sequence[str]) -> int:
    """One row's answer as an index."""
    for name in formats:
        if name in index_by_format:
            return index_by_format[name]
    if formats[0] == "label":
        raise BadRow(f"its key {answer!r} is none of its labels; if the keys are no labels, pass answer_format=")
    shown = listing((f"{choice!r:.30}" for choice in choices), 4)
    raise BadRow(f"the answer {answer!r:.60} is not exactly one of its {len(choices)} options ({shown})")


def split_solution(text: str) -> tuple[str, str] | None:
    """The chain and its result, if the text is a solution that marks its result. GSM8K writes ``#### 24``."""
    text = text.strip()
    chain, mark, result = text.rpartition("####")
    if mark and chain.strip() and result.strip() and "\n" not in result:
        return chain.rstrip(), result.strip()
    if concluded := CONCLUSION.search(text):
        boxed = BOXED.search(concluded[1])
        return text, (boxed or concluded)[1]
    last_box = BOXED.match(text, max(text.rfind("\\boxed{"), 0))
    return (text, last_box[1]) if last_box and last_box.start() else None
