"""A finding: the one value that a sentence, a table and a chooser show."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...results.kind import with_intervals
from ...results.record import Record
from ...results.schema import Array, Result
from ...results.setups import READ_AT
from ..decisions.contest import margin_unit

CITATION = re.compile(r"\{(\w+):?([^}]*)\}")
FEW = 32  # groups of prompts, below which intervals are not shown to cover
SMALLEST = 0.005  # a change of the margin that would print as 0.00 is no finding
METRICS = {
    "margin": "the margin",
    "probability": "the probability",
    "log_probability": "the log-probability",
    "probability_difference": "the probability difference",
    "kl": "the KL divergence",
}


@dataclass(frozen=True)
class Count:
    """How many rows an estimate rests on, how many independent groups they are, and what a reader calls them."""

    n: int
    n_groups: int
    rows: str = "prompts"

    @classmethod
    def of(cls, groups: Array, rows: str = "prompts") -> "Count":
        """From each row's group."""
        return cls(len(groups), len(np.unique(groups)), rows)

    def __str__(self) -> str:
        if not self.n:  # the result does not say
            return self.rows
        rows = self.rows.removesuffix("s") if self.n == 1 else self.rows
        return f"{self.n:,} {rows}" + (f" in {self.n_groups:,} group(s)" if self.n_groups < self.n else "")


@dataclass(frozen=True)
class Finding:
    """It prints as ``value [low, high]``.

    Attributes:
        quantity: The name of its column in the result's tables.
        estimate: Its value, and the ends of its 95% interval or NaN.
        style: The format of those. By default a signed number, with more digits for a small one.
        subject: The row of that table, in words.
        is_clear: Whether it differs from 0 after the `correction`; None where that is not tested.
        is_estimated: Whether a gradient gave it, in place of the edit itself.
    """

    quantity: str
    estimate: tuple[float, ...]
    count: Count
    style: str = ""
    subject: str = ""
    correction: str = "uncorrected"
    is_clear: bool | None = None
    is_estimated: bool = False

    @property
    def value(self) -> float:
        """Without its interval."""
        return self.estimate[0]

    @property
    def name(self) -> str:
        """The quantity, for a reader."""
        return ("estimated " if self.is_estimated else "") + self.quantity.replace("_", " ")

    @property
    def verdict(self) -> str:
        """What a test says of it, and under which correction."""
        return {True: "passes, ", False: "fails, ", None: "none, "}[self.is_clear] + self.correction

    def __str__(self) -> str:
        value, low, high = self.estimate
        style = self.style or ("+.2f" if abs(value) >= 0.1 else "+#.2g")  # a probability or a KL may be tiny
        return f"{value:{style}}" + ("" if np.isnan(low) else f" [{low:{style}}, {high:{style}}]")


@dataclass
class Account:
    """What one result says: its sentences, and the findings that they cite. `count` is of all its prompts."""

    sentences: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    count: Count = Count(0, 0)

    def cite(self, row: Any, quantity: str, count: Count, style: str = "", **fields: Any) -> Finding:
        """Read a finding from a row of a table, or from a result at one row. See `Finding` for its `fields`."""
        estimate = tuple(float(row.get(name, np.nan)) for name in with_intervals([quantity]))
        return self.add(Finding(quantity, estimate, count, style, **fields))

    def told(self, text: str, row: Any, count: Count, subject: str = "") -> Iterator[str]:
        """A sentence that cites each ``{quantity:style}`` of a row; none if the row lacks one of them."""
        if all(np.isfinite(float(row.get(quantity, np.nan))) for quantity, _ in CITATION.findall(text)):
            cited = CITATION.sub(lambda match: str(self.cite(row, match[1], count, match[2], subject=subject)), text)
            yield f"Over {count}, {cited}"

    def add(self, finding: Finding) -> Finding:
        """List a finding that a sentence is about to show."""
        self.findings.append(finding)
        return finding


def metric_of(result: Result) -> str:
    """What a sweep measures, in words."""
    return METRICS.get(Record(result).metric, "the metric")


def in_units(result: Result) -> str:
    """The words that give the unit of a sweep's metric, if it has one."""
    units = {"margin": margin_unit(result), "log_probability": "nats", "kl": "nats"}
    unit = units.get(Record(result).metric)
    return f", in {unit}" if unit else ""


def is_from_prompts(sweep: Result) -> bool:
    """Whether a map or a circuit writes what another pass gave."""
    return not sweep.attrs["sources"].startswith(("zeros", "mean"))


def source_words(sweep: Result) -> str:
    """What it writes."""
    whose, _, place = sweep.attrs["sources"].partition(READ_AT)
    known = {"zeros": "zeros", "mean": "the mean over prompts", "array": "a given array", "each": "its own activation"}
    words = known.get(whose.partition(" ")[0], "a source's activation") + (f" from {place}" if place else "")
    return words + (", only along given directions" if "along" in sweep.attrs else "")
