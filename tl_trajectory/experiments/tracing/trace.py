"""`trace`: one pass through the model that fills a run."""

from typing import NamedTuple, Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...analysis.reporting.doubts import warn_of_readout
from ...edits.base import Edits, as_edits
from ...models.loading.load_model import Model, ModelOrName
from ...models.network import Network, turn_on
from ...models.text.tokens import Encoder
from ...prompts.collection import Prompts, as_prompts
from ...readout.vocabulary import TOP
from ...work.options import AllOptions, TokenOptions
from ...work.settings import Settings, takes_options
from ...work.tasks import Task
from ..running import run_task
from ..session import open_session
from .keeping import Keep, Keeping, Vocabulary, run_task_of

OPTIONS = "Keyword Args:"


@takes_options
def trace(
    model: ModelOrName,
    prompts: Prompts,
    *,
    edits: Edits = (),
    keep: Keep = ("states",),
    vocabulary: Vocabulary = None,
    top_tokens: int = TOP,
    **options: Unpack[AllOptions],
) -> xr.Dataset:
    """Read every layer's decision for each prompt, and return the run, in the order given.

    Args:
        model: A `TransformerBridge`, a `HookedTransformer`, or a name for `load_model`. It is left
            as it was found, and hooks that are on it take part.
        prompts: `Prompt` objects or plain strings.
        edits: Interventions, which act in order.
        keep: What to store beside the scores. ``"states"``: compact logits, for geometry and probes.
            ``"residual"``: the raw stream and each branch's output. ``"vocabulary"``: top tokens,
            entropy and KL. ``"heads"``: the attention term by head and by span. ``"patterns"``: where each
            head attends. ``"experts"``, of a mixture, or `Features`: their weights or activations, and their direct
            parts in the margin. Or the name of any hook point, whose activation at the decision position becomes the
            variable of that name.
        vocabulary: Restricts geometry and distributions to these tokens, or to the K most
            frequent in the prompts.
        top_tokens: How many ``"vocabulary"`` stores for each layer. Giving it keeps ``"vocabulary"``.
        **options: The following, which every experiment takes too.

    Keyword Args:

    Example:
        >>> run = tlt.trace(model, prompts)
        >>> run.margin.dims
        ('prompt', 'layer')
    """
    prompts = as_prompts(prompts)
    edits = as_edits(edits)
    keeping = Keeping.of(keep, vocabulary, top_tokens)
    settings = Settings.of(options, prompts)

    def build(model: Model) -> Task:
        session = open_session(model, prompts, settings, edits, needs=keeping.needs, components=[keeping.features])
        return run_task_of(session, keeping)

    run = run_task(model, settings, build)
    # Elsewhere than at the model's own decision, it is no surprise if the options are unlikely.
    if settings.position is None and settings.stack != "encoder" and settings.lens != "raw":
        warn_of_readout(run)
    return run


trace.__doc__ = str(trace.__doc__).replace(OPTIONS, OPTIONS + str(Settings.__doc__).partition(OPTIONS)[2])


class Tokens(NamedTuple):
    """A batch as `trace` would feed it, padded on the right."""

    ids: Tensor
    attention_mask: Tensor
    position: Tensor
    pieces: list[list[str]]


@takes_options
def tokenize(model: Model, prompts: Prompts, **options: Unpack[TokenOptions]) -> Tokens:
    """The token ids, mask, decision positions and token texts that `trace` uses under these options.

    Example:
        >>> batch = tlt.tokenize(model, prompts[:2])
        >>> logits = model(batch.ids, attention_mask=batch.attention_mask)
    """
    prompts = as_prompts(prompts)
    settings = Settings.of(options, prompts)
    with turn_on(model):
        net = Network(model, settings.stack)
        encoder = Encoder(net, settings)
        encoded = encoder.encode_all(prompts)
    lengths = np.array([len(row.ids) for row in encoded])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, encoder.tokenizer.pad_token_id or 0)
    ids[mask] = np.concatenate([row.ids for row in encoded])
    positions = [row.position for row in encoded]
    tensors = [torch.as_tensor(values, dtype=torch.long, device=net.device) for values in (ids, mask, positions)]
    pieces = [[encoder.tokenizer.decode([token]) for token in row.ids.tolist()] for row in encoded]
    return Tokens(tensors[0], tensors[1], tensors[2], pieces)
