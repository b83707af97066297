"""Saying before a load that a model cannot fit, since the operating system would end the process without a word."""

from contextlib import suppress
from typing import Any

import psutil
import torch
import transformers
from accelerate.utils.memory import should_reduce_batch_size
from transformers.quantizers import AutoHfQuantizer

from ...errors import TrajectoryError

GB = 1e9
USABLE = 0.9  # the share of a device's memory that advice counts on
BITS = {"fp8": 8, "fbgemm_fp8": 8, "mxfp4": 4}  # of the quantisations whose configuration does not say


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error says that memory ran out, on any device."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or should_reduce_batch_size(error)


def memory_of(device: str | torch.device) -> int | None:
    """All the memory of a device, in bytes, where it is known."""
    device = torch.device(device)
    if device.type == "cuda" and torch.cuda.is_available():
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total) if device.type == "cpu" else None


def _memory_of_all_gpus() -> int:
    return sum(memory_of(f"cuda:{index}") or 0 for index in range(torch.cuda.device_count()))


def _is_unpacked(scheme: dict[str, Any]) -> bool:
    """Whether transformers will unpack the weights to the model's dtype, as it does where it lacks their kernels."""
    if scheme.get("quant_method") not in BITS:
        return False
    quantizer = AutoHfQuantizer.from_config(scheme, pre_quantized=True)
    quantizer.validate_environment()
    return bool(getattr(quantizer.quantization_config, "dequantize", False))


def _count_weights(name: str, revision: str | None, token: str | None) -> tuple[int, float]:
    """By the configuration, if it tells: how many weights take the model's dtype, and the quantised ones' bytes."""
    with suppress(Exception), torch.device("meta"):  # the load itself reports a fault better
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, token=token, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_config(config)
        scheme = getattr(config, "quantization_config", None)
        if not scheme or _is_unpacked(scheme):
            return model.num_parameters(), 0
        stated = 4 if scheme.get("load_in_4bit") else 8 if scheme.get("load_in_8bit") else scheme.get("bits")
        bits = stated or BITS[scheme["quant_method"]]
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        n_plain = sum(weights.numel() for weights in ends)
        return n_plain, (model.num_parameters() - n_plain) * bits / 8
    return 0, 0


def require_room(
    name: str, dtype: torch.dtype, device: str | torch.device | None, revision: str | None, token: str | None
) -> None:
    """Refuse a decoder whose weights alone exceed the device's memory; without a device, that of all GPUs."""
    memory = _memory_of_all_gpus() if device is None else memory_of(device)
    if not memory:
        return
    n_plain, quantised_bytes = _count_weights(name, revision, token)
    size = n_plain * dtype.itemsize + quantised_bytes
    if size > memory:
        raise TrajectoryError(
            f"{name} would run out of memory: its weights take {size / GB:.0f} GB in "
            f"{str(dtype).removeprefix('torch.')}, and {device or 'the whole set of GPUs'} has {memory / GB:.0f} GB. "
            + _remedy(2 * n_plain + quantised_bytes, memory)
        )


def _remedy(size: float, memory: int) -> str:
    """What makes weights fit that take `size` in 16 bits. TransformerLens cannot join a GPU with the CPU or a disk."""
    if size < USABLE * memory:
        return f'Pass dtype="bfloat16", in which they take {size / GB:.0f} GB.'
    if size < USABLE * _memory_of_all_gpus():
        return 'Pass dtype="bfloat16" and device_map="auto", which puts them on the GPUs.'
    if size < USABLE * (memory_of("cpu") or 0):
        return 'Use a quantised or smaller model, or pass dtype="bfloat16" and device="cpu", which is slow.'
    return "Use a quantised or smaller model."


def memory_advice(dtype: torch.dtype) -> str:
    """What to try once a load has run out of memory."""
    halved = ['dtype="bfloat16", which takes 2 GB for each billion weights'] * (dtype.itemsize > 2)
    spread = ['device_map="auto", which uses every GPU'] * (torch.cuda.device_count() > 1)
    return f"Try {', or '.join([*halved, *spread, 'a quantised or smaller model'])}."
