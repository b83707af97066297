"""Whether regimes go with the answer's label or length, in which case they partly describe a liking for those."""

import numpy as np
import pandas as pd
import scipy
import xarray as xr

from ...results.record import Record
from ...results.schema import Array
from ...stats.independence import among, groups_of
from ...stats.intervals import design_effect
from .contest import Contest, pick
from .regimes import regime_names, settle_run

MOST_LABELS = 26  # beyond that the labels are words, and no fixed set
CLEAR = 0.01  # the p-value below which a tie is told
STRONG = 0.2  # and Cramér's V, above which
FEWEST = 10  # prompts of a regime, below which the χ² test is not trusted alone
DESCRIPTIONS = {"label": "the answer {!r}", "length": "a {} choice as their answer"}
REMEDIES = {
    "label": "Use margins(order_control(…)), whole answers, or margins(calibrate=True).",
    "length": 'Compare margins(normalize="tokens").',
}


def _labels(run: xr.Dataset) -> Array | None:
    field = "followed" if Record(run).target else run.attrs.get("answer_field", "answer")
    return run[field].values.astype(str) if field in run and run[field].ndim == 1 else None


def _lengths(run: xr.Dataset) -> Array | None:
    """Whether what each margin follows is among its prompt's shortest choices; "" where all are equally long."""
    if "choice_tokens" not in run:
        return None
    lengths = np.where(run["option_rank"].values >= 0, run["choice_tokens"].values, np.nan)
    shortest = np.nanmin(lengths, 1)
    is_shortest = pick(lengths, Contest.of(run).target) == shortest
    return np.select([np.nanmax(lengths, 1) == shortest, is_shortest], ["", "shortest"], "longer")


def regime_counts(run: xr.Dataset, tail: int | None, floor: float) -> dict[str, pd.DataFrame]:
    """How many prompts of each regime have an answer of each "label", and of each "length", where those vary."""
    if Record(run).answers == "open" or "rows" in run.attrs or np.isnan(run["margin"].values).any():
        return {}
    regime = settle_run(run, tail, floor)["regime"]
    groups = groups_of(run)
    tables = {}
    for trait, values in (("label", _labels(run)), ("length", _lengths(run))):
        if values is not None and 1 < len(set(values) - {""}) <= MOST_LABELS:
            is_known = values != ""
            counts = pd.crosstab(regime[is_known], values[is_known], rownames=["regime"], colnames=[trait])
            tables[trait] = counts.reindex(regime_names(counts.index), fill_value=0)
            deviations = _standardised(regime[is_known])[:, :, None] * _standardised(values[is_known])[:, None]
            tables[trait].attrs["design_effect"] = design_effect(deviations, among(groups, is_known))
    return tables


def _standardised(values: Array) -> Array:
    """Over (prompt, value). The products of two such, summed over the prompts, are the residuals of a χ² test."""
    is_value = values[:, None] == pd.unique(values)
    shares = is_value.mean(0)
    return np.asarray((is_value - shares) / np.sqrt(shares))


def _independent_counts(counts: pd.DataFrame) -> Array:
    """The rows that are not empty, scaled to as many independent prompts as would be the same evidence."""
    return np.asarray(counts.to_numpy()[counts.any(axis=1)] / counts.attrs.get("design_effect", 1))


def tie_strength(counts: pd.DataFrame) -> tuple[float, float]:
    """Cramér's V with Bergsma's correction of its bias, and the p-value of the χ² test."""
    table = _independent_counts(counts)
    n = table.sum()
    if len(table) < 2 or n <= min(table.shape):
        return np.nan, np.nan
    test = scipy.stats.chi2_contingency(table, correction=False)
    excess = max(0, test.statistic / n - test.dof / (n - 1))
    smaller = min(table.shape) - 1
    return min(1.0, float(excess / (smaller - smaller**2 / (n - 1))) ** 0.5), float(test.pvalue)


def tie_warning(counts: pd.DataFrame) -> list[str]:
    """The warning, if the tie is both clear and strong. It names the cell that stands out most."""
    strength, p_value = tie_strength(counts)
    if not (p_value < CLEAR and strength > STRONG):
        return []
    counts = counts[counts.any(axis=1)]
    expected = scipy.stats.contingency.expected_freq(counts)
    excess = (counts.to_numpy() - expected) / np.sqrt(expected)
    row, column = np.unravel_index(excess.argmax(), excess.shape)
    table = counts.to_numpy()
    # The χ² test is too eager where a regime has only a prompt or two, so that cell must also pass an exact one.
    worth = _independent_counts(counts).round()
    by_luck = scipy.stats.hypergeom.sf(worth[row, column] - 1, worth.sum(), worth[row].sum(), worth[:, column].sum())
    if worth[row].sum() < FEWEST and by_luck * table.size > CLEAR:
        return []
    trait = str(counts.columns.name)
    return [
        f"the regimes are tied to the answer's {trait}: {table[row, column]} of {table[row].sum()} "
        f"{counts.index[row]} prompts have {DESCRIPTIONS[trait].format(counts.columns[column])}, against "
        f"{table[:, column].sum() / table.sum():.0%} of all. So they partly describe a preference for a {trait}. "
        f"{REMEDIES[trait]}"
    ]
