"""Edits that take something away: blocks, text, or attention to text."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import torch

from ..engine.jobs import NO_EFFECTS, Effects, Mask, Patch
from ..errors import TrajectoryError, check_text
from ..models.network import Network
from ..models.text.tokens import Encoded
from ..models.wiring.sites import Site
from ..prompts.prompt import Prompt
from ..prompts.spans import delete_spans
from ..results.schema import Layers, as_integers, resolve_layers
from .base import Edit
from .plan import Plan, Scope, for_each
from .positions import Name, Position, Positions, Slots, as_position, tokens_in_text
from .units import Unit, footprint, sites_of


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

    def _resolve(self, scope: Scope) -> Plan:
        scope.wiring.require("stream edits", scope.net)
        return Plan(skipped=frozenset(resolve_layers(self.layers, scope.net.n_layers)))


@dataclass(frozen=True)
class DeleteSpan(Edit):
    """Remove a span's text and tokenise again. The run keeps the prompt's id and original text.

    Example:
        >>> blind = tlt.trace(model, prompts, edits=[tlt.DeleteSpan("question")])
    """

    name: str

    def __post_init__(self) -> None:
        check_text("name", self.name)

    def _resolve(self, scope: Scope) -> Plan:
        return Plan(rewriters=(lambda prompt: without_span(scope, prompt, self.name),))


def without_span(scope: Scope, prompt: Prompt, name: str) -> Prompt:
    """The shortened prompt, if deleting the span changes nothing else."""
    shortened = delete_spans(prompt, [name])
    encoded = scope.encoder.encode(prompt, whole=True)
    removable(scope.net, encoded, name)
    limit = scope.encoder.limit
    if limit and len(encoded.longest) > limit and scope.encoder.settings.too_long != "skip":
        raise TrajectoryError(
            f"{prompt.name} has {len(encoded.longest)} tokens, but the limit is {limit}, and a deletion would bring "
            'cut text back. Shorten it, or pass too_long="skip".'
        )
    return shortened


@dataclass(frozen=True, repr=False)
class MaskSpan(Edit):
    """Let no position outside a span attend to it, cross-attention included. No position moves.

    Attributes:
        name: The span, or any other position of `Ablate`, such as 0 for the first token.
        layers: Only in these blocks (attention knockout); by default in all.
        position: Only these positions may not attend to it; any of `Ablate`.

    Example:
        >>> blind = tlt.trace(model, prompts, edits=[tlt.MaskSpan("question", layers=[2, 3])])
    """

    name: Position
    layers: Layers | None = None
    position: Position = "all"

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", as_position(self.name, "name"))
        object.__setattr__(self, "position", as_position(self.position))
        if self.layers is not None:
            object.__setattr__(self, "layers", as_integers("layers", self.layers))
            if not self.layers:
                raise TrajectoryError("MaskSpan has no layers, so it would never fire.")

    def __repr__(self) -> str:
        layers = "" if self.layers is None else f", layers={self.layers}"
        position = "" if self.position == "all" else f", position={self.position!r}"
        return f"MaskSpan(name={self.name!r}{layers}{position})"

    def _resolve(self, scope: Scope) -> Plan:
        net = scope.net
        layers = None if self.layers is None else resolve_layers(self.layers, net.n_layers)
        keys = Positions(self.name)
        if self.position != "all" or isinstance(self.name, tuple):
            sites = sites_of(scope, "knockout", layers)

            def effects_on(encoded: Encoded) -> list[Effects]:
                passes = keys.in_passes(net, encoded, keys.slots(net, encoded))
                hidden = [[at for at, _ in own] for own in passes]
                return knocked_out(net, encoded, sites, Positions(self.position), hidden)

            return for_each(effects_on) + footprint(self, [Unit(sites)])
        if layers is None:
            scope.wiring.require("span masks", net)
        elif net.single_step:
            raise TrajectoryError(
                'The encoder mixes a span into the other tokens. Mask it in all blocks, or pass stack="encoder".'
            )
        else:
            scope.wiring.require("pattern edits", net)
            scope.wiring.sites.over("scores", layers)

        plan = for_each(lambda encoded: masking(net, encoded, keys.names[0], layers))
        return plan + Plan(inside=((self, layers),) if layers else ())


def masking(net: Network, encoded: Encoded, name: Name, layers: tuple[int, ...] | None = None) -> list[Effects]:
    """What hides a span in each of a prompt's passes."""
    slots: Slots = [(at, name) for at in removable(net, encoded, name)]
    passes = Positions(name).in_passes(net, encoded, slots) if net.kind == "encoder" else [slots]
    return [Effects(masks=(Mask([at for at, _ in own], layers),)) if own else NO_EFFECTS for own in passes]


def knocked_out(
    net: Network, encoded: Encoded, sites: tuple[Site, ...], queries: Positions, keys: Sequence[Sequence[int]]
) -> list[Effects]:
    """What keeps some positions from attending to the keys of each pass. Under ``"all"`` those still see each other."""
    passes = queries.in_passes(net, encoded, queries.slots(net, encoded))
    effects = []
    for slots, hidden in zip(passes, cycle(keys)):
        positions = [at for at, _ in slots if not (queries.given == "all" and at in hidden)]
        if net.causal:  # a token that would be left with nothing to attend to keeps what it has
            positions = [at for at in positions if 0 < bisect_right(hidden, at) <= at]
        scores = torch.zeros(len(sites), 1, 1, max(hidden, default=0) + 1, device="cpu")
        scores[..., hidden] = -torch.inf
        effects.append(Effects((Patch(sites, positions, scores, action="add"),)) if positions else NO_EFFECTS)
    return effects


def removable(net: Network, encoded: Encoded, name: Name) -> range:
    """The tokens of a span that may be deleted or masked. A row of a longer text has none until it has passed them."""
    tokens = tokens_in_text(net, encoded, name)
    if net.causal and encoded.whole_spans is not None and encoded.position < tokens.stop and name != "cue":
        return range(0)
    if not net.single_step and encoded.position in tokens:
        raise TrajectoryError(f"{encoded.prompt.name}: span {name!r} holds the decision position, so it must stay.")
    return tokens
