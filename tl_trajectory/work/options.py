"""Where work is stored, and who does it."""

from dataclasses import dataclass
from pathlib import Path

from ..errors import TrajectoryError, check_count, check_flags, is_integer


@dataclass(frozen=True, kw_only=True)
class WorkOptions:
    """`trace` documents the fields."""

    batch_tokens: int | None = None
    progress: bool = True
    out: str | Path | None = None
    overwrite: bool = False
    workers: int | None = None
    shard: tuple[int, int] | None = None

    def check_work(self) -> None:
        """Refuse values that make no sense."""
        check_count("batch_tokens", self.batch_tokens)
        check_flags(overwrite=self.overwrite, progress=self.progress)
        check_count("workers", self.workers)
        if self.shard is None:
            return
        is_pair = isinstance(self.shard, tuple | list) and len(self.shard) == 2 and all(map(is_integer, self.shard))
        if not (is_pair and 0 <= self.shard[0] < self.shard[1]):
            raise TrajectoryError(f"shard={self.shard!r} must be (i, n), with i counting from 0 to n - 1.")
        if self.out is None:
            raise TrajectoryError("A shard is written to a folder. Pass out= as well.")
