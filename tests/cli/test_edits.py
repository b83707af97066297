"""Edits and metrics from the command line equal those from Python, and every flag is its argument's."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.cli import main

ROWS = [{"text": f"Is {i} odd? Say", "clean": f"Is {i + 1} odd? Say", "label": ["no", "yes"][i % 2]} for i in range(4)]
READING = dict(text="text", options=["yes", "no"], answer="label", paired_with="clean")
FLAGS = "--text-column text --option yes --option no --answer-column label --paired-column clean"


@pytest.fixture
def call(folder, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.json").write_text(json.dumps(ROWS))
    np.save("v.npy", np.linspace(-1, 1, model.cfg.d_model))

    def call(command, flags):
        shared = ["--model", folder("llama"), "--data", "rows.json", "--out", "out", *FLAGS.split()]
        return CliRunner().invoke(main, [command, *shared, *flags.split()], catch_exceptions=False)

    return call


def test_edits(call, model):
    flags = "--ablate attention:1.0,2.1@0,decision --mean-ablate mlp:1-2@all --substitute mlp:0@-3"
    assert call("trace", f"{flags} --project-out v.npy:1 --steer v.npy:2:-1.5@all --keep none").exit_code == 0
    prompts = tlt.read_prompts(ROWS, **READING)
    edits = [
        tlt.Ablate("attention", {1: [0], 2: [1]}, position=[0, "decision"]),
        tlt.Ablate("mlp", [1, 2], reference=prompts, position="all"),
        tlt.Substitute("mlp", [0], "paired", position=-3),
        tlt.ProjectOut(np.load("v.npy"), [1]),
        tlt.Steer(np.load("v.npy"), [2], -1.5, position="all"),
    ]
    close(tlt.load("out").margin, tlt.trace(model, prompts, edits=edits).margin)


def test_a_sweep_tries_each_flag_on_its_own(call, model):
    assert call("sweep", "--ablate mlp:1 --ablate attention:2.1@all --steer v.npy:2:3").exit_code == 0
    swept = tlt.load("out")
    prompts = tlt.read_prompts(ROWS, **READING)
    change = tlt.compare(tlt.trace(model, prompts), tlt.trace(model, prompts, edits=tlt.Ablate("mlp", 1)))
    assert swept.edit.values.tolist() == ["ablate mlp:1", "ablate attention:2.1@all", "steer v.npy:2:3"]
    close(swept["shift"][:, 0], change.final_shift)


def test_a_map_by_named_columns_in_another_metric(call, model):
    assert call("patch-sweep", "--component mlp --over -2 --over decision --metric kl").exit_code == 0
    wanted = tlt.patch_sweep(
        model, tlt.read_prompts(ROWS, **READING), "mlp", sources="paired", over=[-2, "decision"], metric="kl"
    )
    close(tlt.load("out")["shift"], wanted["shift"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ablate mlp", "is not a place"),
        ("--ablate mlp:1:2", "Only --steer takes a scale"),
        ("--ablate attention:1.0,2", "no head or neuron"),
        ("--steer rows.json:1", "is damaged, or is no saved result"),
        ("--steer absent.npy:1", "no array of numbers"),
    ],
)
def test_a_slip_is_named(call, flags, message):
    refused = call("trace", flags)
    assert refused.exit_code and message in refused.output


def test_a_direction_that_is_not_there_is_named(call):
    refused = call("steering-sweep", "--direction absent.npy")
    assert refused.exit_code and "absent.npy is no array of numbers" in refused.output


def test_every_flag_is_explained_and_the_released_ones_stay():
    released = json.loads((Path(__file__).parents[1] / "fixtures" / "release_3" / "flags.json").read_text())
    for name, command in main.commands.items():
        options = [param for param in command.params if param.opts[0].startswith("-")]
        assert all(option.help.partition("[default")[0].strip() for option in options), name
        assert set(released.get(name, ())) <= {flag for own in options for flag in own.opts + own.secondary_opts}
