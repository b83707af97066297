"""Which part of a reply is its chain of thought, and where that is cut."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from transformers import PreTrainedTokenizerBase

from ...models.text.chat import THINKING, thinking_end
from ...prompts.prompt import Prompt
from ...prompts.sentences import sentence_spans
from ...prompts.verdicts import Verdicts

CHANNEL = r"(<\|end\|>)?(<\|start\|>assistant)?<\|channel\|>\w+<\|message\|>"  # as gpt-oss writes them
MARKER = re.compile("|".join([CHANNEL, *(re.escape(marker) for pair in THINKING for marker in pair)]))


@dataclass(frozen=True)
class Chain:
    """A chain of thought.

    Attributes:
        steps: For each sentence, the character behind which the chain is cut, and its text.
        ids: The tokens of a chain that the model wrote. `edges` are the characters between them.
    """

    text: str
    steps: Sequence[tuple[int, str]]
    ids: Sequence[int] | None = None
    edges: Sequence[int] = ()
    is_unfinished: bool = False

    @classmethod
    def given(cls, text: str, prompt: Prompt) -> "Chain":
        """A chain of the user's, every sentence of which is a step."""
        text = text.strip()
        return cls(text, [(end, text[start:end]) for start, end in sentence_spans(_prose(text), prompt.options)])

    @property
    def status(self) -> Literal["whole", "empty", "unfinished"]:
        """Only a whole chain says when the answer settles."""
        if self.is_unfinished:
            return "unfinished"
        return "whole" if self.steps else "empty"


@dataclass(frozen=True)
class Reply:
    """What a model wrote before it ended its turn.

    Attributes:
        edges: The characters between the ids.
        is_cut_off: Whether it ran into the limit of tokens.
    """

    text: str
    ids: Sequence[int]
    edges: Sequence[int]
    is_cut_off: bool

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, ids: list[int], most: int) -> "Reply":
        text = tokenizer.decode(ids)
        starts = (tokenizer.decode(ids[:end]) for end in range(len(ids) + 1))
        # A token that ends within a character decodes to �, and does not yet count for that character.
        lengths = [len(start) if text.startswith(start) else len(start.rstrip("�")) for start in starts]
        edges = [min(edge, len(text)) for edge in accumulate(lengths, max)]
        return cls(text, ids, edges, len(ids) == most)

    def chain(self, prompt: Prompt, cue: str, turn: str, opening: str) -> Chain:
        """The reasoning ahead of the answer, cut between tokens. `turn` and `opening` stand before the reply."""
        prose = _prose(self.text)
        answer_line = cue_line(self.text, cue, turn, opening)
        verdicts = Verdicts.of(prompt, answer_line["stated"] if answer_line else "")
        sentences = sentence_spans(prose[: answer_line.start() if answer_line else None], prompt.options)
        # What the model says first, outside any thinking, may be its answer. All that follows is then no reasoning.
        aloud = next((start for start, _ in sentences if not thinking_end(turn + opening + self.text[:start])), None)
        opens_with_answer = aloud is not None and verdicts.opens(prose[aloud:])
        if aloud is not None and opens_with_answer:
            sentences = [span for span in sentences if span[0] < aloud]
        is_unfinished = self.is_cut_off and not (answer_line or opens_with_answer)
        if not is_unfinished:
            n_closing = verdicts.n_closing([self.text[start:end] for start, end in sentences])
            sentences = sentences[: len(sentences) - n_closing]
        cuts: dict[int, int] = {}  # one token can end two sentences
        for start, end in sentences:
            cuts.setdefault(self.edges[bisect_left(self.edges, end)], start)
        steps = [(cut, prose[start:cut].strip()) for cut, start in cuts.items()]
        return Chain(self.text, steps, self.ids, self.edges, is_unfinished)


def cue_line(text: str, cue: str, turn: str, opening: str) -> re.Match[str] | None:
    """The first line outside any thinking block that starts with the cue, plain or in Markdown."""
    words = re.escape(cue.strip()).replace(":", r"\**:")
    word_end = r"\b" if cue.strip()[-1].isascii() and cue.strip()[-1].isalnum() else ""
    for line in re.finditer(rf"^[ \t#*]*{words}{word_end}(?P<stated>.*)", _prose(text), re.MULTILINE):
        continues_the_opening = line.start() == 0 and opening.rpartition("\n")[2].strip()
        if not continues_the_opening and not thinking_end(turn + opening + text[: line.start()]):
            return line
    return None


def _prose(text: str) -> str:
    """The text with line breaks in place of the markers of thinking, so that every character keeps its place."""
    return MARKER.sub(lambda marker: "\n" * len(marker[0]), text)
