"""Integrated maps, neurons, knockouts and patterns, against the plain Hugging Face model."""

import numpy as np
import pytest
import torch
from oracle import close, margin, oracle_of

import tl_trajectory as tlt

PROMPT = tlt.Prompt("What is 1+1? It is", ["yes", "no"], "yes", spans={"sum": "1+1", "lead": "What"})
SOURCE = "What is 2+3? It is"
MANY = [tlt.Prompt(f"Is {i} odd? It", ["yes", "no"], "yes", paired_with=f"Is {i + 11} odd? It") for i in range(10, 22)]


def final(oracle, **hooks):
    return margin(oracle.option_scores(oracle.run(PROMPT.text, **hooks)["logits"].numpy(), PROMPT), 0)


def test_integrated_gradients_follow_their_definition(model, folder):
    oracle = oracle_of(folder("llama"))
    outputs = []
    hooks = [block.mlp.register_forward_hook(lambda m, a, out: outputs.append(out)) for block in oracle.blocks]
    own, source = (oracle.model.get_input_embeddings()(oracle.ids(text)) for text in (PROMPT.text, SOURCE))
    gradients = []
    for share in (0, 1 / 3, 2 / 3, 1):
        logits = oracle.model(inputs_embeds=torch.lerp(source, own, share)).logits[0, -1]
        lead = logits[oracle.group("yes")].max() - logits[oracle.group("no")].max()
        gradients.append(torch.cat(torch.autograd.grad(lead, outputs[-4:])))
    for hook in hooks:
        hook.remove()
    wanted = ((torch.cat(outputs[:4]) - torch.cat(outputs[-4:])) * sum(gradients[:3]) / 3).sum(-1).detach()
    for layout in ("auto", "plain"):
        grid = tlt.patch_sweep(model, PROMPT, "mlp", sources=SOURCE, method="integrated", steps=3, layout=layout)
        close(grid["shift"][0], wanted)


@pytest.mark.parametrize("family", ["llama", "bert", "t5"])
def test_without_embeddings_the_parts_add_up_to_ablating_the_whole(load, family):
    arguments = dict(sources="zeros", positions="decision", layers=[2])
    parts = tlt.patch_sweep(
        load(family), PROMPT, "mlp", over="neuron", method="integrated", steps=300, audit=0, **arguments
    )
    whole = (
        tlt.trace(load(family), PROMPT, edits=tlt.Ablate("mlp", {2: range(48)})).margin
        - tlt.trace(load(family), PROMPT).margin
    )
    close(parts["shift"].sum(), whole[0, -1], 0.03)


def test_a_neurons_cell_is_the_edit_by_hand(model, folder):
    oracle = oracle_of(folder("llama"))
    projection, seen = oracle.blocks[1].mlp.down_proj, []
    oracle.run(SOURCE, pre_hooks=[(projection, lambda module, args: seen.append(args[0]))])
    wanted = [
        final(
            oracle, pre_hooks=[(projection, lambda m, args, n=n: torch.where(torch.arange(48) == n, seen[0], args[0]))]
        )
        for n in range(48)
    ]
    grid = tlt.patch_sweep(model, PROMPT, "mlp", sources=SOURCE, over="neuron", layers=[1])
    close(grid["shift"][0, 0], np.array(wanted) - final(oracle), 1e-3)


def test_the_top_neurons_are_confirmed_exactly_on_other_prompts(model):
    arguments = dict(sources="paired", over="neuron")
    exact = tlt.patch_sweep(model, MANY, "mlp", **arguments)["shift"]
    grid = tlt.patch_sweep(model, MANY, "mlp", method="gradient", audit=6, **arguments)
    top = abs(grid["shift"][grid.chooses].mean("prompt")).to_series().nlargest(6).index
    confirmed = grid.confirmed_shift.to_series().dropna()
    assert grid.chooses.sum() == 6 and set(confirmed.index) == set(top)
    close(confirmed, exact[~grid.chooses].mean("prompt").to_series()[confirmed.index], 1e-3)
    assert "exact_shift" not in tlt.patch_sweep(model, MANY, "mlp", method="gradient", audit=0, **arguments)


def test_a_large_map_stays_on_disk(model, tmp_path, monkeypatch):
    monkeypatch.setattr("tl_trajectory.results.storage.folder.MANY", 100)
    monkeypatch.setattr("tl_trajectory.analysis.causal.patch_sweep.MOST_RANKED", 100)
    arguments = dict(sources="paired", over="neuron", method="gradient")
    wanted = tlt.patch_sweep(model, MANY, "mlp", **arguments)
    for _ in range(2):
        tlt.patch_sweep(model, MANY, "mlp", out=tmp_path, **arguments)
    stored = tlt.load(tmp_path)
    close(tlt.summary(stored).mean_shift[:5], tlt.summary(wanted).mean_shift[:5], 1e-3)
    assert not stored["shift"].variable._in_memory and stored.rank_high.count() == 10
    close(stored["shift"], wanted["shift"], 1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_knockout_is_a_changed_attention_mask(load, folder, family):
    model, oracle = load(family), oracle_of(folder(family))
    pieces = tlt.tokenize(model, PROMPT).pieces[0]
    keys = slice(pieces.index("1"), pieces.index("?"))

    def blocked(module, args, kwargs):
        mask = torch.full((len(pieces), len(pieces)), -torch.inf).triu(1)
        mask[-1, keys] = -torch.inf
        return args, kwargs | {"attention_mask": mask[None, None]}

    hooks = [oracle.module(layer, "attention").register_forward_pre_hook(blocked, with_kwargs=True) for layer in (1, 2)]
    wanted = final(oracle)
    for hook in hooks:
        hook.remove()
    grid = tlt.patch_sweep(model, PROMPT, "knockout", over=["lead", "sum"], positions="decision", width=2)
    close(grid["shift"].sel(layer=1, position="sum")[0], wanted - final(oracle), 1e-3)
    close(tlt.trace(model, PROMPT, edits=tlt.MaskSpan("sum", [1, 2], position="decision")).margin[0, -1], wanted)
    everywhere = tlt.patch_sweep(model, PROMPT, "knockout", over="span", width=4)["shift"].sel(span="sum")
    close(everywhere[0, 0] + final(oracle), tlt.trace(model, PROMPT, edits=tlt.MaskSpan("sum")).margin[0, -1])


def test_patterns_have_named_dimensions_and_tokens(model, folder):
    oracle = oracle_of(folder("llama"))
    wanted = torch.cat(oracle.model(oracle.ids(PROMPT.text), output_attentions=True).attentions).detach()
    points = ["blocks.1.attn.hook_pattern", "blocks.1.attn.hook_z", "blocks.1.attn.hook_v", "blocks.1.mlp.hook_post"]
    run = tlt.trace(model, [PROMPT, MANY[0]], keep=["patterns", *points])
    n = wanted.shape[-1]
    close(run.pattern[0, ..., :n], wanted[:, :, -1])
    assert "".join(run.key_token.values[0][run.key_span.values[0] == "sum"]) == "1+1"
    assert [run[name].dims[1:] for name in points] == [
        ("head", "key"),
        ("head", "d_head"),
        ("kv_head", "d_head"),
        ("neuron",),
    ]
    rows = tlt.trace_tokens(model, PROMPT.text, keep="patterns")
    close(np.nan_to_num(tlt.plot.attention(rows, {2: 1}).images[0].get_array().data), wanted[2, 1])
    by_span = tlt.plot.attention(run, {2: 1})
    masses = dict(
        zip((own.get_text() for own in by_span.get_xticklabels()), by_span.images[0].get_array()[0], strict=True)
    )
    close(masses["sum"], wanted[2, 1, -1, run.key_span.values[0, :n] == "sum"].sum() / 2)


def test_words_are_pooled_by_the_word(model):
    texts = ["Mary is not John, it is", "It's not so. It is"]
    prompts = [tlt.Prompt(text, ["yes", "no"], "yes") for text in texts]
    effects = tlt.span_effects(model, prompts, "words")
    with_it, without = (
        tlt.trace(model, [tlt.Prompt(text.replace(" not", word), ["yes", "no"], "yes") for text in texts])
        .margin[:, -1]
        .values
        for word in (" not", "")
    )
    assert effects.role.values.tolist() == ["mary", "is", "not", "john", "it", "it's", "so"]
    close(effects.role_centered_mean.sel(role="not"), (with_it - without).mean())


def test_the_gradient_of_a_pattern_is_its_slope_in_prompts_of_unequal_length(model):
    prompts = [PROMPT, MANY[0]]
    grid = tlt.patch_sweep(model, prompts, "pattern", sources="zeros", over="head", method="gradient", audit=0)

    def margins(scale):
        scales = torch.tensor([1, scale, 1, 1])[:, None, None]
        hook = tlt.Hook("blocks.1.attn.hook_pattern", lambda pattern, hook: pattern * scales)
        return tlt.trace(model, prompts, edits=hook).margin[:, -1]

    assert len(set(grid.n_tokens.values)) == 2
    close(grid["shift"].sel(layer=1, head=1), (margins(0.99) - margins(1.01)) / 0.02, 0.01)
