"""Edits that take something away: blocks, text, or attention to text."""

from dataclasses import dataclass

from ..errors import TrajectoryError
from ..prompts.prompt import Prompt
from ..prompts.spans import delete_spans
from ..results.schema import Layers, as_integers, resolve_layers
from .base import Edit
from .plan import Plan


@dataclass(frozen=True)
class SkipBlocks(Edit):
    """Make blocks pass their input on, at every position.

    Example:
        >>> skipped = tlt.trace(model, prompts, edits=[tlt.SkipBlocks(range(1, 3))])
        >>> float(abs(skipped.drift.sel(layer=[1, 2])).max())
        0.0
    """

    layers: Layers

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", as_integers("layers", self.layers))

    def join(self, plan: Plan, slot: int) -> None:
        plan.wiring.require("stream edits", plan.net)
        plan.skipped.update(resolve_layers(self.layers, plan.net.n_layers))


@dataclass(frozen=True)
class DeleteSpan(Edit):
    """Remove a span's text and tokenise again. The run keeps the prompt's id and original text.

    Example:
        >>> blind = tlt.trace(model, prompts, edits=[tlt.DeleteSpan("question")])
    """

    name: str

    def join(self, plan: Plan, slot: int) -> None:
        plan.rewriters.append(lambda prompt: without_span(plan, prompt, self.name))


def without_span(plan: Plan, prompt: Prompt, name: str) -> Prompt:
    """The shortened prompt, if deleting the span changes nothing else."""
    shortened = delete_spans(prompt, [name])
    encoded = plan.encoder.encode(prompt, whole=True)
    plan.removable(encoded, name)
    limit = plan.encoder.limit
    if limit and len(encoded.ids) > limit and plan.encoder.settings.too_long != "skip":
        raise TrajectoryError(
            f"{prompt.name} has {len(encoded.ids)} tokens, but the limit is {limit}, and a deletion would bring "
            'cut text back. Shorten it, or pass too_long="skip".'
        )
    return shortened


@dataclass(frozen=True)
class MaskSpan(Edit):
    """Let no position outside a span attend to it, cross-attention included. No position moves.

    Example:
        >>> blind = tlt.trace(model, prompts, edits=[tlt.MaskSpan("question")])
    """

    name: str

    def join(self, plan: Plan, slot: int) -> None:
        plan.wiring.require("span masks", plan.net)
        plan.masked.append(self.name)
