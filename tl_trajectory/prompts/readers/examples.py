"""Choosing each prompt's few-shot examples."""

from collections.abc import Sequence
from itertools import islice

from ...errors import TrajectoryError
from ..prompt import Prompt
from .items import Item

TOPICS = ("subject", "category")  # MMLU's field, and MMLU-Pro's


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
