"""Runs, analyses and lenses have tables of the same names, so each needs a folder of its own."""

from pathlib import Path
from typing import Literal

from ...errors import TrajectoryError
from .folder import RunFolder

PARAMETERS = "params.pt"  # of a lens


def refuse_sharing(path: Path, work: Literal["a run", "an analysis", "a lens"], overwrite: bool | None) -> None:
    """Refuse a folder that holds work of another sort. `overwrite` is None where the user has no such argument."""
    folder = RunFolder(path)
    holds = {
        "a run": folder.is_started(),
        "an analysis": folder.result.exists() and not folder.is_started(),
        "a lens": (folder.path / PARAMETERS).exists(),
    }
    others = [other for other, is_there in holds.items() if is_there and other != work]
    if others and not overwrite:
        remedy = "" if overwrite is None else ", or pass overwrite=True to write beside it and replace its tables"
        raise TrajectoryError(f"{folder.path} holds {others[0]}. Give {work} a folder of its own{remedy}.")
