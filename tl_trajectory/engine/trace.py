"""`trace`: one pass through the model that fills a run."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..analysis.doubts import readout_warnings
from ..edits.base import Edit, as_edits
from ..errors import TrajectoryError, check_choice, check_count, refuse_mapping, warn
from ..models.basis import Basis, basis_of
from ..models.network import Network, turn_on
from ..models.options import single_token
from ..models.origins import plain_tokenizer
from ..models.tokens import Encoder
from ..prompts.prompt import Prompts, as_prompts
from ..results.schema import Array, Variables, fill
from ..work.tasks import Outline, Task, Tick
from .options import Options
from .readout import KEEP, Readout
from .running import run_task
from .session import Session

Vocabulary = int | Iterable[int | str] | None


def trace(
    model: Any,
    prompts: Prompts,
    *,
    edits: Edit | Iterable[Edit] = (),
    keep: str | Iterable[str] = ("states",),
    lens: str | Path = "norm",
    position: int | str | None = None,
    out: str | Path | None = None,
    vocabulary: Vocabulary = None,
    **options: Any,
) -> xr.Dataset:
    """Read every layer's decision for each prompt, and return the run, in the order given.

    Args:
        model: A `TransformerBridge`, a `HookedTransformer`, or a name for `load_model`. It is left
            as it was found, and hooks that are on it take part.
        prompts: `Prompt` objects or plain strings.
        edits: Interventions, which act in order.
        keep: What to store beside the scores. ``"states"``: compact logits, for geometry and probes.
            ``"residual"``: the raw stream and each branch's output. ``"vocabulary"``: top tokens,
            entropy and KL. ``"heads"``: the attention term by head and by span.
        lens: ``"norm"`` (the model's own head), ``"raw"`` (without the final norm), or the folder
            of a tuned lens.
        position: A token index, or a span whose last token is read. By default the last token;
            for BERT ``[MASK]`` or else ``[CLS]``; for T5 the first decoder step.
        out: A folder that is written as the work goes on. The same call resumes it.
        vocabulary: Restricts geometry and distributions to these tokens, or to the K most
            frequent in the prompts.
        **options: The following, which every experiment takes too.

    Keyword Args:
        bos: Force the BOS token on or off; by default the tokenizer decides.
        eos: Append the EOS token.
        chat: Apply the chat template. The span ``cue`` is then the start of the assistant's message.
        system: A system message, with `chat`.
        chat_template_kwargs: Arguments of the template, such as ``{"enable_thinking": False}``.
        chat_date: The date for a template that holds one, such as ``"2026-01-31"``. By default today,
            or the day on which `out` was begun.
        max_tokens: A limit below the model's own.
        too_long: ``"error"``, ``"cut"`` (from the left), ``"cut_end"`` or ``"skip"``.
        option_tokens: Token ids by option label, in place of the automatic groups.
        stack: ``"encoder"`` traces the encoder of an encoder-decoder.
        tokenizer: In place of the model's published one.
        load: Arguments for `load_model`, where `model` is a name.
        layout: ``"plain"`` turns every shortcut off.
        batch_size: The most prompts in a batch.
        batch_tokens: The most tokens in a batch.
        progress: Show a bar on work that takes more than two seconds.
        overwrite: Start `out` again.
        workers: Spread the work over this many Ray workers.
        shard: ``(i, n)`` runs and returns only part i of n; see `merge`.

    Example:
        >>> run = tlt.trace(model, prompts)
        >>> run.margin.dims
        ('prompt', 'layer')
    """
    settings = Options.of({**options, "lens": lens, "position": position, "out": out})
    given, applied, kept = as_prompts(prompts), as_edits(edits), as_keep(keep)
    words = as_vocabulary(vocabulary)

    def build(model: Any) -> Task:
        session = Session(model, given, settings, applied, whole_rows="heads" in kept)
        readout, frame = prepare_run(session, kept, words, edited=session.plan.edits_stream or bool(session.user_hooks))

        def compute(rows: Array, tick: Tick) -> Variables:
            jobs, found = session.plan.jobs([session.encoded[row] for row in rows]), Variables()
            for indices, (captured,) in session.run(jobs, readout.request()):
                batch = readout([jobs[i] for i in indices], captured, frame.isel(prompt=rows[indices]))
                fill(found, len(rows), indices, batch)
                tick(len(indices))
            return found

        return Task(Outline(frame, session.order(), session.lengths(), readout.bytes_per_prompt()), compute)

    run = run_task(model, settings, build)
    # Elsewhere than at the model's own decision, it is no surprise if the options are unlikely.
    if position is None and settings.stack != "encoder" and lens != "raw":
        for note in readout_warnings(run):
            warn(f"{run.attrs['model']}: {note}")
    return run


def as_vocabulary(vocabulary: Vocabulary) -> Vocabulary:
    """The argument, in a form that can be read more than once."""
    if isinstance(vocabulary, str):
        raise TrajectoryError("vocabulary= takes a number or a list of tokens, not one text.")
    return tuple(vocabulary) if isinstance(vocabulary, Iterable) else vocabulary


def as_keep(keep: str | Iterable[str]) -> list[str]:
    """The checked entries of `keep`, in a fixed order."""
    refuse_mapping("keep", keep, "a list of names")
    given = [keep] if isinstance(keep, str) else list(keep)
    for name in given:
        check_choice("keep", name, KEEP)
    return [name for name in KEEP if name in given]


def prepare_run(
    session: Session, keep: Sequence[str], vocabulary: Vocabulary, **parts: bool
) -> tuple[Readout, xr.Dataset]:
    """The readout of a run, and its frame."""
    tokens = _restricted(session, vocabulary)
    if tokens and not {"states", "vocabulary"}.intersection(keep):
        raise TrajectoryError('vocabulary= affects only keep="states" and keep="vocabulary". Keep one of them.')
    basis: Basis | None = basis_of(session.head, tokens) if "states" in keep or tokens else None
    readout = Readout(session, keep, basis, **parts)
    return readout, readout.describe(session.frame("run", keep=json.dumps(keep), vocabulary=json.dumps(tokens)))


def _restricted(session: Session, vocabulary: Vocabulary) -> list[int] | None:
    if vocabulary is None:
        return None
    if isinstance(vocabulary, Iterable):
        tokens = {single_token(session.tokenizer, token, len(session.head.weight)) for token in vocabulary}
    else:
        check_count("vocabulary", vocabulary, 2)
        counts = Counter(token for encoded in session.encoded for token in encoded.ids.tolist())
        if len(counts) < vocabulary:
            raise TrajectoryError(f"vocabulary={vocabulary}, but the prompts hold only {len(counts)} distinct tokens.")
        tokens = set(sorted(counts, key=lambda token: (-counts[token], token))[:vocabulary])
    if len(tokens) < 2:
        raise TrajectoryError("A restricted vocabulary needs at least two tokens.")
    return sorted(tokens)


class Tokens(NamedTuple):
    """A batch as `trace` would feed it, padded on the right."""

    ids: Tensor
    attention_mask: Tensor
    position: Tensor
    pieces: list[list[str]]


def tokenize(model: Any, prompts: Prompts, **options: Any) -> Tokens:
    """The token ids, mask, decision positions and token texts that `trace` uses under these options.

    Example:
        >>> batch = tlt.tokenize(model, prompts[:2])
        >>> logits = model(batch.ids, attention_mask=batch.attention_mask)
    """
    settings = Options.of(options)
    with turn_on(model):
        net, tokenizer = Network(model, settings.stack), settings.tokenizer or plain_tokenizer(model)
        encoded, _ = Encoder(net, tokenizer, settings).encode_all(as_prompts(prompts))
    lengths = np.array([len(item.ids) for item in encoded])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, tokenizer.pad_token_id or 0)
    ids[mask] = np.concatenate([item.ids for item in encoded])
    positions = [item.position for item in encoded]
    ids_, mask_, positions_ = (torch.as_tensor(x, dtype=torch.long, device=net.device) for x in (ids, mask, positions))
    return Tokens(ids_, mask_, positions_, [[tokenizer.decode([id]) for id in item.ids.tolist()] for item in encoded])
