"""Every kind of cell against a hand-written patch on the plain Hugging Face model."""

import warnings
from dataclasses import replace

import literal
import numpy as np
import pytest
import torch
from literal import activations, margin, writing
from oracle import close, oracle_of, same_numbers

import tl_trajectory as tlt

SPANS = {"name": (2, 4), "rest": (5, 7)}
CORRUPT = tlt.Prompt("a bc de f", ["A", "B", "C"], "A", "one", SPANS)
CLEAN = replace(CORRUPT, text="a xy de f", spans=dict(SPANS))
# One for each layout: the tree, with our own hook points, with windows and shared keys, and three kinds of rows.
LAYOUTS = [("llama", None), ("gpt2", None), ("gemma4", None), ("qwen3_5", None), ("bert", None), ("t5", "encoder")]
ALL = ("residual", "residual_pre", "attention", "mlp", *literal.INNER)


def sweep(model, *args, **kwargs):
    return tlt.patch_sweep(model, *args, progress=False, **kwargs)


def pairs(n):
    """Prompts and sources that differ in their second word."""
    prompts = [
        replace(CORRUPT, text=f"a {i % 7}c d{i % 5} f", id=f"p{i}", spans=dict(SPANS), meta={"odd": i % 2})
        for i in range(n)
    ]
    return prompts, [prompt.replace_text("c", "y") for prompt in prompts]


def tokens_of(oracle, prompt, span):
    encoding = oracle.tokenizer(prompt.text, return_offsets_mapping=True)
    start, end = prompt.spans[span]
    return [i for i, (a, b) in enumerate(encoding.offset_mapping) if a < end and b > start]


@pytest.mark.parametrize("component", ALL)
@pytest.mark.parametrize(("family", "stack"), LAYOUTS)
def test_every_cell_equals_a_hand_written_patch(load, folder, family, stack, component):
    model, oracle = load(family), oracle_of(folder(family), stack)
    own = margin(oracle, CORRUPT)
    for over in ("position", "span", None, *(["head"] if component not in ALL[:2] and component != "mlp" else [])):
        grid = sweep(model, CORRUPT, component, sources=CLEAN, over=over, stack=stack)
        place = "heads" if (component, over) == ("attention", "head") else component
        source = activations(oracle, CLEAN.text, [(place, layer) for layer in grid.layer.values])
        columns = grid[over].values.tolist() if over else [None]
        indices = {"position": lambda at: at, "head": lambda at: (slice(None), at), None: lambda at: slice(None)}
        index = indices.get(over, lambda name: tokens_of(oracle, CORRUPT, name))
        wanted = np.full((grid.sizes["layer"], len(columns)), np.nan)
        for row, layer in enumerate(grid.layer.values):
            values = source[place, layer]
            for column, label in enumerate(columns):
                if over != "head" or label < values.shape[1]:
                    wanted[row, column] = margin(oracle, CORRUPT, {(place, layer): writing(values, index(label))}) - own
        np.testing.assert_allclose(grid["shift"].values.reshape(wanted.shape), wanted, atol=2e-5)
        gap = margin(oracle, CLEAN) - own
        np.testing.assert_allclose(grid.recovery.values.reshape(wanted.shape) * gap, wanted, atol=3e-5)
        np.testing.assert_allclose(grid.source_gap, gap, atol=3e-5)
        assert np.nanmax(abs(wanted)) > 1e-4


def test_the_decoder_of_t5(load, folder):
    oracle = oracle_of(folder("t5"), None)
    longer = tlt.Prompt("quite another text")
    grid = sweep(load("t5"), CORRUPT, "cross_attention", sources=longer, over=None)
    source = activations(oracle, longer.text, [("cross_attention", layer) for layer in range(4)])
    wanted = [margin(oracle, CORRUPT, {place: writing(values)}) for place, values in source.items()]
    close(grid["shift"][0] + grid.final_margin[0], wanted)
    by_head = sweep(load("t5"), CORRUPT, "cross_attention", sources=longer, over="head")
    one = tlt.trace(load("t5"), CORRUPT, edits=tlt.Substitute("cross_attention", {2: [1]}, longer))
    close(by_head["shift"].sel(layer=2, head=1) + grid.final_margin, one.margin[:, -1])


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_causal_tracing_in_windows(load, folder, family):
    model, oracle = load(family), oracle_of(folder(family), None)
    noise = tlt.Noise("name", seed=3)
    with warnings.catch_warnings(action="error"):
        grid = sweep(model, CORRUPT, "mlp", sources=CORRUPT, edits=noise, width=2, draws=1)
    *_, (_, add) = [pair for pair in noise.hooks(model, CORRUPT) if "embed" in pair[0]]
    added = add(torch.zeros(1, grid.sizes["position"], 32), None)[0]
    assert added.any(-1).nonzero().ravel().tolist() == tokens_of(oracle, CORRUPT, "name")
    assert added[added != 0].std() == pytest.approx(
        3 * oracle.model.get_input_embeddings().weight.std().item(), rel=0.25
    )
    noisy = {("embedding", 0): lambda x: x.add_(added)}
    clean = activations(oracle, CORRUPT.text, [("mlp", layer) for layer in range(4)])

    def restored(first, at):
        return margin(oracle, CORRUPT, noisy | {("mlp", i): writing(clean["mlp", i], at) for i in (first, first + 1)})

    wanted = [[restored(first, at) for at in grid.position.values] for first in range(3)]
    close(grid["shift"][0] + grid.final_margin[0], wanted)
    close([grid.final_margin[0], grid.source_margin[0]], [margin(oracle, CORRUPT, noisy), margin(oracle, CORRUPT)])


@pytest.mark.parametrize(("family", "stack"), [("llama", None), ("gpt2", None), ("gemma4", None), ("bert", None)])
@pytest.mark.parametrize("receivers", ["logits", {"query": {2: [0, 3]}, "value": {3: [1]}}])
def test_paths(load, folder, family, stack, receivers):
    oracle = oracle_of(folder(family), stack)
    grid = sweep(load(family), CORRUPT, "attention", sources=CLEAN, over="head", receivers=receivers)
    all_heads = [("heads", layer) for layer in range(4)]
    own, source = (activations(oracle, prompt.text, all_heads) for prompt in (CORRUPT, CLEAN))
    wanted = np.zeros((4, 4))
    for layer, head in np.ndindex(4, 4):
        outputs = {place: values.clone() for place, values in own.items()}
        outputs["heads", layer][:, head] = source["heads", layer][:, head]
        functions = {place: writing(values) for place, values in outputs.items()}
        if receivers != "logits":
            heads = {
                (name, i): own_heads
                for name, circuit in receivers.items()
                for i, own_heads in circuit.items()
                if i > layer
            }
            received = activations(oracle, CORRUPT.text, heads, functions)
            functions = {place: writing(received[place], (slice(None), heads[place])) for place in heads}
        wanted[layer, head] = margin(oracle, CORRUPT, functions) - margin(oracle, CORRUPT)
    np.testing.assert_allclose(grid["shift"][0], wanted, atol=2e-5)
    assert abs(wanted).max() > 1e-4


def test_zeros_and_the_mean(model, folder):
    oracle = oracle_of(folder("llama"), None)
    reference = ["a bb de f", "longer than that", "b f"]
    zeros = sweep(model, CORRUPT, "attention", sources="zeros", over="head", layers=[1])
    wanted = [margin(oracle, CORRUPT, {("heads", 1): lambda x, head=head: x[:, head].zero_()}) for head in range(4)]
    close(zeros["shift"][0, 0] + zeros.final_margin[0], wanted)
    assert zeros.recovery.isnull().all()
    mean = sweep(model, CORRUPT, "mlp", sources="mean", reference=reference, align="end", layers=[1])
    outputs = [activations(oracle, text, [("mlp", 1)])["mlp", 1] for text in reference]
    for at in mean.position.values.tolist():
        average = torch.stack([own[at] for own in outputs if len(own) >= -at]).mean(0)
        wanted = margin(oracle, CORRUPT, {("mlp", 1): writing(average, at, slice(None))})
        close(mean["shift"].sel(position=at)[0, 0] + mean.final_margin[0], wanted)


def test_pairs_of_unequal_length(model, folder):
    oracle = oracle_of(folder("llama"), None)
    longer = CLEAN.replace_text("a ", "and so ").replace_text("xy", "wxy")
    source = activations(oracle, longer.text, [("residual", 0)])["residual", 0]

    def patched(own, theirs):
        return margin(oracle, CORRUPT, {("residual", 0): writing(source, own, theirs)}) - margin(oracle, CORRUPT)

    with pytest.raises(tlt.TrajectoryError, match='has 10 tokens to patch, but its source has 16.*align="end"'):
        sweep(model, CORRUPT, "residual", sources=longer)
    from_the_end = sweep(model, CORRUPT, "residual", sources=longer, align="end")["shift"][0, 0]
    close(from_the_end, [patched(at, at) for at in range(-10, 0)])
    by_span = sweep(model, CORRUPT, "residual", sources=longer, over="span")["shift"][0, 0]
    close(by_span, [patched(tokens_of(oracle, CORRUPT, name), tokens_of(oracle, longer, name)[-2:]) for name in SPANS])
    named = sweep(model, CORRUPT, "residual", sources=longer, over=None, positions=["name[-1]", "decision"])
    close(named["shift"][0, 0], patched(*([tokens_of(oracle, own, "name")[-1], -1] for own in (CORRUPT, longer))))
    with pytest.warns(tlt.TrajectoryWarning, match="no counterpart in the source"):
        shorter = sweep(model, longer, "residual", sources=CORRUPT, align="end")
    assert shorter["shift"][0, 0].isnull().values.tolist() == [True] * 6 + [False] * 10


@pytest.mark.parametrize(("family", "stack"), [*LAYOUTS[:-1], ("flan", "encoder"), ("flan", None)])
def test_the_gradient_is_the_slope_of_a_small_patch(load, folder, family, stack):
    model, oracle = load(family), oracle_of(folder(family), stack)
    grid = sweep(
        model, [CORRUPT, replace(CORRUPT, id="two")], "mlp", sources=CLEAN, over=None, method="gradient", stack=stack
    )
    source = activations(oracle, CLEAN.text, [("mlp", layer) for layer in grid.layer.values])

    def moved(place, share):
        return margin(oracle, CORRUPT, {place: lambda x: x.lerp_(source[place], share)})

    close(grid["shift"][1], [(moved(place, 0.02) - moved(place, -0.02)) / 0.04 for place in source], 0.02)
    close(grid.exact_shift[1] + grid.final_margin[1], [moved(place, 1.0) for place in source])
    assert all(weights.requires_grad and weights.grad is None for weights in model.parameters())


def test_statistics_follow_the_prompts(model):
    prompts, sources = pairs(12)
    grid = sweep(model, prompts, "attention", sources=sources, over="head", batch_tokens=60)
    same_numbers(grid, sweep(model, prompts, "attention", sources=sources, over="head", layout="plain"))
    odd = sweep(model, prompts[1::2], "attention", sources=sources[1::2], over="head")
    table = tlt.summary(grid, by="odd").loc[1]
    close(
        table.sort_index()[["mean_shift", "mean_shift_low"]],
        tlt.summary(odd).sort_index()[["mean_shift", "mean_shift_low"]],
    )
    assert table["rank"].tolist() == list(range(1, 17)) and (abs(table.mean_shift).diff().dropna() <= 0).all()
    for one in ({"layer": 2}, {"head": 2}):
        close(tlt.summary(grid.sel(one)).sort_index().mean_shift, grid["shift"].sel(one).mean("prompt"))


def test_a_folder_resumes_and_refuses_other_sources(model, tmp_path):
    prompts, sources = pairs(6)
    arguments = dict(sources=sources, method="gradient", audit=6)
    sweep(model, prompts, "residual", **arguments, out=tmp_path, shard=(0, 2))
    resumed = sweep(model, prompts, "residual", **arguments, out=tmp_path)
    same_numbers(resumed, sweep(model, prompts, "residual", **arguments))
    same_numbers(tlt.load(tmp_path), resumed)
    assert (resumed.exact_shift.count(["layer", "position"]) == 6).all()
    with pytest.raises(tlt.TrajectoryError, match="sources"):
        sweep(model, prompts, "residual", **arguments | {"sources": sources[::-1]}, out=tmp_path)


def test_a_sweep_says_how_much_work_it_is(model, capsys):
    tlt.patch_sweep(model, CORRUPT, "attention", sources=CLEAN, over="head")
    assert "16 patches of 1 prompt(s): about the work of 9 forward passes" in capsys.readouterr().err


def test_doubtful_sweeps_warn(model):
    with pytest.warns(tlt.TrajectoryWarning) as told:
        same = sweep(model, CORRUPT, "mlp", sources=CORRUPT)
    assert "equal their prompts" in str(told[0].message) and "Recovery is undefined" in str(told[1].message)
    assert (same["shift"] == 0).all() and same.recovery.isnull().all()


def test_columns_of_prompts_of_unequal_length_must_correspond(model):
    prompts = [CORRUPT, tlt.Prompt("ab", ["A", "B"])]
    with pytest.raises(tlt.TrajectoryError, match='means different things in them. Pass align="end"'):
        sweep(model, prompts, "mlp", sources="zeros")
    from_end = sweep(model, prompts, "mlp", sources="zeros", align="end")["shift"].sel(position=-1)
    close(from_end, sweep(model, prompts, "mlp", sources="zeros", over=None, positions="decision")["shift"])


REFUSED = {
    "Only attention has heads": ("llama", "mlp", dict(over="head")),
    "component='cross_attention' is not known": ("llama", "cross_attention", {}),
    "Block 0 of .* has no site for 'query'. Only the blocks .1, 3. have": ("qwen3_5", "query", dict(layers=[0])),
    "does not support branch edits": ("mamba", "attention", {}),
    "do not fit the layers": ("llama", "mlp", dict(width=5)),
    "never fire in block 1": ("llama", "mlp", dict(layers=[1], edits=tlt.SkipBlocks([1]))),
    "cannot be aligned by spans": ("llama", "mlp", dict(sources="a b", align="spans")),
    "no pattern fits both": ("llama", "pattern", dict(sources="a b", align="end")),
    "2 sources for 1 prompts": ("llama", "mlp", dict(sources=["a", "b"])),
    "Head 2 is out of range.*keys and values": ("llama", "attention", dict(receivers={"key": {3: [2]}})),
    "A path is patched exactly": ("llama", "residual", dict(receivers="logits")),
    'must be "logits", or heads': ("llama", "attention", dict(receivers={9: [6]})),
    "reference= is for": ("llama", "mlp", dict(reference=["a"])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(load, message):
    family, component, arguments = REFUSED[message]
    with pytest.raises(tlt.TrajectoryError, match=message):
        sweep(load(family), CORRUPT, component, **{"sources": CLEAN} | arguments)
