"""Finding prompts in rows of tokens that the user made, whatever their BOS and padding."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ...errors import TrajectoryError
from ...prompts.prompt import Prompt
from ...results.schema import Array
from .answers import is_scored_whole
from .tokens import Encoded, Encoder, Token, token_spans


def find_prompts(
    encoder: Encoder, prompts: Sequence[Prompt], tokens: Tensor, mask: Tensor | None
) -> list[tuple[Encoded, int]]:
    """For each prompt, the real tokens of its row, and their first column."""
    rows = np.atleast_2d(np.asarray(tokens.cpu()))
    if len(rows) != len(prompts) or (mask is not None and mask.numel() != rows.size):
        of_mask = "" if mask is None else f" and attention_mask {tuple(mask.shape)}"
        raise TrajectoryError(f"There are {len(prompts)} prompt(s), but tokens has shape {rows.shape}{of_mask}.")
    masks = [None] * len(rows) if mask is None else np.asarray(mask.cpu()).reshape(rows.shape)
    # Where BOS also pads, a row that needs no padding shows whether the rows have one.
    starts_with_bos = bool((rows[:, 0] == encoder.tokenizer.bos_token_id).all())
    return [
        _find_prompt(encoder, prompt, row, row_mask, starts_with_bos)
        for prompt, row, row_mask in zip(prompts, rows, masks, strict=True)
    ]


def _find_prompt(
    encoder: Encoder, prompt: Prompt, row: Array, mask: Array | None, starts_with_bos: bool
) -> tuple[Encoded, int]:
    if is_scored_whole(prompt):
        raise TrajectoryError(
            f"{prompt.name} has {prompt.answer_kind} answers, which need passes of their own. Use trace."
        )
    ours, _ = encoder.tokens_of(prompt)
    of_the_text = [index for index, (_, span) in enumerate(ours) if span is not None]
    core = ours[of_the_text[0] : of_the_text[-1] + 1]
    ids = row.tolist()
    text = _columns_of(prompt, [id for id, _ in core], ids)
    if mask is None:
        closing = [id for id, _ in ours[of_the_text[-1] + 1 :]]
        real = _unpadded(encoder, ids, text, closing, starts_with_bos)
    else:
        visible = np.flatnonzero(mask)
        if not len(visible) or text.start < visible[0] or text[-1] > visible[-1]:
            raise TrajectoryError(f"attention_mask hides a part of {prompt.name}.")
        real = range(visible[0], visible[-1] + 1)
    if encoder.net.causal and prompt.options and encoder.seam(prompt).n_moved:
        real = range(real.start, text.stop + len(ours) - of_the_text[-1] - 1)  # a closing space belongs to the answer
    opening: list[Token] = [(id, None) for id in ids[real.start : text.start]]
    real_ids = row[real.start : real.stop].astype(np.int32)
    return encoder.placed(prompt, real_ids, token_spans(prompt, opening + core)), real.start


def _columns_of(prompt: Prompt, wanted: list[int], ids: list[int]) -> range:
    for start in range(len(ids) - len(wanted) + 1):
        if ids[start : start + len(wanted)] == wanted:
            return range(start, start + len(wanted))
    raise TrajectoryError(
        f"The tokens of {prompt.name} are not in its row of tokens. Give the prompts in the rows' order, "
        "whole, and with the text that was tokenised."
    )


def _unpadded(encoder: Encoder, ids: list[int], text: range, closing: list[int], starts_with_bos: bool) -> range:
    """Without a mask, padding is told from a BOS or EOS of the same id by the `closing` tokens that we would add."""
    tokenizer = encoder.tokenizer
    pads = {tokenizer.pad_token_id, getattr(encoder.net.model.tokenizer, "pad_token_id", None)}
    is_closed = ids[text.stop : text.stop + len(closing)] == closing
    earliest_end = text.stop + len(closing) if is_closed else text.stop
    end = len(ids)
    while end > earliest_end and ids[end - 1] in pads:
        end -= 1
    start = 0
    while start < text.start and ids[start] in pads:
        start += 1
    if encoder.net.causal and start and starts_with_bos and ids[start - 1] == tokenizer.bos_token_id:
        start -= 1
    return range(start, end)
