"""What the two layouts have in common.

A batch of jobs is a trunk. Its variants are branches, which run in further batches on what the trunk has kept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from ...models.wiring.hooks import Tap
from ...results.schema import Array
from ..jobs import Effects, Job
from ..reading import Cells
from ..writing import Placement


@dataclass
class Kept:
    """What a trunk leaves for its branches, by layer, over its rows.

    Attributes:
        outputs: The blocks' outputs, before any edit there.
    """

    outputs: dict[int, Tensor] = field(default_factory=dict)
    keys: dict[int, Tensor] = field(default_factory=dict)
    values: dict[int, Tensor] = field(default_factory=dict)
    encoder_output: Tensor | None = None


@dataclass(frozen=True)
class Twig:
    """A variant, with all that is known of it.

    Attributes:
        index: Among the variants.
        trunk_job: The index of the job that it varies.
        job: That job with the variant's effects added, and with its reads.
        added: The variant's own effects.
        start: The first block that must run.
    """

    index: int
    trunk_job: int
    job: Job
    added: Effects
    start: int


@dataclass(frozen=True)
class Branch:
    """Variants that run as one.

    Attributes:
        origins: The trunk's rows that are computed again, ascending.
        size: Its share of a batch, in tokens.
    """

    twigs: Sequence[Twig]
    origins: Array
    size: float

    @property
    def start(self) -> int:
        """The first block that must run."""
        return self.twigs[0].start

    @property
    def skipped(self) -> frozenset[int]:
        """The blocks that pass their input on."""
        return self.twigs[0].job.effects.skipped


class Batch(Protocol):
    """The input of one pass.

    Attributes:
        members: The indices of its jobs, or of its variants.
        jobs: What each member runs.
        starts: For each row, the first block that it runs; ascending.
        origins: For each row, the trunk's row from which it starts.
        size: In tokens.
    """

    members: list[int]
    jobs: list[Job]
    ids: Tensor
    starts: Array
    origins: Array
    cells: Cells
    placements: list[Placement]
    size: float

    def prepare(self, layers: Sequence[int]) -> tuple[list[Tap], dict[str, Any]]:
        """The hooks and model inputs that the layout needs to run these blocks."""

    def keep_output(self, layer: int, stream: Tensor) -> None:
        """Keep a block's output for branches."""


class Trunk(Batch, Protocol):
    """A batch of jobs."""

    kept: Kept

    def branches(self, twigs: Sequence[Twig], last: int) -> list[Branch]:
        """The branches of these variants of its jobs, in a pass that ends with block `last`."""

    def branch_batch(self, branches: Sequence[Branch]) -> Batch:
        """A batch of branches, which come in the order of their starts."""


class Layout(Protocol):
    """Cuts jobs into trunks."""

    order: list[int]

    def trunk(self, start: int, tokens: int, most: int) -> Trunk:
        """The trunk that begins at `start` in `order`, with at most so many tokens and passes, but at least one job."""

    def finish(self, trunk: Any) -> None:
        """Take over what the next trunk needs, once this one has succeeded."""


# Each read holds every layer's activations, so a batch of several jobs has no more than these.
MOST_READS = 1024
