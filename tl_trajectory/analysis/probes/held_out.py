"""Which prompts train a probe and which test it, and its scores on those, with intervals."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from ...errors import TrajectoryError, check_count, listing, warn
from ...results.schema import Array, Variables
from ...stats.groups import Groups
from ...stats.independence import count, groups_across, identity_field
from ...stats.intervals import Spread, with_bounds
from ...stats.shares import auc_interval, auc_parts, placements

METRICS = ("auc", "f1", "precision", "recall")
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


class HeldOutScores:
    """The held-out scores over (seed, features, k), of which the last features are the plain state."""

    def __init__(self, labels: Array, scored: list[int], *shape: int) -> None:
        self.labels = labels
        self.scored = scored
        self.metrics = np.zeros((*shape, len(METRICS)))
        self.placed = np.zeros((*shape[1:], len(scored), len(labels)))

    def add(self, cell: tuple[int, int, int], rows: Array, probabilities: Array, weight: float) -> None:
        """Enter one fold, whose share of the folds is `weight`."""
        truth = self.labels[rows]
        placed = np.stack([placements(probabilities[:, label], truth == label) for label in self.scored])
        auc = np.mean([of_class[truth == label].mean() for of_class, label in zip(placed, self.scored, strict=True)])
        from sklearn.metrics import precision_recall_fscore_support  # slow to import

        precision, recall, f1, _ = precision_recall_fscore_support(
            truth, probabilities.argmax(1), labels=self.scored, average="macro", zero_division=0
        )
        self.metrics[cell] += weight * np.array([auc, f1, precision, recall])
        self.placed[cell[1:]][:, rows] += placed / len(self.metrics)

    def variables(self, units: Array, is_cross_validated: bool) -> Variables:
        """`units` numbers the independent sets among the tested prompts, which are the last ones."""
        mean = self.metrics.mean(0)
        spread = self.metrics.std(0, ddof=1) if len(self.metrics) > 1 else np.full(mean.shape, np.nan)
        dims = ("features", "k")
        variables: Variables = {name: (dims, mean[:-1, :, i]) for i, name in enumerate(METRICS)}
        variables |= {f"{name}_std": (dims, spread[:-1, :, i]) for i, name in enumerate(METRICS)}
        truth = self.labels[-len(units) :]
        parts = np.zeros((units.max() + 1, *mean.shape[:2]))
        for features, k in np.ndindex(mean.shape[:2]):
            for label, placed in zip(self.scored, self.placed[features, k], strict=True):
                of_class = auc_parts(placed[-len(units) :], truth == label, units)
                parts[:, features, k] += of_class / len(self.scored)
        rarest = min(len(np.unique(units[truth == label])) for label in np.unique(truth))
        if is_cross_validated:  # each prompt also trains the other folds' probes, which can double the variance
            parts *= 2**0.5
        auc = auc_interval(mean[..., 0], parts, rarest)
        gain = Spread.of(parts[:, 0] - parts[:, -1]).around(auc[0, 0] - auc[0, -1]).clip(-1, 1)
        variables |= with_bounds("auc", dims, auc[:, :-1]) | with_bounds("state_auc", ("k",), auc[:, -1])
        return variables | with_bounds("gain_over_state", ("k",), gain)
