"""The cells of a map, and the patches that they stand for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ...edits.places import sites_of
from ...edits.positions import Position, positions_in
from ...engine.jobs import Effects, Patch
from ...engine.recording import SiteGroup, by_shape
from ...errors import TrajectoryError, warn
from ...models.sites import Site
from ...models.tokens import Encoded
from ...results.schema import Array, Layers, resolve_layers
from ..session import Session
from .sources import ABSENT, Pair, Values

Over = Literal["position", "span", "head"]


class Cell(NamedTuple):
    """One patch of one prompt, at `place` in its map. Without positions it changes nothing."""

    place: tuple[int, int]
    sites: Sequence[Site]
    positions: list[int]
    units: tuple[int, ...] | None

    def effects(self, values: Values) -> Effects:
        """What writes the source's values."""
        is_run = self.positions[-1] - self.positions[0] + 1 == len(self.positions)
        rows = slice(self.positions[0], self.positions[-1] + 1) if is_run else self.positions
        patches = []
        for site in self.sites:
            written = None if values is None else values[site][None, rows]
            patches.append(Patch((site,), self.positions, written, self.units))
        return Effects(tuple(patches))


@dataclass(frozen=True)
class Grid:
    """A map's rows and columns.

    Attributes:
        windows: For each row, by its first block, the sites that are patched together.
        columns: Positions, spans or heads; one None for whole layers.
    """

    session: Session
    over: Over | None
    positions: Position
    windows: dict[int, tuple[Site, ...]]
    columns: Sequence[Any]

    @classmethod
    def of(
        cls,
        session: Session,
        component: str,
        over: Over | None,
        positions: Position,
        layers: Layers | None,
        width: int,
        from_the_end: bool,
    ) -> "Grid":
        """By default there is a row for every window whose blocks all have the component."""
        n_layers = session.net.n_layers
        sites = sites_of(session.scene, component, None, by_unit=over == "head")
        is_inside = sites[0].component not in ("input", "output")
        usable = {site.layer for site in sites} - (session.plan.skipped if is_inside else set())
        firsts = [first for first in range(n_layers) if usable.issuperset(range(first, first + width))]
        if layers is not None:
            firsts = list(resolve_layers(layers, n_layers))
        if not firsts or firsts[-1] + width > n_layers:
            raise TrajectoryError(
                f"Windows of {width} block(s) from {firsts} do not fit the layers 0 to {n_layers - 1}."
            )
        blocks = session.scene.wiring.sites
        windows = {first: blocks.over(sites[0].component, range(first, first + width)) for first in firsts}
        if skipped := [site.layer for window in windows.values() for site in window if site.layer not in usable]:
            raise TrajectoryError(f"A patch would never fire in block {skipped[0]}, which is skipped.")
        return cls(session, over, positions, windows, _columns(session, over, sites, from_the_end))

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return len(self.windows), len(self.columns)

    @property
    def groups(self) -> list[SiteGroup]:
        """Every site that is patched."""
        return by_shape({site for window in self.windows.values() for site in window})

    def wanted(self, encoded: Encoded) -> Array:
        """For each position of a prompt, whether the user wants it patched."""
        net = self.session.net
        is_wanted = np.zeros(net.n_positions(len(encoded.ids)), bool)
        is_wanted[list(positions_in(net, encoded, self.positions, with_answers=False))] = True
        if self.over == "span":
            is_wanted &= np.isin(np.arange(len(is_wanted)), [at for tokens in encoded.spans.values() for at in tokens])
        return is_wanted

    def cells(self, pair: Pair, first_edited: int | None = None) -> Iterator[Cell]:
        """The cells that a pair has. From `first_edited` on, edits have made the prompt differ from its source."""
        encoded = pair.encoded
        can_patch = self.wanted(encoded) & (pair.source_rows != ABSENT)
        first_differing = pair.n_alike if first_edited is None else min(pair.n_alike, first_edited)
        can_matter = np.arange(len(can_patch)) >= first_differing
        if self.session.net.causal:
            can_matter[encoded.position + 1 :] = False
        for column, label in enumerate(self.columns):
            patchable = [at for at in self._tokens(encoded, label, len(can_patch)) if can_patch[at]]
            positions = [at for at in patchable if can_matter[at]]
            for row, window in enumerate(self.windows.values()):
                lacks_head = self.over == "head" and any(label >= site.shape[0] for site in window)
                if patchable and not lacks_head:
                    yield Cell((row, column), window, positions, (label,) if self.over == "head" else None)

    def _tokens(self, encoded: Encoded, label: Any, length: int) -> Sequence[int]:
        if self.over == "position":
            return [label % length] if -length <= label < length else []
        return encoded.spans.get(label, ()) if self.over == "span" else range(length)


def _columns(session: Session, over: Over | None, sites: Sequence[Site], from_the_end: bool) -> Sequence[Any]:
    if over is None:
        return [None]
    if over == "head":
        return range(max(site.shape[0] for site in sites))
    if over == "span":
        with_tokens = (name for encoded in session.encoded for name, tokens in encoded.spans.items() if tokens)
        names = list(dict.fromkeys(with_tokens))
        if session.net.single_step:
            raise TrajectoryError('The decoder runs one step, which has no spans. Patch it over="head" or over=None.')
        if not names:
            raise TrajectoryError('over="span" needs prompts with spans. Give them spans=, or pass over="position".')
        return names
    lengths = {session.net.n_positions(len(encoded.ids)) for encoded in session.encoded}
    if from_the_end:
        return range(-max(lengths), 0)
    if len(lengths) > 1:
        warn(
            f"The prompts have from {min(lengths)} to {max(lengths)} tokens, so a position from the start means "
            'different things in them. Pass align="end" to count from the end, or over="span".'
        )
    return range(max(lengths))
