"""Choosing among rows: filters, seeded samples and few-shot examples."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ...errors import TrajectoryError, listing, warn
from ..prompt import Prompt
from .items import Item
from .rows import field_name

Where = Mapping[str, Any] | Callable[[Mapping[str, Any]], bool] | None


def _field(item: Item, name: str) -> str:
    if field_name(name) not in item.meta:
        raise TrajectoryError(f"{item.place} has no field {name!r}. Its fields are: {listing(item.meta)}.")
    return str(item.meta[field_name(name)])


def passes(item: Item, where: Where) -> bool:
    """Whether a row passes the filter. Values compare as text, since a CSV file holds nothing else."""
    if where is None or callable(where):
        return where is None or bool(where(item.meta))
    for name, wanted in where.items():
        is_several = isinstance(wanted, Collection) and not isinstance(wanted, str)
        allowed = wanted if is_several else [wanted]
        if _field(item, name) not in map(str, allowed):
            return False
    return True


def sample(items: list[Item], limit: int, seed: int, stratify: str | Sequence[str] | None) -> list[Item]:
    """`limit` rows at random, in their order; with strata, as evenly from each as their sizes allow."""
    names = [stratify] if isinstance(stratify, str) else stratify or []
    seen: dict[tuple[str, ...], int] = defaultdict(int)
    turns = []
    for draw, index in enumerate(np.random.default_rng(seed).permutation(len(items))):
        stratum = tuple(_field(items[index], name) for name in names)
        seen[stratum] += 1
        turns.append((seen[stratum], draw, index))
    if limit > len(items):
        warn(f"limit={limit}, but there are only {len(items)} rows.")
    drawn = [index for _, _, index in sorted(turns)[:limit]]
    return [items[index] for index in sorted(drawn)]


def question_of(prompt: Prompt) -> tuple[str, ...]:
    """What a prompt asks, whatever its instruction and the order of its options."""
    parts = {name: prompt.text[start:end] for name, (start, end) in prompt.spans.items()}
    listed = [text[len(name) - len("option_") :] for name, text in parts.items() if name.startswith("option_")]
    asked = parts.get("passage", "") + parts.get("question", prompt.text)
    return " ".join(asked.split()), *sorted(text.strip() for text in [*listed, *prompt.choices])


def examples_for(item: Item, prompt: Prompt, pool: Sequence[Prompt], shots: int) -> list[Prompt]:
    """The first `shots` examples, of the row's subject if both have one, without the question itself."""
    subject = item.meta.get("subject")
    same = [example for example in pool if subject is None or example.meta.get("subject", subject) == subject]
    if len(same) < shots:
        raise TrajectoryError(f"There are {len(same)} examples for {item.place}, but shots={shots}.")
    question = question_of(prompt)
    chosen = list(islice((example for example in same if question_of(example) != question), shots))
    if len(chosen) < shots:
        item.notes.append("are among their own examples, and so have fewer examples")
    return chosen
