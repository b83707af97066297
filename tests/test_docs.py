"""The examples in docstrings and in the manual run."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import frozen
import frozen_3
import manual
import pytest

import tl_trajectory as tlt
from tl_trajectory.analysis import catalog

ROOT = Path(__file__).parents[1]
SITE = runpy.run_path(str(ROOT / "docs" / "hooks.py"))
PUBLIC = SITE["public"]()
PAGES = manual.pages()
RECIPES = manual.recipes()


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_examples(name, names):
    found = doctest.DocTestFinder().find(PUBLIC[name], name, module=inspect.getmodule(PUBLIC[name]), globs=names)
    results = [doctest.DocTestRunner().run(test) for test in found]
    assert sum(result.attempted for result in results) > 0 and not any(result.failed for result in results)


@pytest.mark.parametrize("name", PAGES)
def test_manual_examples(name, names, stand_in, monkeypatch):
    manual.run_page(name, PAGES[name], names, stand_in, monkeypatch)


def test_the_reference_has_every_function_argument_and_flag():
    from tl_trajectory.cli import main

    functions, commands = SITE["functions"](), SITE["commands"]()
    names = {*tlt.__all__, *(f"plot.{name}" for name in tlt.plot.__all__)} - {"plot"}
    assert names - set(re.findall("^## (.*)", functions, re.MULTILINE)) == {"TrajectoryError", "TrajectoryWarning"}
    assert "- `faithfulness`: Without a size" in functions and "- `chat`: Apply the chat template" in functions
    flags = {flag for command in main.commands.values() for param in command.params for flag in param.opts}
    assert [flag for flag in flags if flag[0] == "-" and flag not in commands] == []


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_short_and_stands_alone(name, names, stand_in, monkeypatch):
    assert len(RECIPES[name].splitlines()) <= 10
    assert set(re.findall(r"\bfor (\w+) in\b", RECIPES[name])) <= {"place", "layer"}  # which list prompts and edits
    manual.run_recipe(name, RECIPES[name], names["mixture"] if "mixture" in name else stand_in, monkeypatch)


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
