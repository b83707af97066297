"""Which tokens stand for an option."""

from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

from ..errors import TrajectoryError, listing
from ..prompts.prompt import Prompt
from ..results.schema import as_integers

FORMS = ("{}", " {}", "\n{}", "({})", "{}.", "{}:")


def _trimmed(text: str) -> str:
    return text.strip().strip("().:").strip()


def token_group(tokenizer: Any, label: str) -> list[int]:
    """The tokens that spell a label whole; for a word of several tokens, its first that has content."""
    word = label.strip()
    encodings = [tokenizer.encode(form.replace("{}", word), add_special_tokens=False) for form in FORMS]
    pieces = {token: tokenizer.decode([token]) for encoding in encodings for token in encoding}
    whole = {token for token, piece in pieces.items() if word in (piece.strip(), _trimmed(piece))}
    group = set(whole)
    # The model mostly writes the spaced form, so that one must be covered even if another is whole.
    for encoding in encodings[1:2] if whole else encodings[:2]:
        if not whole.intersection(encoding):
            group.update([token for token in encoding if _trimmed(pieces[token])][:1])
    unknown = tokenizer.unk_token_id in group and word != tokenizer.unk_token
    if unknown or not group:
        raise TrajectoryError(
            f"The model's vocabulary has no token for the option {label!r}. Use another label, or pass option_tokens=."
        )
    return sorted(group)


def token_groups(
    tokenizer: Any, prompts: Iterable[Prompt], given: Mapping[str, int | Iterable[int]] | None, vocabulary_size: int
) -> dict[str, list[int]]:
    """The token group of every option of these prompts, checked to be disjoint within a prompt."""
    examples = {tuple(prompt.options): prompt for prompt in prompts}
    labels = dict.fromkeys(label for options in examples for label in options)
    groups = {label: sorted(set(as_integers("option_tokens", ids))) for label, ids in (given or {}).items()}
    if unused := groups.keys() - labels:
        raise TrajectoryError(f"option_tokens names {listing(sorted(unused))}, but the options are {listing(labels)}.")
    groups = {label: groups[label] if label in groups else token_group(tokenizer, label) for label in labels}
    for label, group in groups.items():
        if not group or group[0] < 0 or group[-1] >= vocabulary_size:
            raise TrajectoryError(f"Option {label!r} has tokens {group}, but ids run from 0 to {vocabulary_size - 1}.")
    for options, prompt in examples.items():
        for first, second in combinations(options, 2):
            if shared := set(groups[first]).intersection(groups[second]):
                raise TrajectoryError(
                    f"{prompt.name}: options {first!r} and {second!r} share the token "
                    f"{tokenizer.decode([min(shared)])!r}, so they cannot be told apart at one position. "
                    "Use letters, as Prompt.multiple_choice does, or pass option_tokens=."
                )
    return groups


def single_token(tokenizer: Any, token: str | int, vocabulary_size: int) -> int:
    """The id of a token that is given as an id or as its text."""
    ids = tokenizer.encode(token, add_special_tokens=False) if isinstance(token, str) else as_integers("token", token)
    if len(ids) != 1 or not 0 <= ids[0] < vocabulary_size:
        raise TrajectoryError(f"{token!r} is not one token of this model: it gives the ids {list(ids)}. Pass one id.")
    return int(ids[0])
