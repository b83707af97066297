"""Which prompts train a probe, and which test it."""

from collections.abc import Iterator

import xarray as xr

from ...errors import TrajectoryError, check_count, listing, warn
from ...results.schema import Array
from ...stats.groups import Groups
from ...stats.independence import count, groups_across, identity_field

Label = str | xr.DataArray
# The rows that train, and those that are held out.
Split = tuple[Array, ...]


def held_out_labels(runs: list[xr.Dataset], label: Label, classes: Groups, groups: Label | None) -> Array:
    """The classes of the second run, once it is known to be a fair test of the first."""
    if groups is not None and not (isinstance(groups, str) and groups == "prompt"):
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
    joint = groups_across(runs, groups)
    if n_split := len(set(joint[: len(classes.index)]).intersection(joint[len(classes.index) :])):
        warn(
            f"{n_split} group(s) of the test prompts, such as the versions of one item, also train the probe. So its "
            "scores may show only that it knows those. Keep each in one run, or pass groups='prompt'."
        )
    return tested.index


def folds_of(classes: Groups, groups: Array, field: str | None, folds: int, seed: int) -> Iterator[Split]:
    """Stratified folds that keep each group whole. `field` names what links prompts, besides their texts."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # slow to import

    check_count("folds", folds, 2)
    if len(small := classes.names[classes.sizes < folds]):
        raise TrajectoryError(
            f"Each class needs at least {folds} prompts for {folds} folds: {listing(small)} has fewer."
        )
    n_groups = count(groups)
    kept = "Duplicates" if field in (None, "prompt") else f"Duplicates, and prompts of one {field!r},"
    remedy = f"{kept} stay in one fold. Lower folds=, or give a finer field as groups=, such as 'prompt'."
    if n_groups < folds:
        raise TrajectoryError(f"There are {n_groups} groups, which is too few for {folds} folds. {remedy}")
    if n_groups == len(classes.index):
        splits = StratifiedKFold(folds, shuffle=True, random_state=seed).split(classes.index, classes.index)
    else:
        splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=seed)
        splits = splitter.split(classes.index, classes.index, groups)
    for split in splits:
        if any(len(set(classes.index[part])) < len(classes.names) for part in split):
            raise TrajectoryError(f"A fold lacks one of the classes. {remedy}")
        yield split
