import numpy as np
import pytest
import torch
from oracle import SANDWICHES, close, first_of, oracle_of
from tiny import SPLIT

import tl_trajectory as tlt


def at_fixed_scale(norm, x, parts):
    """What a norm makes of some parts of x, with its scale held at that of x."""
    if isinstance(norm, torch.nn.LayerNorm) or "LayerNorm" in type(norm).__name__:
        eps = getattr(norm, "eps", None) or norm.variance_epsilon
        return (parts - parts.mean(-1, keepdim=True)) * norm.weight / (x.var(correction=0) + eps).sqrt()
    return parts * norm(x) / x


@torch.no_grad()
def literal_heads(oracle, prompt, rival, layer, direct=False):
    """Each head's push at the norm's scale after attention, or with `direct` at the end."""
    seen = oracle.run(prompt.text)
    stream = seen["residual"][-1] if direct else seen["input"][layer] + seen["attention"][layer]
    logits = oracle.logits(stream, cap=False)
    good, bad = (max(oracle.group(option), key=logits.__getitem__) for option in (prompt.answer, rival))
    projection = first_of(oracle.blocks[layer], oracle.output)
    weight = projection.weight if oracle.kind == "gpt2" else projection.weight.T
    by_head = (oracle.config.num_attention_heads, -1)
    written = torch.einsum("hk,hkd->hd", seen["z"][layer].view(by_head), weight.unflatten(0, by_head))
    if oracle.kind in (*SANDWICHES, "glm4"):
        written = at_fixed_scale(oracle.module(layer, "attention"), written.sum(0), written)
    written = written * oracle.multipliers.get("attention", 1)
    for block in oracle.blocks[layer:] if direct else ():
        written = written * getattr(block, "layer_scalar", 1)
    return (
        at_fixed_scale(oracle.norm, stream, written)
        @ (oracle.unembed.weight[good] - oracle.unembed.weight[bad])
        * oracle.scale
    )


@pytest.mark.parametrize("family", [family for family in SPLIT if family not in ("bert", "t5", "flan")])
def test_each_head_equals_the_literal_calculation(load, folder, questions, family):
    run = tlt.trace(load(family), questions[:2], keep="heads").isel(prompt=0)
    oracle = oracle_of(folder(family), None)
    for layer, block in enumerate(oracle.blocks):
        row = run.sel(layer=layer)
        if first_of(block, oracle.output) is None:  # a convolution or a state-space layer has no heads
            assert row.head_term.isnull().all()
            continue
        close(row.head_term, literal_heads(oracle, questions[0], row.competitor.item(), layer))
        close(row.head_direct_term, literal_heads(oracle, questions[0], run.competitor.values[-1], layer, direct=True))
        if not hasattr(block, "linear_attn"):
            close(row.head_span_term.sum("span"), row.head_term)
    assert run.head_term.notnull().any()


@pytest.mark.parametrize("family", ["llama", "t5", "flan"])
def test_heads_and_spans_add_up(load, questions, family):
    run = tlt.trace(load(family), questions, keep="heads")
    component = "cross_attention" if family in ("t5", "flan") else "attention"
    close(run.head_term.sum("head") + run.head_rest, tlt.decompose(run, "step").sel(component=component))
    close(run.head_span_term.sum("span"), run.head_term)
    close(run.attention_mass.sum("span"), np.ones(run.head_term.shape))
    assert (run.attention_mass.sel(prompt="q2", span="option_D") == 0).all()


def test_span_mass_equals_the_pattern(model, folder, questions):
    oracle, prompt = oracle_of(folder("llama"), None), questions[0]
    start, end = (oracle.ids(prompt.text[:edge]).shape[1] for edge in prompt.spans["question"])
    patterns = torch.cat(oracle.model(oracle.ids(prompt.text), output_attentions=True).attentions).detach()
    close(
        tlt.trace(model, questions, keep="heads").attention_mass.sel(span="question")[0],
        patterns[:, :, -1, start:end].sum(-1),
    )


def test_edited_heads(model, questions):
    edits = [tlt.Ablate("attention", [1], heads=[2]), tlt.SkipBlocks([2]), tlt.MaskSpan("question")]
    run = tlt.trace(model, questions, keep="heads", edits=edits)
    assert (run.head_term.sel(layer=1, head=2) == 0).all() and (run.head_term.sel(layer=2) == 0).all()
    assert (run.attention_mass.sel(span="question") == 0).all()
    close(run.head_span_term.sum("span"), run.head_term)


def test_bert_refuses(load, questions):
    with pytest.raises(tlt.TrajectoryError, match="not linear"):
        tlt.trace(load("bert"), questions, keep="heads")


def test_gpt2_name_movers(load):
    name, prompts = "openai-community/gpt2", tlt.sample_prompts("indirect_object")
    run = tlt.trace(load(name), prompts, keep="heads")
    ranking = run.head_term.mean("prompt").to_series().sort_values().index
    assert set(ranking[-2:]) == {(9, 9), (9, 6)} and ranking[0] == (10, 7)
    assert run.head_span_term.sel(layer=9, head=9).mean("prompt").idxmax() == "indirect_object"
    for layer in range(12):
        close(
            run.head_term[0, layer],
            literal_heads(oracle_of(name, None), prompts[0], run.competitor.values[0, layer], layer),
        )
