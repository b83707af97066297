"""What is left of a quantity beyond chance.

The margin is the answer's score minus the best of the others, so whatever spreads the scores lowers it, even in a model
that knows nothing. The excess takes out what the quantity would be if the answers had nothing to do with the scores.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from ...results.record import Record
from ...results.schema import Array, objects
from ...stats.independence import count, group_numbers
from ...stats.intervals import nanmean
from .contest import answer_index

COMMON = 8  # independent prompts with the same options, from which these count as a fixed set
OPEN = "an open answer has no options from which chance could pick"
NO_ANSWER = "the margin follows the model's own choice, and no given answer"
ALONE = "no other prompt has the same options, so a liking for one cannot be told from knowing the answer"
ONE_ANSWER = "the answer is always the same option, so a liking for it cannot be told from knowing it"


@dataclass(frozen=True)
class Chance:
    """How chance would pick each prompt's answer.

    Attributes:
        columns: Each prompt's options as indices into `option`, over (prompt, place), and -1 after its last one.
        is_answer: Over (prompt, place).
        groups: The rows of each set of prompts with the same options. None where each prompt has its own.
        lengths: Each option's token count, over (prompt, place), where that bears on its score.
        reasons: For each prompt, why it has no excess; "" where it has one.
    """

    columns: Array
    is_answer: Array
    groups: list[Array] | None
    lengths: Array | None
    reasons: Array

    @classmethod
    def of(cls, run: xr.Dataset) -> "Chance":
        """That of a run in which every prompt has options."""
        columns, option_sets = _options_by_text(run)
        answer = answer_index(run)
        is_answer = (columns == answer[:, None]) & (columns >= 0)
        reasons = np.where(answer < 0, NO_ANSWER, "").astype(object)
        if Record(run).answers == "open":
            reasons[:] = OPEN
        rows = np.flatnonzero(reasons == "")
        by_option_set = pd.Series(rows).groupby(pd.factorize(option_sets[rows])[0])
        groups = [members.to_numpy() for _, members in by_option_set]
        independent = group_numbers(run)
        if not _are_shared(option_sets[rows], [count(independent[members]) for members in groups]):
            lengths = np.take_along_axis(run["choice_tokens"].values, columns, 1) if "choice_tokens" in run else None
            return cls(columns, is_answer, None, lengths, reasons)
        for members in groups:
            if is_answer[members].all(0).any():
                reasons[members] = ONE_ANSWER if len(members) > 1 else ALONE
        varying = [members for members in groups if not reasons[members[0]]]
        return cls(columns, is_answer, varying, None, reasons)

    def excess(self, if_answer: Callable[[Array], Array]) -> Array:
        """Each prompt's excess; NaN where it has a reason.

        `if_answer` takes an index into `option` for each prompt, and gives the quantity over (prompt, ...) that it
        would have if that option were its answer.
        """
        is_absent = self.columns < 0
        filled = np.where(is_absent, self.columns[:, :1], self.columns)
        by_place = np.stack([if_answer(options) for options in filled.T], 1).astype(float)
        values = by_place.reshape(*self.columns.shape, -1)
        values[is_absent] = np.nan
        excess = self._within_prompts(values) if self.groups is None else self._within_groups(values, self.groups)
        excess[self.reasons != ""] = np.nan
        return excess.reshape(by_place[:, 0].shape)

    def _within_groups(self, values: Array, groups: list[Array]) -> Array:
        """Each prompt's part of the covariance between an option's value and its being the answer."""
        excess = np.full(values[:, 0].shape, np.nan)
        for rows in groups:
            centered_values = np.nan_to_num(values[rows] - values[rows].mean(0))
            centered_answers = self.is_answer[rows] - self.is_answer[rows].mean(0)
            products = np.einsum("pkv,pk->pv", centered_values, centered_answers)
            excess[rows] = products * len(rows) / (len(rows) - 1)
        return excess

    def _within_prompts(self, values: Array) -> Array:
        """The answer's value minus the mean of its prompt's, less what the options' lengths explain."""
        centered = _centered(values)
        if self.lengths is not None:
            predictors = _length_predictors(np.where(self.columns < 0, np.nan, self.lengths))
            slopes = np.linalg.lstsq(np.concatenate(predictors), np.concatenate(centered))[0]
            centered = centered - predictors @ slopes
        return np.asarray(np.einsum("pkv,pk->pv", centered, self.is_answer))

    def note(self) -> str:
        """Which prompts have no excess, and why; "" if all have one."""
        counts = pd.Series(self.reasons[self.reasons != ""]).value_counts()
        if len(counts) == 1 and counts.iloc[0] == len(self.reasons):
            return f"There is no excess over chance: {counts.index[0]}."
        return " ".join(
            f"The excess over chance leaves out {number} of {len(self.reasons)} prompts, where {reason}."
            for reason, number in counts.items()
        )


def _centered(values: Array) -> Array:
    """Values over (prompt, place, value) minus their prompt's mean, and 0 where there is no option."""
    return np.asarray(np.nan_to_num(values - nanmean(values, 1)[:, None]))


def _length_predictors(lengths: Array) -> Array:
    """Each option's length, and its margin under a scorer that knows only length, over (prompt, place, 2).

    A margin is not linear in the scores. So with the length alone, such a scorer would keep some excess.
    """
    shortest, second_shortest = np.sort(lengths, 1)[:, :2].T[..., None]
    shortest_other = np.where(lengths == shortest, second_shortest, shortest)
    return _centered(np.stack([lengths, shortest_other - lengths], -1))


def scored_texts(run: xr.Dataset) -> Array:
    """What the model is scored on, over (prompt, option): a letter or a word, or a choice's whole text."""
    labels = np.broadcast_to(run["option"].values, run["option_rank"].shape)
    if "choice_text" not in run:
        return labels
    texts = run["choice_text"].values
    return np.where(pd.isna(texts), labels, texts)  # a joined run of letters has no texts


def _options_by_text(run: xr.Dataset) -> tuple[Array, Array]:
    """Each prompt's columns in the order of their texts, so that prompts with the same options agree; and the texts."""
    is_present = run["option_rank"].values >= 0
    columns = np.full((len(is_present), is_present.sum(1).max()), -1)
    option_sets = []
    for row, texts in enumerate(scored_texts(run)):
        own = sorted(np.flatnonzero(is_present[row]), key=texts.__getitem__)
        columns[row, : len(own)] = own
        option_sets.append(tuple(texts[own]))
    return columns, objects(option_sets)


def _are_shared(option_sets: Array, sizes: list[int]) -> bool:
    """Whether the prompts draw on one set of options, as with letters, or on a few that each have many prompts."""
    if not sizes or len(set().union(*option_sets)) <= max(map(len, option_sets)):
        return True
    typical_size = np.median(np.repeat(sizes, sizes))
    return bool(typical_size >= np.clip(sum(sizes) / 2, 2, COMMON))
