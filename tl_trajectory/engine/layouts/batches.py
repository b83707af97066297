"""What the two layouts have in common.

A batch of jobs is a trunk. Its variants are branches, which run in further batches on what the trunk has kept.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from ...models.wiring.hooks import Tap
from ...results.schema import Array
from ..budget import Budget
from ..jobs import Job, Variant
from ..reading import ReadPlaces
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
class Branch:
    """Variants that run as one.

    Attributes:
        variants: By their indices.
        start: The first block that must run.
        origins: The trunk's rows that are computed again, ascending.
        size: Its share of a batch, in tokens.
    """

    variants: Mapping[int, Variant]
    start: int
    origins: Array
    size: float

    @property
    def skipped(self) -> frozenset[int]:
        """The blocks that pass their input on."""
        return next(iter(self.variants.values())).job.effects.skipped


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
    cells: ReadPlaces
    placements: list[Placement]
    size: float

    def prepare(self, layers: Sequence[int]) -> tuple[list[Tap], dict[str, Any]]:
        """The hooks and model inputs that the layout needs to run these blocks."""

    def keep_output(self, layer: int, stream: Tensor, hook: object) -> None:
        """A hook that keeps a block's output for branches."""


class Trunk(Batch, Protocol):
    """A batch of jobs."""

    kept: Kept

    def branches(self, variants: Mapping[int, Variant], start: int, last: int) -> list[Branch]:
        """The branches of variants that add the same effects to its jobs, in a pass from block `start` to `last`."""

    def branch_batch(self, branches: Sequence[Branch]) -> Batch:
        """A batch of branches, which come in the order of their starts."""


class BatchLayout(Protocol):
    """Cuts jobs into trunks."""

    order: list[int]

    def trunk(self, start: int, budget: Budget, most: int) -> Trunk:
        """The trunk that begins at `start` in `order`, within the budget and `most` passes, but at least one job."""

    def finish(self, trunk: Any) -> None:
        """Take over what the next trunk needs, once this one has succeeded."""
