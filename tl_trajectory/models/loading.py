"""Loading a model and its plain tokenizer under either TransformerLens version."""

import logging
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from ..errors import TrajectoryError, check_choice, warn

DTYPES = ("float32", "bfloat16", "float16", "float64")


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


def has_hooked_transformer() -> bool:
    """Whether the installed TransformerLens is from before `HookedTransformer` was removed."""
    return int(metadata.version("transformer-lens").split(".")[0]) < 4


def best_device() -> str:
    """The accelerator if there is one, else the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None else accelerator.type


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the libraries' progress bars and deprecation notes, but not their reports on weights."""
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()

    def keep(record: logging.LogRecord) -> bool:
        return "deprecated" not in record.getMessage().lower()

    handlers = [logging.getLogger(), *logging.getLogger("transformers").handlers]
    for handler in handlers:
        handler.addFilter(keep)
    try:
        with warnings.catch_warnings(), redirect_stdout(None):
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(keep)
        if bars:
            transformers.logging.enable_progress_bar()


def load_model(
    name_or_folder: str | Path,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "float32",
    revision: str | None = None,
    device_map: str | dict[str, Any] | None = None,
    trust_remote_code: bool = False,
    **kwargs: Any,
) -> Any:
    """Load a Hugging Face model as an ordinary TransformerLens model on unprocessed weights.

    It is a `TransformerBridge` under TransformerLens 4, and a `HookedTransformer` under 3.9.

    Args:
        name_or_folder: A hub name or a local folder.
        device: By default the accelerator if there is one.
        dtype: ``"float32"``, ``"bfloat16"``, ``"float16"`` or ``"float64"``.
        revision: A hub branch, tag or commit.
        device_map: Spreads the blocks over several devices, for instance ``"auto"``.
        trust_remote_code: Allows the model's repository to run its own code.
        **kwargs: Passed to TransformerLens.

    Example:
        >>> gpt2 = tlt.load_model("openai-community/gpt2")
    """
    name, dtype_name = str(name_or_folder), str(dtype).removeprefix("torch.")
    check_choice("dtype", dtype_name, DTYPES)
    if device_map is not None:
        kwargs["device_map"] = device_map
    elif device is None:
        device = best_device()
    kwargs.update(device=device, dtype=getattr(torch, dtype_name), trust_remote_code=trust_remote_code)
    if revision is not None:
        kwargs["revision"] = revision
    try:
        with _quietly():
            model = _load_hooked(name, kwargs) if has_hooked_transformer() else _load_bridge(name, kwargs)
    except (OSError, ValueError, KeyError, RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).strip().split("\n")[0][:300]
        raise TrajectoryError(
            f"Could not load the model {name!r}: {reason}\nGive a Hugging Face name, such as openai-community/gpt2, "
            "or a folder with a config.json, of a family that TransformerLens supports."
        ) from error
    commit = _commit(name, revision)
    _origins[model] = Origin(
        name, commit, trust_remote_code, {"revision": commit, "trust_remote_code": trust_remote_code}
    )
    return model.eval()


def _load_bridge(name: str, kwargs: dict[str, Any]) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(name, **kwargs)


def _load_hooked(name: str, kwargs: dict[str, Any]) -> Any:
    import transformer_lens as lens

    if "device_map" in kwargs:
        raise TrajectoryError("HookedTransformer takes no device_map. Pass n_devices, or use TransformerLens 4.")
    if not Path(name).exists():
        # It knows a few models only by their names from before the hub had organisations.
        name = name.removeprefix("openai-community/").removeprefix("distilbert/")
        return lens.HookedTransformer.from_pretrained_no_processing(name, **kwargs)
    # `from_pretrained` refuses folders, though the steps that it takes accept them.
    config = lens.loading.get_pretrained_model_config(name, fold_ln=False, **kwargs)
    model = lens.HookedTransformer(config, move_to_device=False)
    weights = lens.loading.get_pretrained_state_dict(name, config, dtype=kwargs["dtype"])
    processing = dict.fromkeys(("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"), False)
    model.load_and_process_state_dict(weights, **processing)
    model.move_model_modules_to_device()
    return model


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


def plain_tokenizer(model: Any) -> Any:
    """The model's Hugging Face tokenizer as published: TransformerLens's own copy is made to add BOS."""
    own = model.tokenizer
    if own is None:
        raise TrajectoryError("This model has no tokenizer. Pass one as tokenizer=.")
    if own not in _tokenizers:
        origin, plain = origin_of(model), None
        if own.name_or_path:
            revision = origin.revision if own.name_or_path == origin.name else None
            try:
                with _quietly():
                    plain = transformers.AutoTokenizer.from_pretrained(
                        own.name_or_path, revision=revision, trust_remote_code=origin.trust_remote_code
                    )
            except (OSError, ValueError):
                plain = None
        _tokenizers[own] = plain
    plain = _tokenizers[own]
    added = {token.content for token in own.added_tokens_decoder.values() if not token.special}
    if plain is None or not added <= plain.get_added_vocab().keys():
        warn(
            "The model's tokenizer has no published form, so TransformerLens's copy is used, which may add BOS. "
            "Pass tokenizer= to be explicit, and see tlt.tokenize for the ids."
        )
        return own
    return plain
