"""Path patching: a sender's change reaches its receivers through the stream and MLPs, but through no other head."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from torch import Tensor

from ...edits.places import Circuit, Place, places_of
from ...engine.jobs import Effects, Job, Patch, Variant
from ...engine.recording import record, record_variants
from ...errors import TrajectoryError, check_choice
from ...models.sites import BRANCHES, Site
from ...readout.scorers import Part
from ...results.schema import as_integers
from ..session import Session

Receivers = Literal["logits"] | Mapping[Literal["query", "key", "value"], Circuit]
# Each input of attention that receives, and its heads by layer. Empty for the logits.
Circuits = dict[str, dict[int, tuple[int, ...]]]
MIXERS = ("attention", "state_space", "cross_attention")


def as_circuits(receivers: Receivers) -> Circuits:
    """The checked argument."""
    if isinstance(receivers, str) and receivers == "logits":
        return {}
    by_input = receivers if isinstance(receivers, Mapping) else {}
    if not by_input or not all(circuit and isinstance(circuit, Mapping) for circuit in by_input.values()):
        raise TrajectoryError(f'receivers={receivers!r} must be "logits", or heads such as {{"query": {{9: [6, 9]}}}}.')
    circuits: Circuits = {}
    for component, circuit in by_input.items():
        check_choice("receivers", component, ("query", "key", "value"))
        layers = as_integers("receivers", list(circuit))
        circuits[component] = {layer: as_integers("receivers", circuit[layer]) for layer in layers}
        if not all(circuits[component].values()):
            raise TrajectoryError(f"receivers={receivers!r} names a block without heads.")
    return circuits


def _step(site: Site) -> tuple[int, int]:
    """When a branch, or its heads, run."""
    return site.layer, list(BRANCHES).index(site.component.replace("heads", "attention"))


class Paths:
    """Turns the patches of senders into those that let only their direct paths through."""

    def __init__(self, session: Session, circuits: Circuits) -> None:
        self.session = session
        sites = session.scene.wiring.sites
        running = [layer for layer in range(session.net.n_layers) if layer not in session.plan.skipped]
        self.mixers = [sites.over(name, running) for name in MIXERS if sites.has(name)]
        self.receivers = [
            place
            for component, circuit in circuits.items()
            for layer, heads in circuit.items()
            for place in places_of(session.scene, component, layer, heads)
        ]

    def variants(self, parts: Sequence[Part], senders: Sequence[Variant]) -> list[Variant | None]:
        """For each sender, the variant to score; None where no receiver comes after it."""
        jobs = [part.job for part in parts]
        whole_rows = [Job(job.ids, self._positions(job, 0), job.effects, job.name, job.steps) for job in jobs]
        own_outputs = record(self.session.runner, whole_rows, self.mixers)
        direct = [self._frozen(sender, jobs[sender.job], own_outputs[sender.job]) for sender in senders]
        if not self.receivers:
            return list(direct)
        by_layer: dict[int, list[int]] = defaultdict(list)
        for index, sender in enumerate(senders):
            by_layer[sender.effects.patches[0].sites[0].layer].append(index)
        received: list[Variant | None] = [None] * len(senders)
        for layer, indices in by_layer.items():
            later = [place for place in self.receivers if place.sites[0].layer > layer]
            if later:
                variants = self._received(jobs, [direct[index] for index in indices], later)
                for index, variant in zip(indices, variants, strict=True):
                    received[index] = variant
        return received

    def _positions(self, job: Job, first: int) -> range:
        """The positions that a change at `first` can reach."""
        if self.session.net.kind == "decoder" or self.session.net.single_step:
            return range(first, max(job.reads) + 1)
        return range(len(job.ids))

    def _frozen(self, sender: Variant, job: Job, own_outputs: Sequence[Tensor]) -> Variant:
        """The sender's patch, with every later mixer held at what it writes in the prompt's own pass."""
        positions = self._positions(job, sender.effects.first_position(len(job.ids)))
        sent_at = _step(sender.effects.patches[0].sites[0])
        frozen = []
        for group, outputs in zip(self.mixers, own_outputs, strict=True):
            n_earlier = sum(_step(site) <= sent_at for site in group)
            if n_earlier < len(group):
                frozen.append(Patch(group[n_earlier:], positions, outputs[n_earlier:, positions.start :]))
        return Variant(sender.job, sender.effects + Effects(tuple(frozen)))

    def _received(self, jobs: Sequence[Job], direct: Sequence[Variant], receivers: Sequence[Place]) -> list[Variant]:
        """Record what the receivers get along those paths, and give it to them in an otherwise ordinary pass."""
        watched = []
        for path in direct:
            job = jobs[path.job]
            reads = self._positions(job, path.effects.first_position(len(job.ids)))
            watched.append(Variant(path.job, path.effects, reads))
        recorded = record_variants(self.session.runner, jobs, watched, [place.sites for place in receivers])
        variants = []
        for path, stacks in zip(watched, recorded, strict=True):
            pairs = zip(receivers, stacks, strict=True)
            patches = tuple(Patch(place.sites, path.reads, values, place.units) for place, values in pairs)
            variants.append(Variant(path.job, Effects(patches)))
        return variants
