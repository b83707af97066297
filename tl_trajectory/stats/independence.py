"""Which prompts are independent evidence.

Two prompts are in one group if they have the same text, turns and choices, the same `parent` or the same `item`, or if
a third prompt links them so. Intervals and tests count groups, and folds and held-out splits keep each one whole.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..errors import TrajectoryError, check_text, listing
from ..prompts.hashing import digest
from ..prompts.prompt import Prompt, input_hash
from ..results.record import ITEM, Record
from ..results.schema import INPUT, Array, Result, objects, with_metadata
from ..results.selection import require_distinct
from ..results.setups import AnyResult, require_one_setup, with_setup
from .groups import field_values

# An array holds no metadata, so it names each row's group in this coordinate.
CARRIED = "group_hash"
# What stands in the place of `item`: a field's name, a labelling over `prompt`, or "prompt" for nothing.
Link = str | xr.DataArray | None


def require_one_sample(result: Result) -> None:
    """Refuse to pool prompts that repeat, or that were run under different models, edits or settings."""
    require_distinct(result)
    require_one_setup(result)


def groups_of(result: Result) -> Array | None:
    """Each row's group, numbered from 0 in their order; None where every row is alone."""
    numbers = group_numbers(result)
    return None if count(numbers) == len(numbers) else numbers


def group_numbers(result: Result, groups: Link = None) -> Array:
    """What `groups_of` gives, also where every row is alone. By default `groups` is what the result records."""
    held = _variables(result)
    if CARRIED in held and (isinstance(result, xr.DataArray) or "metadata" not in result.attrs):
        return linked(_column(result, CARRIED))
    return groups_across([result], groups)


def groups_across(results: Sequence[Result], groups: Link = None) -> Array:
    """The group of each row of several results, one after the other. A group may reach across them."""
    if any("rows" in result.attrs and "parent" not in _variables(result) for result in results):
        raise TrajectoryError("These rows have lost their variable `parent`, which their intervals need. Keep it.")
    links = [(_inputs(result), _column(result, "parent"), _items(result, groups)) for result in results]
    return linked(*(np.concatenate(columns, dtype=object) for columns in zip(*links, strict=True)))


def split_by(result: AnyResult, fields: Collection[str]) -> AnyResult:
    """The result as it is analysed by these fields. The one that links its prompts is ignored if it is among them."""
    is_label = Record(result).groups in fields
    regrouped: Any = result.assign_attrs(groups="prompt") if is_label else result
    return with_group_count(regrouped)


def groups_of_prompts(prompts: Sequence[Prompt], groups: str | None = None) -> Array:
    """Each prompt's group, as `group_numbers` will give it for their result."""
    require_field(prompts, groups)
    fields = ["parent"] if groups == "prompt" else ["parent", groups or ITEM]
    columns = [objects(prompt.meta.get(field) for prompt in prompts) for field in fields]
    return linked(objects(map(input_hash, prompts)), *columns)


def require_field(prompts: Sequence[Prompt], groups: str | None) -> None:
    """Refuse a `groups=` that is no metadata field of all these prompts."""
    check_text("groups", groups)
    if groups in (None, "prompt"):
        return
    lacking = [prompt for prompt in prompts if prompt.meta.get(str(groups)) is None]
    if lacking and (groups != ITEM or len(lacking) == len(prompts)):
        raise TrajectoryError(
            f"{lacking[0].name} has no field {groups!r}, which groups= names. "
            f"Name one that every prompt has, or 'prompt'. Its fields are: {listing(lacking[0].meta, 20) or 'none'}."
        )


def linked(*columns: Array) -> Array:
    """A number for each row, which it shares with all that a chain of equal values leads to. A blank links nothing."""
    n = len(columns[0])
    links = []
    for values in columns:
        first_rows: dict[str, int] = {}
        texts = {row: str(values[row]) for row in np.flatnonzero(pd.notna(values)).tolist()}
        links += [(row, first_rows.setdefault(text, row)) for row, text in texts.items() if text]
    ends = np.array(links, int).reshape(-1, 2).T
    _, component = connected_components(coo_array((np.ones(len(links)), tuple(ends)), (n, n)), directed=False)
    return np.asarray(pd.factorize(component)[0])


def count(groups: Array) -> int:
    return len(np.unique(groups))


def among(groups: Array | None, rows: Array) -> Array | None:
    """The groups of some of the rows."""
    return None if groups is None else groups[rows]


def held_out(groups: Array, share: float, seed: int, texts: Sequence[str] | None = None) -> Array:
    """Whether each row is in a random share of the groups. With the rows' `texts`, their order does not matter."""
    first_texts = pd.Series(texts or "", range(len(groups)), object).groupby(groups).min()
    if len(first_texts) < 2:
        raise TrajectoryError(
            "Some prompts are held out, so at least two different ones are needed, of different items and parents."
        )
    draws = {group: (digest(seed, text), digest(seed, group)) for group, text in first_texts.items()}
    shuffled = sorted(draws, key=draws.__getitem__)
    return np.isin(groups, shuffled[: max(1, round(share * len(shuffled)))])


def shuffled(labels: Array, groups: Array, rng: np.random.Generator) -> Array:
    """Groups that have one label exchange them. Where a group has several, they are permuted within it."""
    is_mixed = pd.Series(labels).groupby(groups).transform("nunique").to_numpy() > 1
    _, first, group = np.unique(groups[~is_mixed], return_index=True, return_inverse=True)
    drawn = labels.copy()
    drawn[~is_mixed] = rng.permutation(labels[~is_mixed][first])[group]
    mixed = np.flatnonzero(is_mixed)
    in_order, at_random = (rows[np.argsort(groups[rows], kind="stable")] for rows in (mixed, rng.permutation(mixed)))
    drawn[in_order] = labels[at_random]
    return drawn


def with_group_count(result: AnyResult, groups: Array | None = None) -> AnyResult:
    """The result with ``attrs["n_groups"]`` if it has fewer groups than prompts, and else without.

    A result that has pooled its prompts is given their `groups`.
    """
    if groups is None and "prompt" not in result.coords:
        return result
    groups = group_numbers(result) if groups is None else groups
    counted: Any = result.copy(deep=False)
    counted.attrs = {name: value for name, value in result.attrs.items() if name != "n_groups"}
    return counted if count(groups) == len(groups) else counted.assign_attrs(n_groups=count(groups))


def _variables(result: Result) -> Any:
    return result.coords if isinstance(result, xr.DataArray) else result.variables


def _column(result: Result, name: str) -> Array:
    """A variable with one value a row; blanks where there is none."""
    held = _variables(result)
    if name in held and held[name].dims == held["prompt"].dims:
        return np.atleast_1d(held[name].values)
    return np.full(result["prompt"].size, None)


def _inputs(result: Result) -> Array:
    """What is equal for rows of the same text, turns and choices. Without `input_hash`, the nearest to it."""
    hashes = _column(result, INPUT)
    if not pd.isna(hashes).any() or "rows" in result.attrs:
        return hashes
    held = _variables(result)
    is_chat = Record(result).tokenization.get("chat")
    text_is_all = "text" in held and "choice_text" not in held and not is_chat
    return _column(result, "text" if text_is_all else "prompt_hash")


def _items(result: Result, groups: Link) -> Array:
    groups = Record(result).groups if groups is None else groups
    if isinstance(groups, str) and groups == "prompt":
        return np.full(result["prompt"].size, None)
    if isinstance(groups, str) and f"meta_{groups}" in Record(result).metadata:
        groups = f"meta_{groups}"
    if isinstance(groups, str) and groups == ITEM:
        return _column(result, groups)
    return field_values(result if "prompt" in result.dims else result.expand_dims("prompt"), groups)


def identity_field(*runs: xr.Dataset) -> str:
    """The variable in which rows of these runs agree if the model read the same."""
    if all(INPUT in run for run in runs):
        return INPUT
    return "parent" if all("rows" in run.attrs for run in runs) else "prompt_hash"


def row_name(run: Result) -> str:
    """What a reader calls a run's rows."""
    return {"tokens": "positions", "steps": "cuts"}.get(Record(run).rows, "prompts")


def prompt_coords(run: Result) -> dict[str, Any]:
    """The coordinates over `prompt` that an array derived from a run needs."""
    ids = run["prompt"].values
    inputs = _inputs(run)
    names = pd.Series(np.where(pd.isna(inputs), ids, inputs)).groupby(group_numbers(run)).transform("min")
    coords = {"prompt": ids, CARRIED: ("prompt", objects(digest(name) for name in names))}
    return coords | ({"parent": ("prompt", run["parent"].values)} if "rows" in run.attrs else {})


def derived_from(
    run: xr.Dataset, result: xr.Dataset, statistics: Callable[[xr.Dataset], xr.Dataset] = lambda result: result
) -> xr.Dataset:
    """Values for each of a run's prompts, with their statistics, and the run's metadata and groups."""
    carried = result.assign({CARRIED: prompt_coords(run)[CARRIED]})
    carried.attrs = {name: value for name, value in result.attrs.items() if name != "metadata"}
    fields = list(Record(run).metadata)
    links = {"parent", Record(run).groups} - {"prompt", *(name.removeprefix("meta_") for name in fields)}
    run = run.assign_attrs(metadata=[*fields, *sorted(links)])  # the user may have assigned those to the run
    # The metadata come last, since a field that has the name of a statistic gives way to it.
    whole = with_metadata(with_setup(statistics(carried).drop_vars(CARRIED), run), run)
    inputs = _inputs(run)
    return with_group_count(whole if pd.isna(inputs).all() else whole.assign({INPUT: ("prompt", inputs)}))
