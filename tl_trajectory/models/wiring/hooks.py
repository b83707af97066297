"""Attaching hooks for a while, and finding or pausing the user's own."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

# Whose hooks are part of the model. Other hooks from TransformerLens, such as for caching, are the user's doing.
LIBRARIES = ("transformer_lens.model_bridge.", "transformers.", "accelerate.")
CACHING = ("bridge_core", "transformer_bridge")


class Spliced(NamedTuple):
    """A hook point of our own, at one part of a module of a block."""

    layer: int
    module: str
    part: str


class Coder(Protocol):
    """Takes activations to others, and changes of those back."""

    def encode(self, activation: Tensor) -> Tensor: ...

    def reconstruct(self, activation: Tensor, features: Tensor) -> Tensor: ...

    def change(self, activation: Tensor, old: Tensor, new: Tensor) -> Tensor: ...


class Derived(NamedTuple):
    """A hook point of our own, whose activation is made from that at `reads`. A change is added at `writes`.

    Attributes:
        component, scale: Those of the site at `writes`.
    """

    coder: Coder
    reads: str
    writes: str
    component: str
    scale: float


Point = str | Spliced | Derived
# Passes the activation at one part of a module through the hooks that are spliced in there.
Through = Callable[[str, Tensor], Tensor]


class Tap(NamedTuple):
    """A TransformerLens hook function at a point. Taps run in order, those with `first` before the user's own."""

    point: Point
    function: Callable[..., Tensor | None]
    first: bool = False


def at_real_points(tap: Tap) -> list[Tap]:
    """The hooks that carry out one at a derived point; any other as it is."""
    point = tap.point
    if not isinstance(point, Derived):
        return [tap]
    held: list[Tensor] = []

    def hold(activation: Tensor, hook: object) -> None:
        held[:] = [activation * point.scale if point.reads == point.writes else activation.clone()]

    def write(activation: Tensor, hook: object) -> Tensor | None:
        read = held.pop().reshape(*activation.shape[:-1], -1)
        old = point.coder.encode(read)
        new = tap.function(old, hook=hook)
        return None if new is None else activation + (point.coder.change(read, old, new) / point.scale).to(activation)

    return [Tap(point.reads, hold, tap.first), Tap(point.writes, write, tap.first)]


def unwrapped(module: object) -> Any:
    """The Hugging Face module inside a bridge component; any other module as it is."""
    return getattr(module, "original_component", module)


class StopPass(Exception):  # noqa: N818
    """Ends a forward pass once all that is wanted has been read."""


def stop(activation: Tensor, hook: object) -> None:
    """A hook function that ends the pass."""
    raise StopPass


@contextmanager
def attached(points: dict[str, Any], taps: Sequence[Tap]) -> Iterator[None]:
    """Add hooks, and remove exactly these afterwards; `reset_hooks` would remove the user's too."""
    early = [tap for tap in reversed(taps) if tap.first]  # each is put in front of the one before
    late = [tap for tap in taps if not tap.first]
    before: dict[Any, tuple[list[Any], set[int]]] = {}
    try:
        for name, function, first in early + late:
            if not isinstance(name, str):
                continue
            point = points[name]
            if point not in before:
                before[point] = (list(point.fwd_hooks), set(point._forward_hooks))
            point.add_hook(function, prepend=first)
        yield
    finally:
        for point, (handles, ids) in before.items():
            for id in point._forward_hooks.keys() - ids:
                del point._forward_hooks[id]
            point.fwd_hooks = [handle for handle in handles if handle.hook.id in point._forward_hooks]


def users_hook_ids(module: nn.Module) -> set[int]:
    """The ids of the user's hooks on a module. The libraries keep some of their own."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return set()
    hooks: dict[int, Any] = {**module._forward_hooks, **module._forward_pre_hooks}
    # A hook point wraps each function, and only TransformerLens 4 says which it wrapped.
    hooks |= {handle.hook.id: getattr(handle, "user_hook", None) for handle in module.__dict__.get("fwd_hooks", ())}
    sources = {id: getattr(getattr(hook, "func", hook), "__module__", None) or "" for id, hook in hooks.items()}
    return {id for id, source in sources.items() if not source.startswith(LIBRARIES) or source.endswith(CACHING)}


@contextmanager
def paused(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Keep the user's hooks on these modules from firing."""
    with ExitStack() as undo:
        for module in modules:
            for id in users_hook_ids(module):
                hooks = module._forward_hooks if id in module._forward_hooks else module._forward_pre_hooks
                undo.callback(hooks.update, {id: hooks[id]})
                hooks[id] = lambda *args: None
        yield


@contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Turn off dropout and gradients, and restore each module's mode afterwards."""
    with ExitStack() as undo, torch.no_grad():
        for module in [module for module in modules if module.training]:
            undo.callback(setattr, module, "training", True)
            module.training = False
        yield


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Keep nothing for the weights' gradients."""
    with ExitStack() as undo:
        for weights in [weights for weights in model.parameters() if weights.requires_grad]:
            undo.callback(weights.requires_grad_, True)
            weights.requires_grad_(False)
        yield


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Call other functions in place of some modules' `forward`."""
    with ExitStack() as undo:
        for module, function in forwards.items():
            own = vars(module)
            if "forward" in own:
                undo.callback(own.update, forward=own["forward"])
            else:
                undo.callback(own.pop, "forward", None)
            own["forward"] = function
        yield
