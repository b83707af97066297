"""A metric under changes of some prompts' passes, as a number that can be differentiated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..engine.reading import LAST, Captured
from ..results.schema import Array
from .metrics import BoundMetric
from .scorers import Part
from .sheets import own_places

# Takes the metric of some changes, and the numbers of those, and gives what is summed.
Loss = Callable[[Tensor, list[int]], Tensor]


@dataclass(frozen=True)
class Objective:
    """The sum over some changes of the metric, or of a loss.

    Attributes:
        parts: One for each variant. Their rows count the changes.
        targets: For each change, the option that its prompt follows.
        held: Each change's terms, where its passes may run in different batches. Each pass is then differentiated
            with those of the others held.
    """

    metric: BoundMetric
    parts: Sequence[Part]
    targets: Array
    held: Array | None
    loss: Loss | None = None

    def __call__(self, captured: Captured) -> Tensor:
        parts = [self.parts[member] for member in captured.members]
        numbers = [part.row for part in parts]
        terms = self.metric.read(parts, own_places(parts, captured), captured.stack(LAST))["terms"]
        if self.held is not None:
            terms = torch.where(terms.isnan(), torch.as_tensor(self.held[numbers]).to(terms), terms)
        values = self.metric.metric.value(terms, torch.as_tensor(self.targets[numbers], device=terms.device))
        return (self.loss(values, numbers) if self.loss else values).sum()
