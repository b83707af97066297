"""Where a model came from, and its tokenizer as it was published or given."""

import copy
import weakref
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import try_to_load_from_cache
from transformers import GenerationConfig, PreTrainedTokenizerBase

from ...errors import TrajectoryError
from .guards import quietly

STAND_IN = "<|endoftext|>"  # which TransformerLens adds to a tokenizer that has no end token


@dataclass(frozen=True)
class Origin:
    """Where a model came from.

    Attributes:
        arguments: What `load_model` needs to load the same again, besides a device and a dtype.
        generation_config: That of the Hugging Face model which the user gave, if any.
    """

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)
    generation_config: GenerationConfig | None = field(default=None, repr=False, compare=False)


_origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
_tokenizers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def remember(
    model: Any, name: str, revision: str | None, trust_remote_code: bool, arguments: Mapping[str, Any], hf_model: Any
) -> None:
    """Note how a model was just loaded."""
    commit = commit_of(name, revision)
    again = {**arguments, "revision": commit, "trust_remote_code": trust_remote_code}
    _origins[model] = Origin(name, commit, trust_remote_code, again, getattr(hf_model, "generation_config", None))


def commit_of(name: str, revision: str | None) -> str | None:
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


def published_generation_config(model: Any) -> GenerationConfig:
    """That of a `HookedTransformer`'s checkpoint, which it does not keep. Hugging Face reads the same two files."""
    origin = origin_of(model)
    if origin.generation_config:
        return origin.generation_config
    name = model.cfg.tokenizer_name or origin.name  # of an adapter, the first is its base
    revision = origin.revision if name == origin.name else None
    for file in ("generation_config.json", "config.json"):
        with suppress(OSError, ValueError), quietly():
            return GenerationConfig.from_pretrained(name, file, revision=revision, token=origin.arguments.get("token"))
    return GenerationConfig()


def is_tekken(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether this is Mistral's own tokenizer, which has no offsets and no template."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


def plain_tokenizer(model: Any) -> PreTrainedTokenizerBase:
    """The model's Hugging Face tokenizer as published or given: TransformerLens's own copy is made to add BOS.

    It follows a chat template or tokens that the user has put into that copy. Without a published form, it is the copy.
    """
    wrapped = model.tokenizer
    if wrapped is None:
        raise TrajectoryError("This model has no tokenizer. Pass one as tokenizer=.")
    if is_tekken(wrapped):  # TransformerLens cannot change what this one adds, and it knows no folder to load again
        return wrapped
    if wrapped not in _tokenizers:
        _tokenizers[wrapped] = _published(wrapped.name_or_path, origin_of(model))
    plain = _tokenizers[wrapped]
    if plain is None:
        return wrapped
    plain.chat_template = wrapped.chat_template
    known = plain.get_added_vocab()
    added = [token for _, token in sorted(wrapped.added_tokens_decoder.items()) if token.content not in known]
    if any(token.content != STAND_IN for token in added):
        plain.add_tokens(added)
    return plain


def _published(name: str, origin: Origin) -> PreTrainedTokenizerBase | None:
    if name:
        with suppress(OSError, ValueError), quietly():
            return transformers.AutoTokenizer.from_pretrained(
                name,
                revision=origin.revision if name == origin.name else None,
                trust_remote_code=origin.trust_remote_code,
                token=origin.arguments.get("token"),
            )
    return None


def unchanging_copy(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """A copy that TransformerLens keeps. It would replace any other by the one on disk, made to add BOS."""
    own = copy.deepcopy(tokenizer)
    own.init_kwargs["add_bos_token"] = True  # a record of how it was made, which has no effect on what it does
    return own


def adopt_tokenizer(model: Any, given: PreTrainedTokenizerBase | None) -> None:
    """Make a model that was just loaded tokenise as `trace` does, in `to_tokens` and wherever it is given text."""
    if model.tokenizer is None or is_tekken(model.tokenizer):
        return
    plain = plain_tokenizer(model) if given is None else copy.deepcopy(given)
    sizes = model.cfg.d_vocab, model.cfg.d_vocab_out
    if hasattr(model, "set_tokenizer"):
        model.set_tokenizer(unchanging_copy(plain))
    else:
        model.tokenizer = unchanging_copy(plain)
    model.tokenizer.init_kwargs = dict(plain.init_kwargs)
    model.cfg.d_vocab, model.cfg.d_vocab_out = sizes
    model.cfg.default_prepend_bos = model.cfg.tokenizer_prepends_bos
    model.cfg.tokenizer_appends_eos = False  # or `to_tokens` would remove the one that T5 needs
    _tokenizers[model.tokenizer] = plain
