"""Telling the user's functions and dictionaries apart, for resuming."""

import hashlib
import inspect
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ..models.network import tensor_bytes


def fingerprint(function: object, into_objects: bool = False) -> str:
    """A hash of a function's code and of the numbers and tensors that it refers to, for resuming.

    With `into_objects` it also covers the modules and other objects that it meets.
    """
    hasher = hashlib.sha256()
    seen: dict[int, object] = {}

    def add(value: object) -> None:
        if isinstance(value, Tensor | np.ndarray):
            hasher.update(tensor_bytes(torch.as_tensor(value).flatten()))
        elif isinstance(value, str | bytes | int | float | np.generic | range | slice):
            hasher.update(repr(value).encode())
        elif isinstance(value, tuple):
            for item in value:
                add(item)
        elif isinstance(value, partial):
            add((value.func, value.args, tuple(value.keywords.items())))
        elif inspect.iscode(value):
            add((value.co_code, value.co_names, value.co_consts))
        elif inspect.isfunction(value) and id(value) not in seen:
            seen[id(value)] = value
            referred = inspect.getclosurevars(value)
            defaults = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
            add((value.__code__, defaults, tuple(referred.nonlocals.values()), tuple(sorted(referred.globals.items()))))
        elif isinstance(value, list | dict):  # often a log or a counter, so only its tensors count
            items = value.values() if isinstance(value, dict) else value
            add(tuple(item for item in items if isinstance(item, Tensor) or (into_objects and callable(item))))
        elif into_objects and id(value) not in seen:
            seen[id(value)] = value
            add(_parts(value))

    add(function)
    return hasher.hexdigest()[:8]


def _parts(value: object) -> tuple[object, ...]:
    """What decides an object's results, without where it lies and what it keeps between two calls."""
    if inspect.ismethod(value):
        return getattr(value.__func__, "__code__", None), value.__self__
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return (getattr(value, "__name__", ""),)
    held = {name: own for name, own in getattr(value, "__dict__", {}).items() if name not in ("device", "training")}
    if not isinstance(value, nn.Module):
        return type(value).__name__, *sorted(held.items())
    weights = (*value.parameters(recurse=False), *value.buffers(recurse=False))
    settings = {name: own for name, own in held.items() if name[0] != "_" and not (weights and torch.is_tensor(own))}
    return type(value).__name__, *weights, *value.children(), *sorted(settings.items())
