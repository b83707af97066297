"""What the self-check knows of a model, and the means of checking."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from ...errors import TrajectoryError
from ...results.schema import NOTICEABLE
from ..network import Network
from .masking import Masking
from .sites import BRANCHES, Sites

Feature = Literal[
    "readout", "decomposition", "direct attribution", "heads", "stream edits", "branch edits", "head edits",
    "neuron edits", "query, key and value edits", "pattern edits", "span masks", "padding", "fast kernel",
    "block shortcuts", "thin last block", "packed layout", "mixed depths", "attention shortcut", "edges", "cache",
    "padded cache", "expert edits", "expert terms",
]  # fmt: skip


class CheckFailed(Exception):  # noqa: N818
    """One part of the self-check did not hold."""


@dataclass
class Wiring:
    """What the self-check found.

    Attributes:
        sites: All that can be read.
        block: How a block's branches are arranged; None if they do not add up.
        mixers: For each block, what stands in the place of attention.
        experts_a_token: How many experts of a block the router chooses.
        masking: How a span is hidden in all blocks.
        problems: For each feature that was checked, why it is off; "" if it works.
        noise: An estimate of how far batching alone moves a margin, from short random prompts.
        last_measured: The prompts on which the noise was last measured, and its value there.
        packs_up_to: The longest prompt on which the prefix tree was seen to equal plain rows.
        splits: For each site of attention that was tried, whether its weights give it head by head.
    """

    sites: Sites
    block: Literal["sequential", "parallel", "post_norm"] | None = None
    mixers: tuple[str, ...] = ()
    experts_a_token: int = 0
    masking: Masking | None = None
    returns_tuple: bool = False
    problems: dict[Feature, str] = field(default_factory=dict)
    noise: float = 0.0
    last_measured: tuple[object, float] = (None, 0.0)
    packs_up_to: int = 0
    splits: dict[object, bool] = field(default_factory=dict)

    @property
    def branches(self) -> list[str]:
        """The components that write to the stream, in order."""
        return [name for name in BRANCHES if self.block and self.sites.has(name)]

    def is_precise(self, net: Network) -> bool:
        """Whether rounding is so small that it need not be measured on the user's own prompts."""
        return self.noise < NOTICEABLE and net.dtype.itemsize >= 4

    def supports(self, feature: Feature) -> bool:
        return self.problems[feature] == ""

    def require(self, feature: Feature, net: Network) -> None:
        """Refuse a feature that failed its check."""
        if not self.supports(feature):
            raise TrajectoryError(
                f"{net.name} does not support {feature}: {self.problems[feature]}. "
                "`tl-trajectory check MODEL` lists what it supports."
            )

    def attempt(self, feature: Feature, check: Callable[[], None], needs: Iterable[Feature] = ()) -> None:
        """Run one check, and record its outcome."""
        try:
            if reasons := [self.problems[other] for other in needs if not self.supports(other)]:
                raise CheckFailed(reasons[0])
            check()
            self.problems[feature] = ""
        except CheckFailed as error:
            self.problems[feature] = str(error)
        except (torch.OutOfMemoryError, TrajectoryError):
            raise
        except Exception as error:  # an unknown architecture may fail in any way; that only turns the feature off
            self.problems[feature] = f"its check raised {type(error).__name__}: {str(error)[:120]}"


def distance(actual: Tensor, wanted: Tensor) -> float:
    """The largest error of a vector, relative to its length."""
    actual = actual.cpu().double()
    wanted = wanted.cpu().double()
    return float(((actual - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-12)).max())


def expect_equal(net: Network, actual: Tensor, wanted: Tensor, otherwise: str) -> None:
    """Fail a check unless two tensors agree to the precision of the model's dtype."""
    error = distance(actual, wanted)
    if not error <= net.tolerance:
        raise CheckFailed(f"{otherwise} (relative error {error:.1e})")


def probe_ids(net: Network, n: int, seed: int = 0) -> Tensor:
    """Ordinary token ids for checks, from the commoner part of the vocabulary."""
    size = net.model.cfg.d_vocab
    low = min(size // 4, 1000)
    high = min(size - size // 8, 5000)
    return torch.randint(low, high, (n,), generator=torch.Generator().manual_seed(seed))
