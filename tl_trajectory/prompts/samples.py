"""The samples that ship with the package. All are model-written."""

from dataclasses import replace
from importlib import resources
from typing import Any, Literal, get_args

from ..errors import check_choice
from .prompt import Prompt
from .readers.reading import read_prompts

COLUMNS: dict[str, dict[str, Any]] = {
    "name_pairs": {"text": "clean", "paired_with": "corrupt", "options": ["receiver", "giver"], "answer": "receiver"},
    "facts": {"text": "prompt", "answer": "attribute"},
}
SampleName = Literal["questions", "multilingual", "indirect_object", "name_pairs", "facts", "reviews", "prose"]


def sample_prompts(name: SampleName = "questions", **options: Any) -> list[Prompt]:
    """A small built-in dataset, model-written for this project.

    Args:
        name: ``"questions"``: four-choice questions with the field ``subject``.
            ``"multilingual"``: short texts with ``language``, ``task``, ``topic`` and ``item``.
            ``"indirect_object"``: sentences that end before one of two names.
            ``"name_pairs"``: more of those, each paired with the sentence in which the other person gives.
            ``"facts"``: open answers that GPT-2 knows, with the span ``subject`` and the field ``relation``.
            ``"reviews"``: short texts whose ``sentiment`` is positive or negative, in pairs that share an ``item``.
            ``"prose"``: eight paragraphs of ordinary text.
        **options: As for `read_prompts`, for instance `limit` or `template`.

    Example:
        >>> len(tlt.sample_prompts(limit=8, stratify="subject"))
        8
    """
    check_choice("name", name, get_args(SampleName))
    file = f"{name}.jsonl" if name == "indirect_object" else f"{name}.tsv"
    with resources.as_file(resources.files(__package__) / "data" / file) as path:
        if name == "indirect_object":
            prompts = list(map(_with_listed_spans, read_prompts(path, options="options", **options)))
        else:
            prompts = read_prompts(path, **(COLUMNS.get(name, {}) | options))
    return [prompt._set(data=f"the built-in, model-written sample {name!r}") for prompt in prompts]


def _with_listed_spans(prompt: Prompt) -> Prompt:
    """The file gives spans within the sentence, which follows any examples."""
    spans = {name: span for name, span in prompt.spans.items() if name == "examples"}
    _, offset = spans.get("examples", (0, 0))
    for name, (start, end) in prompt.meta["spans"].items():
        spans[name] = (offset + start, offset + end)
    return replace(prompt, spans=spans, meta={})
