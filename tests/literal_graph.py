"""A literal graph on a plain Hugging Face model: every receiver gets an input of its own, summed from its senders."""

import torch
from oracle import first, first_of
from transformers.pytorch_utils import Conv1D

FIRST_NORMS = "ln_1 input_layernorm operator_norm"
SECOND_NORMS = "ln_2 pre_feedforward_layernorm ffn_norm post_attention_layernorm"
PARALLEL = ("gpt_neox", "cohere", "phi")


@torch.no_grad()
def run_graph(oracle, ids, source=None, is_own=lambda edge: True):
    """The logits at the last token, and each sender's output. Edges that are not own carry those of `source`.

    An attention's output bias is no head's, and reaches every later receiver.
    """
    sent, handles, biases = {}, [], []
    config = oracle.config
    n_heads = config.num_attention_heads
    n_shared = getattr(config, "num_key_value_heads", None) or n_heads
    width = config.hidden_size

    def received(receiver, senders=None):
        names = senders or list(sent)
        carried = sum(sent[name] if is_own(f"{name}->{receiver}") else source[name] for name in names)
        return carried + sum(bias for first_head, bias in biases if first_head in names)

    def wire(layer, block):
        norm = first_of(block, FIRST_NORMS) if oracle.kind != "olmo2" else None
        norm = norm or torch.nn.Identity()
        projection = first_of(block, "attn.c_proj attention.dense self_attn.o_proj self_attn.out_proj self_attn.dense")
        is_split = projection is not None and "layernorm" not in oracle.parts["attention"]
        earlier = []

        def enter(module, args):
            sent.setdefault("input", args[0].clone())
            earlier[:] = sent

        def project(letters, module, args, output):
            for place, letter in enumerate(letters):
                count = n_heads if letter == "q" else n_shared
                for head in range(count):
                    name = f"a{layer}.{'h' if count == n_heads else 'kv'}{head}<{letter}>"
                    own = module.forward(norm(received(name, earlier)))
                    size = output.shape[-1] // len(letters) // count
                    start = (3 * head + place if oracle.kind == "gpt_neox" else place * count + head) * size
                    output[..., start : start + size] = own[..., start : start + size]

        def split(module, args):
            weight = module.weight if isinstance(module, Conv1D) else module.weight.T
            scale = oracle.multipliers.get("attention", 1)
            for head, (z, rows) in enumerate(zip(args[0].chunk(n_heads, -1), weight.chunk(n_heads), strict=True)):
                sent[f"a{layer}.h{head}"] = z @ rows * scale
            if module.bias is not None:
                biases.append((f"a{layer}.h0", module.bias * scale))

        def keep(name, part):
            scale = oracle.multipliers.get(part, 1)
            return lambda module, args, output: sent.__setitem__(name, first(output).view(1, -1, width) * scale)

        def feed_mlp(module, args):
            second = norm if oracle.kind in ("cohere", "phi", "olmo2") else first_of(block, SECOND_NORMS)
            return (second(received(f"m{layer}", earlier if oracle.kind in PARALLEL else None)), *args[1:])

        handles.append(block.register_forward_pre_hook(enter))
        if fused := first_of(block, "attn.c_attn attention.query_key_value"):
            handles.append(fused.register_forward_hook(lambda *hooked: project("qkv", *hooked)))
        elif projection:
            for letter in "qkv":
                module = getattr(block.self_attn, f"{letter}_proj")
                handles.append(module.register_forward_hook(lambda *hooked, own=letter: project(own, *hooked)))
        else:
            handles.append(norm.register_forward_pre_hook(lambda module, args: received(f"a{layer}", earlier)))
        if is_split:
            handles.append(projection.register_forward_pre_hook(split))
        else:
            handles.append(oracle.module(layer, "attention").register_forward_hook(keep(f"a{layer}", "attention")))
        handles.append(first_of(block, "mlp feed_forward").register_forward_pre_hook(feed_mlp))
        handles.append(oracle.module(layer, "mlp").register_forward_hook(keep(f"m{layer}", "mlp")))

    for layer, block in enumerate(oracle.blocks):
        wire(layer, block)
    handles.append(oracle.norm.register_forward_pre_hook(lambda module, args: received("logits")))
    try:
        return oracle.model(ids, use_cache=False).logits[0, -1].numpy(), sent
    finally:
        for handle in handles:
            handle.remove()
