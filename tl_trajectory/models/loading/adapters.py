"""LoRA and other adapters, which are merged into a copy, since TransformerLens drops or misreads them."""

import copy
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import find_adapter_config_file

from ...errors import TrajectoryError

# Rounding errors of this size, relative to an adapter's change of the weights, leave about 98% of that change or more.
MOST_ROUNDING = 0.15


def _is_a(item: object, *names: str) -> bool:
    return any(cls.__name__ in names for cls in type(item).__mro__)


def _adapted_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if _is_a(module, "BaseTunerLayer")]


def has_adapters(model: nn.Module) -> bool:
    """Whether a Hugging Face model has adapters that are not part of its weights, or had when it was wrapped."""
    is_marked = getattr(model, "_hf_peft_config_loaded", False) or "peft_config" in vars(model)
    return is_marked or any(_is_a(module, "PeftModel", "BaseTunerLayer") for module in model.modules())


def base_of(name: str, revision: str | None, token: str | None) -> tuple[str, str | None] | None:
    """If a name is that of an adapter, the name and the revision of its base model; else None."""
    path = find_adapter_config_file(name, revision=revision, token=token)
    if path is None:
        return None
    config = json.loads(Path(path).read_bytes())
    if not config.get("base_model_name_or_path"):
        raise TrajectoryError(f"The adapter {name!r} names no base model. Load it with peft, and pass it as hf_model=.")
    return config["base_model_name_or_path"], config.get("revision")


def with_adapter(model: PreTrainedModel, adapter: str, revision: str | None, token: str | None) -> Any:
    """A freshly loaded base model with an adapter merged in."""
    try:
        import peft
    except ImportError:
        raise TrajectoryError(
            f"{adapter!r} is an adapter, which needs peft. Install it with `pip install peft`."
        ) from None
    _fit_vocabulary(model, peft.load_peft_weights(adapter, device="cpu", revision=revision, token=token))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # peft would go on without those weights
        try:
            adapted = peft.PeftModel.from_pretrained(model, adapter, revision=revision, token=token)
        except UserWarning as missing:
            raise TrajectoryError(
                f"The adapter {adapter!r} lacks weights that its configuration names, or was trained on another class "
                "of model. Load it with peft on that class, and pass it as hf_model=."
            ) from missing
    return _merged(adapted, model.dtype)


def _fit_vocabulary(model: PreTrainedModel, saved: Mapping[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens brings the embeddings whole, which need room."""
    lengths = {key.replace(".base_layer", ""): len(weights) for key, weights in saved.items() if weights.ndim}
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in (first, last)]
    sizes = [lengths.get(f"base_model.model.{name}.weight", 0) for name in names]
    if max(sizes) in (0, len(first.weight)):
        return
    if min(sizes) == 0 and first.weight is not last.weight:
        raise TrajectoryError(
            "This adapter adds tokens, but was saved without their rows in one of the two embeddings, which would be "
            "random. Pass the trained model as hf_model=, or save it with both in modules_to_save."
        )
    model.resize_token_embeddings(max(sizes), mean_resizing=False)


def private_copy(model: PreTrainedModel, dtype: torch.dtype) -> Any:
    """A copy that may be wrapped, cast and moved, with any adapters merged. It shares the weights that stay."""
    merged_into = {id(weights) for layer in _adapted_layers(model) for weights in layer.parameters()}
    shared = [
        weights for weights in model.parameters() if type(weights) is nn.Parameter and id(weights) not in merged_into
    ]
    clone = copy.deepcopy(model, {id(weights): nn.Parameter(weights.data, weights.requires_grad) for weights in shared})
    return _merged(clone, dtype) if has_adapters(clone) else clone


def _merged(model: Any, dtype: torch.dtype) -> Any:
    if not hasattr(model, "merge_and_unload"):
        raise TrajectoryError(
            "This model's adapters cannot be merged into its weights, so they cannot be traced. "
            "Pass a LoRA adapter's folder, or a PeftModel as hf_model=."
        )
    layers = _adapted_layers(model)
    if layers and all(layer.disable_adapters for layer in layers):
        merged = model.unload()
    else:
        if getattr(model, "is_quantized", False):
            refuse_quantized()
        _untie(model)
        _merge(layers, dtype)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*already merged", UserWarning)
            merged = model.merge_and_unload()  # which also takes over the modules that were trained whole
    vars(merged).pop("peft_config", None)
    return merged


def refuse_quantized() -> None:
    """Quantised weights are too coarse to hold an adapter."""
    raise TrajectoryError(
        "An adapter is merged into the weights, and quantised ones would round away most of its effect. "
        "Use it on its base model's unquantised weights, without quantization_config=."
    )


def _untie(model: Any) -> None:
    """An adapter on the embeddings must not reach the unembedding that shares their weights, nor the reverse."""
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    first, last = (end.get_base_layer() if _is_a(end, "BaseTunerLayer") else end for end in ends)
    if [first, last] != ends and last is not None and first.weight is last.weight:
        last.weight = nn.Parameter(last.weight.detach().clone())
        model.config.tie_word_embeddings = False


@torch.no_grad()
def _merge(layers: Sequence[Any], dtype: torch.dtype) -> None:
    """Merge in full precision, a layer at a time, and refuse what `dtype` cannot hold."""
    from peft.tuners.tuners_utils import onload_layer

    squared_change = 0.0
    squared_error = 0.0
    for layer in layers:
        if layer.merged:
            continue
        with onload_layer(layer):
            layer.to(torch.promote_types(dtype, torch.float32))
            before = _own_weights(layer)
            layer.merge()
            after = _own_weights(layer)
            layer.to(dtype)
        rounded_change = after.to(dtype).to(after.dtype) - before.to(dtype).to(after.dtype)
        squared_change += float((after - before).square().sum())
        squared_error += float((rounded_change - (after - before)).square().sum())
    if squared_error > MOST_ROUNDING**2 * squared_change:
        raise TrajectoryError(
            f"This adapter changes the weights too little for {str(dtype).removeprefix('torch.')} to hold: rounding "
            f'would err by {(squared_error / squared_change) ** 0.5:.0%} of its change. Pass dtype="float32".'
        )


def _own_weights(layer: Any) -> torch.Tensor:
    return torch.cat([weights.flatten() for weights in layer.get_base_layer().parameters()])
