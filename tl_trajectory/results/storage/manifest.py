"""The manifest, which says that a folder is ours and which shards belong to it."""

import json
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..schema import FORMAT_VERSION
from . import netcdf
from .atomic import write_bytes


@dataclass(frozen=True)
class Manifest:
    """The contents of ``manifest.json``.

    Attributes:
        run: A random name that every shard of this folder carries; "" until nameless shards are checked.
        adopted: Shards with another name or none, which were checked when they were merged or resumed.
    """

    kind: str
    n_prompts: int
    run: str = field(default_factory=lambda: uuid.uuid4().hex)
    adopted: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "Manifest | None":
        """None if there is no such file, or if it is damaged or another program's."""
        try:
            stored = json.loads(path.read_bytes())
            manifest = cls(stored["kind"], stored["n_prompts"], stored.get("run", ""), tuple(stored.get("adopted", ())))
            netcdf.check_version(stored["format_version"], path)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return manifest

    def write(self, path: Path) -> None:
        write_bytes(path, json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode())

    def adopting(self, names: list[str]) -> "Manifest":
        """This manifest, with a name for its run, and with these shards as its own too."""
        adopted = tuple(sorted({*self.adopted, *names}))
        return Manifest(self.kind, self.n_prompts, self.run or uuid.uuid4().hex, adopted)
