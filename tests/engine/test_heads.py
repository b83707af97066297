import numpy as np
import pytest
import torch
from oracle import close, oracle_of
from tiny import FAMILIES

import tl_trajectory as tlt


def literal_heads(oracle, prompt, rival, layer):
    """Each head's push at the norm scale after attention, for pre-norm decoders."""
    seen = oracle.run(prompt.text)
    middle, n_heads = seen["input"][layer] + seen["attention"][layer], oracle.model.config.num_attention_heads
    logits = oracle.logits(middle, cap=False)
    good, bad = (max(oracle.group(option), key=logits.__getitem__) for option in (prompt.answer, rival))
    eps = getattr(oracle.norm, "eps", None) or oracle.norm.variance_epsilon
    projection = oracle.blocks[layer].get_submodule(oracle.output)
    weight = projection.weight if oracle.kind == "gpt2" else projection.weight.T
    written = torch.einsum("hk,hkd->hd", seen["z"][layer].view(n_heads, -1), weight.reshape(n_heads, -1, len(middle)))
    if oracle.kind in ("gemma2", "olmo2"):
        gain = oracle.module(layer, "attention").weight + (oracle.kind == "gemma2")
        written = written * gain / (written.sum(0).square().mean() + eps).sqrt()
    if oracle.kind in ("gpt2", "gpt_neox"):
        written, middle = written - written.mean(-1, keepdim=True), middle - middle.mean()
    gain = oracle.norm.weight + (oracle.kind == "gemma2")
    return (
        written
        * gain
        / (middle.square().mean() + eps).sqrt()
        @ (oracle.unembed.weight[good] - oracle.unembed.weight[bad])
    ).detach()


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "bert"])
def test_heads_and_spans_add_up(load, folder, questions, family):
    run = tlt.trace(load(family), questions, keep="heads")
    component = "cross_attention" if family in ("t5", "flan") else "attention"
    close(run.head_term.sum("head") + run.head_rest, tlt.decompose(run).sel(component=component))
    close(run.head_span_term.sum("span"), run.head_term)
    close(run.attention_mass.sum("span"), np.ones(run.head_term.shape))
    assert (run.attention_mass.sel(prompt="q2", span="option_D") == 0).all()
    if component == "attention":
        for layer in range(4):
            rival = run.competitor.values[0, layer]
            close(run.head_term[0, layer], literal_heads(oracle_of(folder(family), None), questions[0], rival, layer))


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
