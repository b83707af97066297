"""Handing an edit out as plain TransformerLens hooks, for the user's own batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..engine.jobs import Effects, Job, Patch
from ..engine.reading import by_position
from ..engine.recording import record
from ..engine.runner import Runner
from ..engine.writing import patch_taps, place_in_row, skip_taps
from ..errors import TrajectoryError
from ..models.text.aligning import find_prompts
from ..models.text.tokens import Encoded
from ..models.wiring.experts import MODULE
from ..models.wiring.hooks import Spliced, Tap, at_real_points
from ..models.wiring.masking import masking_taps
from ..models.wiring.sites import Site
from ..prompts.prompt import Prompt
from .plan import Plan, Scope
from .positions import Position, Positions

ANY_PROMPT = Prompt("any", id="a batch without prompts")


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
    edit: object, plan: Plan, reach: Reach, scope: Scope, tokens: Tensor | None, mask: Tensor | None
) -> list[tuple[str, Callable[..., Tensor | None]]]:
    """An edit's hooks for the batch of the scope's prompts, or with `ANY_PROMPT` for any batch."""
    if plan.rewriters:
        raise TrajectoryError(f"{edit} changes the text, so it has no hooks. Use MaskSpan, or pass it to trace.")
    if not plan.makers:
        taps = skip_taps(scope.wiring, plan.skipped)
    elif scope.prompts == [ANY_PROMPT] or reach == Reach("all", generates=True):
        watch = _Watch(scope, edit)
        taps = [*watch.taps, *_taps_for_any_batch(edit, plan, reach, watch)]
    else:
        taps = _taps_for_batch(edit, plan, reach, scope, tokens, mask)
    spliced = {tap.point.module for tap in taps if isinstance(tap.point, Spliced)}
    if MODULE in spliced:
        raise TrajectoryError(
            f"No hook point lets an expert run that the router did not choose, so {edit} has no hooks. Pass it to "
            "trace or generate."
        )
    if spliced:
        raise _discarded(edit, scope)
    return [(str(real.point), real.function) for tap in taps for real in at_real_points(tap)]


def _discarded(edit: object, scope: Scope) -> TrajectoryError:
    return TrajectoryError(
        f"{scope.net.name} discards edits to its attention scores and their inputs, so {edit} has no hooks. "
        "Pass it to trace, or zero a span in your attention_mask."
    )


class _Watch:
    """Looks at each pass as it begins, since hooks are not told which tokens they run on.

    Attributes:
        is_padding: Over (row, column), whether a token's embedding is that of padding.
    """

    def __init__(self, scope: Scope, edit: object) -> None:
        self.scope = scope
        self.edit = edit
        self.runner = Runner(scope.net, scope.wiring, most=1)
        self.is_padding = self._embedded = torch.zeros(0, 0, dtype=torch.bool, device="cpu")
        tokenizers = (scope.encoder.tokenizer, scope.net.model.tokenizer)
        self.pad_ids = list({getattr(tokenizer, "pad_token_id", None) or 0 for tokenizer in tokenizers})
        self.taps = [Tap(scope.wiring.sites.at("input", 0).point, self._begin)]
        if not scope.net.single_step and (sites := scope.wiring.sites.of("embedding")):
            jobs = [Job(np.array([id], np.int32), [0]) for id in self.pad_ids]
            self._pads = torch.stack([stack[0, 0] for (stack,) in record(self.runner, jobs, [sites])])
            self.taps.insert(0, Tap(sites[0].point, self._embed))

    def _embed(self, embeddings: Tensor, hook: object) -> None:
        self._embedded = (embeddings[:, :, None] == self._pads.to(embeddings)).all(-1).any(-1).cpu()

    def _begin(self, stream: Tensor, hook: object) -> None:
        was_embedded = self._embedded.shape == stream.shape[:2]
        self.is_padding = self._embedded if was_embedded else self._embedded.new_zeros(stream.shape[:2])
        self._embedded = self._embedded[:0]

    def last_columns(self) -> list[int]:
        """Each row's last token that is no padding. A lone token is one that `generate` has added."""
        width = self.is_padding.shape[1]
        if width > 1 and self.is_padding[:, -1].all() and self.scope.encoder.tokenizer.eos_token_id in self.pad_ids:
            raise TrajectoryError(
                f"Every row ends in a token that may be padding or a real end of text, so {self.edit} cannot tell "
                "where to act. Pass the prompts and tokens= to hooks()."
            )
        n_closing = self.is_padding.flip(1).int().cumprod(1).sum(1)
        return (width - 1 - n_closing).clamp(min=0).tolist()


def _taps_for_batch(
    edit: object, plan: Plan, reach: Reach, scope: Scope, tokens: Tensor | None, mask: Tensor | None
) -> list[Tap]:
    net = scope.net
    if tokens is None:
        rows = [(scope.encoder.encode(prompt), 0) for prompt in scope.prompts]
    else:
        rows = find_prompts(scope.encoder, scope.prompts, tokens, mask)
    watch = _Watch(scope, edit)
    # These hooks are for the prompts' own tokens, whatever answers those have.
    texts = [replace(encoded, continuations=()) for encoded, _ in rows]
    all_effects = [effects for (effects,) in plan.effects(texts, watch.runner)]
    width = max(len(encoded.ids) for encoded in texts) if tokens is None else tokens.shape[-1]
    hidden, is_text = torch.zeros(2, len(rows), width, dtype=torch.bool, device="cpu")
    placements = []
    for row, (effects, (encoded, offset)) in enumerate(zip(all_effects, rows, strict=True)):
        is_text[row, offset : offset + len(encoded.ids)] = torch.from_numpy(~np.isin(encoded.ids, watch.pad_ids))
        for own_mask in effects.masks:
            hidden[row, [position + offset for position in own_mask.positions]] = True
        placements += place_in_row(effects, row, net.n_positions(len(encoded.ids)), 0 if net.single_step else offset)
    taps = patch_taps(placements, set())
    for own_mask in all_effects[0].masks:
        if own_mask.layers is None and scope.wiring.masking != "scores":
            raise _discarded(edit, scope)
        taps += masking_taps(scope.wiring.sites.over("scores", own_mask.layers or range(net.n_layers)), hidden)
    is_at_decision = "decision" in Positions(reach.position or ()).names
    follows_decision = reach.generates and is_at_decision and net.stack == "decoder"
    later = _taps_for_any_batch(edit, plan, reach, watch, texts[0]) if follows_decision else []
    prompts_pass: list[Tensor] = []
    acting: set[int] = set()

    def choose(stream: Tensor, hook: object) -> None:
        """Let the taps act that fit this pass: the batch's own, a step of `generate` after it, or another batch."""
        if net.single_step:
            is_batch = len(stream) == len(rows) and (stream.shape[1] == 1 or not later)
        else:
            is_batch = stream.shape[:2] == is_text.shape and not (watch.is_padding & is_text).any()
        if is_batch:
            prompts_pass[:] = [stream.detach().clone()]
        goes_on = reach.generates and bool(prompts_pass)
        is_longer = goes_on and len(stream) == len(rows) and stream.shape[1] > width
        is_longer = is_longer and torch.allclose(stream[:, :width], prompts_pass[0])
        is_elsewhere = follows_decision and reach.position == "decision"
        if not (is_batch or is_longer or is_elsewhere or (goes_on and stream.shape[1] == 1)):
            raise TrajectoryError(
                f"These hooks were made for a batch of shape {(len(rows), width)}, but run on "
                f"{tuple(stream.shape[:2])}, or on other padding. Pass the batch to hooks() as tokens=."
            )
        acting.clear()
        if is_batch or (is_longer and not is_elsewhere):
            acting.update(map(id, taps))
        if not is_batch:
            acting.update(map(id, later))

    def when_chosen(tap: Tap) -> Tap:
        return Tap(tap.point, lambda activation, hook: tap.function(activation, hook) if id(tap) in acting else None)

    embedding = [tap for tap in taps if tap.point == watch.taps[0].point and len(watch.taps) > 1]
    others = [when_chosen(tap) for tap in (*taps, *later) if tap not in embedding]
    return [*watch.taps, Tap(scope.wiring.sites.at("input", 0).point, choose), *embedding, *others]


def _taps_for_any_batch(
    edit: object, plan: Plan, reach: Reach, watch: _Watch, like: Encoded | None = None
) -> list[Tap]:
    """Without prompts, only an edit that is the same for every row and needs no span can be placed."""
    net = watch.scope.net
    is_known = like or reach.position == "all" or (reach.position == "decision" and net.stack == "decoder")
    if not is_known or (watch.scope.encoder.settings.position is not None and reach.position != "all"):
        raise TrajectoryError(f"{edit} depends on where things lie in the prompts. Pass them: hooks(model, prompts).")
    ((effects,),) = plan.effects([like or Encoded(ANY_PROMPT, np.zeros(1, np.int32), 0, {})], watch.runner)

    def apply(patch: Patch, site: Site, activation: Tensor, hook: object) -> Tensor | None:
        n_rows, width = by_position(activation, site).shape[:2]
        by_row: list[Sequence[int]] = [range(width)] * n_rows
        if reach.position != "all":
            by_row = [[0 if net.single_step and not reach.generates else column] for column in watch.last_columns()]
        placements = []
        for row, positions in enumerate(by_row):
            placements += place_in_row(Effects((replace(patch, positions=patch.positions and positions),)), row, width)
        return patch_taps(placements, set())[patch.sites.index(site)].function(activation, hook)

    return [Tap(site.point, partial(apply, patch, site)) for patch in effects.patches for site in patch.sites]
