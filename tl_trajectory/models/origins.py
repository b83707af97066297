"""Where a model came from, and its tokenizer as published."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedTokenizerBase

from ..errors import TrajectoryError, warn
from .guards import quietly


@dataclass(frozen=True)
class Origin:
    """Where a model came from.

    Attributes:
        arguments: What `load_model` needs to load the same again, besides a device and a dtype.
    """

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)


_origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
_tokenizers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def remember(
    model: Any, name: str, revision: str | None, trust_remote_code: bool, arguments: Mapping[str, Any]
) -> None:
    """Note how a model was just loaded."""
    commit = _commit(name, revision)
    again = {**arguments, "revision": commit, "trust_remote_code": trust_remote_code}
    _origins[model] = Origin(name, commit, trust_remote_code, again)


def _commit(name: str, revision: str | None) -> str | None:
    """The hub commit that a name and revision have just resolved to."""
    if Path(name).exists():
        return None
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else revision


def origin_of(model: Any) -> Origin:
    """The name and revision of any model, also of one that the user loaded."""
    if model in _origins:
        return _origins[model]
    name = getattr(model.tokenizer, "name_or_path", "") or model.cfg.model_name
    if hasattr(model, "original_model"):
        name = model.original_model.config.name_or_path or name
    return Origin(str(name), None, bool(getattr(model.cfg, "trust_remote_code", False)))


def is_tekken(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether this is Mistral's own tokenizer, which has no offsets and no template."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


def plain_tokenizer(model: Any) -> PreTrainedTokenizerBase:
    """The model's Hugging Face tokenizer as published: TransformerLens's own copy is made to add BOS."""
    wrapped = model.tokenizer
    if wrapped is None:
        raise TrajectoryError("This model has no tokenizer. Pass one as tokenizer=.")
    if is_tekken(wrapped):  # TransformerLens cannot change what this one adds, and it knows no folder to load again
        return wrapped
    if wrapped not in _tokenizers:
        origin = origin_of(model)
        plain = None
        if wrapped.name_or_path:
            revision = origin.revision if wrapped.name_or_path == origin.name else None
            try:
                with quietly():
                    plain = transformers.AutoTokenizer.from_pretrained(
                        wrapped.name_or_path,
                        revision=revision,
                        trust_remote_code=origin.trust_remote_code,
                        token=origin.arguments.get("token"),
                    )
            except (OSError, ValueError):
                plain = None
        _tokenizers[wrapped] = plain
    plain = _tokenizers[wrapped]
    added = {token.content for token in wrapped.added_tokens_decoder.values() if not token.special}
    if plain is None or not added <= plain.get_added_vocab().keys():
        warn(
            "The model's tokenizer has no published form, so TransformerLens's copy is used, which may add BOS. "
            "Pass tokenizer= to be explicit, and see tlt.tokenize for the ids."
        )
        return wrapped
    return plain
