"""Choosing among rows: filters, seeded samples and few-shot examples, and seeded orders of their choices."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ...errors import TrajectoryError, listing, warn
from ..hashing import prompt_rng
from ..prompt import Prompt
from ..spans import rotate_options
from .faults import BadCall
from .fields import value_of
from .items import Item
from .rows import Values, field_name

Where = Mapping[str, Any] | Callable[[Mapping[str, Any]], bool] | None
TOPICS = ("subject", "category")  # MMLU's field, and MMLU-Pro's


def _field(item: Item, name: str) -> str:
    if field_name(name) not in item.meta:
        raise TrajectoryError(f"{item.place} has no field {name!r}. Its fields are: {listing(item.meta)}.")
    return str(item.meta[field_name(name)])


def passes(item: Item, where: Where) -> bool:
    """Whether a row passes the filter. Values compare as text, since a CSV file holds nothing else."""
    if where is None or callable(where):
        return where is None or bool(value_of(where, Values(item.meta, set())))
    if not isinstance(where, Mapping):
        raise BadCall(f'where={where!r} must be a dictionary such as {{"subject": "physics"}}, or a function of a row.')
    for name, wanted in where.items():
        is_several = isinstance(wanted, Collection) and not isinstance(wanted, str)
        allowed = wanted if is_several else [wanted]
        if _field(item, name) not in map(str, allowed):
            return False
    return True


def sample(items: list[Item], limit: int, seed: int, stratify: str | Sequence[str] | None) -> list[Item]:
    """`limit` rows at random, in their order; with strata, as evenly from each as their sizes allow."""
    names = [stratify] if isinstance(stratify, str) else stratify or []
    seen: Counter[tuple[str, ...]] = Counter()
    turns = {}
    for index in np.random.default_rng(seed).permutation(len(items)):
        stratum = tuple(_field(items[index], name) for name in names)
        seen[stratum] += 1
        turns[index] = seen[stratum]
    if limit > len(items):
        warn(f"limit={limit}, but there are only {len(items)} rows.")
    drawn = sorted(turns, key=turns.__getitem__)[:limit]
    return [items[index] for index in sorted(drawn)]


def shuffle_choices(item: Item, seed: int) -> None:
    """Put an item's choices in an order that depends on its id and the seed alone."""
    order = _order(item.id, len(item.choices), seed)
    item.choices = [item.choices[place] for place in order]
    item.index = None if item.index is None else order.index(item.index)


def rotated(example: Prompt, seed: int) -> Prompt:
    """An example that is written out already has its options moved round by a random number of places."""
    if not any(name.startswith("option_") for name in example.spans):
        return example
    return rotate_options(example, _order(example.id or example.text, len(example.options), seed)[0])


def _order(id: object, size: int, seed: int) -> list[int]:
    return prompt_rng(seed, id).permutation(size).tolist()


def examples_for(item: Item, prompt: Prompt, pool: Sequence[Prompt], shots: int) -> list[Prompt]:
    """The first `shots` examples, of the row's topic if both have one, without the question itself."""
    # The subject of a fact is a part of its text, and no topic.
    field = next((name for name in TOPICS if name in item.meta and name not in prompt.spans), "")
    topic = item.meta.get(field)
    same = [example for example in pool if topic is None or example.meta.get(field, topic) == topic]
    if len(same) < shots:
        remedy = f", or pass ignore={field!r} to take them from any {field}" if len(pool) >= shots else ""
        raise TrajectoryError(f"There are {len(same)} examples for {item.place}, but shots={shots}. Lower it{remedy}.")
    question = _question_of(prompt)
    chosen = list(islice((example for example in same if _question_of(example) != question), shots))
    if len(chosen) < shots:
        item.notes.append("are among their own examples, and so have fewer examples")
    return chosen


def _question_of(prompt: Prompt) -> tuple[str, ...]:
    """What a prompt asks, whatever its instruction and the order of its options."""
    parts = {name: prompt.text[start:end] for name, (start, end) in prompt.spans.items()}
    listed = [text[len(name) - len("option_") :] for name, text in parts.items() if name.startswith("option_")]
    asked = parts.get("passage", "") + parts.get("question", prompt.text)
    return " ".join(asked.split()), *sorted(text.strip() for text in [*listed, *prompt.choices])
