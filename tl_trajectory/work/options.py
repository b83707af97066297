"""Which of the shared options each function takes, for editors and type checkers. `Settings` describes them all."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from ..lenses.lens import LensChoice
    from ..models.text.option_tokens import GivenTokens


class _EncodingOptions(TypedDict, total=False):
    bos: bool | None
    chat: bool
    system: str | None
    chat_template_kwargs: Mapping[str, object] | None
    chat_date: str | None
    max_tokens: int | None
    too_long: Literal["error", "cut", "cut_end", "skip"]
    tokenizer: PreTrainedTokenizerBase | None


class _BatchOptions(TypedDict, total=False):
    groups: str | None
    load: Mapping[str, Any] | None
    layout: Literal["auto", "plain"]
    batch_size: int | None
    batch_tokens: int | None
    progress: bool


class _FolderOptions(TypedDict, total=False):
    out: str | Path | None
    overwrite: bool
    workers: int | None


class TokenOptions(_EncodingOptions, total=False):
    """How a prompt becomes tokens, and where it is read."""

    position: int | str | None
    eos: bool
    stack: Literal["decoder", "encoder"] | None


class HookOptions(TokenOptions, total=False):
    """Of an edit in the user's own pass."""

    transfer: bool


class CacheOptions(HookOptions, total=False):
    """Of reading the user's own pass."""

    lens: LensChoice
    option_tokens: GivenTokens


class PassOptions(TokenOptions, _BatchOptions):
    """Of work that runs the model and has no folder."""


class UnitOptions(PassOptions, HookOptions):
    """Of such work with a dictionary."""


class PoolingOptions(PassOptions, _FolderOptions, total=False):
    """Of work that depends on all prompts together, and so has no shards."""

    option_tokens: GivenTokens


class WritingOptions(_EncodingOptions, _BatchOptions, _FolderOptions, total=False):
    """Of work that writes text and reads no decision."""

    transfer: bool
    shard: tuple[int, int] | None


class AllOptions(CacheOptions, WritingOptions):
    """All of them."""
