"""The tables, figures and pages that the command line writes beside a result.

Each is recorded with its hash, so that a new result can remove exactly those, and no file of the user's.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from .atomic import write_bytes

RECORD = ".outputs.json"


def recorded(folder: Path) -> dict[str, str]:
    """The hash of each file that was written here, by its path within the folder."""
    try:
        return dict(json.loads((folder / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def write_outputs(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write files by their paths within the folder, and record them."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    write_bytes(folder / RECORD, json.dumps(recorded(folder) | hashes, indent=1).encode())
    for name, content in contents.items():
        write_bytes(folder / name, content)


def is_as_written(folder: Path, name: str) -> bool:
    """Whether a file is one that was recorded, and has not been changed since."""
    written = recorded(folder).get(name)
    path = folder / name
    return bool(written) and path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == written


def remove_outputs(folder: Path) -> None:
    """Remove the recorded files that are still as they were written."""
    for path in [*folder.glob("*"), *folder.glob("figures/*")]:
        if is_as_written(folder, path.relative_to(folder).as_posix()):
            path.unlink()
    (folder / RECORD).unlink(missing_ok=True)


def _as_text(cell: object) -> object:
    starts_formula = isinstance(cell, str) and (
        cell.lstrip().startswith(tuple("=+-@＝＋－＠")) or cell.startswith(("\t", "\r"))
    )
    return f"'{cell}" if starts_formula else cell


def as_csv(table: pd.DataFrame) -> bytes:
    """A table and its index. Text that would start a formula gets a leading apostrophe."""
    safe = table.reset_index().astype(object).map(_as_text).rename(columns=_as_text)
    return safe.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig", "backslashreplace")
