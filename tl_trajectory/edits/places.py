"""From what a user calls a component to the sites of one model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from ..engine.recording import SiteGroup, by_shape
from ..errors import TrajectoryError, check_choice, listing
from ..models.sites import BRANCHES, Site, heads_of
from ..results.schema import Layers, resolve_layers
from .plan import Plan, Scene

Component = Literal[
    "attention",
    "cross_attention",
    "mlp",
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
# Heads by layer.
Circuit = Mapping[int, int | Iterable[int]]


@dataclass(frozen=True)
class Place:
    """Sites that one patch can serve, and the heads or neurons there; None for all."""

    sites: SiteGroup
    units: tuple[int, ...] | None = None


def sites_of(scene: Scene, component: str, layers: Layers | None, *, by_unit: bool = False) -> tuple[Site, ...]:
    """A component's sites in some blocks, or (None) in all that have it. `by_unit` gives its heads or neurons."""
    wiring = scene.wiring
    name = STREAM.get(component, component)
    if component in STREAM:
        wiring.require("stream edits", scene.net)
    elif component in WITHIN_ATTENTION:
        wiring.require("pattern edits" if component == "pattern" else "query, key and value edits", scene.net)
    else:
        wiring.require("branch edits", scene.net)
        check_choice("component", component, (*wiring.branches, *STREAM, *WITHIN_ATTENTION))
        if by_unit:
            wiring.require("neuron edits" if component == "mlp" else "head edits", scene.net)
            name = "neurons" if component == "mlp" else heads_of(component)
    if layers is None:
        return wiring.sites.of(name)
    return wiring.sites.over(name, resolve_layers(layers, scene.net.n_layers))


def places_of(scene: Scene, component: str, layers: Layers, units: Iterable[int] | None = None) -> list[Place]:
    """The places of the same units in some blocks."""
    groups = by_shape(sites_of(scene, component, layers, by_unit=units is not None))
    return [Place(group, None if units is None else _resolved_units(group[0], units)) for group in groups]


def _resolved_units(site: Site, units: Iterable[int]) -> tuple[int, ...]:
    count = site.shape[0]
    word = "Neuron" if site.component == "neurons" else "Head"
    shared = " of keys and values" if site.component in ("key", "value") else ""
    if outside := [unit for unit in units if not -count <= unit < count]:
        raise TrajectoryError(
            f"{word} {listing(outside)} is out of range: the model has {word.lower()}s 0 to {count - 1}{shared}."
        )
    return tuple(sorted({unit % count for unit in units}))


def footprint(edit: object, places: Iterable[Place]) -> Plan:
    """The part of a plan that says where an edit writes."""
    sites = [site for place in places for site in place.sites]
    if sites[0].component in (*STREAM.values(), "embedding"):
        return Plan(edits_stream=True)
    return Plan(inside=((edit, [site.layer for site in sites]),))


def is_branch(site: Site) -> bool:
    """Whether a change here shows in the terms of a branch, also in runs of the first release."""
    return site.component in (*BRANCHES, "heads")
