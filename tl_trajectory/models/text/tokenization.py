"""The keywords that say how text becomes tokens, and where those are read."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from ...errors import TrajectoryError, check_choice, check_count, check_flags, is_integer
from ...prompts.prompt import Prompt
from .option_tokens import GivenTokens

TooLong = Literal["error", "cut", "cut_end", "skip"]
ALWAYS_RECORDED = ("position", "bos", "eos", "chat", "system", "max_tokens", "too_long")


class TextOptions(TypedDict, total=False):
    """The keywords that say how text becomes tokens. `trace` documents them."""

    bos: bool | None
    eos: bool
    chat: bool
    system: str | None
    max_tokens: int | None
    too_long: TooLong
    chat_template_kwargs: Mapping[str, Any] | None
    chat_date: str | None


class TokenOptions(TextOptions, total=False):
    """Those, and where the tokens are read."""

    position: int | str | None


def with_chat(options: Mapping[str, Any], prompts: Sequence[Prompt]) -> dict[str, Any]:
    """The keywords, with the chat template on if every prompt is a conversation."""
    are_conversations = bool(prompts) and all(prompt.is_chat for prompt in prompts)
    return {"chat": True, **options} if are_conversations else dict(options)


@dataclass(frozen=True, kw_only=True)
class Tokenization:
    """How text becomes tokens, and where it is read. `trace` documents the fields."""

    position: int | str | None = None
    bos: bool | None = None
    eos: bool = False
    chat: bool = False
    system: str | None = None
    max_tokens: int | None = None
    too_long: TooLong = "error"
    chat_template_kwargs: Mapping[str, Any] | None = None
    chat_date: str | None = None
    option_tokens: GivenTokens = None

    def __post_init__(self) -> None:
        check_choice("too_long", self.too_long, ("error", "cut", "cut_end", "skip"))
        check_count("max_tokens", self.max_tokens)
        check_flags(bos=self.bos, eos=self.eos, chat=self.chat)
        for name in ("system", "chat_template_kwargs", "chat_date"):
            if getattr(self, name) is not None and not self.chat:
                raise TrajectoryError(f"{name}= needs the chat template. Pass chat=True as well.")
        if not isinstance(self.system, str | None) or not isinstance(self.chat_template_kwargs, Mapping | None):
            raise TrajectoryError("system= takes a text, and chat_template_kwargs= a dictionary.")
        if not isinstance(self.option_tokens, Mapping | None) and str(self.option_tokens) != "first":
            raise TrajectoryError('option_tokens= takes "first", or a dictionary from each option to its token ids.')
        try:
            datetime.date.fromisoformat(self.chat_date or "2000-01-01")
        except (ValueError, TypeError):
            raise TrajectoryError(f"chat_date={self.chat_date!r} must be a text such as '2026-01-31'.") from None
        if not (self.position is None or isinstance(self.position, str) or is_integer(self.position)):
            raise TrajectoryError(f"position={self.position!r} must be a token index or the name of a span.")

    def record(self) -> dict[str, Any]:
        """These settings, for provenance. One that is new is left out at its default, so that old folders resume."""
        recorded = {name: getattr(self, name) for name in ALWAYS_RECORDED}
        if self.chat_template_kwargs:
            recorded["chat_template_kwargs"] = dict(sorted(self.chat_template_kwargs.items()))
        return recorded
