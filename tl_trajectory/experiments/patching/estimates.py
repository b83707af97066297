"""Estimating every cell from one backward pass, and choosing the cells that are audited."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...edits.supply import Filling
from ...engine.gradients import Slope, run_with_gradients
from ...engine.reading import Captured
from ...models.wiring.sites import OVER_KEYS, Site
from ...prompts.hashing import prompt_rng
from ...readout.metrics import Gauge
from ...readout.scorers import Part
from ...readout.sheets import final_scores
from ...results.schema import Array
from ..session import Session
from .grid import Cell

# Of the audited cells, these shares have the largest estimates and the largest changes of the activation.
TOP_SHARE = 0.4
FARTHEST_SHARE = 0.2
# A row among some prompts, and one of its cells.
Owned = tuple[int, Cell]


def estimate(session: Session, gauge: Gauge, parts: Sequence[Part], cells: Sequence[Owned]) -> Array:
    """For each cell: (source − own activation) · gradient, and that difference's and activation's squared size."""
    before, _ = final_scores(session.runner, gauge, parts)
    weights = gauge.slopes(before, gauge.targets(before, [part.encoded.prompt for part in parts if part.number == 0]))
    if session.scorer.answers == "whole":  # a choice that the metric does not read needs no pass
        parts = [part for part in parts if weights[part.row, session.scorer.width + part.number]]
    numbers = defaultdict(list)
    for number, (row, _) in enumerate(cells):
        numbers[row].append(number)
    by_part: dict[int, Array] = {}

    def objective(captured: Captured) -> Tensor:
        own_parts = [parts[member] for member in captured.members]
        rows = gauge.score(own_parts, captured.places, captured.stack("output"), gauge.last)["score"][:, 0]
        own_weights = torch.as_tensor(weights[[part.row for part in own_parts]], dtype=rows.dtype, device=rows.device)
        return (rows.nan_to_num() * own_weights).sum()

    def consume(members: list[int], slopes: dict[Site, Slope]) -> None:
        on_cpu = {site: Slope(slope.activation.cpu(), slope.gradient.cpu()) for site, slope in slopes.items()}
        for row, member in enumerate(members):
            part = parts[member]
            length = 1 + len(part.job.steps) if session.net.single_step else len(part.job.ids)
            own = {site: Slope(*(values[row, :length] for values in slope)) for site, slope in on_cpu.items()}
            by_part[member] = _of_pass([cells[number][1] for number in numbers[part.row]], part.number, own)

    sites = list({site: None for _, cell in cells for unit in cell.units for site in unit.sites})
    if sites and parts:
        run_with_gradients(session.runner, [part.job for part in parts], sites, objective, consume)
    totals = np.zeros((len(cells), 3))
    for member, sums in by_part.items():
        totals[numbers[parts[member].row]] += sums
    return totals.T


def _of_pass(cells: Sequence[Cell], number: int, slopes: dict[Site, Slope]) -> Array:
    """What one of a prompt's passes adds to each of its cells, over (cell, 3)."""
    sums = np.zeros((len(cells), 3))
    if not cells:
        return sums
    by_cell = [cell.fillings[number % len(cell.fillings)] for cell in cells]
    distinct = {id(filling): filling for filling in by_cell}
    ends = np.cumsum([len(filling.positions) for filling in distinct.values()])
    within = {key: slice(end - len(distinct[key].positions), end) for key, end in zip(distinct, ends, strict=True)}
    positions = [at for filling in distinct.values() for at in filling.positions]
    joined = Filling(positions, [row for filling in distinct.values() for row in filling.rows], by_cell[0].offer)
    products = {site: _products(site, slope, joined) for site, slope in slopes.items()}
    for total, cell, filling in zip(sums, cells, by_cell, strict=True):
        for unit in cell.units:
            for site in unit.sites:
                total += unit.total(products[site][:, within[id(filling)]]).sum(-1)
    return sums


def _products(site: Site, slope: Slope, filling: Filling) -> Array:
    """Over (3, position, head), or one head for a site without any; 0 at the positions that this pass lacks."""
    length = len(slope.activation)
    positions = np.array(filling.positions)
    source = 0 if filling.offer is None else filling.offer.values((site,), filling.rows)[0]
    n_keys = source.shape[-1] if isinstance(source, Tensor) else length
    keys = slice(n_keys if site.component in OVER_KEYS else None)
    activation, gradient = (values[positions.clip(max=length - 1)][..., keys].double() for values in slope)
    difference = source - activation
    products = torch.stack([difference * gradient, difference.square(), activation.square()]).sum(-1)
    return np.asarray(products.reshape(3, len(positions), -1).numpy() * (positions < length)[:, None])


def audited(cells: Sequence[Owned], estimates: Array, count: int, seed: int, ids: Sequence[object]) -> list[Owned]:
    """Each prompt's cells that are also patched exactly. A gradient errs most where the activation moves farthest."""
    owners = np.array([row for row, _ in cells])
    chosen = []
    for row, prompt_id in enumerate(ids):
        own = np.flatnonzero(owners == row)
        shift, change, size = estimates[:, own]
        top = np.argsort(-np.abs(shift))[: round(TOP_SHARE * count)]
        by_distance = np.argsort(-change / size.clip(1e-30))
        farthest = [cell for cell in by_distance if cell not in top][: round(FARTHEST_SHARE * count)]
        shuffled = prompt_rng(seed, prompt_id).permutation(len(own))
        chosen += [cells[own[pick]] for pick in list(dict.fromkeys([*top, *farthest, *shuffled]))[:count]]
    return chosen
