"""How much work writing takes, in counts, and that no way of batching it changes a text."""

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from oracle import close, oracle_of
from torch.overrides import TorchFunctionMode
from transformer_lens.hook_points import HookPoint

import tl_trajectory as tlt
from tl_trajectory.engine import generation
from tl_trajectory.engine.stepping import Cached

OPENINGS = ["Mary is the one who, when asked, says", "John is a man who, if asked at all, just says"]
TEXTS = [opening + ending for opening in OPENINGS for ending in ("", " no", " yes, and then", " yes, but")] + ["No"]
VECTOR = torch.linspace(-3, 3, 32)
STEER = tlt.Steer(VECTOR, [1])
READS = ("cpu", "tolist", "item", "numpy", "__bool__", "__int__", "__float__")


class Counted(TorchFunctionMode):
    """The shape of each pass's tokens, and how often the host reads a tensor."""

    def __init__(self):
        super().__init__()
        self.passes = []
        self.n_reads = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.embedding:
            self.passes.append(tuple(args[0].shape))
        self.n_reads += getattr(function, "__name__", "") in READS
        return function(*args, **kwargs or {})


def counted(model, *args, **kwargs):
    tlt.generate(model, "a", max_new_tokens=1)  # with the self-check
    with Counted() as counts:
        return tlt.generate(model, *args, **kwargs), counts


def test_the_narrow_model_writes_256_texts_in_few_passes(tmp_path):
    shape = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=32, num_attention_heads=32)
    tf.LlamaForCausalLM(tf.LlamaConfig(**tiny.IDS, **shape, num_key_value_heads=8)).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    texts = [prompt.text[-32:] for prompt in tlt.sample_prompts("name_pairs")]
    prompts = [f"{texts[number % len(texts)]} {number}" for number in range(256)]
    written, counts = counted(tlt.load_model(tmp_path), prompts, max_new_tokens=16, batch_tokens=16384)
    assert written.hit_limit.sum() > 200 and 16 <= len(counts.passes) <= 24


def test_a_token_takes_one_wait_and_no_new_hook(model, monkeypatch):
    added = []
    add_hook = HookPoint.add_hook
    monkeypatch.setattr(HookPoint, "add_hook", lambda *args, **kwargs: added.append(add_hook(*args, **kwargs)))
    found = []
    for most in (1, 3, 9):
        added.clear()
        written, counts = counted(model, TEXTS[:3], edits=STEER, max_new_tokens=most, temperature=1, top_p=0.9)
        assert written.hit_limit.all()
        found.append((counts.n_reads - most, len(added)))
    assert found[1] == found[2]


@pytest.mark.parametrize("batch_size", [None, 3])
def test_samples_share_the_pass_over_their_prompt(model, batch_size):
    _, counts = counted(model, TEXTS[0], n=8, temperature=1, max_new_tokens=2, edits=STEER, batch_size=batch_size)
    assert sum(map(np.prod, counts.passes)) == tlt.tokenize(model, TEXTS[0]).ids.numel() + 8


@pytest.mark.parametrize("edits", [[], STEER, tlt.Steer(VECTOR, [1], position="all")])
def test_prompts_share_the_pass_over_their_beginning(model, edits):
    texts = [4 * opening + "xyz"[: number % 4] + str(number) for opening in OPENINGS for number in range(10)]
    written, counts = counted(model, texts, max_new_tokens=3, edits=edits)
    assert sum(map(np.prod, counts.passes)) < 0.16 * written.n_tokens.sum()
    assert written.new_id.equals(tlt.generate(model, texts, max_new_tokens=3, edits=edits, layout="plain").new_id)


def test_finished_rows_are_dropped(model):
    written, counts = counted(model, TEXTS[0], n=64, temperature=1, max_new_tokens=30, stop=list("abcdefghijklm"))
    n_needed = written.n_new_tokens.sum()
    assert n_needed < 0.5 * 64 * 30 and sum(n_rows for n_rows, _ in counts.passes[1:]) < 8 / 7 * n_needed


@pytest.mark.parametrize("family", ["llama", "gemma3", "lfm2", "t5"])
def test_rows_that_share_part_and_finish_write_what_each_would_alone(load, folder, family):
    """Each sample's likelihood is that under a whole pass of the Hugging Face model."""
    model, oracle = load(family), oracle_of(folder(family))
    written = tlt.generate(model, TEXTS, n=2, temperature=1, max_new_tokens=6, stop=list("abcdefghijklmnopqrstuvwxyz"))
    assert tlt.check(model).supported["cache"] and len(set(written.n_new_tokens.values)) > 2
    for text, row, found in zip(np.repeat(TEXTS, 2), written.new_id.values, written.log_probability, strict=True):
        ids, new = oracle.ids(str(text)), row[row >= 0].tolist()
        has_ended = len(new) < 6 and not any(map(str.islower, filter(str.isascii, oracle.tokenizer.decode(new))))
        new = torch.tensor([new + [2] * has_ended])
        inputs = dict(input_ids=ids, labels=new) if family == "t5" else dict(input_ids=torch.cat([ids, new[:, :-1]], 1))
        logits = oracle.model(**inputs, use_cache=False).logits[0, -new.shape[1] :].detach()
        close(found, logits.log_softmax(-1).gather(1, new.T).sum())


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_edits_inside_attention_act_as_in_whole_passes(load, monkeypatch, family):
    edits = [tlt.Ablate(component, [1]) for component in ("query", "key", "value")] + [
        tlt.Ablate("attention", heads={1: [2]})
    ]
    found = [tlt.generate(load(family), TEXTS[1:3], edits=edit, max_new_tokens=3) for edit in edits]
    monkeypatch.setattr(generation, "may_cache", lambda runner, jobs: False)
    for edit, cached in zip(edits, found, strict=True):
        whole = tlt.generate(load(family), TEXTS[1:3], edits=edit, max_new_tokens=3)
        close(cached.log_probability, whole.log_probability)


@pytest.mark.parametrize("seed", range(4))
def test_texts_are_the_same_with_a_tiny_budget_and_when_memory_runs_out(model, monkeypatch, seed):
    arguments = dict(n=3, temperature=1, max_new_tokens=4, stop="e", edits=STEER)
    wanted, counts = counted(model, TEXTS[:5], **arguments)
    failing = np.random.default_rng(seed).integers(len(counts.passes)) if seed else None
    passes, feed = iter(range(1000)), Cached._feed

    def running_out(*args):
        logits = feed(*args)
        if next(passes) == failing:
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(Cached, "_feed", running_out)
    found = tlt.generate(model, TEXTS[:5], batch_tokens=None if seed else 2, **arguments)
    assert next(passes) > len(counts.passes) and found.new_id.equals(wanted.new_id)
    close(found.log_probability, wanted.log_probability)
    assert not any(point.fwd_hooks for point in model.hook_dict.values())
