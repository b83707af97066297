"""Sources from another layer, position or model, arrays, and subspaces, against hooks on the Hugging Face model."""

import json
import pickle
from dataclasses import replace
from functools import cache

import literal
import numpy as np
import pytest
import tiny
import torch
import transformers
import xarray as xr
from click.testing import CliRunner
from oracle import close, oracle_of
from scipy.special import log_softmax

import tl_trajectory as tlt
from tl_trajectory.cli import main
from tl_trajectory.engine import choosing

CHOICES = ["the cat is", "yes", "a dog"]
KINDS = {
    "letters": dict(options=["A", "B", "C"], answer="B"),
    "whole": dict(options=["A", "B", "C"], choices=CHOICES, answer="B"),
}
# Each character is a token, behind the BOS token.
TEXTS = {"one": "q12w45z:", "two": "q12w67z:"}
OTHER = "q89w30z:"
RNG = np.random.default_rng(0)
VECTORS = xr.DataArray(
    RNG.normal(size=(32, 2, 3)), {"prompt": ["two", "one"], "layer": [2, 0, 1]}, ("hidden", "prompt", "layer")
)
PLAIN = RNG.normal(size=32)
SLANTED = RNG.normal(size=(3, 32)) + 1


def prompts_of(kind="letters"):
    return [
        tlt.Prompt(text, **KINDS[kind], id=id, spans={"x": text[1:3], "y": text[4:6]}) for id, text in TEXTS.items()
    ]


def saved(folder, change, source):
    """A copy of a model's folder, with a change to the model or its tokenizer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    torch.manual_seed(1)
    with torch.no_grad():
        change(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def nudge(model):
    for weights in model.parameters():
        weights.add_(0.05 * torch.randn_like(weights))


@pytest.fixture(scope="module")
def tuned_folder(folder, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("tuned"), nudge, folder("llama"))


@pytest.fixture(scope="module")
def tuned(tuned_folder):
    return tlt.load_model(tuned_folder)


def passes(oracle, text, kind):
    """The ids of each pass, and the tokens that it scores."""
    ids = oracle.ids(text)
    if kind == "letters":
        return [(ids, None)]
    answers = [oracle.tokenizer.encode(f" {choice}", add_special_tokens=False) for choice in CHOICES]
    return [(torch.cat([ids, torch.tensor([own[:-1]], dtype=torch.long)], 1), own) for own in answers]


def margin_of(oracle, prompt, kind, functions=lambda number: {}):
    scores = []
    for number, (ids, targets) in enumerate(passes(oracle, prompt.text, kind)):
        with literal.changing(oracle, functions(number)):
            logits = oracle.run(ids, whole=True)["logits"][8:].double().numpy()
        if targets is None:
            scores = oracle.option_scores(logits[0], prompt)
        else:
            scores.append(log_softmax(logits, -1)[range(len(targets)), targets].sum())
    return scores[1] - max(scores[0], scores[2])


def projector(directions):
    return torch.from_numpy(np.linalg.pinv(directions) @ directions).float()


LAYOUTS = ["packed", "bucketed", "plain"]
EVERY = slice(None)
# The source, the patched position and its tokens, and what is written. `read` takes a layer, tokens, a text, a model.
CASES = {
    "layer": (lambda tuned: tlt.Source(layer=-1), "all", EVERY, lambda read, layer, id: read(3, EVERY)),
    "position": (lambda tuned: tlt.Source(position="decision"), "x", [2, 3], lambda read, layer, id: read(layer, 8)),
    "one for all": (lambda tuned: tlt.Source(position=5), "all", EVERY, lambda read, layer, id: read(layer, 5)),
    "swap": (
        lambda tuned: tlt.Source(position=["x", "y"]),
        ["y", "x"],
        [5, 6, 2, 3],
        lambda read, layer, id: read(layer, [2, 3, 5, 6]),
    ),
    "model": (
        lambda tuned: tlt.Source(model=tuned),
        "all",
        EVERY,
        lambda read, layer, id: read(layer, EVERY, is_tuned=True),
    ),
    "all at once": (
        lambda tuned: tlt.Source(OTHER, model=tuned, layer=0, position=-2),
        "decision",
        8,
        lambda read, layer, id: read(0, 7, OTHER, True),
    ),
    "mean": (
        lambda tuned: tlt.Source("mean", model=tuned, position="y"),
        "x",
        [2, 3],
        lambda read, layer, id: sum(read(layer, [5, 6], text, True) for text in TEXTS.values()) / 2,
    ),
    "tensor": (lambda tuned: torch.tensor(PLAIN), "all", EVERY, lambda read, layer, id: PLAIN),
    "labelled": (
        lambda tuned: VECTORS,
        "y",
        [5, 6],
        lambda read, layer, id: VECTORS.sel(layer=layer, prompt=id).values,
    ),
    "prompt": (lambda tuned: OTHER, "all", EVERY, lambda read, layer, id: read(layer, EVERY, OTHER)),
    "zeros": (lambda tuned: "zeros", "all", EVERY, lambda read, layer, id: np.zeros(32)),
}
ALONG = {1: SLANTED, 2: SLANTED[:1]}


@cache
def by_hand(folder, tuned_folder, case, kind, component, is_along):
    """Each prompt's margin, without and with a patch of the blocks 1 and 2."""
    oracle = oracle_of(folder)
    _, _, tokens, written = CASES[case]

    def hooks(prompt, number):
        def read(layer, at, text=prompt.text, is_tuned=False):
            ids, _ = passes(oracle, text, kind)[number]
            return oracle_of(tuned_folder if is_tuned else folder).run(ids, whole=True)[component][layer, at]

        def writing(layer):
            new = torch.as_tensor(written(read, layer, prompt.id)).float()
            part = projector(ALONG[layer]) if is_along else torch.eye(32)
            return lambda x: x.__setitem__(tokens, x[tokens] + (new - x[tokens]) @ part)

        return {(component, layer): writing(layer) for layer in (1, 2)}

    before = [margin_of(oracle, own, kind) for own in prompts_of(kind)]
    return np.array(
        [before, [margin_of(oracle, own, kind, lambda n, own=own: hooks(own, n)) for own in prompts_of(kind)]]
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_source_is_the_hook_that_one_would_write(kind, layout, model, folder, tuned, tuned_folder, monkeypatch):
    if layout == "bucketed":
        monkeypatch.setattr(choosing, "packing_limit", lambda net: 0)
    options = {"layout": "plain" if layout == "plain" else "auto", "progress": False}
    prompts = prompts_of(kind)
    edits = {}
    wanted = []
    for number, (case, (source, position, *_)) in enumerate(CASES.items()):
        for along in (None, ALONG):
            component = ("residual", "mlp", "attention")[(number + bool(along)) % 3]
            before, after = by_hand(folder("llama"), tuned_folder, case, kind, component, bool(along))
            edits[case, bool(along)] = tlt.Substitute(component, [1, 2], source(tuned), position=position, along=along)
            wanted.append(after - before)
            if LAYOUTS[number % 3] == layout and bool(along) == (kind == "whole"):
                cell = dict(over=None, positions=position, layers=[1], width=2, along=along)
                grid = tlt.patch_sweep(model, prompts, component, sources=source(tuned), **cell, **options)
                assert grid["shift"].values[:, 0] == pytest.approx(after - before, abs=5e-5), case
    tried = tlt.sweep(model, prompts, edits, **options)
    assert tried.attrs["layout"] == layout
    assert np.abs(wanted).max(1).min() > 1e-3
    np.testing.assert_allclose(tried["shift"].values.T, wanted, atol=5e-5)


def test_ablation_takes_a_span_however_it_is_written(model, folder, tuned_folder):
    _, after = by_hand(folder("llama"), tuned_folder, "zeros", "letters", "attention", True)
    dependent = torch.tensor(np.vstack([1e-4 * SLANTED, SLANTED[0] - SLANTED[1]])).float()
    edit = tlt.Ablate("attention", [1, 2], position="all", along={1: list(dependent), -2: SLANTED[0]})
    close(tlt.trace(model, prompts_of(), edits=replace(edit)).margin[:, -1], after)
    assert repr(edit) != repr(replace(edit, along=SLANTED))


def test_along_takes_a_found_direction_at_its_own_layers(model, tuned, questions):
    found = tlt.find_direction(model, questions[:3], questions[3:])
    erased = tlt.trace(model, questions, edits=tlt.ProjectOut(found, [2, 1]))
    close(tlt.trace(model, questions, edits=tlt.Ablate("residual", [1, 2], along=found)).score, erased.score)
    for other, component, message in ((tuned, "residual", "does not belong"), (model, "mlp", 'component "residual"')):
        with pytest.raises(tlt.TrajectoryError, match=message):
            tlt.trace(other, questions, edits=tlt.Ablate(component, [1], along=found))


def test_along_a_trained_subspace_is_the_interchange_of_transformer_lens(model):
    interchange = pytest.importorskip("transformer_lens.tools.analysis.interchange")
    prompts = prompts_of()
    base, source = (tlt.tokenize(model, own).ids for own in (prompts, prompts[::-1]))
    at = torch.tensor([6, 6])
    trained = interchange.fit_das(
        model, "blocks.1.hook_out", base, source, torch.tensor([0, 1]), lambda ids: model(ids)[:, -1, :2],
        rank=2, base_positions=at, source_positions=at, epochs=2,
    )  # fmt: skip

    def swap(stream, hook):
        return stream.index_copy(
            1, at[:1], interchange.SubspaceInterchange(trained.basis)(stream, stream.flip(0))[:, 6:7]
        )

    with torch.no_grad():
        wanted = (model.run_with_hooks(base, fwd_hooks=[("blocks.1.hook_out", swap)]) - model(base))[:, -1, 7]
    cell = dict(sources=prompts[::-1], over=[6], along=trained, metric=lambda logits, prompts: logits[:, 7])
    for component, layer in (("residual", 1), ("residual_pre", 2)):
        grid = tlt.patch_sweep(model, prompts, component, **cell)
        assert grid.layer.values.tolist() == [layer]
        close(grid["shift"].squeeze(), wanted, 1e-3)
    with pytest.raises(tlt.TrajectoryError, match=r"blocks\.1\.hook_out"):
        tlt.patch_sweep(model, prompts, "mlp", layers=[1], **cell)


@pytest.mark.parametrize(
    ("case", "along"),
    [("layer", None), ("position", SLANTED), ("model", None), ("labelled", None), ("prompt", SLANTED)],
)
def test_estimates_are_slopes_on_the_way_of_the_patched_site(case, along, model, tuned, folder, tuned_folder):
    oracle, prompt = oracle_of(folder("llama")), prompts_of()[0]
    source, position, tokens, written = CASES[case]

    def read(layer, at, text=prompt.text, is_tuned=False):
        return (oracle_of(tuned_folder) if is_tuned else oracle).run(text, whole=True)["mlp"][layer, at]

    move = torch.zeros(9, 32)
    move[tokens] = torch.as_tensor(written(read, 1, prompt.id)).float() - read(1, tokens)
    move = move if along is None else move @ projector(along)

    def slope(share):
        share = torch.tensor(share, requires_grad=True)
        with oracle.module(1, "mlp").register_forward_hook(lambda module, args, output: output + share * move):
            return float(torch.autograd.grad(oracle.model(oracle.ids(prompt.text)).logits[0, -1, 7], share)[0])

    cell = dict(sources=source(tuned), along=along, over=None, positions=position, layers=[1], audit=0, steps=2)
    for method, shares in (("gradient", [0.0]), ("integrated", [1.0, 0.5])):
        grid = tlt.patch_sweep(model, prompt, "mlp", method=method, metric=lambda logits, _: logits[:, 7], **cell)
        assert grid["shift"].item() == pytest.approx(np.mean(list(map(slope, shares))), abs=2e-5)


def test_heads_take_a_source_from_elsewhere(model, folder):
    oracle, prompt = oracle_of(folder("llama")), prompts_of()[0]
    heads = literal.activations(oracle, prompt.text, [("heads", 3)])["heads", 3]
    wanted = [
        literal.margin(oracle, prompt, {("heads", 1): literal.writing(heads, (8, own), (4, own))}) for own in range(4)
    ]
    for source in (tlt.Source(layer=3, position=4), heads[4], xr.DataArray(heads[4].T, dims=("within", "head"))):
        grid = tlt.patch_sweep(
            model, prompt, "attention", sources=source, over="head", positions="decision", layers=[1]
        )
        close(grid["shift"][0, 0] + grid.final_margin[0], wanted)
        assert grid.recovery.isnull().all() and grid.source_gap.isnull()


@pytest.mark.parametrize(("family", "stack"), [("bert", None), ("t5", None), ("t5", "encoder")])
def test_other_kinds_of_model_read_another_layer_of_a_second_one(family, stack, load, folder):
    oracle = oracle_of(folder(family), stack)
    prompt = tlt.Prompt("q12[MASK]z" if family == "bert" else "q12z", **KINDS["letters"])
    later = literal.activations(oracle, prompt.text, [("mlp", 2)])["mlp", 2]
    edit = tlt.Substitute("mlp", [0], tlt.Source(model=load(family), layer=2), position="all")
    run = tlt.trace(load(family), prompt, edits=edit, stack=stack)
    close(run.margin[0, -1], literal.margin(oracle, prompt, {("mlp", 0): literal.writing(later)}))


@pytest.mark.parametrize("kind", KINDS)
def test_the_gap_is_by_the_other_models_own_metric(kind, model, tuned, folder, tuned_folder):
    prompts = prompts_of(kind)
    cell = dict(sources=tlt.Source(model=tuned), over=None, layers=[3])
    grid = tlt.patch_sweep(model, prompts, "residual", **cell)
    close(grid.source_margin, [margin_of(oracle_of(tuned_folder), own, kind) for own in prompts])
    own, other = (
        oracle_of(name).run(prompts[0].text)["logits"].log_softmax(-1) for name in (folder("llama"), tuned_folder)
    )
    divergence = tlt.patch_sweep(model, prompts, "residual", metric="kl", **cell).source_metric[0]
    close(divergence, (own.exp() * (own - other)).sum())


def test_a_row_reads_its_own_last_token(model):
    edit = tlt.Substitute("mlp", [0], tlt.Source(layer=2))
    rows = tlt.trace_tokens(model, "q12z:", edits=edit)
    of_one = tlt.trace_tokens(model, "q12z:", edits=replace(edit, source=tlt.Source(tlt.Prompt("q1"), layer=2)))
    same = np.isclose(rows.margin[:, -1], of_one.margin[:, -1], atol=1e-5)
    assert rows.n_tokens.values[same].tolist() == [3]


@pytest.mark.parametrize("case", ["tensor", "model"])
def test_a_text_is_written_as_under_the_hook(case, model, tuned, folder, tuned_folder):
    oracle, text = oracle_of(folder("llama")), TEXTS["one"]
    new = torch.tensor(PLAIN).float() if case == "tensor" else oracle_of(tuned_folder).run(text)["residual"][1]
    tokens = slice(8, None) if case == "tensor" else 8  # an array goes on at each new token
    ids = oracle.ids(text)
    with literal.changing(
        oracle, {("residual", 1): lambda x: x.__setitem__(tokens, x[tokens] + (new - x[tokens]) @ projector(SLANTED))}
    ):
        wanted = oracle.model.generate(ids, max_new_tokens=6, do_sample=False, use_cache=False)[0, 9:]
    edit = tlt.Substitute(
        "residual", [1], CASES[case][0](tuned), position="decision" if case == "tensor" else -1, along=SLANTED
    )
    plain, edited = (tlt.generate(model, text, edits=own, max_new_tokens=6).completion.item() for own in ((), edit))
    assert edited == oracle.tokenizer.decode(wanted) != plain


def test_hooks_write_them_too(model, tuned):
    prompts = prompts_of()
    ids = tlt.tokenize(model, prompts).ids
    for source, given in ((tlt.Source(model=tuned, layer=0), prompts), (VECTORS, prompts), (PLAIN, None)):
        edit = tlt.Substitute("mlp", [1, 2], source, along=SLANTED)
        tried = tlt.sweep(model, prompts, {"it": edit}, metric=lambda logits, _: logits[:, 7])
        with torch.no_grad():
            close(
                (model.run_with_hooks(ids, fwd_hooks=edit.hooks(model, given)) - model(ids))[:, -1, 7],
                tried["shift"][:, 0],
                1e-3,
            )
    for source in (tlt.Source(layer=0), VECTORS):
        with pytest.raises(tlt.TrajectoryError, match=r"hooks\(model, prompts\)"):
            tlt.Substitute("mlp", [1], source).hooks(model)


def test_a_model_that_does_not_fit_is_refused_by_name(model, folder, tmp_path):
    def built(name, **changes):
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**tiny.GROUPED | changes)).save_pretrained(
            tmp_path / name
        )
        tiny.tokenizer().save_pretrained(tmp_path / name)
        return tmp_path / name

    file = built("respelled") / "tokenizer.json"
    tokens = json.loads(file.read_text("utf-8"))
    ids = tokens["model"]["vocab"]
    ids["q"], ids["z"] = ids["z"], ids["q"]
    file.write_text(json.dumps(tokens), "utf-8")
    shallow = built("shallow", num_hidden_layers=2)
    refused = {
        built("narrow", hidden_size=16): "narrow has the width 16",
        shallow: "shallow has the depth 2",
        file.parent: "respelled .* tokenizers",
    }
    for name, message in refused.items():
        with pytest.raises(tlt.TrajectoryError, match=message):
            tlt.trace(model, prompts_of(), edits=tlt.Substitute("mlp", [1], tlt.Source(model=name)))
    tlt.trace(model, prompts_of(), edits=tlt.Substitute("mlp", [3], tlt.Source(model=shallow, layer=1)))


def test_a_named_model_is_recorded_and_checked_on_resuming(model, tuned, tuned_folder, folder, tmp_path):
    name = saved(tmp_path / "named", lambda model: None, tuned_folder)
    cell = dict(sources=pickle.loads(pickle.dumps(tlt.Source(model=name))), over=None, layers=[1], out=tmp_path / "out")
    grid = tlt.patch_sweep(model, prompts_of(), "mlp", **cell)
    assert json.loads(grid.attrs["source_models"]) == [[name, tlt.trace(tuned, "q1").attrs["weights"]]]
    saved(tmp_path / "named", nudge, tuned_folder)
    with pytest.raises(tlt.TrajectoryError, match="What differs: source_models"):
        tlt.patch_sweep(model, prompts_of(), "mlp", **cell)
    with pytest.raises(tlt.TrajectoryError, match="cannot be sent to workers"):
        pickle.dumps(tlt.Substitute("mlp", [1], tlt.Source(model=tuned)))


def test_maps_from_different_layers_are_not_pooled(model):
    one, two = (
        tlt.patch_sweep(model, own, "mlp", sources=tlt.Source(layer=n), over=None) for n, own in enumerate(prompts_of())
    )
    with pytest.raises(tlt.TrajectoryError, match="sources"):
        tlt.summary(xr.concat([one, two], "prompt", data_vars="minimal", compat="override", coords="minimal"))


@pytest.mark.parametrize("source", [tlt.Source(layer=1), tlt.Source(OTHER, position=1), PLAIN, VECTORS])
def test_edges_refuse_what_is_no_whole_pass(source, model):
    for call in (tlt.edge_sweep, tlt.find_circuit):
        with pytest.raises(tlt.TrajectoryError, match="Only Substitute and patch_sweep"):
            call(model, prompts_of(), sources=source)
    with pytest.raises(tlt.TrajectoryError, match="Only Substitute and patch_sweep"):
        tlt.Circuit(["m0"], source)
    with pytest.raises(tlt.TrajectoryError, match="Only Substitute and patch_sweep"):
        tlt.substitution_sweep(model, "mlp", [1], targets=prompts_of(), sources=source)
    assert repr(tlt.Circuit(["m0"], tlt.Source(OTHER))) == repr(tlt.Circuit(["m0"], OTHER))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(source=np.zeros((2, 32))), "label an xarray"),
        (dict(source=VECTORS.sel(layer=[0, 2])), "one entry for layer 1"),
        (dict(source=VECTORS.sel(prompt=["one"])), "no values for Prompt 'two'"),
        (dict(source=VECTORS.drop_vars("prompt")), "prompt labels"),
        (dict(source=PLAIN * np.nan), "NaN"),
        (dict(source=tlt.Source(layer=4)), "out of range"),
        (dict(source=tlt.Source(position="x")), "has 2 tokens at 'x'"),
        (dict(source=tlt.Source(position=1), component="pattern"), "read where they are written"),
        (dict(along=SLANTED.T), r"needs \(k, 32\)"),
        (dict(along={2: SLANTED}), "for block 1"),
        (dict(along=np.zeros(32)), "is zero"),
        (dict(along=[]), "no direction"),
        (dict(along=SLANTED, neurons=[1]), "whole"),
        (dict(along=SLANTED, component="key"), "whole"),
    ],
)
def test_what_does_not_fit_is_refused(arguments, message, model):
    with pytest.raises(tlt.TrajectoryError, match=message):
        tlt.trace(
            model, prompts_of(), edits=tlt.Substitute(**dict(component="mlp", layers=[1], source=OTHER) | arguments)
        )


def test_the_flags_give_the_same(model, folder, tuned_folder, tmp_path):
    np.save(tmp_path / "along.npy", SLANTED)
    np.save(tmp_path / "vector.npy", PLAIN)
    prompts = tlt.sample_prompts(limit=2)
    elsewhere = f"--source-model {tuned_folder} --source-layer 2 --source-position -2 --along {tmp_path}/along.npy"
    edit = tlt.Substitute("mlp", [1], tlt.Source(model=tuned_folder, layer=2, position=-2), along=SLANTED)
    wanted = tlt.sweep(model, prompts, {"elsewhere": edit, "array": tlt.Substitute("mlp", [1], PLAIN, along=SLANTED)})[
        "shift"
    ].values
    commands = {
        f"patch-sweep --component mlp --over decision --over 0 --layers 1 {elsewhere}": wanted[:, 0],
        f"sweep --substitute mlp:1 --source-array {tmp_path}/vector.npy --along {tmp_path}/along.npy": wanted[:, 1],
        "trace --source-layer 1": None,
    }
    for number, (command, shifts) in enumerate(commands.items()):
        out = tmp_path / str(number)
        result = CliRunner().invoke(
            main, f"{command} --model {folder('llama')} --data sample:questions --limit 2 --out {out}"
        )
        assert result.exit_code == (2 if shifts is None else 0), result.output
        if shifts is not None:
            close(tlt.load(out)["shift"].values.reshape(2, -1)[:, 0], shifts)


def test_a_change_planted_in_gpt2_is_found_at_its_block_and_at_none_before(load):
    name = "openai-community/gpt2"
    planted = tlt.load_model(name)
    weights = planted.blocks[7].mlp.out.bias
    with torch.no_grad():
        weights.add_(20 * planted.W_U[:, planted.to_single_token(" Rome")])
    prompts = [
        tlt.Prompt(f"The {what} of France is", ["Rome", "Paris"], "Rome") for what in ("capital", "heart", "centre")
    ]
    grid = tlt.patch_sweep(load(name), prompts, "mlp", sources=tlt.Source(model=planted), over=None)
    assert abs(grid["shift"].sel(layer=slice(6))).max() < 1e-3
    assert grid["shift"].sel(layer=7).min() > 1
    close(grid.recovery.sel(layer=7), 1, 1e-3)
