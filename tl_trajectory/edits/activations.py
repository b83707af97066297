"""Edits that write over activations: ablation and substitution."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from ..errors import TrajectoryError, check_choice
from ..prompts.collection import Prompts
from ..results.schema import Layers, as_integers
from .base import Edit
from .features import Features
from .pairing import SourcePairing
from .plain_hooks import Reach
from .plan import Plan, Scope
from .positions import Align, Position, Positions, as_position
from .sources import AnySource, Given, Mean, Prompted, Source, SourceRule, Zeros, described, is_word, source_of
from .subspaces import Along, Directions, require_whole
from .units import COMPONENTS, OWNERS, ByLayer, Component, Members, Unit, footprint, members_of, units_of


@dataclass(frozen=True, repr=False)
class _Overwrite(Edit):
    """Writes over a component's output in some blocks."""

    component: Component | Features
    layers: Layers | ByLayer = ()
    _: KW_ONLY
    heads: Layers | ByLayer | None = None
    neurons: Layers | ByLayer | None = None
    experts: Layers | ByLayer | None = None
    features: Layers | None = None
    position: Position = "decision"
    align: Align | None = None
    reference: Prompts | None = None
    along: Directions | Along | None = None
    _source: SourceRule = field(default=Zeros(), init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.component, Features):
            check_choice("component", self.component, COMPONENTS)
        elif not isinstance(self.layers, Mapping):
            if self.features is None:
                object.__setattr__(self, "features", as_integers("features", self.layers) or None)
                object.__setattr__(self, "layers", ())
            object.__setattr__(self, "layers", as_integers("layers", self.layers) or self.component.layer)
        object.__setattr__(self, "position", Positions(as_position(self.position), self.align).given)
        for name, rule in OWNERS.items():
            if getattr(self, name) is not None and name != members_of(self.component):
                raise TrajectoryError(f"{rule}, but the component is {self.component!r}.")
        name = self._member_name
        layers, members = _layers_and_members(name, self.layers, getattr(self, name))
        if members is not None and not members_of(self.component):
            raise TrajectoryError(f"{self.component!r} has no heads or neurons, so layers= takes a list.")
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, name, members)
        if not layers or members == ():
            raise TrajectoryError(f"{type(self).__name__} has no layers or no {name}, so it would never fire.")
        object.__setattr__(self, "along", Along.of(self.along))
        require_whole(self.along, self.component, members is not None)

    def _hold(self, source: SourceRule) -> None:
        """Keep the source, and its references in place of an argument that may be read only once."""
        object.__setattr__(self, "_source", source)
        if isinstance(source, Mean) and source.references:
            object.__setattr__(self, "reference", source.references)

    @property
    def _member_name(self) -> str:
        return members_of(self.component) or "heads"

    def _repr(self, source: str) -> str:
        members = getattr(self, self._member_name)
        shown = "" if members is None else f", {self._member_name}={members}"
        where = f"position={self.position!r}" + (f", align={self.align!r}" if self.align else "")
        along = "" if self.along is None else f", along={self.along}"
        return f"{type(self).__name__}({self.component!r}, {self.layers}{shown}, {where}{source}{along})"

    def _reach(self) -> Reach:
        is_alike_anywhere = isinstance(self._source, Zeros | Given)
        is_for_any_prompt = is_alike_anywhere or (self.position == "decision" and self.component != "pattern")
        return Reach(self.position if is_for_any_prompt and self._source.is_fixed and not self.align else None)

    def _units(self, scope: Scope) -> list[Unit]:
        return units_of(scope, self.component, self.layers, getattr(self, self._member_name))

    def _resolve(self, scope: Scope) -> Plan:
        units = self._units(scope)
        along = self.along.at(scope, units[0].sites) if isinstance(self.along, Along) else None
        positions = Positions(self.position, self.align)
        pairing = SourcePairing(scope, self._source, positions, units, edit=self, along=along)
        return footprint(self, units) + pairing.plan(lambda alignment: alignment.effects(units))


def _layers_and_members(
    name: str, layers: Layers | ByLayer, members: Layers | ByLayer | None
) -> tuple[tuple[int, ...], tuple[int, ...] | Members | None]:
    """A dictionary by layer may be given as the layers, or as the heads or neurons."""
    if isinstance(layers, Mapping):
        if members is not None:
            raise TrajectoryError(f"layers={layers!r} names the {name} already. Leave out {name}=.")
        members, layers = layers, ()
    layers = as_integers("layers", layers)
    if not isinstance(members, Mapping):
        return layers, None if members is None else as_integers(name, members)
    by_layer = Members.of(name, members)
    if layers and set(layers) != set(by_layer):
        raise TrajectoryError(
            f"layers={layers}, but {name}= names the layers {tuple(by_layer)}. Give the dictionary alone."
        )
    return tuple(by_layer), by_layer


@dataclass(frozen=True, repr=False)
class Ablate(_Overwrite):
    """Replace a component's output with zeros, or with its mean over reference prompts.

    Attributes:
        component: ``"attention"``, ``"cross_attention"``, ``"mlp"``, or ``"residual"`` for a block's output and
            ``"residual_pre"`` for its input. Within attention: ``"query"``, ``"key"``, ``"value"`` or ``"pattern"``.
            ``"experts"`` is the weight of each routed expert in a mixture, which is 0 unless the router chose it. No
            other expert takes the place of one that is ablated. Or `Features`.
        layers: The blocks, or a dictionary such as ``{9: [6, 9], 10: [0]}``, which gives each block's heads, neurons
            or experts.
        heads: Only these heads of the attention.
        neurons: Only these neurons of the MLP.
        experts: Only these experts.
        features: Only these of a dictionary's. They may also stand in the place of `layers`.
        position: ``"decision"``, ``"all"``, a token index, a span's name, a part of a span such as
            ``"subject[-1]"`` or ``"subject[1:-1]"``, or a list of those.
        reference: The prompts of the mean. It is taken for each token, over the references' tokens of the same name.
            Or the name of a source, as for `Substitute`: ``"mean"`` is that of the prompts that are run.
        align: How tokens correspond under ``"all"``, where lengths differ: from the ``"end"``, or by ``"spans"``.
            ``"pooled"`` writes one mean of all tokens but the first, which keeps its own.
        along: Overwrite only the part in the span of these directions, over (k, width), which need not be orthogonal.
            Or a dictionary of those by layer, or a result of `find_direction` or of TransformerLens's ``fit_das``.

    Example:
        >>> edit = tlt.Ablate("attention", {1: [3], 2: [0, 1]}, reference=prompts[:8])
        >>> ablated = tlt.trace(model, prompts, edits=[edit])
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_word(self.reference):
            self._hold(source_of(str(self.reference), None, argument="reference"))
        elif self.reference is not None:
            self._hold(source_of("mean", self.reference))

    def __repr__(self) -> str:
        if isinstance(self._source, Mean) and self._source.references:
            return self._repr(f", reference={described(self._source.references)}")
        return self._repr("" if self._source == Zeros() else f", reference={self.reference!r}")


@dataclass(frozen=True, repr=False)
class Substitute(_Overwrite):
    """Replace a component's output with what it is in a source; later layers react.

    Attributes:
        source: One prompt for all targets. Or one for each (activation patching): a list in the targets' order,
            a mapping from their ids, or ``"paired"`` for each one's `paired_with`. Or ``"zeros"``, or
            ``"mean"``. A text of one word must be a `Prompt`. Sources run without the other edits.
            A `Source` reads another layer, position or model. A tensor or an array holds one token's activation, and
            is written as it is; with labels, each block and prompt gets the entry of its `layer` and `prompt`.
        reference: The prompts of the mean; by default those that are run.
        align: Each named position takes the source's tokens of that name, of which there must be as many. Otherwise
            pair tokens from the ``"end"`` of the text, or from the end of their ``"spans"``.

    See `Ablate` for the other arguments.

    Example:
        >>> edit = tlt.Substitute("mlp", [2, 3], source=prompts[0])
        >>> patched = tlt.trace(model, prompts, edits=[edit])
    """

    source: AnySource | SourceRule = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        source = source_of(self.source, self.reference, argument="source", anywhere=True)
        self._hold(source)
        if isinstance(source, Given):
            object.__setattr__(self, "source", source)
        elif isinstance(source, Prompted) and not isinstance(self.source, Source):
            object.__setattr__(self, "source", source.given or "paired")

    def __repr__(self) -> str:
        return self._repr(f", source={self._source}")
