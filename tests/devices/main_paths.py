"""The main paths on another device equal those on the CPU. Nothing is downloaded.

`make test-device` runs this on a real device, and test_simulated.py on a simulated one.
"""

import os
from contextlib import ExitStack

import pytest
import torch
from oracle import close, same_numbers

import tl_trajectory as tlt

NAME = os.environ.get("TL_TRAJECTORY_DEVICE", "cuda")
SHORT = [tlt.Prompt(f"a {i}c de f", ["A", "B"], "A", spans={"name": (2, 4)}) for i in range(3)]
SOURCES = [prompt.replace_text("c", "y") for prompt in SHORT]
CLOZE = [tlt.Prompt.cloze(prompt.text, ["the cat", "yes"], 0) for prompt in SHORT]
EDITS = [
    tlt.SkipBlocks([1]),
    tlt.Ablate("attention", {0: [1]}, reference=SHORT),
    tlt.Substitute("mlp", [2], SOURCES[0]),
    tlt.Steer(torch.linspace(-1, 1, 32), [2]),
    tlt.ProjectOut(torch.linspace(0, 1, 32), [0]),
    tlt.MaskSpan("name"),
]
WORKS = {
    "trace": lambda model: tlt.trace(model, SHORT, keep=("states", "residual", "vocabulary"), batch_tokens=12),
    "heads": lambda model: tlt.trace(model, SHORT, keep="heads"),
    "edits": lambda model: tlt.trace(model, SHORT, edits=EDITS),
    "whole": lambda model: tlt.trace(model, CLOZE),
    "open": lambda model: tlt.trace(model, tlt.Prompt("a b", answer="the cat")),
    "skipping": lambda model: tlt.skip_sweep(model, SHORT, 2),
    "spans": lambda model: tlt.span_effects(model, SHORT, method="mask"),
    "substitution": lambda model: tlt.substitution_sweep(model, "mlp", [2], targets=SHORT, sources=SOURCES),
    "patching": lambda model: tlt.patch_sweep(model, SHORT, "attention", sources=SOURCES, over="head"),
    "paths": lambda model: tlt.patch_sweep(model, SHORT, "attention", sources="mean", over=None, receivers="logits"),
    "gradient": lambda model: tlt.patch_sweep(model, SHORT, "mlp", sources=SOURCES, over=None, method="gradient"),
    "neurons": lambda model: tlt.patch_sweep(model, SHORT, "mlp", sources=SOURCES, over="neuron", layers=[3]),
    "edges": lambda model: tlt.edge_sweep(model, SHORT, sources=SOURCES, audit=4),
    "circuit": lambda model: tlt.trace(model, SHORT, edits=tlt.Circuit(["input->m0", "m0->logits"], SOURCES)),
    "generation": lambda model: tlt.generate(model, SHORT, edits=EDITS[3], max_new_tokens=3),
    "samples": lambda model: tlt.generate(
        model, SHORT, n=3, temperature=1, top_p=0.9, stop="e", max_new_tokens=3, batch_size=2
    ),
    "long": lambda model: tlt.trace(model, tlt.Prompt("ab " * 100, ["A", "B"], "A")),
}


@pytest.fixture(scope="module")
def on_device(folder):
    with ExitStack() as modes:
        device = NAME
        if NAME == "simulated":
            import simulated

            modes.enter_context(simulated.Factories())
            modes.enter_context(simulated.FromData())
            device = simulated.DEVICE
        models = {}

        def load(family, fresh=False):
            if fresh or family not in models:
                models[family] = tlt.load_model(folder(family), device=device)
            return models[family]

        yield load


OTHERS = [work for work in WORKS if work not in ("neurons", "edges", "circuit", "long")]
CASES = [("llama", work) for work in WORKS] + [(family, work) for family in ("gemma4", "t5") for work in OTHERS]


@pytest.mark.parametrize(("family", "work"), CASES)
def test_the_device_agrees_with_the_cpu(on_device, folder, family, work):
    if NAME == "simulated" and work in ("gradient", "edges"):
        pytest.skip("autograd runs only on a real accelerator")
    found = WORKS[work](on_device(family))
    wanted = WORKS[work](tlt.load_model(folder(family), device="cpu"))
    assert found.attrs["device"] != "cpu" and found.attrs["layout"] == wanted.attrs["layout"]
    for_each_prompt = [name for name in wanted if "prompt" in wanted[name].dims and name != "setup_hash"]
    same_numbers(found[for_each_prompt], wanted[for_each_prompt])


def test_the_device_refuses_the_cpus_tensors(on_device):
    weight = next(on_device("llama").parameters())
    with pytest.raises(RuntimeError, match="same device"):
        weight + torch.ones(weight.shape)


def test_tf32_turns_no_feature_off(on_device, folder, monkeypatch):
    on_cpu = tlt.load_model(folder("llama"), device="cpu")
    if NAME == "simulated":
        monkeypatch.setitem(__import__("simulated").settings, "tf32", True)
    else:
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    model = on_device("llama", fresh=True)
    assert tlt.check(model).supported.all()
    run = tlt.trace(model, SHORT)
    close(run.score, tlt.trace(on_cpu, SHORT).score, 2e-2)
    assert NAME != "simulated" or abs(run.score - tlt.trace(on_cpu, SHORT).score).max() > 1e-4
