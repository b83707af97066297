"""Fitting a lens's translators: ridge regression from streamed sums, and descent on the KL divergence."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..models.loading.sizes import memory_of
from ..models.unembedding import Unembedding
from .lens import Lens, Streams

PENALTIES = [10 ** (power / 2) for power in range(-10, 7)]  # as shares of an input's variance
CAUTION = 1.4  # by which cross-validation counts a degree of freedom more, since a text's tokens are alike
LEARNING_RATE = 0.03
MEMORY_SHARE = 1 / 16
UNKNOWN_MEMORY = 16e9


class Translator(NamedTuple):
    """h + h·Wᵀ + b, and what descent needs.

    Attributes:
        whitening: Takes h − mean to uncorrelated coordinates of about unit variance.
        error: The typical size of what is left unexplained, in one coordinate.
    """

    weight: Tensor
    bias: Tensor
    mean: Tensor
    whitening: Tensor
    error: Tensor


def block_groups(n_blocks: int, width: int, device: torch.device) -> list[range]:
    """The blocks that are fitted together, so that their sums take only a share of the device's memory."""
    size = max(1, int(MEMORY_SHARE * (memory_of(device) or UNKNOWN_MEMORY) / (2 * 8 * width**2)))
    return [range(start, min(start + size, n_blocks)) for start in range(0, n_blocks, size)]


class Moments:
    """Sums over tokens of each block's input h, and of what is still to be added to it, y = last output − h."""

    def __init__(self, n_blocks: int, width: int, like: Tensor) -> None:
        self.n = 0
        self.h, self.y, self.yy = like.new_zeros(3, n_blocks, width)
        self.hh, self.hy = like.new_zeros(2, n_blocks, width, width)

    def add(self, streams: Streams) -> None:
        """`streams` are each block's input, and then the last output."""
        self.n += len(streams)
        last = streams[:, -1].to(self.h)
        for block in range(len(self.h)):
            h = streams[:, block].to(self.h)
            y = last - h
            self.h[block] += h.sum(0)
            self.y[block] += y.sum(0)
            self.yy[block] += y.square().sum(0)
            self.hh[block].addmm_(h.T, h)
            self.hy[block].addmm_(h.T, y)

    def translator(self, block: int) -> Translator:
        """The regression of y on h, shrunk toward 0 by as much as generalised cross-validation asks."""
        mean_h = self.h[block] / self.n
        mean_y = self.y[block] / self.n
        covariance = self.hh[block] / self.n - mean_h.outer(mean_h)
        with_y = self.hy[block] / self.n - mean_h.outer(mean_y)
        variance_y = (self.yy[block] / self.n - mean_y.square()).clamp(min=0)
        # An input that never varies, as a decoder's start token, keeps a weight of 0.
        varies = covariance.diagonal() > 1e-10 * self.hh[block].diagonal() / self.n
        inverse_scale = torch.where(varies, covariance.diagonal().rsqrt(), 0)
        correlation = covariance * inverse_scale.outer(inverse_scale)
        has_eigh = correlation.device.type != "mps"
        energy, axes = torch.linalg.eigh(correlation if has_eigh else correlation.cpu())
        energy = energy.to(covariance).clamp(min=0)
        axes = axes.to(covariance) * inverse_scale[:, None]
        along_axes = axes.T @ with_y

        def unexplained(penalty: float) -> Tensor:
            return (variance_y - ((energy + 2 * penalty) / (energy + penalty) ** 2) @ along_axes.square()).clamp(min=0)

        def expected_error(penalty: float) -> float:
            free_share = 1 - CAUTION * float((energy / (energy + penalty)).sum()) / self.n
            return float(unexplained(penalty).sum()) / free_share**2 if free_share > 0 else float("inf")

        penalty = min(reversed(PENALTIES), key=expected_error)
        weight = (axes @ (along_axes / (energy + penalty)[:, None])).T
        whitening = axes * (energy + penalty).rsqrt()
        error = unexplained(penalty).median().sqrt()
        return Translator(*(part.float() for part in (weight, mean_y - weight @ mean_h, mean_h, whitening, error)))


def refined(
    translators: list[Translator], unembedding: Unembedding, batches: Iterable[Streams], n_steps: int
) -> list[Translator]:
    """Adam on KL(final ‖ lens) in whitened coordinates, with a rate that falls to 0. A batch is a step."""
    width = len(translators[0].bias)
    changes = [translator.weight.new_zeros(width + 1, width).requires_grad_() for translator in translators]
    optimizer = torch.optim.Adam(changes, LEARNING_RATE / width**0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, n_steps)
    matrix = unembedding.weight.float()

    def log_probabilities(stream: Tensor) -> Tensor:
        features = (unembedding.features(stream) * unembedding.scale).float()
        return unembedding.capped(linear(features, matrix, unembedding.bias.float())).log_softmax(-1)

    for streams in batches:
        with torch.enable_grad():
            final = log_probabilities(streams[:, -1]).exp()
            for block, (translator, change) in enumerate(zip(translators, changes, strict=True)):
                h = streams[:, block].to(translator.weight)
                added = ((h - translator.mean) @ translator.whitening @ change[:-1] + change[-1]) * translator.error
                translated = h + linear(h, translator.weight, translator.bias) + added
                loss = -(final * log_probabilities(translated)).sum(-1).mean()
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return [_with_change(translator, change.detach()) for translator, change in zip(translators, changes, strict=True)]


def _with_change(translator: Translator, change: Tensor) -> Translator:
    weight = (translator.whitening @ change[:-1]).T * translator.error
    bias = change[-1] * translator.error - weight @ translator.mean
    return translator._replace(weight=translator.weight + weight, bias=translator.bias + bias)


def divergences(lens: Lens, outputs: Streams) -> Tensor:
    """KL(final ‖ lens) in nats, over (token, layer), from every block's output."""
    features = lens.features(outputs)
    final = lens.unembedding.logits(features[:, -1]).log_softmax(-1)
    probabilities = final.exp()
    by_layer = (lens.unembedding.logits(of_layer).log_softmax(-1) for of_layer in features.unbind(1))
    return torch.stack([(probabilities * (final - log_p)).sum(-1) for log_p in by_layer], 1)
