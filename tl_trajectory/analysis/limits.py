"""The memory that one analysis may take."""

import os

from ..errors import TrajectoryError

VARIABLE = "TL_TRAJECTORY_MEMORY_GB"
DEFAULT_GB = 4


def memory_limit() -> float:
    """In bytes."""
    try:
        return float(os.environ.get(VARIABLE, DEFAULT_GB)) * 2**30
    except ValueError:
        raise TrajectoryError(f"{VARIABLE} must be a number, but is {os.environ[VARIABLE]!r}.") from None


def require_memory(n_bytes: float, what: str, remedy: str) -> None:
    """Refuse work that is too large before any of it is done."""
    if n_bytes > memory_limit():
        raise TrajectoryError(
            f"{what} would need about {n_bytes / 2**30:.3g} GB, and the limit is {memory_limit() / 2**30:.3g} GB. "
            f"{remedy} Or raise the limit with the environment variable {VARIABLE}."
        )
