"""What is read in a pass, and the form in which it is handed over."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..errors import TrajectoryError
from ..models.wiring.hooks import Tap
from ..models.wiring.sites import OTHER, OVER_KEYS, Site
from ..results.schema import Array
from .jobs import Call, Effects

LAST = "last output"  # every pass reads its last block's output under this name


class OnDevice:
    """Tensors that are copied to each device once, however many layers use them."""

    def __init__(self, *tensors: Array | Tensor) -> None:
        self.source = [torch.as_tensor(tensor) for tensor in tensors]
        self.copies: dict[torch.device, list[Tensor]] = {}

    def like(self, activation: Tensor) -> list[Tensor]:
        """The tensors, beside this activation."""
        if activation.device not in self.copies:
            self.copies[activation.device] = [tensor.to(activation.device) for tensor in self.source]
        return self.copies[activation.device]

    def pick(self, values: Tensor) -> Tensor:
        """The entries that these tensors index, along the first axes."""
        return values[tuple(self.like(values))]


def by_position(activation: Tensor, site: Site) -> Tensor:
    """A view of an activation that begins with (row, position)."""
    return activation.transpose(1, 2) if site.component in OVER_KEYS else activation


def with_keys(values: Tensor, n_keys: int) -> Tensor:
    """Values whose last axis is cut or padded to so many keys. A pattern has as many as its pass has tokens."""
    return values if values.shape[-1] == n_keys else pad(values, (0, n_keys - values.shape[-1]))


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Values over (site, position, ...), joined along their positions."""
    n_keys = max(part.shape[-1] for part in parts)
    return torch.cat([with_keys(part, n_keys).to(parts[0].device) for part in parts], 1)


@dataclass(frozen=True)
class Read:
    """Sites to read, at most one in a block.

    Attributes:
        before_edits: Read what arrives there, and not what leaves.
        whole_row: For each position that is read, give all the positions of its row.
        stays: Leave what is read on its block's device. Else it is gathered on the first.
    """

    sites: Sequence[Site]
    before_edits: bool = False
    whole_row: bool = False
    stays: bool = False


@dataclass
class Captured:
    """The activations of one batch, at its distinct reads.

    Attributes:
        members: The indices of the batch's jobs, or of its variants.
        places: For each member, which of the distinct reads its own are.
        values: By name and layer, over (read, ...). Skipped blocks have none from their inside.
        watched: Whole activations by which the pass can be differentiated. `pick` takes the reads from one.
        uncalled: The labels of the user's functions that have not run.
    """

    members: list[int]
    places: list[Array]
    skipped: frozenset[int] = frozenset()
    pick: Callable[[Tensor], Tensor] = torch.as_tensor
    values: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    watched: dict[Site, Tensor] = field(default_factory=dict)
    uncalled: set[str] = field(default_factory=set)

    def stack(self, name: str) -> Tensor:
        """What was read under a name, over (read, layer, ...)."""
        by_layer = [values for _, values in sorted(self.values[name].items())]
        return torch.stack([values.to(by_layer[0].device) for values in by_layer], 1)

    def first_places(self) -> Array:
        return np.array([places[0] for places in self.places])


@dataclass(frozen=True)
class Reading:
    """What to read, by name, and who gets each batch of it.

    If memory runs out, also within `consume`, a batch is run again in halves. So it may get a member twice.

    Attributes:
        watched: Unless it is None, variants run with gradients, which can be taken at these sites.
    """

    reads: Mapping[str, Read]
    consume: Callable[[Captured], None]
    watched: Sequence[Site] | None = None

    @property
    def sites(self) -> list[Site]:
        return [site for read in self.reads.values() for site in read.sites]

    def __add__(self, other: "Reading") -> "Reading":
        def consume(captured: Captured) -> None:
            self.consume(captured)
            other.consume(captured)

        return Reading({**self.reads, **other.reads}, consume)


NOTHING: Reading = Reading({}, lambda captured: None)


class ReadPlaces:
    """The distinct rows and columns at which a batch is read. `index` picks them from an activation."""

    def __init__(self, rows: Sequence[Array], columns: Sequence[Array]) -> None:
        pairs = np.stack([np.concatenate(rows), np.concatenate(columns)], 1)
        distinct, inverse = np.unique(pairs, axis=0, return_inverse=True)
        self.rows, self.columns = distinct.T
        self.places = np.split(inverse.ravel(), np.cumsum([len(of_member) for of_member in rows])[:-1])
        self.index = OnDevice(self.rows, self.columns)


def reading_taps(reads: Mapping[str, Read], cells: ReadPlaces, into: Captured, ids: Tensor) -> list[Tap]:
    """The hooks that fill `into`, for a batch whose traced stack is fed `ids`."""

    def keep(name: str, read: Read, site: Site, activation: Tensor, hook: object) -> None:
        if site.component == OTHER and getattr(activation, "shape", ())[:2] != ids.shape:
            raise TrajectoryError(f"{site.point} does not run over the traced positions. Read it with a Hook.")
        view = by_position(activation, site)
        values = view[cells.index.like(view)[0]] if read.whole_row else cells.index.pick(view)
        values = values if site.scale == 1 else values * site.scale
        into.values[name][site.layer] = values if read.stays else values.to(ids.device)

    taps = []
    for name, read in reads.items():
        into.values[name] = {}
        for site in _running(read.sites, into.skipped):
            taps.append(Tap(site.point, partial(keep, name, read, site), read.before_edits))
    return taps


def watching_taps(sites: Iterable[Site], into: Captured) -> list[Tap]:
    """The hooks that fill `into.watched`."""

    def watch(site: Site, activation: Tensor, hook: object) -> Tensor:
        own = activation.view_as(activation) if activation.requires_grad else activation.detach().requires_grad_()
        into.watched[site] = own
        return own.clone()  # the model may work on it in place

    return [Tap(site.point, partial(watch, site)) for site in sites]


def require_fired(reads: Mapping[str, Read], captured: Captured) -> None:
    """Refuse a site that the pass never reached."""
    for name, read in reads.items():
        for site in _running(read.sites, captured.skipped):
            if site.layer not in captured.values[name]:
                raise TrajectoryError(
                    f"{site.point} never fired. It lies after the last block, or this model does not use it."
                )


def require_called(captured: Captured, all_effects: Iterable[Effects]) -> None:
    """Refuse a function among these effects that the pass never reached."""
    for effects in all_effects if captured.uncalled else ():
        for patch in effects.patches:
            if isinstance(patch.action, Call) and patch.action.label in captured.uncalled:
                raise TrajectoryError(
                    f"{patch.action.label} never fired. Its point lies after the last block, or this model does not "
                    "use it."
                )


def _running(sites: Iterable[Site], skipped: frozenset[int]) -> list[Site]:
    return [site for site in sites if site.layer not in skipped or site.actual in ("input", "output", "embedding")]
