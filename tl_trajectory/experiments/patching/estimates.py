"""Estimating every cell from one backward pass, and choosing the cells that are audited."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...analysis.margins import Contest
from ...engine.gradients import Slope, run_with_gradients
from ...engine.reading import Captured
from ...models.sites import OVER_KEYS, Site
from ...prompts.hashing import prompt_rng
from ...readout.scorers import Part
from ...results.schema import Array
from .grid import Cell, Grid
from .sources import Pair, Values

# Of the audited cells, these shares have the largest estimates and the largest changes of the activation.
TOP_SHARE = 0.4
FARTHEST_SHARE = 0.2


@dataclass(frozen=True)
class Linearised:
    """One prompt at one site, over (position, head), or (position, 1) for a site without heads.

    Attributes:
        shift: (source − own activation) · gradient.
        change, size: The squared lengths of that difference and of the own activation.
    """

    shift: Array
    change: Array
    size: Array


def linearise(
    grid: Grid, parts: Sequence[Part], pairs: Sequence[Pair], values: Sequence[Values], contest: Contest
) -> list[dict[Site, Linearised]]:
    """For each prompt and site, the first-order change of the margin against the prompt's own final competitor."""
    session = grid.session
    weights = np.zeros((len(pairs), session.scorer.width), np.float32)
    weights[np.arange(len(pairs)), contest.target] = 1
    weights[np.arange(len(pairs)), contest.competitor[:, -1]] = -1
    if session.scorer.answers == "whole":  # the other choices are not in the margin
        parts = [part for part in parts if weights[part.row, part.number]]
    by_part: dict[int, dict[Site, Array]] = {}

    def objective(captured: Captured) -> Tensor:
        own_parts = [parts[member] for member in captured.members]
        last = session.net.n_layers - 1
        scores = session.scorer.score(own_parts, captured.places, captured.stack("output"), last)["score"][:, 0]
        own_weights = torch.as_tensor(weights[[part.row for part in own_parts]], device=scores.device)
        return (scores.nan_to_num() * own_weights).sum()

    def consume(members: list[int], slopes: dict[Site, Slope]) -> None:
        on_cpu = {site: Slope(slope.activation.cpu(), slope.gradient.cpu()) for site, slope in slopes.items()}
        for row, member in enumerate(members):
            owner = parts[member].row
            length = len(pairs[owner].source_rows)
            by_part[member] = {
                site: _products(site, slope, row, length, values[owner]) for site, slope in on_cpu.items()
            }

    sites = [site for group in grid.groups for site in group]
    run_with_gradients(session.runner, [part.job for part in parts], sites, objective, consume)
    totals: list[dict[Site, Linearised]] = [{} for _ in pairs]
    for member, products in by_part.items():
        total = totals[parts[member].row]
        for site, (shift, change, size) in products.items():
            total[site] = Linearised(shift + (total[site].shift if site in total else 0), change, size)
    return totals


def _products(site: Site, slope: Slope, row: int, length: int, values: Values) -> Array:
    keys = slice(length if site.component in OVER_KEYS else None)
    activation = slope.activation[row, :length, ..., keys].double()
    gradient = slope.gradient[row, :length, ..., keys].double()
    difference = -activation if values is None else values[site] - activation
    products = torch.stack([difference * gradient, difference.square(), activation.square()]).sum(-1)
    return products.reshape(3, length, -1).numpy()


def estimate(cell: Cell, linearised: dict[Site, Linearised]) -> tuple[float, float]:
    """A cell's estimated shift, and how far its patch moves the activation, relative to its size."""
    shift = change = size = 0.0
    index = (cell.positions, slice(None) if cell.units is None else cell.units[0])
    for site in cell.sites:
        shift += linearised[site].shift[index].sum()
        change += linearised[site].change[index].sum()
        size += linearised[site].size[index].sum()
    return shift, change / max(size, 1e-30)


def audited(estimates: Array, distances: Array, count: int, seed: int, prompt_id: object) -> list[int]:
    """Which of a prompt's cells are also patched exactly. A gradient errs most where the activation moves farthest."""
    top = np.argsort(-np.abs(estimates))[: round(TOP_SHARE * count)]
    farthest = [cell for cell in np.argsort(-distances) if cell not in top][: round(FARTHEST_SHARE * count)]
    shuffled = prompt_rng(seed, prompt_id).permutation(len(estimates))
    return list(dict.fromkeys([*top, *farthest, *shuffled]))[:count]
