"""The user's own hook function as an edit."""

import inspect
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..engine.jobs import Call, Effects, Patch
from ..errors import TrajectoryError, check_text
from ..models.text.tokens import Encoded
from ..models.wiring.points import try_point
from ..models.wiring.sites import BRANCHES, OVER_KEYS, Site, block_of, misses_the_stream
from .base import Edit
from .fingerprints import fingerprint
from .plain_hooks import Reach
from .plan import Plan, Scope, at_positions, for_each
from .positions import Position, Positions, Slots, as_position

Checked = Callable[[Tensor, Any, list[str]], Tensor]


@dataclass(frozen=True, repr=False)
class Hook(Edit):
    """The user's own TransformerLens hook function as a recorded edit.

    Attributes:
        name: The hook point, such as ``"blocks.6.hook_resid_post"``. Where the model would discard a change, as at a
            router's logits, the function may only read.
        function: Called as ``function(activation, hook)``; returns a new activation, or None. Prompts run in the order
            in which they batch best. If it has an argument `prompt_ids`, that gets the id of each row.
        label: What the run records; by default the function's name.
        position: With ``"all"`` the function sees whole, unpadded rows, with the axes that the point has. That needs
            the plain layout, and in `generate` it runs every token again at each step. With any other position of
            `Ablate` it sees one prompt's activation there, as ``(1, positions, ...)``, and each generated token
            alone. The point must then run over (batch, position, ...).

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
        check_text("name", self.name)
        object.__setattr__(self, "position", as_position(self.position))

    def __repr__(self) -> str:
        label = self.label or getattr(self.function, "__name__", type(self.function).__name__)
        return f"Hook({self.name!r}, <{fingerprint(self.function)}>, label={label!r}, position={self.position!r})"

    @property
    def _sees_rows(self) -> bool:
        return "all" in Positions(self.position).names

    def _reach(self) -> Reach:
        return Reach(self.position, generates=self.position == "all" and not _takes_ids(self.function))

    def _resolve(self, scope: Scope) -> Plan:
        net = scope.net
        site = scope.wiring.sites.named(self.name, net.points, net.prefix)
        function = self._function_at(scope, site)

        @cache  # patches with one call share a hook
        def call(n_in_prompt: int | None) -> Call:
            own = function if n_in_prompt is None else partial(_new_tokens_apart, function, n_in_prompt)
            return Call(own, repr(self))

        def on_whole_row(encoded: Encoded) -> list[Effects]:
            return [Effects((Patch((site,), None, action=call(None), owner=str(encoded.prompt.id)),))]

        def patch(encoded: Encoded, slots: Slots) -> Patch:
            positions = [at for at, _ in slots]
            n_in_prompt = bisect_left(positions, net.n_positions(len(encoded.ids))) if encoded.n_new else None
            return Patch((site,), positions, action=call(n_in_prompt), owner=str(encoded.prompt.id))

        plan = for_each(on_whole_row) if self._sees_rows else at_positions(scope, Positions(self.position), patch)
        is_inside = block_of(self.name, net.prefix) is not None and site.component not in ("input", "output")
        needs_rows = self._sees_rows or site.needs_rows
        return plan + Plan(
            inside=((self, [site.layer]),) if is_inside else (),
            edits_stream=site.component not in (*BRANCHES, "heads"),
            needs_plain=f"the hook at {self.name} needs whole rows" if needs_rows else "",
        )

    def _function_at(self, scope: Scope, site: Site) -> Checked:
        """The function, held to what this point allows."""
        net = scope.net
        trial = try_point(net, self.name)
        if trial.other_axes and not self._sees_rows:
            raise TrajectoryError(
                f"{self.name} runs over {trial.other_axes}, but position={self.position!r} needs the axes (batch, "
                'traced position, ...). Pass position="all", and choose the tokens in your function.'
            )
        function = partial(_checked, self.function, _takes_ids(self.function))
        if trial.discards_edits:
            remedy = "Change what the model goes on with, such as the weights of a router in place of its logits."
            if site.component in OVER_KEYS:
                remedy = "Use Substitute or MaskSpan, or edit its heads."
            refusal = f"{net.name} discards edits at {self.name}, which can be read."
            return partial(_only_reading, function, f"{refusal} {remedy}")
        if misses_the_stream(self.name) and net.is_bridge and not net.prefix:
            instead = scope.wiring.sites.at("attention", site.layer).point
            refusal = f"On a bridge, an edit at {self.name} reaches only the next norm, not the stream."
            return partial(_only_reading, function, f"{refusal} Make the change at {instead}.")
        return function


def _takes_ids(function: Callable[..., Any]) -> bool:
    with suppress(ValueError, TypeError):  # a built-in may have no signature
        return "prompt_ids" in inspect.signature(function).parameters
    return False


def _checked(function: Callable[..., Any], takes_ids: bool, activation: Tensor, hook: Any, ids: list[str]) -> Tensor:
    """Call a user's function, which may return a new activation or work in place."""
    told_ids = {"prompt_ids": ids} if takes_ids else {}
    result: Tensor | None = function(activation, hook=hook, **told_ids)
    if result is not None and not (isinstance(result, Tensor) and result.shape == activation.shape):
        raise TrajectoryError(
            f"The hook at {hook.name} got shape {tuple(activation.shape)}, but returned "
            f"{tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__}. "
            "Return that shape or None."
        )
    return activation if result is None else result


def _new_tokens_apart(function: Checked, n_in_prompt: int, activation: Tensor, hook: Any, ids: list[str]) -> Tensor:
    """Show a function the prompt's positions together and each later one alone, with a cache or without."""
    pieces = activation.tensor_split(list(range(n_in_prompt, activation.shape[1])), 1)
    return torch.cat([function(piece, hook, ids) for piece in pieces], 1)


def _only_reading(function: Checked, refusal: str, activation: Tensor, hook: Any, ids: list[str]) -> Tensor:
    """Call a function at a point that can be read, but at which a change would not do what it says."""
    if not function(activation.clone(), hook, ids).equal(activation):
        raise TrajectoryError(refusal)
    return activation
