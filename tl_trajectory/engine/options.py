"""The keyword options that `trace` and every experiment share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..errors import TrajectoryError, check_choice, check_count, listing
from ..models.tokens import Tokenization
from ..work.options import WorkOptions


@dataclass(frozen=True, kw_only=True)
class Options(Tokenization, WorkOptions):
    """`trace` documents the fields."""

    lens: str | Path = "norm"
    stack: str | None = None
    tokenizer: Any = None
    option_tokens: Mapping[str, int | Iterable[int]] | None = None
    load: Mapping[str, Any] | None = None
    layout: str = "auto"
    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("layout", self.layout, ("auto", "plain"))
        check_count("batch_size", self.batch_size)
        self.check_work()

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """Options from keyword arguments; a misspelt one is an error."""
        known = [field.name for field in fields(cls)]
        if unknown := given.keys() - set(known):
            raise TrajectoryError(f"There is no option {listing(sorted(unknown))}. They are: {listing(known, 30)}.")
        return cls(**given)
