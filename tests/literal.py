"""Hand-written patches on a plain Hugging Face model, with ordinary torch hooks."""

import copy
from contextlib import contextmanager

import numpy as np
import torch
import transformers as tf
from oracle import first, first_of, with_first

ATTENTION = "self_attn attn attention.self attention layer.0.SelfAttention"
INNER = ("query", "key", "value", "pattern")


def attention(module, query, key, value, mask, scaling=None, softcap=None, position_bias=None, **unused):
    """Attention written out, with a function on each of its inputs and on its pattern."""
    change = module.config.change
    query, key, value = (
        change(name, x.transpose(1, 2)).transpose(1, 2) for name, x in zip(INNER, (query, key, value), strict=False)
    )
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scaling or query.shape[-1] ** -0.5)
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores + (0 if mask is None else mask) + (0 if position_bias is None else position_bias)
    scores = change("scores", scores.transpose(1, 2)).transpose(1, 2)
    pattern = change("pattern", scores.softmax(-1).transpose(1, 2)).transpose(1, 2)
    return (pattern @ value).transpose(1, 2).contiguous(), pattern


tf.AttentionInterface.register("literal", attention)


@contextmanager
def changing(oracle, functions):
    """`functions` maps (component, layer) to one that changes an activation over (position, ...) in place."""

    def changed(function, x):
        x = x.clone()
        function(x[0])
        return x

    handles, configs = [], {}
    for (component, layer), function in functions.items():
        block = oracle.blocks[layer]
        if component in (*INNER, "scores"):
            module = first_of(block, ATTENTION)
            configs.setdefault(module, module.config)
            module.config = copy.copy(configs[module])
            vars(module.config)["_attn_implementation_internal"] = "literal"
            module.config.change = lambda name, x, i=layer: changed(functions.get((name, i), len), x)
        elif component in ("residual_pre", "heads", "neurons"):
            paths = {"residual_pre": "", "heads": oracle.output, "neurons": "mlp.down_proj mlp.c_proj"}
            module = first_of(block, paths[component]) or block
            shape = (oracle.config.num_attention_heads, -1) if component == "heads" else (-1,)

            def before(module, args, function=function, shape=shape):
                return changed(function, args[0].unflatten(-1, shape)).flatten(2), *args[1:]

            handles.append(module.register_forward_pre_hook(before))
        else:
            scale = oracle.multipliers.get(component, 1)

            def after(module, args, output, function=function, scale=scale):
                return with_first(output, changed(function, first(output) * scale) / scale)

            module = (
                oracle.model.get_input_embeddings() if component == "embedding" else oracle.module(layer, component)
            )
            handles.append(module.register_forward_hook(after))
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
        for module, config in configs.items():
            module.config = config


def scores(oracle, prompt, functions=None, text=None):
    """Option scores by layer."""
    with changing(oracle, functions or {}):
        return oracle.option_scores(oracle.logits(oracle.run(text or prompt.text)["residual"]), prompt)


def margin(oracle, prompt, functions=None, text=None):
    final = scores(oracle, prompt, functions, text)[-1]
    answer = prompt.options.index(prompt.answer)
    return final[answer] - np.delete(final, answer).max()


def activations(oracle, text, places, functions=None):
    """What passes each (component, layer), after any of `functions` there."""
    seen, functions = {}, functions or {}

    def keep(place):
        return lambda x: (functions.get(place, len)(x), seen.update({place: x.clone()}))

    with changing(oracle, functions | {place: keep(place) for place in places}):
        oracle.run(text)
    return seen


def writing(values, index=slice(None), source_index=None):
    return lambda x: x.__setitem__(index, values[index if source_index is None else source_index])
