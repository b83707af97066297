"""Loading a model under either TransformerLens version."""

from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import torch
import transformers
from huggingface_hub import errors as hub_errors
from huggingface_hub import get_token

from ..errors import TrajectoryError, check_choice, check_flags
from .adapters import base_of, private_copy, with_adapter
from .guards import guarded, quietly
from .origins import remember
from .sizes import require_room

# Under TransformerLens 3.9 a model is a HookedTransformer, a name that later versions refuse to give.
if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge as Model
else:  # importing it takes seconds
    Model = torch.nn.Module

ModelOrName: TypeAlias = Model | str | Path
DTYPES = ("float32", "bfloat16", "float16", "float64")
# Arguments of TransformerLens that change the model, and that a worker must therefore pass too.
REPEATABLE = frozenset({"hf_config_overrides", "n_ctx", "code_revision"})
OUT_OF_MEMORY = (
    'it ran out of memory. Pass dtype="bfloat16" (--dtype bfloat16), which takes 2 GB for each billion parameters '
    'where float32 takes 4. With several GPUs, device_map="auto" spreads it over them.'
)


def _lens_version() -> tuple[int, ...]:
    return tuple(int(part) for part in metadata.version("transformer-lens").split(".")[:2])


def has_hooked_transformer() -> bool:
    """Whether the installed TransformerLens is from before `HookedTransformer` was removed."""
    return _lens_version() < (4, 0)


def require_working_version() -> None:
    """Refuse the releases of TransformerLens whose bridge does not say how a model scales its logits."""
    if (4, 0) <= _lens_version() < (4, 5):
        raise TrajectoryError("TransformerLens 4.0 to 4.4 cannot be traced. Upgrade it to 4.5 or later.")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out, on any device."""
    phrases = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory")
    says_so = any(phrase in str(error).lower() for phrase in phrases)
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or says_so


def best_device() -> str:
    """The accelerator if there is one, else the CPU. MPS has given wrong results, so it must be asked for."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type


def load_model(
    name_or_folder: str | Path,
    *,
    device: str | torch.device | None = None,
    dtype: Literal["float32", "bfloat16", "float16", "float64"] | torch.dtype = "float32",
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
        name_or_folder: A hub name or a local folder. A LoRA adapter is merged into its base model.
        device: By default the accelerator if there is one, except for MPS.
        dtype: ``"float32"``, ``"bfloat16"``, ``"float16"`` or ``"float64"``.
        revision: A hub branch, tag or commit.
        device_map: Spreads the blocks over several devices, for instance ``"auto"``.
        trust_remote_code: Allows the model's repository to run its own code.
        token: For a gated or private model; by default that of ``hf auth login``.
        quantization_config: Passed to Hugging Face.
        **kwargs: Passed to TransformerLens. Of a loaded ``hf_model``, also a `PeftModel`, a copy is used.

    Example:
        >>> gpt2 = tlt.load_model("openai-community/gpt2")
    """
    name = str(name_or_folder)
    dtype_name = str(dtype).removeprefix("torch.")
    check_choice("dtype", dtype_name, DTYPES)
    check_flags(trust_remote_code=trust_remote_code)
    require_working_version()
    for_hugging_face = {} if quantization_config is None else {"quantization_config": quantization_config}
    to_load_again = {key: kwargs[key] for key in kwargs.keys() & REPEATABLE} | for_hugging_face | {"token": token}
    if device_map is not None:
        kwargs["device_map"] = device_map
    elif device is None:
        device = best_device()
    kwargs.update(device=device, dtype=getattr(torch, dtype_name), trust_remote_code=trust_remote_code)
    has_published_size = not (for_hugging_face or kwargs.keys() & {"hf_model", "hf_config_overrides", "n_devices"})
    hub_token = get_token() if token is True else token or None
    try:
        with quietly():
            if device is not None and has_published_size:
                require_room(name, kwargs["dtype"], device, revision=revision, token=token)
            model = _load(name, revision, hub_token, for_hugging_face, kwargs)
    except (OSError, ValueError, KeyError, RuntimeError, AssertionError, ImportError, MemoryError) as error:
        raise TrajectoryError(f"Could not load the model {name!r}: {_explained(error)}") from error
    remember(model, name, revision, trust_remote_code, to_load_again)
    return model.eval()


def _load(
    name: str, revision: str | None, token: str | None, for_hugging_face: dict[str, Any], kwargs: dict[str, Any]
) -> Any:
    # TransformerLens would take a folder such as "gpt2" for its own short name of a hub model.
    name = str(Path(name).resolve()) if Path(name).is_dir() else name

    def finish(model: Any) -> Any:
        return model if base is None else with_adapter(model, name, revision, token)

    base = None
    if kwargs.get("hf_model") is not None:
        if for_hugging_face:
            raise TrajectoryError("quantization_config= is for loading weights, but hf_model= is already loaded.")
        kwargs["hf_model"] = private_copy(kwargs["hf_model"])
    else:
        base = base_of(name, revision, token)
    if base is None and revision is not None:
        kwargs["revision"] = revision
    if base is not None and (Path(name) / "tokenizer_config.json").exists():
        kwargs.setdefault("tokenizer", transformers.AutoTokenizer.from_pretrained(name))
    with guarded(token, for_hugging_face, finish):
        load = _load_hooked if has_hooked_transformer() else _load_bridge
        return load(base or name, kwargs)


def _explained(error: BaseException) -> str:
    """The cause of a failed load, and its remedy."""
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) is not None and cause not in causes:
        causes.append(cause)
    if any(isinstance(cause, hub_errors.GatedRepoError) for cause in causes):
        return "it is gated. Accept its terms on its Hugging Face page, then pass token= or run `hf auth login`."
    if any(map(is_out_of_memory, causes)):
        return OUT_OF_MEMORY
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
