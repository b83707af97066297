"""What an edit or a cell writes: zeros, the mean of some references, a source prompt's activations, or an array.

`source_of` reads every argument that gives one.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeGuard

import numpy as np
import pandas as pd
import xarray as xr
from torch import Tensor, nn

from ..errors import TrajectoryError, is_integer, listing
from ..models.loading.load_model import ModelOrName
from ..models.loading.origins import origin_of
from ..models.network import Network, short_hash
from ..models.wiring.sites import Site
from ..prompts.collection import Prompts, as_prompts
from ..prompts.hashing import digest
from ..prompts.pairing import paired_source
from ..prompts.prompt import Prompt, prompt_hash
from ..results.schema import Array, as_integers
from ..results.setups import READ_AT
from .arrays import as_numbers, in_order, labels_along
from .positions import Position, as_position

Sources = Prompts | Mapping[str, Prompt | str]
NAMED = ("zeros", "mean", "paired")
# A text of this form is more likely a slip, such as "zero" or a file's name, than a prompt.
WORD = re.compile(r"\s*[\w./~-]+\s*", re.ASCII)
# Among other texts a single word is ordinary, unless it is nearly a name.
NEARLY_NAMED = re.compile(r"\s*(zero(e?s)?|means?|paired)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """Activations from another layer, position or model, for `Substitute` and `patch_sweep`.

    The same component is read there, and written at the edit's own layers and positions. Whatever is left out is the
    target's own.

    Attributes:
        prompts: Source prompts, ``"paired"`` or ``"mean"``, as for `Substitute`. By default each prompt itself.
        model: Another model, or its name, which `workers` need. It runs the target's tokens, so it must have the same
            width and tokens, and without `layer` the same depth.
        layer: The one block that is read.
        position: See `Ablate`. One token is written at every patched token. Several go to as many, in order.

    Example:
        >>> back_patched = tlt.trace(model, prompts, edits=tlt.Substitute("residual", [0], tlt.Source(layer=2)))
    """

    prompts: Sources | SourceRule | None = None
    _: KW_ONLY
    model: ModelOrName | None = None
    layer: int | None = None
    position: Position | None = None

    def __post_init__(self) -> None:
        if self.prompts is not None:
            rule = source_of(self.prompts, None, argument="prompts")
            if rule == Zeros():
                raise TrajectoryError('Zeros are the same everywhere. Pass "zeros" without Source.')
            if not is_word(self.prompts):
                object.__setattr__(self, "prompts", rule)
        if not (self.layer is None or is_integer(self.layer)):
            raise TrajectoryError(f"layer={self.layer!r} must be the one block that is read, such as 8.")
        if self.position is not None:
            object.__setattr__(self, "position", as_position(self.position))
        if isinstance(self.model, str | Path):
            object.__setattr__(
                self, "model", str(Path(self.model).resolve() if Path(self.model).exists() else self.model)
            )
        elif self.model is not None:
            Network(self.model)  # which refuses anything else

    def __getstate__(self) -> object:
        if isinstance(self.model, nn.Module):
            raise TrajectoryError("A loaded source model cannot be sent to workers. Give Source its name or folder.")
        return vars(self)

    def __repr__(self) -> str:
        name = origin_of(self.model).name if isinstance(self.model, nn.Module) else self.model
        given = {
            "prompts": self.prompts and str(self.prompts),
            "model": name,
            "layer": self.layer,
            "position": self.position,
        }
        return f"Source({', '.join(f'{key}={value!r}' for key, value in given.items() if value is not None)})"


HERE = Source()


@dataclass(frozen=True)
class SourceRule:
    """Says for each prompt whose activations it gets, and in `place` where those are read."""

    place: Source = field(default=HERE, kw_only=True)

    def _placed(self, whose: str) -> str:
        return whose if self.place == HERE else f"{whose}{READ_AT}{self.place}"

    def of(self, prompts: Sequence[Prompt]) -> dict[str | None, Sequence[Prompt]]:
        """By each prompt's id, the prompts whose mean is written; by default none."""
        return {prompt.id: () for prompt in prompts}

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same whichever prompts are run."""
        return True

    @property
    def has_gap(self) -> bool:
        """Whether each prompt's source is a pass of its own, whose metric can be set against the prompt's."""
        return False


@dataclass(frozen=True)
class Zeros(SourceRule):
    """Nobody's activations."""

    def __str__(self) -> str:
        return "zeros"


@dataclass(frozen=True)
class Mean(SourceRule):
    """The mean of these references for every prompt; without any, that of the prompts themselves."""

    references: tuple[Prompt, ...] = ()

    def of(self, prompts: Sequence[Prompt]) -> dict[str | None, Sequence[Prompt]]:
        return dict.fromkeys((prompt.id for prompt in prompts), self.references or tuple(prompts))

    @property
    def is_fixed(self) -> bool:
        return bool(self.references)

    def __str__(self) -> str:
        return self._placed(f"mean of {described(self.references) if self.references else 'the prompts'}")


@dataclass(frozen=True)
class Prompted(SourceRule):
    """One source for all prompts, one for each in order, one for each id, or (None) each one's paired text."""

    given: Prompt | tuple[Prompt, ...] | Mapping[str, Prompt] | None = field(hash=False)

    def of(self, prompts: Sequence[Prompt]) -> dict[str | None, Sequence[Prompt]]:
        given = tuple(map(paired_source, prompts)) if self.given is None else self.given
        ids = [prompt.id for prompt in prompts]
        if isinstance(given, Prompt):
            return dict.fromkeys(ids, (given,))
        if isinstance(given, Mapping):
            if missing := [id for id in ids if id not in given]:
                raise TrajectoryError(f"There is no source for {listing(missing)}. Map every prompt's id to one.")
            return {id: (given[str(id)],) for id in ids}
        if len(given) != len(ids):
            raise TrajectoryError(f"There are {len(given)} sources for {len(ids)} prompts. Give one, or one each.")
        return {id: (source,) for id, source in zip(ids, given, strict=True)}

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.given, Prompt)

    @property
    def has_gap(self) -> bool:
        return True

    def __str__(self) -> str:
        if isinstance(self.given, Mapping):
            return self._placed(described(list(self.given.values()), list(self.given)))
        if self.given is None:
            return self._placed("'paired'")
        return self._placed(described([self.given] if isinstance(self.given, Prompt) else self.given))


@dataclass(frozen=True)
class Own(Prompted):
    """Each prompt itself, without any edit."""

    given: None = None

    def of(self, prompts: Sequence[Prompt]) -> dict[str | None, Sequence[Prompt]]:
        return {prompt.id: (prompt,) for prompt in prompts}

    @property
    def has_gap(self) -> bool:
        return self.place == HERE or self.place.model is not None

    def __str__(self) -> str:
        return self._placed("each prompt itself")


@dataclass(frozen=True)
class Given(SourceRule):
    """The user's numbers, over (prompt, layer, ...). A dimension without labels has one entry, which serves all."""

    name: str
    values: Tensor = field(compare=False)
    ids: Sequence[object] | None = field(compare=False)
    layers: Sequence[int] | None = field(compare=False)

    @classmethod
    def of_array(cls, argument: str, array: Tensor | Array | xr.DataArray) -> Given:
        """Read an argument."""
        labels = {}
        if isinstance(array, xr.DataArray):
            labels = {dim: labels_along(argument, array, dim) for dim in ("prompt", "layer") if dim in array.dims}
            for dim in [dim for dim in array.dims if dim not in labels]:
                array = array.squeeze(dim) if array.sizes[dim] == 1 else in_order(argument, array, dim)
            array = array.transpose(*labels, "head", ..., missing_dims="ignore")
        values = as_numbers(argument, array)
        for axis, dim in enumerate(("prompt", "layer")):
            values = values if dim in labels else values.unsqueeze(axis)
        layers = as_integers("layer", labels["layer"]) if "layer" in labels else None  # type: ignore[arg-type]
        return cls(digest(short_hash(values), labels), values, labels.get("prompt"), layers)

    @cached_property
    def _rows(self) -> dict[object, int]:
        return {id: row for row, id in enumerate(self.ids or ())}

    def row_of(self, prompt: Prompt) -> int:
        """Which of the values a prompt gets."""
        row = 0 if self.ids is None else self._rows.get(prompt.id, self._rows.get(prompt.origin))
        if row is None:
            raise TrajectoryError(
                f"The source's array has no values for {prompt.name}. Label them with every prompt's id, or choose "
                'one for all, as in .sel(prompt=…) or .mean("prompt").'
            )
        return row

    def at(self, sites: Sequence[Site], n_layers: int) -> Tensor:
        """Its values for sites of one shape, over (prompt, site, 1, ...)."""
        shape = self.values.shape[2:]
        if [size for size in shape if size != 1] != [size for size in sites[0].shape if size != 1]:
            raise TrajectoryError(
                f"The source has the shape {tuple(shape)}, but one token of this component has {sites[0].shape}, "
                'with all of its heads or neurons. For several, label an xarray.DataArray by "layer" or "prompt".'
            )
        layers = [layer + n_layers * (layer < 0) for layer in self.layers or ()]
        if self.layers is not None and (missing := [site.layer for site in sites if layers.count(site.layer) != 1]):
            raise TrajectoryError(
                f"The source's array needs one entry for layer {listing(missing)}, and its layers are "
                f"{listing(self.layers, 20)}. To write one in another block on purpose, choose it with .sel(layer=…)."
            )
        chosen = self.values[:, [layers.index(site.layer) for site in sites]] if layers else self.values
        return chosen.reshape(*chosen.shape[:2], 1, *sites[0].shape).expand(-1, len(sites), -1, *sites[0].shape)

    @property
    def is_fixed(self) -> bool:
        return self.ids is None

    def __str__(self) -> str:
        return f"array <{self.name} of the shape {tuple(self.values.squeeze((0, 1)).shape)}>"


AnySource = Sources | Source | Tensor | Array | xr.DataArray


def _is_array(sources: object) -> TypeGuard[Tensor | Array | xr.DataArray]:
    return isinstance(sources, Tensor) or (
        isinstance(sources, np.ndarray | xr.DataArray) and sources.dtype.kind in "fiu"
    )


def source_of(
    sources: AnySource | SourceRule,
    reference: Prompts | None,
    prompts: Sequence[Prompt] = (),
    argument: str = "sources",
    anywhere: bool = False,
) -> SourceRule:
    """Read any argument that gives a source. Only `anywhere` may that be a `Source` from elsewhere, or an array."""
    if isinstance(sources, Source) and (anywhere or replace(sources, prompts=None) == HERE):
        rule = source_of(Own() if sources.prompts is None else sources.prompts, reference, prompts, argument)
        return replace(rule, place=replace(sources, prompts=None))
    if anywhere and _is_array(sources):
        sources = Given.of_array(argument, sources)
    if isinstance(sources, Source | xr.Dataset) or _is_array(sources):
        raise _takes_no(argument, sources)
    if isinstance(sources, SourceRule) and reference is None:
        return sources
    word = sources if is_word(sources) else None
    if word not in (*NAMED, None):
        raise TrajectoryError(
            f"{argument}={word!r} is not known. Use one of {listing(map(repr, NAMED))}. "
            f"For a source with that text, pass tlt.Prompt({word!r})."
        )
    if word == "mean":
        return Mean(tuple(prompts if reference is None else as_prompts(require_prompts("reference", reference))))
    if reference is not None:
        raise TrajectoryError(f'reference= is for {argument}="mean".')
    if word == "zeros":
        return Zeros()
    if word == "paired":
        return Prompted(tuple(map(paired_source, prompts)) or None)
    if isinstance(sources, pd.Series) and sources.index.inferred_type == "string":
        if sources.index.has_duplicates:
            raise TrajectoryError(f"The labels of {argument}= are the prompts' ids, but some repeat. Give each once.")
        sources = sources.to_dict()
    if isinstance(sources, Mapping):
        return Prompted({str(id): _one_source(source) for id, source in sources.items()})
    if isinstance(sources, Prompt | str):
        return Prompted(_one_source(sources))
    if hasattr(sources, "columns"):  # listing a table would give the names of its columns
        raise TrajectoryError("A table is no source. Use read_prompts on it, or pass one of its columns.")
    if not isinstance(sources, Iterable) or not (listed := tuple(map(_one_source, sources))):
        raise TrajectoryError(
            f"There is no source in {sources!r}. Give one prompt, one for each, or one of {listing(map(repr, NAMED))}."
        )
    return Prompted(listed)


def _takes_no(argument: str, source: object) -> TrajectoryError:
    return TrajectoryError(
        f"{argument}= takes no {type(source).__name__} here, so give prompts. Only Substitute and patch_sweep write a "
        "Source from elsewhere, or an array such as run.residual, as their source."
    )


def is_word(source: object) -> bool:
    """Whether an argument is read as the name of a source, and not as a prompt's text."""
    return isinstance(source, str) and WORD.fullmatch(source) is not None


def require_prompts(argument: str, prompts: Prompts) -> Prompts:
    """An argument that takes only prompts, where the name of a source would be taken for a text."""
    if isinstance(prompts, Source) or _is_array(prompts):
        raise _takes_no(argument, prompts)
    if is_word(prompts):
        raise TrajectoryError(
            f"{argument}= takes prompts here, and no name such as {prompts!r}. "
            f"For a prompt with that text, pass tlt.Prompt({prompts!r})."
        )
    return prompts


def _one_source(source: Prompts) -> Prompt:
    if isinstance(source, str) and NEARLY_NAMED.fullmatch(source):
        raise TrajectoryError(
            f"{source!r} stands among the texts of sources. Give one of {listing(map(repr, NAMED))} alone, for all "
            f"prompts. For a source with that text, pass tlt.Prompt({source!r})."
        )
    first, *others = as_prompts(source)
    if others:
        raise TrajectoryError('Each target takes one source, not several. For their mean, pass "mean" and reference=.')
    return first


def described(prompts: Sequence[Prompt], *more: object) -> str:
    """Some prompts, in a few characters that change when they do."""
    return f"<{len(prompts)} prompt(s) {digest([*map(prompt_hash, prompts)], *more)}>"
