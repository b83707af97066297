"""Putting edges in the order in which a circuit should take them."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from itertools import cycle

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from ...engine.gradients import backward
from ...engine.jobs import Rewiring
from ...engine.runner import Trunks
from ...errors import TrajectoryError, warn
from ...results.schema import Array
from ...stats.intervals import mean_interval
from ...work.tasks import progress_bar
from .study import PairedRound, Study
from .summing import summed_shifts

# A search stays with one pool of prompts for some batches. Its size is a part of the method, so no budget changes it.
POOL_TOKENS = 2560
ROUNDS_A_POOL = 2
N_SIZING = 128  # prompts on which a size is chosen
BATCH = 8
TEMPERATURE = 0.5
LEARNING_RATE = 0.1
WIDEST = 8  # times the size, from which the mask shrinks
SHRINKING = 0.7  # the share of the batches in which it does
LINEAR_FROM = 0.1  # the error, as a share of the gap, from which the loss is linear


class Search:
    """Searches among some of a study's prompts."""

    def __init__(self, study: Study, rows: Array, seed: int, gap: float | None = None) -> None:
        """`gap` is the mean of the whole model's metric minus the empty circuit's, where that is known."""
        self.study = study
        self.rows = rows
        self.seed = seed
        shuffled = np.random.default_rng(seed).permutation(rows)
        tokens = max(POOL_TOKENS, BATCH * int(study.session.lengths().max()))
        n_pools = -(-study.session.lengths()[rows].sum() // tokens)
        self.pools = np.array_split(shuffled, n_pools)
        self.pairs: Callable[[int], PairedRound] = lru_cache(1)(lambda number: study.pairs(self.pools[number]))
        self.sizing = range(min(n_pools, -(-N_SIZING // len(self.pools[0]))))
        self.gap = self._clear_gap() if gap is None else gap

    @cached_property
    def empty(self) -> Array:
        """How far the metric moves under the empty circuit."""
        return self._shifts([])

    def _clear_gap(self) -> float:
        rows = np.concatenate([self.pools[number] for number in self.sizing])
        gap, low, high = mean_interval(-self.empty, self.study.groups[rows])
        told = f"The sources change the metric by {-gap:.2g} [{-high:.2g}, {-low:.2g}] on average"
        remedy = "Use more prompts, or sources that change the answer."
        if abs(gap) <= self.study.floor:
            raise TrajectoryError(f"{told}, so there is nothing for a circuit to explain. {remedy}")
        if low <= 0 <= high:
            warn(f"{told}, which may be chance, so the circuit may explain nothing. {remedy}")
        return float(gap)

    def _shifts(self, edges: Array | list[int]) -> Array:
        return np.concatenate([self.pairs(number).shifts([self.study.only(edges)])[:, 0] for number in self.sizing])

    def faithfulness(self, edges: Array) -> float:
        """That of a circuit on the searched prompts."""
        return float((self._shifts(edges) - self.empty).mean() / self.gap)

    def scores(self, steps: int) -> Array:
        """The total of every edge's integrated estimate."""
        edges = np.arange(self.study.graph.n_edges)
        with progress_bar(self.rows, "prompts scored", self.study.session.settings.progress) as bar:
            sums, _ = summed_shifts(self.study, [self.rows], edges, steps, bar.update)
        return np.asarray(sums[0, 1])

    def learned(self, candidates: Array, scores: Array, size: int, n_batches: int) -> Array:
        """The candidates, in the order of weights under which a mask of this size keeps each prompt's metric."""
        if size >= len(candidates):
            return candidates
        rng = np.random.default_rng([self.seed, size])
        sizes = np.abs(scores[candidates])
        weights = torch.tensor(np.log(sizes + 1e-9 * sizes.max() + 1e-300), device="cpu", requires_grad=True)
        optimizer = torch.optim.Adam([weights], LEARNING_RATE)
        widest = max(size, min(WIDEST * size, 0.9 * len(candidates)))
        batches = self._batches(n_batches, rng)
        for batch in progress_bar(range(n_batches), f"batches for {size} edges", self.study.session.settings.progress):
            progress = min(1, batch / (SHRINKING * n_batches))
            with torch.enable_grad():
                soft = _soft_mask(weights, widest * (size / widest) ** progress)
            hard = torch.from_numpy(rng.random(len(soft))) < soft
            mask = torch.lerp(soft.detach(), hard.double(), progress).requires_grad_()
            self._differentiate(*next(batches), candidates, mask)
            if mask.grad is not None:
                optimizer.zero_grad()
                soft.backward(mask.grad)  # as if the soft mask had run
                optimizer.step()
        return candidates[np.argsort(-weights.detach().numpy(), kind="stable")]

    def _batches(self, n_batches: int, rng: np.random.Generator) -> Iterator[tuple[PairedRound, Array, Trunks]]:
        """Batches without end. Those of a pool keep their prompts, so that their unedited passes run only once."""
        for number in cycle(range(len(self.pools))):
            pairs = self.pairs(number)
            n_prompts = len(pairs.prompts.encoded)
            batches = np.array_split(rng.permutation(n_prompts), -(-n_prompts // BATCH))
            trunks: Trunks = {}
            for _ in range(n_batches if len(self.pools) == 1 else ROUNDS_A_POOL):
                for index in rng.permutation(len(batches)):
                    yield pairs, batches[index], trunks

    def _differentiate(self, pairs: PairedRound, rows: Array, trunks: Trunks, candidates: Array, mask: Tensor) -> None:
        prompts = pairs.prompts.only(rows)
        full = prompts.before

        def loss(values: Tensor, numbers: list[int]) -> Tensor:
            errors = (values - torch.as_tensor(full[numbers]).to(values)) / abs(self.gap)
            return smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=LINEAR_FROM)

        changes = list(pairs.changes([Rewiring(self.study.graph, candidates, True, mask)], rows))
        backward(self.study.session.runner, prompts.jobs, *prompts.objective(changes, loss), mask, trunks)


def _soft_mask(weights: Tensor, total: float) -> Tensor:
    """A sigmoid of each weight, with the threshold at which they add up to `total`."""
    values = weights.detach().numpy() / TEMPERATURE
    bracket = (values.min() - 40, values.max() + 40)
    threshold = optimize.brentq(lambda at: special.expit(values - at).sum() - total, *bracket)
    mask = (weights / TEMPERATURE - threshold).sigmoid()
    # One step of Newton's method changes no value, but lets the gradient see that the threshold follows the weights.
    threshold = threshold + (mask.sum() - total) / (mask * (1 - mask)).sum().detach().clamp(min=1e-6)
    return (weights / TEMPERATURE - threshold).sigmoid()
