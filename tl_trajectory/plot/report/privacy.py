"""A page is sent to others, so it must not tell where things lie on the machine that made it."""

import re
from pathlib import PureWindowsPath

from ...analysis.catalog import kind_of
from ...results.setups import AnyResult

START = r"(?:(?:~|\.{1,2})?/|[A-Za-z]:[/\\]+)"
# A path within a text ends at a quote, a bracket or a comma, since folders may have spaces in their names.
WITHIN = re.compile(rf"""(?:^|(?<=[ ('"=])){START}(?:[^/\\,'"()\n]+(?<! )[/\\]+)+""")
# These hold the user's own words, which the page is meant to show.
WORDS = frozenset({"template", "tokenization", "option_tokens", "given_option_tokens", "target", "metadata"})


def without_folders(text: str) -> str:
    """The text with each path cut to its last name."""
    is_one_path = re.match(rf"{START}|\\\\", text) and not re.search(rf", {START}", text)
    if is_one_path:
        return PureWindowsPath(text).name  # it splits at both kinds of slash
    return WITHIN.sub("", text)


def without_paths(result: AnyResult) -> AnyResult:
    """The result with no local path in its attributes, from which titles, warnings and provenance are written."""
    kind_of(result)  # refuses anything else
    texts = {name: value for name, value in result.attrs.items() if isinstance(value, str) and name not in WORDS}
    return result.assign_attrs({name: without_folders(text) for name, text in texts.items()})  # type: ignore[return-value]
