"""How a multiple-choice question becomes text with named spans."""

import string
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count, islice, product


@dataclass(frozen=True)
class Template:
    """The fixed wording around a question. Its parts are joined as they are, never formatted.

    Attributes:
        instruction: The opening line. ``None`` is MMLU's usual line, which names the prompt's
            ``subject`` if it has one; ``""`` is no line.
        question: Put before the question.
        separator: Put between an option's label and its text.
        cue: The last line, at whose end the answer is read.

    Example:
        >>> bare = tlt.Template(instruction="", question="Q: ", cue="A:")
        >>> tlt.Prompt.multiple_choice("2 + 2?", ["3", "4"], "B", template=bare).text
        'Q: 2 + 2?\\nA. 3\\nB. 4\\nA:'
    """

    instruction: str | None = None
    question: str = "Question: "
    separator: str = ". "
    cue: str = "Answer:"

    def render(
        self, question: str, options: dict[str, str], examples: Sequence[str], subject: object, passage: str = ""
    ) -> tuple[str, dict[str, tuple[int, int]]]:
        """Return the text and its spans. A span includes its line end, so it deletes cleanly."""
        instruction = self.instruction
        if instruction is None:
            about = f" about {subject.replace('_', ' ')}" if subject and isinstance(subject, str) else ""
            instruction = f"The following are multiple choice questions (with answers){about}."
        parts = {
            "instruction": instruction and instruction + "\n\n",
            "examples": "".join(example + "\n\n" for example in examples),
            "passage": passage and passage + "\n",
            "question": self.question + question + "\n",
            **{f"option_{label}": label + self.separator + choice + "\n" for label, choice in options.items()},
            "cue": self.cue,
        }
        spans = {}
        start = 0
        for name, part in parts.items():
            if part:
                spans[name] = (start, start + len(part))
                start += len(part)
        return "".join(parts.values()), spans


def letters(n: int) -> tuple[str, ...]:
    """The first `n` labels of A … Z, AA, AB, …"""
    spellings = chain.from_iterable(product(string.ascii_uppercase, repeat=length) for length in count(1))
    return tuple(map("".join, islice(spellings, n)))
