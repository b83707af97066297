"""Telling where a model gives its answer from where it reasons."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import dropwhile

from .prompt import Prompt

ANNOUNCEMENT = r"(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))\W*(?::|\b(?:is|must be|would be|will be)\b))"
HEADING = re.compile(r"\W*(the )?(final |correct )?answer( is)?\W*", re.IGNORECASE)
# These need no list of answers: a box, the mark of GSM8K, or an announcement of a number or of one or two words.
ANY_ANSWER = re.compile(rf"\\boxed\b|</answer>|^#### *-?\d[\d,.]*$|{ANNOUNCEMENT}\W*(?:\d.*|(?!not\b)\w+(?: \w+)?\W*)$")
CONCLUSION = re.compile(r"^\W*(so|thus|therefore|hence|this means)\b|\bin (conclusion|total)\b|\baltogether\b", re.I)
CHOICE = re.compile(rf"({ANNOUNCEMENT}|\b(choose|pick|select|go with))( option| choice)?\W*$")
ENDORSEMENT = re.compile(r"\W*(is|must be) (the |my )?(correct|right|best|answer|final)\b", re.IGNORECASE)
COURTESY = re.compile(r"\W*((I )?hope (this|that|it) helps|(please )?let me know|feel free to)\b", re.IGNORECASE)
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
        open_answer: The prompt's answer, if it has no options.
        stated: The answer that the model itself gave behind the cue, if any.
    """

    labels: list[str]
    texts: list[str]
    open_answer: str
    stated: str

    @classmethod
    def of(cls, prompt: Prompt, stated: str = "") -> "Verdicts":
        """The names of a prompt's options, or of its open answer."""
        if prompt.answer_kind == "open":
            return cls([], _patterns([str(prompt.answer), stated]), str(prompt.answer).strip(), stated)
        labels = []
        texts = [*prompt.choices, *(word for words in prompt.word_sets for word in words if isinstance(word, str))]
        for option in () if prompt.choices else prompt.options:
            start, end = prompt.spans.get(f"option_{option}", (0, 0))
            text = prompt.text[start:end].removeprefix(option).strip(".): \n")
            if text or (len(option) == 1 and option.isupper()):
                labels.append(rf"{re.escape(option)}(?:\W+(?i:{re.escape(text)}))?" if text else option)
            texts.append(text or ("" if option in labels else option))
        return cls(labels, _patterns(texts), "", stated)

    def opens(self, reply: str) -> bool:
        """Whether a reply starts with an answer, and not with a list of the options or of its steps."""
        names = "|".join([*self.labels, *self.texts])
        reply = re.sub(r"^(Sure|Certainly|Of course)[!.,]\s*", "", reply.lstrip())
        if re.match(rf"\W*[^.!?\n]{{0,20}}{ANNOUNCEMENT}\W*(?:{names}|\d+){WORD_END}", reply):
            return True
        lead_in = r"[^\w\n]*(?:Option |It is |It['’]s )?"
        named = rf"{lead_in}(?:{names})(?:[^\w\n]*$|(?<!\d)[*)]*[.,!)。、]| because\b)"
        listed = {label for label in self.labels if re.search(rf"(^|\. ){lead_in}{label}[.):]", reply, re.MULTILINE)}
        return bool(re.match(named, reply, re.MULTILINE)) and len(listed) < 2

    def n_closing(self, sentences: Sequence[str]) -> int:
        """How many sentences at a chain's end give an answer, or take leave behind it."""
        backwards = list(dropwhile(COURTESY.match, reversed(sentences)))
        n_verdicts = 0
        while n_verdicts < len(backwards) and self._gives(backwards[n_verdicts], is_last=n_verdicts == 0):
            n_verdicts += 1
        return len(sentences) - len(backwards) + n_verdicts

    def _gives(self, sentence: str, is_last: bool) -> bool:
        """Whether a sentence gives an answer. One that only works it out counts if it is the last."""
        if HEADING.fullmatch(sentence) or ANY_ANSWER.search(sentence):
            return True
        concludes = bool(CONCLUSION.search(sentence))
        if concludes and is_last and NUMBER.fullmatch(self.open_answer) and NUMBER.search(sentence):
            return True
        for name in [*self.labels, *self.texts]:
            for match in re.finditer(f"{WORD_START}(?:{name}){WORD_END}", sentence):
                before = sentence[: match.start()]
                after = sentence[match.end() :]
                if DENIAL.search(before) or re.match(r" (is not|isn['’]t|cannot|is wrong|is incorrect)", after):
                    continue
                is_alone = CLOSE.fullmatch(after) and (name in self.labels or CLOSE.fullmatch(before))
                if concludes or is_alone or ENDORSEMENT.match(after) or CHOICE.search(before):
                    return True
                is_set_off = not before and after.startswith(",")
                is_marked_out = CLOSE.fullmatch(after) or after.startswith(" is the ") or is_set_off
                if is_last and (self.open_answer or (is_marked_out and not self._is_overruled(name))):
                    return True
        return False

    def _is_overruled(self, name: str) -> bool:
        """Whether the model went on to state another of the options' words."""
        return any(re.match(rf"\W*{other}{WORD_END}", self.stated) for other in self.texts if other != name)


def _patterns(texts: Iterable[str]) -> list[str]:
    names = (text.strip("*. \n") for text in texts)
    return [f"(?i:{re.escape(name)})" for name in names if name]
