"""From whatever a user passes as prompts to a list in which each has an id of its own."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping

from ..errors import TrajectoryError, listing
from .prompt import Prompt

Prompts = Prompt | str | Iterable[Prompt | str]


def as_prompts(prompts: Prompts) -> list[Prompt]:
    """Turn strings into prompts, and give each prompt without an id a unique one from its content."""
    if isinstance(prompts, Mapping) or hasattr(prompts, "columns") or not isinstance(prompts, Prompt | Iterable):
        raise TrajectoryError(f"Expected prompts or strings, not a {type(prompts).__name__}. Use read_prompts on it.")
    items = [prompts] if isinstance(prompts, Prompt | str) else list(prompts)
    if not items:
        raise TrajectoryError("There are no prompts. Give at least one.")
    identified = []
    seen: Counter[str] = Counter()
    for index, item in enumerate(items):
        try:
            prompt = item if isinstance(item, Prompt) else Prompt(item)
        except TrajectoryError as error:
            raise TrajectoryError(f"Item {index}: {error}") from None
        if prompt.id is None:
            content = prompt._content_hash()[:12]
            seen[content] += 1
            prompt = copy.copy(prompt)._set(id=content if seen[content] == 1 else f"{content}-{seen[content]}")
        identified.append(prompt)
    if repeated := [id for id, n in Counter(prompt.id for prompt in identified).items() if n > 1]:
        raise TrajectoryError(f"Prompt ids must be unique, but these repeat: {listing(repeated)}.")
    return identified
