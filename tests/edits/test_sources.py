"""Every argument that takes a source reads it alike."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from oracle import close, oracle_of, scores_of

import tl_trajectory as tlt
from tl_trajectory.cli import main

PROMPTS = [
    tlt.Prompt(text, ["yes", "no"], "yes", id=text, paired_with=pair)
    for text, pair in (("x is 1+1? It", "x is 2+1? It"), ("y is 3+4? So", "z is 3+5? So"))
]
TAKERS = {
    "Substitute": lambda model, source: tlt.Substitute("mlp", [1], source),
    "Circuit": lambda model, source: tlt.Circuit(["m0"], source),
    "patch_sweep": lambda model, source: tlt.patch_sweep(model, PROMPTS, "mlp", sources=source),
    "edge_sweep": lambda model, source: tlt.edge_sweep(model, PROMPTS, sources=source),
    "find_circuit": lambda model, source: tlt.find_circuit(model, PROMPTS, sources=source),
    "test": lambda model, source: tlt.find_circuit(model, PROMPTS[0], sources="zeros", test=(PROMPTS[1], source)),
    "Ablate": lambda model, source: tlt.Ablate("mlp", [1], reference=source),
    "reference": lambda model, source: tlt.patch_sweep(model, PROMPTS, "mlp", sources="mean", reference=source),
}


@pytest.mark.parametrize("name", ["zeros", "mean", "paired"])
def test_a_name_writes_what_it_says(name, model, folder):
    oracle, prompt = oracle_of(folder("llama")), PROMPTS[0]
    texts = {"zeros": [], "mean": [own.text for own in PROMPTS], "paired": [str(prompt.paired_with)]}[name]
    written = sum((oracle.run(text)["mlp"][1] / len(texts) for text in texts), torch.zeros(32))

    def write(module, args, output):
        output[0, -1] = written

    wanted = oracle.scores(prompt, hooks=[(oracle.module(1, "mlp"), write)])
    for edit in (tlt.Substitute("mlp", [1], name), tlt.Ablate("mlp", [1], reference=name)):
        close(scores_of(tlt.trace(model, PROMPTS, edits=replace(edit)), prompt), wanted)
    if texts:
        edit = tlt.Substitute("mlp", [1], "mean", reference=iter(texts))
        close(scores_of(tlt.trace(model, prompt, edits=replace(edit)), prompt), wanted)


@pytest.mark.parametrize("taker", TAKERS)
def test_near_misses_are_refused(taker, model):
    for slip in ("zero", "Mean", "pair", " zeros", "mean_ablation", "corrupt.csv"):
        with pytest.raises(tlt.TrajectoryError, match=r"pass tlt\.Prompt\("):
            TAKERS[taker](model, slip)


@pytest.mark.parametrize("source", [["zeros", "zeros"], {"a": "mean", "b": "It is"}, ("zero",)])
def test_a_name_among_texts_is_refused(source):
    with pytest.raises(tlt.TrajectoryError, match="stands among the texts"):
        tlt.Substitute("mlp", [1], source)


def test_texts_without_spaces_and_wrapped_words_are_prompts():
    for source in ("12+34=", "東京は", tlt.Prompt("mean"), ["cat", "dog"]):
        assert "prompt(s)" in repr(tlt.Substitute("mlp", [1], source))


def test_the_columns_of_a_table_are_no_sources():
    with pytest.raises(tlt.TrajectoryError, match="table is no source"):
        tlt.Substitute("mlp", [1], pd.DataFrame({"text": ["a b", "c d"], "label": [0, 1]}))


def test_a_column_with_ids_is_matched_by_them():
    texts = {"b": "It is", "a": "So be"}
    assert repr(tlt.Substitute("mlp", [1], pd.Series(texts))) == repr(tlt.Substitute("mlp", [1], texts))
    with pytest.raises(tlt.TrajectoryError, match="some repeat"):
        tlt.Substitute("mlp", [1], pd.Series(list(texts.values()), ["a", "a"]))


def test_a_mean_of_the_prompts_has_no_hooks_without_them(model):
    with pytest.raises(tlt.TrajectoryError, match=r"hooks\(model, prompts\)"):
        tlt.Substitute("mlp", [1], "mean").hooks(model)


@pytest.mark.parametrize("command", ["patch-sweep --component mlp", "edge-sweep", "find-circuit"])
def test_the_command_line_refuses_a_near_miss(command, folder, tmp_path):
    shared = ["--model", folder("llama"), "--data", "sample:questions", "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(main, [*command.split(), *shared, "--sources", "zero"])
    assert result.exit_code == 2
    assert "Use one of zeros, mean, paired" in result.output
