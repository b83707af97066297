"""Telling where a model gives its answer from where it reasons."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .prompt import Prompt

ANNOUNCEMENT = r"(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))\W*(?::|\b(?:is|must be|would be|will be)\b))"
HEADING = re.compile(r"\W*(the )?(final |correct )?answer( is)?\W*", re.IGNORECASE)
# These need no list of answers: a box, the mark of GSM8K, or an announcement of a number or of one or two words.
ANY_ANSWER = re.compile(rf"\\boxed\b|^#### *-?\d[\d,.]*$|{ANNOUNCEMENT}\W*(?:\d.*|(?!not\b)\w+(?: \w+)?\W*)$")
CONCLUSION = re.compile(r"\W*(so|thus|therefore|hence|in conclusion)\b", re.IGNORECASE)
ENDORSEMENT = re.compile(r"\W*(is|must be) (the |my )?(correct|right|best|answer|final)\b", re.IGNORECASE)
# The end of a clause that rules out what it names next, or leaves it open.
DENIAL = re.compile(
    r"(\b(not|cannot|nor|neither|never|if|whether|out|eliminates?)\b|n['’]t\b)[^,;:]*$|\b(or|and)\W*$", re.IGNORECASE
)
UNSPACED = r"[\u0e00-\u0eff\u3040-\u9fff\uac00-\ud7af]"  # scripts in which the next word or particle follows at once
WORD_START = rf"(?:(?<!\w)|(?<={UNSPACED})|(?={UNSPACED}))"
WORD_END = rf"(?:(?!\w|[.,]\d)|(?={UNSPACED})|(?<={UNSPACED}))"
CLOSE = re.compile(rf"\W*{UNSPACED}{{0,4}}\W*")  # stops and brackets, and a copula such as です
NUMBER = re.compile(r"-?\d[\d,.]*")


@dataclass(frozen=True)
class Verdicts:
    """The ways in which a reply can name an answer to one prompt. Apart from those names, the phrases are English.

    Attributes:
        labels: For each option that is a letter or a number, a pattern of it, with or without its text.
        texts: A pattern for each option's words, or for the open answer.
        asks_a_number: Whether the answer is an open one, and a number.
    """

    labels: list[str]
    texts: list[str]
    asks_a_number: bool

    @classmethod
    def of(cls, prompt: Prompt, stated: str = "") -> "Verdicts":
        """`stated` is the answer that the model itself gave behind the cue, if any."""
        if prompt.answer_kind == "open":
            return cls([], _patterns([str(prompt.answer), stated]), bool(NUMBER.fullmatch(str(prompt.answer).strip())))
        labels = []
        texts = [*prompt.choices, *(word for words in prompt.word_sets for word in words if isinstance(word, str))]
        for option in () if prompt.choices else prompt.options:
            start, end = prompt.spans.get(f"option_{option}", (0, 0))
            text = prompt.text[start:end].removeprefix(option).strip(".): \n")
            if text or (len(option) == 1 and option.isupper()):
                labels.append(rf"{re.escape(option)}(?:\W+(?i:{re.escape(text)}))?" if text else option)
            texts.append(text or ("" if option in labels else option))
        return cls(labels, _patterns(texts), False)

    def opens(self, reply: str) -> bool:
        """Whether a reply starts with an answer, and not with a list of the options or of its steps."""
        names = "|".join([*self.labels, *self.texts])
        announced = rf"[^.!?\n]{{0,20}}{ANNOUNCEMENT}\W*(?:{names}|\d+){WORD_END}"
        if re.match(rf"\W*{announced}", reply):
            return True
        named = rf"^[^\w\n]*(?:{names})(?:[^\w\n]*$|(?<!\d)[*)]*[.,!)。、])"
        listed = {label for label in self.labels if re.search(rf"^\W*{label}[.):]", reply, re.MULTILINE)}
        return bool(re.match(named, reply.lstrip(), re.MULTILINE)) and len(listed) < 2

    def gives(self, sentence: str, is_last: bool) -> bool:
        """Whether a sentence at a chain's end gives an answer. One that only works it out counts if it is the last."""
        if HEADING.fullmatch(sentence) or ANY_ANSWER.search(sentence):
            return True
        concludes = bool(CONCLUSION.match(sentence))
        if concludes and is_last and self.asks_a_number and NUMBER.search(sentence):
            return True
        for name in [*self.labels, *self.texts]:
            for match in re.finditer(f"{WORD_START}(?:{name}){WORD_END}", sentence):
                before = sentence[: match.start()]
                after = sentence[match.end() :]
                is_denied = DENIAL.search(before) or re.match(r" (is not|isn['’]t|cannot|is wrong|is incorrect)", after)
                is_stated = concludes or ENDORSEMENT.match(after) or re.search(ANNOUNCEMENT + r"\W*$", before)
                closes = CLOSE.fullmatch(after) and (is_last or name in self.labels or CLOSE.fullmatch(before))
                if (is_stated or closes) and not is_denied:
                    return True
        return False


def _patterns(texts: Iterable[str]) -> list[str]:
    names = (text.strip("*. \n") for text in texts)
    return [f"(?i:{re.escape(name)})" for name in names if name]
