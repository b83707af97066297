"""From files, folders, frames and datasets to tables of rows."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import TrajectoryError, listing, warn
from .files import KEY_BESIDE, SUFFIXES, FileReader, suffix_of
from .rows import Table, field_name, numbered_rows

HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
NOT_DATA = re.compile(r"readme|licen[cs]e|[.~]", re.IGNORECASE)
SPLIT = re.compile(r"(?<![a-z])(train|test|dev|validation|valid|val|eval)(?:ing|_?set)?(?![a-z])")
VALIDATION = ("dev", "valid", "val")


@dataclass(frozen=True)
class DataSource:
    """What `read_prompts` was given to read, and its arguments for a dataset."""

    given: Any
    config: str | None
    split: str | None
    stream: bool

    @property
    def path(self) -> Path | None:
        """The file or folder, if it is one."""
        if not isinstance(self.given, str | Path):
            return None
        path = Path(self.given).expanduser()
        return path if path.exists() else None

    @property
    def name(self) -> str:
        """What results call it. That is never a local path, since they are sent to others."""
        if not isinstance(self.given, str | Path):
            return ""
        own = self.path.resolve().name if self.path else str(self.given)
        return "/".join(filter(None, (own, self.config, self.split)))

    def tables(self, files: FileReader) -> Iterable[Table]:
        """One table for each file."""
        given = self.given
        if isinstance(given, str | Path):
            return self._by_name(files)
        library = type(given).__module__.split(".")[0]
        if library == "datasets":
            return [self._dataset(given, "the dataset")]
        if library == "pandas":
            return [_frame(given)]
        if isinstance(given, Mapping) or not isinstance(given, Iterable):
            raise TrajectoryError(
                f"Cannot read prompts from a {type(given).__name__}. Give a path, a table or records."
            )
        return [Table("the records", numbered_rows("record", given), is_stream=not isinstance(given, Collection))]

    def _by_name(self, files: FileReader) -> Iterable[Table]:
        path = self.path
        if path and path.is_file():
            if self.config or self.split:
                raise TrajectoryError(f"{path} is a file, so it has no config or split. Leave those out.")
            return [files.table(path, {})]
        is_folder = path and not (self.config or _is_saved_dataset(path) or (self.split and _has_dataset_card(path)))
        if path and is_folder and (names := _data_files(path, self.split)):
            return (files.table(path / name, {"file": name.as_posix()}) for name in names)
        return [self._dataset(self._loaded(), str(self.given))]

    def _loaded(self) -> Any:
        given = self.given
        path = self.path
        is_name = isinstance(given, str) and HUB_NAME.fullmatch(given) and suffix_of(Path(given)) not in SUFFIXES
        if not (path or is_name):
            raise TrajectoryError(f"{given} does not exist.")
        import datasets

        try:
            if path and _is_saved_dataset(path):
                return datasets.load_from_disk(str(path))
            return datasets.load_dataset(str(path or given), self.config, split=self.split, streaming=self.stream)
        except Exception as error:  # the hub client has many kinds of error
            reason = str(error).strip()[:400]
            raise TrajectoryError(f"{given} is no file here, and could not be loaded as a dataset: {reason}") from error

    def _dataset(self, dataset: Any, name: str) -> Table:
        if isinstance(dataset, Mapping):
            if self.split not in dataset and (self.split is not None or len(dataset) > 1):
                raise TrajectoryError(f"{name} has the splits {listing(dataset)}. Choose one with split=.")
            dataset = dataset[self.split or next(iter(dataset))]
        features = (dataset.features or {}).items()
        names = {field_name(column): feature.names for column, feature in features if hasattr(feature, "names")}
        rows = numbered_rows(f"{name}, row", dataset.with_format(None))
        return Table(name, rows, class_names=names, is_stream=not hasattr(dataset, "__len__"))


def _is_saved_dataset(folder: Path) -> bool:
    return (folder / "state.json").exists() or (folder / "dataset_dict.json").exists()


def _has_dataset_card(folder: Path) -> bool:
    """Whether the folder's README may say which files are of which split."""
    card = folder / "README.md"
    return card.is_file() and card.read_bytes().startswith(b"---")


def _frame(frame: Any) -> Table:
    frame = frame.to_frame(frame.name or "text") if frame.ndim == 1 else frame
    if frame.columns.has_duplicates:
        raise TrajectoryError(f"The table has two columns named {frame.columns[frame.columns.duplicated()][0]!r}.")
    frame = frame.reset_index() if frame.index.name and frame.index.name not in frame else frame
    records = frame.astype(object).where(frame.notna(), float("nan")).to_dict("records")
    return Table("the table", numbered_rows("row", records))


def _data_files(folder: Path, split: str | None) -> list[Path]:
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
