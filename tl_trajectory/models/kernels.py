"""Faster kernels for the same arithmetic. That for float32 matrix products on a CPU is chosen by measurement."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from timeit import timeit
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]
FEWEST_ROWS = 48  # below that, a product mostly waits for the weights, and the kernels rank differently
FEWEST_ROWS_TO_COPY = 768  # on transposed weights, such as GPT-2's, it is hundreds of times slower, so it needs a copy
FEWEST_WEIGHTS = 1 << 16
WORTHWHILE = 1.1


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` by oneDNN, where a product of this shape gains."""
    n_rows = x.numel() // x.shape[-1]
    fewest_rows = 1 if weight.is_contiguous() else FEWEST_ROWS_TO_COPY
    if n_rows < fewest_rows or weight.numel() < FEWEST_WEIGHTS or not onednn_is_faster(n_rows < FEWEST_ROWS):
        return linear(x, weight, bias)
    product: Tensor = _Product.apply(x.reshape(-1, x.shape[-1]), weight, bias)
    return product.view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """oneDNN's product, with a gradient for its input alone."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        context.weight = weight
        return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight.contiguous(), bias, "none", [], "")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return onednn_linear(gradients[0], context.weight.T, None), None, None


@cache
def onednn_is_faster(on_few_rows: bool) -> bool:
    """Whether oneDNN gives the same product as the usual kernel on this processor, in clearly less time."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4 if on_few_rows else 256, 768, generator=generator, device="cpu", dtype=torch.float32)
    weight = torch.randn(2048 if on_few_rows else 1024, 768, generator=generator, device="cpu", dtype=torch.float32)
    try:
        if not torch.allclose(_Product.apply(x, weight, None), linear(x, weight), atol=1e-3):
            return False
    except (AttributeError, RuntimeError):  # a build without it
        return False
    products = [partial(kernel, x, weight, None) for kernel in (linear, _Product.apply)]
    rounds = [[timeit(product, number=1) for product in products] for _ in range(8)]
    usual, onednn = map(min, zip(*rounds, strict=True))
    return bool(usual > WORTHWHILE * onednn)


def fastest_linear(like: Tensor) -> Kernel:
    """The kernel for tensors of this one's device and dtype. The weights get no gradient from it."""
    is_candidate = like.device.type == "cpu" and like.dtype == torch.float32
    return onednn_linear if is_candidate and any(map(onednn_is_faster, (True, False))) else linear


def faster_forwards(modules: Iterable[nn.Module]) -> dict[nn.Module, Callable[..., Any]]:
    """Stand-ins for the `forward` of linear layers and GPT-2's activation. One that is wrapped already stays."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in modules:
        if "forward" in vars(module):
            continue
        if type(module) is NewGELUActivation:  # it is written as eight steps
            forwards[module] = partial(gelu, approximate="tanh")
        if type(module) not in (nn.Linear, Conv1D):
            continue
        weight: Any = module.weight
        if type(weight) is nn.Parameter and fastest_linear(weight) is onednn_linear:
            by_output = weight if isinstance(module, nn.Linear) else weight.T
            forwards[module] = partial(onednn_linear, weight=by_output, bias=module.bias)  # type: ignore[arg-type]
    return forwards
