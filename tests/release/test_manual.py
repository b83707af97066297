"""A program that follows the released manual still runs, changed only by the changelog's upgrade steps."""

import json
import shlex
from importlib import resources
from operator import attrgetter
from pathlib import Path

import pytest
from click.testing import CliRunner

import tl_trajectory as tlt
from tl_trajectory.cli import main

RELEASE = Path(__file__).parents[1] / "fixtures" / "release_2"
EXAMPLES = json.loads((RELEASE / "manual.json").read_text())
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


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_run(name, model, prompts, run, tmp_path, monkeypatch):
    """A tiny model stands in for any that they name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tlt, "load_model", lambda *args, **kwargs: model)
    names = {"tlt": tlt, "model": model, "prompts": prompts, "run": run}
    for block in EXAMPLES[name]:
        exec(compile(upgraded(block), name, "exec"), names)


def test_the_commands_run(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    header, *rows = resources.files("tl_trajectory.prompts").joinpath("data/questions.tsv").read_text().splitlines()
    Path("questions.csv").write_text("\n".join([header, *rows[:16], *rows[-16:]]))
    for command in upgraded(COMMANDS).replace("google/flan-t5-base", str(folder("llama"))).splitlines():
        result = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output


def test_every_name_of_the_manual_is_there():
    for name in json.loads((RELEASE / "names.json").read_text()):
        assert callable(attrgetter(name)(tlt))
