"""Which prompts train a probe, and which test it."""

from collections.abc import Iterator

import numpy as np
import xarray as xr
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ...errors import TrajectoryError, check_count, listing
from ...results.schema import Array
from ...stats.groups import Groups
from ...stats.independence import identity_field

ITEM = "item"
Label = str | xr.DataArray
# The rows that train, and those that are held out.
Split = tuple[Array, ...]


def field_of_folds(run: xr.Dataset, classes: Groups) -> xr.DataArray | None:
    """The field ``item``, which marks the versions of one text, unless it is what the probe predicts."""
    if ITEM not in run or ITEM in classes.fields:
        return None
    items = run[ITEM].astype(object)
    return items.where(items.notnull(), run["prompt"])  # a prompt without one is an item of its own


def independent_sets(run: xr.Dataset, groups: Label | None) -> Array:
    """A number for each prompt, which it shares with its duplicates, the other rows of its parent, and its group."""
    twins = Groups.of(run, identity_field(run)).index
    if groups is None:
        return twins
    members = Groups.of(run, groups).index
    n = len(members)
    links = coo_array((np.ones(n), (members, n + twins)), (2 * n, 2 * n))
    _, component = connected_components(links, directed=False)
    return np.unique(component[members], return_inverse=True)[1]


def held_out_labels(runs: list[xr.Dataset], label: Label, classes: Groups, groups: Label | None) -> Array:
    """The classes of the second run, once it is known to be a fair test of the first."""
    if groups is not None:
        raise TrajectoryError("groups= shapes the folds of cross-validation. With test=, split the groups yourself.")
    tested = Groups.of(runs[1], label)
    if list(tested.names) != list(classes.names):
        raise TrajectoryError(
            f"The test run has the classes {listing(tested.names)}, the other {listing(classes.names)}."
        )
    identity = identity_field(*runs)
    if shared := set(runs[0][identity].values).intersection(runs[1][identity].values):
        raise TrajectoryError(
            f"{len(shared)} test prompt(s) are also training prompts. Remove them from one of the runs."
        )
    return tested.index


def folds_of(run: xr.Dataset, classes: Groups, groups: Label | None, folds: int, seed: int) -> Iterator[Split]:
    """Stratified folds that keep each independent set together."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # slow to import

    check_count("folds", folds, 2)
    if len(small := classes.names[classes.sizes < folds]):
        raise TrajectoryError(
            f"Each class needs at least {folds} prompts for {folds} folds: {listing(small)} has fewer."
        )
    together = independent_sets(run, groups)
    n_sets = together.max() + 1
    name = groups.name if isinstance(groups, xr.DataArray) else groups
    kept = "Duplicates" if groups is None else f"Duplicates, and prompts of one {name!r},"
    remedy = f"{kept} stay in one fold. Lower folds=, or give a finer field as groups=, such as 'prompt'."
    if n_sets < folds:
        raise TrajectoryError(f"There are {n_sets} groups, which is too few for {folds} folds. {remedy}")
    if n_sets == len(classes.index):
        splits = StratifiedKFold(folds, shuffle=True, random_state=seed).split(classes.index, classes.index)
    else:
        splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=seed)
        splits = splitter.split(classes.index, classes.index, together)
    for split in splits:
        if any(len(set(classes.index[part])) < len(classes.names) for part in split):
            raise TrajectoryError(f"A fold lacks one of the classes. {remedy}")
        yield split
