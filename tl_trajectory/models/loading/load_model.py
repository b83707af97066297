"""Loading a model under either TransformerLens version."""

from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import get_token
from transformers.utils import has_file

from ...errors import TrajectoryError, check_choice, check_flags, check_tokenizer
from .adapters import base_of, has_adapters, private_copy, refuse_quantized, with_adapter
from .guards import guarded, quietly
from .origins import adopt_tokenizer, remember, unchanging_copy
from .sizes import is_out_of_memory, memory_advice, require_room

# Under TransformerLens 3.9 a model is a HookedTransformer, a name that later versions refuse to give.
if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge as Model
else:  # importing it takes seconds
    Model = torch.nn.Module

ModelOrName: TypeAlias = Model | str | Path
DTYPES = ("float32", "bfloat16", "float16", "float64")
# Arguments of TransformerLens that change the model, and that a worker must therefore pass too.
REPEATABLE = frozenset({"hf_config_overrides", "n_ctx", "code_revision", "tokenizer"})


def _lens_version() -> tuple[int, ...]:
    return tuple(int(part) for part in metadata.version("transformer-lens").split(".")[:2])


def has_hooked_transformer() -> bool:
    """Whether the installed TransformerLens is from before `HookedTransformer` was removed."""
    return _lens_version() < (4, 0)


def require_working_version() -> None:
    """Refuse the releases of TransformerLens whose bridge does not say how a model scales its logits."""
    if (4, 0) <= _lens_version() < (4, 5):
        raise TrajectoryError("TransformerLens 4.0 to 4.4 cannot be traced. Upgrade it to 4.5 or later.")


def best_device() -> str:
    """The accelerator if there is one, else the CPU. MPS has given wrong results, so it must be asked for."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type


def load_model(
    name_or_folder: str | Path,
    *,
    device: str | torch.device | None = None,
    dtype: Literal["float32", "bfloat16", "float16", "float64"] | torch.dtype | None = None,
    revision: str | None = None,
    device_map: str | dict[str, Any] | None = None,
    trust_remote_code: bool = False,
    token: str | bool | None = None,
    quantization_config: Any = None,
    **kwargs: Any,
) -> Model:
    """Load a Hugging Face model as an ordinary TransformerLens model on unprocessed weights.

    It is a `TransformerBridge` under TransformerLens 4, and a `HookedTransformer` under 3.9. Nothing is
    ever installed, and a checkpoint that lacks weights is refused.

    Args:
        name_or_folder: A hub name or a local folder. A LoRA adapter is merged into its base model, and its own
            tokenizer is used if it has one.
        device: By default the accelerator if there is one, except for MPS.
        dtype: ``"float32"``, ``"bfloat16"``, ``"float16"`` or ``"float64"``. By default float32, but an ``hf_model``
            without adapters keeps its own.
        revision: A hub branch, tag or commit.
        device_map: Spreads the blocks over several devices, for instance ``"auto"``.
        trust_remote_code: Allows the model's repository to run its own code.
        token: For a gated or private model; by default that of ``hf auth login``.
        quantization_config: Passed to Hugging Face.
        **kwargs: Passed to TransformerLens. Of a loaded ``hf_model``, also a `PeftModel`, a copy is used.
            A ``tokenizer`` replaces the published one, and the model's `to_tokens` gives the ids that `trace` feeds.

    Example:
        >>> gpt2 = tlt.load_model("openai-community/gpt2")
    """
    name = str(name_or_folder)
    hf_model: Any = kwargs.get("hf_model")
    if not isinstance(hf_model, torch.nn.Module | None):
        raise TrajectoryError(f"hf_model= takes a loaded Hugging Face model, not a {type(hf_model).__name__}.")
    dtype_name = str(dtype or _default_dtype(hf_model)).removeprefix("torch.")
    check_choice("dtype", dtype_name, DTYPES)
    check_flags(trust_remote_code=trust_remote_code)
    check_tokenizer(kwargs.get("tokenizer"))
    require_working_version()
    for_hugging_face = {} if quantization_config is None else {"quantization_config": quantization_config}
    to_load_again = {key: kwargs[key] for key in kwargs.keys() & REPEATABLE} | for_hugging_face | {"token": token}
    if device_map is not None:
        kwargs["device_map"] = device_map
    elif device is None:
        device = best_device()
    kwargs.update(device=device, dtype=getattr(torch, dtype_name), trust_remote_code=trust_remote_code)
    hub_token = get_token() if token is True else token or None
    try:
        with quietly():
            model, tokenizer = _load(name, revision, hub_token, for_hugging_face, dict(kwargs))
            remember(model, name, revision, trust_remote_code, to_load_again, hf_model)
            adopt_tokenizer(model, tokenizer)
    except (OSError, ValueError, KeyError, RuntimeError, AssertionError, ImportError, MemoryError) as error:
        raise TrajectoryError(f"Could not load the model {name!r}: {_explained(error, kwargs['dtype'])}") from error
    if str(model.cfg.device) == "meta":  # what TransformerLens reports when the embeddings lie on disk
        model.cfg.device = "cpu"
    return model.eval()


def _default_dtype(hf_model: Any) -> torch.dtype:
    if hf_model is None:
        return torch.float32
    return torch.promote_types(hf_model.dtype, torch.float32) if has_adapters(hf_model) else hf_model.dtype


def _load(
    name: str, revision: str | None, token: str | None, for_hugging_face: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[Any, transformers.PreTrainedTokenizerBase | None]:
    """The model, and any tokenizer that was asked for in place of its own."""
    # TransformerLens would take a folder such as "gpt2" for its own short name of a hub model.
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    hf_model = kwargs.get("hf_model")
    tokenizer = kwargs.get("tokenizer")
    base = base_of(name, revision, token) if hf_model is None or tokenizer is None else None
    weights_name, weights_revision = base or (name, revision)
    has_published_size = not (for_hugging_face or kwargs.keys() & {"hf_config_overrides", "n_devices"})
    if tokenizer is None and base and has_file(name, "tokenizer_config.json", revision=revision, token=token):
        hub = {"revision": revision, "token": token, "trust_remote_code": kwargs["trust_remote_code"]}
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub)
    if tokenizer is not None:
        kwargs["tokenizer"] = unchanging_copy(tokenizer)
    if weights_revision is not None:
        kwargs["revision"] = weights_revision
    if hf_model is not None:
        if for_hugging_face:
            raise TrajectoryError("quantization_config= is for loading weights, but hf_model= is already loaded.")
        if base and not has_adapters(hf_model):
            raise TrajectoryError(f"{name!r} is an adapter, but hf_model= has none. Leave that out, or name its base.")
        kwargs["hf_model"] = private_copy(hf_model, kwargs["dtype"])
        if kwargs["dtype"] == hf_model.dtype and not has_hooked_transformer():
            kwargs["dtype"] = None  # a cast would also round the rotary frequencies
    elif base and for_hugging_face:
        refuse_quantized()
    elif has_published_size and kwargs.get("device_map", "auto") in ("auto", "balanced", "sequential"):
        require_room(weights_name, kwargs["dtype"], kwargs["device"], weights_revision, token)

    def finish(model: Any) -> Any:
        return model if base is None else with_adapter(model, name, revision, token)

    with guarded(token, for_hugging_face, finish):
        load = _load_hooked if has_hooked_transformer() else _load_bridge
        model = load(weights_name, kwargs)
    if base:  # TransformerLens read the configuration before the adapter added any tokens
        model.cfg.d_vocab = model.cfg.d_vocab_out = len(model.W_E)
    return model, tokenizer


def _explained(error: BaseException, dtype: torch.dtype) -> str:
    """The cause of a failed load, and its remedy."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) is not None and cause not in causes:
        causes.append(cause)
    if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
        return "it is gated. Accept its terms on its Hugging Face page, then pass token= or run `hf auth login`."
    if any(map(is_out_of_memory, causes)):
        return f"it ran out of memory. {memory_advice(dtype)}"
    if any(isinstance(cause, hub_errors.OfflineModeIsEnabled | hub_errors.LocalEntryNotFoundError) for cause in causes):
        return "the hub is offline or out of reach, and the model is not in the cache. Connect, or give its folder."
    reason = str(error).strip().split("\n")[0][:300]
    return (
        f"{reason}\nGive a Hugging Face name, such as openai-community/gpt2, "
        "or a folder with a config.json, of a family that TransformerLens supports."
    )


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
    tokenizer = kwargs.pop("tokenizer", None)
    hf_model = kwargs.pop("hf_model", None)
    config = lens.loading.get_pretrained_model_config(name, fold_ln=False, **kwargs)
    model = lens.HookedTransformer(config, tokenizer, move_to_device=False)
    weights = lens.loading.get_pretrained_state_dict(name, config, hf_model, dtype=kwargs["dtype"])
    processing = dict.fromkeys(("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases"), False)
    model.load_and_process_state_dict(weights, **processing)
    model.move_model_modules_to_device()
    return model
