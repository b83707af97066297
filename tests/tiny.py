"""Tiny random-weight models of each family, saved as ordinary Hugging Face folders."""

import string

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["Question", "Answer", "Mary", "John", "yes", "no", "the", "is", "What"]
CHAT = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def tokenizer(specials="<s> $A"):
    """Byte-level, with a few words and ' A' style merges, so that any text has tokens."""
    vocab = {t: i for i, t in enumerate(SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    for word in [*WORDS, *("Ġ" + w for w in [*WORDS, *string.ascii_uppercase[:10]])]:
        space, letters = ("Ġ", word[1:]) if word[0] == "Ġ" else ("", word)
        steps = [(space, letters)] if space else [(letters[:i], letters[i]) for i in range(1, len(letters))]
        for left, right in steps:
            if left + right not in vocab:
                vocab[left + right] = len(vocab)
                merges.append((left, right))
    core = Tokenizer(models.BPE(vocab, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(
        single=specials, special_tokens=[(t, vocab[t]) for t in SPECIAL]
    )
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", unk_token="<unk>",
        cls_token="[CLS]", sep_token="[SEP]", mask_token="[MASK]", chat_template=CHAT,
    )  # fmt: skip


IDS = dict(vocab_size=320, pad_token_id=0, bos_token_id=1, eos_token_id=2)
SIZE = dict(IDS, hidden_size=32, num_hidden_layers=4, num_attention_heads=4, max_position_embeddings=512)
DENSE = dict(SIZE, intermediate_size=48)
GROUPED = dict(DENSE, num_key_value_heads=2)
T5 = dict(IDS, d_model=32, d_kv=8, d_ff=48, num_layers=3, num_decoder_layers=4, num_heads=4, decoder_start_token_id=0)

FAMILIES = {
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**SIZE, n_ctx=512)),
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**GROUPED)),
    "qwen2": lambda: tf.Qwen2ForCausalLM(tf.Qwen2Config(**GROUPED)),
    "mistral": lambda: tf.MistralForCausalLM(tf.MistralConfig(**GROUPED, sliding_window=24)),
    "pythia": lambda: tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**DENSE)),
    "gemma2": lambda: tf.Gemma2ForCausalLM(
        tf.Gemma2Config(**GROUPED, head_dim=16, final_logit_softcapping=3.0, sliding_window=256)
    ),
    "olmo2": lambda: tf.Olmo2ForCausalLM(tf.Olmo2Config(**GROUPED)),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**GROUPED, num_local_experts=3)),
    "bert": lambda: tf.BertForMaskedLM(tf.BertConfig(**DENSE)),
    "t5": lambda: tf.T5ForConditionalGeneration(tf.T5Config(**T5)),
    "flan": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(**T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    ),
}
# Families that the package knows nothing about: they meet only the self-check.
OTHERS = {
    "opt": lambda: tf.OPTForCausalLM(tf.OPTConfig(**SIZE, ffn_dim=48, word_embed_proj_dim=32)),
    "opt350": lambda: tf.OPTForCausalLM(
        tf.OPTConfig(**SIZE, ffn_dim=48, word_embed_proj_dim=16, do_layer_norm_before=False)
    ),
    "bloom": lambda: tf.BloomForCausalLM(tf.BloomConfig(**IDS, hidden_size=32, n_layer=4, n_head=4)),
    "granite": lambda: tf.GraniteForCausalLM(tf.GraniteConfig(**GROUPED, residual_multiplier=0.5, logits_scaling=4.0)),
    "qwen3": lambda: tf.Qwen3ForCausalLM(tf.Qwen3Config(**GROUPED, head_dim=8)),
    "phi3": lambda: tf.Phi3ForCausalLM(tf.Phi3Config(**GROUPED)),
    "mamba": lambda: tf.MambaForCausalLM(tf.MambaConfig(**IDS, hidden_size=32, num_hidden_layers=4, state_size=4)),
}

HEADS = dict(GROUPED, head_dim=8)
WINDOWS = dict(sliding_window=12, layer_types=["sliding_attention", "full_attention"] * 2)
EXPERTS = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=16)
DELTA_NET = dict(
    HEADS,
    layer_types=["linear_attention", "full_attention"] * 2,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
GEMMA4 = dict(
    HEADS, **WINDOWS, global_head_dim=16, vocab_size_per_layer_input=320, hidden_size_per_layer_input=8,
    num_kv_shared_layers=2, final_logit_softcapping=3.0,
)  # fmt: skip
EYES = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
MAMBA2 = dict(mamba_n_heads=8, mamba_d_head=8, mamba_d_state=4, mamba_chunk_size=16)


def causal(name, **settings):
    return lambda: tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(name, **settings))


# Families of today, whose every term and head is compared with a literal calculation.
CURRENT = {
    "qwen3_moe": causal("qwen3_moe", **HEADS, **EXPERTS),
    "qwen3_5": causal("qwen3_5_text", **DELTA_NET),
    "qwen3_next": causal("qwen3_next", **DELTA_NET, **EXPERTS, shared_expert_intermediate_size=16),
    "gemma": causal("gemma", **HEADS),
    "gemma3": causal("gemma3_text", **HEADS, **WINDOWS),
    "gemma4": causal("gemma4_text", **GEMMA4),
    "gemma4_large": causal(
        "gemma4_text",
        **GEMMA4 | dict(hidden_size_per_layer_input=0, num_kv_shared_layers=0, attention_k_eq_v=True),
        num_global_key_value_heads=1, enable_moe_block=True, num_experts=3, top_k_experts=2, moe_intermediate_size=16,
    ),
    "gemma4_multimodal": lambda: tf.Gemma4ForConditionalGeneration(
        tf.Gemma4Config(text_config=GEMMA4, vision_config=dict(EYES, num_key_value_heads=2, head_dim=8))
    ),
    "gemma3_multimodal": lambda: tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(
            text_config=HEADS | WINDOWS, vision_config=dict(EYES, image_size=8, patch_size=4), mm_tokens_per_image=4
        )
    ),
    "gpt_oss": causal("gpt_oss", **HEADS, **WINDOWS, num_local_experts=3, num_experts_per_tok=2),
    "olmo3": causal("olmo3", **GROUPED, **WINDOWS),
    "smollm3": causal("smollm3", **GROUPED),
    "cohere": causal("cohere", **GROUPED),
    "phi": causal("phi", **DENSE),
    "stablelm": causal("stablelm", **GROUPED),
    "starcoder2": causal("starcoder2", **GROUPED),
    "glm4": causal("glm4", **HEADS),
    "lfm2": causal("lfm2", **GROUPED, layer_types=["conv", "full_attention"] * 2),
    "jamba": causal("jamba", **GROUPED, attn_layer_period=2, attn_layer_offset=1, num_experts=2, mamba_d_state=4),
    "bamba": causal("bamba", **GROUPED, **MAMBA2, attn_layer_indices=[1, 3]),
    "falcon_h1": causal("falcon_h1", **HEADS, **MAMBA2, mamba_d_ssm=64, ssm_out_multiplier=0.5),
    "granite_hybrid": causal(
        "granitemoehybrid", **GROUPED, **MAMBA2, layer_types=["mamba", "attention"] * 2, residual_multiplier=0.5,
        num_local_experts=0, shared_intermediate_size=16, position_embedding_type="rope",
    ),
}  # fmt: skip

ROUTED = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=16)
LOCAL = dict(num_local_experts=6, num_experts_per_tok=2)
SHARED = dict(
    n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=16, n_shared_experts=1, first_k_dense_replace=1,
    n_group=2, topk_group=1, routed_scaling_factor=2.5,
)  # fmt: skip
LATENT = dict(q_lora_rank=16, kv_lora_rank=16, qk_rope_head_dim=4, qk_nope_head_dim=4, v_head_dim=8)
# With those named above, the mixtures whose every expert is compared with a literal calculation.
MIXTURES = {
    "qwen2_moe": causal("qwen2_moe", **GROUPED, **ROUTED, shared_expert_intermediate_size=16, mlp_only_layers=[1]),
    "olmoe": causal("olmoe", **GROUPED, **ROUTED),
    "glm4_moe": causal("glm4_moe", **HEADS, **SHARED),
    "deepseek_v3": causal("deepseek_v3", **DENSE, num_key_value_heads=4, **LATENT, **SHARED),
    "granite_moe": causal("granitemoe", **GROUPED, **LOCAL, residual_multiplier=0.5, logits_scaling=4.0),
}


def wide_llama():
    """For the benchmark of scale: 100,000 prompts' states take about a gigabyte."""
    return tf.LlamaForCausalLM(tf.LlamaConfig(**GROUPED | dict(hidden_size=512, head_dim=8, intermediate_size=16)))


def random_weights(name, weight):
    """Norms and biases are random too, so that code which forgets one gives wrong numbers."""
    if weight.ndim == 1:
        weight.add_(0.3 * torch.randn_like(weight))
    elif "A_log" not in name:
        weight.normal_(0, 0.15)


def build(family, folder, randomise=random_weights):
    torch.manual_seed(0)
    model = {**FAMILIES, **OTHERS, **CURRENT, **MIXTURES, "wide_llama": wide_llama}[family]()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            randomise(name, weight)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.2)
    model.save_pretrained(folder)
    specials = {"bert": "[CLS] $A [SEP]", "t5": "$A </s>", "flan": "$A </s>", "gpt2": "$A", "pythia": "$A"}
    tokenizer(specials.get(family, "<s> $A")).save_pretrained(folder)
    return str(folder)


# Every named family, with each of its stacks.
STACKS = [*((family, None) for family in FAMILIES), ("t5", "encoder"), ("flan", "encoder")]
# Every family whose blocks the oracle can take apart.
SPLIT = [*FAMILIES, "granite", "qwen3", "phi3", *CURRENT]
