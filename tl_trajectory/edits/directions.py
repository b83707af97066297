"""Edits along directions of the stream: steering, projecting out, and noise."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import pad

from ..analysis.causal.steering import direction_at
from ..engine.jobs import Action, Patch
from ..errors import TrajectoryError, check_choice, check_number, is_integer, listing
from ..lenses.belonging import model_differences
from ..models.network import Network, tensor_bytes, tensors
from ..models.text.tokens import Encoded
from ..models.wiring.graph import working_dtype
from ..models.wiring.hooks import unwrapped
from ..prompts.hashing import prompt_rng
from ..results.schema import Layers, as_integers
from ..results.selection import require
from .arrays import as_numbers, in_order
from .base import Edit
from .features import Features
from .plain_hooks import Reach
from .plan import Plan, Scope, at_positions
from .positions import ANSWER, Position, Positions, Slots, as_position
from .units import Unit, footprint, sites_of

Stream = Literal["residual", "residual_pre", "attention", "mlp", "experts"] | Features


def _as_vectors(name: str, values: Tensor | ArrayLike, layers: tuple[int, ...]) -> Tensor:
    """A private copy, over (1 or layer, d)."""
    tensor = as_numbers(name, values)
    vectors = torch.atleast_2d(tensor)
    if not layers or vectors.ndim != 2 or len(vectors) not in (1, len(layers)):
        raise TrajectoryError(
            f"{name}= has shape {tuple(tensor.shape)} for {len(layers)} layer(s). Give one vector, or one each."
        )
    return vectors


def _by_layer(name: str, array: xr.DataArray) -> xr.DataArray:
    """A labelled array over (d) or (layer, d), with any labels of d ascending from 0."""
    array = array.squeeze([dim for dim in array.dims if dim != "layer" and array.sizes[dim] == 1])
    within = [dim for dim in array.dims if dim != "layer"]
    if len(within) != 1 or within == ["prompt"]:
        raise TrajectoryError(
            f"{name}= runs over ({listing(array.dims)}), but takes one vector, or one for each layer. "
            'Choose one with .sel(), or take their mean, as in .mean("prompt").'
        )
    (dim,) = within
    return in_order(name, array, dim).transpose(..., dim)


def _labels_of(name: str, array: xr.DataArray, layers: Sequence[int], n_layers: int | None) -> list[int]:
    """The array's label for each of these layers. Where the depth is not known, its last label stands for -1."""
    labels = array["layer"].values.tolist()
    depth = n_layers or 1 + max(filter(is_integer, labels), default=0)
    wanted = [layer if layer >= 0 or layer in labels else layer + depth for layer in layers]
    if any(labels.count(label) != 1 for label in wanted):
        raise TrajectoryError(
            f"layers={list(layers)} must name blocks at which {name}= has one vector, and its layers are "
            f"{listing(labels, 20)}. To use a vector in another block on purpose, give its numbers alone, as in "
            "vectors.sel(layer=…)."
        )
    return wanted


def require_own_direction(found: xr.Dataset, net: Network) -> None:
    """Refuse a result of `find_direction` that is of other weights."""
    if differing := model_differences(found.attrs, net):
        raise TrajectoryError(
            f"The direction was found {'; '.join(differing)}, so it does not belong to {net.name}. Find it again. "
            "To carry it over on purpose, give Steer its numbers: result.direction.sel(layer=…)."
        )


class _Directed(Edit):
    """Does the same, with one vector for each block, to every prompt."""

    layers: Layers
    position: Position
    component: Stream
    _is_sparse = False
    _found = None
    _labels: Sequence[int] = ()  # for each of the layers, if its vector was chosen by label

    def _settle(self, name: str) -> None:
        layers = as_integers("layers", self.layers)
        if isinstance(self.component, Features):
            layers = layers or (self.component.layer or 0,)
        else:
            check_choice("component", self.component, ("residual", "residual_pre", "attention", "mlp", "experts"))
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "position", as_position(self.position))
        values = getattr(self, name)
        n_layers = None
        if isinstance(values, xr.Dataset):
            found = require(values, "direction", kind="direction")
            check_choice("component", self.component, ["residual"])
            object.__setattr__(self, "_found", found)
            values = found["direction"] if "layer" in found.dims else found["direction"].expand_dims("layer")
            n_layers = found.attrs["n_layers"]
        elif isinstance(values, pd.DataFrame | pd.Series) and any(axis.name for axis in values.axes):
            values = xr.DataArray(values)
        if isinstance(values, xr.DataArray):
            values = _by_layer(name, values)
            if layers and "layer" in values.indexes:
                object.__setattr__(self, "_labels", _labels_of(name, values, layers, n_layers))
                values = values.sel(layer=self._labels)
        if self._found is not None:
            direction_at(self._found, self._labels)  # refuses one without length
        object.__setattr__(self, name, _as_vectors(name, values, layers))

    def _repr(self, vectors: Tensor, extra: str = "") -> str:
        shown = f"<{hashlib.sha256(tensor_bytes(vectors)).hexdigest()[:8]}, norm {vectors.norm(dim=-1).mean():.3g}>"
        place = f"position={self.position!r}, component={self.component!r}"
        return f"{type(self).__name__}({shown}, {self.layers}{extra}, {place})"

    def _reach(self) -> Reach:
        return Reach(self.position, generates=True)

    def _plan(self, scope: Scope, vectors: Tensor, action: Action) -> Plan:
        layers = as_integers("layers", self.layers)
        if self._found is not None:
            require_own_direction(self._found, scope.net)
        sites = [sites_of(scope, self.component, layer)[0] for layer in layers]
        if len(set(sites)) < len(sites):
            raise TrajectoryError(f"{self!r} names a block twice. Name each once.")
        for layer, label, site in zip(layers, self._labels, sites, strict=False):
            if label not in (layer, site.layer):
                raise TrajectoryError(
                    f"Layer {layer} of {scope.net.name} is {site.layer}, but the last vector of {self!r} is not that "
                    "of the last block. Count layers= from 0, as the labels do."
                )
        if self._is_sparse:
            vectors = pad(vectors, (0, max(0, sites[0].shape[0] - vectors.shape[1])))
        if vectors.shape[1:] != sites[0].shape:
            raise TrajectoryError(
                f"{self!r} has {vectors.shape[1]} numbers, but {self.component!r} of {scope.net.name} has "
                f"{sites[0].shape[0]}."
            )
        order = sorted(range(len(sites)), key=lambda index: sites[index].layer)
        unit = Unit(tuple(sites[index] for index in order))
        values = vectors.expand(len(sites), -1)[order, None].to(working_dtype(scope.net))

        def patch(encoded: Encoded, slots: Slots) -> Patch:
            return unit.patch([at for at, _ in slots], values, action, key=action)

        return at_positions(scope, Positions(self.position), patch) + footprint(self, [unit])


@dataclass(frozen=True, repr=False, eq=False)
class Steer(_Directed):
    """Add ``scale · vector`` to the output of some blocks.

    Its `hooks` also act on each token that ``model.generate`` adds.

    Attributes:
        vector: One of the stream's width, one for each of `layers`, or the result of `find_direction`. In an array
            with labels, each block gets the vector of its own `layer`.
        position: See `Ablate`.
        component: In place of a block's output, its input or what a branch writes. Or `Features` or
            ``"experts"``, over which the vector then runs. A dictionary such as ``{7: 4.0}`` raises single features,
            or the weights of single experts, which then run even if the router did not choose them.

    Example:
        >>> states = tlt.trace(model, prompts[:2], keep="residual").residual.sel(layer=1)
        >>> steered = tlt.trace(model, prompts, edits=tlt.Steer(states[0] - states[1], [1], scale=2.0))
    """

    vector: Tensor | ArrayLike | xr.Dataset | Mapping[int, float]
    layers: Layers = ()
    scale: float = 1.0
    _: KW_ONLY
    position: Position = "decision"
    component: Stream = "residual"

    def __post_init__(self) -> None:
        check_number("scale", self.scale)
        if isinstance(self.vector, Mapping) and not isinstance(self.vector, xr.Dataset):
            is_numbered = isinstance(self.component, Features) or self.component == "experts"
            if not is_numbered or min(as_integers("vector", list(self.vector)), default=-1) < 0:
                raise TrajectoryError(
                    "A dictionary as vector= raises features or experts by their numbers. Pass component= too."
                )
            object.__setattr__(self, "vector", [self.vector.get(number, 0) for number in range(max(self.vector) + 1)])
            object.__setattr__(self, "_is_sparse", True)
        self._settle("vector")

    def __repr__(self) -> str:
        return self._repr(torch.as_tensor(self.vector), f", scale={float(self.scale)}")

    def _resolve(self, scope: Scope) -> Plan:
        return self._plan(scope, float(self.scale) * torch.as_tensor(self.vector), "add")


@dataclass(frozen=True, repr=False, eq=False)
class ProjectOut(_Directed):
    """Remove from the output of some blocks its part along a direction, whose length does not matter.

    See `Steer` for the arguments.

    Example:
        >>> states = tlt.trace(model, prompts[:2], keep="residual").residual.sel(layer=1)
        >>> erased = tlt.trace(model, prompts, edits=tlt.ProjectOut(states[0] - states[1], [1, 2], position="all"))
    """

    direction: Tensor | ArrayLike | xr.Dataset
    layers: Layers
    _: KW_ONLY
    position: Position = "decision"
    component: Stream = "residual"

    def __post_init__(self) -> None:
        self._settle("direction")
        if not torch.as_tensor(self.direction).any(-1).all():
            raise TrajectoryError("direction= is zero, so it points nowhere.")

    def __repr__(self) -> str:
        return self._repr(torch.as_tensor(self.direction))

    def _resolve(self, scope: Scope) -> Plan:
        directions = torch.as_tensor(self.direction)
        return self._plan(scope, directions / directions.norm(dim=-1, keepdim=True), "project_out")


@dataclass(frozen=True, repr=False)
class Noise(Edit):
    """Add Gaussian noise to the token embeddings of a span, as causal tracing does.

    The noise depends only on `seed` and on the prompt's id, so it is the same in every pass and every row of a prompt.
    `patch_sweep` averages several seeds.

    Attributes:
        span: A span's name.
        scale: In standard deviations of the entries of the model's embeddings.
        position: In place of a span, any position of `Ablate`.

    Example:
        >>> noisy = tlt.trace(model, prompts, edits=tlt.Noise("question"))
    """

    span: str | None = None
    scale: float = 3.0
    _: KW_ONLY
    seed: int = 0
    position: Position | None = None

    def __post_init__(self) -> None:
        check_number("scale", self.scale)
        if not (is_integer(self.seed) and self.seed >= 0):
            raise TrajectoryError(f"seed={self.seed!r} must be a whole number of at least 0.")
        if (self.span is None) == (self.position is None):
            raise TrajectoryError("Noise takes either a span or position=.")
        if self.position is not None:
            object.__setattr__(self, "position", as_position(self.position))

    @property
    def _position(self) -> Position:
        return as_position(self.span if self.position is None else self.position)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Noise({self._position!r}, scale={float(self.scale)}, seed={self.seed})"

    def _redrawn(self, draw: int) -> Self:
        return replace(self, seed=self.seed + draw)

    def _resolve(self, scope: Scope) -> Plan:
        net = scope.net
        if net.single_step:
            raise TrajectoryError('The prompt is embedded by the encoder. To add noise there, pass stack="encoder".')
        unit = Unit((scope.wiring.sites.at("embedding", 0),))
        deviation = float(self.scale) * _embedding_deviation(net)

        def patch(encoded: Encoded, slots: Slots) -> Patch:
            rng = prompt_rng(self.seed, encoded.prompt.origin)
            drawn = rng.standard_normal((len(slots), *unit.sites[0].shape), np.float32)
            # The text draws first, so that its noise does not depend on the answer that is fed.
            is_answer = [isinstance(slot, tuple) and slot[0] == ANSWER for _, slot in slots]
            noise = deviation * drawn[np.argsort(np.argsort(is_answer, stable=True))]
            return unit.patch([at for at, _ in slots], torch.from_numpy(noise[None]), "add")

        return at_positions(scope, Positions(self._position), patch) + footprint(self, [unit])


def _embedding_deviation(net: Network) -> float:
    module = net.model.original_model.get_input_embeddings() if net.is_bridge else net.model.embed
    (table,) = tensors(unwrapped(module), "weight" if net.is_bridge else "W_E")
    return float(table.float().std()) * float(getattr(unwrapped(module), "embed_scale", 1.0))
