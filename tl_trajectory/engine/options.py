"""The keyword options that `trace` and every experiment share."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..errors import TrajectoryError, check_choice, check_count, is_integer, listing
from ..models.tokens import Tokenization


@dataclass(frozen=True, kw_only=True)
class Options(Tokenization):
    """`trace` documents the fields."""

    lens: str | Path = "norm"
    stack: str | None = None
    tokenizer: Any = None
    option_tokens: Mapping[str, int | Iterable[int]] | None = None
    load: Mapping[str, Any] | None = None
    layout: str = "auto"
    batch_size: int | None = None
    batch_tokens: int | None = None
    progress: bool = True
    out: str | Path | None = None
    overwrite: bool = False
    workers: int | None = None
    shard: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("layout", self.layout, ("auto", "plain"))
        for name in ("batch_size", "batch_tokens", "workers"):
            check_count(name, getattr(self, name))
        if self.shard is not None:
            pair = isinstance(self.shard, tuple | list) and len(self.shard) == 2 and all(map(is_integer, self.shard))
            if not (pair and 0 <= self.shard[0] < self.shard[1]):
                raise TrajectoryError(f"shard={self.shard!r} must be (i, n), with i counting from 0 to n - 1.")
            if self.out is None:
                raise TrajectoryError("A shard is written to a folder. Pass out= as well.")

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """Options from keyword arguments; a misspelt one is an error."""
        known = [field.name for field in fields(cls)]
        if unknown := given.keys() - set(known):
            raise TrajectoryError(f"There is no option {listing(sorted(unknown))}. They are: {listing(known, 30)}.")
        return cls(**given)
