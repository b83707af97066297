"""Where an answer meets the text before it, and which tokens it has there."""

from dataclasses import dataclass, replace

from transformers import PreTrainedTokenizerBase

from ...errors import TrajectoryError
from ...prompts.joining import join_between, usual_join
from ...prompts.prompt import Prompt
from ..network import Network

TAIL = 40  # the characters of the last word on which a join may depend
RARE_LETTER = "ж"  # with which hardly a token goes on into another script


@dataclass(frozen=True)
class Seam:
    """The end of a context, as its answers meet it.

    Attributes:
        tail: Its last word, and any line breaks behind that.
        gap: The spaces that came after the tail, with which every answer now starts.
        join: What follows the gap; None for what one would write there.
        n_moved: How many closing characters of the text are not fed.
        runs_on: Whether answers continue this very text. Those of T5's decoder do not.
    """

    tail: str
    gap: str
    join: str | None
    n_moved: int
    runs_on: bool

    @classmethod
    def after(cls, text: str, join: str | None, runs_on: bool) -> "Seam":
        """The seam behind a text, whose closing spaces all move to the answer."""
        context = text.rstrip(" ")
        end = context[-TAIL:]
        last_word = end.rindex(end.split()[-1]) if end.strip() else 0
        gap = text[len(context) :]
        return cls(end[last_word:], gap, join, len(gap), runs_on)

    def moving(self, n_spaces: int) -> "Seam":
        """This seam, if only the last `n_spaces` of the gap leave the context."""
        return replace(self, tail=self.tail + self.gap[n_spaces:], gap=self.gap[:n_spaces], n_moved=n_spaces)

    def spelled(self, prompt: Prompt, answer: str) -> str:
        """An answer with all that stands between the context and it."""
        before = self.tail + self.gap
        if self.join is None and not self.runs_on:
            return self.gap + usual_join(before, answer) + answer
        return self.gap + join_between(prompt.name, before, answer, self.join) + answer


class Speller:
    """Encodes what follows a context, and drops none of it."""

    def __init__(self, net: Network, tokenizer: PreTrainedTokenizerBase) -> None:
        self.net = net
        self.tokenizer = tokenizer
        self.known: dict[tuple[tuple[str, ...], str], list[int]] = {}

    def encode(self, text: str) -> list[int]:
        """The tokens of a text on its own, without special ones."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def behind(self, context: str, context_ids: list[int], text: str) -> list[int] | None:
        """The tokens that `text` adds to those of the context; None if a token spans the two."""
        together = self.encode(context + text)
        return together[len(context_ids) :] if together[: len(context_ids)] == context_ids else None

    def apart(self, context: str, text: str) -> list[int]:
        """The tokens of `text` behind a context that keeps its own tokens.

        On its own, a text may get the mark of a word's start, which reads as a space. So it is put behind a stand-in.
        """
        stand_ins = (RARE_LETTER, "\n") if context[-1:].isalnum() else ("\n",)
        if (stand_ins, text) not in self.known:
            attempts = (self.behind(stand_in, self.encode(stand_in), text) for stand_in in stand_ins)
            self.known[stand_ins, text] = next((tokens for tokens in attempts if tokens), self.encode(text))
        return self.known[stand_ins, text]

    def option(self, seam: Seam, text: str) -> list[int]:
        """The tokens of an option's joined spelling."""
        return self.encode(text) if self.net.single_step else self.apart(seam.tail, text)

    def lacks_a_part(self, tokens: list[int], text: str) -> bool:
        """Whether the tokenizer's unknown token stands for some of the text."""
        return self.tokenizer.unk_token_id in tokens and self.tokenizer.unk_token not in text

    def starts_with_a_space(self, token: int) -> bool:
        """Whether the token brings a space of its own."""
        stand_in = self.encode(RARE_LETTER)
        try:
            both = self.tokenizer.decode([*stand_in, token])
        except OverflowError:
            raise TrajectoryError(f"{token} is no token id of {self.net.name}.") from None
        return both.startswith(f"{self.tokenizer.decode(stand_in)} ")
