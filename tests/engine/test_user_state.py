"""The user's model, hooks and caches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracle import close, oracle_of, same_numbers, scores_of, with_first
from tiny import STACKS

import tl_trajectory as tlt

VECTOR = torch.linspace(-1, 1, 32)


def state(model):
    modules = [*model.modules(), *model.original_model.modules()]
    return (
        [
            (
                list(m._forward_hooks.items()),
                list(m.__dict__.get("fwd_hooks", ())),
                m.training,
                m.__dict__.get("forward"),
            )
            for m in modules
        ],
        [(p.requires_grad, p.grad, p.dtype, p.sum().item()) for p in model.parameters()],
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("family", ["gpt2", "bert", "t5"])
@pytest.mark.parametrize("fault", [None, ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("own_hook", [False, True])
def test_the_model_is_left_as_it_was(folder, questions, family, fault, own_hook):
    model, name = tlt.load_model(folder(family)), "decoder_" * (family == "t5") + "blocks.2.hook_resid_post"
    model(torch.tensor([[9, 10]]))
    model.train()
    if own_hook:
        model.add_hook(name, lambda x, hook: x * 1.5)
    before = state(model)

    def edit(x, hook):
        if fault:
            raise fault

    edits = [tlt.SkipBlocks([1]), tlt.Hook(name, edit, position="decision")]
    if fault:
        with pytest.raises(fault):
            tlt.trace(model, questions, edits=edits)
    else:
        same_numbers(tlt.trace(model, questions, edits=edits), tlt.trace(model, questions, edits=edits))  # no dropout
    assert state(model) == before


def test_hooks_on_the_model_take_part_and_are_booked_as_edits(folder, questions):
    model, oracle = tlt.load_model(folder("llama")), oracle_of(folder("llama"), None)

    def steer(x, hook=None):
        x[0, -1] += VECTOR  # right only on one unpadded row
        return x

    with model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", steer)]):
        run = tlt.trace(model, questions)
    for prompt in questions:
        hooks = [(oracle.blocks[1], lambda m, a, out: with_first(out, steer(out)))]
        close(scores_of(run, prompt), oracle.scores(prompt, hooks=hooks))
    assert run.attrs["layout"] == "plain" and "blocks.1" in run.attrs["user_hooks"]
    terms, clean = tlt.decompose(run), tlt.decompose(tlt.trace(model, questions))
    close(terms.sum("component"), run.drift)
    two_options = {"prompt": "q2", "layer": 1, "component": "mlp"}
    close(terms.sel(two_options), clean.sel(two_options))
    booked = terms.sel(component="edit")
    assert (abs(booked.sel(layer=1)) > 1e-3).all()
    close(booked, booked.where(booked.layer == 1, 0))


def test_hooks_after_the_last_block_may_read_but_not_write(folder, questions):
    model, widths = tlt.load_model(folder("llama")), []
    with model.hooks(fwd_hooks=[("unembed.hook_in", lambda x, hook: widths.append(x.shape[1]))]):
        tlt.trace(model, questions)
    assert widths == [1] * len(questions)
    with (
        model.hooks(fwd_hooks=[("ln_final.hook_out", lambda x, hook: x + 1)]),
        pytest.raises(tlt.TrajectoryError, match="changes the logits"),
    ):
        tlt.trace(model, questions)


@pytest.mark.parametrize(("family", "stack"), STACKS)
def test_from_cache_equals_trace(load, questions, family, stack):
    model = load(family)
    batch = tlt.tokenize(model, questions)
    extra = {"decoder_input_ids": torch.zeros(6, 1, dtype=torch.long)} if family in ("t5", "flan") else {}
    cache = model.run_with_cache(batch.ids, attention_mask=batch.attention_mask, **extra)[1]
    for mask in (batch.attention_mask, None):
        found = tlt.from_cache(model, cache, questions, tokens=batch.ids, attention_mask=mask, stack=stack)
        same_numbers(found, tlt.trace(model, questions, stack=stack))


def test_from_cache_with_bos_left_padding_and_a_filter(load, questions):
    model = load("gpt2")
    batch = tlt.tokenize(model, questions, bos=True)
    shifts = (batch.attention_mask == 0).sum(1).tolist()
    ids, mask = (torch.stack([row.roll(n) for row, n in zip(x, shifts, strict=True)]) for x in batch[:2])
    names = ["blocks.0.hook_resid_pre", *(f"blocks.{i}.hook_resid_post" for i in range(4))]
    cache = model.run_with_cache(ids, attention_mask=mask, names_filter=names)[1]
    found = tlt.from_cache(model, cache, questions, tokens=ids, attention_mask=mask)
    close(found.score, tlt.trace(model, questions, bos=True).score)
    with pytest.raises(tlt.TrajectoryError, match="attention and MLP outputs"):
        tlt.decompose(found)
    with pytest.raises(tlt.TrajectoryError, match="not in its row"):
        tlt.from_cache(model, cache, questions[::-1], tokens=ids)
    with pytest.raises(tlt.TrajectoryError, match="lacks blocks.0.hook_resid_pre"):
        tlt.from_cache(model, {}, questions, tokens=ids)


def test_from_cache_finds_a_steering_vector(model, questions):
    ids, steer = tlt.tokenize(model, questions[0]).ids, ("blocks.1.hook_resid_post", lambda x, hook: x + VECTOR)
    with model.hooks(fwd_hooks=[steer]):
        cache = model.run_with_cache(ids)[1]
    found = tlt.decompose(tlt.from_cache(model, cache, questions[0], tokens=ids))
    close(found, tlt.decompose(tlt.trace(model, questions[0], edits=tlt.Hook(*steer))))


def test_offloaded_blocks(folder, questions, model, tmp_path):
    placement = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.3"], "cpu")
    placement |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], "disk")
    split = tlt.load_model(folder("llama"), device_map=placement, offload_folder=str(tmp_path))
    for options in ({"edits": tlt.SkipBlocks([1])}, {"keep": "heads"}):
        same_numbers(*(tlt.trace(own, questions, **options) for own in (split, model)))


def test_threads_take_turns(model, prompts):
    edits = [[], [tlt.SkipBlocks([1])], [tlt.Ablate("mlp", [2])], [tlt.MaskSpan("question")]] * 2

    def trace(some):
        return tlt.trace(model, prompts, edits=some, batch_size=4)

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(trace, edits))
    for run, some in zip(together, edits, strict=True):
        same_numbers(run, trace(some))
