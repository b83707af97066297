"""What the engine is asked to run: jobs, their variants, and the effects on both."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ..models.wiring.graph import Graph
from ..models.wiring.sites import Site
from ..results.schema import Array


@dataclass(frozen=True, eq=False)
class Subspace:
    """As the action of a patch, it writes only within the span of each site's orthonormal rows."""

    bases: Mapping[Site, Tensor]

    def part_of(self, values: Tensor, site: Site) -> Tensor:
        """The projection of values over (..., width)."""
        basis = self.bases[site].to(values.device)
        return values.to(basis.dtype) @ basis.T @ basis


Action = Literal["write", "add", "project_out"] | Subspace


@dataclass(frozen=True)
class Call:
    """The user's function, as the action of a patch.

    Attributes:
        function: Takes an activation, the hook point and the ids of the prompts in it, and gives the new activation.
        label: How messages refer to it.
    """

    function: Callable[[Tensor, Any, list[str]], Tensor]
    label: str


@dataclass(frozen=True, eq=False)
class Rewiring:
    """Edges, as the action of a patch whose values hold the source's senders.

    Attributes:
        keeps: Whether only these edges carry the prompt's own activations, or only these are patched.
        weights: For each edge, how far it counts; by default wholly.
    """

    graph: Graph
    edges: Array
    keeps: bool
    weights: Tensor | None = None

    @cached_property
    def layers(self) -> frozenset[int]:
        """The blocks in which anything is to be done."""
        graph = self.graph
        if self.keeps:
            return frozenset(range(len(graph.blocks)))
        receivers, senders = (ends[self.edges] for ends in graph.edges)
        sending = np.array(graph.sender_layers)[senders]
        first_to_logits = sending[receivers == len(graph.receivers) - 1].min(initial=len(graph.blocks))
        rescaling = [block.input.layer for block in graph.blocks[min(sending, default=0) :] if block.scale != 1]
        receiving = np.array(graph.receiver_layers)[receivers]
        return frozenset(map(int, [*sending, *receiving, *rescaling, *range(first_to_logits, len(graph.blocks))]))


@dataclass(frozen=True, eq=False, slots=True)
class Patch:
    """A change of some positions at some sites, whose activations have one shape.

    Attributes:
        positions: Ascending. Those that a job lacks are passed over. None gives whole rows to a `Call`.
        values: Over (site, position, ...), where one position serves for all; None for zeros.
        units: The heads or neurons that are changed; None for all.
        key: Patches with equal keys do the same to the same tokens, which jobs can then share. None equals no other.
        owner: The id of the prompt, for a `Call`.
        share: How much of the way to the values a write goes.
    """

    sites: tuple[Site, ...]
    positions: Sequence[int] | None
    values: Tensor | None = None
    units: tuple[int, ...] | None = None
    action: Action | Call | Rewiring = "write"
    key: Hashable = None
    owner: str = ""
    share: float = 1.0


@dataclass(frozen=True, slots=True)
class Mask:
    """Positions to which no other position attends, in some blocks or (None) in all."""

    positions: Sequence[int]
    layers: tuple[int, ...] | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Effects:
    """All that is done to a pass. Effects add up, and earlier patches act first."""

    patches: tuple[Patch, ...] = ()
    masks: tuple[Mask, ...] = ()
    skipped: frozenset[int] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.patches or self.masks or self.skipped)

    def __add__(self, other: "Effects") -> "Effects":
        if not (self and other):
            return self or other
        return Effects(self.patches + other.patches, self.masks + other.masks, self.skipped | other.skipped)

    def first_block(self, otherwise: int) -> int:
        """The first block that can change, or `otherwise` if that comes earlier."""
        patched = [site.first_block for patch in self.patches for site in patch.sites]
        masked = [min(mask.layers or [0]) for mask in self.masks]
        return min([otherwise, *patched, *masked, *self.skipped])

    def first_position(self, otherwise: int) -> int:
        """The first position that can change, or `otherwise` if that comes earlier."""
        changes: list[Patch | Mask] = [*self.patches, *self.masks]
        firsts = [0 if change.positions is None else change.positions[0] for change in changes]
        return 0 if self.skipped else min([otherwise, *firsts])

    def called_spans(self) -> list[Sequence[int]]:
        """The positions that each of the user's functions sees, and which must therefore run together."""
        return [patch.positions for patch in self.patches if isinstance(patch.action, Call) and patch.positions]


NO_EFFECTS = Effects()


@dataclass(frozen=True, slots=True)
class Job:
    """One pass. Jobs that hold the very same `ids`, `effects` and `steps` share it in every layout.

    Attributes:
        reads: The positions of the traced stack that are read.
        name: How messages refer to it.
        steps: For an encoder-decoder, what the decoder is fed after its start token.
    """

    ids: Array
    reads: Sequence[int]
    effects: Effects = NO_EFFECTS
    name: str = "A prompt"
    steps: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Variant:
    """A job under further effects. Only their cone runs: the later positions, in the later blocks.

    Attributes:
        base: The index of the job that it varies.
        job: That job with the further effects, and with the variant's reads.
        added: The further effects.
        key: Variants with equal keys add the same effects, and share the work on their jobs' common tokens. None
            equals no other.
    """

    base: int
    job: Job
    added: Effects
    key: Hashable = None

    @classmethod
    def of(
        cls, jobs: Sequence[Job], base: int, added: Effects, reads: Sequence[int] | None = None, key: Hashable = None
    ) -> "Variant":
        """One of these jobs under further effects. By default it reads what the job does."""
        job = jobs[base]
        varied = Job(job.ids, job.reads if reads is None else reads, job.effects + added, job.name, job.steps)
        return cls(base, varied, added, key)
