"""The one budget, from which the size of every batch and round follows."""

from dataclasses import dataclass

import torch

from ..models.network import Network

CPU_TOKENS = 1536  # beyond this, a batch outgrows the processor's cache
FEWEST_TOKENS = 256
MOST_TOKENS = 16384  # a full pass of an 8B model on an H100, beyond which nothing is gained
# For each token of a batch, in units of the stream at every layer:
STREAMS_HELD = 8  # sources, gradients and sums, which outlive a pass
STREAMS_IN_A_PASS = 8  # what a pass reads, and keeps for its variants
COPIES = 16  # of its input that a step of a calculation may make, counting wider precisions


@dataclass(frozen=True)
class Budget:
    """How much work is done at once.

    Attributes:
        tokens: The most in a batch.
        stream: How many numbers one token's stream has, over all layers.
    """

    tokens: int
    stream: int

    @property
    def backward_tokens(self) -> int:
        """The most in a batch that keeps everything for a backward pass."""
        return max(1, self.tokens // 3)

    @property
    def reads(self) -> int:
        """The most positions that a batch reads, each of which holds several streams."""
        return max(1, self.tokens * 2 // 3)

    @property
    def variants(self) -> int:
        """How many variants are prepared at once, which is enough to fill several batches."""
        return 4 * self.tokens

    @property
    def numbers(self) -> int:
        """How many numbers may stay on the model's device between passes."""
        return STREAMS_HELD * self.tokens * self.stream

    def at_once(self, size: int) -> int:
        """How many items of `size` numbers one step of a calculation takes, such as rows of the vocabulary."""
        return max(1, self.numbers // (COPIES * max(1, size)))

    def place(self, size: int) -> torch.device | None:
        """Where so many numbers are held: on the host if they exceed the budget, and else (None) where they arise."""
        return torch.device("cpu") if size > self.numbers else None


def stream_size(net: Network) -> int:
    """How many numbers one token's stream has, over all layers."""
    return net.n_layers * int(net.model.cfg.d_model)


def batch_tokens(net: Network) -> int:
    """As many tokens as the device has room for."""
    if net.device.type == "cpu":
        return CPU_TOKENS
    if net.device.type != "cuda":  # its free memory is not known, so batches shrink once it runs out
        return MOST_TOKENS
    unclaimed, _ = torch.cuda.mem_get_info(net.device)
    free = unclaimed + torch.cuda.memory_reserved(net.device) - torch.cuda.memory_allocated(net.device)
    bytes_a_token = (STREAMS_HELD + STREAMS_IN_A_PASS) * stream_size(net) * net.dtype.itemsize
    return min(MOST_TOKENS, max(FEWEST_TOKENS, free // bytes_a_token))
