"""`along=`: the directions to whose span an overwrite is confined."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, cast, runtime_checkable

import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor

from ..analysis.causal.steering import direction_at
from ..engine.jobs import Subspace
from ..errors import TrajectoryError
from ..models.network import short_hash
from ..models.wiring.graph import working_dtype
from ..models.wiring.sites import Site
from ..prompts.hashing import digest
from ..results.schema import as_integers
from ..results.selection import require
from .arrays import as_numbers, in_order, labels_along
from .directions import require_own_direction
from .plan import Scope
from .units import WITHIN_ATTENTION

DEPENDENT = 1e-5  # a unit direction that lies this near the span of the others adds nothing to it


@runtime_checkable
class Trained(Protocol):
    """What TransformerLens's `fit_das` returns."""

    @property
    def hook_name(self) -> str: ...

    @property
    def basis(self) -> Tensor: ...


Directions = Tensor | ArrayLike | xr.Dataset | Trained | Mapping[int, Tensor | ArrayLike | Trained]


class _Spanning(NamedTuple):
    """Directions over (k, width), and the layer and hook point to which they are bound, if any."""

    directions: Tensor
    layer: int | None
    hook_name: str | None

    def serves(self, scope: Scope, site: Site) -> bool:
        net = scope.net
        if self.layer not in (None, site.layer, site.layer - net.n_layers):
            return False
        if self.hook_name is None:
            return True
        trained = scope.wiring.sites.named(self.hook_name, net.points, net.prefix)
        are_streams = {trained.component, site.component} <= {"input", "output"}
        return (are_streams or trained.component == site.component) and trained.first_block == site.first_block


@dataclass(frozen=True, repr=False)
class Along:
    """Any argument that gives directions, read."""

    name: str
    spanning: Sequence[_Spanning] = field(compare=False)
    found: xr.Dataset | None = field(compare=False)

    @classmethod
    def of(cls, along: "Directions | Along | None") -> "Along | None":
        """None for the whole space."""
        if along is None or isinstance(along, Along):
            return along
        found = None
        if isinstance(along, xr.Dataset):
            found = require(along, "direction", kind="direction")
            along = found["direction"] if "layer" in found.dims else found["direction"].expand_dims("layer")
        if isinstance(along, xr.DataArray) and "layer" in along.dims:
            layers = as_integers("along", labels_along("along", along, "layer"))  # type: ignore[arg-type]
            along = {layer: along.sel(layer=layer) for layer in layers}
        if isinstance(along, Mapping):
            spanning = list(map(_spanning, along.values(), as_integers("along", cast(list[int], list(along)))))
        else:
            spanning = [_spanning(along, None)]
        return cls(
            digest([(short_hash(own.directions), own.layer, own.hook_name) for own in spanning]), spanning, found
        )

    def __repr__(self) -> str:
        return f"<directions {self.name}>"

    def serves(self, scope: Scope, sites: Iterable[Site]) -> bool:
        """Whether it has directions for all of these."""
        return all(any(own.serves(scope, site) for own in self.spanning) for site in sites)

    def at(self, scope: Scope, sites: Sequence[Site]) -> Subspace:
        """The span at each of these sites."""
        if self.found is not None:
            require_own_direction(self.found, scope.net)
            direction_at(self.found, [site.layer for site in sites])
            if sites[0].component != "output":
                raise TrajectoryError('find_direction gives directions of the component "residual". Use that.')
        return Subspace({site: self._basis(scope, site) for site in sites})

    def _basis(self, scope: Scope, site: Site) -> Tensor:
        serving = [own.directions for own in self.spanning if own.serves(scope, site)]
        if len(serving) != 1:
            places = [own.hook_name or own.layer for own in self.spanning]
            raise TrajectoryError(
                f"along= needs one set of directions for block {site.layer} of this component, but has those of "
                f"{places}. To use some elsewhere on purpose, give their numbers alone, as in result.basis.T."
            )
        (directions,) = serving
        if directions.shape[1:] != site.shape:
            raise TrajectoryError(
                f"along= has the shape {tuple(directions.shape)}, but {scope.net.name} needs (k, {site.shape[0]}) "
                "there, with one direction a row."
            )
        lengths = directions.norm(dim=1, keepdim=True)
        if not lengths.all():
            raise TrajectoryError(f"along= holds a direction that is zero in block {site.layer}. Leave it out.")
        _, sizes, basis = torch.linalg.svd(directions / lengths, full_matrices=False)
        orthonormal: Tensor = basis[sizes > DEPENDENT].to(working_dtype(scope.net))
        return orthonormal.to(scope.net.device)


def _spanning(values: object, layer: int | None) -> _Spanning:
    if isinstance(values, Trained):
        return _Spanning(as_numbers("along", values.basis).T, layer, values.hook_name)
    if isinstance(values, xr.DataArray) and values.dims:
        within = "hidden" if "hidden" in values.dims else values.dims[-1]
        values = in_order("along", values, within).transpose(..., within)
    elif isinstance(values, list | tuple):
        values = [as_numbers("along", row).numpy() if isinstance(row, Tensor) else row for row in values]
    directions = torch.atleast_2d(as_numbers("along", values))
    if not directions.numel():
        raise TrajectoryError("along= holds no direction, so nothing would change. Give at least one.")
    return _Spanning(directions, layer, None)


def require_whole(along: object, component: object, is_by_member: bool) -> None:
    """Refuse directions for anything but one whole vector."""
    if along is not None and (is_by_member or component in (*WITHIN_ATTENTION, "experts", "knockout")):
        raise TrajectoryError(
            "along= takes directions of the whole stream, or of the whole output of a branch or dictionary. Leave it "
            "out for single heads, neurons or features, for experts, and within attention."
        )
