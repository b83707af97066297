"""`from_cache`: a run from activations that the user has already cached."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ..edits.plan import Job
from ..errors import TrajectoryError
from ..models.network import Network, taking_turns
from ..models.tokens import Encoded, Encoder
from ..models.wiring import CheckFailed, expect_equal
from ..prompts.prompt import Prompts, as_prompts
from ..results.schema import with_variables
from ..results.selection import with_setup
from .options import Options
from .passes import Captured
from .selfcheck import outputs
from .session import Session
from .trace import Vocabulary, as_keep, as_vocabulary, prepare_run


@taking_turns
def from_cache(
    model: Any,
    cache: Mapping[str, Tensor],
    prompts: Prompts,
    *,
    tokens: Tensor,
    attention_mask: Tensor | None = None,
    keep: str | Iterable[str] = ("states",),
    lens: str | Path = "norm",
    vocabulary: Vocabulary = None,
    **options: Any,
) -> xr.Dataset:
    """The run that `trace` would give, from the user's own `ActivationCache`.

    The cache needs block 0's `hook_resid_pre` and every `hook_resid_post`; `decompose` also needs
    the attention and MLP outputs. Each prompt is looked up in its row, whatever its BOS and padding.

    Args:
        model: The model that filled the cache.
        cache: Activations by hook name.
        prompts: One for each row.
        tokens: The ids that were run.
        attention_mask: Their mask, if they had one.
        keep: See `trace`; ``"heads"`` is not offered.
        lens: See `trace`.
        vocabulary: See `trace`.
        **options: See `trace`; for instance `position`, `stack` and `chat`.

    Example:
        >>> ids = tlt.tokenize(model, prompts[0]).ids
        >>> _, cache = model.run_with_cache(ids)
        >>> one = tlt.from_cache(model, cache, prompts[0], tokens=ids)
    """
    given, kept, offsets = as_prompts(prompts), as_keep(keep), list[int]()
    if "heads" in kept or options.keys() & {"out", "workers", "shard"}:
        raise TrajectoryError('from_cache takes no keep="heads", out, workers or shard. Use trace for those.')

    def align(encoder: Encoder) -> list[Encoded]:
        rows = encoder.align(given, tokens, attention_mask)
        offsets.extend(0 if encoder.net.single_step else offset for _, offset in rows)
        return [encoded for encoded, _ in rows]

    session = Session(model, given, Options.of({**options, "lens": lens, "layout": "plain"}), tokenise=align)
    net, wiring = session.net, session.wiring
    columns = [encoded.position + offset for encoded, offset in zip(session.encoded, offsets, strict=True)]
    captured = _captured(net, wiring.sites, cache, columns, tokens.shape[-1])
    if not captured["output"].isfinite().all():
        row, layer, _ = (~captured["output"].isfinite()).nonzero()[0].tolist()
        raise TrajectoryError(f"{given[row].name} has NaN or infinite activations at layer {layer} of the cache.")
    if attention_mask is None:
        padding = offsets if net.causal else [tokens.shape[-1] - len(encoded.ids) for encoded in session.encoded]
        _require_unseen_padding(session, captured, padding)
    branches = wiring.block is not None and wiring.sites.keys() - {"input"} <= captured.keys()
    edited = branches and not _adds_up(session, captured)
    readout, frame = prepare_run(session, kept, as_vocabulary(vocabulary), edited=edited, branches=branches)
    with torch.no_grad():
        variables = readout([Job(encoded) for encoded in session.encoded], captured, frame)
    hooks = "changes to the stream in the cache" if edited else frame.attrs["user_hooks"]
    return with_setup(with_variables(frame, variables).assign_attrs(layout="cache", layout_reason="", user_hooks=hooks))


def _captured(net: Network, sites: dict[str, str], cache: Any, columns: list[int], width: int) -> Captured:
    """Every site that the cache holds for all layers, under any of its names."""
    names = defaultdict(list)
    for name, point in net.points.items():
        names[point].append(name)
    held = set(cache.keys())

    def read(layer: int, suffix: str) -> Tensor | None:
        name = next((name for name in names[net.points[net.hook(layer, suffix)]] if name in held), None)
        if name is None:
            return None
        values = cache[name].detach()
        values = values[None] if values.ndim == 2 else values  # made with remove_batch_dim
        if len(values) != len(columns) or (values.shape[1] != width and not net.single_step):
            raise TrajectoryError(
                f"The cache's {name} has shape {tuple(values.shape)}, but tokens has {(len(columns), width)}. "
                "Pass the tokens that filled it, and keep all positions."
            )
        picked: Tensor = values[range(len(columns)), columns].to(net.device)
        return picked

    found: dict[str, list[Any]] = {
        site: [read(i, suffix) for i in range(net.n_layers)] for site, suffix in sites.items()
    }
    needed = {net.hook(0, sites["input"]): found["input"][0]}
    needed |= {net.hook(i, sites["output"]): values for i, values in enumerate(found["output"])}
    if missing := [name for name, values in needed.items() if values is None]:
        raise TrajectoryError(
            f"The cache lacks {missing[0]}. It needs hook_resid_pre of block 0 and every hook_resid_post."
        )
    whole = {site: torch.stack(parts, 1) for site, parts in found.items() if all(part is not None for part in parts)}
    return whole | {"embedding": found["input"][0][:, None]}


def _require_unseen_padding(session: Session, captured: Captured, padding: list[int]) -> None:
    """Without a mask the model may have attended to the padding. The row with the most of it shows whether it did."""
    row = int(np.argmax(padding))
    if padding[row] == 0:
        return
    alone = outputs(session.runner, [Job(session.encoded[row])])[0]
    try:
        expect_equal(session.net, captured["output"][row], alone, "")
    except CheckFailed:
        raise TrajectoryError(
            f"{session.prompts[row].name} is padded, and its cached activations differ from those of the prompt "
            "alone, so the model probably attended to the padding. Run it with an attention_mask, and pass that here."
        ) from None


def _adds_up(session: Session, captured: Captured) -> bool:
    """Whether the branches account for the whole stream, or a hook wrote to it as well."""
    previous = torch.cat([captured["embedding"], captured["output"][:, :-1]], 1)
    stream = captured.get("input", previous)
    written = captured.get("after_mlp", sum((captured[name] for name in session.wiring.branches), stream))
    try:
        expect_equal(session.net, torch.cat([stream, written]), torch.cat([previous, captured["output"]]), "")
    except CheckFailed:
        return False
    return True
