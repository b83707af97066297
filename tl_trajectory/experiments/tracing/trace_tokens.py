"""`trace_tokens`: a row for every position."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import xarray as xr
from torch import Tensor

from ...edits.base import Edits, as_edits
from ...engine.reading import Captured
from ...errors import TrajectoryError, check_text, is_integer
from ...models.loading.load_model import Model, ModelOrName
from ...models.text.answers import Continuation
from ...models.text.tokens import Encoded, Encoder
from ...prompts.children import child_of, require_free
from ...prompts.collection import Prompts, as_prompts
from ...prompts.hashing import digest
from ...prompts.prompt import Prompt, without_answer
from ...readout.runs import RunSheet
from ...readout.vocabulary import TOP
from ...results.schema import Array
from ...work.options import AllOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Task
from ..running import run_task
from ..session import open_session
from .keeping import Keep, Keeping, run_task_of

TokenIds = Tensor | Array | Sequence[int] | Sequence[Sequence[int]]
NO_ANSWER = -1
SHOWN = 12  # the tokens, up to its own, that a row's text shows


@takes_options
def trace_tokens(
    model: ModelOrName,
    prompts: Prompts | TokenIds,
    span: str | None = None,
    *,
    edits: Edits = (),
    keep: Keep = (),
    top_tokens: int = TOP,
    **options: Unpack[AllOptions],
) -> xr.Dataset:
    """Read every position in one pass: a run with a row for each, whose open answer is the next token.

    `parent` is the prompt's id, `position` the token's index, `token` its text, and `text` the few tokens up to it.
    The last row's answer is the first token of the prompt's open answer. Without one it follows the model's top token.
    Each row is what `trace` gives on that prefix alone, also under `edits`.

    Args:
        model: A decoder; see `trace`.
        prompts: Texts or prompts. Or token ids, which are fed as they are: one row, or several without padding.
        span: Only the positions of this span.
        **options: These and the other arguments are those of `trace`.

    Example:
        >>> rows = tlt.trace_tokens(model, "What is the")
        >>> list(rows.answer.values[-2:])
        [' the', '']
    """
    rows_of_ids, prompts = _as_ids_or_prompts(prompts)
    require_free(prompts, ["token"])
    check_text("span", span)
    edits = as_edits(edits)
    keeping = Keeping.of(keep, None, top_tokens)
    settings = Settings.of(options, prompts)
    if settings.position is not None or (rows_of_ids and (settings.chat or settings.eos or settings.bos is not None)):
        raise TrajectoryError("trace_tokens takes no position=, and adds nothing to token ids. Leave that option out.")

    def tokenise(encoder: Encoder, rewritten: list[Prompt]) -> list[Encoded]:
        net = encoder.net
        if not net.causal:
            raise TrajectoryError(f"The tokens of {net.name} also see those after them, so none predicts the next.")
        if rows_of_ids:
            parents = [_from_ids(encoder, prompt, ids) for prompt, ids in zip(prompts, rows_of_ids, strict=True)]
        else:
            encoder.require_clear_start()
            parents = encoder.encode_all(list(map(_open_or_bare, rewritten)))
        shares_row = not (edits or net.user_hooks())  # a function could look at the tokens after a position
        return [row for parent in parents for row in _rows(encoder, parent, span, shares_row)]

    def build(model: Model) -> Task:
        session = open_session(
            model, prompts, settings, edits, tokenise=tokenise, needs=keeping.needs, components=[keeping.features]
        )
        n_rows = len(session.encoded)
        task = run_task_of(session, keeping, _TokenSheet, rows="tokens")
        return replace(task, outline=replace(task.outline, order=np.arange(n_rows), cost=np.ones(n_rows)))

    return run_task(model, settings, build)


def _as_ids_or_prompts(inputs: Any) -> tuple[list[Array], list[Prompt]]:
    if isinstance(inputs, Tensor | np.ndarray):
        inputs = inputs.tolist()
    if isinstance(inputs, Prompt | str | dict) or hasattr(inputs, "columns") or not isinstance(inputs, Iterable):
        return [], as_prompts(inputs)
    items = list(inputs)
    if not items or isinstance(items[0], Prompt | str):
        return [], as_prompts(items)
    rows = [items] if is_integer(items[0]) else [row.tolist() if hasattr(row, "tolist") else row for row in items]
    if not all(isinstance(row, Sequence) and row and all(map(is_integer, row)) for row in rows):
        raise TrajectoryError("Token ids must be a list of integers, or several such lists, none of them empty.")
    return [np.array(row, np.int64) for row in rows], as_prompts([Prompt(f"token ids {digest(row)}") for row in rows])


def _from_ids(encoder: Encoder, prompt: Prompt, ids: Array) -> Encoded:
    size = encoder.net.model.cfg.d_vocab
    if ids.min() < 0 or ids.max() >= size:
        raise TrajectoryError(f"Token ids run from 0 to {size - 1}, but these run from {ids.min()} to {ids.max()}.")
    if encoder.limit and len(ids) > encoder.limit:
        raise TrajectoryError(f"A row has {len(ids)} token ids, but the limit is {encoder.limit}. Cut it yourself.")
    return Encoded(prompt, ids.astype(np.int32), len(ids) - 1, {})


def _open_or_bare(prompt: Prompt) -> Prompt:
    return prompt if prompt.answer_kind == "open" else without_answer(prompt)


def _rows(encoder: Encoder, parent: Encoded, span: str | None, shares_row: bool) -> list[Encoded]:
    decode = encoder.tokenizer.decode
    ids = parent.ids.tolist()
    next_tokens = [*ids[1:], parent.continuations[0].targets[0] if parent.continuations else NO_ANSWER]
    rows = []
    positions = range(len(ids)) if span is None else parent.span(span)
    for position in positions:
        target = next_tokens[position]
        prompt = child_of(
            parent.prompt,
            position,
            {"token": decode([ids[position]])},
            text=decode(ids[max(0, position + 1 - SHOWN) : position + 1]),
            answer="" if target == NO_ANSWER else decode([target]) or f"<{target}>",
        )
        prefix = parent.ids[: position + 1]
        spans = {name: range(tokens.start, min(tokens.stop, position + 1)) for name, tokens in parent.spans.items()}
        answer = Continuation(parent.ids if shares_row else prefix, (position,), (target,))
        rows.append(Encoded(prompt, prefix, position, spans, parent.n_cut, (answer,), whole_spans=parent.spans))
    return rows


class _TokenSheet(RunSheet):
    """Gives a row without a next token the model's own top token to follow."""

    def consume(self, captured: Captured) -> None:
        unembedding = self.readout.scorer.lens.unembedding
        last_outputs = captured.values["output"][self.readout.sites.n_layers - 1]
        for member, place in zip(captured.members, captured.first_places().tolist(), strict=True):
            part = self.parts[member]
            (answer,) = part.encoded.continuations
            if answer.targets == (NO_ANSWER,):
                top = int(unembedding.logits(unembedding.features(last_outputs[place][None])).argmax())
                followed = replace(part.encoded, continuations=(replace(answer, targets=(top,)),))
                self.parts[member] = part._replace(encoded=followed)
        super().consume(captured)
