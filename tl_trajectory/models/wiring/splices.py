"""Hook points where TransformerLens has none, or discards edits.

For some families it leaves attention to Hugging Face, and shows the pattern only afterwards. While a hook needs one of
these points, that module's attention function is one that calls the hook.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from .experts import MODULE, around_experts
from .hooks import Spliced, Tap, Through, unwrapped

IMPLEMENTATION = "tl_trajectory"


@contextmanager
def spliced(blocks: Sequence[Any], taps: Sequence[Tap]) -> Iterator[None]:
    """Let these hooks act at their points."""
    by_module: dict[tuple[int, str], list[Tap]] = defaultdict(list)
    for tap in sorted(taps, key=lambda tap: not tap.first):
        if isinstance(tap.point, Spliced):
            by_module[tap.point.layer, tap.point.module].append(tap)
    with ExitStack() as stack:
        for (layer, name), own_taps in by_module.items():
            module = unwrapped(getattr(blocks[layer], name, None))
            module = getattr(module, "self", module)  # BERT keeps its attention one level down
            through = partial(_through, own_taps)
            if name == MODULE:
                stack.enter_context(around_experts(blocks[layer], through))
            elif hasattr(module, "num_v_heads"):
                stack.enter_context(_before_projection(module, through))
            elif hasattr(getattr(module, "config", None), "_attn_implementation"):
                stack.enter_context(_within_attention(module, through))
        yield


def _through(taps: Sequence[Tap], part: str, activation: Tensor) -> Tensor:
    for point, function, _ in taps:
        if isinstance(point, Spliced) and point.part == part:
            changed = function(activation, hook=point)
            activation = activation if changed is None else changed
    return activation


def _before_projection(module: Any, through: Through) -> Any:
    """The heads of a linear attention."""

    def split_heads(projection: object, inputs: tuple[Tensor, ...]) -> Tensor:
        heads = inputs[0].unflatten(-1, (module.num_v_heads, -1))
        return through("heads", heads).flatten(-2)

    return module.out_proj.register_forward_pre_hook(split_heads)


@contextmanager
def _within_attention(module: Any, through: Through) -> Iterator[None]:
    shared_config = module.config
    own_config = copy.copy(shared_config)
    vars(own_config).update(_attn_implementation_internal=IMPLEMENTATION, through=through)
    module.config = own_config
    try:
        yield
    finally:
        module.config = shared_config


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, Tensor]:
    """Eager attention, as Hugging Face calls it. Hooks see queries after scaling."""
    through: Through = module.config.through
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    group = query.shape[1] // key.shape[1]
    query = through("query", query.transpose(1, 2) * scale).transpose(1, 2)
    key = through("key", key.transpose(1, 2)).transpose(1, 2).repeat_interleave(group, 1)
    value = through("value", value.transpose(1, 2)).transpose(1, 2).repeat_interleave(group, 1)
    scores = query @ key.mT
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    for bias in (position_bias, attention_mask):
        scores = scores if bias is None else scores + bias
    wide = torch.promote_types(query.dtype, torch.float32)
    pattern = through("scores", scores).softmax(-1, dtype=wide).to(query.dtype)
    pattern = through("pattern", pattern)
    return (pattern @ value).transpose(1, 2).contiguous(), pattern


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
