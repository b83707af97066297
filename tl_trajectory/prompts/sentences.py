"""Where the sentences of a text lie."""

import re
from collections.abc import Collection

from sentencex import get_sentence_boundaries

LINE = re.compile(r"[^\r\n]+")
LIST_MARKER = re.compile(r"\W*((step )?\d{1,3}|[A-Z]|[IVX]{2,4})[.．]\W*", re.IGNORECASE)
# The splitter is made for prose. These are the signs of reasoning that it would misread, and what it is shown for them.
DISGUISES = (
    (re.compile(r"[<>]"), "="),  # inequalities, which are no brackets
    (re.compile(r"(?<=\d)!(?= *[^ A-Z])"), "x"),  # a factorial
    (re.compile(r"(?<=[.!?*])\*(?=\*?( |$))"), " "),  # emphasis that closes behind a stop
)
LIKE_AN_INITIAL = re.compile(r"(\b(?:[a-z]+|Option|Choice|Not|So) )([A-Z])(?=\. +[A-Z](?!\.))")


def sentence_spans(text: str, labels: Collection[str] = ()) -> list[tuple[int, int]]:
    """Each sentence's characters, without the space around it. A line break ends one, and signs alone are none.

    `labels` are those of the options, which end a sentence where another letter would be taken for an initial.
    """
    spans = []
    for line in LINE.finditer(text):
        start = line.start()
        for end in _ends(line[0], labels):
            end += line.start()
            piece = text[start:end]
            if end < line.end() and LIST_MARKER.fullmatch(piece):
                continue
            if any(character.isalnum() for character in piece):
                spans.append((end - len(piece.lstrip()), start + len(piece.rstrip())))
            start = end
    return spans


def _ends(line: str, labels: Collection[str]) -> list[int]:
    shown = LIKE_AN_INITIAL.sub(lambda match: match[1] + "0" if match[2] in labels else match[0], line)
    for sign, disguise in DISGUISES:
        shown = sign.sub(disguise, shown)
    # The rules for English know the stops of every script.
    starts = [sentence["start_index"] for sentence in get_sentence_boundaries("en", shown)]
    return [*starts[1:], len(line)]
