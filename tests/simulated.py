"""Devices without a GPU. Their tensors hold real numbers, and refuse to mix with any other's as a GPU's do.

Registering it changes torch for the whole process, so only a process of its own imports this.
"""

import os

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # the modes below do not reach other threads
torch.accelerator.empty_cache = lambda: None  # it has no allocator
DEVICE = torch.device("simulated", 0)
aten = torch.ops.aten
COPIES = (aten.copy_, aten._to_copy)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
settings = {"tf32": False}
copies = []  # of each tensor of real numbers that changes its device: from where, to where, and its shape


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, device):
        outer = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=device
        )
        outer.inner = inner
        return outer

    def __repr__(self):
        return f"Remote({self.inner})"

    def tolist(self):
        return self.inner.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


def as_tf32(x):
    """Keep ten bits of each mantissa."""
    is_float32 = isinstance(x, torch.Tensor) and x.dtype == torch.float32
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) if is_float32 else x


def mapped(function, value):
    """The same nest of lists, with the function of each tensor. It is several times as fast as torch's `tree_map`."""
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)([mapped(function, part) for part in value]) if type(value) in (list, tuple) else value


def run(operation, args, kwargs):
    tensors = []

    def unwrapped(x):
        tensors.append(x)
        return x.inner if isinstance(x, Remote) else x

    inner_args = mapped(unwrapped, args)
    inner_kwargs = {name: mapped(unwrapped, value) for name, value in kwargs.items()}
    asked = kwargs.get("device")
    device = asked or next((x.device for x in tensors if isinstance(x, Remote)), torch.device("cpu"))
    is_remote = device.type == DEVICE.type
    if not (is_remote or any(isinstance(x, Remote) for x in tensors)):
        return operation(*args, **kwargs)
    device = torch.device(device.type, device.index or 0) if is_remote else device
    packet = operation.overloadpacket
    indices = {id(x) for x in args[1]} if packet in INDEXING and isinstance(args[0], Remote) else set()
    placed = {x.device for x in tensors if isinstance(x, Remote) or (x.ndim and id(x) not in indices)}
    if packet in COPIES:
        source, target = (args[1], args[0].device) if packet is aten.copy_ else (args[0], device)
        if source.device != target and source.is_floating_point():
            copies.append((str(source.device), str(target), source.shape))
    elif len(placed) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {placed}")
    if settings["tf32"] and packet in PRODUCTS:
        inner_args = [*inner_args[:-2], *map(as_tf32, inner_args[-2:])]
    result = operation(*inner_args, **inner_kwargs | ({} if asked is None else {"device": torch.device("cpu")}))
    if operation._schema.is_mutable:
        return kwargs.get("out", args[0])
    return mapped(lambda x: Remote(x, device), result) if is_remote else result


class Factories(TorchDispatchMode):
    """Catches the operations that make a tensor on the device from none."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})


def as_index(part):
    """A sequence as the tensor that torch makes of it in an index, where an empty one holds integers."""
    if torch.is_tensor(part) or not hasattr(part, "__len__"):
        return part
    return torch.as_tensor(part, dtype=None if len(part) else torch.long)


class FromData(torch.overrides.TorchFunctionMode):
    """`torch.tensor` and list indices make tensors out of the dispatcher's sight."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            if isinstance(args[0], Remote):
                return args[0].to(kwargs["device"], kwargs.get("dtype"))
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], Remote):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(map(as_index, index))
            values = [
                torch.tensor(x, dtype=args[0].dtype).to(args[0].device) if isinstance(x, int | float) else x
                for x in args[2:]
            ]
            args = (args[0], index, *values)
        return function(*args, **kwargs)
