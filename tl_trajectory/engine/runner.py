"""The one batch loop: runs jobs and their variants, and hands over what it read."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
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
from .jobs import Call, Job, Patch, Rewiring, Variant
from .layouts.batches import MOST_READS, Batch, Branch, Layout, Trunk, Twig
from .layouts.rows import RowLayout
from .layouts.tree import TreeLayout
from .passes import LAST, Pass
from .reading import Captured, Read, Reading
from .rewiring import require_room_for_edges

LayoutName = Literal["packed", "bucketed", "plain"]
Trunks = dict[Hashable, Trunk]
MEMORY_SHARE = 3  # a pass that keeps all for its backward pass takes this many times fewer tokens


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
        for job in jobs:
            require_room_for_edges(job.effects)
        twigs = self._twigs(jobs, variants, variant_reading)
        starts = {twig.start for of_job in twigs.values() for twig in of_job}
        keep = [start - 1 for start in starts if start > 0]
        first_branch_block = min(starts, default=last + 1)
        with self.ready(), frozen(self.net.model) if variant_reading.watched is not None else nullcontext():
            for layout in self._layouts(jobs, variants, [reading, variant_reading], last, first_branch_block):
                start = 0
                while start < len(layout.order):
                    trunk = layout.trunk(start, self.tokens, self.most)
                    key = (*map(id, trunk.jobs), *trunk.members, start, last, frozenset(starts))
                    try:
                        if trunks and key in trunks:
                            trunk = trunks[key]
                        else:
                            self._hand_over(one_pass.run(trunk, reading.reads, keep=keep), trunk, reading)
                        if trunks is not None:
                            trunks[key] = trunk
                        own_twigs = [twig for member in trunk.members for twig in twigs.get(member, ())]
                        self._run_branches(one_pass, trunk, own_twigs, variant_reading)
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

    def _twigs(self, jobs: Sequence[Job], variants: Sequence[Variant], reading: Reading) -> dict[int, list[Twig]]:
        """The variants of each job."""
        # A read before the edits at a block's output needs that block, like any read inside it.
        reads_of_sites = [(read, site) for read in reading.reads.values() for site in read.sites]
        needed = [site.first_block - 1 if read.before_edits else site.first_block for read, site in reads_of_sites]
        needed += [site.first_block for site in reading.watched or ()]
        latest = 0 if self.layout == "plain" else max(0, min([*needed, *self.net.providers]))
        twigs: dict[int, list[Twig]] = defaultdict(list)
        for index, variant in enumerate(variants):
            job = jobs[variant.job]
            reads = job.reads if variant.reads is None else variant.reads
            varied = Job(job.ids, reads, job.effects + variant.effects, job.name, job.steps)
            has_edges = any(isinstance(patch.action, Rewiring) for patch in job.effects.patches)
            start = 0 if has_edges else variant.effects.first_block(latest)
            require_room_for_edges(varied.effects)
            twigs[variant.job].append(Twig(index, variant.job, varied, variant.effects, start))
        return twigs

    def _layouts(
        self,
        jobs: Sequence[Job],
        variants: Sequence[Variant],
        readings: Sequence[Reading],
        last: int,
        first_branch_block: int,
    ) -> Iterator[Layout]:
        """A layout for each group of jobs that skip the same blocks."""
        net = self.net
        changes: list[Job | Variant] = [*jobs, *variants]
        patches = [patch for change in changes for patch in change.effects.patches]
        reads = [read for reading in readings for read in (*reading.reads.values(), Read(reading.watched or ()))]
        # Sources and rewritten prompts can be longer than those for which the layout was chosen.
        longest = max(len(job.ids) for job in jobs)
        is_packed = self.layout == "packed" and longest <= packing_limit(net) and not _need_rows(patches, reads)
        # A function may carry a later token to an earlier one, which other jobs' branches would share.
        is_packed &= not any(variant.effects.called_spans() for variant in variants)
        groups: dict[frozenset[int], dict[int, Job]] = defaultdict(dict)
        for index, job in enumerate(jobs):
            groups[job.effects.skipped][index] = job
        for group in groups.values():
            if is_packed:
                is_thin = self.thin and _allow_thinning(jobs, variants, reads, last)
                yield TreeLayout(
                    net,
                    self.wiring,
                    group,
                    thinned=last if is_thin else None,
                    hollow=self.hollow,
                    first_branch_block=first_branch_block,
                )
            else:
                may_pad = self.may_pad and longest <= rotary_limit(net)
                shares_encoder = self.layout != "plain" and net.single_step
                yield RowLayout(net, self.wiring, group, may_pad=may_pad, shares_encoder=shares_encoder)

    def _run_branches(self, one_pass: Pass, trunk: Trunk, twigs: Sequence[Twig], reading: Reading) -> None:
        groups: dict[Hashable, list[Branch]] = defaultdict(list)
        for branch in sorted(trunk.branches(twigs, one_pass.last), key=lambda branch: branch.start):
            groups[branch.skipped, self.mixes_depths or branch.start].append(branch)
        for branches in groups.values():
            while branches:
                n_taken = self._fitting(
                    branches, self.tokens if reading.watched is None else self.tokens // MEMORY_SHARE
                )
                batch = trunk.branch_batch(branches[:n_taken])
                try:
                    with torch.set_grad_enabled(reading.watched is not None):
                        captured = one_pass.run(batch, reading.reads, trunk=trunk.kept, watched=reading.watched or ())
                        self._hand_over(captured, batch, reading)
                except (RuntimeError, MemoryError) as error:
                    if n_taken == 1:
                        raise
                    self.halve(batch, error)
                    continue
                del branches[:n_taken]

    def _fitting(self, branches: Sequence[Branch], tokens: int) -> int:
        """How many of these branches make a batch."""
        candidates = branches[: self.most]
        sizes = np.cumsum([branch.size for branch in candidates])
        n_reads = np.cumsum([sum(len(twig.job.reads) for twig in branch.twigs) for branch in candidates])
        return max(1, int(((sizes <= tokens) & (n_reads <= MOST_READS)).sum()))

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
            alone = RowLayout(self.net, self.wiring, {0: job}, may_pad=False, shares_encoder=False).trunk(0, 1, 1)
            outputs = one_pass.run(alone, {"output": Read(self.wiring.sites.of("output"))}).stack("output")
            is_finite = outputs.isfinite().all(-1).all(0).tolist()
            if not all(is_finite):
                layer = is_finite.index(False)
                raise TrajectoryError(f"{job.name} has NaN or infinite activations at layer {layer}. {remedy}")
        raise TrajectoryError(f"The batch of {jobs[0].name} has NaN or infinite activations. {remedy}")

    def plain(self) -> "Runner":
        """The reference: each job alone, with no shortcut."""
        return replace(self, layout="plain", most=1, fast_kernel=False)


def _need_rows(patches: Iterable[Patch], reads: Iterable[Read]) -> bool:
    is_patched_by_row = any(patch.positions is None or patch.sites[0].needs_rows for patch in patches)
    return is_patched_by_row or any(read.whole_row or site.needs_rows for read in reads for site in read.sites)


def _allow_thinning(jobs: Sequence[Job], variants: Sequence[Variant], reads: Iterable[Read], last: int) -> bool:
    """Whether nothing looks at the last block's unread tokens, or into its narrowed MLP."""
    if any(variant.reads is not None for variant in variants):
        return False
    if any(site.layer == last and site.component == "neurons" for read in reads for site in read.sites):
        return False
    with_jobs = [*((job.effects, job) for job in jobs), *((variant.effects, jobs[variant.job]) for variant in variants)]
    for effects, job in with_jobs:
        for patch in effects.patches:
            if patch.sites[-1].layer < last:
                continue
            sees_unread = isinstance(patch.action, Call) and not set(patch.positions or ()) <= set(job.reads)
            if sees_unread or patch.sites[0].component == "neurons":
                return False
    return True
