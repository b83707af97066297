"""Counting what would keep a GPU waiting. The counts need no GPU, and do not depend on the machine's speed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

READS = ("cpu", "tolist", "item", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__")


class Counts(TorchFunctionMode):
    """Within this, passes and reads by the host are counted. A tensor is the device's unless it stems from a read.

    Attributes:
        passes: The tokens of each.
        reads: The numbers of each read.
    """

    def __init__(self) -> None:
        super().__init__()
        self.passes: list[int] = []
        self.reads: list[int] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        name = getattr(function, "__name__", "")
        is_fetched = bool(args) and hasattr(args[0], "is_fetched")
        if function is torch.nn.functional.embedding:
            self.passes.append(args[0].numel())
        if name in READS and not is_fetched:
            self.reads.append(args[0].numel())
        if isinstance(result, torch.Tensor) and (is_fetched or name == "cpu"):
            result = result if is_fetched else result.view_as(result)
            vars(result)["is_fetched"] = True
        return result
