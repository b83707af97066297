"""Fast equals plain, and really does less work."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import close, same_numbers
from tiny import FAMILIES, STACKS

import tl_trajectory as tlt
from tl_trajectory.engine.passes import Pass
from tl_trajectory.models import kernels
from tl_trajectory.readout.scorers import TokenScorer

SOURCE = tlt.Prompt("babab", spans={"s": (1, 2)})


def edits_for(prompts, prefix, spans):
    hook = f"{prefix}blocks.1.hook_resid_post"
    found = [
        tlt.SkipBlocks([0]),
        tlt.SkipBlocks([-1]),
        tlt.Ablate("mlp", [1], position="all"),
        tlt.Ablate("attention", [1, 2], heads=[0, 3], reference=[SOURCE, "abb"]),
        tlt.Substitute("attention", [1], SOURCE),
        tlt.Substitute("residual", [1], prompts[::-1]),
        tlt.Hook(hook, lambda x, hook: x + 0.5, position="decision"),
        tlt.Hook(hook, lambda x, hook: x + x.mean(1, keepdim=True)),
    ]
    if spans:
        found += [tlt.MaskSpan("s"), tlt.DeleteSpan("s")]
    if spans and prefix != "decoder_":
        found += [
            tlt.Ablate("residual", [0], position="s"),
            tlt.Hook(hook, lambda x, hook: x.flip(1) * 2, position="s"),
        ]
    return found


@pytest.mark.parametrize(("family", "stack"), [*STACKS, ("opt", None), ("bloom", None), ("granite", None)])
@settings(max_examples=10)
@given(texts=st.lists(st.text("ab", min_size=1, max_size=7), min_size=1, max_size=7), data=st.data())
def test_fast_equals_plain(load, family, stack, texts, data):
    spans = data.draw(st.booleans())
    texts = [text + "ab" for text in texts] if spans else texts
    texts += [texts[0], texts[0] + "b"]  # a duplicate, and a prompt that extends another
    ends = [data.draw(st.integers(1, len(text) - 1)) if spans else 0 for text in texts]
    prompts = [
        tlt.Prompt(t, ["A", "C"], spans={"s": (end // 2, end)} if spans else {})
        for t, end in zip(texts, ends, strict=True)
    ]
    candidates = edits_for(prompts, f"{stack or 'decoder'}_" if family in ("t5", "flan") else "", spans)
    chosen = [candidates[i] for i in data.draw(st.sets(st.integers(0, len(candidates) - 1), max_size=3))]
    if tlt.DeleteSpan("s") in chosen:
        chosen = [edit for edit in chosen if getattr(edit, "position", None) != "s" and edit != tlt.MaskSpan("s")]
    if tlt.SkipBlocks([-1]) in chosen and stack:
        chosen = [edit for edit in chosen if getattr(edit, "heads", None) is None]
    options = {"edits": chosen, "stack": stack, "keep": ("states", "residual")}
    fast = tlt.trace(load(family), prompts, batch_tokens=data.draw(st.sampled_from([1, 6, 500])), **options)
    same_numbers(fast, tlt.trace(load(family), prompts, layout="plain", batch_size=1, **options))


@pytest.mark.parametrize(("family", "stack"), STACKS)
def test_fast_equals_plain_under_each_edit(load, family, stack):
    prompts = [tlt.Prompt(text, ["A", "B"], spans={"s": (1, 3)}) for text in ("abab", "ababb", "abab", "abbba", "baab")]
    for edit in edits_for(prompts, f"{stack or 'decoder'}_" if family in ("t5", "flan") else "", True):
        fast, plain = (
            tlt.trace(load(family), prompts, edits=edit, stack=stack, layout=name) for name in ("auto", "plain")
        )
        same_numbers(fast, plain)
        close(tlt.decompose(fast).sum("component"), fast.drift)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "mixtral"])
def test_long_prompts_cross_tiles_and_batches(load, prompts, family):
    shots = tlt.sample_prompts(limit=7, template=tlt.Template(""), examples=prompts, shots=1)
    fast = tlt.trace(load(family), shots, batch_tokens=300, edits=tlt.MaskSpan("option_B"))
    assert fast.attrs["layout"] == "packed" and fast.n_tokens.max() > 128
    same_numbers(fast, tlt.trace(load(family), shots, layout="plain", edits=tlt.MaskSpan("option_B")))


def test_the_layout_is_recorded(load, questions):
    layouts = {family: tlt.trace(load(family), questions).attrs["layout"] for family in [*FAMILIES, "bloom", "mamba"]}
    slow = {
        "bloom": "bucketed",
        "mamba": "bucketed",
        "bert": "bucketed",
        "t5": "bucketed",
        "flan": "bucketed",
    }
    assert layouts == dict.fromkeys(FAMILIES, "packed") | slow
    assert "ALiBi" in tlt.trace(load("bloom"), questions).attrs["layout_reason"]


@pytest.fixture
def work(monkeypatch):
    """Counts the tokens that pass a linear layer, without a hook that would force the plain layout."""

    def watch(linear):
        seen, forward = [], linear.forward
        monkeypatch.setattr(linear, "forward", lambda x: seen.append(x.shape[:-1].numel()) or forward(x))
        return seen

    return watch


def test_each_distinct_token_is_computed_once(model, prompts, work):
    tlt.check(model)
    rows = [tuple(row) for row in tlt.tokenize(model, prompts).pieces]
    first, skipped, last = (work(model.blocks[i].mlp.out.original_component) for i in (0, 1, 3))
    unembedded = work(model.unembed.original_component)
    tlt.trace(model, prompts, batch_tokens=200, edits=tlt.SkipBlocks([1]))
    assert sum(first) == len({row[:n] for row in rows for n in range(1, len(row) + 1)}) and len(first) > 10
    assert (skipped, sum(last), unembedded) == ([], len(prompts), [])


@pytest.mark.parametrize("family", ["llama", "qwen2", "mistral", "gemma2", "olmo2", "mixtral"])
def test_packing_leaves_the_models_own_attention_no_work(load, family, monkeypatch):
    model, sizes = load(family), []
    assert tlt.check(model).supported["attention shortcut"]
    monkeypatch.setitem(model.blocks[1].attn.hook_pattern.__dict__, "forward", lambda x: sizes.append(x.numel()) or x)
    tlt.trace(model, ["abab", "abba"])
    assert sizes == [0]


def test_sweeps_share_what_they_can(model, load, questions, work):
    tlt.check(model)
    seen = [work(model.blocks[i].mlp.out.original_component) for i in range(3)]
    tlt.skip_sweep(model, questions, 1)
    (tokens,) = seen[0]
    assert [len(calls) for calls in seen] == [1, 2, 3]
    for calls in seen:
        calls.clear()
    tlt.substitution_sweep(model, "mlp", [1], targets=questions, sources=questions)
    n_variants = 6 * 6 + 6  # each pair, and each target with the letter-free mean
    assert [sum(calls) for calls in seen[:2]] == [2 * tokens, 2 * tokens + n_variants]
    tlt.check(load("t5"))
    encoder = work(load("t5").encoder_blocks[0].mlp.out.original_component)
    tlt.skip_sweep(load("t5"), questions[0], 1)
    assert len(encoder) == 1  # for all windows


@pytest.mark.parametrize("layout", ["auto", "plain"])
def test_batches_halve_when_memory_runs_out(model, prompts, run, monkeypatch, layout):
    passes, failures = Pass.run, []

    def limited(self, batch, *args, **kwargs):
        found = passes(self, batch, *args, **kwargs)  # fail late, after the batch has made its keys and values
        if batch.ids.numel() > limit:
            failures.append(1)
            raise torch.OutOfMemoryError
        return found

    monkeypatch.setattr(Pass, "run", limited)
    limit = 250
    close(tlt.trace(model, prompts, layout=layout).score, run.score)
    assert 1 <= len(failures) <= 4
    limit = 5
    with pytest.raises(tlt.TrajectoryError, match="Memory ran out on Prompt"):
        tlt.trace(model, prompts, layout=layout)


def test_real_pythia_agrees_relative_to_its_scale(load, prompts):
    fast, plain = (
        tlt.trace(load("EleutherAI/pythia-70m"), prompts[:6], layout=name, keep=()) for name in ("auto", "plain")
    )
    close(fast.score, plain.score)
    assert np.isfinite(fast.margin).all()


@pytest.mark.parametrize("position", [None, 3])
def test_a_hook_on_a_span_sees_the_true_values_in_the_last_block(model, position):
    prompt, seen = tlt.Prompt("abcde", ["A", "B"], spans={"s": "bcde"}), []
    edit = tlt.Hook("blocks.3.hook_mlp_out", lambda x, hook: seen.append(x), position="s")
    for layout in ("auto", "plain"):
        tlt.trace(model, prompt, edits=edit, layout=layout, position=position)
    close(*seen)


def test_a_source_beyond_the_sliding_window(load):
    edit, short = tlt.Substitute("attention", [1], "long " * 12), tlt.Prompt("ab", ["A", "B"])
    same_numbers(*(tlt.trace(load("mistral"), short, edits=edit, layout=name) for name in ("auto", "plain")))


@pytest.mark.parametrize("work", ["trace", "sweep"])
def test_batches_halve_when_the_readout_runs_out_of_memory(model, questions, monkeypatch, work):
    def call():
        return tlt.trace(model, questions) if work == "trace" else tlt.span_effects(model, questions, method="mask")

    wanted, score, sizes = call(), TokenScorer.score, []

    def limited(self, parts, *args, **kwargs):
        sizes.append(len(parts))
        if len(parts) > 2:
            raise torch.OutOfMemoryError
        return score(self, parts, *args, **kwargs)

    monkeypatch.setattr(TokenScorer, "score", limited)
    name = "score" if work == "trace" else "effect"
    close(call()[name], wanted[name])
    assert sizes[0] == 6


def test_the_other_kernel_gives_the_same_and_leaves_the_model_as_it_was(folder, prompts, monkeypatch):
    monkeypatch.setattr(kernels, "onednn_is_faster", lambda on_few_rows: False)
    wanted = tlt.trace(tlt.load_model(folder("llama")), prompts)
    calls, real = [], kernels.onednn_linear
    monkeypatch.setattr(kernels, "onednn_is_faster", lambda on_few_rows: True)
    monkeypatch.setattr(kernels, "FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(kernels, "onednn_linear", lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    model = tlt.load_model(folder("llama"))
    same_numbers(tlt.trace(model, prompts), wanted)
    assert calls and not any("forward" in vars(module) for module in model.modules() if type(module) is torch.nn.Linear)
    monkeypatch.setattr(kernels, "onednn_linear", lambda *args, **kwargs: 1.01 * real(*args, **kwargs))
    assert not tlt.check(tlt.load_model(folder("llama"))).supported["fast kernel"]
