"""The keyword options that `trace` and every experiment share."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from transformers import PreTrainedTokenizerBase

from ..errors import TrajectoryError, check_choice, check_count, check_flags, listing
from ..lenses.lens import LensChoice, check_lens
from ..models.network import Stack
from ..models.text.option_tokens import GivenTokens
from ..models.text.tokenization import TextOptions, Tokenization, TokenOptions, with_chat
from ..prompts.prompt import Prompt
from ..results.storage.folder import RunFolder
from ..work.options import WorkOptions

TEMPLATE_HINT = " Arguments of a chat template go in chat_template_kwargs={…}."


class TokenizerOptions(TokenOptions, total=False):
    """The keywords that decide which tokens are fed, and where they are read."""

    stack: Stack | None
    tokenizer: PreTrainedTokenizerBase | None


class ModelOptions(TextOptions, total=False):
    """The keywords that `trace` takes besides those that it names. It documents them."""

    stack: Stack | None
    tokenizer: PreTrainedTokenizerBase | None
    option_tokens: GivenTokens
    transfer: bool
    load: Mapping[str, Any] | None
    layout: Literal["auto", "plain"]
    batch_size: int | None
    batch_tokens: int | None
    progress: bool
    overwrite: bool
    workers: int | None
    shard: tuple[int, int] | None


class Options(ModelOptions, total=False):
    """The keywords that every experiment takes."""

    lens: LensChoice
    position: int | str | None
    out: str | Path | None


@dataclass(frozen=True, kw_only=True)
class Settings(Tokenization, WorkOptions):
    """Those keywords, checked."""

    lens: LensChoice = "norm"
    transfer: bool = False
    stack: Stack | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    load: Mapping[str, Any] | None = None
    layout: Literal["auto", "plain"] = "auto"
    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("layout", self.layout, ("auto", "plain"))
        check_lens(self.lens)
        check_flags(transfer=self.transfer)
        check_count("batch_size", self.batch_size)
        self.check_work()

    @classmethod
    def of(cls, options: Mapping[str, Any], prompts: Sequence[Prompt] = ()) -> "Settings":
        """Settings from keyword arguments; a misspelt one is an error."""
        refuse_unknown(options, [field.name for field in fields(cls)])
        settings = cls(**with_chat(options, prompts))
        return settings._with_the_folders_date() if settings.chat and not settings.chat_date else settings

    def _with_the_folders_date(self) -> "Settings":
        """A template may hold the date. That of a folder stays the one with which it was begun."""
        starts_anew = self.overwrite and self.shard is None
        if self.out is None or starts_anew or not RunFolder(self.out).is_started():
            return self
        return replace(self, chat_date=RunFolder(self.out).frame().attrs.get("chat_date"))


def refuse_unknown(options: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse keywords that would have no effect."""
    if unknown := options.keys() - set(known):
        hint = TEMPLATE_HINT if "enable_thinking" in unknown else ""
        raise TrajectoryError(f"There is no option {listing(sorted(unknown))}.{hint} They are: {listing(known, 30)}.")
