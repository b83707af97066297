"""Random-weight models in the shapes of published ones, for timing without a download."""

from pathlib import Path
from typing import Any

import torch
import transformers
from patching import NAMES
from tokenizers import ByteLevelBPETokenizer

import tl_trajectory as tlt

LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8}
GEMMA = {"model_type": "gemma3_text", "hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 18}
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": LLAMA | HEADS | {"vocab_size": 128256},
    "tiny": LLAMA | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4},
    "narrow": LLAMA | HEADS | {"hidden_size": 64, "intermediate_size": 224, "vocab_size": 4096},
    "gemma-3-270m": GEMMA
    | {
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "vocab_size": 262144,
        "sliding_window": 512,
    },
}


def own_tokenizer() -> Any:
    """A byte-level tokenizer that has learnt the words of the built-in questions."""
    core = ByteLevelBPETokenizer()
    texts = [f"{prompt.text} {prompt.answer}" for prompt in tlt.sample_prompts()]
    texts += [f" {name}" for name in NAMES]
    core.train_from_iterator(texts, min_frequency=1, special_tokens=["<s>", "</s>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, bos_token="<s>", eos_token="</s>")


def build(shape: str, folder: Path, dtype: str, tokenizer: Any = None, **changes: Any) -> str:
    """Save such a model, and give its folder."""
    settings = SHAPES[shape] | {"max_position_embeddings": 8192} | changes
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.for_model(**settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    model.save_pretrained(folder)
    (tokenizer or own_tokenizer()).save_pretrained(folder)
    return str(folder)
