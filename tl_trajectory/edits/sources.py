"""What an edit or a cell writes: zeros, the mean of some references, or a source prompt's activations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..errors import TrajectoryError, listing
from ..prompts.collection import Prompts, as_prompts
from ..prompts.hashing import digest
from ..prompts.pairing import paired_source
from ..prompts.prompt import Prompt, prompt_hash

Sources = Prompts | Mapping[str, Prompt | str]
NAMED = ("zeros", "mean", "paired")


class SourceRule:
    """Says for each prompt whose activations it gets."""

    def of(self, prompts: Sequence[Prompt]) -> dict[str | None, Sequence[Prompt]]:
        """By each prompt's id, the prompts whose mean is written."""
        raise NotImplementedError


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

    def __str__(self) -> str:
        return f"mean of {described(self.references)}" if self.references else "mean of the prompts"


@dataclass(frozen=True)
class Prompted(SourceRule):
    """One source for all prompts, one for each in order, one for each id, or (None) each one's paired text."""

    given: Prompt | tuple[Prompt, ...] | Mapping[str, Prompt] | None = field(hash=False)

    @classmethod
    def parse(cls, sources: Sources) -> "Prompted":
        """From the user's argument."""
        if isinstance(sources, Mapping):
            return cls({str(id): _one_source(source) for id, source in sources.items()})
        if isinstance(sources, Prompt | str):
            return cls(None if sources == "paired" else as_prompts(sources)[0])
        if not hasattr(sources, "__iter__") or not (listed := tuple(map(_one_source, sources))):
            raise TrajectoryError(
                f"There is no source in {sources!r}. Give one prompt, or one for each. Ablate writes zeros."
            )
        return cls(listed)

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

    def __str__(self) -> str:
        if isinstance(self.given, Mapping):
            return described(list(self.given.values()), list(self.given))
        if self.given is None:
            return "'paired'"
        return described([self.given] if isinstance(self.given, Prompt) else self.given)


def source_of(sources: Sources, reference: Prompts | None, prompts: Sequence[Prompt] = ()) -> SourceRule:
    """From an argument that may also be one of `NAMED`. Where the prompts are known, the source describes them."""
    word = sources if isinstance(sources, str) and len(sources.split()) == 1 else None
    if word not in (*NAMED, None):  # it would be a source's text, so a slip such as "zero" would be patched in
        raise TrajectoryError(
            f"sources={word!r} is not known. Use one of {listing(map(repr, NAMED))}. "
            f"For a source with that text, pass tlt.Prompt({word!r})."
        )
    if word == "mean":
        return Mean(tuple(prompts if reference is None else as_prompts(reference)))
    if reference is not None:
        raise TrajectoryError('reference= is for sources="mean".')
    if word == "zeros":
        return Zeros()
    if word == "paired" and prompts:
        return Prompted.parse(list(map(paired_source, prompts)))
    return Prompted.parse(sources)


def _one_source(source: Prompts) -> Prompt:
    first, *others = as_prompts(source)
    if others:
        raise TrajectoryError("Each target takes one source, not several. For their mean, use Ablate(reference=).")
    return first


def described(prompts: Sequence[Prompt], *more: object) -> str:
    """Some prompts, in a few characters that change when they do."""
    return f"<{len(prompts)} prompt(s) {digest([*map(prompt_hash, prompts)], *more)}>"
