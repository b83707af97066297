"""An argument is understood whole, or refused."""

import inspect

import pytest

import tl_trajectory as tlt

CALLS = {
    "heads= names the layers": lambda model, some: tlt.Ablate("attention", [1, 2], heads={1: [1, 2]}),
    "layers.*not a dictionary": lambda model, some: tlt.SkipBlocks({1: False}),
    "windows.*not a dictionary": lambda model, some: tlt.skip_sweep(model, some, windows={0: 2}),
    "keep.*not a dictionary": lambda model, some: tlt.trace(model, some, keep={"states": False}),
    "spans.*not a dictionary": lambda model, some: tlt.span_effects(model, some, {"question": (0, 3)}),
    "options.*not a dictionary": lambda model, some: tlt.Prompt("Which?", {"A": "tin", "B": "oak"}),
    "by= takes fields": lambda model, some: tlt.summary(tlt.trace(model, some), by={"kind": "a"}),
    "not a dict": lambda model, some: tlt.substitution_sweep(model, "mlp", [1], targets=some, sources={"q0": some[1]}),
    "one source, not several": lambda model, some: tlt.Substitute("mlp", [1], {"q0": some}),
    "not one text": lambda model, some: tlt.trace(model, some, vocabulary="yes"),
    "chat='false' must be True or False": lambda model, some: tlt.trace(model, some, chat="false"),
    "overwrite='no' must be True or False": lambda model, some: tlt.trace(model, some, overwrite="no"),
    "center='no' must be True or False": lambda model, some: tlt.aggregate(tlt.trace(model, some), center="no"),
    "sources='zero' is not known": lambda model, some: tlt.patch_sweep(model, some, "mlp", sources="zero", align="end"),
    "lens='bogus' is not known": lambda model, some: tlt.trace(model, some, lens="bogus"),
    "no option batch_size, lens, out": lambda model, some: tlt.tokenize(model, some, lens="raw", out="x", batch_size=2),
    "no option layout": lambda model, some: tlt.from_cache(model, {}, some, tokens=None, layout="plain"),
    "position= is where.*positions=": lambda model, some: tlt.patch_sweep(
        model, some, "mlp", sources="zeros", over=None, position=0
    ),
    r"function\(logits, prompts\)": lambda model, some: tlt.skip_sweep(model, some, metric=lambda logits: logits[:, 0]),
    "size= is empty": lambda model, some: tlt.find_circuit(model, some, sources="zeros", size=[]),
    "is a share": lambda model, some: tlt.find_circuit(model, some, sources="zeros", faithfulness=90),
    "above max_size": lambda model, some: tlt.find_circuit(model, some, sources="zeros", size=9, max_size=8),
    "n=None must be a whole number": lambda model, some: tlt.generate(model, some, n=None),
    "need at least one value": lambda model, some: tlt.regime_sensitivity(tlt.trace(model, some), tails=[], floors=0.3),
    "remove it: it is not skipped": lambda model, some: tlt.fit_lens(model, some, max_tokens=4, too_long="skip"),
    r"from_pretrained\('gpt2'\)": lambda model, some: tlt.trace(model, some, tokenizer="gpt2"),
    "tokenizer= takes a tokenizer": lambda model, some: tlt.load_model("any", tokenizer=3),
    "meta= a dictionary": lambda model, some: tlt.Prompt("Which?", meta=None),
    "spans= and": lambda model, some: tlt.Prompt("Which?", spans=["Which"]),
    "options= takes a list": lambda model, some: tlt.Prompt("Which?", None),
    "no option seed": lambda model, some: tlt.order_control(model, some, seed=1),
}


@pytest.mark.parametrize("message", CALLS)
def test_refused(model, questions, message):
    with pytest.raises(tlt.TrajectoryError, match=message):
        CALLS[message](model, questions)


def test_a_report_shows_only_its_own_runs_effects(load, model, questions):
    run = tlt.trace(model, questions)
    for effects, message in (
        (tlt.span_effects(load("qwen2"), questions), "weights"),
        (tlt.span_effects(model, questions, chat=True), "tokenization"),
    ):
        with pytest.raises(tlt.TrajectoryError, match=f"not measured as this run was.*{message}"):
            tlt.report(run, effects=effects)


@pytest.mark.parametrize("seed", [-1, 1.5, 2**63])
def test_every_seed_is_checked(model, questions, run, seed):
    given = {"model": model, "run": run, "component": "mlp", "sources": "zeros", "n": 2, "layers": [1]}
    reviews = tlt.sample_prompts("reviews")
    given["direction"] = tlt.find_direction(model, reviews, label="sentiment", positive="positive")
    functions = [own for name in tlt.__all__ if inspect.isfunction(own := getattr(tlt, name))]
    seeded = [function for function in functions if "seed" in inspect.signature(function).parameters]
    assert len(seeded) > 15
    for function in seeded:
        parameters = inspect.signature(function).parameters.values()
        needed = [own.name for own in parameters if own.default is own.empty and own.kind != own.VAR_KEYWORD]
        needed += [own.name for own in parameters if own.name == "sources"]
        with pytest.raises(tlt.TrajectoryError, match=f"seed={seed}"):
            function(**{name: given.get(name, questions) for name in needed}, seed=seed)


def test_a_comparison_takes_no_seed(run):
    with pytest.raises(TypeError, match="seed"):
        tlt.compare(run, run, seed=1)


def test_a_warning_is_given_once_in_each_call(model):
    skipped = tlt.trace(model, tlt.sample_prompts(first=4), edits=tlt.SkipBlocks([3]))
    with pytest.warns(tlt.TrajectoryWarning) as caught:
        for _ in range(2):
            tlt.compare(skipped, skipped)
    assert [("tail is skipped" in str(item.message), item.filename) for item in caught] == [(True, __file__)] * 2
