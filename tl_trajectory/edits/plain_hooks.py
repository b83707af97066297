"""Handing an edit out as plain TransformerLens hooks, for the user's own batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.jobs import Effects, Patch
from ..engine.reading import by_position
from ..engine.runner import Runner
from ..engine.writing import patch_taps, place_in_row, skip_taps
from ..errors import TrajectoryError
from ..models.aligning import find_prompts
from ..models.hooks import Spliced, Tap
from ..models.masking import masking_taps
from ..models.sites import Site
from ..models.tokens import Encoded
from ..prompts.prompt import Prompt
from .plan import Plan, Scene
from .positions import Position


@dataclass(frozen=True)
class Reach:
    """How an edit applies to a batch of which nothing is known.

    Attributes:
        position: Where it acts, if it does the same to every prompt; None if it does not.
        generates: Whether it goes on acting on the tokens that `generate` adds.
    """

    position: Position | None = None
    generates: bool = False


def plain_hooks(
    edit: str,
    plan: Plan,
    reach: Reach,
    scene: Scene,
    prompts: Sequence[Prompt],
    tokens: Tensor | None,
    mask: Tensor | None,
) -> list[tuple[str, Callable[..., Any]]]:
    """The hooks of the edit that prints as `edit`, for the batch of these prompts, or without any for any batch."""
    if plan.rewriters:
        raise TrajectoryError(f"{edit} changes the text, so it has no hooks. Use MaskSpan, or pass it to trace.")
    if not plan.makers:
        taps = skip_taps(scene.wiring, plan.skipped)
    elif prompts and reach != Reach("all", generates=True):
        taps = _taps_for_batch(edit, plan, reach, scene, prompts, tokens, mask)
    else:
        taps = _taps_for_any_batch(edit, plan, reach, scene)
    if any(isinstance(tap.point, Spliced) for tap in taps):
        raise _discarded(edit, scene)
    return [(str(tap.point), tap.function) for tap in taps]


def _discarded(edit: str, scene: Scene) -> TrajectoryError:
    return TrajectoryError(
        f"{scene.net.name} discards edits to its attention scores and their inputs, so {edit} has no hooks. "
        "Pass it to trace, or zero a span in your attention_mask."
    )


def _taps_for_batch(
    edit: str,
    plan: Plan,
    reach: Reach,
    scene: Scene,
    prompts: Sequence[Prompt],
    tokens: Tensor | None,
    mask: Tensor | None,
) -> list[Tap]:
    net = scene.net
    if tokens is None:
        rows = [(scene.encoder.encode(prompt), 0) for prompt in prompts]
    else:
        rows = find_prompts(scene.encoder, prompts, tokens, mask)
    all_effects = plan.effects([encoded for encoded, _ in rows], Runner(net, scene.wiring, most=1))
    width = max(len(encoded.ids) for encoded, _ in rows) if tokens is None else tokens.shape[-1]
    hidden = torch.zeros(len(rows), width, dtype=torch.bool)
    placements = []
    for row, (effects, (encoded, offset)) in enumerate(zip(all_effects, rows, strict=True)):
        for own_mask in effects.masks:
            hidden[row, [position + offset for position in own_mask.positions]] = True
        if net.single_step:
            placements += place_in_row(effects, row, 1)
        else:
            placements += place_in_row(effects, row, len(encoded.ids), offset)
    taps = patch_taps(placements, set())
    for own_mask in all_effects[0].masks:
        if own_mask.layers is None and scene.wiring.masking != "scores":
            raise _discarded(edit, scene)
        taps += masking_taps(scene.wiring.sites.over("scores", own_mask.layers or range(net.n_layers)), hidden)
    if reach.generates and reach.position == "decision":
        later = _taps_for_any_batch(edit, plan, reach, scene)
        return [_either((len(rows), width), first, second) for first, second in zip(taps, later, strict=True)]

    def check_shape(stream: Tensor, hook: object) -> None:
        if len(stream) != len(rows) or (stream.shape[1] != width and not net.single_step):
            raise TrajectoryError(
                f"These hooks were made for a batch of shape {(len(rows), width)}, "
                f"but run on {tuple(stream.shape[:2])}. Pass the batch to hooks() as tokens=."
            )

    return [Tap(scene.wiring.sites.at("input", 0).point, check_shape), *taps]


def _either(shape: tuple[int, int], on_the_batch: Tap, on_later_steps: Tap) -> Tap:
    def apply(activation: Tensor, hook: object) -> Tensor | None:
        tap = on_the_batch if activation.shape[:2] == shape else on_later_steps
        return tap.function(activation, hook)

    return Tap(on_the_batch.point, apply)


def _taps_for_any_batch(edit: str, plan: Plan, reach: Reach, scene: Scene) -> list[Tap]:
    """Without prompts, only an edit that is the same for every row and needs no span can be placed."""
    net = scene.net
    is_known = reach.position == "all" or (reach.position == "decision" and net.stack == "decoder")
    if not is_known or (scene.encoder.settings.position is not None and reach.position != "all"):
        raise TrajectoryError(f"{edit} depends on where things lie in the prompts. Pass them: hooks(model, prompts).")
    any_prompt = Encoded(Prompt("any", id=""), np.zeros(1, np.int32), 0, {})
    (effects,) = plan.effects([any_prompt], Runner(net, scene.wiring, most=1))

    def apply(patch: Patch, site: Site, activation: Tensor, hook: object) -> Tensor | None:
        n_rows, width = by_position(activation, site).shape[:2]
        column = 0 if net.single_step and not reach.generates else width - 1
        positions = range(width) if reach.position == "all" else [column]
        placed = Effects((replace(patch, positions=patch.positions and positions),))
        placements = [placement for row in range(n_rows) for placement in place_in_row(placed, row, width)]
        return patch_taps(placements, set())[patch.sites.index(site)].function(activation, hook)

    return [Tap(site.point, partial(apply, patch, site)) for patch in effects.patches for site in patch.sites]
