"""The tokens of answers that are scored whole, and the passes that score them."""

from dataclasses import dataclass, replace

import numpy as np

from ...errors import TrajectoryError
from ...prompts.prompt import Prompt
from ...results.schema import Array
from ..network import Network
from .seams import Seam, Speller


@dataclass(frozen=True, slots=True)
class Continuation:
    """One pass that scores one answer.

    Attributes:
        ids: All that is fed.
        reads: For each of `targets`, the position of the traced stack that predicts it.
        steps: What an encoder-decoder's decoder is fed after its start token.
    """

    ids: Array
    reads: tuple[int, ...]
    targets: tuple[int, ...]
    steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class AnswerTokens:
    """What follows a prompt's context in one pass: tokens that are only fed, and then those that are scored."""

    fed: list[int]
    scored: list[int]


def is_scored_whole(prompt: Prompt) -> bool:
    """Whether a prompt's answers are continuations of its text."""
    return prompt.answer_kind in ("whole", "open")


def answer_tokens(speller: Speller, prompt: Prompt, context: str, seam: Seam) -> list[AnswerTokens]:
    """The tokens of each choice, or of the open answer. `context` is the text that they follow, templated."""
    net = speller.net
    context_ids = speller.encode(context)
    texts = prompt.choices or prompt.options or [str(prompt.answer)]
    if not prompt.ending:
        return [AnswerTokens([], _scored(speller, prompt, context, context_ids, seam, text)) for text in texts]
    if net.kind == "encoder":
        raise TrajectoryError(f"{prompt.name} has an ending, which {net.name} cannot score. Put a mask in the blank.")
    answers = []
    for choice in texts:
        spelled = replace(seam, runs_on=True).spelled(prompt, choice) if context else choice
        filling = spelled.rstrip(" ")
        fed = speller.behind(context, context_ids, filling) or speller.apart(context, filling)
        later_seam = Seam.after(context + spelled, prompt.join, net.causal)
        filled = context + filling
        ending = _scored(speller, prompt, filled, speller.encode(filled), later_seam, prompt.ending)
        answers.append(AnswerTokens(fed, ending))
    return answers


def _scored(speller: Speller, prompt: Prompt, context: str, context_ids: list[int], seam: Seam, text: str) -> list[int]:
    spelled = seam.spelled(prompt, text)
    together = speller.encode(spelled) if speller.net.single_step else speller.behind(context, context_ids, spelled)
    tokens = together or speller.apart(context, spelled)
    if not tokens:
        raise TrajectoryError(
            f"{prompt.name}: this tokenizer has no tokens of its own for the answer {text!r}. Spell it otherwise."
        )
    if speller.lacks_a_part(tokens, text):
        raise TrajectoryError(
            f"{prompt.name}: this tokenizer lacks a part of the answer {text!r}, which would be scored as "
            f"{speller.tokenizer.unk_token}. Spell it otherwise, or leave the prompt out."
        )
    return tokens


def room_needed(net: Network, answers: list[AnswerTokens]) -> int:
    """How many tokens the longest pass has beyond the context's."""
    lengths = [len(answer.fed) + (0 if net.single_step else len(answer.scored) - 1) for answer in answers]
    return max(lengths, default=0)


def continuation(net: Network, context: Array, position: int, n_closing: int, answer: AnswerTokens) -> Continuation:
    """The pass of one answer. The context's last `n_closing` tokens are special, such as T5's closing one."""
    targets = tuple(answer.scored)
    if net.single_step:
        ids = _inserted(context, len(context) - n_closing, answer.fed)
        return Continuation(ids, tuple(range(len(targets))), targets, targets[:-1])
    if net.kind == "encoder":  # one mask for each token, all predicted in one pass
        ids = _inserted(context, position, [context[position]] * (len(targets) - 1))
        return Continuation(ids, tuple(range(position, position + len(targets))), targets)
    ids = _inserted(context, len(context), [*answer.fed, *targets[:-1]])
    return Continuation(ids, tuple(range(len(ids) - len(targets), len(ids))), targets)


def _inserted(ids: Array, at: int, more: list[int]) -> Array:
    """Without more tokens it is the very same array, so that such passes are shared."""
    return np.insert(ids, at, more) if more else ids
