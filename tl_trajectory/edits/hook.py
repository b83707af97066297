"""The user's own hook function as an edit."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..engine.jobs import Call, Effects, Patch
from ..errors import TrajectoryError
from ..models.text.tokens import Encoded
from ..models.wiring.hooks import Spliced
from ..models.wiring.sites import BRANCHES, OVER_KEYS, Site, block_of, misses_the_stream
from .base import Edit
from .fingerprints import fingerprint
from .plain_hooks import Reach
from .plan import Plan, Scene, at_positions, for_each
from .positions import Position, Positions, Slots, as_position

Checked = Callable[[Tensor, Any, list[str]], Tensor]


@dataclass(frozen=True, repr=False)
class Hook(Edit):
    """The user's own TransformerLens hook function as a recorded edit.

    Attributes:
        name: The hook point, such as ``"blocks.6.hook_resid_post"``.
        function: Called as ``function(activation, hook)``; returns a new activation, or None. Prompts run in the order
            in which they batch best. If it has an argument `prompt_ids`, that gets the id of each row.
        label: What the run records; by default the function's name.
        position: With ``"all"`` the function sees whole, unpadded rows, which needs the plain
            layout. With any other position of `Ablate` it sees one prompt's activation
            there, as ``(1, positions, ...)``.

    Example:
        >>> edit = tlt.Hook("blocks.1.hook_resid_post", lambda x, hook: 1.5 * x, position="decision")
        >>> "edit" in tlt.decompose(tlt.trace(model, prompts, edits=[edit])).component
        True
    """

    name: str
    function: Callable[..., Tensor | None]
    label: str | None = None
    position: Position = "all"

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TrajectoryError(f"Hook takes a hook point's name and then a function, not {self.function!r}.")
        object.__setattr__(self, "position", as_position(self.position))

    def __repr__(self) -> str:
        label = self.label or getattr(self.function, "__name__", type(self.function).__name__)
        return f"Hook({self.name!r}, <{fingerprint(self.function)}>, label={label!r}, position={self.position!r})"

    def _reach(self) -> Reach:
        return Reach(self.position, generates=self.position == "all" and not _takes_ids(self.function))

    def _resolve(self, scene: Scene) -> Plan:
        net = scene.net
        site = scene.wiring.sites.named(self.name, net.points, net.prefix)
        is_in_block = block_of(self.name, net.prefix) is not None
        self._check(scene, site, is_in_block)
        function = _checked(self.function)
        if misses_the_stream(self.name) and net.is_bridge and not net.prefix:
            function = _only_reading(function, self.name, str(scene.wiring.sites.at("attention", site.layer).point))
        call = Call(function, repr(self))

        def patch(encoded: Encoded, slots: Slots | None = None) -> Patch:
            positions = None if slots is None else [at for at, _ in slots]
            return Patch((site,), positions, action=call, owner=str(encoded.prompt.id))

        on_whole_rows = for_each(lambda encoded: [Effects((patch(encoded),))])
        plan = on_whole_rows if self.position == "all" else at_positions(scene, Positions(self.position), patch)
        is_inside = is_in_block and site.component not in ("input", "output")
        needs_rows = self.position == "all" or site.needs_rows
        return plan + Plan(
            inside=((self, [site.layer]),) if is_inside else (),
            edits_stream=site.component not in (*BRANCHES, "heads"),
            needs_plain=f"the hook at {self.name} needs whole rows" if needs_rows else "",
        )

    def _check(self, scene: Scene, site: Site, is_in_block: bool) -> None:
        net = scene.net
        is_over_keys = site.component in OVER_KEYS
        patterns = scene.wiring.sites.of("pattern")
        if is_over_keys and (not patterns or isinstance(patterns[0].point, Spliced)):
            raise TrajectoryError(
                f"{net.name} discards edits at {self.name}. Use Substitute or MaskSpan, or edit its heads."
            )
        if self.position != "all" and (is_over_keys or (net.prefix and not is_in_block)):
            raise TrajectoryError(f'{self.name} does not run over the traced positions. Pass position="all".')


def _takes_ids(function: Callable[..., Any]) -> bool:
    with suppress(ValueError, TypeError):  # a built-in may have no signature
        return "prompt_ids" in inspect.signature(function).parameters
    return False


def _checked(function: Callable[..., Tensor | None]) -> Checked:
    """A user's function, which may return a new activation or work in place."""
    takes_ids = _takes_ids(function)

    def call(activation: Tensor, hook: Any, prompt_ids: list[str]) -> Tensor:
        told_ids = {"prompt_ids": prompt_ids} if takes_ids else {}
        result = function(activation, hook=hook, **told_ids)
        if result is not None and not (isinstance(result, Tensor) and result.shape == activation.shape):
            raise TrajectoryError(
                f"The hook at {hook.name} got shape {tuple(activation.shape)}, but returned "
                f"{tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__}. "
                "Return that shape or None."
            )
        return activation if result is None else result

    return call


def _only_reading(function: Checked, name: str, instead: str) -> Checked:
    """A function at a point that can be read, but at which an edit would miss the stream."""

    def call(activation: Tensor, hook: Any, prompt_ids: list[str]) -> Tensor:
        if not function(activation.clone(), hook, prompt_ids).equal(activation):
            raise TrajectoryError(
                f"On a bridge, an edit at {name} reaches only the next norm, not the stream. "
                f"Make the change at {instead}."
            )
        return activation

    return call
