"""Which files of a folder are read."""

import re
from pathlib import Path

from ...errors import TrajectoryError, listing, warn
from .files import KEY_BESIDE, SUFFIXES, suffix_of

NOT_DATA = re.compile(r"readme|licen[cs]e|[.~]", re.IGNORECASE)
SPLIT = re.compile(r"(?<![a-z])(train|test|dev|validation|valid|val|eval)(?:ing|_?set)?(?![a-z])")
VALIDATION = ("dev", "valid", "val")


def data_files(folder: Path, split: str | None) -> list[Path]:
    """A folder's data files, relative to it. With `split`, those that are named for it, which may be none."""
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    files = [path for path in paths if not any(map(NOT_DATA.match, path.parts))]
    data = [path for path in files if suffix_of(path) in SUFFIXES]
    splits = {path: names[-1] for path in data if (names := SPLIT.findall(path.as_posix().lower()))}
    if split is not None:
        wanted = split.split("+")
        if "validation" in wanted and "validation" not in splits.values():
            wanted += VALIDATION
        return [path for path, name in splits.items() if name in wanted]
    if not data:
        raise TrajectoryError(f"{folder} holds no data files. They end in {listing(SUFFIXES)}.")
    if len(names := sorted(set(splits.values()))) > 1:
        raise TrajectoryError(
            f"{folder} has the splits {listing(names)}. Choose one with split=, "
            f"or pool them with split={'+'.join(names)!r}."
        )
    if others := [path.name for path in files if path not in data and not path.name.endswith(KEY_BESIDE)]:
        warn(f"These files in {folder} are of no known format and are not read: {listing(others)}.")
    if len(parents := dict.fromkeys((folder / path).parent.name for path in data)) > 1:
        warn(f"The prompts come from several folders ({listing(parents)}). The field 'file' tells them apart.")
    return data
