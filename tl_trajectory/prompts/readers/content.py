"""From a file to its text, within limits."""

import gzip
import math
import re
from pathlib import Path

from charset_normalizer import CharsetMatch, from_bytes

from ...errors import TrajectoryError, warn
from .rows import MAX_ROW_CHARACTERS

MAX_DECOMPRESSED = 256_000_000
CHUNK = 8 * MAX_ROW_CHARACTERS  # more than any row that is allowed takes
# Left free, the library takes short Windows-1252 files for other code pages.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
MOST_CHAOS = 0.2  # the library's usual threshold, by which it would also discard UTF-8 that has many symbols


def require_size(size: int, name: object) -> None:
    """Refuse compressed content that unpacks to more than the limit."""
    if size > MAX_DECOMPRESSED:
        raise TrajectoryError(
            f"{name} unpacks to more than {MAX_DECOMPRESSED // 10**6} MB, which is the limit. "
            "Pass first=, or save it uncompressed, as CSV or JSON Lines."
        )


def read_content(path: Path, size: int | None, has_lines: bool) -> tuple[bytes, bool]:
    """A file's bytes, or at least `size` of them, and whether that is all of it."""
    is_compressed = path.suffix.lower() == ".gz"
    content = bytearray()
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        while chunk := file.read(min(CHUNK, size or CHUNK)):
            content += chunk
            if is_compressed:
                require_size(len(content), path)
            if has_lines and len(chunk) == CHUNK and not re.search(rb"[\r\n]", chunk):
                raise TrajectoryError(f"{path} has a line of more than {MAX_ROW_CHARACTERS:,} characters.")
            if size and len(content) >= size and chunk[-1:].isascii():  # so that no character is cut
                break
        return bytes(content), not file.read(1)


def decode(content: bytes, name: object, encoding: str | None) -> str:
    """A file's text, with line ends as ``\\n``."""
    try:
        text = content.decode(encoding) if encoding else _recognised(content, name)
    except (UnicodeError, LookupError) as error:
        raise TrajectoryError(f"Could not read {name}: {error}. Mend it, or pass another encoding=.") from None
    return re.sub(r"\r\r\n|\r\n?", "\n", text.lstrip("\ufeff"))


def _recognised(content: bytes, name: object) -> str:
    matches = from_bytes(content, steps=20, threshold=math.inf, cp_isolation=ENCODINGS, preemptive_behaviour=False)
    # UTF-8 comes first, since hardly anything else is valid as that.
    match = min(filter(_is_plausible, matches), key=lambda match: match.encoding != "utf_8", default=None)
    if match is None:
        raise TrajectoryError(f"{name} is neither Unicode nor Windows-1252 text. Mend it, or pass encoding=.")
    if match.encoding == "cp1252":
        warn(f"{name} is read as Windows-1252. If it is something else, pass encoding=.")
    return str(match)


def _is_plausible(match: CharsetMatch) -> bool:
    """Only UTF-16 and UTF-32 have zero bytes, in every space and line end. Almost any other bytes pass for them too."""
    has_zeros = b"\0" in match.raw
    if match.encoding.endswith(("_le", "_be")) and not has_zeros:
        return False
    return match.chaos < MOST_CHAOS or match.bom or (match.encoding == "utf_8" and not has_zeros)
