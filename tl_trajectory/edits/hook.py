"""The user's own hook function as an edit."""

import hashlib
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import TrajectoryError, warn
from ..models.attention import attention_module
from ..models.hooks import Tap
from ..models.network import tensor_bytes
from .base import Edit
from .patches import Patch, call_hook
from .plan import Plan, Position


@dataclass(frozen=True, repr=False)
class Hook(Edit):
    """The user's own TransformerLens hook function as a recorded edit.

    Attributes:
        name: The hook point, such as ``"blocks.6.hook_resid_post"``.
        function: Called as ``function(activation, hook)``; returns a new activation, or None.
        label: What the run records; by default the function's name.
        position: With ``"all"`` the function sees whole, unpadded rows, which needs the plain
            layout. With ``"decision"``, a span's name or an index it sees one prompt's activation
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

    def __repr__(self) -> str:
        label = self.label or getattr(self.function, "__name__", type(self.function).__name__)
        return f"Hook({self.name!r}, <{_fingerprint(self.function)}>, label={label!r}, position={self.position!r})"

    def join(self, plan: Plan, slot: int) -> None:
        net, wiring = plan.net, plan.wiring
        if self.name not in net.points:
            raise TrajectoryError(
                f"{net.name} has no hook point {self.name!r}. Names look like {net.hook(0, 'hook_resid_post')!r}; "
                "model.hook_dict lists them."
            )
        point, in_block = net.points[self.name], re.match(rf"{net.prefix}blocks\.(\d+)\.", self.name)
        layer = int(in_block[1]) if in_block else 0
        known = {**wiring.sites, "heads": f"{attention_module(net, 'attention')}.hook_z"}
        site = next((site for site, end in known.items() if net.points.get(net.hook(layer, end)) is point), None)
        if in_block and site not in ("input", "output"):
            plan.inside.append((self, [layer]))
        plan.edits_stream |= site not in (*wiring.branches, "heads")
        plan.sees_unread |= self.position != "decision"
        # The packed layout ends each prompt at its decision position, which could lie inside the span.
        may_be_cut = self.position != "decision" and plan.encoder.settings.position is not None
        if self.position == "all" or site is None or may_be_cut:
            plan.needs_plain = f"the hook at {self.name} needs whole rows"
        if self.name.endswith(("hook_pattern", "hook_attn_scores")) and wiring.masking != "scores":
            raise TrajectoryError(f"{net.name} discards edits at {self.name}. Edit attn.hook_z, or use MaskSpan.")
        if self.name.endswith("hook_resid_mid") and net.is_bridge and not net.prefix:
            warn(f"On a bridge, an edit at {self.name} reaches only the next norm, not the stream. Use hook_attn_out.")
        calls: list[bool] = []

        def function(activation: Tensor, hook: Any) -> Tensor:
            calls[:] = [True]
            # A copy, since working in place would also change tensors that the model still needs.
            return call_hook(self.function, activation.clone(), hook)

        def check_fired() -> None:
            if not calls:
                raise TrajectoryError(
                    f"{self!r} never fired. Its point lies after the last block, or this model does not use it."
                )

        plan.checks.append(check_fired)
        if self.position == "all":
            plan.whole_rows.append((slot, Tap(self.name, function)))
            return
        if self.name.endswith(("hook_pattern", "hook_attn_scores")) or (net.prefix and not in_block):
            raise TrajectoryError(f'{self.name} does not run over the traced positions. Pass position="all".')
        plan.validators.append(lambda encoded: plan.positions(encoded, self.position))
        plan.patchers.append(
            lambda batch: [
                Patch(slot, (self.name,), plan.positions(e, self.position), object(), function=function) for e in batch
            ]
        )


def _fingerprint(function: Any) -> str:
    """A hash of a function's code and of the numbers and tensors that it refers to, for resuming."""
    hasher, seen = hashlib.sha256(), set()

    def add(value: Any) -> None:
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
            found = inspect.getclosurevars(value)
            defaults = (value.__defaults__, tuple((value.__kwdefaults__ or {}).items()))
            add((value.__code__, defaults, tuple(found.nonlocals.values()), tuple(sorted(found.globals.items()))))
        elif isinstance(value, list | dict):  # often a log or a counter, so only its tensors count
            add(
                tuple(
                    item for item in (value.values() if isinstance(value, dict) else value) if isinstance(item, Tensor)
                )
            )

    add(function)
    return hasher.hexdigest()[:8]
