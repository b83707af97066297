"""`trace`: one pass through the model that fills a run."""

from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...analysis.reporting.doubts import readout_warnings
from ...edits.base import Edits, as_edits
from ...errors import warn
from ...lenses.lens import LensChoice
from ...models.loading.load_model import Model, ModelOrName
from ...models.loading.origins import plain_tokenizer
from ...models.network import Network, turn_on
from ...models.text.tokens import Encoder
from ...prompts.collection import Prompts, as_prompts
from ...readout.vocabulary import TOP
from ...work.tasks import Task
from ..running import run_task
from ..session import open_session
from ..settings import ModelOptions, Settings, TokenizerOptions, refuse_unknown
from .keeping import Keep, Keeping, Vocabulary, prepare_run, run_task_of


def trace(
    model: ModelOrName,
    prompts: Prompts,
    *,
    edits: Edits = (),
    keep: Keep = ("states",),
    lens: LensChoice = "norm",
    position: int | str | None = None,
    out: str | Path | None = None,
    vocabulary: Vocabulary = None,
    top_tokens: int = TOP,
    **options: Unpack[ModelOptions],
) -> xr.Dataset:
    """Read every layer's decision for each prompt, and return the run, in the order given.

    Args:
        model: A `TransformerBridge`, a `HookedTransformer`, or a name for `load_model`. It is left
            as it was found, and hooks that are on it take part.
        prompts: `Prompt` objects or plain strings.
        edits: Interventions, which act in order.
        keep: What to store beside the scores. ``"states"``: compact logits, for geometry and probes.
            ``"residual"``: the raw stream and each branch's output. ``"vocabulary"``: top tokens,
            entropy and KL. ``"heads"``: the attention term by head and by span. Or the name of any hook
            point, whose activation at the decision position becomes the variable of that name.
        lens: ``"norm"`` (the model's own head), ``"raw"`` (without the final norm), the result
            of `fit_lens`, or the folder of a tuned lens.
        position: A token index, or a span whose last token is read. By default the last token;
            for BERT ``[MASK]`` or else ``[CLS]``; for T5 the first decoder step.
        out: A folder that is written as the work goes on. The same call resumes it.
        vocabulary: Restricts geometry and distributions to these tokens, or to the K most
            frequent in the prompts.
        top_tokens: How many ``"vocabulary"`` stores for each layer. Giving it keeps ``"vocabulary"``.
        **options: The following, which every experiment takes too.

    Keyword Args:
        bos: Force the BOS token on or off; by default the tokenizer decides.
        eos: Append the EOS token.
        chat: Apply the chat template. The span ``cue`` is then the start of the assistant's message.
        system: A system message, with `chat`.
        chat_template_kwargs: Arguments of the template, such as ``{"enable_thinking": False}``.
        chat_date: The date for a template that holds one, such as ``"2026-01-31"``. By default it is
            2024-07-26, or the one with which `out` was begun.
        max_tokens: A limit below the model's own.
        too_long: ``"error"``, ``"cut"`` (from the left), ``"cut_end"`` or ``"skip"``.
        option_tokens: Token ids by option label, in place of the automatic groups.
        transfer: Use a lens that was fitted on other weights, which is otherwise refused. The result records it.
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
    prompts = as_prompts(prompts)
    edits = as_edits(edits)
    keeping = Keeping.of(keep, vocabulary, top_tokens)
    settings = Settings.of({**options, "lens": lens, "position": position, "out": out}, prompts)

    def build(model: Model) -> Task:
        session = open_session(model, prompts, settings, edits, needs_rows=keeping.needs_rows)
        return run_task_of(session, keeping, *prepare_run(session, keeping))

    run = run_task(model, settings, build)
    # Elsewhere than at the model's own decision, it is no surprise if the options are unlikely.
    if position is None and settings.stack != "encoder" and lens != "raw":
        for note in readout_warnings(run):
            warn(f"{run.attrs['model']}: {note}")
    return run


class Tokens(NamedTuple):
    """A batch as `trace` would feed it, padded on the right."""

    ids: Tensor
    attention_mask: Tensor
    position: Tensor
    pieces: list[list[str]]


def tokenize(model: Model, prompts: Prompts, **options: Unpack[TokenizerOptions]) -> Tokens:
    """The token ids, mask, decision positions and token texts that `trace` uses under these options.

    Example:
        >>> batch = tlt.tokenize(model, prompts[:2])
        >>> logits = model(batch.ids, attention_mask=batch.attention_mask)
    """
    refuse_unknown(options, TokenizerOptions.__annotations__)
    prompts = as_prompts(prompts)
    settings = Settings.of(options, prompts)
    with turn_on(model):
        net = Network(model, settings.stack)
        tokenizer = settings.tokenizer or plain_tokenizer(model)
        encoded = Encoder(net, tokenizer, settings).encode_all(prompts)
    lengths = np.array([len(row.ids) for row in encoded])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, tokenizer.pad_token_id or 0)
    ids[mask] = np.concatenate([row.ids for row in encoded])
    positions = [row.position for row in encoded]
    tensors = [torch.as_tensor(values, dtype=torch.long, device=net.device) for values in (ids, mask, positions)]
    pieces = [[tokenizer.decode([token]) for token in row.ids.tolist()] for row in encoded]
    return Tokens(tensors[0], tensors[1], tensors[2], pieces)
