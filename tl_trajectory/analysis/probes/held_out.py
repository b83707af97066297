"""The held-out scores of probes, and their intervals over prompts."""

import numpy as np

from ...results.schema import Array, Variables
from ...stats.intervals import Spread, with_bounds
from ...stats.shares import auc_interval, auc_parts, placements

METRICS = ("auc", "f1", "precision", "recall")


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
