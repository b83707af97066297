"""The base of all edits, and how one is handed out as plain hooks."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import TrajectoryError
from ..models.attention import masking_taps
from ..models.hooks import Tap, evaluating
from ..models.network import Network, taking_turns
from ..models.origins import plain_tokenizer
from ..models.tokens import Encoded, Encoder, Tokenization
from ..models.wiring import wiring_of
from ..prompts.prompt import Prompt, Prompts, as_prompts
from .patches import patch_taps
from .plan import Plan, place


class Edit:
    """An intervention. It is a printable value, which `trace` applies and records."""

    def join(self, plan: Plan, slot: int) -> None:
        """Check this edit against the plan's model, and add its part."""
        raise NotImplementedError

    @taking_turns
    def hooks(
        self,
        model: Any,
        prompts: Prompts | None = None,
        *,
        tokens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        stack: str | None = None,
        **tokenization: Any,
    ) -> list[tuple[str, Callable[..., Any]]]:
        """This edit as ``(hook name, function)`` pairs for ``model.run_with_hooks``.

        Args:
            model: The model that will run.
            prompts: The prompts of the batch, which tell where spans and decision positions lie.
                Without them the decision position is the last column of every row.
            tokens: The batch, if it is not ``tlt.tokenize(model, prompts).ids``.
            attention_mask: Its mask, if it has one.
            stack: See `trace`.
            **tokenization: See `trace`; these also apply to an edit's source or reference.

        Example:
            >>> hooks = tlt.Ablate("mlp", [1]).hooks(model, prompts[0])
            >>> logits = model.run_with_hooks(tlt.tokenize(model, prompts[0]).ids, fwd_hooks=hooks)
        """
        net = Network(model, stack)
        encoder = Encoder(net, plain_tokenizer(model), Tokenization(**tokenization))
        given = None if prompts is None else as_prompts(prompts)
        plan = Plan(net, wiring_of(net), encoder, [str(prompt.id) for prompt in given or ()])
        plan.add([self])
        if plan.rewriters:
            raise TrajectoryError(f"{self!r} changes the text, so it has no hooks. Use MaskSpan, or pass it to trace.")
        if plan.masked and plan.wiring.masking != "scores":
            raise TrajectoryError(
                f"{net.name} discards edits to its attention scores, so {self!r} has no hooks. "
                "Pass it to trace, or zero the span in your attention_mask."
            )
        with evaluating(net.modules):
            if not (plan.patchers or plan.masked):
                taps = plan.taps([], plan.skipped)
            elif given is None:
                taps = _taps_for_any_batch(self, plan)
            else:
                taps = _taps_for_batch(plan, given, tokens, attention_mask)
        return [(tap.name, tap.function) for tap in taps]


def _taps_for_batch(plan: Plan, prompts: list[Prompt], tokens: Tensor | None, mask: Tensor | None) -> list[Tap]:
    rows = (
        [(plan.encoder.encode(p), 0) for p in prompts] if tokens is None else plan.encoder.align(prompts, tokens, mask)
    )
    jobs = plan.jobs([encoded for encoded, _ in rows])
    width = max(len(job.encoded.ids) for job in jobs) if tokens is None else tokens.shape[-1]
    hidden, placed = torch.zeros(len(jobs), width, dtype=torch.bool), []
    for row, (job, (_, offset)) in enumerate(zip(jobs, rows, strict=True)):
        hidden[row, [position + offset for position in job.hidden]] = True
        placed += place(job.patches, row, 0 if plan.net.single_step else offset)

    def check_shape(stream: Tensor, hook: Any) -> None:
        if len(stream) != len(jobs) or (stream.shape[1] != width and not plan.net.single_step):
            raise TrajectoryError(
                f"These hooks were made for a batch of shape {(len(jobs), width)}, "
                f"but run on {tuple(stream.shape[:2])}. Pass the batch to hooks() as tokens=."
            )

    guard = Tap(plan.net.hook(0, plan.wiring.sites["input"]), check_shape)
    return [guard, *plan.taps(placed, ()), *(masking_taps(plan.net, hidden) if plan.masked else ())]


def _taps_for_any_batch(edit: Edit, plan: Plan) -> list[Tap]:
    """Without prompts, only an edit that is the same for every row and needs no span can be placed."""
    position = getattr(edit, "position", None)
    known = position == "all" or (position == "decision" and plan.net.stack == "decoder")
    if not known or (position == "all" and hasattr(edit, "source")) or plan.encoder.settings.position is not None:
        raise TrajectoryError(f"{edit!r} depends on where things lie in the prompts. Pass them: hooks(model, prompts).")
    (patch,) = plan.jobs([Encoded(Prompt("any"), np.zeros(1, np.int32), 0, {})])[0].patches

    def tap(index: int) -> Tap:
        def apply(activation: Tensor, hook: Any) -> Tensor | None:
            n_rows, width = activation.shape[:2]
            where = (
                range(width) if position == "all" else range(0, 1) if plan.net.single_step else range(width - 1, width)
            )
            placed = [item for row in range(n_rows) for item in place([replace(patch, positions=where)], row)]
            return patch_taps(placed)[index].function(activation, hook)

        return Tap(patch.names[index], apply)

    return [tap(index) for index in range(len(patch.names))]


def as_edits(edits: Edit | Iterable[Edit]) -> tuple[Edit, ...]:
    """One edit or several, as a tuple."""
    given = tuple(edits) if isinstance(edits, Iterable) else (edits,)
    if wrong := [edit for edit in given if not isinstance(edit, Edit)]:
        raise TrajectoryError(f"{wrong[0]!r} is no edit. Wrap a hook function of your own as tlt.Hook(name, function).")
    return given
