"""Each component's term against a literal calculation. That the terms add up would prove nothing."""

import json

import numpy as np
import pytest
import torch
from oracle import close, oracle_of, same_numbers, scores_of
from tiny import SPLIT

import tl_trajectory as tlt

PARALLEL = ("pythia", "cohere", "phi")


def literal_terms(oracle, prompt, family):
    """Each step's change of the margin against the competitor at the block's output, over layers."""
    seen = oracle.run(prompt.text)
    answer = prompt.options.index(prompt.answer)
    competitor = np.where(np.arange(len(prompt.options)) == answer, -np.inf, oracle.scores(prompt)).argmax(1)

    def margin(stream):
        scores = oracle.option_scores(oracle.logits(stream), prompt)
        return scores[:, answer] - scores[np.arange(len(scores)), competitor]

    terms = {}
    stream = seen["input"]
    for part in oracle.parts:
        after = (
            {"attention": seen["middle"], "mlp": seen["residual"]}[part] if family == "bert" else stream + seen[part]
        )
        terms[part] = margin(after) - margin(stream)
        stream = after
    if family in PARALLEL:
        mlp_first = margin(seen["input"] + seen["mlp"])
        terms["attention"] = (terms["attention"] + margin(stream) - mlp_first) / 2
        terms["mlp"] = (terms["mlp"] + mlp_first - margin(seen["input"])) / 2
    if family.startswith("gemma4"):
        terms["layer_scale"] = margin(seen["residual"]) - margin(stream)
    return terms


@pytest.mark.parametrize(("family", "stack"), [*((family, None) for family in SPLIT), ("t5", "encoder")])
def test_each_term_equals_the_literal_calculation(load, folder, questions, family, stack):
    run = tlt.trace(load(family), questions[:3], stack=stack, keep="residual")
    oracle = oracle_of(folder(family), stack)
    terms = tlt.decompose(run, "step")
    for prompt in questions[:3]:
        close(scores_of(run, prompt), oracle.scores(prompt))
        wanted = literal_terms(oracle, prompt, family)
        assert list(terms.component) == [*wanted, "switch"]
        close(terms.sel(prompt=prompt.id, component=list(wanted)).T, list(wanted.values()))
        for part in oracle.parts:
            close(run[f"{part}_output"].sel(prompt=prompt.id), oracle.run(prompt.text)[part])


def test_noise_in_place_of_the_stages_is_noticed(model, folder, questions):
    run = tlt.trace(model, questions[0])
    terms = tlt.decompose(run.assign(stage_score=run.stage_score * 0 + np.arange(4)), "step")[0]
    wanted = literal_terms(oracle_of(folder("llama"), None), questions[0], "llama")
    close(terms.sum("component"), run.drift[0])
    with pytest.raises(AssertionError):
        close(terms.sel(component="mlp"), wanted["mlp"])


def test_direct_terms_follow_gemma4s_layer_scales(load, folder, questions):
    oracle, prompt = oracle_of(folder("gemma4"), None), questions[2]
    run = tlt.trace(load("gemma4"), prompt)
    seen = oracle.run(prompt.text)
    final = seen["residual"][-1]
    logits = oracle.logits(final, cap=False)
    good, bad = (max(oracle.group(option), key=logits.__getitem__) for option in prompt.options)
    direction = (oracle.unembed.weight[good] - oracle.unembed.weight[bad]) * oracle.norm(final) / final
    scales = torch.cat([block.layer_scalar for block in oracle.blocks]).flip(0).cumprod(0).flip(0)
    for part in oracle.parts:
        close(tlt.decompose(run, "direct").sel(component=part)[0], (seen[part] @ direction * scales).detach())


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "falcon_h1", "granite_hybrid", "lfm2"])
def test_edits_of_todays_blocks(load, folder, questions, family):
    model, oracle, prompt = load(family), oracle_of(folder(family), None), questions[0]
    skipped = tlt.trace(model, questions, edits=tlt.SkipBlocks([1, 2]))
    close(scores_of(skipped, prompt), oracle.scores(prompt, hooks=oracle.skipping([1, 2])))
    assert abs(tlt.decompose(skipped).sel(layer=[1, 2])).max() < 1e-5
    for part in oracle.parts:
        source = oracle.run(questions[1].text)[part][0] / oracle.multipliers.get(part, 1)

        def write(module, args, output, source=source):
            (output[0] if isinstance(output, tuple) else output)[0, -1] = source

        patched = tlt.trace(model, questions, edits=tlt.Substitute(part, [0], questions[1]))
        close(scores_of(patched, prompt), oracle.scores(prompt, hooks=[(oracle.module(0, part), write)]))
    ids = tlt.tokenize(model, prompt).ids
    same_numbers(tlt.from_cache(model, model.run_with_cache(ids)[1], prompt, tokens=ids), tlt.trace(model, prompt))


def test_the_mixers_are_named(load, questions):
    assert json.loads(tlt.trace(load("lfm2"), questions).attrs["mixers"]) == ["convolution", "attention"] * 2
    assert tlt.check(load("qwen3_5")).attrs["mixers"] == "linear_attention, attention"


@pytest.mark.parametrize("family", ["mistral", "gemma3", "gemma3_multimodal", "gemma4", "gpt_oss", "olmo3", "qwen3"])
def test_the_tree_is_kept_beyond_a_window_and_with_sinks(load, folder, prompts, family):
    shots = tlt.sample_prompts(limit=5, template=tlt.Template(""), examples=prompts, shots=1)
    run = tlt.trace(load(family), shots, batch_tokens=300)
    assert run.attrs["layout"] == "packed" and run.n_tokens.min() > 100
    for prompt in shots:
        close(scores_of(run, prompt), oracle_of(folder(family), None).scores(prompt))
