"""Telling the user's functions apart, for resuming."""

import hashlib
import inspect
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..models.network import tensor_bytes


def fingerprint(function: object) -> str:
    """A hash of a function's code and of the numbers and tensors that it refers to, for resuming."""
    hasher = hashlib.sha256()
    seen = set()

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
        elif inspect.isfunction(value) and value not in seen:
            seen.add(value)
            referred = inspect.getclosurevars(value)
            defaults = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
            add((value.__code__, defaults, tuple(referred.nonlocals.values()), tuple(sorted(referred.globals.items()))))
        elif isinstance(value, list | dict):  # often a log or a counter, so only its tensors count
            items = value.values() if isinstance(value, dict) else value
            add(tuple(item for item in items if isinstance(item, Tensor)))

    add(function)
    return hasher.hexdigest()[:8]
