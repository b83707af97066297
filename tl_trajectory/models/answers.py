"""The tokens of answers that are scored whole, as lm-evaluation-harness cuts them."""

from dataclasses import dataclass

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..errors import TrajectoryError, warn
from ..prompts.joining import joined
from ..prompts.prompt import Prompt
from ..results.schema import Array
from .network import Network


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


def answer_tokens(
    net: Network, tokenizer: PreTrainedTokenizerBase, prompt: Prompt, context: str, gap: str, space: str
) -> list[AnswerTokens]:
    """The tokens of each choice, or of the open answer.

    Args:
        context: The text that is fed, templated, without `gap`.
        gap: The white space that ended it, which moves to the answer.
        space: What joins an answer that brings no white space of its own.
    """

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def after(earlier: str, n_earlier: int, text: str) -> list[int]:
        tokens = encode(earlier + text)[n_earlier:] if net.causal else encode(text)
        if tokenizer.unk_token_id in tokens and tokenizer.unk_token not in text:
            warn(f"{prompt.name}: the tokenizer lacks a part of {text!r}, which is scored as {tokenizer.unk_token}.")
        if not tokens:
            raise TrajectoryError(
                f"{prompt.name}: this tokenizer has no tokens of its own for the answer {text!r}. Spell it otherwise."
            )
        return tokens

    def spaced(text: str, space: str) -> str:
        return text if text[0].isspace() else space + text

    n_context = len(encode(context))
    if not prompt.ending:
        texts = prompt.choices or [str(prompt.answer)]
        return [AnswerTokens([], after(context, n_context, gap + spaced(text, space))) for text in texts]
    if net.kind == "encoder":
        raise TrajectoryError(f"{prompt.name} has an ending, which {net.name} cannot score. Put a mask in the blank.")
    answers = []
    for choice in prompt.choices:
        filled = joined(prompt.name, context + gap, choice, prompt.join).rstrip()
        filled_tokens = encode(filled)
        scored = after(filled, len(filled_tokens), spaced(prompt.ending, " "))
        answers.append(AnswerTokens(filled_tokens[n_context:], scored))
    return answers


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
