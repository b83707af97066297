"""Putting a prompt into a chat template, so that it is read where the model writes its answer."""

import datetime
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from ...errors import TrajectoryError, warn
from ...prompts.hashing import digest
from ...prompts.prompt import Prompt
from ...prompts.turns import SYSTEM_ROLES
from ...work.settings import Settings
from ..loading.origins import is_tekken

# Private characters that stand in for the two messages.
USER = "\ue000"
ASSISTANT = "\ue001"
THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
DEFAULT_DATE = "2024-07-26"  # which Llama's templates write where they are not told the day
LOOKS_LIKE_A_CUE = re.compile(r"\n(.{1,30}[:：] *)\Z")
# Arguments of `apply_chat_template` that decide where the prompt ends, or what it returns.
OURS = frozenset({"add_generation_prompt", "continue_final_message", "tokenize", "conversation", "return_tensors"})


@dataclass(frozen=True)
class Rendered:
    """A prompt in its template.

    Attributes:
        parts: For each piece of the prompt, its start and end in `text`, and what to add to get to the prompt's.
    """

    text: str
    parts: tuple[tuple[int, int, int], ...]

    @classmethod
    def as_it_is(cls, text: str) -> "Rendered":
        return cls(text, ((0, len(text), 0),))

    def in_prompt(self, start: int, end: int) -> tuple[int, int] | None:
        """The prompt's characters that these are; None if they are the template's."""
        for low, high, shift in self.parts:
            if start < high and end > low:
                return max(start, low) + shift, min(end, high) + shift
        return None


def _is_thinking(opening: str) -> bool:
    return any(opening.rfind(start) > opening.rfind(end) for start, end in THINKING)


def thinking_end(written: str) -> str:
    """What closes the thinking block in which an assistant's turn so far ends; "" if it ends in none."""
    blocks = [*THINKING, ("<|channel|>analysis", "<|end|><|start|>assistant<|channel|>final<|message|>")]
    end = next((end for start, end in blocks if written.rfind(start) > written.rfind(end)), "")
    if end != "</think>":
        return end
    return "</think>\n\n" if written.endswith("\n") else "\n</think>\n\n"


class Chat:
    """One model's chat template, with the user's settings.

    Attributes:
        generation: What the template puts after the user's message when the model is to write.
        answer: What it puts there before an answer that the assistant has written.
        turn_markers: The special tokens with which it ends a message and opens the next.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model_name: str, settings: Settings) -> None:
        arguments: Mapping[str, Any] = settings.chat_template_kwargs or {}
        if is_tekken(tokenizer):
            raise TrajectoryError(
                f"{model_name} has a Tekken tokenizer, which takes no chat template. Pass tokenizer=AutoTokenizer"
                ".from_pretrained(name, mistral_format=False), or uninstall mistral-common."
            )
        template = str(arguments.get("chat_template") or tokenizer.chat_template or "")
        if not template:
            raise TrajectoryError(f"{model_name} has no chat template. Leave out chat=True.")
        if refused := OURS.intersection(arguments):
            raise TrajectoryError(f"chat_template_kwargs cannot set {min(refused)}. End the prompt with a cue instead.")
        if unused := [name for name in arguments if name != "chat_template" and name not in template]:
            warn(f"The chat template of {model_name} does not use {unused[0]}, so that argument has no effect.")
        day = datetime.date.fromisoformat(settings.chat_date or DEFAULT_DATE)
        self.date = day.isoformat() if "strftime_now" in template else None
        self.tokenizer = tokenizer
        self.model_name = model_name
        self.arguments = dict(arguments)
        if self.date:  # a template takes only plain data, so the date is written into it
            own_template = tokenizer.get_chat_template(arguments.get("chat_template"))
            self.arguments["chat_template"] = TODAY.sub(lambda call: json.dumps(day.strftime(call[2])), own_template)
        self.system = [] if settings.system is None else [{"role": "system", "content": settings.system}]
        self.starts: dict[str, int] = {}
        asked = self._apply(USER)
        self.generation = asked[asked.rfind(USER) + 1 :]
        self.before_message = asked[: asked.rfind(USER)].removeprefix(tokenizer.bos_token or "")
        special = tokenizer.get_added_vocab()
        self.turn_markers = [token for token in special if token.strip() and token in self.generation]
        opening = self._answer_opening()
        self.answer = opening + thinking_end(opening)  # or the answer would be read as a thought
        closes_thinking = any(end in self.answer for _, end in THINKING)
        self.skips_thinking = _is_thinking(self.generation) and not closes_thinking

    def _apply(self, message: str, reply: str | None = None, prompt: Prompt | None = None) -> str:
        """The template around a message, with the earlier turns and the tools of `prompt`."""
        earlier = [{"role": role, "content": content} for role, content in prompt.history] if prompt else []
        arguments = self.arguments | {"tools": list(prompt.tools)} if prompt and prompt.tools else self.arguments
        messages = [*self.system, *earlier, {"role": "user", "content": message}]
        if reply is not None:
            messages.append({"role": "assistant", "content": reply})
        ending = {"add_generation_prompt" if reply is None else "continue_final_message": True}
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **ending, **arguments))
        except Exception as error:  # templates raise their own errors, such as for a system role
            raise TrajectoryError(f"The chat template of {self.model_name} refused a prompt: {error}") from error

    def _start(self, prompt: Prompt) -> int:
        """Where the user's last message begins in the templated text."""
        key = digest(prompt.history, prompt.tools)
        if key not in self.starts:
            self.starts[key] = self._apply(USER, prompt=prompt).rfind(USER)
        return self.starts[key]

    def _check_tools(self, prompt: Prompt) -> None:
        if "tools" in self.arguments:
            raise TrajectoryError(f"{prompt.name} has tools of its own. Leave them out of chat_template_kwargs=.")
        if self._apply(USER, prompt=prompt) == self._apply(USER, prompt=replace(prompt, tools=())):
            raise TrajectoryError(
                f"{prompt.name} has tools, which the chat template of {self.model_name} does not write. Leave them "
                'out, or pass a template that does as chat_template_kwargs={"chat_template": …}.'
            )

    def _answer_opening(self) -> str:
        try:
            replied = self._apply(USER, ASSISTANT)
        except TrajectoryError:  # the template writes no assistant's messages
            return self.generation
        opening = replied[replied.rfind(USER) + 1 : replied.rfind(ASSISTANT)]
        # Some templates add an empty, closed thinking block only when the model is to write.
        is_longer = self.generation.startswith(opening) and not _is_thinking(self.generation)
        return self.generation if is_longer else opening

    def cue_start(self, prompt: Prompt) -> int:
        """Where the assistant's turn opens: at the span ``cue``, or at a last line such as "Answer:"."""
        text = prompt.text
        if "cue" in prompt.spans:
            start, end = prompt.spans["cue"]
            if text[end:].strip() and prompt.answer_kind != "none":
                raise TrajectoryError(
                    f"{prompt.name} goes on after its span 'cue', which is to open the assistant's turn. Let that span "
                    "close the text, or give it another name."
                )
            return int(start) if text[:start].strip() and not text[end:].strip() else len(text)
        line = None if prompt.is_chat else LOOKS_LIKE_A_CUE.search(text)
        if line is None or not text[: line.start()].strip():
            return len(text)
        if len(line[1].split()) == 1:
            return line.start(1)
        if prompt.answer_kind == "none":
            return len(text)
        raise TrajectoryError(
            f"{prompt.name} ends with {line[1]!r}, which may open the assistant's turn or close the user's. Make it a "
            "span named 'cue' for the first, or give the text as a user's message, as to Prompt.chat, for the second."
        )

    def render(self, prompt: Prompt) -> Rendered:
        """The prompt as the user's message, and its closing cue as the start of the assistant's."""
        text = prompt.text
        self._refuse_templated(prompt)
        if self.system and any(role in SYSTEM_ROLES for role, _ in prompt.history):
            raise TrajectoryError(f"{prompt.name} has a system message of its own. Leave out system=.")
        if prompt.tools:
            self._check_tools(prompt)
        cue_start = self.cue_start(prompt)
        message = text[:cue_start].strip()
        cue = text[cue_start:]
        templated = self._apply(message, prompt=prompt)
        start = self._start(prompt)
        if start < 0 or not (templated.startswith(message, start) and templated.endswith(self.generation)):
            raise TrajectoryError(f"The chat template rewrites {prompt.name}. Apply it yourself, without chat=True.")
        is_asked = bool(cue) or prompt.answer_kind != "none"
        if is_asked and self.skips_thinking:
            warn(
                f"The chat template of {self.model_name} opens a thinking block, so the model thinks before it "
                "answers, but the answer is read without any thinking. If the template can turn that off, pass "
                'chat_template_kwargs={"enable_thinking": False}.'
            )
        before_cue = templated.removesuffix(self.generation) + (self.answer if is_asked else self.generation)
        indent = len(text) - len(text.lstrip())
        message_part = (start, start + len(message), indent - start)
        cue_part = (len(before_cue), len(before_cue) + len(cue), cue_start - len(before_cue))
        return Rendered(before_cue + cue, (message_part, cue_part))

    def _refuse_templated(self, prompt: Prompt) -> None:
        """A special token of the template gives it away, or else the words on both sides of a user's message."""
        text = prompt.text
        markers = [token for token in self.turn_markers if token in text[: prompt._cue_start()]]
        around = [*self.before_message.split()[-1:], *self.generation.split()[:1]]
        if len(around) == 2 and around[1] in text.partition(around[0])[2] and not prompt.is_chat:
            markers += around
        if markers:
            raise TrajectoryError(
                f"{prompt.name} holds {markers[0]!r}, so it is in a chat template already, and would get a second "
                "one. Pass chat=False, or give its messages without the template."
            )
