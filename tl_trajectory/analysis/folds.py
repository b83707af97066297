"""Which prompts train a probe, and which test it."""

from collections.abc import Iterator

import xarray as xr
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from ..errors import TrajectoryError, check_count, listing
from ..results.schema import Array
from .groups import Groups

Label = str | xr.DataArray
# The rows that train, and those that are held out.
Split = tuple[Array, ...]


def independent_sets(run: xr.Dataset, groups: Label | None) -> Groups:
    """A duplicate must not test its twin, nor a row the others of its parent."""
    identity = "parent" if "rows" in run.attrs else "prompt_hash"
    return Groups.of(run, identity if groups is None else groups)


def held_out_labels(runs: list[xr.Dataset], label: Label, classes: Groups, groups: Label | None) -> Array:
    """The classes of the second run, once it is known to be a fair test of the first."""
    if groups is not None:
        raise TrajectoryError("groups= shapes the folds of cross-validation. With test=, split the groups yourself.")
    tested = Groups.of(runs[1], label)
    if list(tested.names) != list(classes.names):
        raise TrajectoryError(
            f"The test run has the classes {listing(tested.names)}, the other {listing(classes.names)}."
        )
    identity = "parent" if all("rows" in run.attrs for run in runs) else "prompt_hash"
    if shared := set(runs[0][identity].values).intersection(runs[1][identity].values):
        raise TrajectoryError(
            f"{len(shared)} test prompt(s) are also training prompts. Remove them from one of the runs."
        )
    return tested.index


def folds_of(run: xr.Dataset, classes: Groups, groups: Label | None, folds: int, seed: int) -> Iterator[Split]:
    """Stratified folds that keep each independent set together."""
    check_count("folds", folds, 2)
    if len(small := classes.names[classes.sizes < folds]):
        raise TrajectoryError(
            f"Each class needs at least {folds} prompts for {folds} folds: {listing(small)} has fewer."
        )
    together = independent_sets(run, groups)
    if len(together.names) < folds:
        raise TrajectoryError(f"There are {len(together.names)} groups, which is too few for {folds} folds.")
    if len(together.names) == len(classes.index):
        splits = StratifiedKFold(folds, shuffle=True, random_state=seed).split(classes.index, classes.index)
    else:
        splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=seed)
        splits = splitter.split(classes.index, classes.index, together.index)
    for split in splits:
        if any(len(set(classes.index[part])) < len(classes.names) for part in split):
            raise TrajectoryError("A fold lacks one of the classes. Use fewer folds, or finer groups.")
        yield split
