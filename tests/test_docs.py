"""The examples in docstrings and in the manual run."""

import doctest
import inspect
import re
from functools import partial
from pathlib import Path

import frozen
import pytest

import tl_trajectory as tlt
from tl_trajectory.analysis import catalog

ROOT = Path(__file__).parents[1]
PUBLIC = {f"{m.__name__}.{name}": getattr(m, name) for m in (tlt, tlt.plot) for name in m.__all__}
PUBLIC = {name: item for name, item in PUBLIC.items() if callable(item) and not name.endswith(("Error", "Warning"))}
PUBLIC["Edit.hooks"] = tlt.SkipBlocks.hooks
PUBLIC |= {
    f"Prompt.{name}": getattr(tlt.Prompt, name)
    for name in "replace_text insert_text cloze chat compact with_examples".split()
}
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8") and page.stem != "recipes"
]


@pytest.fixture
def names(model, prompts, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {"tlt": tlt, "model": model, "prompts": prompts, "run": run}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples(name, names):
    found = doctest.DocTestFinder().find(PUBLIC[name], name, module=inspect.getmodule(PUBLIC[name]), globs=names)
    results = [doctest.DocTestRunner().run(test) for test in found]
    assert sum(result.attempted for result in results) > 0 and not any(result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_manual_examples(page, names, model, monkeypatch):
    """Each page runs from top to bottom, with a tiny model in place of any that it names."""
    monkeypatch.setattr(tlt, "load_model", lambda *args, **kwargs: model)
    monkeypatch.setattr(catalog, "kinds", partial(lambda known: known, dict(catalog.kinds())))  # a page may add one
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, str(page), "exec"), names)


def test_the_manual_names_everything_public():
    from tl_trajectory.cli import main

    interface, commands = ((ROOT / "docs" / page).read_text("utf-8") for page in ("interface.md", "cli.md"))
    assert [name for name in PUBLIC if not re.search(rf"\b{name.rsplit('.', 1)[1]}\b", interface)] == []
    flags = {
        flag for command in main.commands.values() for param in command.params for flag in param.opts if flag[0] == "-"
    }
    assert [name for name in [*main.commands, *flags] if f"`{name}" not in commands] == []


RECIPES = dict(
    re.findall(r"## (.*?)\n.*?```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text("utf-8"), re.DOTALL)
)


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_short_and_stands_alone(name, names, model, monkeypatch):
    monkeypatch.setattr(tlt, "load_model", lambda *args, **kwargs: model)
    loops = re.findall(r"\bfor (\w+) in\b", RECIPES[name])
    assert len(RECIPES[name].splitlines()) <= 10 and set(loops) <= {"dose", "step"}
    exec(compile(RECIPES[name], name, "exec"), {"tlt": tlt})


def test_the_schema_names_every_kind_and_variable(model, prompts, run):
    some = prompts[:4]
    results = [
        *frozen.analyses(model).values(),
        *(make() for make in frozen.resumable(model).values() if make.__name__ != "apply_probe"),
        tlt.early_exit(run),
        tlt.fit_lens(model, prompts).fit,
        tlt.skip_sweep(model, some, 1, windows="paper"),
        tlt.patch_sweep(model, some, "mlp", sources="zeros", method="gradient", positions=-1, align="end"),
    ]
    variables = {str(name) for result in results for name in getattr(result, "data_vars", ())} - {"subject", "topic"}
    wanted = {re.sub("_(low|high|std)$", "", name) for name in variables} | catalog.kinds().keys()
    assert wanted - set(re.findall(r"`(\w+)`", (ROOT / "docs/results.md").read_text("utf-8"))) == set()
