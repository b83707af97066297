import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import close, margin, oracle_of, same_numbers, scores_of
from tiny import OTHERS, STACKS

import tl_trajectory as tlt

IOI = tlt.Prompt("When John and Mary went to the shops, John gave the bag to", ["Mary", "John"], "Mary", "ioi")


def test_gpt2_reference_values(load):
    run = tlt.trace(load("openai-community/gpt2"), IOI)
    margins = [-0.994, -0.637, -0.806, -0.515, -0.456, -1.184, -1.456, 0.719, 3.377, 11.774, 7.668, 2.873]
    attention = [1.503, 0.329, 0.575, 0.253, -0.413, 0.533, -0.397, 2.664, 2.067, 11.309, -1.824, -4.361]
    np.testing.assert_allclose(run.margin[0], margins, atol=0.002)
    np.testing.assert_allclose(tlt.decompose(run).sel(component="attention")[0], attention, atol=0.002)
    assert len(run.attrs["revision"]) == 40


@pytest.mark.parametrize("lens", ["norm", "raw"])
@pytest.mark.parametrize(("family", "stack"), STACKS)
def test_every_layer_equals_the_literal_calculation(load, folder, questions, family, stack, lens):
    run, oracle = (
        tlt.trace(load(family), questions, stack=stack, lens=lens, keep="residual"),
        oracle_of(folder(family), stack),
    )
    for prompt in questions:
        seen, scores, row = oracle.run(prompt.text), oracle.scores(prompt, lens), run.sel(prompt=prompt.id)
        close(scores_of(run, prompt), scores)
        close(row.residual, seen["residual"])
        close(row.mlp_output, seen["mlp"])
        answer = prompt.options.index(prompt.answer)
        start = margin(oracle.option_scores(oracle.logits(seen["input"][0], lens), prompt), answer)
        close(row.margin, margin(scores, answer))
        close(row.drift, np.diff(margin(scores, answer), prepend=start))
        assert row.prediction == prompt.options[scores[-1].argmax()]
        assert row.correct == (scores[-1].argmax() == answer)
        assert row.score.isnull().sum() == row.sizes["layer"] * (4 - len(prompt.options))
        if lens == "norm" and stack is None:
            close(scores_of(run, prompt)[-1], oracle.option_scores(seen["logits"].numpy(), prompt))
            tokens = [token for option in prompt.options for token in oracle.group(option)]
            close(row.option_mass, seen["logits"].softmax(-1)[tokens].sum())


@pytest.mark.parametrize("family", OTHERS)
def test_unfamiliar_families_give_their_own_logits(load, folder, questions, family):
    import transformers

    plain, run = transformers.AutoModelForCausalLM.from_pretrained(folder(family)), tlt.trace(load(family), questions)
    groups = json.loads(run.attrs["option_tokens"])
    for prompt in questions:
        logits = plain(tlt.tokenize(load(family), prompt).ids).logits[0, -1].detach()
        close(scores_of(run, prompt)[-1], [logits[groups[option]].max() for option in prompt.options])
    if family == "mamba":
        with pytest.raises(tlt.TrajectoryError, match="parts add up"):
            tlt.decompose(run)
        with pytest.raises(tlt.TrajectoryError, match="not every block has a token mixer"):
            tlt.trace(load(family), questions, edits=tlt.Ablate("mlp", [0]))
    else:
        close(tlt.decompose(run).sum("component"), run.drift)


@pytest.mark.parametrize(("family", "stack"), STACKS)
def test_batch_size_and_order_do_not_matter(load, questions, family, stack):
    alone = tlt.trace(load(family), questions, stack=stack, layout="plain", batch_size=1)
    for options in ({}, {"layout": "plain"}, {"batch_size": 2}, {"batch_tokens": 30}):
        found = tlt.trace(load(family), questions[::-1], stack=stack, **options)
        assert list(found.prompt) == [prompt.id for prompt in questions[::-1]]
        same_numbers(found.sel(prompt=alone.prompt), alone)


def test_direct_attribution_equals_transformer_lens(folder):
    model = tlt.load_model("openai-community/gpt2")
    groups = {"Mary": 5335, "John": 1757}
    terms = tlt.decompose(tlt.trace(model, IOI, option_tokens=groups), "direct")[0]
    ids = tlt.tokenize(model, IOI).ids
    model.enable_compatibility_mode(disable_warnings=True)
    with torch.no_grad():
        cache = model.run_with_cache(ids)[1]
        stack, labels = cache.decompose_resid(return_labels=True)
        theirs = cache.logit_attrs(stack, groups["Mary"], incorrect_tokens=groups["John"])[:, 0, -1]
    close(terms.sel(component="mlp"), [theirs[labels.index(f"{i}_mlp_out")] for i in range(12)])
    close(terms.sel(component="attention"), [theirs[labels.index(f"{i}_attn_out")] for i in range(12)])
    processed = tlt.trace(model, IOI, option_tokens=groups)
    assert (processed.attrs["weight_processing"], processed.attrs["centered_weights"]) == ("processed", 1)
    with pytest.warns(tlt.TrajectoryWarning, match="span_mean is undefined"):
        assert tlt.aggregate(processed).span_mean.isnull().all()


def test_direct_terms_add_up_with_the_embedding(model, folder, questions):
    oracle, prompt = oracle_of(folder("llama"), None), questions[0]
    run = tlt.trace(model, prompt, option_tokens={label: oracle.group(label)[0] for label in prompt.options})
    seen, rival = oracle.run(prompt.text), run.competitor.values[0, -1]
    direction = oracle.unembed.weight[oracle.group(prompt.answer)[0]] - oracle.unembed.weight[oracle.group(rival)[0]]
    embedding = (seen["input"][0] * oracle.norm.weight) @ direction / seen["residual"][-1].square().mean().sqrt()
    close(tlt.decompose(run, "direct").sum() + embedding.item(), run.margin[0, -1])


def test_positions(load, folder, questions):
    oracle, prompt = oracle_of(folder("llama"), None), questions[0]
    close(scores_of(tlt.trace(load("llama"), questions, position=3), prompt), oracle.scores(prompt, position=3))
    cut = replace(prompt, text=prompt.text[: prompt.spans["question"][1]], spans={})
    close(scores_of(tlt.trace(load("llama"), questions, position="question"), prompt), oracle.scores(cut))
    masked = tlt.Prompt("the [MASK] is", ["yes", "no"], id="m")
    run = tlt.trace(load("bert"), masked)
    assert tlt.tokenize(load("bert"), masked).pieces[0][run.position.item()] == "[MASK]"
    close(scores_of(run, masked), oracle_of(folder("bert"), None).scores(masked))


def test_without_an_answer_the_final_choice_is_followed(model, questions):
    run = tlt.trace(model, [replace(prompt, answer=None) for prompt in questions])
    assert (run.margin[:, -1] > 0).all() and run.correct.isnull().all()
    assert set(tlt.regimes(run).values) <= {"stable", "unstable"}


def test_plain_text_is_a_logit_lens(model, folder, questions):
    oracle = oracle_of(folder("llama"), None)
    run = tlt.trace(model, ["What is the", questions[0]], keep="vocabulary")
    logits = oracle.logits(oracle.run("What is the")["residual"])
    assert (run.top_token_id[0] == np.argsort(-logits)[:, :5]).all()
    close(run.margin[0], margin(logits, logits[-1].argmax()))
    assert run.prediction[0] == oracle.tokenizer.decode([logits[-1].argmax()])
    close(run.margin[1], tlt.trace(model, questions[0]).margin[0])
    with pytest.raises(tlt.TrajectoryError, match="no margins"):
        tlt.regimes(tlt.trace(model, "What is the"))


def test_ties_go_to_the_prompts_first_option_and_are_counted(folder):
    model = tlt.load_model(folder("llama"))
    with torch.no_grad():
        model.unembed.original_component.weight[11] = model.unembed.original_component.weight[10]
    prompts = [tlt.Prompt("x", options, "yes") for options in (["yes", "no"], ["no", "yes"])]
    run = tlt.trace(model, prompts, option_tokens={"yes": 10, "no": 11})
    assert list(run.prediction) == ["yes", "no"] and not run.correct.any()
    assert tlt.summary(run).ties.item() == 2


def test_bfloat16_is_close_and_warns_of_its_noise(folder, model, questions):
    run = tlt.trace(tlt.load_model(folder("llama"), dtype="bfloat16"), questions, keep=("states", "vocabulary"))
    close(run.score, tlt.trace(model, questions).score, 0.06)
    close(tlt.decompose(run).sum("component"), run.drift)
    assert run.attrs["dtype"] == "bfloat16" and run.attrs["noise"] > 1e-3 and run.attrs["layout"] == "packed"
    with pytest.warns(tlt.TrajectoryWarning, match="margin noise"):
        tlt.regimes(run, floor=1e-4)


def test_tuned_lens(model, folder, questions, tmp_path):
    torch.manual_seed(1)
    params = {
        f"{i}.{name}": 0.1 * torch.randn(shape)
        for i in range(4)
        for name, shape in (("weight", (32, 32)), ("bias", 32))
    }
    torch.save(params, tmp_path / "params.pt")
    config = {"base_model_name_or_path": "llama", "d_model": 32, "num_hidden_layers": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run, oracle = tlt.trace(model, questions, lens=tmp_path, keep=("states", "heads")), oracle_of(folder("llama"), None)
    seen = oracle.run(questions[0].text)
    streams = [h + h @ params[f"{i}.weight"].T + params[f"{i}.bias"] for i, h in enumerate(seen["input"])]
    logits = oracle.logits(torch.stack([*streams, seen["residual"][-1]]))
    margins = margin(oracle.option_scores(logits, questions[0]), 0)
    close(run.margin[0], margins[1:])
    close(run.drift[0], np.diff(margins))
    terms = tlt.decompose(run)
    close(terms.sum("component"), run.drift)
    assert abs(terms.sel(component="lens")).min() > 0
    close(
        tlt.aggregate(run.isel(prompt=0), center=False).update_size[0, 1:],
        np.linalg.norm(np.diff(logits[1:], axis=0), axis=1),
    )
    with pytest.raises(tlt.TrajectoryError, match="different spaces"):
        tlt.similarity(run, tlt.trace(model, questions))
    torch.save({"0.weight": print}, tmp_path / "params.pt")
    with pytest.raises(tlt.TrajectoryError, match="no tuned lens"):
        tlt.trace(model, questions, lens=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": []}, "no prompts"),
        ({"prompts": ["fine", "  "]}, "Item 1.*empty"),
        ({"prompts": tlt.Prompt("x", ["zebra", "zoo"]), "option_tokens": "first"}, "'zebra' and 'zoo' share the token"),
        ({"prompts": tlt.Prompt("x " * 600, id="long")}, "'long' has 1201 tokens, but the limit is 512"),
        ({"prompts": [tlt.Prompt("x", id="a"), tlt.Prompt("y", id="a")]}, "must be unique"),
        ({"edits": tlt.SkipBlocks([4])}, "Layer 4 is out of range.*0 to 3"),
        ({"edits": [("blocks.0.hook_resid_post", print)]}, "is no edit"),
        ({"keep": "state"}, "keep='state' is not known"),
        ({"lens": "tuned"}, "lens='tuned' is not known"),
        ({"position": 99}, "out of range"),
        ({"batchsize": 3}, "no option batchsize"),
        ({"batch_size": 0}, "at least 1"),
        ({"stack": "encoder"}, "stack='encoder' is not known"),
        ({"model": "./no/such/model"}, "Could not load the model"),
        ({"model": object()}, "Expected a TransformerBridge"),
    ],
)
def test_bad_input_names_its_cause(model, arguments, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.trace(**{"model": model, "prompts": "fine", **arguments})


def test_nan_names_the_prompt_that_has_it(folder):
    model = tlt.load_model(folder("llama"))
    tlt.check(model)
    with torch.no_grad():
        model.embed.original_component.weight[tlt.tokenize(model, "~").ids[0, -1]] = torch.nan
    with pytest.raises(tlt.TrajectoryError, match="'bad' has NaN or infinite activations at layer 0"):
        tlt.trace(model, ["aaaa", tlt.Prompt("a~aa", id="bad"), "b"])
    broken = tlt.load_model(folder("llama"))
    with torch.no_grad():
        broken.blocks[2].ln1.original_component.weight[0] = torch.nan
    with pytest.raises(tlt.TrajectoryError, match="NaN or infinite activations from layer 2"):
        tlt.trace(broken, "a")


def test_a_head_that_is_not_understood_gives_no_numbers(folder):
    model = tlt.load_model(folder("llama"))
    linear = model.unembed.original_component
    linear.forward = lambda x: torch.nn.functional.linear(x, linear.weight).relu()
    assert not tlt.check(model).supported["readout"]
    with pytest.raises(tlt.TrajectoryError, match="last readout differs"):
        tlt.trace(model, "a")


def test_changed_weights_are_noticed(folder, questions):
    model = tlt.load_model(folder("llama"))
    before = tlt.trace(model, questions)
    model.unembed.original_component.weight.data *= 2
    after = tlt.trace(model, questions)
    close(after.state, 2 * before.state)
    assert after.attrs["weights"] != before.attrs["weights"]
