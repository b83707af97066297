"""The examples in docstrings and in the manual run."""

import doctest
import inspect
import re
import runpy
from functools import partial
from pathlib import Path

import frozen
import frozen_3
import pytest
import torch
import transformers

import tl_trajectory as tlt
from tl_trajectory.analysis import catalog

ROOT = Path(__file__).parents[1]
SITE = runpy.run_path(str(ROOT / "docs" / "hooks.py"))
PUBLIC = SITE["public"]()
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if "```python" in page.read_text("utf-8") and page.stem != "recipes"
]


@pytest.fixture
def names(model, prompts, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    find_circuit = tlt.find_circuit
    monkeypatch.setattr(tlt, "find_circuit", lambda *args, **kwargs: find_circuit(*args, **kwargs | {"n_batches": 2}))
    return {"tlt": tlt, "model": model, "prompts": prompts, "run": run}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples(name, names):
    found = doctest.DocTestFinder().find(PUBLIC[name], name, module=inspect.getmodule(PUBLIC[name]), globs=names)
    results = [doctest.DocTestRunner().run(test) for test in found]
    assert sum(result.attempted for result in results) > 0 and not any(result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_examples(page, names, model, stand_in, monkeypatch):
    """Each page runs from top to bottom, with a tiny model in place of any that it names."""
    needs_whole_names = "name_pairs" in page.read_text("utf-8")  # as single tokens, so that a pair's lengths agree
    monkeypatch.setattr(tlt, "load_model", lambda *args, **kwargs: stand_in if needs_whole_names else model)
    monkeypatch.setattr(catalog, "kinds", partial(lambda known: known, dict(catalog.kinds())))  # a page may add one
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, str(page), "exec"), names)


def test_the_reference_has_every_function_argument_and_flag():
    from tl_trajectory.cli import main

    functions, commands = SITE["functions"](), SITE["commands"]()
    names = {*tlt.__all__, *(f"plot.{name}" for name in tlt.plot.__all__)} - {"plot"}
    assert names - set(re.findall("^## (.*)", functions, re.MULTILINE)) == {"TrajectoryError", "TrajectoryWarning"}
    assert "- `faithfulness`: Without a size" in functions and "- `chat`: Apply the chat template" in functions
    flags = {flag for command in main.commands.values() for param in command.params for flag in param.opts}
    assert [flag for flag in flags if flag[0] == "-" and flag not in commands] == []


RECIPES = dict(
    re.findall(r"## ([^\n]*)\n[^#]*?```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text("utf-8"), re.DOTALL)
)


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """Random weights with GPT-2's tokenizer, and with the layers and heads that the recipes name."""
    path = tmp_path_factory.mktemp("stand-in")
    torch.manual_seed(0)
    settings = transformers.GPT2Config(n_embd=24, n_layer=12, n_head=12, n_inner=16, initializer_range=0.3)
    transformers.GPT2LMHeadModel(settings).save_pretrained(path)
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(path)
    return tlt.load_model(path)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_short_and_stands_alone(name, names, stand_in, monkeypatch):
    sample_prompts = tlt.sample_prompts
    monkeypatch.setattr(tlt, "load_model", lambda *args, **kwargs: stand_in)
    monkeypatch.setattr(tlt, "sample_prompts", lambda *args, **kwargs: sample_prompts(*args, **kwargs)[:10])
    if "from_pretrained" in RECIPES[name]:
        import sae_lens

        site = sae_lens.saes.sae.SAEMetadata(hook_name="blocks.8.hook_resid_pre")
        dictionary = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=24, d_sae=30, metadata=site))
        monkeypatch.setattr(sae_lens.SAE, "from_pretrained", lambda *args: dictionary)
    if "jacobian_lens.pt" in RECIPES[name]:
        from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

        JacobianLens(dict.fromkeys(range(11), torch.eye(24)), n_prompts=1, d_model=24).save("jacobian_lens.pt")
    assert len(RECIPES[name].splitlines()) <= 10 and set(re.findall(r"\bfor (\w+) in\b", RECIPES[name])) <= {"place"}
    exec(compile(RECIPES[name].replace("15, 20", "5, 7").replace("layer=15", "layer=5"), name, "exec"), {"tlt": tlt})


def test_the_schema_names_every_kind_and_variable(model, prompts, run):
    some = prompts[:4]
    results = [
        *frozen.analyses(model).values(),
        *(make() for make in frozen.resumable(model).values() if make.__name__ != "apply_probe"),
        *(make() for make in frozen_3.kinds(model).values()),
        tlt.early_exit(run),
        tlt.fit_lens(model, prompts).fit,
        tlt.skip_sweep(model, some, 1, windows="paper"),
        tlt.patch_sweep(model, some, "mlp", sources="zeros", method="gradient", positions=-1, align="end"),
    ]
    variables = {str(name) for result in results for name in getattr(result, "data_vars", ())} - {"subject", "topic"}
    wanted = {re.sub("_(low|high|std)$", "", name) for name in variables} | catalog.kinds().keys()
    assert wanted - set(re.findall(r"`(\w+)`", (ROOT / "docs/results.md").read_text("utf-8"))) == set()
