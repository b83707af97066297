"""What an edit or a cell changes: a component, or some of its heads, neurons, experts or features."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from torch import Tensor

from ..engine.jobs import Action, Patch
from ..engine.recording import SiteGroup, by_shape
from ..errors import TrajectoryError, check_choice, listing
from ..models.wiring.sites import Site, heads_of
from ..results.schema import Layers, as_integers, resolve_layers
from .features import Features
from .plan import Plan, Scope

Component = Literal[
    "attention",
    "cross_attention",
    "mlp",
    "experts",
    "residual",
    "residual_pre",
    "query",
    "key",
    "value",
    "pattern",
    "state_space",
    "per_layer_input",
]
COMPONENTS = get_args(Component)
STREAM = {"residual": "output", "residual_pre": "input"}
WITHIN_ATTENTION = ("query", "key", "value", "pattern")
WITH_HEADS = ("attention", "cross_attention", *WITHIN_ATTENTION)
OWNERS = {
    "heads": "Only attention has heads",
    "neurons": "Only the MLP has neurons",
    "experts": 'Only the component "experts" has experts',
    "features": "Only Features has features",
}
ByLayer = Mapping[int, int | Iterable[int]]  # heads or neurons


@dataclass(frozen=True, eq=False)
class Unit:
    """A part of some sites, which one patch can serve.

    Attributes:
        members: Its heads or neurons; None for the whole site.
    """

    sites: SiteGroup
    members: tuple[int, ...] | None = None

    def patch(
        self, positions: Sequence[int], values: Tensor | None, action: Action = "write", key: Hashable = None
    ) -> Patch:
        """Change this part at some positions. `values` are of the whole site; equal keys stand for equal ones."""
        return Patch(self.sites, positions, values, self.members, action, key and (self, key))


class Members(dict[int, tuple[int, ...]]):
    """Heads or neurons by layer, checked, in a form that lets an edit be hashed."""

    @classmethod
    def of(cls, name: str, by_layer: ByLayer) -> "Members":
        """`name` is the argument's."""
        layers = as_integers(name, list(by_layer))
        members = cls(zip(layers, (as_integers(name, own) for own in by_layer.values()), strict=True))
        if not members or not all(members.values()):
            raise TrajectoryError(
                f"{name}={by_layer!r} names no block, or one with nothing in it, so it would never fire."
            )
        return members

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def members_of(component: object) -> str:
    """What a component's parts are called; "" if it has none."""
    if isinstance(component, Features):
        return "features"
    return "heads" if component in WITH_HEADS else {"mlp": "neurons", "experts": "experts"}.get(str(component), "")


def sites_of(
    scope: Scope, component: str | Features, layers: Layers | None, *, by_member: bool = False
) -> tuple[Site, ...]:
    """A component's sites in some blocks, or (None) in all that have it. `by_member` gives its heads or neurons."""
    wiring = scope.wiring
    if isinstance(component, Features):
        site = component._site(scope.encoder, *sites_of(scope, str(component.component), component.layer))
        if layers is not None and resolve_layers(layers, scope.net.n_layers) != (site.layer,):
            raise TrajectoryError(f"{component} lies in block {site.layer}, and not in {layers}.")
        return (site,)
    name = STREAM.get(component, component)
    if component == "knockout":
        if scope.net.single_step:
            raise TrajectoryError('The encoder mixes each token into the others. Pass stack="encoder".')
        wiring.require("pattern edits", scope.net)
        name = "scores"
    elif component == "experts":
        wiring.require("expert edits", scope.net)
    elif component in STREAM:
        wiring.require("stream edits", scope.net)
    elif component in WITHIN_ATTENTION:
        wiring.require("pattern edits" if component == "pattern" else "query, key and value edits", scope.net)
    else:
        wiring.require("branch edits", scope.net)
        check_choice("component", component, (*wiring.branches, *STREAM, *WITHIN_ATTENTION))
        if by_member:
            wiring.require("neuron edits" if component == "mlp" else "head edits", scope.net)
            name = "neurons" if component == "mlp" else heads_of(component)
    if layers is None:
        return wiring.sites.of(name)
    return wiring.sites.over(name, resolve_layers(layers, scope.net.n_layers))


def units_of(
    scope: Scope, component: str | Features, layers: Layers, members: Iterable[int] | Members | None = None
) -> list[Unit]:
    """The units of a component in some blocks. `members` are the same in each, or given by layer."""
    if isinstance(members, Members):
        return [unit for layer, own in members.items() for unit in units_of(scope, component, layer, own)]
    groups = by_shape(sites_of(scope, component, layers, by_member=members is not None))
    return [Unit(group, None if members is None else _resolved(group[0], members)) for group in groups]


def _resolved(site: Site, members: Iterable[int]) -> tuple[int, ...]:
    count = site.shape[0]
    word = {"neurons": "Neuron", "experts": "Expert", "features": "Feature"}.get(site.component, "Head")
    shared = " of keys and values" if site.component in ("key", "value") else ""
    if outside := [member for member in members if not -count <= member < count]:
        raise TrajectoryError(
            f"{word} {listing(outside)} is out of range: the model has {word.lower()}s 0 to {count - 1}{shared}."
        )
    return tuple(sorted({member % count for member in members}))


def footprint(edit: object, units: Iterable[Unit]) -> Plan:
    """The part of a plan that says where an edit writes."""
    sites = [site for unit in units for site in unit.sites]
    if sites[0].actual in (*STREAM.values(), "embedding"):
        return Plan(edits_stream=True)
    why_rows = "attention scores or patterns are edited" if sites[0].needs_rows else ""
    return Plan(inside=((edit, [site.layer for site in sites]),), needs_rows=why_rows)
