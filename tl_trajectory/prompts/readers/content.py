"""From a file to its text, within limits."""

import gzip
import re
from pathlib import Path

from charset_normalizer import from_bytes

from ...errors import TrajectoryError, warn
from .rows import MAX_ROW_CHARACTERS

MAX_DECOMPRESSED = 256_000_000
CHUNK = 8 * MAX_ROW_CHARACTERS  # more than any row that is allowed takes
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]


def require_size(size: int, name: object) -> None:
    """Refuse compressed content that unpacks to more than the limit."""
    if size > MAX_DECOMPRESSED:
        raise TrajectoryError(
            f"{name} unpacks to more than {MAX_DECOMPRESSED // 10**6} MB, which is the limit. "
            "Pass first=, or save it uncompressed, as CSV or JSON Lines."
        )


def read_content(path: Path, size: int | None, has_lines: bool) -> tuple[bytes, bool]:
    """A file's bytes, or its whole lines within the first `size`, and whether that is all of it."""
    is_compressed = path.suffix.lower() == ".gz"
    chunks: list[bytes] = []
    total = 0
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        while (size is None or total < size) and (chunk := file.read(min(CHUNK, size or CHUNK))):
            total += len(chunk)
            if is_compressed:
                require_size(total, path)
            if has_lines and len(chunk) == CHUNK and not re.search(rb"[\r\n]", chunk):
                raise TrajectoryError(f"{path} has a line of more than {MAX_ROW_CHARACTERS:,} characters.")
            chunks.append(chunk)
        is_whole = not file.read(1)
    content = b"".join(chunks)
    if is_whole:
        return content, True
    end = content.rfind(b"\n") + 1
    has_second_byte = end % 2 == 1 and content[end : end + 1] == b"\0"  # in UTF-16
    return content[: end + has_second_byte], False


def decode(content: bytes, name: object, encoding: str | None) -> str:
    """A file's text, with line ends as ``\\n``."""
    if encoding is None:
        matches = from_bytes(content, cp_isolation=ENCODINGS, preemptive_behaviour=False)
        match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
        if match is None:
            raise TrajectoryError(f"{name} is neither Unicode nor Windows-1252 text. Mend it, or pass encoding=.")
        encoding = match.encoding
        if encoding == "cp1252":
            warn(f"{name} is read as Windows-1252. If it is something else, pass encoding=.")
    try:
        text = content.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TrajectoryError(
            f"{name}, line {line}: not valid {encoding}. Mend it, or pass another encoding=."
        ) from None
    except LookupError:
        raise TrajectoryError(f"encoding={encoding!r} is not known.") from None
    return re.sub(r"\r+\n", "\n", text) if "\n" in text else text.replace("\r", "\n")
