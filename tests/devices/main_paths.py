"""The main paths on another device equal those on the CPU. Nothing is downloaded.

`make test-device` runs this on a real device, and test_simulated.py on a simulated one.
"""

import os
from collections import Counter
from contextlib import ExitStack
from functools import cache, partial

import pytest
import torch
from oracle import close
from works import SHORT, SOURCES, WORKS, circuit, same_values

import tl_trajectory as tlt

NAME = os.environ.get("TL_TRAJECTORY_DEVICE", "cuda")
BLOCKS = {f"model.layers.{layer}": layer // 2 for layer in range(4)}
PLACES = {"model.embed_tokens": 0, "model.rotary_emb": 0, **BLOCKS, "model.norm": 1, "lm_head": 1}
CASES = [("llama", work) for work in WORKS]
CASES += [(family, work) for family in ("gemma4", "t5") for work in ("trace", "edits")]
only_simulated = pytest.mark.skipif(NAME != "simulated", reason="only the simulated devices count their copies")


@pytest.fixture(scope="module")
def on_device(folder):
    """The Llama is spread over two devices, if there are two."""
    with ExitStack() as modes:
        if NAME == "simulated":
            import simulated

            modes.enter_context(simulated.Factories())
            modes.enter_context(simulated.FromData())
            modes.enter_context(torch.autograd.set_multithreading_enabled(False))
        has_two = NAME == "simulated" or (NAME == "cuda" and torch.cuda.device_count() > 1)

        @cache
        def load(family, spread=True):
            if family == "llama" and spread and has_two:
                places = {name: f"{NAME}:{index}" for name, index in PLACES.items()}
                return tlt.load_model(folder(family), device_map=places)
            return tlt.load_model(folder(family), device=NAME)

        yield load


@pytest.fixture(scope="module")
def on_cpu(folder):
    return cache(lambda family: tlt.load_model(folder(family), device="cpu"))


@pytest.mark.parametrize(("family", "work"), CASES)
def test_the_device_agrees_with_the_cpu(on_device, on_cpu, family, work):
    found = WORKS[work](on_device(family))
    wanted = WORKS[work](on_cpu(family))
    assert found.attrs.get("device") != "cpu" and found.attrs.get("layout") == wanted.attrs.get("layout")
    same_values(found, wanted)


def copies_in(work):
    import simulated

    simulated.copies.clear()
    work()
    return list(simulated.copies)


@only_simulated
def test_a_step_of_the_circuit_search_uploads_no_activations(on_device):
    model = on_device("llama", spread=False)
    circuit(model)
    few, more = (Counter(copies_in(partial(circuit, model, n_batches=n))) for n in (2, 3))
    uploaded = [shape for source, _, shape in (more - few).elements() if source == "cpu"]
    assert 0 < len(uploaded) <= 3 and all(len(shape) <= 1 for shape in uploaded)  # the mask, and the metrics to keep


@only_simulated
@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_sources_and_gradients_stay_with_their_block(on_device, method):
    """Only the stream, which is 32 wide, and each cell's sums cross. The blocks have 4 heads of 8."""
    arguments = dict(sources=SOURCES, over="head", method=method, audit=0)
    sweep = partial(tlt.patch_sweep, on_device("llama"), SHORT, "attention", **arguments)
    sweep(layers=[0])
    moved = [shape for *ends, shape in copies_in(partial(sweep, layers=[1, 2])) if "cpu" not in ends]
    assert moved and not [shape for shape in moved if shape[-2:] == (4, 8)]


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
    model = on_device.__wrapped__("llama", spread=False)
    assert tlt.check(model).supported.all()
    run = tlt.trace(model, SHORT)
    close(run.score, tlt.trace(on_cpu, SHORT).score, 2e-2)
    assert NAME != "simulated" or abs(run.score - tlt.trace(on_cpu, SHORT).score).max() > 1e-4
