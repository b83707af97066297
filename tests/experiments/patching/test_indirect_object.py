"""Published maps and paths of GPT-2's circuit for indirect objects."""

import json
import random
import warnings

import numpy as np
import pytest

import tl_trajectory as tlt

GPT2 = "openai-community/gpt2"
GRIDS = {
    "resid_pre": ("residual_pre", "position"),
    "attn_out": ("attention", "position"),
    "mlp_out": ("mlp", "position"),
    "z": ("attention", "head"),
    "q": ("query", "head"),
    "k": ("key", "head"),
    "v": ("value", "head"),
    "pattern": ("pattern", "head"),
}
NAMES = "John Mary Tom James Dan Martin Amy Laura Sarah David Paul Anna Kate Mark Peter Alice Emma Jack".split()


def grid_and_reference(load, data, name, method):
    reference = json.loads((data / "ioi" / "tl_demo_reference.json").read_text())
    model, (component, over) = load(GPT2), GRIDS[name]
    prompts = [tlt.Prompt(p["corrupt"], [p["answer"], p["wrong"]], p["answer"]) for p in reference["pairs"]]
    tokens = {word: model.to_single_token(word) for prompt in prompts for word in prompt.options}
    sources = [pair["clean"] for pair in reference["pairs"]]
    grid = tlt.patch_sweep(
        model, prompts, component, sources=sources, over=over, method=method, bos=True, option_tokens=tokens
    )
    return grid, {kind: reference[kind][f"layer_by_{over}"][name] for kind in ("activation", "attribution")}


@pytest.mark.parametrize("name", ["resid_pre", "mlp_out"])
def test_integrated_maps_follow_the_exact_grids(load, data, name):
    grid, reference = grid_and_reference(load, data, name, "integrated")
    assert np.corrcoef(grid.recovery.values.ravel(), np.ravel(reference["activation"]))[0, 1] >= 0.98


@pytest.mark.parametrize("method", ["exact", "gradient"])
@pytest.mark.parametrize("name", GRIDS)
def test_the_grids_of_transformer_lens(load, data, name, method):
    with warnings.catch_warnings(record=True, action="always") as told:
        grid, reference = grid_and_reference(load, data, name, method)
    kind, tolerance = {"exact": ("activation", 1e-4), "gradient": ("attribution", 1e-3)}[method]
    np.testing.assert_allclose(grid.recovery, reference[kind], rtol=0, atol=tolerance)
    is_distrusted = any("cannot be trusted" in str(warning.message) for warning in told)
    if name in ("mlp_out", "z"):
        assert is_distrusted == (method == "gradient" and name == "mlp_out")


def test_paths_find_the_name_movers_and_what_feeds_their_queries(load):
    rng, prompts, sources = random.Random(0), [], []
    for i in range(100):
        indirect, subject, *fresh = rng.sample(NAMES, 5)
        text = "When {} and {} went to the " + rng.choice(["store", "park", "office"]) + ", {} gave a drink to"
        names = (indirect, subject) if i % 2 else (subject, indirect)
        prompts.append(tlt.Prompt(text.format(*names, subject), [indirect, subject], indirect))
        sources.append(text.format(*fresh))

    def ranking(receivers, layers):
        arguments = dict(sources=sources, over="head", positions="decision", receivers=receivers, layers=layers)
        return (
            tlt.summary(tlt.patch_sweep(load(GPT2), prompts, "attention", **arguments)).mean_shift.sort_values().index
        )

    to_logits = ranking("logits", None)
    assert set(to_logits[:3]) == {(9, 9), (9, 6), (10, 0)} and set(to_logits[-2:]) == {(10, 7), (11, 10)}
    assert set(ranking({"query": {9: [6, 9], 10: [0]}}, range(5, 10))[:4]) == {(7, 3), (7, 9), (8, 6), (8, 10)}
