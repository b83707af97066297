"""Edits that write over activations: ablation and substitution."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any

from torch import Tensor

from ..engine.jobs import Effects, Job, Patch
from ..engine.recording import record
from ..engine.runner import Runner
from ..errors import TrajectoryError, check_choice, listing
from ..models.tokens import Encoded
from ..prompts.collection import Prompts, as_prompts
from ..prompts.hashing import digest
from ..prompts.prompt import Prompt, prompt_hash
from ..results.schema import Layers, as_integers
from .base import Edit
from .places import COMPONENTS, WITH_HEADS, Circuit, Component, Place, footprint, places_of
from .plain_hooks import Reach
from .plan import Plan, Scene
from .positions import Position, as_position, positions_in

REFERENCES_AT_ONCE = 64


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
        return [place for layer, own in units.items() for place in places_of(scene, self.component, layer, own)]


class _Circuit(dict[int, tuple[int, ...]]):
    """Units by layer, in a form that lets an edit be hashed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _layers_and_units(name: str, layers: Any, units: Any) -> tuple[tuple[int, ...], Any]:
    """A circuit may be given as the layers, or as the units."""
    if isinstance(layers, Mapping):
        if units is not None:
            raise TrajectoryError(f"layers={layers!r} names the {name} already. Leave out {name}=.")
        layers, units = (), layers
    layers = as_integers("layers", layers)
    if not isinstance(units, Mapping):
        return layers, None if units is None else as_integers(name, units)
    own_layers = as_integers("layers", list(units))
    if layers and set(layers) != set(own_layers):
        raise TrajectoryError(f"layers={layers}, but {name}= names the layers {own_layers}. Give the dictionary alone.")
    own_units = [as_integers(name, own) for own in units.values()]
    return own_layers, _Circuit(zip(own_layers, own_units, strict=True))


def overwriting(
    places: Sequence[Place], positions: Sequence[int], values: Sequence[Tensor | None], key: object
) -> Effects:
    """The effects that write each place's values. Equal keys stand for equal values."""
    pairs = enumerate(zip(places, values, strict=True))
    return Effects(tuple(Patch(at.sites, positions, own, at.units, key=(key, number)) for number, (at, own) in pairs))


def source_job(encoded: Encoded, positions: Sequence[int]) -> Job:
    """The unedited pass that records a source."""
    return Job(encoded.ids, positions, name=encoded.prompt.name)


def mean_activations(runner: Runner, jobs: Sequence[Job], places: Sequence[Place]) -> list[Tensor]:
    """For each place, the mean over all that these jobs read, over (site, 1, ...)."""
    totals: list[Any] = [0] * len(places)
    for start in range(0, len(jobs), REFERENCES_AT_ONCE):
        for recorded in record(runner, jobs[start : start + REFERENCES_AT_ONCE], [place.sites for place in places]):
            totals = [total + own.double().sum(1, keepdim=True) for total, own in zip(totals, recorded, strict=True)]
    count = sum(len(job.reads) for job in jobs)
    return [(total / count).to(runner.net.dtype) for total in totals]


def _one_source(source: Prompts) -> Prompt:
    first, *others = as_prompts(source)
    if others:
        raise TrajectoryError("Each target takes one source, not several. For their mean, use Ablate(reference=).")
    return first


def described(prompts: Iterable[Prompt], *more: object) -> str:
    """Some prompts, in a few characters that change when they do."""
    hashes = [prompt_hash(prompt) for prompt in prompts]
    return f"<{len(hashes)} prompt(s) {digest(hashes, *more)}>"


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
        reference = [] if self.reference is None else [scene.encoder.encode(p) for p in as_prompts(self.reference)]
        jobs = [source_job(own, positions_in(net, own, self.position, with_answers=False)) for own in reference]
        values: list[Tensor | None] = []

        def positions(encoded: Encoded) -> Sequence[int]:
            return positions_in(net, encoded, self.position)

        def effects(batch: Sequence[Encoded], runner: Runner) -> list[Effects]:
            if not values:
                values.extend(mean_activations(runner, jobs, places) if jobs else [None] * len(places))
            return [overwriting(places, positions(encoded), values, id(self)) for encoded in batch]

        return footprint(self, places) + Plan(validators=(positions,), makers=(effects,))


Sources = Prompts | Mapping[str, Prompt | str]


def as_sources(sources: Sources) -> Prompt | tuple[Prompt, ...] | dict[str, Prompt]:
    """One source for all targets, one for each in order, or one for each id."""
    if isinstance(sources, Mapping):
        return {str(id): _one_source(source) for id, source in sources.items()}
    if isinstance(sources, Prompt | str):
        return as_prompts(sources)[0]
    return tuple(_one_source(source) for source in sources)


def source_finder(sources: Sources, ids: Sequence[str], user: str) -> Callable[[Any], Prompt]:
    """From a target's id to its source, once every target is known to have one."""
    checked_sources = as_sources(sources)
    if isinstance(checked_sources, Prompt):
        return lambda id: checked_sources
    if not isinstance(checked_sources, Mapping) and len(checked_sources) != len(ids):
        raise TrajectoryError(
            f"{user} has {len(checked_sources)} sources for {len(ids)} prompts. Give one, or one each."
        )
    by_id = checked_sources if isinstance(checked_sources, Mapping) else dict(zip(ids, checked_sources, strict=True))
    if missing := [id for id in ids if id not in by_id] if ids else ["a batch without prompts"]:
        raise TrajectoryError(f"{user} has no source for {listing(missing)}. Map every target's id to one.")
    return by_id.__getitem__


def described_sources(sources: Sources) -> str:
    """Sources, in a few characters that change when they do."""
    checked_sources = as_sources(sources)
    if isinstance(checked_sources, Mapping):
        return described(checked_sources.values(), list(checked_sources))
    return described([checked_sources] if isinstance(checked_sources, Prompt) else checked_sources)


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
            own = list(positions(target))
            source = encode(source_of(target.prompt.id))
            theirs = list(positions(source))
            if len(own) != len(theirs):
                raise TrajectoryError(
                    f"At {self.position!r}, {target.prompt.name} has {len(own)} tokens but its source has "
                    f"{len(theirs)}. They must have as many."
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
                overwriting(places, positions(own), recorded[source], (id(self), id(recorded[source])))
                for own, source in pairs
            ]

        return footprint(self, places) + Plan(validators=(validate,), makers=(effects,))
