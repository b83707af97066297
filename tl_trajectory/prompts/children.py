"""Prompts that are rows of another: one for each of its positions, or for each cut of its chain of thought."""

import copy
from collections.abc import Iterable, Mapping

from ..errors import TrajectoryError, listing
from .frozen import FrozenDict
from .prompt import Prompt, input_hash


def child_of(parent: Prompt, number: int, own_fields: Mapping[str, object], **changes: object) -> Prompt:
    """A changed copy, unchecked: one token, unlike a user's text, may be blank. `own_fields` join its metadata."""
    meta = FrozenDict({"parent": parent.id, **own_fields, **parent.meta})
    child = copy.copy(parent)._set(_parent=parent.id, _parents_input=input_hash(parent))
    return child._set(id=f"{parent.id}/{number}", meta=meta)._set(**changes)


def require_free(prompts: Iterable[Prompt], names: Iterable[str]) -> None:
    """Refuse metadata fields that have the names of a row's own."""
    if taken := {"parent", *names}.intersection(name for prompt in prompts for name in prompt.meta):
        raise TrajectoryError(
            f"Each row gets the field {listing(sorted(taken))}, which the prompts have. Rename theirs."
        )
