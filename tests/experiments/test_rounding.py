"""Nothing within rounding is clear, nothing real is hidden by that, and gradients survive float16."""

import numpy as np
import pytest
import torch

import tl_trajectory as tlt

PROMPTS = [tlt.Prompt(f"{i} Mary is", ["yes", "no"], "yes") for i in range(10, 42)]
SOURCES = [tlt.Prompt(f"{i} John is") for i in range(10, 42)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_head_that_writes_nothing_is_not_clear_in_the_kl_and_real_ones_are(folder, dtype):
    model = tlt.load_model(folder("llama"), dtype=dtype)
    output = model.blocks[1].attn.o.original_component
    with torch.no_grad():
        output.weight[:, : model.cfg.d_head] = 0
    heads = tlt.patch_sweep(model, PROMPTS, "attention", sources="zeros", over="head", metric="kl")
    edges = tlt.edge_sweep(
        model, PROMPTS, sources=SOURCES, metric="kl", method="exact", edges=["a1.h0->m2", "m0->logits", "m0->m1"]
    )
    assert not heads.is_clear.sel(layer=1, head=0) and heads.is_clear.sel(layer=0).all()
    assert not edges.is_clear.sel(edge="a1.h0->m2") and edges.is_clear.sel(edge="m0->m1")


def test_small_gradients_in_float16_are_those_of_float32(model, folder):
    def tiny_probability(logits, prompts):
        scales = torch.tensor([1e-7 if prompt.text[1] in "02468" else 1e-3 for prompt in prompts])
        return scales * logits.float().softmax(-1)[:, 7]

    half = tlt.load_model(folder("llama"), dtype="float16")
    options = dict(sources="zeros", over="head", method="gradient", metric=tiny_probability, audit=0)
    found, wanted = (tlt.patch_sweep(own, PROMPTS[:4], "attention", **options)["shift"].values for own in (half, model))
    errors = np.linalg.norm(found - wanted, axis=(1, 2)) / np.linalg.norm(wanted, axis=(1, 2))
    assert errors.max() < 0.05
