"""Sources that were read together with their prompts."""

from collections.abc import Sequence

from ...errors import TrajectoryError
from ...prompts.prompt import Prompt
from ...prompts.readers.wording import SOURCE


def paired_sources(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Each prompt's paired text, as a prompt."""
    if unpaired := [prompt for prompt in prompts if not isinstance(prompt.meta.get(SOURCE), str)]:
        raise TrajectoryError(f"{unpaired[0].name} has no paired text. Read it with paired_with=, or pass the sources.")
    return [_as_source(prompt) for prompt in prompts]


def _as_source(prompt: Prompt) -> Prompt:
    """The paired text, with those of the prompt's spans that lie wholly around or outside what differs."""
    text = prompt.meta[SOURCE]
    n_before = _n_common(prompt.text, text)
    n_after = _n_common(prompt.text[n_before:][::-1], text[n_before:][::-1])
    growth = len(text) - len(prompt.text)
    changed_end = len(prompt.text) - n_after
    spans = {}
    for name, (start, end) in prompt.spans.items():
        if any(n_before < edge < changed_end for edge in (start, end)):
            continue
        new_start = start if start <= n_before else start + growth
        new_end = end if end <= n_before and end < changed_end else end + growth
        if new_start < new_end:
            spans[name] = (new_start, new_end)
    return Prompt(text, spans=spans, history=prompt.history, is_chat=prompt.is_chat, tools=prompt.tools)


def _n_common(first: str, second: str) -> int:
    differing = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))
