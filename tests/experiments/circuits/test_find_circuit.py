"""Circuits are judged on prompts that did not find them, resume, and go to and from the JSON of EAP-IG."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.cli import main
from tl_trajectory.experiments.circuits.searching import Search

ROWS = [{"text": f"{i} Mary is", "other": f"{i} John is", "label": "yes"} for i in range(10, 50)]
PROMPTS = tlt.read_prompts(ROWS, text="text", paired_with="other", options=["yes", "no"], answer="label")
RANKED = dict(sources="paired", method="ranked")


@pytest.fixture(scope="module")
def found(model):
    return tlt.find_circuit(model, PROMPTS, size=24, **RANKED)


def final(model, prompts, *edits):
    return tlt.trace(model, prompts, edits=edits, keep=()).margin.values[:, -1]


def test_faithfulness_and_error_are_those_of_the_held_out_prompts(model, found):
    held = [prompt for prompt in PROMPTS if prompt.id in found.prompt.values]
    searched = tlt.edge_sweep(model, [own for own in PROMPTS if own not in held], sources="paired", audit=0)
    assert len(held) == 8 and found.kept.values.tolist() == (searched["rank"] <= 24).values.tolist()
    full, empty, alone, without = (
        final(model, held, *edits)
        for edits in (
            [],
            [tlt.Circuit([], "paired")],
            [tlt.Circuit(found, "paired")],
            [tlt.Circuit(found, "paired", complement=True)],
        )
    )
    gap, row = (full - empty).mean(), found.sel(size=24)
    wanted = [(alone - empty).mean() / gap, abs(alone - full).mean() / abs(gap), (without - empty).mean() / gap]
    close([row.faithfulness, row.error, row.complement_faithfulness], wanted, 1e-3)
    assert found["size"].values.tolist() == [3, 6, 12, 24]


def test_the_smallest_circuit_reaches_its_target_and_one_edge_fewer_does_not(model):
    found = tlt.find_circuit(model, PROMPTS[:20], faithfulness=0.8, test=(PROMPTS[20:], "paired"), **RANKED)
    names = abs(found.mean_shift).to_series().nlargest(found.attrs["chosen_size"]).index
    full, empty, kept, fewer = (
        final(model, PROMPTS[:20], tlt.Circuit(edges, "paired")).mean() for edges in (found.edge, [], names, names[:-1])
    )
    assert set(names) == set(found.edge.values[found.kept]) and found.attrs["reached"]
    assert (fewer - empty) / (full - empty) < 0.8 <= (kept - empty) / (full - empty)


def test_a_target_that_cannot_be_reached_is_reported(model):
    with pytest.warns(tlt.TrajectoryWarning, match="No circuit of up to 2 edges reaches faithfulness=0.99"):
        assert not tlt.find_circuit(model, PROMPTS, faithfulness=0.99, max_size=2, **RANKED).attrs["reached"]


def test_an_overlap_is_named_and_a_source_that_changes_nothing_is_refused(model):
    with pytest.warns(tlt.TrajectoryWarning, match="searched too"):
        tlt.find_circuit(model, PROMPTS[:9], size=4, test=(PROMPTS[6:12], "paired"), **RANKED)
    with pytest.raises(tlt.TrajectoryError, match="Every source equals its prompt"):
        tlt.find_circuit(model, PROMPTS, sources=PROMPTS, size=4)
    with pytest.raises(tlt.TrajectoryError, match="more than the"):
        tlt.find_circuit(model, PROMPTS, size=10**6, **RANKED)


def test_learning_beats_ranking_and_resumes(model, found, tmp_path, monkeypatch):
    arguments = dict(sources="paired", size=24, n_batches=60, out=tmp_path)
    learned = tlt.find_circuit(model, PROMPTS, **arguments)
    assert learned.kept.sum() == 24 and learned.error.sel(size=24) < found.error.sel(size=24)
    monkeypatch.setattr(Search, "learned", None)
    assert tlt.find_circuit(model, PROMPTS, **arguments).kept.equals(tlt.load(tmp_path).kept)
    with pytest.raises(tlt.TrajectoryError, match="holds other work.*metric"):
        tlt.find_circuit(model, PROMPTS, metric="probability", **arguments)


def test_repeats_and_the_control(model):
    found = tlt.find_circuit(model, PROMPTS, sources="paired", size=10, n_batches=3, repeats=2, control=True)
    assert found.kept_share.sum() == 10 and np.isfinite(found.random_search_faithfulness)
    assert f"among random edges reaches {float(found.random_search_faithfulness):z.2f}" in repr(tlt.summary(found))


def test_the_json_has_a_key_for_each_query_head(load, model, found, tmp_path):
    path = tlt.save(found, tmp_path / "circuit.json")
    content = json.loads(path.read_text())
    assert content["cfg"] == {"n_layers": 4, "n_heads": 4, "d_model": 32, "parallel_attn_mlp": False}
    # Each of 12 inputs of heads and the MLP hears all that came before, and the logits hear all 21 senders.
    assert len(content["edges"]) == sum(12 * (1 + 5 * layer) + 5 + 5 * layer for layer in range(4)) + 21
    assert len(content["nodes"]) == 22
    close(final(model, PROMPTS, tlt.Circuit(path, "paired")), final(model, PROMPTS, tlt.Circuit(found, "paired")))
    content["cfg"]["n_layers"] = 12
    path.write_text(json.dumps(content))
    with pytest.raises(tlt.TrajectoryError, match="is of a model with"):
        final(model, PROMPTS, tlt.Circuit(path, "paired"))
    path.write_text("[]")
    with pytest.raises(tlt.TrajectoryError, match="is no circuit"):
        tlt.Circuit(path, "paired")


def test_from_the_command_line(folder, found, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    shared = (
        f"--model {folder('llama')} --data rows.json --text-column text --paired-column other --answer-column label"
    )
    for command in (
        "edge-sweep --audit 3",
        "find-circuit --size 24 --method ranked",
        "trace --circuit find-circuit/circuit.json",
    ):
        typed = f"{command} {shared} --option yes --option no --out {command.split()[0]}"
        result = CliRunner().invoke(main, typed.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    assert tlt.load("find-circuit").kept.equals(found.kept) and (tmp_path / "edge-sweep/figures/circuit.png").exists()
    close(tlt.load("trace").margin.sel(prompt=found.prompt)[:, -1], found.circuit_metric.sel(size=24))


def test_repeats_of_a_prompt_narrow_no_interval_and_are_not_split(model):
    once = PROMPTS[:10]
    repeated = tlt.read_prompts(ROWS[:10] * 3, text="text", paired_with="other", options=["yes", "no"], answer="label")
    for sweep in (
        lambda prompts: tlt.edge_sweep(model, prompts, sources="paired", audit=0, steps=1),
        lambda prompts: tlt.patch_sweep(model, prompts, "attention", sources="paired", over="head"),
    ):
        found, wanted = sweep(repeated), sweep(once)
        close(found.mean_shift_low, wanted.mean_shift_low)
        assert found.attrs["n_groups"] == 10
    tested = tlt.find_circuit(model, repeated, size=4, steps=1, **RANKED).text.values
    assert len(tested) == 3 * len(set(tested)) == 6


def test_a_test_on_searched_prompts_is_called_so(model):
    found = tlt.find_circuit(model, PROMPTS[:8], size=4, steps=1, test=(PROMPTS[6:12], "paired"), **RANKED)
    caveats = " ".join(tlt.summary(found).attrs["caveats"])
    assert found.attrs["n_searched_too"] == 2 and "of searched prompts" in caveats and "held-out" not in caveats


@pytest.mark.parametrize("test", [None, (PROMPTS[30:], "mean")])
def test_the_mean_is_of_the_searched_prompts_also_in_the_test(model, test, tmp_path):
    prompts = PROMPTS[:30] if test else PROMPTS
    found = tlt.find_circuit(model, prompts, sources="mean", metric="kl", size=8, method="ranked", steps=1, test=test)
    held = [prompt for prompt in PROMPTS if prompt.id in found.prompt.values]
    searched = [prompt for prompt in PROMPTS if prompt not in held]
    edit = tlt.Circuit(tlt.save(found, tmp_path / "found.nc"), "mean", reference=searched)
    wanted = tlt.sweep(model, held, {"circuit": edit}, metric="kl")["shift"][:, 0]
    close(found.circuit_metric.sel(size=8), wanted, 1e-3)
