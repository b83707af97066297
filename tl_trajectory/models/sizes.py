"""Saying before a load that a model cannot fit, since the operating system would end the process without a word."""

from contextlib import suppress
from typing import Any

import psutil
import torch
import transformers

from ..errors import TrajectoryError

GB = 1e9


def memory_of(device: str | torch.device) -> int | None:
    """All the memory of a device, in bytes, where it is known."""
    device = torch.device(device)
    if device.type == "cuda" and torch.cuda.is_available():
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total) if device.type == "cpu" else None


def _n_weights(name: str, arguments: dict[str, Any]) -> int:
    """From the configuration alone; 0 where that does not tell."""
    with suppress(Exception), torch.device("meta"):  # the load itself reports a fault better
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **arguments)
        model = transformers.AutoModelForCausalLM.from_config(config)
        return int(model.num_parameters())
    return 0


def require_room(name: str, dtype: torch.dtype, device: str | torch.device, **arguments: Any) -> None:
    """Refuse a decoder whose weights alone exceed the device's memory."""
    memory = memory_of(device)
    n_weights = _n_weights(name, arguments) if memory else 0
    if not memory or n_weights * dtype.itemsize <= memory:
        return
    halved = f'Pass dtype="bfloat16" (--dtype bfloat16), in which they take {2 * n_weights / GB:.0f} GB.'
    spread = 'Pass device_map="auto" (--device-map auto) with dtype="bfloat16", or use a smaller model.'
    raise TrajectoryError(
        f"{name} would run out of memory: its weights take {n_weights * dtype.itemsize / GB:.0f} GB in "
        f"{str(dtype).removeprefix('torch.')}, and {device} has {memory / GB:.0f} GB. "
        + (halved if 2 * n_weights < 0.9 * memory else spread)
    )
