"""A program that follows the released manual still runs, changed only by the changelog's upgrade steps."""

import json
import shlex
from importlib import resources
from pathlib import Path

import manual
import pytest
from click.testing import CliRunner
from frozen_3 import arguments_of

from tl_trajectory.cli import main

RELEASE = Path(__file__).parents[1] / "fixtures" / "release_3"
EXAMPLES = json.loads((RELEASE / "manual.json").read_text())
# One that today's manual has word for word is run by the tests of that.
TODAY = manual.examples()
CHANGED = [name for name, blocks in EXAMPLES.items() if TODAY.get(name) != blocks]
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
# A released example's text, what it becomes, and the words of the changelog that say so.
UPGRADES = []
COMMANDS = """\
tl-trajectory trace --model google/flan-t5-base --data questions.csv --out run
tl-trajectory similarity run --by subject --out run-similarity
tl-trajectory span-effects --model google/flan-t5-base --data questions.csv --limit 100 --out spans
tl-trajectory report run --effects spans --out report.html
tl-trajectory trace --model google/flan-t5-base --data questions.csv --out parts --shard 0/2
tl-trajectory trace --model google/flan-t5-base --data questions.csv --out parts --shard 1/2
tl-trajectory merge parts
tl-trajectory check google/flan-t5-base
tl-trajectory read --data questions.csv
"""


def upgraded(code):
    for old, new, step in UPGRADES:
        assert step in CHANGELOG.read_text("utf-8")
        code = code.replace(old, new)
    return code


@pytest.mark.parametrize("name", CHANGED)
def test_the_examples_run(name, names, stand_in, monkeypatch):
    blocks = list(map(upgraded, EXAMPLES[name]))
    if name.startswith("recipe: "):
        manual.run_recipe(name, *blocks, stand_in, monkeypatch)
    else:
        manual.run_page(name, blocks, names, stand_in, monkeypatch)


def test_the_commands_run(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    header, *rows = resources.files("tl_trajectory.prompts").joinpath("data/questions.tsv").read_text().splitlines()
    Path("questions.csv").write_text("\n".join([header, *rows[:16], *rows[-16:]]))
    for command in upgraded(COMMANDS).replace("google/flan-t5-base", str(folder("llama"))).splitlines():
        result = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output


def test_every_name_and_argument_of_the_manual_is_there():
    public = manual.public()
    for name, arguments in json.loads((RELEASE / "arguments.json").read_text()).items():
        assert set(arguments) <= set(arguments_of(public[name])), name
