"""A real HookedTransformer. These run in the environment that has TransformerLens 3.9."""

import shutil

import literal
import numpy as np
import pytest
import torch
import transformer_lens
import transformers
from oracle import close, oracle_of, scores_of

import tl_trajectory as tlt
from tl_trajectory.models.loading.load_model import has_hooked_transformer

pytestmark = pytest.mark.skipif(not has_hooked_transformer(), reason="needs TransformerLens 3.9: make test-hooked")
GPT2 = "openai-community/gpt2"
IOI = tlt.Prompt("When John and Mary went to the shops, John gave the bag to", ["Mary", "John"], "Mary", "ioi")


@pytest.fixture(scope="module")
def processed():
    return transformer_lens.HookedTransformer.from_pretrained("gpt2")


def test_default_processing_gives_the_margins_of_the_bridge(processed, load):
    """The same values are asked of the bridge in test_trace.py."""
    margins = [-0.994, -0.637, -0.806, -0.515, -0.456, -1.184, -1.456, 0.719, 3.377, 11.774, 7.668, 2.873]
    attention = [1.503, 0.329, 0.575, 0.253, -0.413, 0.533, -0.397, 2.664, 2.067, 11.309, -1.824, -4.361]
    assert type(load(GPT2)).__name__ == "HookedTransformer"
    runs = [tlt.trace(model, IOI, keep=("states", "heads")) for model in (processed, load(GPT2))]
    for run in runs:
        np.testing.assert_allclose(run.margin[0], margins, atol=0.002)
        np.testing.assert_allclose(tlt.decompose(run).sel(component="attention")[0], attention, atol=0.002)
        assert run.head_term.sel(layer=9).idxmax("head") == 9
    assert [(run.attrs["weight_processing"], run.attrs["centered_weights"]) for run in runs] == [
        ("processed", 1),
        ("none", 0),
    ]
    close(*(tlt.aggregate(run).span_cosine for run in runs))
    with pytest.raises(tlt.TrajectoryError, match="folded or centred"):
        tlt.trace(processed, IOI, lens="raw")


def test_from_cache_and_direct_attribution(processed):
    prompts = tlt.sample_prompts("indirect_object", first=4)
    tokens = processed.to_tokens([prompt.text for prompt in [*prompts, IOI]])
    cache = processed.run_with_cache(tokens)[1]
    close(
        tlt.from_cache(processed, cache, [*prompts, IOI], tokens=tokens).margin,
        tlt.trace(processed, [*prompts, IOI], bos=True).margin,
    )
    cache = processed.run_with_cache(IOI.text)[1]
    stack, labels = cache.decompose_resid(return_labels=True)
    theirs = cache.logit_attrs(stack, " Mary", incorrect_tokens=" John")[:, 0, -1].detach()
    ours = tlt.decompose(tlt.trace(processed, IOI, bos=True, option_tokens={"Mary": 5335, "John": 1757}), "direct")
    close(ours.sel(component="mlp")[0], [theirs[labels.index(f"{i}_mlp_out")] for i in range(12)])


@pytest.mark.parametrize("family", ["gpt2", "pythia", "qwen2"])
def test_edits_and_experiments(load, folder, questions, family):
    model, oracle, prompt = load(family), oracle_of(folder(family), None), questions[0]
    run = tlt.trace(model, questions, keep=("states", "heads"))
    close(scores_of(run, prompt), oracle.scores(prompt))
    close(tlt.decompose(run).sum("component"), run.drift)
    skipped = tlt.trace(model, questions, edits=tlt.SkipBlocks([1, 2]))
    close(scores_of(skipped, prompt), oracle.scores(prompt, hooks=oracle.skipping([1, 2])))
    close(tlt.skip_sweep(model, questions, 2).choice_shift.sel(window=1), tlt.compare(run, skipped).choice_shift)
    twins = [tlt.Prompt(f"ab{digits}cd", ["A", "B"], spans={"s": digits}) for digits in ("123", "987")]
    close(*tlt.trace(model, twins, edits=tlt.MaskSpan("s")).score)
    batch = tlt.tokenize(model, prompt)
    steer = tlt.Hook("blocks.1.hook_resid_post", lambda x, hook: x * 2, position="decision")
    for edit in (
        tlt.Ablate("attention", [1], heads=[1]),
        tlt.Substitute("mlp", [2], questions[1]),
        tlt.MaskSpan("question"),
        steer,
    ):
        logits = model.run_with_hooks(batch.ids, fwd_hooks=edit.hooks(model, prompt))[0, -1].detach().numpy()
        edited = tlt.trace(model, questions, edits=edit)
        close(scores_of(edited, prompt)[-1], oracle.option_scores(logits, prompt))
        assert not np.allclose(edited.margin[0], run.margin[0])
    assert not any(point.fwd_hooks or point._forward_hooks for point in model.hook_dict.values())
    with model.hooks(fwd_hooks=steer.hooks(model)):
        close(tlt.trace(model, questions).score, edited.score)


def test_the_old_bridge_is_refused(folder):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers(
        folder("gpt2"), tokenizer=transformers.AutoTokenizer.from_pretrained(folder("gpt2"))
    )
    with pytest.raises(tlt.TrajectoryError, match="bridge of TransformerLens 3"):
        tlt.trace(bridge, "a")


def test_patching_saves_in_depth_and_equals_hand_written_patches(load, folder, monkeypatch):
    model, oracle = load("qwen2"), oracle_of(folder("qwen2"), None)
    corrupt = tlt.Prompt("a bc de", ["A", "B"], "A")
    for component in ("residual", "mlp", *literal.INNER):
        grid = tlt.patch_sweep(model, corrupt, component, sources="a xy de", layers=[1])
        values = literal.activations(oracle, "a xy de", [(component, 1)])[component, 1]
        wanted = [
            literal.margin(oracle, corrupt, {(component, 1): literal.writing(values, at)}) for at in range(len(values))
        ]
        close(grid["shift"][0, 0] + grid.final_margin[0], wanted)
    estimated = tlt.patch_sweep(model, corrupt, "attention", sources="a xy de", over="head", method="gradient")
    assert estimated.audit_correlation > 0.5
    rows, forward = [], model.blocks[0].mlp.forward
    monkeypatch.setattr(model.blocks[0].mlp, "forward", lambda x: rows.append(len(x)) or forward(x))
    assert tlt.patch_sweep(model, corrupt, "mlp", sources="a xy de", layers=[1, 2]).attrs["layout"] == "bucketed"
    assert rows == [1, 1]  # the source and the prompt, and none of the patched passes


def test_edges_and_generation(load):
    model = load("qwen2")
    clean, corrupt = (tlt.Prompt(text, ["A", "B"], "A") for text in ("a bc de", "a xy de"))
    scores = tlt.edge_sweep(model, clean, sources=corrupt, method="gradient", audit=0)
    for edges, like in ((scores.edge, clean), ([], corrupt)):
        close(tlt.trace(model, clean, edits=tlt.Circuit(edges, corrupt)).margin, tlt.trace(model, like).margin)
    texts, steer = ["a b", "What is the sum"], tlt.Steer(np.linspace(-1, 1, 32), [1], position="all")
    written = tlt.generate(model, texts, edits=steer, max_new_tokens=4)
    assert tlt.check(model).supported["padded cache"]
    for text, found in zip(texts, written.new_id.values, strict=True):
        ids = tlt.tokenize(model, text).ids
        push = [("blocks.1.hook_resid_post", lambda x, hook: x + torch.linspace(-1, 1, 32))]
        for _ in range(4):
            ids = torch.cat([ids, model.run_with_hooks(ids, fwd_hooks=push)[:, -1:].argmax(-1)], 1)
        assert found.tolist() == ids[0, -4:].tolist()


@pytest.mark.parametrize("source", ["generation_config.json", "config.json", "hf_model"])
def test_generation_stops_at_the_checkpoints_further_end_tokens(folder, tmp_path, source):
    oracle = oracle_of(folder("qwen2"), None)
    ids = oracle.ids("a b")
    new = oracle.model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :].tolist()
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(folder("qwen2"))
    hf_model.config.eos_token_id = hf_model.generation_config.eos_token_id = [2, new[3]]
    path = shutil.copytree(folder("qwen2"), tmp_path / "model")
    if source == "config.json":
        (path / "generation_config.json").unlink()
        hf_model.config.save_pretrained(path)
    elif source == "generation_config.json":
        hf_model.generation_config.save_pretrained(path)
    model = tlt.load_model(path, **({source: hf_model} if source == "hf_model" else {}))
    written = tlt.generate(model, "a b", max_new_tokens=6).new_id.values[0]
    assert written[written >= 0].tolist() == new[: new.index(new[3])]
