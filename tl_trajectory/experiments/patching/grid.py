"""The cells of a map. Each is the edit that overwrites its units at its positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from ...analysis.causal.patch_sweep import MEMBERS
from ...edits.features import Features
from ...edits.pairing import Alignment, SourcePairing
from ...edits.positions import Name, Positions, Slots, tokens_of
from ...edits.structure import knocked_out
from ...edits.units import Unit, sites_of
from ...engine.jobs import Effects
from ...engine.recording import Recording, SiteGroup, by_shape
from ...errors import TrajectoryError
from ...models.text.tokens import Encoded
from ...models.wiring.sites import Site
from ...readout.scorers import Part
from ...results.schema import Array, Layers, resolve_layers
from ..session import Session

LARGE = ("neuron", "expert", "feature")
Over = Literal["position", "span", "head", "neuron", "expert", "feature"] | Sequence[Name] | None
# Of one prompt, for each column what its passes get; all members share one entry. It is None where the source has
# nothing for a column, and empty where that cannot change anything.
ColumnAlignments = list[list[Alignment] | None]


def windows_of(
    session: Session, component: str | Features, over: Over, layers: Layers | None, width: int
) -> dict[int, Sequence[Site]]:
    """For each row, by its first block, the sites that are patched together. By default all that fit."""
    n_layers = session.net.n_layers
    sites = sites_of(session.scope, component, None, by_member=over in MEMBERS)
    is_inside = sites[0].actual not in ("input", "output")
    usable = {site.layer for site in sites} - (session.plan.skipped if is_inside else set())
    firsts = [first for first in range(n_layers) if usable.issuperset(range(first, first + width))]
    if layers is not None:
        firsts = list(resolve_layers(layers, n_layers))
    if not firsts or firsts[-1] + width > n_layers:
        raise TrajectoryError(f"Windows of {width} block(s) from {firsts} do not fit the layers 0 to {n_layers - 1}.")
    blocks = session.scope.wiring.sites
    if isinstance(component, Features):
        if firsts != [sites[0].layer]:
            raise TrajectoryError(f"{component} lies in block {sites[0].layer} alone. Leave out layers= and width=.")
        return {firsts[0]: sites}
    windows = {first: blocks.over(sites[0].component, range(first, first + width)) for first in firsts}
    if skipped := [site.layer for window in windows.values() for site in window if site.layer not in usable]:
        raise TrajectoryError(f"A patch would never fire in block {skipped[0]}, which is skipped.")
    return dict(windows)


@dataclass(frozen=True)
class Grid:
    """A map's rows and columns.

    Attributes:
        queries: In a knockout, the positions that may not attend to a column's tokens.
    """

    session: Session
    pairing: SourcePairing
    over: Over
    windows: dict[int, Sequence[Site]]
    queries: Positions | None = None

    @property
    def is_by_member(self) -> bool:
        """Whether its columns are heads, neurons, experts or features."""
        return self.over in MEMBERS

    @property
    def is_large(self) -> bool:
        """Whether it has so many cells that the largest must be confirmed on other prompts."""
        return self.over in LARGE

    @property
    def n_cells(self) -> int:
        return len(self.windows) * len(self.columns)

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
        if self.is_by_member:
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
        if self.pairing.positions.align == "end":
            return range(-max(lengths), 0)
        if len(lengths) > 1:
            raise TrajectoryError(
                f"The prompts have from {min(lengths)} to {max(lengths)} tokens, so a position from the start means "
                'different things in them. Pass align="end" to count from the end, or name the columns, as in '
                'over="span" or over=[0, -2, -1].'
            )
        return range(max(lengths))

    @cached_property
    def _groups(self) -> list[list[SiteGroup]]:
        return [by_shape(window) for window in self.windows.values()]

    def n_positions(self, encoded: Encoded) -> int:
        """How many of a prompt's tokens are patched, over all of its passes."""
        return len(self.pairing.positions.slots(self.session.net, encoded)) * max(1, len(encoded.continuations))

    def alignments(self, part: Part) -> ColumnAlignments:
        """Those of the prompt whose first part this is."""
        recordings = self.pairing.recordings(part.encoded)
        return [self._alignments(part, positions, slots, recordings) for positions, slots in self._chosen(part.encoded)]

    def of_part(self, columns: ColumnAlignments, part: Part) -> list[Alignment]:
        """What each column gives one of a prompt's passes."""
        length = self.session.net.n_positions(len(part.job.ids), part.job.steps)
        return [own[part.number % len(own)].within(length) if own else Alignment([], [], None) for own in columns]

    def states(self, columns: ColumnAlignments) -> Array:
        """Over (row, column): NaN where a prompt has no such cell, 0 where it changes nothing, and else 1."""
        by_column = np.array([np.nan if own is None else bool(own) for own in columns], np.float32)
        windows = self.windows.values()
        n_members = [min(site.shape[0] for site in window) if self.is_by_member else np.inf for window in windows]
        return np.where(np.arange(len(self.columns)) < np.array(n_members)[:, None], by_column, np.float32("nan"))

    def effects(self, encoded: Encoded, columns: ColumnAlignments, row: int, column: int) -> list[Effects]:
        """Those of one cell, for each pass or for all at once."""
        alignments = columns[0 if self.is_by_member else column] or []
        if self.queries:
            sites = tuple(site for group in self._groups[row] for site in group)
            return knocked_out(self.session.net, encoded, sites, self.queries, [own.positions for own in alignments])
        units = [Unit(group, (column,) if self.is_by_member else None) for group in self._groups[row]]
        return [alignment.effects(units) for alignment in alignments]

    def differing(self, alignment: Alignment, part: Part) -> Alignment:
        """Without the tokens that are just as in the source."""
        if not self.session.net.causal or self.session.user_hooks:
            return alignment
        return alignment.differing(part.encoded, part.job.effects.first_position(len(part.job.ids)))

    def _chosen(self, encoded: Encoded) -> list[tuple[Positions, Slots]]:
        """For each column, what its edit would name, and its slots."""
        net = self.session.net
        positions = self.pairing.positions
        if self.over and not isinstance(self.over, str):
            by_column = [Positions(name, positions.align, is_lenient=True) for name in self.over]
            return [(own, own.slots(net, encoded)) for own in by_column]
        slots = positions.slots(net, encoded)
        if self.is_by_member or self.over is None:
            return [(positions, slots)]
        slot_at = dict(slots)
        length = net.n_positions(len(encoded.ids))
        chosen = []
        for name in self.columns:
            tokens = encoded.spans.get(name, ()) if isinstance(name, str) else [name + length if name < 0 else name]
            chosen.append((Positions(name), [(at, slot_at[at]) for at in tokens if at in slot_at]))
        return chosen

    def _alignments(
        self, part: Part, positions: Positions, slots: Slots, recordings: Sequence[Recording | None]
    ) -> list[Alignment] | None:
        matched = set(Alignment.of(slots, recordings[0]).positions)
        slots = [(at, slot) for at, slot in slots if at in matched]
        if not slots:
            return None
        if self.session.net.causal:
            slots = [(at, slot) for at, slot in slots if at <= part.encoded.position]
        by_pass = self.pairing.alignments(part.encoded, slots, recordings, positions)
        alignments = [self.differing(own, part) for own in by_pass]
        return alignments if slots and any(own.positions for own in alignments) else []
