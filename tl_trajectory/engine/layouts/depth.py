"""Running each row only through the blocks that it needs.

Rows are sorted by their first block, so those that run in a block are the first of the batch. A row is born at the
output of the block before, as a copy of the trunk's stream there.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...models.network import Network
from ...models.wiring.capabilities import Wiring
from ...models.wiring.hooks import Tap
from ..reading import OnDevice
from .batches import Batch, Kept

Forward = Callable[..., Any]


def must_run(net: Network, wiring: Wiring) -> set[int]:
    """Blocks that make what later ones use: T5's position bias, or Gemma 4's shared keys and values."""
    return {*net.providers, *([0] if wiring.returns_tuple else [])}


def birth_taps(wiring: Wiring, batch: Batch, trunk: Kept) -> list[Tap]:
    """Hooks that add the rows which start in the next block."""

    def tap(start: int) -> Tap:
        n_older = int((batch.starts < start).sum())
        origins = OnDevice(batch.origins[batch.starts == start])

        def add_rows(stream: Tensor, hook: object) -> Tensor:
            kept = trunk.outputs[start - 1]
            newborn = kept[origins.like(kept)[0], : stream.shape[1]]
            return torch.cat([stream[:n_older].to(newborn.device), newborn]) if n_older else newborn

        return Tap(wiring.sites.at("output", start - 1).point, add_rows, first=True)

    return [tap(start) for start in np.unique(batch.starts).tolist() if start > 0]


def block_forwards(
    net: Network, wiring: Wiring, batch: Batch, running: Collection[int], layers: Iterable[int]
) -> dict[nn.Module, Forward]:
    """Stand-ins for the `forward` of blocks that do not run, or run only some of the rows."""
    n_rows = len(batch.starts)
    handed_on: list[Any] = []
    forwards: dict[nn.Module, Forward] = {}
    for layer in layers:
        block = net.blocks[layer]
        n_born = int((batch.starts <= layer).sum())
        if layer not in running:
            is_passed = {"input": n_born > 0, "output": batch.starts[0] <= layer + 1}
            points = [net.points[str(wiring.sites.at(name, layer).point)] for name in is_passed if is_passed[name]]
            forwards[block] = partial(_bypass, points, n_born, handed_on if wiring.returns_tuple else None)
        elif wiring.returns_tuple and layer == 0:
            forwards[block] = partial(_noting, block.forward, handed_on)
        elif n_born < n_rows:
            forwards[block] = partial(_narrowed, block.forward, n_rows, n_born)
    return forwards


def _bypass(points: list[nn.Module], n_born: int, handed_on: list[Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    stream = args[0] if args else kwargs["hidden_states"]
    stream = stream[:n_born] if n_born else stream
    for point in points:
        stream = point(stream)
    return stream if handed_on is None else (stream, *handed_on)


def _noting(real: Forward, handed_on: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    output = real(*args, **kwargs)
    handed_on[:] = output[1:]
    return output


def _narrowed(real: Forward, n_rows: int, n_born: int, /, *args: Any, **kwargs: Any) -> Any:
    def narrow(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(narrow, argument))
        is_by_row = isinstance(argument, Tensor) and argument.ndim > 1 and len(argument) == n_rows
        return argument[:n_born] if is_by_row else argument

    return real(*narrow(args), **{name: narrow(argument) for name, argument in kwargs.items()})
