"""The outside judge: literal calculations on plain Hugging Face models, with ordinary torch hooks."""

from functools import cache

import numpy as np
import torch
import transformers as tf

# Uncertainties need more prompts than most tests run, and the others need a source prompt.
OFTEN_UNDEFINED = ("_low", "_high", "_std", "_certainty", "recovery", "source_margin", "source_gap")


def first(output):
    return output[0] if isinstance(output, tuple) else output


def with_first(output, value):
    return (value, *output[1:]) if isinstance(output, tuple) else value


def first_of(module, paths):
    """The first of some submodules that is there."""
    present = dict(module.named_modules())
    return next((present[path] for path in paths.split() if path in present), None)


SANDWICHES = ("gemma2", "gemma3_text", "gemma4_text", "olmo2", "olmo3")


class Oracle:
    def __init__(self, folder, stack=None):
        self.config = config = tf.AutoConfig.from_pretrained(folder).get_text_config()
        self.kind = kind = config.model_type
        auto = {"bert": tf.AutoModelForMaskedLM, "t5": tf.AutoModelForSeq2SeqLM}.get(kind, tf.AutoModelForCausalLM)
        self.model = model = auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).eval()
        self.tokenizer, base = tf.AutoTokenizer.from_pretrained(folder), model.base_model
        base = getattr(base, "language_model", base)
        self.multipliers = {}
        self.unembed, self.scale, self.stack = model.get_output_embeddings(), 1.0, stack
        self.cap = getattr(config, "final_logit_softcapping", None)
        self.parts, self.output = {"attention": "self_attn", "mlp": "mlp"}, "self_attn.o_proj"
        if kind == "gpt2":
            self.blocks, self.norm, self.output = base.h, base.ln_f, "attn.c_proj"
            self.parts["attention"] = "attn"
        elif kind == "gpt_neox":
            self.blocks, self.norm, self.output = base.layers, base.final_layer_norm, "attention.dense"
            self.parts["attention"] = "attention"
        elif kind == "bert":
            self.blocks, self.norm, self.output = (
                base.encoder.layer,
                model.cls.predictions.transform,
                "attention.output.dense",
            )
            self.parts = {"attention": "attention.output.dense", "mlp": "output.dense"}
        elif kind == "t5":
            self.stack = stack or "decoder"
            side = getattr(model, self.stack)
            self.blocks, self.norm, self.output = side.block, side.final_layer_norm, "layer.0.SelfAttention.o"
            self.scale = config.d_model**-0.5 if config.scale_decoder_outputs else 1.0
            self.parts = {"attention": "layer.0.SelfAttention", "mlp": "layer.1.DenseReluDense"}
            if self.stack == "decoder":
                self.parts = {"attention": "layer.0.SelfAttention", "cross_attention": "layer.1.EncDecAttention"}
                self.parts["mlp"] = "layer.2.DenseReluDense"
        else:
            self.blocks, self.norm = base.layers, first_of(base, "norm final_layernorm embedding_norm")
            self.parts = {"attention": "self_attn linear_attn conv mamba"}
            self.parts["mlp"] = "mlp feed_forward shared_mlp block_sparse_moe"
            self.output = "self_attn.o_proj self_attn.out_proj self_attn.dense linear_attn.out_proj"
            self.scale = getattr(config, "logit_scale", 1) / getattr(config, "logits_scaling", 1)
            self.multipliers = dict.fromkeys(self.parts, getattr(config, "residual_multiplier", 1))
            if kind in SANDWICHES:
                self.parts = {"attention": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
            if kind == "glm4":
                self.parts = {"attention": "post_self_attn_layernorm", "mlp": "post_mlp_layernorm"}
            if kind == "falcon_h1":
                self.parts = {"attention": "self_attn", "state_space": "mamba", "mlp": "feed_forward"}
                self.multipliers = {"state_space": config.ssm_out_multiplier}
            if getattr(config, "hidden_size_per_layer_input", 0):
                self.parts["per_layer_input"] = "post_per_layer_input_norm"

    def ids(self, text):
        return self.tokenizer(text, return_tensors="pt").input_ids

    def position(self, ids):
        if self.kind == "bert":
            masks = (ids[0] == self.tokenizer.mask_token_id).nonzero()
            return int(masks[0]) if len(masks) else 0
        return 0 if self.stack == "decoder" else ids.shape[1] - 1

    def module(self, layer, part):
        return self.blocks[layer] if part == "residual" else first_of(self.blocks[layer], self.parts[part])

    @torch.no_grad()
    def run(self, text, hooks=(), pre_hooks=(), position=None, whole=False, **inputs):
        """Activations at the decision position over (layer, d), and the model's own logits."""
        ids, seen = self.ids(text) if isinstance(text, str) else text, {}
        at = slice(None) if whole else self.position(ids) if position is None else position
        handles = [module.register_forward_hook(hook) for module, hook in hooks]
        handles += [module.register_forward_pre_hook(hook) for module, hook in pre_hooks]

        def keep(name, value):
            seen.setdefault(name, []).append(first(value)[0, at] * self.multipliers.get(name, 1))

        for layer, block in enumerate(self.blocks):
            handles.append(block.register_forward_pre_hook(lambda m, args: keep("input", args)))
            if projection := first_of(block, self.output):
                handles.append(projection.register_forward_pre_hook(lambda m, args, i=layer: keep(f"z{i}", args)))
            watched = {name: self.module(layer, name) for name in ("residual", *self.parts)}
            watched |= {"middle": block.attention} if self.kind == "bert" else {}
            for name, module in watched.items():
                handles.append(module.register_forward_hook(lambda m, a, out, name=name: keep(name, out)))
        if self.kind == "t5":
            inputs.setdefault("decoder_input_ids", torch.zeros(1, 1, dtype=torch.long))
        try:
            logits = self.model(ids, use_cache=False, **inputs).logits
        finally:
            for handle in handles:
                handle.remove()
        found = {name: torch.stack(values) for name, values in seen.items()}
        heads = {layer: found.pop(f"z{layer}")[0] for layer in range(len(self.blocks)) if f"z{layer}" in found}
        return found | {"z": heads, "logits": logits[0, 0 if self.kind == "t5" else at]}

    @torch.no_grad()
    def logits(self, stream, lens="norm", cap=True):
        """Whole-vocabulary logits in float64."""
        features = (self.norm(stream) if lens == "norm" or self.kind == "bert" else stream).double() * self.scale
        logits = features @ self.unembed.weight.double().T + (
            0 if self.unembed.bias is None else self.unembed.bias.double()
        )
        return (self.cap * torch.tanh(logits / self.cap) if self.cap and cap else logits).numpy()

    def group(self, label):
        forms = (label, f" {label}", f"\n{label}", f"({label})", f"{label}.", f"{label}:")
        ids = {i for form in forms for i in self.tokenizer.encode(form, add_special_tokens=False)}
        return [i for i in ids if self.tokenizer.decode([i]).strip(" \n().:") == label]

    def option_scores(self, logits, prompt):
        return np.stack([logits[..., self.group(option)].max(-1) for option in prompt.options], -1)

    def scores(self, prompt, lens="norm", **kwargs):
        return self.option_scores(self.logits(self.run(prompt.text, **kwargs)["residual"], lens), prompt)

    def skipping(self, layers):
        return [(self.blocks[layer], lambda m, args, out: with_first(out, args[0])) for layer in layers]


oracle_of = cache(Oracle)


def margin(scores, answer):
    return scores[..., answer] - np.delete(scores, answer, -1).max(-1)


def scores_of(run, prompt):
    return run.score.sel(prompt=prompt.id, option=list(prompt.options)).values


def close(found, wanted, tolerance=1e-4):
    """Equal to within a share of the scale, with NaN in the same places, and not in all."""
    found, wanted = np.asarray(found, float), np.asarray(wanted, float)
    assert found.shape == wanted.shape
    assert not np.isnan(wanted).all(), "there is no number to compare"
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * np.abs(np.nan_to_num(wanted)).max(initial=0))


def same_numbers(found, wanted, undefined=()):
    """Every variable of two results agrees. Each must hold a number, but for those named as `undefined`."""
    assert set(found.variables) == set(wanted.variables)
    empty = {name for name, values in wanted.data_vars.items() if values.size and values.isnull().all()}
    assert empty < set(wanted.data_vars), "there is no number to compare"
    if "answer" in wanted and (wanted["answer"] == "").all():
        undefined = [*undefined, "correct"]
    unexpected = {name for name in empty - set(undefined) if not name.endswith(OFTEN_UNDEFINED)}
    assert not unexpected, f"there is no number in {sorted(unexpected)}"
    for name, values in wanted.variables.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(
                found[name], values, rtol=0, atol=1e-4 * max(1, float(abs(values).fillna(0).max())), err_msg=name
            )
        else:
            assert found[name].values.tolist() == values.values.tolist(), name
