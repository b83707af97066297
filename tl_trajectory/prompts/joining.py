"""What stands between a text and its answer."""

import re

from ..errors import TrajectoryError

# A character of a script that is written without spaces, or of its punctuation. Korean has spaces.
UNSPACED = re.compile(
    "[\u0e00-\u109f"  # Thai, Lao, Tibetan, Myanmar
    "\u1780-\u17ff\u1950-\u19ff\u1a20-\u1aaf"  # Khmer, Tai
    "\u2e80-\u312f\u31a0-\u31ff\u3400-\ua4cf\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese, Japanese, Yi
    "\ufe30-\ufe4f\uff01-\uff9f]"  # their full-width and half-width forms
)


def join_between(name: str, text: str, answer: str, join: str | None) -> str:
    """`join` if it is given, and else a space or nothing, as one would write it. `name` is the prompt's."""
    if join is not None:
        return join
    if text[-1:].isdigit() and answer[0].isdigit():
        raise TrajectoryError(
            f"{name}: {answer[:20]!r} follows {text[-20:]!r}, so it may continue that number or be a new one. "
            'Pass join="" to continue it, or join=" " for a space.'
        )
    return usual_join(text, answer)


def usual_join(text: str, answer: str) -> str:
    """A space, unless either side brings white space or the script has none."""
    if text[-1:].isspace() or answer[0].isspace() or UNSPACED.match(text[-1:]):
        return ""
    # Such a script also runs on after a numeral, a quotation mark or a borrowed word.
    runs_on = UNSPACED.match(answer) and (not text or UNSPACED.search(text.rsplit(maxsplit=1)[-1]))
    return "" if runs_on else " "


def joined(name: str, first: str, second: str, join: str | None) -> str:
    """Two texts in a row. If either is empty, nothing joins them."""
    between = join_between(name, first, second, join) if first and second else ""
    return first + between + second
