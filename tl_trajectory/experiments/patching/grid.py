"""The cells of a map. Each is the edit that overwrites its units at its positions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from typing import Literal, NamedTuple

from ...edits.positions import Name, Positions, Slots, tokens_of
from ...edits.supply import Filling, Offer, Supply
from ...edits.units import Unit, sites_of
from ...engine.jobs import Effects
from ...engine.recording import by_shape
from ...errors import TrajectoryError, warn
from ...models.text.tokens import Encoded
from ...models.wiring.sites import Site
from ...results.schema import Layers, resolve_layers
from ..session import Session

Over = Literal["position", "span", "head"] | Sequence[Name] | None


class Cell(NamedTuple):
    """One patch of one prompt, at `place` in its map. Without fillings it changes nothing."""

    place: tuple[int, int]
    units: Sequence[Unit]
    fillings: list[Filling]

    def effects(self) -> list[Effects]:
        """For each pass, or for all at once."""
        return [filling.effects(self.units) for filling in self.fillings]


def windows_of(
    session: Session, component: str, over: Over, layers: Layers | None, width: int
) -> dict[int, Sequence[Site]]:
    """For each row, by its first block, the sites that are patched together. By default all that fit."""
    n_layers = session.net.n_layers
    sites = sites_of(session.scene, component, None, by_member=over == "head")
    is_inside = sites[0].component not in ("input", "output")
    usable = {site.layer for site in sites} - (session.plan.skipped if is_inside else set())
    firsts = [first for first in range(n_layers) if usable.issuperset(range(first, first + width))]
    if layers is not None:
        firsts = list(resolve_layers(layers, n_layers))
    if not firsts or firsts[-1] + width > n_layers:
        raise TrajectoryError(f"Windows of {width} block(s) from {firsts} do not fit the layers 0 to {n_layers - 1}.")
    blocks = session.scene.wiring.sites
    windows = {first: blocks.over(sites[0].component, range(first, first + width)) for first in firsts}
    if skipped := [site.layer for window in windows.values() for site in window if site.layer not in usable]:
        raise TrajectoryError(f"A patch would never fire in block {skipped[0]}, which is skipped.")
    return dict(windows)


@dataclass(frozen=True)
class Grid:
    """A map's rows and columns."""

    session: Session
    supply: Supply
    over: Over
    windows: dict[int, Sequence[Site]]

    @property
    def dim(self) -> str | None:
        """The result's dimension for the columns."""
        return self.over if isinstance(self.over, str | None) else "position"

    @cached_property
    def columns(self) -> Sequence[Name]:
        """Positions, spans or heads; one for whole layers."""
        session = self.session
        if not isinstance(self.over, str):
            for name in self.over or ():
                if not any(Positions(name, is_lenient=True).slots(session.net, own) for own in session.encoded):
                    tokens_of(session.net, session.encoded[0], name)  # which says why
            return self.over or [0]
        if self.over == "head":
            return range(max(site.shape[0] for window in self.windows.values() for site in window))
        if self.over == "span":
            with_tokens = (name for encoded in session.encoded for name, tokens in encoded.spans.items() if tokens)
            names = list(dict.fromkeys(with_tokens))
            if session.net.single_step:
                raise TrajectoryError(
                    'The decoder runs one step, which has no spans. Patch it over="head" or over=None.'
                )
            if not names:
                raise TrajectoryError(
                    'over="span" needs prompts with spans. Give them spans=, or pass over="position".'
                )
            return names
        lengths = {session.net.n_positions(len(encoded.ids)) for encoded in session.encoded}
        if self.supply.positions.align == "end":
            return range(-max(lengths), 0)
        if len(lengths) > 1:
            warn(
                f"The prompts have from {min(lengths)} to {max(lengths)} tokens, so a position from the start means "
                'different things in them. Pass align="end" to count from the end, or name the columns in over=.'
            )
        return range(max(lengths))

    @cached_property
    def _units(self) -> list[list[list[Unit]]]:
        """Those of each column and row; none where a block lacks the head."""
        groups = [by_shape(window) for window in self.windows.values()]
        if self.over != "head":
            return [[[Unit(group) for group in of_row] for of_row in groups]] * len(self.columns)
        n_heads = [min(group[0].shape[0] for group in of_row) for of_row in groups]
        rows = list(zip(groups, n_heads, strict=True))
        return [
            [[Unit(group, (head,)) for group in of_row if head < n] for of_row, n in rows]
            for head in range(len(self.columns))
        ]

    def cells(self, encoded: Encoded, first_edited: int) -> Iterator[Cell]:
        """The cells that a prompt has. From `first_edited` on, edits have made it differ from its source."""
        offers = self.supply.offers(encoded)
        known: dict[int, list[Filling] | None] = {}
        for column, (positions, slots) in enumerate(self._chosen(encoded)):
            key = 0 if self.over == "head" else column
            if key not in known:
                known[key] = self._fillings(encoded, positions, slots, offers, first_edited)
            fillings = known[key]
            for row, units in enumerate(self._units[column]):
                if units and fillings is not None:
                    yield Cell((row, column), units, fillings)

    def _chosen(self, encoded: Encoded) -> list[tuple[Positions, Slots]]:
        """For each column, what its edit would name, and its slots."""
        net = self.session.net
        positions = self.supply.positions
        if self.over and not isinstance(self.over, str):
            by_column = [Positions(name, positions.align, is_lenient=True) for name in self.over]
            return [(own, own.slots(net, encoded)) for own in by_column]
        slots = positions.slots(net, encoded)
        if self.over in ("head", None):
            return [(positions, slots)] * len(self.columns)
        slot_at = dict(slots)
        length = net.n_positions(len(encoded.ids))
        chosen = []
        for name in self.columns:
            tokens = encoded.spans.get(name, ()) if isinstance(name, str) else [name + length if name < 0 else name]
            chosen.append((Positions(name), [(at, slot_at[at]) for at in tokens if at in slot_at]))
        return chosen

    def _fillings(
        self, encoded: Encoded, positions: Positions, slots: Slots, offers: Sequence[Offer | None], first_edited: int
    ) -> list[Filling] | None:
        """None where the source has nothing for these slots, and empty where they cannot change anything."""
        offer = offers[0]
        slots = [(at, slot) for at, slot in slots if offer is None or slot in offer.row_of]
        if not slots:
            return None
        if self.session.net.causal:
            slots = [(at, slot) for at, slot in slots if at <= encoded.position]
        if self.session.net.causal and offer and len(offers) == 1 and offer.is_lone and not self.session.user_hooks:
            own_ids, source_ids = encoded.ids, offer.jobs[0].ids

            def is_alike(token: tuple[int, object]) -> bool:
                at, slot = token
                is_in_place = at < first_edited and offer.position_of[slot] == at
                return is_in_place and own_ids[: at + 1].tobytes() == source_ids[: at + 1].tobytes()

            slots = list(dropwhile(is_alike, slots))
        return self.supply.fillings(encoded, slots, offers, positions) if slots else []
