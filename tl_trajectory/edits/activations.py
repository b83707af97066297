"""Edits that write over activations: ablation and substitution."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

from torch import Tensor

from ..engine.jobs import Effects, Patch
from ..engine.recording import record
from ..engine.runner import Runner
from ..errors import TrajectoryError, check_choice
from ..models.tokens import Encoded
from ..prompts.collection import Prompts, as_prompts
from ..prompts.prompt import Prompt
from ..results.schema import Layers, as_integers
from .base import Edit
from .places import COMPONENTS, WITH_HEADS, Circuit, Component, Place, footprint, places_of
from .plain_hooks import Reach
from .plan import Plan, Scene
from .positions import Position, as_position, positions_in
from .sources import Sources, as_sources, described, described_sources, mean_activations, source_finder, source_job


@dataclass(frozen=True, repr=False)
class _Overwrite(Edit):
    """Writes over a component's output in some blocks."""

    component: Component
    layers: Layers | Circuit = ()
    _: KW_ONLY
    heads: Layers | Circuit | None = None
    neurons: Layers | Circuit | None = None
    position: Position = "decision"

    def __post_init__(self) -> None:
        check_choice("component", self.component, COMPONENTS)
        object.__setattr__(self, "position", as_position(self.position))
        if self.heads is not None and self.component not in WITH_HEADS:
            raise TrajectoryError(f"Only attention has heads, but the component is {self.component!r}.")
        if self.neurons is not None and self.component != "mlp":
            raise TrajectoryError(f"Only the MLP has neurons, but the component is {self.component!r}.")
        layers, units = _layers_and_units(self._unit_name, self.layers, getattr(self, self._unit_name))
        if units is not None and self.component not in (*WITH_HEADS, "mlp"):
            raise TrajectoryError(f"{self.component!r} has no heads or neurons, so layers= takes a list.")
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, self._unit_name, units)
        if not layers or units == () or (isinstance(units, Mapping) and not all(units.values())):
            raise TrajectoryError(
                f"{type(self).__name__} has no layers or no {self._unit_name}, so it would never fire."
            )

    @property
    def _unit_name(self) -> str:
        return "neurons" if self.component == "mlp" else "heads"

    def _repr(self, extra: str) -> str:
        units = getattr(self, self._unit_name)
        shown = "" if units is None else f", {self._unit_name}={units}"
        return f"{type(self).__name__}({self.component!r}, {self.layers}{shown}, position={self.position!r}{extra})"

    def _places(self, scene: Scene) -> list[Place]:
        units = getattr(self, self._unit_name)
        if not isinstance(units, Mapping):
            return places_of(scene, self.component, self.layers, units)
        places: list[Place] = []
        for layer, of_layer in units.items():
            places += places_of(scene, self.component, layer, of_layer)
        return places


class _Circuit(dict[int, tuple[int, ...]]):
    """Units by layer, in a form that lets an edit be hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _layers_and_units(name: str, layers: Any, units: Any) -> tuple[tuple[int, ...], Any]:
    """A circuit may be given as the layers, or as the units."""
    if isinstance(layers, Mapping):
        if units is not None:
            raise TrajectoryError(f"layers={layers!r} names the {name} already. Leave out {name}=.")
        units = layers
        layers = ()
    layers = as_integers("layers", layers)
    if not isinstance(units, Mapping):
        return layers, None if units is None else as_integers(name, units)
    own_layers = as_integers("layers", list(units))
    if layers and set(layers) != set(own_layers):
        raise TrajectoryError(f"layers={layers}, but {name}= names the layers {own_layers}. Give the dictionary alone.")
    own_units = [as_integers(name, of_layer) for of_layer in units.values()]
    return own_layers, _Circuit(zip(own_layers, own_units, strict=True))


def overwriting(
    places: Sequence[Place], positions: Sequence[int], values: Sequence[Tensor | None], key: object
) -> Effects:
    """The effects that write each place's values. Equal keys stand for equal values."""
    patches = []
    for number, (place, written) in enumerate(zip(places, values, strict=True)):
        patches.append(Patch(place.sites, positions, written, place.units, key=(key, number)))
    return Effects(tuple(patches))


@dataclass(frozen=True, repr=False)
class Ablate(_Overwrite):
    """Replace a component's output with zeros, or with its mean over reference prompts.

    Attributes:
        component: ``"attention"``, ``"cross_attention"``, ``"mlp"``, or ``"residual"`` for a block's output and
            ``"residual_pre"`` for its input. Within attention: ``"query"``, ``"key"``, ``"value"`` or ``"pattern"``.
        layers: The blocks, or a circuit such as ``{9: [6, 9], 10: [0]}``, which gives each block's heads or neurons.
        heads: Only these heads of the attention.
        neurons: Only these neurons of the MLP.
        position: ``"decision"``, ``"all"``, a token index, a span's name, one token of a span such as
            ``"subject[-1]"``, or a list of those.
        reference: Prompts over which, at the same `position`, the mean is taken.

    Example:
        >>> edit = tlt.Ablate("attention", {1: [3], 2: [0, 1]}, reference=prompts[:8])
        >>> ablated = tlt.trace(model, prompts, edits=[edit])
    """

    _: KW_ONLY
    reference: Prompts | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference is not None:
            if self.component == "pattern":
                raise TrajectoryError(
                    "Patterns over different tokens have no mean. Use Substitute, or ablate the heads."
                )
            object.__setattr__(self, "reference", tuple(as_prompts(self.reference)))

    def __repr__(self) -> str:
        return self._repr("" if self.reference is None else f", reference={described(as_prompts(self.reference))}")

    def _reach(self) -> Reach:
        return Reach(self.position)

    def _resolve(self, scene: Scene) -> Plan:
        net = scene.net
        places = self._places(scene)
        prompts = [] if self.reference is None else as_prompts(self.reference)
        reference = [scene.encoder.encode(prompt) for prompt in prompts]
        jobs = [
            source_job(encoded, positions_in(net, encoded, self.position, with_answers=False)) for encoded in reference
        ]
        values: list[Tensor | None] = []

        def positions(encoded: Encoded) -> Sequence[int]:
            return positions_in(net, encoded, self.position)

        def effects(batch: Sequence[Encoded], runner: Runner) -> list[Effects]:
            if not values:
                values.extend(mean_activations(runner, jobs, places) if jobs else [None] * len(places))
            return [overwriting(places, positions(encoded), values, id(self)) for encoded in batch]

        return footprint(self, places) + Plan(validators=(positions,), makers=(effects,))


@dataclass(frozen=True, repr=False)
class Substitute(_Overwrite):
    """Replace a component's output with what it is on a source prompt; later layers react.

    Attributes:
        component: See `Ablate`.
        layers: See `Ablate`.
        source: One prompt for all targets. Or one for each (activation patching): a list in the
            targets' order, or a mapping from their ids. Sources run without the other edits.
        heads: Only these heads of the attention.
        neurons: Only these neurons of the MLP.
        position: See `Ablate`. Source and target must have as many tokens there.

    Example:
        >>> edit = tlt.Substitute("mlp", [2, 3], source=prompts[0])
        >>> patched = tlt.trace(model, prompts, edits=[edit])
    """

    source: Sources = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "source", as_sources(self.source))
        if not self.source:
            raise TrajectoryError("Substitute has no source. Pass source=, or use Ablate for zeros.")

    def __repr__(self) -> str:
        return self._repr(f", source={described_sources(self.source)}")

    def _reach(self) -> Reach:
        return Reach(None if self.position == "all" or self.component == "pattern" else self.position)

    def _resolve(self, scene: Scene) -> Plan:
        places = self._places(scene)
        source_of = source_finder(self.source, scene.ids, "Substitute")
        encode = cache(scene.encoder.encode)
        recorded: dict[Prompt, list[Tensor]] = {}

        def positions(encoded: Encoded) -> Sequence[int]:
            return positions_in(scene.net, encoded, self.position, with_answers=False)

        def validate(target: Encoded) -> None:
            n_patched = len(positions(target))
            source = encode(source_of(target.prompt.id))
            n_recorded = len(positions(source))
            if n_patched != n_recorded:
                raise TrajectoryError(
                    f"At {self.position!r}, {target.prompt.name} has {n_patched} tokens but its source has "
                    f"{n_recorded}. They must have as many."
                )
            if self.component == "pattern" and len(source.ids) != len(target.ids):
                raise TrajectoryError(f"{target.prompt.name} and its source differ in length, so no pattern fits both.")

        def effects(batch: Sequence[Encoded], runner: Runner) -> list[Effects]:
            for target in batch:
                validate(target)
            sources = [source_of(target.prompt.id) for target in batch]
            for stale in recorded.keys() - set(sources):
                del recorded[stale]
            new = [source for source in dict.fromkeys(sources) if source not in recorded]
            jobs = [source_job(encode(source), positions(encode(source))) for source in new]
            recorded.update(zip(new, record(runner, jobs, [place.sites for place in places]), strict=True))
            pairs = zip(batch, sources, strict=True)
            return [
                overwriting(places, positions(target), recorded[source], (id(self), id(recorded[source])))
                for target, source in pairs
            ]

        return footprint(self, places) + Plan(validators=(validate,), makers=(effects,))
