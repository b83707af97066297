"""What `generate` writes where a cache, a configuration or a tokenizer could mislead it."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from oracle import close, oracle_of, scores_of
from tokenizers import Tokenizer, decoders, models, normalizers

import tl_trajectory as tlt
from tl_trajectory.engine.generation import Writer, Written

TEXTS = ["Mary is the", "What is 1+1? It is", "John said no to"]
N = 10


def configured(folder, target, file="config.json", **settings):
    """A copy of a checkpoint with other settings."""
    shutil.copytree(folder, target)
    (target / file).write_text(json.dumps(json.loads((target / file).read_text()) | settings))
    return str(target)


def greedy(oracle, text):
    """By whole passes of the Hugging Face model."""
    ids = oracle.ids(text)
    new = []
    with torch.no_grad():
        while len(new) < N and 2 not in new:
            row = torch.tensor([[*ids[0], *new]])
            new.append(int(oracle.model(row, use_cache=False).logits[0, -1].argmax()))
    return [token for token in new if token != 2]


def ids_of(result):
    return [row[row >= 0].tolist() for row in result.new_id.values]


def without_first(x, hook=None):
    return torch.cat([0 * x[:, :1], x[:, 1:]], 1)


def less_the_mean(x, hook=None):
    return x - 2 * x.mean(1, keepdim=True)


@pytest.mark.parametrize("function", [without_first, less_the_mean])
@pytest.mark.parametrize("point", ["blocks.1.hook_mlp_out", "unembed.hook_out"])
def test_a_hook_on_whole_rows_sees_them_at_every_step(model, folder, point, function):
    oracle = oracle_of(folder("llama"))
    module = oracle.unembed if point.startswith("unembed") else oracle.module(1, "mlp")
    with module.register_forward_hook(lambda module, args, output: function(output)):
        wanted = [greedy(oracle, text) for text in TEXTS]
    assert ids_of(tlt.generate(model, TEXTS, edits=tlt.Hook(point, function), max_new_tokens=N)) == wanted


def test_a_hook_that_never_fires_is_refused(model):
    with pytest.raises(tlt.TrajectoryError, match="never fired"):
        tlt.generate(model, TEXTS, edits=tlt.Hook("blocks.1.attn.hook_result", without_first))


def test_texts_across_the_longrope_limit_are_those_of_hugging_face(folder, tmp_path):
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 4, long_factor=[9.0] * 4)
    path = configured(
        folder("phi3"),
        tmp_path / "long",
        original_max_position_embeddings=12,
        rope_parameters=rope | dict(original_max_position_embeddings=12),
    )
    oracle = oracle_of(path)
    texts = [*TEXTS, "abcdefghijk", "abcdefghijkl"]
    assert {4, 12, 13} <= {oracle.ids(text).shape[1] for text in texts}
    written = ids_of(tlt.generate(tlt.load_model(path), texts, max_new_tokens=N))
    assert written == [greedy(oracle, text) for text in texts]
    for text, new in zip(texts, written, strict=True):
        ids = oracle.ids(text)
        own = oracle.model.generate(ids, max_new_tokens=N)[0, ids.shape[1] :]
        assert new == own[own != 2].tolist()


LEFTOVERS = {
    "llama": dict(sliding_window=10),
    "gpt2": dict(sliding_window=10, layer_types=["sliding_attention"] * 4),
    "mixtral": dict(sliding_window=10, layer_types=["full_attention"] * 4),
}


@pytest.mark.parametrize("family", LEFTOVERS)
def test_a_window_is_applied_only_where_the_model_applies_it(folder, questions, tmp_path, family):
    path = configured(folder(family), tmp_path / "leftover", **LEFTOVERS[family])
    model, oracle = tlt.load_model(path), oracle_of(path)
    run = tlt.trace(model, questions)
    assert run.attrs["layout"] == "packed"
    close(scores_of(run, questions[0]), oracle.scores(questions[0]))
    assert ids_of(tlt.generate(model, TEXTS, max_new_tokens=N)) == [greedy(oracle, text) for text in TEXTS]


def test_a_checkpoints_penalties_are_not_applied_as_the_help_says(folder, tmp_path):
    wanted = greedy(oracle_of(folder("llama")), TEXTS[0])
    settings = dict(repetition_penalty=5.0, suppress_tokens=wanted[:1])
    path = configured(folder("llama"), tmp_path / "penalised", "generation_config.json", **settings)
    assert ids_of(tlt.generate(tlt.load_model(path), TEXTS[0], max_new_tokens=N)) == [wanted]
    assert all(name in tlt.generate.__doc__ for name in settings)


def byte_fallback():
    """As SentencePiece: a character that has no token is spelled by its bytes, and a text opens with a space."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    core = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


@pytest.mark.parametrize(("opening", "rest"), [("こんにち", "は 世界"), ("தமிழ்", " மொழி"), ("🙂🙂é", "🙂")])
def test_a_completion_in_bytes_is_the_text_of_its_ids(model, monkeypatch, opening, rest):
    tokenizer = byte_fallback()
    new = tokenizer.encode(opening + rest)[len(tokenizer.encode(opening)) :]
    monkeypatch.setattr(Writer, "write", lambda self, jobs, tick: [Written([*new, 2], 0, 0)])
    assert tlt.generate(model, opening, tokenizer=tokenizer, bos=True).completion.item() == rest


@pytest.mark.parametrize("temperature", [1e-38, 1e-45, 1e-320])
def test_a_tiny_temperature_is_greedy(model, folder, temperature):
    wanted = [greedy(oracle_of(folder("llama")), text) for text in TEXTS]
    assert ids_of(tlt.generate(model, TEXTS, temperature=temperature, max_new_tokens=N)) == wanted


def test_a_huge_temperature_draws_every_token_alike(model):
    many = [tlt.Prompt("a", id=str(number)) for number in range(200)]
    drawn = tlt.generate(model, many, max_new_tokens=1, temperature=1e300).new_id.values
    size = tiny.IDS["vocab_size"]
    assert len(np.unique(drawn)) == pytest.approx(size * (1 - (1 - 1 / size) ** len(many)), abs=20)
