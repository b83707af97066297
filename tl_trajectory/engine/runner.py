"""The one batch loop: runs jobs and their variants, and hands over what it read."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from ..errors import TrajectoryError
from ..models.kernels import faster_forwards
from ..models.loading.sizes import is_out_of_memory
from ..models.network import Network
from ..models.wiring.attention import packing_limit, rotary_limit
from ..models.wiring.capabilities import Wiring
from ..models.wiring.hooks import evaluating, frozen, replaced_forwards
from ..models.wiring.sites import WITHIN_MLP
from .budget import Budget, stream_size
from .jobs import Call, Job, Patch, Rewiring, Variant
from .layouts.batches import Batch, BatchLayout, Branch, Trunk
from .layouts.rows import RowLayout
from .layouts.tree import TreeLayout
from .layouts.tree_paths import path_length
from .passes import Pass
from .reading import LAST, Captured, Read, Reading, require_called
from .rewiring import require_room_for_edges

LayoutName = Literal["packed", "bucketed", "plain"]
Trunks = dict[Hashable, Trunk]


@dataclass
class Runner:
    """Runs jobs.

    Attributes:
        layout: A prefix tree, padded rows with shortcuts, or padded rows with none.
        tokens: The most tokens in a batch; halved for good when memory runs out.
        most: The most passes in a batch.
        thin: Whether a packed last block may work only on the tokens that are read.
        hollow: Whether the model's own attention, whose result packing replaces, runs on empty tensors.
        mixes_depths: Whether variants that start in different blocks share a batch.
        fast_kernel: Whether linear layers use the fastest kernel.
        to_the_end: See `Pass`.
        reason: Why the layout is not packed.
    """

    net: Network
    wiring: Wiring
    layout: LayoutName = "plain"
    tokens: int = 1024
    most: int = 1024
    may_pad: bool = True
    thin: bool = False
    hollow: bool = False
    mixes_depths: bool = False
    fast_kernel: bool = False
    to_the_end: bool = False
    reason: str = ""

    @property
    def budget(self) -> Budget:
        return Budget(self.tokens, stream_size(self.net))

    def run(
        self,
        jobs: Sequence[Job],
        reading: Reading,
        variants: Sequence[Variant] = (),
        variant_reading: Reading | None = None,
        trunks: Trunks | None = None,
    ) -> None:
        """Run the jobs, and each variant after its job. The pass ends with the last block that is read.

        A caller that varies the very same jobs again and again, and reads nothing of them, keeps `trunks` for that.
        """
        variant_reading = variant_reading or reading
        last = max(site.layer for site in [*reading.sites, *variant_reading.sites])
        one_pass = Pass(self.net, self.wiring, last, self.layout != "plain", self.to_the_end)
        for job in [*jobs, *(variant.job for variant in variants)]:
            require_room_for_edges(job.effects)
        starts = self._starts(jobs, variants, variant_reading)
        keep = frozenset(start - 1 for start in starts if start > 0)
        variants_by_job: dict[int, list[int]] = defaultdict(list)
        for index, variant in enumerate(variants):
            variants_by_job[variant.base].append(index)
        first_branch_block = min(starts, default=last + 1)
        with self.ready(), frozen(self.net.model) if variant_reading.watched is not None else nullcontext():
            for layout in self._layouts(jobs, variants, [reading, variant_reading], last, first_branch_block):
                start = 0
                while start < len(layout.order):
                    trunk = layout.trunk(start, self.budget, self.most)
                    key = (*map(id, trunk.jobs), *trunk.members, start, last, keep, first_branch_block)
                    try:
                        if trunks and key in trunks:
                            trunk = trunks[key]
                        else:
                            captured = one_pass.run(trunk, reading.reads, keep=keep)
                            require_called(captured, [job.effects for job in trunk.jobs])
                            self._hand_over(captured, trunk, reading)
                        if trunks is not None:
                            trunks[key] = trunk
                        own = {index: variants[index] for job in trunk.members for index in variants_by_job[job]}
                        self._run_branches(one_pass, trunk, _branches(trunk, own, starts, last), variant_reading)
                    except (RuntimeError, MemoryError) as error:
                        self.halve(trunk, error)
                        continue
                    layout.finish(trunk)
                    start += len(trunk.members)

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Within this, the model runs without dropout or gradients, and on the fastest kernel."""
        with evaluating(self.net.modules):
            forwards = faster_forwards(self.net.modules) if self.fast_kernel else {}
            with replaced_forwards(forwards):
                yield

    def _starts(self, jobs: Sequence[Job], variants: Sequence[Variant], reading: Reading) -> list[int]:
        """The first block that each variant must run."""
        # A read before the edits at a block's output needs that block, like any read inside it.
        reads_of_sites = [(read, site) for read in reading.reads.values() for site in read.sites]
        needed = [site.first_block - 1 if read.before_edits else site.first_block for read, site in reads_of_sites]
        needed += [site.first_block for site in reading.watched or ()]
        latest = 0 if self.layout == "plain" else max(0, min([*needed, *self.net.providers]))
        has_edges = [any(isinstance(patch.action, Rewiring) for patch in job.effects.patches) for job in jobs]
        return [0 if has_edges[variant.base] else variant.added.first_block(latest) for variant in variants]

    def _layouts(
        self,
        jobs: Sequence[Job],
        variants: Sequence[Variant],
        readings: Sequence[Reading],
        last: int,
        first_branch_block: int,
    ) -> Iterator[BatchLayout]:
        """A layout for each group of jobs that skip the same blocks."""
        net = self.net
        all_effects = [*(job.effects for job in jobs), *(variant.added for variant in variants)]
        patches = [patch for effects in all_effects for patch in effects.patches]
        reads = [read for reading in readings for read in (*reading.reads.values(), Read(reading.watched or ()))]
        # Sources and rewritten prompts can be longer than those for which the layout was chosen.
        longest = max(len(job.ids) for job in jobs)
        is_packed = self.layout == "packed" and longest <= packing_limit(net) and not _need_rows(patches, reads)
        # A function may see tokens after the last read, which the tree of the jobs lacks.
        called = (variant for variant in variants if variant.added.called_spans())
        is_packed &= all(path_length(variant.job) <= path_length(jobs[variant.base]) for variant in called)
        groups: dict[frozenset[int], dict[int, Job]] = defaultdict(dict)
        for index, job in enumerate(jobs):
            groups[job.effects.skipped][index] = job
        for group in groups.values():
            if is_packed:
                thinned = last if self.thin and _allow_thinning(jobs, variants, reads, last) else None
                yield TreeLayout(net, self.wiring, group, thinned, self.hollow, first_branch_block)
            else:
                may_pad = self.may_pad and longest <= rotary_limit(net)
                shares_encoder = self.layout != "plain" and net.single_step
                yield RowLayout(net, self.wiring, group, may_pad=may_pad, shares_encoder=shares_encoder)

    def _run_branches(self, one_pass: Pass, trunk: Trunk, all_branches: Sequence[Branch], reading: Reading) -> None:
        groups: dict[Hashable, list[Branch]] = defaultdict(list)
        for branch in sorted(all_branches, key=lambda branch: branch.start):
            groups[branch.skipped, self.mixes_depths or branch.start].append(branch)
        for branches in groups.values():
            while branches:
                n_taken = self._fitting(branches, has_gradients=reading.watched is not None)
                batch = trunk.branch_batch(branches[:n_taken])
                try:
                    with torch.set_grad_enabled(reading.watched is not None):
                        captured = one_pass.run(batch, reading.reads, trunk=trunk.kept, watched=reading.watched or ())
                        added = (own.added for branch in branches[:n_taken] for own in branch.variants.values())
                        require_called(captured, added)
                        self._hand_over(captured, batch, reading)
                except (RuntimeError, MemoryError) as error:
                    if n_taken == 1:
                        raise
                    self.halve(batch, error)
                    continue
                del branches[:n_taken]

    def _fitting(self, branches: Sequence[Branch], has_gradients: bool) -> int:
        """How many of these branches make a batch."""
        budget = self.budget
        tokens: float = budget.backward_tokens if has_gradients else budget.tokens
        # Those that are read only for their gradients hold nothing that the backward pass does not.
        reads = np.inf if has_gradients else budget.reads
        for count, branch in enumerate(branches):
            tokens -= branch.size
            reads -= sum(len(variant.job.reads) for variant in branch.variants.values())
            if tokens < 0 or reads < 0 or count == self.most:
                return max(1, count)
        return len(branches)

    def halve(self, batch: Batch, error: BaseException) -> None:
        """After memory has run out, make batches smaller. Any other error is raised again."""
        if not is_out_of_memory(error):
            raise error
        if len(batch.members) == 1 or self.tokens == 1:
            raise TrajectoryError(
                f"Memory ran out on {batch.jobs[0].name} alone. Use a shorter prompt, or a smaller dtype or model."
            ) from error
        self.tokens = max(1, int(min(batch.size, self.tokens)) // 2)

    def _hand_over(self, captured: Captured, batch: Batch, reading: Reading) -> None:
        if not captured.stack(LAST).isfinite().all():
            self._name_the_culprit(batch.jobs)
        reading.consume(captured)

    def _name_the_culprit(self, jobs: Sequence[Job]) -> None:
        """One prompt's NaN can reach its neighbours, so find the one that fails alone."""
        one_pass = Pass(self.net, self.wiring, self.net.n_layers - 1, bypasses=False, to_the_end=False)
        remedy = "Check any hooks and edits; if the model is in float16, use bfloat16 or float32."
        for job in jobs:
            layout = RowLayout(self.net, self.wiring, {0: job}, may_pad=False, shares_encoder=False)
            alone = layout.trunk(0, self.budget, 1)
            outputs = one_pass.run(alone, {"output": Read(self.wiring.sites.of("output"))}).stack("output")
            is_finite = outputs.isfinite().all(-1).all(0).tolist()
            if not all(is_finite):
                layer = is_finite.index(False)
                raise TrajectoryError(f"{job.name} has NaN or infinite activations at layer {layer}. {remedy}")
        raise TrajectoryError(f"The batch of {jobs[0].name} has NaN or infinite activations. {remedy}")

    def plain(self) -> "Runner":
        """The reference: each job alone, with no shortcut."""
        return replace(self, layout="plain", most=1, fast_kernel=False)


def _branches(trunk: Trunk, variants: Mapping[int, Variant], starts: Sequence[int], last: int) -> list[Branch]:
    alike: dict[tuple[int, Hashable], dict[int, Variant]] = defaultdict(dict)
    for index, variant in variants.items():
        # A function may carry a later token to an earlier one, which other jobs must not share.
        is_alone = variant.key is None or variant.added.called_spans()
        alike[starts[index], index if is_alone else (variant.key,)][index] = variant
    return [branch for (start, _), own in alike.items() for branch in trunk.branches(own, start, last)]


def _need_rows(patches: Iterable[Patch], reads: Iterable[Read]) -> bool:
    is_patched_by_row = any(patch.positions is None or patch.sites[0].needs_rows for patch in patches)
    return is_patched_by_row or any(read.whole_row or site.needs_rows for read in reads for site in read.sites)


def _allow_thinning(jobs: Sequence[Job], variants: Sequence[Variant], reads: Iterable[Read], last: int) -> bool:
    """Whether nothing looks at the last block's unread tokens, or into its narrowed MLP."""
    if any(variant.job.reads is not jobs[variant.base].reads for variant in variants):
        return False
    if any(site.layer == last and site.component in WITHIN_MLP for read in reads for site in read.sites):
        return False
    for job in [*jobs, *(variant.job for variant in variants)]:
        for patch in job.effects.patches:
            if patch.sites[-1].layer < last:
                continue
            sees_unread = isinstance(patch.action, Call) and not set(patch.positions or ()) <= set(job.reads)
            if sees_unread or patch.sites[0].component in WITHIN_MLP:
                return False
    return True
