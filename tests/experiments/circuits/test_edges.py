"""Edges and circuits against a literal graph, and their estimates against TransformerLens and plain autograd."""

import numpy as np
import pytest
import tiny
import torch
from literal_graph import run_graph
from oracle import close, margin, oracle_of

import tl_trajectory as tlt

CLEAN = [tlt.Prompt(text, ["yes", "no"], "yes", id=text) for text in ("What is 1+1? It is", "Is 7 odd? Mary", "xyz")]
CORRUPT = ["What is 2+1? It is", "Is 8 odd? Mary", "abc"]
LAYOUTS = "gpt2 llama pythia gemma2 olmo2 qwen3 granite cohere lfm2 qwen3_5".split()
REFUSED = {
    "bert": "no decoder",
    "flan": "no decoder",
    "t5": "no decoder",
    "opt350": "",
    "mamba": "",
    "gemma4": "",
    "gemma4_multimodal": "",
}


def literal(oracle, prompt, source, is_own):
    _, sent = run_graph(oracle, oracle.ids(source))
    logits, _ = run_graph(oracle, oracle.ids(prompt.text), sent, is_own)
    return margin(oracle.option_scores(logits, prompt), 0)


@pytest.mark.parametrize("family", LAYOUTS)
def test_exact_edges_and_random_circuits_equal_a_literal_graph(family, load, folder):
    model, oracle, rng = load(family), oracle_of(folder(family)), np.random.default_rng(0)
    names = tlt.edge_sweep(model, CLEAN[0], sources=CORRUPT[0], method="gradient", audit=0).edge.values
    some = rng.choice(names, 10, replace=False)
    exact = tlt.edge_sweep(model, CLEAN[0], sources=CORRUPT[0], method="exact", edges=some)
    whole = literal(oracle, CLEAN[0], CORRUPT[0], lambda edge: True)
    wanted = [literal(oracle, CLEAN[0], CORRUPT[0], name.__ne__) for name in exact.edge.values]
    close(exact.mean_shift + whole, wanted)
    for share, complement in ((0.6, False), (0.3, True)):
        edges = set(names[rng.random(len(names)) < share])
        run = tlt.trace(model, CLEAN, edits=tlt.Circuit(edges, CORRUPT, complement=complement), keep=())
        is_own = edges.__contains__ if not complement else (set(names) - edges).__contains__
        close(run.margin[:, -1], [literal(oracle, *pair, is_own) for pair in zip(CLEAN, CORRUPT, strict=True)])


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.OTHERS, *tiny.CURRENT])
def test_the_edges_of_a_sender_add_up_to_it_or_the_error_says_why(family, load):
    model = load(family)
    if family in REFUSED:
        with pytest.raises(tlt.TrajectoryError, match=f"does not support edges: .*{REFUSED[family]}"):
            tlt.edge_sweep(model, CLEAN, sources=CORRUPT)
        return
    scores = tlt.edge_sweep(model, CLEAN, sources=CORRUPT, method="gradient", audit=0)
    # The edges of a sender together are the sender, whose estimate takes another way.
    of_mlps = tlt.patch_sweep(model, CLEAN, "mlp", sources=CORRUPT, over=None, method="gradient", audit=0)
    totals = scores.mean_shift.to_series().groupby(lambda name: name.split("->")[0]).sum()
    close(totals[[f"m{layer}" for layer in range(4)]], of_mlps.mean_shift, 1e-3)


def test_plain_gradients_equal_those_of_transformer_lens(load):
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    model = load("gpt2")
    prompt = tlt.Prompt(CLEAN[0].text, {"a": [40], "b": [41]}, "a")
    own, source = (tlt.tokenize(model, text).ids for text in (prompt.text, CORRUPT[0]))
    # It takes the gradient on its second input.
    theirs = attribution_patch(
        model, source, own, lambda logits: logits[0, -1, 40] - logits[0, -1, 41], EdgeAttributionConfig("edge")
    )
    wanted = {}
    for (sender, receiver), score in theirs.edge_scores.items():
        start = {"embed": "input", "mlp_out": f"m{sender.layer}"}.get(sender.kind, f"a{sender.layer}.h{sender.head}")
        ends = {"logits": "logits", "mlp_in": f"m{receiver.layer}"}
        name = f"{start}->" + ends.get(receiver.kind, f"a{receiver.layer}.h{receiver.head}<{receiver.kind[0]}>")
        wanted[name] = wanted.get(name, 0) + score
    ours = tlt.edge_sweep(model, prompt, sources=CORRUPT[0], method="gradient", audit=0).mean_shift
    assert set(ours.edge.values) == set(wanted)
    close(ours, [wanted[name] for name in ours.edge.values])


@pytest.mark.parametrize("family", ["llama", "pythia", "gemma2", "lfm2", "gemma4_large", "falcon_h1"])
def test_an_estimate_is_the_slope_of_the_exact_patch(family, folder):
    """A source that lies very near the prompt is made by moving one token's embedding."""
    model = tlt.load_model(folder(family), dtype="float32" if family == "gemma4_large" else "float64")
    own, source = (tlt.tokenize(model, text).ids[0] for text in (CLEAN[0].text, CORRUPT[0]))
    table = model.original_model.get_input_embeddings().weight.data
    table[source[own != source]] = torch.lerp(table[own[own != source]], table[source[own != source]], 0.004)
    scores = tlt.edge_sweep(model, CLEAN[0], sources=CORRUPT[0], method="gradient", audit=30)
    assert scores.audit_error < 0.03


def test_integrated_edges_from_the_input_add_up_to_the_gap(model):
    scores = tlt.edge_sweep(model, CLEAN, sources=CORRUPT, steps=200, audit=0).mean_shift.to_series()
    ends = [
        tlt.trace(model, CLEAN, edits=edits, keep=()).margin[:, -1].mean() for edits in ([], tlt.Circuit([], CORRUPT))
    ]
    close(scores.filter(like="input->").sum(), ends[1] - ends[0], 0.03)


def test_integration_does_not_start_where_the_whole_stream_is_zero(model):
    edges = ["input->m0", "input->m3", "input->logits"]
    found, exact = (
        tlt.edge_sweep(model, CLEAN, sources="zeros", edges=edges, method=how) for how in ("integrated", "exact")
    )
    assert abs(found.mean_shift).max() < 10 * abs(exact.mean_shift).max()


def test_the_intervals_are_those_of_the_prompts_one_by_one(model):
    from tl_trajectory.stats.intervals import mean_interval

    alone = [
        tlt.edge_sweep(model, pair[0], sources=[pair[1]], audit=0).mean_shift
        for pair in zip(CLEAN, CORRUPT, strict=True)
    ]
    pooled = tlt.edge_sweep(model, CLEAN, sources=CORRUPT, audit=0)
    close(pooled[["mean_shift", "mean_shift_low", "mean_shift_high"]].to_array(), mean_interval(np.array(alone)), 1e-3)


@pytest.mark.parametrize("kind", ["whole", "open"])
def test_other_answers_in_any_layout(model, kind):
    make = {
        "whole": lambda text: tlt.Prompt.cloze(text, ["it is so", "no way"], 0),
        "open": lambda text: tlt.Prompt(text, answer="it is"),
    }
    prompts = [make[kind](prompt.text) for prompt in CLEAN]
    arguments = dict(sources=CORRUPT, metric="log_probability", audit=6)
    scores = tlt.edge_sweep(model, prompts, **arguments)
    close(scores.mean_shift, tlt.edge_sweep(model, prompts, layout="plain", **arguments).mean_shift)
    name = scores.audited.values[0]
    run = tlt.trace(model, prompts, edits=tlt.Circuit([name], CORRUPT, complement=True))
    patched = run.score.isel(layer=-1, option=0) if kind == "whole" else run.answer_log_probability[:, -1]
    close(scores.final_metric + scores.exact_shift.sel(audited=name), patched)


def test_means_and_unequal_lengths(model):
    with pytest.raises(tlt.TrajectoryError, match="align="):
        tlt.edge_sweep(model, CLEAN, sources=CORRUPT[::-1])
    for sources in (CORRUPT[::-1], "mean", "zeros"):
        scores = tlt.edge_sweep(model, CLEAN, sources=sources, align="end", audit=0).mean_shift.to_series()
        of_mlps = tlt.patch_sweep(model, CLEAN, "mlp", sources=sources, align="end", over=None, method="integrated")
        close([scores.filter(regex=f"^m{layer}->").sum() for layer in range(4)], of_mlps.mean_shift, 1e-3)


def test_heads_and_mlps_as_a_circuit_are_the_ablation_of_all_others(model):
    listed = ["a1.h0", "a1.h2", "a3.h1", "m0", "m2", "m3"]
    others = [
        tlt.Substitute("attention", {0: range(4), 1: [1, 3], 2: range(4), 3: [0, 2, 3]}, CORRUPT, position="all"),
        tlt.Substitute("mlp", [1], CORRUPT, position="all"),
    ]
    alone, wanted = (
        tlt.trace(model, CLEAN, edits=edits, keep="heads") for edits in (tlt.Circuit(listed, CORRUPT), others)
    )
    close(alone.margin, wanted.margin)
    close(alone.head_direct_term, wanted.head_direct_term)
    close(tlt.decompose(alone).sel(component=["attention", "mlp"]), tlt.decompose(wanted))
    without = tlt.trace(model, CLEAN, edits=tlt.Circuit({1: [0, 2]}, CORRUPT, complement=True))
    close(
        without.margin,
        tlt.trace(model, CLEAN, edits=tlt.Substitute("attention", {1: [0, 2]}, CORRUPT, position="all")).margin,
    )


def test_a_map_within_a_circuit(model):
    circuit = tlt.Circuit(["input->m0", "m0->m2", "m2->logits", "m0->a3.kv0<v>", "a3.h1->logits"], CORRUPT)
    grid = tlt.patch_sweep(model, CLEAN, "mlp", sources="zeros", over=None, positions=-1, edits=circuit)
    before, after = (
        tlt.trace(model, CLEAN, edits=[circuit, *more]).margin[:, -1] for more in ([], [tlt.Ablate("mlp", 2)])
    )
    close(grid["shift"].sel(layer=2), after - before)
    assert abs(grid["shift"].sel(layer=1)).max() < 1e-5


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        (lambda: tlt.Circuit(["m2->m1"], CORRUPT), "has no edge 'm2->m1'"),
        (lambda: tlt.Circuit(["a9.h0"], CORRUPT), "no head or MLP a9.h0"),
        (lambda: tlt.Circuit(["m0", "m0->m1"], CORRUPT), "hold both"),
        (lambda: tlt.Circuit([(1, 2)], CORRUPT), "is no name"),
        (lambda: tlt.Circuit(["m0->a1.h0<k>"], CORRUPT), "write m0->a1.kv0<k>"),
        (lambda: [tlt.Steer(np.ones(32), [1]), tlt.Circuit([], CORRUPT)], "does not go with"),
        (lambda: [tlt.Circuit([], CORRUPT), tlt.Ablate("attention", [1])], "does not go with"),
    ],
)
def test_refused(model, edits, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.trace(model, CLEAN, edits=edits())


def test_a_sweep_stores_nothing_by_prompt_and_edge(model, tmp_path, monkeypatch):

    prompts = [
        tlt.Prompt(f"Is {i} odd? It", ["yes", "no"], "yes", paired_with=f"Is {i + 1} odd? It") for i in (1, 2, 3)
    ]
    tlt.edge_sweep(model, prompts, sources="paired", audit=6, out=tmp_path)
    stored = tlt.load(tmp_path)
    assert not any({"prompt", "edge"} <= set(values.dims) for values in stored.values())
    with pytest.raises(tlt.TrajectoryError, match="holds other work"):
        tlt.edge_sweep(model, prompts, sources="paired", audit=6, out=tmp_path, steps=2)
    with pytest.raises(tlt.TrajectoryError, match="already pooled"):
        tlt.summary(stored.isel(prompt=[0, 1]))
