"""Path patching: a sender's change reaches its receivers through the stream and MLPs, but through no other head."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from torch import Tensor

from ...edits.units import ByLayer, Members, units_of
from ...engine.jobs import NO_EFFECTS, Effects, Job, Patch, Variant
from ...engine.recording import record, record_variants
from ...errors import TrajectoryError, check_choice
from ...models.wiring.sites import BRANCHES, Site
from ..measuring import Change, Round, in_batches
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
        sites = session.scope.wiring.sites
        running = [layer for layer in range(session.net.n_layers) if layer not in session.plan.skipped]
        self.mixers = [sites.over(name, running) for name in MIXERS if sites.has(name)]
        self.receivers = [unit for name, heads in by_input.items() for unit in units_of(session.scope, name, (), heads)]

    def changes(self, prompts: Round, patches: Iterable[Change]) -> Iterator[Change]:
        """Each patch of a sender, as the change that lets only its paths through."""
        for some in in_batches(patches, self.session.runner.budget.variants):
            senders, parts = prompts.variants(some)
            by_patch: list[list[Effects]] = [[] for _ in some]
            for effects, part in zip(self._along_paths(prompts.jobs, senders), parts, strict=True):
                by_patch[part.row].append(effects)
            yield from (Change(patch.row, effects) for patch, effects in zip(some, by_patch, strict=True))

    def _along_paths(self, jobs: Sequence[Job], senders: Sequence[Variant]) -> list[Effects]:
        """For each sender, the effects to score; none where no receiver comes after it."""
        whole_rows = [replace(job, reads=self._positions(job, 0)) for job in jobs]
        own_outputs = record(self.session.runner, whole_rows, self.mixers)
        direct = [self._frozen(jobs, sender, own_outputs[sender.base]) for sender in senders]
        if not self.receivers:
            return [path.added for path in direct]
        by_layer: dict[int, list[int]] = defaultdict(list)
        for index, sender in enumerate(senders):
            by_layer[sender.added.patches[0].sites[0].layer].append(index)
        received = [NO_EFFECTS] * len(senders)
        for layer, indices in by_layer.items():
            if later := [unit for unit in self.receivers if unit.sites[0].layer > layer]:
                paths = [direct[index] for index in indices]
                recorded = record_variants(self.session.runner, jobs, paths, [unit.sites for unit in later])
                # The receivers get what comes along those paths, in an otherwise ordinary pass.
                for index, path, stacks in zip(indices, paths, recorded, strict=True):
                    patches = [unit.patch(path.job.reads, values) for unit, values in zip(later, stacks, strict=True)]
                    received[index] = Effects(tuple(patches))
        return received

    def _positions(self, job: Job, first: int) -> range:
        """The positions that a change at `first` can reach."""
        if self.session.net.stack == "decoder":
            return range(first, max(job.reads) + 1)
        return range(len(job.ids))

    def _frozen(self, jobs: Sequence[Job], sender: Variant, own_outputs: Sequence[Tensor]) -> Variant:
        """The sender's patch, with every later mixer held at what it writes in the prompt's own pass."""
        positions = self._positions(sender.job, sender.added.first_position(len(sender.job.ids)))
        sent_at = _step(sender.added.patches[0].sites[0])
        frozen = []
        for group, outputs in zip(self.mixers, own_outputs, strict=True):
            n_earlier = sum(_step(site) <= sent_at for site in group)
            if n_earlier < len(group):
                frozen.append(Patch(group[n_earlier:], positions, outputs[n_earlier:, positions.start :]))
        return Variant.of(jobs, sender.base, sender.added + Effects(tuple(frozen)), positions)
