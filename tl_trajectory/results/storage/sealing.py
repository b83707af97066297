"""A checksum at the end of a file, which HDF5 ignores, and a file that HDF5 can write to a full disk."""

import hashlib
import io
from pathlib import Path
from typing import IO, Any

from ...errors import TrajectoryError

MARK = b"tl_trajectory sha256 "
SEAL_SIZE = len(MARK) + 64
BLOCK = 1 << 20


def _seal_of(file: IO[bytes], size: int) -> bytes:
    hasher = hashlib.sha256()
    file.seek(0)
    for start in range(0, size, BLOCK):
        hasher.update(file.read(min(BLOCK, size - start)))
    return MARK + hasher.hexdigest().encode()


def seal(file: IO[bytes]) -> None:
    """Append the checksum of all that the file holds."""
    size = file.seek(0, io.SEEK_END)
    file.write(_seal_of(file, size))


def verify(path: Path) -> bool:
    """Whether the file has a checksum. One that does not match is an error."""
    with path.open("rb") as file:
        size = max(0, file.seek(0, io.SEEK_END) - SEAL_SIZE)
        file.seek(size)
        stored = file.read()
        if not stored.startswith(MARK):
            return False
        if stored != _seal_of(file, size):
            raise damaged(path)
    return True


def damaged(path: Path) -> TrajectoryError:
    """The error for a file that is not as it was written."""
    return TrajectoryError(
        f"{path} is damaged, or another program changed it: its checksum does not match. Restore it, or make it again."
    )


class Shielded(io.RawIOBase):
    """A file whose failures HDF5 never sees, since after one it cannot close the file and crashes at exit.

    What could not be written is held in memory, and `check` raises the failure.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.failure: OSError | None = None
        self.unwritten: list[tuple[int, bytes]] = []

    def check(self) -> None:
        """Raise the first failure, if there was one."""
        if self.failure is not None:
            raise self.failure

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def write(self, buffer: Any) -> int:
        content = memoryview(buffer).cast("B")
        start = self.file.tell()
        done = 0
        while self.failure is None and done < len(content):
            try:
                done += self.file.write(content[done:])
            except OSError as error:
                self.failure = error
        if self.failure is not None:
            self.unwritten.append((start, bytes(content)))
        self.file.seek(start + len(content))
        return len(content)

    def readinto(self, buffer: Any) -> int:
        start = self.file.tell()
        size = len(buffer)
        content = bytearray(self.file.read(size).ljust(size, b"\0"))
        for offset, held in self.unwritten:
            low = max(start, offset)
            high = min(start + size, offset + len(held))
            if low < high:
                content[low - start : high - start] = held[low - offset : high - offset]
        memoryview(buffer).cast("B")[:] = content
        self.file.seek(start + size)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return self.file.truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return size or 0
