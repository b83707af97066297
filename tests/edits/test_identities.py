"""What must hold for every kind of source, in every family. The tiny models' biases are random."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from literal_graph import run_graph
from oracle import close, margin, oracle_of

import tl_trajectory as tlt

TEXTS = ["1+1=", "3+4="]
PAIRS = ["2+1=", "3+5?"]
OTHERS = ["7-7:", "8*2;"]
PROMPTS = [tlt.Prompt(text, ["yes", "no"], "yes", paired_with=pair) for text, pair in zip(TEXTS, PAIRS, strict=True)]
SOURCES = ["paired", "mean", "zeros"]  # a list or a mapping of prompts is read into the rule of "paired"
ALL_FAMILIES = [*tiny.FAMILIES, *tiny.OTHERS, *tiny.CURRENT]
WITHOUT_EDGES = ["bert", "t5", "flan", "opt350", "mamba", "gemma4", "gemma4_multimodal"]


def final_margin(model, prompts, *edits):
    return tlt.trace(model, prompts, edits=edits, keep=()).margin.values[:, -1]


def edges_of(model):
    from tl_trajectory.engine.selfcheck import checked, checked_graph
    from tl_trajectory.models.network import Network

    net = Network(model, None)
    return checked_graph(net, checked(net)).names().to_numpy()


@pytest.mark.parametrize("family", [family for family in ALL_FAMILIES if family not in WITHOUT_EDGES])
def test_all_edges_give_the_prompts_pass_and_none_the_sources(family, load):
    def margins(prompts, *edits):
        return tlt.trace(model, prompts, edits=edits, keep=()).margin.values

    model = load(family)
    own, of_pairs = np.split(margins([tlt.Prompt(text, ["yes", "no"], "yes") for text in (*TEXTS, *PAIRS)]), 2)
    for source in SOURCES:
        close(margins(PROMPTS, tlt.Circuit(edges_of(model), source)), own)
    close(margins(PROMPTS, tlt.Circuit([], "paired")), of_pairs)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_an_edit_equals_its_cell_and_a_patch_from_itself_changes_nothing(family, load):
    model = load(family)
    component = "residual" if family == "mamba" else "attention"
    before = final_margin(model, PROMPTS)
    for source in SOURCES:
        cell = tlt.patch_sweep(model, PROMPTS, component, sources=source, over=None, layers=[1])["shift"].values[:, 0]
        close(before + cell, final_margin(model, PROMPTS, tlt.Substitute(component, [1], source, position="all")))
        assert np.abs(cell).max() > 1e-4 * np.abs(before).max(), source

    # A prompt that runs alone is its own mean. Each patch must undo the zeros before it.
    steps = [("residual", 0, "zeros"), ("residual", 0, "mean"), (component, 1, "zeros"), (component, 1, "paired")]
    edits = [tlt.Substitute(*step, position="all") for step in steps]
    close(final_margin(model, replace(PROMPTS[0], paired_with=TEXTS[0]), *edits), before[:1])


@pytest.mark.parametrize("family", ["gpt2", "pythia", "scaled"])
def test_circuits_under_zeros_equal_a_literal_graph(family, load, folder, monkeypatch):
    scaled = tiny.causal("granite", **tiny.GROUPED, residual_multiplier=0.5, attention_bias=True, mlp_bias=True)
    monkeypatch.setitem(tiny.OTHERS, "scaled", scaled)
    model, oracle, prompt = load(family), oracle_of(folder(family)), PROMPTS[0]
    edges = edges_of(model)
    ids = oracle.ids(prompt.text)
    zeros = {sender: torch.zeros_like(output) for sender, output in run_graph(oracle, ids)[1].items()}
    own = set(edges[np.random.default_rng(0).random(len(edges)) < 0.8])
    logits, _ = run_graph(oracle, ids, zeros, own.__contains__)
    wanted = [margin(oracle.option_scores(logits, prompt), 0)]
    close(final_margin(model, prompt, tlt.Circuit(own, "zeros")), wanted)
    close(final_margin(model, prompt, tlt.Circuit(set(edges) - own, "zeros", complement=True)), wanted)


@pytest.mark.filterwarnings("ignore::tl_trajectory.TrajectoryWarning")
def test_all_edges_are_faithful_under_zeros(load, folder):
    model, oracle = load("gpt2"), oracle_of(folder("gpt2"))
    held_out = [tlt.Prompt(text, ["yes", "no"], "yes") for text in OTHERS]
    size = len(edges_of(model))
    found = tlt.find_circuit(
        model, PROMPTS, sources="zeros", test=(held_out, "zeros"), size=size, method="ranked", steps=1
    )
    close(found.circuit_metric.sel(size=size), [margin(oracle.scores(prompt)[-1], 0) for prompt in held_out])
    close(found.faithfulness.sel(size=size), 1, 1e-3)


def test_the_integrated_edges_of_a_layers_heads_add_up_to_their_ablation(load, folder):
    model, oracle, prompt = load("gpt2"), oracle_of(folder("gpt2")), PROMPTS[0]
    edges = [edge for edge in edges_of(model) if edge.startswith("a1.")]
    scores = tlt.edge_sweep(model, prompt, sources="zeros", edges=edges, steps=400, audit=0)
    silent = [(oracle.blocks[1].attn.c_proj, lambda module, args: torch.zeros_like(args[0]))]
    before, after = (margin(oracle.scores(prompt, pre_hooks=hooks)[-1], 0) for hooks in ([], silent))
    close(scores.mean_shift.sum(), after - before, 0.01)


def test_the_self_check_of_edges_tries_zeros(folder, monkeypatch):
    from tl_trajectory.models.wiring.graph import Graph

    monkeypatch.setattr(Graph, "zero_record", property(lambda graph: torch.zeros(graph.columns[graph.sites[-1]].stop)))
    with pytest.raises(tlt.TrajectoryError, match="with zeros as the source, all its edges do not give"):
        edges_of(tlt.load_model(folder("gpt2")))
