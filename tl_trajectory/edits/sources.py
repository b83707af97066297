"""What an edit or a cell writes: zeros, the mean of some references, or a source prompt's activations.

`source_of` reads every argument that gives one.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from ..errors import TrajectoryError, listing
from ..prompts.collection import Prompts, as_prompts
from ..prompts.hashing import digest
from ..prompts.pairing import paired_source
from ..prompts.prompt import Prompt, prompt_hash

Sources = Prompts | Mapping[str, Prompt | str]
NAMED = ("zeros", "mean", "paired")
# A text of this form is more likely a slip, such as "zero" or a file's name, than a prompt.
WORD = re.compile(r"\s*[\w./~-]+\s*", re.ASCII)
# Among other texts a single word is ordinary, unless it is nearly a name.
NEARLY_NAMED = re.compile(r"\s*(zero(e?s)?|means?|paired)\s*", re.IGNORECASE)


class SourceRule:
    """Says for each prompt whose activations it gets."""

    def of(self, prompts: Sequence[Prompt]) -> dict[str | None, Sequence[Prompt]]:
        """By each prompt's id, the prompts whose mean is written."""
        raise NotImplementedError

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same whichever prompts are run."""
        return True


@dataclass(frozen=True)
class Zeros(SourceRule):
    """Nobody's activations."""

    def of(self, prompts: Sequence[Prompt]) -> dict[str | None, Sequence[Prompt]]:
        return {prompt.id: () for prompt in prompts}

    def __str__(self) -> str:
        return "zeros"


@dataclass(frozen=True)
class Mean(SourceRule):
    """The mean of these references for every prompt; without any, that of the prompts themselves."""

    references: tuple[Prompt, ...] = ()

    def of(self, prompts: Sequence[Prompt]) -> dict[str | None, Sequence[Prompt]]:
        return dict.fromkeys((prompt.id for prompt in prompts), self.references or tuple(prompts))

    @property
    def is_fixed(self) -> bool:
        return bool(self.references)

    def __str__(self) -> str:
        return f"mean of {described(self.references)}" if self.references else "mean of the prompts"


@dataclass(frozen=True)
class Prompted(SourceRule):
    """One source for all prompts, one for each in order, one for each id, or (None) each one's paired text."""

    given: Prompt | tuple[Prompt, ...] | Mapping[str, Prompt] | None = field(hash=False)

    def of(self, prompts: Sequence[Prompt]) -> dict[str | None, Sequence[Prompt]]:
        given = tuple(map(paired_source, prompts)) if self.given is None else self.given
        ids = [prompt.id for prompt in prompts]
        if isinstance(given, Prompt):
            return dict.fromkeys(ids, (given,))
        if isinstance(given, Mapping):
            if missing := [id for id in ids if id not in given]:
                raise TrajectoryError(f"There is no source for {listing(missing)}. Map every prompt's id to one.")
            return {id: (given[str(id)],) for id in ids}
        if len(given) != len(ids):
            raise TrajectoryError(f"There are {len(given)} sources for {len(ids)} prompts. Give one, or one each.")
        return {id: (source,) for id, source in zip(ids, given, strict=True)}

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.given, Prompt)

    def __str__(self) -> str:
        if isinstance(self.given, Mapping):
            return described(list(self.given.values()), list(self.given))
        if self.given is None:
            return "'paired'"
        return described([self.given] if isinstance(self.given, Prompt) else self.given)


def source_of(
    sources: Sources, reference: Prompts | None, prompts: Sequence[Prompt] = (), argument: str = "sources"
) -> SourceRule:
    """Read any argument that gives a source. Where the prompts are known, the source describes them."""
    word = sources if is_word(sources) else None
    if word not in (*NAMED, None):
        raise TrajectoryError(
            f"{argument}={word!r} is not known. Use one of {listing(map(repr, NAMED))}. "
            f"For a source with that text, pass tlt.Prompt({word!r})."
        )
    if word == "mean":
        return Mean(tuple(prompts if reference is None else as_prompts(require_prompts("reference", reference))))
    if reference is not None:
        raise TrajectoryError(f'reference= is for {argument}="mean".')
    if word == "zeros":
        return Zeros()
    if word == "paired":
        return Prompted(tuple(map(paired_source, prompts)) or None)
    if isinstance(sources, pd.Series) and sources.index.inferred_type == "string":
        if sources.index.has_duplicates:
            raise TrajectoryError(f"The labels of {argument}= are the prompts' ids, but some repeat. Give each once.")
        sources = sources.to_dict()
    if isinstance(sources, Mapping):
        return Prompted({str(id): _one_source(source) for id, source in sources.items()})
    if isinstance(sources, Prompt | str):
        return Prompted(_one_source(sources))
    if hasattr(sources, "columns"):  # listing a table would give the names of its columns
        raise TrajectoryError("A table is no source. Use read_prompts on it, or pass one of its columns.")
    if not isinstance(sources, Iterable) or not (listed := tuple(map(_one_source, sources))):
        raise TrajectoryError(
            f"There is no source in {sources!r}. Give one prompt, one for each, or one of {listing(map(repr, NAMED))}."
        )
    return Prompted(listed)


def is_word(source: object) -> bool:
    """Whether an argument is read as the name of a source, and not as a prompt's text."""
    return isinstance(source, str) and WORD.fullmatch(source) is not None


def require_prompts(argument: str, prompts: Prompts) -> Prompts:
    """An argument that takes only prompts, where the name of a source would be taken for a text."""
    if is_word(prompts):
        raise TrajectoryError(
            f"{argument}= takes prompts here, and no name such as {prompts!r}. "
            f"For a prompt with that text, pass tlt.Prompt({prompts!r})."
        )
    return prompts


def _one_source(source: Prompts) -> Prompt:
    if isinstance(source, str) and NEARLY_NAMED.fullmatch(source):
        raise TrajectoryError(
            f"{source!r} stands among the texts of sources. Give one of {listing(map(repr, NAMED))} alone, for all "
            f"prompts. For a source with that text, pass tlt.Prompt({source!r})."
        )
    first, *others = as_prompts(source)
    if others:
        raise TrajectoryError('Each target takes one source, not several. For their mean, pass "mean" and reference=.')
    return first


def described(prompts: Sequence[Prompt], *more: object) -> str:
    """Some prompts, in a few characters that change when they do."""
    return f"<{len(prompts)} prompt(s) {digest([*map(prompt_hash, prompts)], *more)}>"
