"""Which tokens stand for an option."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import combinations

from transformers import PreTrainedTokenizerBase

from ..errors import TrajectoryError, listing, warn
from ..prompts.prompt import Prompt
from ..results.schema import as_integers
from .tokens import Encoded, Encoder

FORMS = ("{}", " {}", "\n{}", "({})", "{}.", "{}:")


def _trimmed(text: str) -> str:
    return text.strip().strip("().:").strip()


def option_words(prompt: Prompt) -> tuple[str, ...]:
    """The words whose first tokens stand for a prompt's options."""
    return tuple(prompt.choices or prompt.options)


def token_group(tokenizer: PreTrainedTokenizerBase, label: str) -> list[int]:
    """The tokens that spell a label whole; for a word of several tokens, its first that has content."""
    word = label.strip()
    encodings = [tokenizer.encode(form.replace("{}", word), add_special_tokens=False) for form in FORMS]
    pieces = {token: tokenizer.decode([token]) for encoding in encodings for token in encoding}
    whole = {token for token, piece in pieces.items() if word in (piece.strip(), _trimmed(piece))}
    group = set(whole)
    # The model mostly writes the spaced form, so that one must be covered even if another is whole.
    bare, spaced, *_ = encodings
    needed = [spaced] if whole else [bare, spaced]
    for encoding in needed:
        if not whole.intersection(encoding):
            group.update([token for token in encoding if _trimmed(pieces[token])][:1])
    unknown = tokenizer.unk_token_id in group and word != tokenizer.unk_token
    if unknown or not group:
        raise TrajectoryError(
            f"The model's vocabulary has no token for the option {label!r}. Use another label, or pass option_tokens=."
        )
    return sorted(group)


def token_groups(
    tokenizer: PreTrainedTokenizerBase,
    prompts: Iterable[Prompt],
    users_tokens: Mapping[str, int | Iterable[int]] | None,
    vocabulary_size: int,
) -> dict[str, list[int]]:
    """The token group of every option of these prompts, checked to be disjoint within a prompt."""
    examples = {option_words(prompt): prompt for prompt in prompts}
    labels = dict.fromkeys(label for options in examples for label in options)
    groups = {label: sorted(set(as_integers("option_tokens", ids))) for label, ids in (users_tokens or {}).items()}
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
                    "Score them whole with Prompt.cloze, use letters, or pass option_tokens=."
                )
    return groups


def single_token(tokenizer: PreTrainedTokenizerBase, token: str | int, vocabulary_size: int) -> int:
    """The id of a token that is given as an id or as its text."""
    ids = tokenizer.encode(token, add_special_tokens=False) if isinstance(token, str) else as_integers("token", token)
    if len(ids) != 1 or not 0 <= ids[0] < vocabulary_size:
        raise TrajectoryError(f"{token!r} is not one token of this model: it gives the ids {list(ids)}. Pass one id.")
    return int(ids[0])


def warn_of_misread_options(
    encoder: Encoder, encoded: Sequence[Encoded], groups: Mapping[str, list[int]], chosen_by_user: Collection[str]
) -> None:
    """Say where the token at the decision is not the option as the model would write it."""
    tokenizer = encoder.tokenizer
    labels = [label for label in groups if label not in chosen_by_user]
    spaced = {label: _pieces(tokenizer, f" {label.strip()}") for label in labels}
    several = [label for label in labels if sum(bool(_trimmed(piece)) for piece in spaced[label]) > 1]
    if several:
        first = next(piece for piece in spaced[several[0]] if _trimmed(piece))
        warn(
            f"{len(several)} option(s) have several tokens, and only the first token is scored: "
            f"{several[0]!r} is read as {first!r}, so any other continuation of that token counts for it. "
            "Score them whole with Prompt.cloze, or use letters as Prompt.multiple_choice does."
        )
    if not encoder.net.causal:
        return
    for item in encoded:
        if item.position != len(item.ids) - 1 or not item.prompt.text.endswith(" "):
            continue
        # An option such as a digit may follow a space that is a token of its own. Then the space is right.
        carries_its_space = any(spaced[label][0].strip() for label in option_words(item.prompt) if label in spaced)
        if carries_its_space and not tokenizer.decode([int(item.ids[-1])]).strip(" "):
            warn(
                f"{item.prompt.name} has a closing space, but the model writes that space as part of the option's "
                "token. After it the options are unlikely, and their margins are off. Remove the trailing space."
            )
            return


def _pieces(tokenizer: PreTrainedTokenizerBase, text: str) -> list[str]:
    return [tokenizer.decode([token]) for token in tokenizer.encode(text, add_special_tokens=False)]
