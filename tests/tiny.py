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
    model = {**FAMILIES, **OTHERS, "wide_llama": wide_llama}[family]()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            randomise(name, weight)
    model.save_pretrained(folder)
    specials = {"bert": "[CLS] $A [SEP]", "t5": "$A </s>", "flan": "$A </s>", "gpt2": "$A", "pythia": "$A"}
    tokenizer(specials.get(family, "<s> $A")).save_pretrained(folder)
    return str(folder)


# Every named family, with each of its stacks.
STACKS = [*((family, None) for family in FAMILIES), ("t5", "encoder"), ("flan", "encoder")]
