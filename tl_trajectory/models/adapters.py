"""LoRA and other adapters, which are merged into a copy, since TransformerLens drops or misreads them."""

import copy
import json
from pathlib import Path
from typing import Any

from torch import nn
from transformers.utils import find_adapter_config_file

from ..errors import TrajectoryError


def _is_a(item: object, *names: str) -> bool:
    return any(cls.__name__ in names for cls in type(item).__mro__)


def has_adapters(model: nn.Module) -> bool:
    """Whether a Hugging Face model has adapters that are not part of its weights, or had when it was wrapped."""
    is_marked = getattr(model, "_hf_peft_config_loaded", False) or "peft_config" in vars(model)
    return is_marked or any(_is_a(module, "PeftModel", "BaseTunerLayer") for module in model.modules())


def base_of(name: str, revision: str | None, token: str | None) -> str | None:
    """If a name is that of an adapter, its base model's; else None."""
    path = find_adapter_config_file(name, revision=revision, token=token)
    if path is None:
        return None
    base = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
    if not base:
        raise TrajectoryError(f"The adapter {name!r} names no base model. Load it with peft, and pass it as hf_model=.")
    return str(base)


def with_adapter(model: nn.Module, adapter: str, revision: str | None, token: str | None) -> Any:
    """A freshly loaded base model with an adapter merged in."""
    try:
        import peft
    except ImportError:
        raise TrajectoryError(
            f"{adapter!r} is an adapter, which needs peft. Install it with `pip install peft`."
        ) from None
    return _merged(peft.PeftModel.from_pretrained(model, adapter, revision=revision, token=token))


def private_copy(model: nn.Module) -> Any:
    """A copy that may be wrapped, cast and moved, with any adapters merged. It shares the weights that stay."""
    merged_into = {
        id(weights) for module in model.modules() if _is_a(module, "BaseTunerLayer") for weights in module.parameters()
    }
    shared = [
        weights for weights in model.parameters() if type(weights) is nn.Parameter and id(weights) not in merged_into
    ]
    clone = copy.deepcopy(model, {id(weights): nn.Parameter(weights.data, weights.requires_grad) for weights in shared})
    return _merged(clone) if has_adapters(clone) else clone


def _merged(model: Any) -> Any:
    if not hasattr(model, "merge_and_unload"):
        raise TrajectoryError(
            "This model's adapters cannot be merged into its weights, so they cannot be traced. "
            "Pass a LoRA adapter's folder, or a PeftModel as hf_model=."
        )
    layers = [module for module in model.modules() if _is_a(module, "BaseTunerLayer")]
    is_off = bool(layers) and all(layer.disable_adapters for layer in layers)
    merged = model.unload() if is_off else model.merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged
