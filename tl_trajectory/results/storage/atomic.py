"""Writing a file so that it is either whole or absent."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import TrajectoryError, check_flags

PARTIAL = ".partial"


def refuse_existing(path: Path, overwrite: bool) -> None:
    """Keep what is already at `path`, unless the user asked to replace it."""
    check_flags(overwrite=overwrite)
    if path.exists() and not overwrite:
        raise TrajectoryError(f"{path} exists. Choose another name, or pass overwrite=True.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name, which becomes `path` once it is safely on disk."""
    temporary = path.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise TrajectoryError(
            f"Could not write {path}: {error.strerror or error}. Finished files are intact; mend that and run again."
        ) from error


def write_bytes(path: Path, content: bytes) -> None:
    """Write a whole file or none of it."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)
