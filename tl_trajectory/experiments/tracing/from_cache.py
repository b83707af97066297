"""`from_cache`: a run from activations that the user has already cached."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from ...engine.jobs import Job
from ...engine.reading import Captured
from ...engine.recording import outputs
from ...errors import TrajectoryError
from ...models.loading.load_model import Model
from ...models.network import Network, taking_turns
from ...models.text.aligning import find_prompts
from ...models.text.tokens import OR_FIRST, Encoded, Encoder
from ...models.wiring.capabilities import distance
from ...models.wiring.sites import Site
from ...prompts.collection import Prompts, as_prompts
from ...readout.runs import RunSheet
from ...readout.stages import MIDPOINTS, Stages
from ...results.schema import with_variables
from ...results.setups import with_setup
from ...work.options import CacheOptions
from ...work.settings import Settings, takes_options
from ..session import Session, open_session
from .keeping import Keep, Keeping, Vocabulary, prepare_run


@takes_options
@taking_turns
def from_cache(
    model: Model,
    cache: Mapping[str, Tensor],
    prompts: Prompts,
    *,
    tokens: Tensor,
    attention_mask: Tensor | None = None,
    keep: Keep = ("states",),
    vocabulary: Vocabulary = None,
    **options: Unpack[CacheOptions],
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
        keep: See `trace`; heads, patterns, features and hook points are not offered.
        vocabulary: See `trace`.
        **options: Those of `trace` for the lens and for tokens; for instance `position`, `stack` and `chat`.

    Example:
        >>> ids = tlt.tokenize(model, prompts[0]).ids
        >>> _, cache = model.run_with_cache(ids)
        >>> one = tlt.from_cache(model, cache, prompts[0], tokens=ids)
    """
    prompt_list = as_prompts(prompts)
    keeping = Keeping.of(keep, vocabulary)
    settings = replace(Settings.of(options, prompt_list), layout="plain")
    if keeping.needs.rows or keeping.hook_points or keeping.features:
        raise TrajectoryError("from_cache keeps no heads, patterns, features or hook point. Use trace for those.")
    offsets: list[int] = []

    def align(encoder: Encoder, _: object) -> list[Encoded]:
        if found := encoder.of_several_tokens(prompt_list):
            prompt, word = found
            raise TrajectoryError(
                f"{prompt.name} has the option {word!r} of several tokens, which needs a pass of its own. "
                f"Use trace{OR_FIRST}"
            )
        rows = find_prompts(encoder, prompt_list, tokens, attention_mask)
        offsets.extend(0 if encoder.net.single_step else offset for _, offset in rows)
        return [encoded for encoded, _ in rows]

    session = open_session(model, prompt_list, settings, tokenise=align)
    wiring = session.scope.wiring
    width = tokens.shape[-1]
    columns = [encoded.position + offset for encoded, offset in zip(session.encoded, offsets, strict=True)]
    inner = [*wiring.branches, *(name for name in MIDPOINTS if wiring.sites.has(name))]
    captured = _captured(session, partial(_cached, session.net, cache, columns, width), inner)
    if not (is_finite := captured.stack("output").isfinite()).all():
        row, layer, _ = (~is_finite).nonzero()[0].tolist()
        raise TrajectoryError(f"{prompt_list[row].name} has NaN or infinite activations at layer {layer} of the cache.")
    if attention_mask is None:
        padding = offsets if session.net.causal else [width - len(encoded.ids) for encoded in session.encoded]
        _require_unseen_padding(session, captured, padding)
    with_branches = wiring.block is not None and set(inner) <= captured.values.keys()
    edited = with_branches and not _adds_up(session, captured)
    readout, frame = prepare_run(session, keeping, edited=edited, with_branches=with_branches)
    sheet = RunSheet(readout, session.parts(session.encoded))
    with torch.no_grad():
        sheet.consume(captured)
    hooks = "changes to the stream in the cache" if edited else frame.attrs["user_hooks"]
    run = with_variables(frame, sheet.variables(frame))
    return with_setup(run.assign_attrs(layout="cache", layout_reason="", user_hooks=hooks))


def _cached(net: Network, cache: Mapping[str, Tensor], columns: Sequence[int], width: int, site: Site) -> Tensor | None:
    """Each prompt's activation at its decision position, under any of the site's names."""
    aliases = (name for name, point in net.points.items() if point is net.points[str(site.point)])
    name = next((name for name in aliases if name in cache.keys()), None)  # noqa: SIM118
    if name is None:
        return None
    values = cache[name].detach()
    values = values[None] if values.ndim == 2 else values  # made with remove_batch_dim
    n_rows = len(columns)
    if len(values) != n_rows or (values.shape[1] != width and not net.single_step):
        raise TrajectoryError(
            f"The cache's {name} has shape {tuple(values.shape)}, but tokens has {(n_rows, width)}. "
            "Pass the tokens that filled it, and keep all positions."
        )
    return values[range(n_rows), columns].to(net.device) * site.scale


def _captured(session: Session, read: Callable[[Site], Tensor | None], inner: Sequence[str]) -> Captured:
    """Every component that the cache holds for all layers."""
    sites = session.scope.wiring.sites
    first_input = sites.at("input", 0)
    if missing := [site.point for site in (first_input, *sites.of("output")) if read(site) is None]:
        raise TrajectoryError(f"The cache lacks {missing[0]}. It needs the input of block 0 and every block's output.")
    wanted = {"embedding": (first_input,)} | {name: sites.of(name) for name in ("output", "input", *inner)}
    rows = range(len(session.encoded))
    captured = Captured(list(rows), [np.array([row]) for row in rows])
    for name, own_sites in wanted.items():
        by_layer = {site.layer: values for site in own_sites if (values := read(site)) is not None}
        if len(by_layer) == len(own_sites):
            captured.values[name] = by_layer
    if "input" not in captured.values:
        earlier = {layer: captured.values["output"][layer - 1] for layer in range(1, sites.n_layers)}
        captured.values["input"] = captured.values["embedding"] | earlier
    return captured


def _require_unseen_padding(session: Session, captured: Captured, padding: list[int]) -> None:
    """Without a mask the model may have attended to the padding. The row with the most of it shows whether it did."""
    row = int(np.argmax(padding))
    if padding[row] == 0:
        return
    encoded = session.encoded[row]
    alone = outputs(session.runner, [Job(encoded.ids, [encoded.position], name=encoded.prompt.name)])[0]
    if not distance(captured.stack("output")[row], alone) <= session.net.tolerance:
        raise TrajectoryError(
            f"{encoded.prompt.name} is padded, and its cached activations differ from those of the prompt "
            "alone, so the model probably attended to the padding. Run it with an attention_mask, and pass that here."
        )


def _adds_up(session: Session, captured: Captured) -> bool:
    """Whether the branches account for the whole stream, or a hook wrote to it as well."""
    streams = Stages.of(session.net, session.scope.wiring, session.scorer.lens, False, frozenset()).streams(captured)
    expected = torch.cat([streams["translated"], streams["layer_scale"]])
    return distance(expected, torch.cat([streams["input"], captured.stack("output")])) <= session.net.tolerance
