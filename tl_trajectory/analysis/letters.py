"""Whether regimes go with the answer's label, in which case they describe a preference for a letter."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from .margins import has_target
from .regimes import checked_tail, regime_names, settle

MOST_LABELS = 26  # beyond that the labels are words, and no fixed set
CLEAR = 0.01  # the p-value below which a tie is told
STRONG = 0.2  # and Cramér's V, above which


def regime_by_label(run: xr.Dataset, tail: int | None, floor: float) -> pd.DataFrame | None:
    """How many prompts of each regime have each answer label; None where a run has no such labels."""
    field = "followed" if run.attrs.get("target") else run.attrs.get("answer_field", "answer")
    has_labels = field in run and run[field].ndim == 1 and run.attrs.get("answers") != "open"
    if not has_labels or "rows" in run.attrs or np.isnan(run["margin"].values).any():
        return None
    tail = checked_tail(run.sizes["layer"], tail, floor)
    regime = settle(run["margin"].values, has_target(run), tail, floor)["regime"]
    label = run[field].values.astype(str)
    is_labelled = label != ""
    if not 1 < len(set(label[is_labelled])) <= MOST_LABELS:
        return None
    counts = pd.crosstab(regime[is_labelled], label[is_labelled], rownames=["regime"], colnames=["label"])
    return counts.reindex(regime_names(counts.index), fill_value=0)


def label_tie(counts: pd.DataFrame) -> tuple[float, float]:
    """Cramér's V with Bergsma's correction of its bias, and the p-value of the χ² test."""
    table = counts.to_numpy()[counts.any(axis=1)]
    n = table.sum()
    if len(table) < 2 or n <= min(table.shape):
        return np.nan, np.nan
    test = stats.chi2_contingency(table, correction=False)
    excess = max(0, test.statistic / n - test.dof / (n - 1))
    smaller = min(table.shape) - 1
    return min(1.0, float(excess / (smaller - smaller**2 / (n - 1))) ** 0.5), float(test.pvalue)


def tie_warning(counts: pd.DataFrame) -> list[str]:
    """The warning, if the tie is both clear and strong. It names the cell that stands out most."""
    strength, p_value = label_tie(counts)
    if not (p_value < CLEAR and strength > STRONG):
        return []
    counts = counts[counts.any(axis=1)]
    expected = stats.contingency.expected_freq(counts)
    excess = (counts.to_numpy() - expected) / np.sqrt(expected)
    row, column = np.unravel_index(excess.argmax(), excess.shape)
    table = counts.to_numpy()
    return [
        f"the regimes are tied to the answer's label: {table[row, column]} of {table[row].sum()} "
        f"{counts.index[row]} prompts have the answer {counts.columns[column]!r}, against "
        f"{table[:, column].sum() / table.sum():.0%} of all. So they partly describe a preference for a label. "
        "Use margins(order_control(…)), whole answers, or margins(calibrate=True)."
    ]
