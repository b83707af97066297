"""Path patching: a sender's change reaches its receivers through the stream and MLPs, but through no other head."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from torch import Tensor

from ...edits.units import ByLayer, Members, Unit, units_of
from ...engine.jobs import NO_EFFECTS, Effects, Job, Patch, Variant
from ...engine.recording import record, record_variants
from ...errors import TrajectoryError, check_choice
from ...models.wiring.sites import BRANCHES, Site
from ...readout.scorers import Part
from ...readout.sheets import Change, variants_of
from ..session import Session

Receivers = Literal["logits"] | Mapping[Literal["query", "key", "value"], ByLayer]
MIXERS = ("attention", "state_space", "cross_attention")


def as_receivers(receivers: Receivers) -> dict[str, Members]:
    """Each input of attention that receives, and its heads by layer; none for the logits."""
    if isinstance(receivers, str) and receivers == "logits":
        return {}
    by_input = receivers if isinstance(receivers, Mapping) else {}
    if not by_input or not all(heads and isinstance(heads, Mapping) for heads in by_input.values()):
        raise TrajectoryError(f'receivers={receivers!r} must be "logits", or heads such as {{"query": {{9: [6, 9]}}}}.')
    for component in by_input:
        check_choice("receivers", component, ("query", "key", "value"))
    return {component: Members.of("receivers", heads) for component, heads in by_input.items()}


def _step(site: Site) -> tuple[int, int]:
    """When a branch, or its heads, run."""
    return site.layer, list(BRANCHES).index(site.component.replace("heads", "attention"))


class Paths:
    """Turns the patches of senders into those that let only their direct paths through."""

    def __init__(self, session: Session, by_input: Mapping[str, Members]) -> None:
        self.session = session
        sites = session.scene.wiring.sites
        running = [layer for layer in range(session.net.n_layers) if layer not in session.plan.skipped]
        self.mixers = [sites.over(name, running) for name in MIXERS if sites.has(name)]
        self.receivers = [unit for name, heads in by_input.items() for unit in units_of(session.scene, name, (), heads)]

    def changes(self, parts: Sequence[Part], patches: Sequence[Change]) -> list[Change]:
        """Each patch of a sender, as the change that lets only its paths through."""
        senders, sender_parts = variants_of(parts, patches)
        changes: list[tuple[int, list[Effects]]] = [(row, []) for row, _ in patches]
        for variant, part in zip(self._variants(parts, senders), sender_parts, strict=True):
            changes[part.row][1].append(variant.effects if variant else NO_EFFECTS)
        return list(changes)

    def _variants(self, parts: Sequence[Part], senders: Sequence[Variant]) -> list[Variant | None]:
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
            later = [unit for unit in self.receivers if unit.sites[0].layer > layer]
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

    def _received(self, jobs: Sequence[Job], direct: Sequence[Variant], receivers: Sequence[Unit]) -> list[Variant]:
        """Record what the receivers get along those paths, and give it to them in an otherwise ordinary pass."""
        watched = []
        for path in direct:
            job = jobs[path.job]
            reads = self._positions(job, path.effects.first_position(len(job.ids)))
            watched.append(Variant(path.job, path.effects, reads))
        recorded = record_variants(self.session.runner, jobs, watched, [unit.sites for unit in receivers])
        variants = []
        for path, stacks in zip(watched, recorded, strict=True):
            pairs = zip(receivers, stacks, strict=True)
            patches = tuple(unit.patch(path.reads or (), values) for unit, values in pairs)
            variants.append(Variant(path.job, Effects(patches)))
        return variants
