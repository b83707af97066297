"""Which tokens stand for an option."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Literal

from transformers import PreTrainedTokenizerBase

from ...errors import TrajectoryError, listing
from ...prompts.frozen import WordSet
from ...prompts.prompt import Prompt
from ...results.schema import as_integers
from .seams import Seam, Speller

FORMS = ("{}", " {}", "\n{}", "({})", "{}.", "{}:")
GivenTokens = Mapping[str, int | Iterable[int]] | Literal["first"] | None
Group = tuple[int, ...]


def _trimmed(text: str) -> str:
    return text.strip().strip("().:").strip()


def option_words(prompt: Prompt) -> tuple[str, ...]:
    """The words of a prompt's options, or the names of its sets."""
    return tuple(prompt.choices or prompt.options)


def single_token(tokenizer: PreTrainedTokenizerBase, token: str | int, vocabulary_size: int) -> int:
    """The id of a token that is given as an id or as its text."""
    ids = tokenizer.encode(token, add_special_tokens=False) if isinstance(token, str) else as_integers("token", token)
    if len(ids) != 1 or not 0 <= ids[0] < vocabulary_size:
        raise TrajectoryError(f"{token!r} is not one token of this model: it gives the ids {list(ids)}. Pass one id.")
    return int(ids[0])


class OptionTokens:
    """The tokens of options that are read at one position.

    Attributes:
        given: The user's own tokens, by option.
        one_each: Whether the user asked for one token an option, whatever its length.
    """

    def __init__(self, speller: Speller, given: GivenTokens) -> None:
        self.speller = speller
        self.tokenizer = speller.tokenizer
        named = given if isinstance(given, Mapping) else {}
        self.given = {word: tuple(sorted(set(as_integers("option_tokens", ids)))) for word, ids in named.items()}
        self.one_each = bool(given)
        self.spellings = cache(self._spellings)
        self.first_tokens = cache(self._first_tokens)
        self.known: dict[object, tuple[Group, ...]] = {}

    def _members(self, prompt: Prompt) -> Sequence[WordSet]:
        return prompt.word_sets or [self.given.get(word, (word,)) for word in option_words(prompt)]

    def _joined(self, prompt: Prompt, seam: Seam, word: str) -> list[int]:
        spelled = seam.spelled(prompt, word.strip() if seam.gap and prompt.join is None else word)
        tokens = self.speller.option(seam, spelled)
        if not tokens or self.speller.lacks_a_part(tokens, word):
            raise TrajectoryError(
                f"{prompt.name}: the model's vocabulary has no token for the option {word!r}. Use another word, or "
                "give its token ids, in a set or in option_tokens=."
            )
        return tokens

    def seam(self, prompt: Prompt, seam: Seam) -> Seam:
        """The seam at which each option can be one token. A space that is a token of its own stays in the context."""
        if not seam.gap or not seam.n_moved or not self.speller.net.causal:
            return seam
        space = self.speller.apart(seam.tail, " ")

        def takes_the_space(member: str | int) -> bool:
            if not isinstance(member, str):
                return self.speller.starts_with_a_space(member)
            return self.speller.apart(seam.tail, f" {member.strip()}")[:1] != space

        members = [member for members in self._members(prompt) for member in members]
        return seam.moving(int(any(map(takes_the_space, members))))

    def of_several_tokens(self, prompt: Prompt, seam: Seam) -> list[str]:
        """The word options that no one token writes at this seam."""
        words = () if prompt.word_sets else option_words(prompt)
        return [word for word in words if word not in self.given and len(self._joined(prompt, seam, word)) > 1]

    def groups(self, prompt: Prompt, seam: Seam) -> tuple[Group, ...]:
        """The tokens of each option, checked to be the model's and to be disjoint."""
        key = (seam, prompt.join, option_words(prompt), prompt.word_sets)
        if key not in self.known:
            if prompt.word_sets:
                groups = tuple(self._of_a_set(prompt, seam, members) for members in prompt.word_sets)
            else:
                groups = tuple(self._of_a_word(prompt, seam, word) for word in option_words(prompt))
            self._check(prompt, groups)
            self.known[key] = groups
        return self.known[key]

    def _of_a_set(self, prompt: Prompt, seam: Seam, members: WordSet) -> Group:
        group = set()
        for member in members:
            tokens = self._joined(prompt, seam, member) if isinstance(member, str) else [member]
            if len(tokens) > 1:
                pieces = [self.tokenizer.decode([token]) for token in tokens]
                remedy = "End the text with a space, which is then fed" if pieces[0] == " " else "Leave it out"
                raise TrajectoryError(
                    f"{prompt.name}: {member!r} has several tokens, {listing(map(repr, pieces))}, but a word of a set "
                    f"must have one. {remedy}, or score whole texts with Prompt.cloze."
                )
            group.update(tokens)
        return tuple(sorted(group))

    def _of_a_word(self, prompt: Prompt, seam: Seam, word: str) -> Group:
        if word in self.given:
            return self.given[word]
        tokens = self._joined(prompt, seam, word)
        if prompt.join is not None:
            with_content = [token for token in tokens if self.tokenizer.decode([token]).strip()]
            return tuple((with_content or tokens)[:1])
        if len(tokens) > 1:
            return self.first_tokens(word) or tuple(tokens[:1])
        return tuple(sorted({*self.spellings(word), *tokens}))

    def _spellings(self, word: str) -> Group:
        """The tokens that spell a word whole, with or without a space or a mark beside it."""
        word = word.strip()
        tokens = {token for form in FORMS for token in self.speller.encode(form.replace("{}", word))}
        pieces = {token: self.tokenizer.decode([token]) for token in tokens}
        return tuple(sorted(token for token, piece in pieces.items() if word in (piece.strip(), _trimmed(piece))))

    def _first_tokens(self, word: str) -> Group:
        """Those, and the first token with content of a spelling that has several."""
        whole = set(self.spellings(word))
        group = set(whole)
        # The model mostly writes the spaced form, so that one must be covered even if another is whole.
        for space in (" ",) if whole else ("", " "):
            tokens = self.speller.encode(space + word.strip())
            if not whole.intersection(tokens):
                group.update([token for token in tokens if _trimmed(self.tokenizer.decode([token]))][:1])
        return tuple(sorted(group))

    def _check(self, prompt: Prompt, groups: Sequence[Group]) -> None:
        size = self.speller.net.model.cfg.d_vocab
        has_ids = any(not isinstance(member, str) for members in self._members(prompt) for member in members)
        if has_ids and (prompt.join or "").strip(" "):
            raise TrajectoryError(f"{prompt.name} has token ids, which take no join=. Put that at the end of the text.")
        owners: dict[int, str] = {}
        for word, group in zip(option_words(prompt), groups, strict=True):
            if not group or group[0] < 0 or group[-1] >= size:
                raise TrajectoryError(
                    f"{prompt.name}: option {word!r} has the tokens {listing(group)}, but ids run from 0 to {size - 1}."
                )
            for token in group:
                if owners.setdefault(token, word) != word:
                    remedy = (
                        "Keep it in one set."
                        if prompt.word_sets
                        else "Score them whole with Prompt.cloze, use letters, or give their ids in option_tokens=."
                    )
                    raise TrajectoryError(
                        f"{prompt.name}: options {owners[token]!r} and {word!r} share the token "
                        f"{self.tokenizer.decode([token])!r}, so they cannot be told apart at one position. {remedy}"
                    )
