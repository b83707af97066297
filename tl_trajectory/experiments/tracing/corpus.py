"""Plain texts as rows of tokens."""

from collections.abc import Sequence

import numpy as np

from ...models.text.tokens import Encoded, Encoder
from ...prompts.prompt import Prompt, without_answer


def rows_of(encoder: Encoder, prompts: Sequence[Prompt], row_tokens: int | None) -> list[Encoded]:
    """For a decoder, a text without options is split into rows of this length, each of which opens with any BOS."""
    rows = []
    for prompt in prompts:
        bare = without_answer(prompt)
        if row_tokens is None or prompt.options or encoder.chat or not encoder.net.causal:
            rows.append(encoder.encode(bare))
            continue
        ids = encoder.encode(bare, whole=True).ids
        opening = ids[: int(ids[0] == encoder.tokenizer.bos_token_id)]
        length = min(row_tokens, encoder.limit or row_tokens) - len(opening)
        for start in range(len(opening), len(ids), length):
            row = np.concatenate([opening, ids[start : start + length]])
            rows.append(Encoded(bare, row, len(row) - 1, {}))
    return rows
