"""The hooks that carry out patches and skips, in any layout."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..models.wiring.capabilities import Wiring
from ..models.wiring.hooks import Tap
from ..models.wiring.sites import OVER_KEYS, Site
from ..results.schema import Array
from .jobs import Action, Call, Effects, Patch, Subspace
from .reading import OnDevice, by_position, side_by_side, with_keys


class Placement(NamedTuple):
    """Where a patch lies in a batch.

    Attributes:
        order: The patch's place among those of its job.
        offsets: Which of its positions are in the batch, at `rows` and `columns`.
    """

    order: int
    patch: Patch
    offsets: Array
    rows: Array
    columns: Array


def place_in_row(effects: Effects, row: int, length: int, first_column: int = 0) -> list[Placement]:
    """The placements of a job that has a row of its own."""
    placements = []
    for order, patch in enumerate(effects.patches):
        positions = np.arange(length) if patch.positions is None else np.asarray(patch.positions)
        offsets = np.flatnonzero(positions < length)
        if len(offsets):
            rows = np.full(len(offsets), row)
            placements.append(Placement(order, patch, offsets, rows, positions[offsets] + first_column))
    return placements


def patch_taps(placements: Iterable[Placement], unfired: set[str]) -> list[Tap]:
    """Hooks, each of which serves all patches of one kind at one site.

    An activation may hold only the batch's first rows, and placements come in the order of their rows' births.
    The label of each `Call` stays in `unfired` until it has run.
    """
    kinds: dict[object, list[Placement]] = defaultdict(list)
    for placement in placements:
        patch = placement.patch
        how = (patch.action, patch.share, patch.values is None, patch.units is None)
        kinds[placement.order, patch.sites, how].append(placement)
    taps = []
    for alike in sorted(kinds.values(), key=lambda alike: alike[0].order):
        patch = alike[0].patch
        if isinstance(patch.action, Call):
            unfired.add(patch.action.label)
            taps.append(_calling_tap(patch.sites[0], patch.action, alike, unfired))
        elif isinstance(patch.action, str | Subspace):
            taps += _writing_taps(patch.sites, patch.action, alike)
    return taps


def _writing_taps(sites: Sequence[Site], action: Action, placements: Sequence[Placement]) -> list[Tap]:
    rows = np.concatenate([placement.rows for placement in placements])
    columns = np.concatenate([placement.columns for placement in placements])
    index = [rows, columns]
    share = placements[0].patch.share
    values = _joined_values(placements)
    if placements[0].patch.units is not None:
        units = [placement.patch.units or () for placement in placements for _ in placement.rows]
        entries = np.repeat(np.arange(len(units)), list(map(len, units)))
        index = [rows[entries], columns[entries], np.concatenate(units)]
        values = None if values is None else values[:, entries, index[2]]
    data = OnDevice(torch.zeros(len(sites), 1, device="cpu") if values is None else values, *index)

    def write(number: int, site: Site, activation: Tensor, hook: object) -> Tensor | None:
        n_present = int((index[0] < len(activation)).sum())
        if n_present == 0:
            return None
        all_values, *all_cells = data.like(activation)
        cells = tuple(part[:n_present] for part in all_cells)
        new = all_values[number, 0] if values is None else all_values[number, :n_present]
        if site.component in OVER_KEYS and values is not None:
            new = with_keys(new, activation.shape[-1])
        edited = activation.clone()
        view = by_position(edited, site)
        wanted = _combined(action, view, cells, new, site).to(edited.dtype)
        view[cells] = wanted if share == 1 else torch.lerp(view[cells], wanted, share)
        return edited

    return [Tap(site.point, partial(write, number, site)) for number, site in enumerate(sites)]


def _joined_values(placements: Sequence[Placement]) -> Tensor | None:
    """Over (site, placed position, ...)."""
    parts = []
    for placement in placements:
        values = placement.patch.values
        if values is None:
            return None
        if values.shape[1] == 1:
            values = values.expand(-1, len(placement.offsets), *values.shape[2:])
        elif values.shape[1] != len(placement.offsets):
            values = values[:, placement.offsets]
        parts.append(values)
    return side_by_side(parts)


def _combined(action: Action, view: Tensor, cells: tuple[Tensor, ...], new: Tensor, site: Site) -> Tensor:
    if action == "write":
        return new if site.scale == 1 else new / site.scale
    old = view[cells]
    if action == "add":
        return old + new / site.scale
    if isinstance(action, Subspace):
        return old + (action.part_of(new.expand_as(old), site) / site.scale - action.part_of(old, site))
    return old - (old * new).sum(-1, keepdim=True) * new


def _calling_tap(site: Site, call: Call, placements: Sequence[Placement], unfired: set[str]) -> Tap:
    cells = [OnDevice(placement.rows, placement.columns) for placement in placements]

    def apply(activation: Tensor, hook: object) -> Tensor:
        unfired.discard(call.label)
        # A copy, since working in place would also change tensors that the model still needs.
        edited = activation.clone()
        if placements[0].patch.positions is None:
            return call.function(edited, hook, [placement.patch.owner for placement in placements])
        for placement, own_cells in zip(placements, cells, strict=True):
            if placement.rows[0] < len(activation):  # one prompt at a time, so that the batch cannot matter
                rows, columns = own_cells.like(activation)
                changed = call.function(edited[rows, columns][None], hook, [placement.patch.owner])
                edited[rows, columns] = changed[0].to(edited.dtype)
        return edited

    return Tap(site.point, apply)


def skip_taps(wiring: Wiring, layers: Iterable[int]) -> list[Tap]:
    """Hooks that undo blocks which run, and make their branches show that they wrote nothing."""
    held: dict[int, Tensor] = {}

    def hold(layer: int, stream: Tensor, hook: object) -> None:
        held[layer] = stream.clone()

    def restore(layer: int, stream: Tensor, hook: object) -> Tensor:
        return held.pop(layer).to(stream.device)

    taps = []
    for layer in layers:
        taps.append(Tap(wiring.sites.at("input", layer).point, partial(hold, layer)))
        taps += [Tap(wiring.sites.at(branch, layer).point, _zero) for branch in wiring.branches]
        taps.append(Tap(wiring.sites.at("output", layer).point, partial(restore, layer), first=True))
    return taps


def _zero(activation: Tensor, hook: object) -> Tensor:
    return torch.zeros_like(activation)
