"""What a result holds, and the checks that an analysis makes before it reads one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from ..errors import TrajectoryError, is_integer, listing, refuse_mapping, warn
from ..prompts.prompt import Prompt, input_hash, prompt_hash
from .record import Record
from .variables import RESERVED

FORMAT_VERSION = 3

Array = NDArray[Any]
# Variables by name, each as (dimensions, values). The first dimension is `prompt`.
Variables = dict[str, tuple[tuple[str, ...], Array]]
Result = xr.Dataset | xr.DataArray
Layers = int | Iterable[int]

NOTICEABLE = 1e-3  # noise, in logits, from which it is measured on the prompts themselves and reported
SETUP = "setup_hash"
INPUT = "input_hash"
# An open answer competes with the best other token.
OPEN_OPTIONS = ("answer", "other")


def objects(values: Iterable[object]) -> Array:
    """A 1-D object array, so that one long string does not widen all the others."""
    return np.fromiter(values, dtype=object)


def variable(dims: tuple[str, ...], values: Array) -> xr.Variable:
    """Wrap values as they are; left to itself, xarray turns None among strings into NaN."""
    return xr.Variable(dims, values, fastpath=True)


def over(dims: tuple[str, ...], /, **arrays: Array) -> Variables:
    """Variables that have the same dimensions."""
    return {name: (dims, values) for name, values in arrays.items()}


def with_variables(result: xr.Dataset, variables: Variables) -> xr.Dataset:
    return result.assign({name: variable(dims, values) for name, (dims, values) in variables.items()})


def resolve_layers(layers: Layers, n_layers: int) -> tuple[int, ...]:
    """Sorted, distinct layers from 0; negative ones count from the end."""
    indices = as_integers("layers", layers)
    if outside := [layer for layer in indices if not -n_layers <= layer < n_layers]:
        raise TrajectoryError(f"Layer {listing(outside)} is out of range: the model has layers 0 to {n_layers - 1}.")
    return tuple(sorted({layer % n_layers for layer in indices}))


def as_integers(name: str, values: Layers) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    refuse_mapping(name, values, "one integer or a list of them")
    listed = tuple(values) if isinstance(values, Iterable) else (values,)
    if not all(map(is_integer, listed)):
        raise TrajectoryError(f"{name}={values!r} must be integers, such as range(16, 20).")
    return tuple(map(int, listed))


def prompt_chunks(values: xr.DataArray, size: int = 1 << 22) -> Iterator[tuple[slice, Array]]:
    """Read a variable a few prompts, about `size` numbers, at a time."""
    n = values.sizes["prompt"]
    step = max(1, size * n // max(values.size, 1))
    for start in range(0, n, step):
        rows = slice(start, min(start + step, n))
        yield rows, values.variable.isel(prompt=rows).values


def metadata_name(name: str, taken: Iterable[str], reserved: frozenset[str] = RESERVED) -> str:
    """The variable that holds a metadata field."""
    stored = name
    taken = set(taken)
    while stored in reserved or (stored != name and stored in taken):
        stored = f"meta_{stored}"
    if stored != name:
        warn(f"The metadata field {name!r} has the name of a result variable, so it is stored as {stored!r}.")
    return stored


def column(values: Sequence[Any]) -> Array:
    """Values of one numeric type as a typed array; all others as objects, unchanged."""
    plain = [value.item() if isinstance(value, np.generic) else value for value in values]
    kinds = {type(value) for value in plain}
    if kinds in ({bool}, {float}) or (kinds == {int} and all(abs(value) < 2**63 for value in plain)):
        return np.array(plain)
    return objects(plain)


def labels_of(prompt: Prompt) -> Sequence[str]:
    """A prompt's entries of the dimension `option`."""
    return OPEN_OPTIONS if prompt.answer_kind == "open" else prompt.options


def answer_place(prompt: Prompt) -> int:
    """The answer's place among the prompt's own options; -1 where there is none."""
    if prompt.answer is None:
        return -1
    return prompt.options.index(prompt.answer) if prompt.options else 0


def by_label(values: Array, rank: Array, absent: object = np.nan) -> Array:
    """Values over (prompt, ..., option) in each prompt's own order, laid out along a result's `option` dimension."""
    index = np.expand_dims(rank, tuple(range(1, values.ndim - 1))).astype(int)
    return np.where(index >= 0, np.take_along_axis(values, index.clip(0), -1), absent)  # type: ignore[call-overload]


def prompt_frame(prompts: Sequence[Prompt], attrs: Mapping[str, Any], reserved: frozenset[str]) -> xr.Dataset:
    """The part of a result that is known before the model runs."""
    variables: Variables = {
        "text": (("prompt",), objects(prompt.text for prompt in prompts)),
        "answer": (("prompt",), objects(prompt.answer or "" for prompt in prompts)),
        "prompt_hash": (("prompt",), objects(map(prompt_hash, prompts))),
        INPUT: (("prompt",), objects(map(input_hash, prompts))),
    }
    metas = [prompt.meta for prompt in prompts]
    if any(prompt.paired_with for prompt in prompts):
        pair = "paired_with" if any("source" in meta for meta in metas) else "source"
        metas = [{**prompt.meta, pair: prompt.paired_with and str(prompt.paired_with)} for prompt in prompts]
    fields = dict.fromkeys(name for meta in metas for name in meta)
    stored = [metadata_name(name, fields, reserved) for name in fields]
    for name, field in zip(stored, fields, strict=True):
        variables[name] = (("prompt",), column([meta.get(field) for meta in metas]))
    coords = {"prompt": objects(prompt.id for prompt in prompts)}
    distinct = dict.fromkeys(label for prompt in prompts for label in labels_of(prompt))
    if labels := {label: index for index, label in enumerate(distinct)}:
        rank = np.full((len(prompts), len(labels)), -1, np.int16)
        for row, prompt in zip(rank, prompts, strict=True):
            row[[labels[option] for option in labels_of(prompt)]] = range(len(labels_of(prompt)))
        variables["option_rank"] = (("prompt", "option"), rank)
        coords["option"] = objects(labels)
    return with_variables(xr.Dataset(coords=coords, attrs={**attrs, "metadata": stored}), variables)


def with_metadata(result: xr.Dataset, run: xr.Dataset) -> xr.Dataset:
    """A result that was derived from a run, with that run's metadata fields, so that it can be grouped too."""
    fields = [name for name in Record(run).metadata if name in run and run[name].dims == ("prompt",)]
    taken = {*result.variables, *result.dims}
    stored = {(f"meta_{name}" if name in taken else name): name for name in fields}
    variables: Variables = {new: (("prompt",), run[old].values) for new, old in stored.items()}
    return with_variables(result, variables).assign_attrs(metadata=list(stored))


def fill(whole: Variables, n: int, rows: Array | list[int], part: Variables) -> None:
    """Copy some rows into variables of `n` rows, which are made on first use."""
    for name, (dims, values) in part.items():
        if name not in whole:
            whole[name] = (dims, np.zeros((n, *values.shape[1:]), values.dtype))
        whole[name][1][rows] = values


def spaced(count: int, most: int) -> Array:
    """At most so many of `count` indices, evenly spaced, the first and the last among them."""
    return np.linspace(0, count - 1, min(most, count)).round().astype(int)


def along_first_axis(values: Array, ndim: int) -> Array:
    """A vector in the shape in which it broadcasts against the first axis of an array of `ndim` axes."""
    return np.expand_dims(values, tuple(range(1, ndim)))
