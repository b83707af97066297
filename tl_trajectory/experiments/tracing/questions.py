"""The tokens of a prompt with some reasoning: to be continued, or closed by the cue."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ...errors import TrajectoryError
from ...models.text.chat import THINKING, Rendered, thinking_end
from ...models.text.tokens import Encoded, Encoder, FixedIds
from ...prompts.children import child_of
from ...prompts.prompt import Prompt, without_answer
from .cuts import Chain, cue_line

CUE = "Answer:"
OWN_FIELDS = ("step", "n_steps", "sentence", "chain_status")
# A last line such as "A:" or "Réponse :" asks for the answer, unless it asks for the reasoning.
CUE_LINE = re.compile(r"(?<=\n)(?!.*(think|thought|reason|step|solution|expla|work))\w+( \w+){0,2} ?[:：]\s*\Z", re.I)


def _cue_start(prompt: Prompt, cue: str | None) -> int:
    """Where the prompt's own cue starts, with or without a span; the text's end if it has none."""
    text = prompt.text
    if prompt._cue_start() < len(text):
        return prompt._cue_start()
    closing = re.compile(rf"(?<!\w)(final )?({re.escape((cue or CUE).strip())}|{CUE})\s*\Z", re.IGNORECASE)
    match = (None if cue else CUE_LINE.search(text)) or closing.search(text)
    return match.start() if match else len(text)


@dataclass(frozen=True)
class Question:
    """A prompt without its cue, ready for a chain.

    Attributes:
        asked: The prompt with only that text, and no options.
        rendered: That, up to where the model writes.
    """

    encoder: Encoder
    prompt: Prompt
    asked: Prompt
    rendered: Rendered
    cue: str
    opening: str

    @classmethod
    def of(cls, encoder: Encoder, prompt: Prompt, cue: str | None, opening: str) -> "Question":
        cue_start = _cue_start(prompt, cue)
        text = prompt.text[:cue_start]
        if not text.strip():
            raise TrajectoryError(f"{prompt.name} has no text before its cue, so there is nothing to reason about.")
        before_the_cue = {name: span for name, span in prompt.spans.items() if span[0] < cue_start and name != "cue"}
        spans = {name: (start, min(end, cue_start)) for name, (start, end) in before_the_cue.items()}
        text = text if text[-1].isspace() else text + "\n"
        asked = replace(without_answer(prompt), text=text, spans=spans)
        rendered = encoder.chat.render(asked) if encoder.chat else Rendered.as_it_is(text)
        return cls(encoder, prompt, asked, rendered, cue or prompt.text[cue_start:] or CUE, opening)

    def start(self) -> Encoded:
        """What the model continues."""
        return self.encoder.encode_rendered(self.asked, replace(self.rendered, text=self.rendered.text + self.opening))

    @property
    def turn(self) -> str:
        """What opens the model's turn, and may open a thinking block."""
        if self.encoder.chat:
            return self.encoder.chat.generation
        return next((start for start, _ in THINKING if self.asked.text.rstrip().endswith(start)), "")

    def is_answered(self, ids: list[int]) -> bool:
        """Whether the model has finished a line that starts with the cue."""
        decode = self.encoder.tokenizer.decode
        if "\n" not in decode(ids[-1:]):
            return False
        line = cue_line(text := decode(ids), self.cue, self.turn, self.opening)
        return line is not None and bool(line["stated"].strip(" *")) and line.end() < len(text)

    def rows(self, chain: Chain) -> list[Encoded]:
        """One for each cut."""
        rows = []
        for step, (cut, sentence) in enumerate([(0, ""), *chain.steps]):
            own_fields = dict(zip(OWN_FIELDS, (step, len(chain.steps), sentence, chain.status), strict=True))
            reasoning = self.reasoning(chain, cut)
            before = self.before(reasoning) if chain.ids is None or not reasoning else self.rendered.text
            n_edges = bisect_left(chain.edges, cut) + 1
            written = FixedIds(chain.ids[: n_edges - 1], chain.edges[:n_edges]) if chain.ids and cut else None
            rows.append(self.row(step, before, reasoning, written, own_fields))
        return rows

    def reasoning(self, chain: Chain, cut: int) -> str:
        """The opening, and the chain up to this character."""
        space = " " if chain.ids is None and cut and self.opening and not self.opening[-1].isspace() else ""
        return self.opening + space + chain.text[:cut]

    def before(self, reasoning: str) -> str:
        """The text ahead of reasoning that is given. Outside thinking, it opens a reply as in `trace`."""
        chat = self.encoder.chat
        if chat and not thinking_end(self.turn + reasoning) and not thinking_end(chat.generation):
            return self.rendered.text.removesuffix(chat.generation) + chat.answer
        return self.rendered.text

    def row(
        self,
        step: int,
        before: str,
        reasoning: str,
        written: FixedIds | None,
        own_fields: Mapping[str, object],
        is_closed: bool = True,
    ) -> Encoded:
        """The tokens of some reasoning, whose end the model may have `written`. The cue follows if it `is_closed`."""
        start = len(self.asked.text)
        spans = dict(self.asked.spans) | ({"reasoning": (start, start + len(reasoning))} if reasoning else {})
        text = reasoning
        if is_closed:
            text += thinking_end(self.turn + reasoning) or ("\n" if reasoning and not reasoning.endswith("\n") else "")
            spans["cue"] = (start + len(text), start + len(text + self.cue))
            text += self.cue
        whole = replace(self.prompt if is_closed else self.asked, text=self.asked.text + text, spans=spans)
        own_part = (len(before), len(before + text), start - len(before))
        rendered = Rendered(before + text, (self.rendered.parts[0], own_part))
        if written:
            n_earlier = len(before + reasoning) - written.edges[-1]
            written = replace(written, edges=[n_earlier + edge for edge in written.edges])
        row = self.encoder.encode_rendered(child_of(whole, step, own_fields), rendered, written)
        return replace(row, whole_spans={"reasoning": row.spans.get("reasoning", range(0))})
