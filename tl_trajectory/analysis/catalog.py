"""Finding a result's kind, and bringing its statistics in line with its prompts."""

import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

import xarray as xr

from ..errors import TrajectoryError, warn
from ..results.doubts import with_doubts
from ..results.kind import Kind
from ..results.record import Record
from ..results.schema import Result
from ..results.selection import require, with_prompt_dimension
from ..stats.independence import require_one_sample, with_group_count
from .decisions.rollouts import has_rollouts, rollout_statistics
from .reporting.doubts import with_readout_doubts

# What an experiment stores on the way to its result.
PHASE = Kind("phase", evidence=("loss", "loss_rise", "top_log_probability"), decided=("shift",))


@cache
def kinds() -> dict[str, Kind]:
    """Every kind that a module of this folder declares."""
    names = [module.name for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}.")]
    modules = map(import_module, names)
    return {item.name: item for module in modules for item in vars(module).values() if isinstance(item, Kind)}


def kind_of(result: Result) -> Kind:
    if not isinstance(result, xr.Dataset | xr.DataArray):
        raise TrajectoryError(f"Expected a result, such as a run, but got a {type(result).__name__}.")
    if result.attrs.get("kind") not in kinds():
        raise TrajectoryError(
            f"Expected a result, but this {type(result).__name__} has lost its provenance, or is of a kind that this "
            "release does not know. Select from a result with .sel or .isel, which keep it."
        )
    return kinds()[result.attrs["kind"]]


def with_statistics(result: xr.Dataset) -> xr.Dataset:
    """An experiment's values for each prompt, with their statistics, of whose doubts it warns."""
    statistics = kind_of(result).statistics
    result = with_group_count(result)
    if result.attrs["kind"] == "run":
        return with_readout_doubts(rollout_statistics(result) if has_rollouts(result) else result)
    return with_doubts(result if statistics is None else warned(statistics(result)))


def warned(result: xr.Dataset) -> xr.Dataset:
    """The result, once a warning has been given of each of its doubts."""
    for doubt in Record(result).doubts:
        warn(doubt)
    return result


def restated(result: Result) -> xr.Dataset:
    """A result whose statistics are those of the prompts that it holds now, after any selection or joining."""
    return with_doubts(_restated(result, kind_of(result)))


def _restated(result: Result, kind: Kind) -> xr.Dataset:
    kind.check(result)
    if empty := [dim for dim in kind.rows if result.sizes.get(dim) == 0]:
        raise TrajectoryError(f"This selection has no {empty[0]}. Select at least one.")
    if kind.statistics is None:
        return result.to_dataset().assign_attrs(result.attrs) if isinstance(result, xr.DataArray) else result
    if "prompt" not in result.coords:
        return kind.statistics(result)
    result = _with_selected_dimensions(with_prompt_dimension(result), kind)
    require_one_sample(result)
    chosen_rows = [dim for dim in kind.rows if dim in result.coords]
    fresh = kind.statistics(with_group_count(result))
    # Rows that the user selected away stay away.
    return fresh.isel({dim: fresh.indexes[dim].isin(result.indexes[dim]) for dim in chosen_rows})


def _with_selected_dimensions(result: Result, kind: Kind) -> Result:
    """Where one window, span or source was selected, give its variables that dimension back."""
    dims = dict.fromkeys(dim for table in (kind.rows, *kind.details) for dim in table)
    selected = [dim for dim in dims if dim in result.coords and dim not in result.dims]
    for dim in selected:
        if isinstance(result, xr.DataArray):
            result = result.expand_dims(dim, -1)
            continue
        names = [name for name in kind.over.get(dim, ()) if name in result]
        widened = {name: result[name].expand_dims(dim, -1) for name in names}
        result = result.drop_vars([dim, *names]).assign(widened).assign_coords({dim: [result[dim].item()]})
    return result


def current(result: xr.Dataset, *names: str, kind: str) -> xr.Dataset:
    """A result of this kind and with these variables, restated."""
    return restated(require(result, *names, kind=kind))
