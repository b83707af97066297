"""A second device without a GPU. Its tensors hold real numbers, and refuse to mix with the CPU's as a GPU's do.

Registering it changes torch for the whole process, so only a process of its own imports this.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend()
DEVICE = torch.device("privateuseone", 0)
aten = torch.ops.aten
COPIES = (aten.copy_, aten._to_copy)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
settings = {"tf32": False}


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        outer = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=DEVICE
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


def run(operation, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    remote = {id(x.inner): x for x in tensors if isinstance(x, Remote)}
    asked = kwargs.get("device")
    is_remote = bool(remote) if asked is None else torch.device(asked).type == DEVICE.type
    if not (remote or is_remote):
        return operation(*args, **kwargs)
    packet = operation.overloadpacket
    indices = {id(x) for x in args[1]} if packet in INDEXING and isinstance(args[0], Remote) else set()
    if packet not in COPIES and any(not isinstance(x, Remote) and x.ndim and id(x) not in indices for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got the CPU's too")
    inner_args, inner_kwargs = tree_map(lambda x: x.inner if isinstance(x, Remote) else x, (args, kwargs))
    if settings["tf32"] and packet in PRODUCTS:
        inner_args = [*inner_args[:-2], *map(as_tf32, inner_args[-2:])]
    result = operation(*inner_args, **inner_kwargs | ({} if asked is None else {"device": torch.device("cpu")}))
    if operation._schema.is_mutable:
        return kwargs.get("out", args[0])
    return tree_map(lambda x: Remote(x) if is_remote and isinstance(x, torch.Tensor) else x, result)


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
                torch.tensor(x, dtype=args[0].dtype).to(DEVICE) if isinstance(x, int | float) else x for x in args[2:]
            ]
            args = (args[0], index, *values)
        return function(*args, **kwargs)
