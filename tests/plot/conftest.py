"""Results that the tests of findings and of pages share. Some effects are planted, so that their meaning is known."""

import warnings

import numpy as np
import pytest

import tl_trajectory as tlt


def planted(sweep, effects):
    """The sweep with little noise, and these mean shifts by (layer, column)."""
    shift = np.random.default_rng(0).normal(0, 0.02, sweep["shift"].shape)
    for (layer, column), effect in effects.items():
        shift[:, layer, column] += effect - shift[:, layer, column].mean()
    return sweep.assign(shift=sweep["shift"].copy(data=shift))


@pytest.fixture(scope="session")
def studied(model):
    words = "Mary John yes no cat sum".split()
    texts = [f"{first} {second} is the" for first in words for second in words]
    prompts = [tlt.Prompt(f"{text} c", ["A", "B"], "AB"[row % 2], f"p{row}") for row, text in enumerate(texts)]
    sources = [prompt.replace_text("the c", "the y") for prompt in prompts]
    with warnings.catch_warnings(action="ignore"):
        glad = tlt.find_direction(model, tlt.sample_prompts("reviews"), label="sentiment")
        heads = tlt.patch_sweep(model, prompts, "attention", sources=sources, over="head", positions="decision")
        neurons = tlt.patch_sweep(model, prompts, "mlp", sources="zeros", over="neuron", method="gradient", audit=0)
        writing = dict(n_examples=1, max_new_tokens=1, texts=["What is the sum of all?", "Who is the cat of Mary?"])
        return {
            "prompts": prompts,
            "sources": sources,
            "run": tlt.trace(model, prompts, keep=()),
            "steered": tlt.trace(model, prompts, keep=(), edits=tlt.Steer(np.linspace(-9, 9, 32), [2])),
            "heads": planted(heads, {(2, 1): 1.29, (1, 0): -2.5}).assign(source_margin=heads.final_margin - 4.3),
            "neurons": planted(neurons, {(0, 1): 3, (0, 2): 2.9, (0, 3): 2.8, (0, 4): 2.7, (3, 5): -1}),
            "circuit": tlt.find_circuit(
                model, prompts[:30], sources=sources[:30], size=100, method="ranked", metric="kl", steps=1
            ),
            "direction": glad,
            "steering": tlt.steering_sweep(model, prompts[:8], glad, layers=[1, 2], max_cost=50, **writing),
        }
