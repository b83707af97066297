"""Directions, and their effect and cost, against the plain Hugging Face model."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from oracle import close, first, oracle_of

import tl_trajectory as tlt
from tl_trajectory.cli import main

REVIEWS = tlt.sample_prompts("reviews")
ASKED = [tlt.Prompt(f"Is {number} odd? It", ["yes", "no"], "yes") for number in range(6)]
PROSE = ["Mary is the one who said no.", "What is the sum of all?"]


@pytest.fixture(scope="module")
def glad(model):
    return tlt.find_direction(model, REVIEWS, label="sentiment")


@pytest.fixture(scope="module")
def sweep(model, glad):
    return tlt.steering_sweep(model, ASKED, glad, layers=[1, 2], doses=[-3, 2], texts=PROSE, max_new_tokens=5)


def test_a_direction_is_the_difference_of_the_means(model, folder, glad, load, tmp_path):
    oracle = oracle_of(folder("llama"))
    streams = torch.stack([oracle.run(prompt.text)["residual"] for prompt in REVIEWS])
    wanted = streams[::2].mean(0) - streams[1::2].mean(0)
    close(glad.direction, wanted, 1e-3)
    close(tlt.find_direction(model, REVIEWS[1::2], REVIEWS[::2]).direction, -wanted, 1e-3)
    assert glad.promoted[2, 0] == oracle.tokenizer.decode(
        (oracle.unembed.weight @ (oracle.norm.weight * wanted[2])).argmax()
    )
    stored = tlt.load(tlt.save(glad, tmp_path / "glad.nc"))
    for edit in (tlt.Steer, tlt.ProjectOut):
        close(*(tlt.trace(model, ASKED, edits=edit(own, [1, -1])).margin for own in (stored, wanted[[1, 3]])), 1e-3)
    with pytest.raises(tlt.TrajectoryError, match="found on another model"):
        tlt.trace(load("qwen2"), ASKED, edits=tlt.Steer(glad, [1]))


def test_held_out_separation_finds_a_real_difference_and_no_other(model):
    texts = [f"{number} is {'odd' if number % 2 else 'even'}" for number in range(80)]
    assert (tlt.find_direction(model, texts[::2], texts[1::2]).auc_low > 0.8).all()
    shuffled = np.random.default_rng(0).permutation(texts).tolist()
    assert (tlt.find_direction(model, shuffled[::2], shuffled[1::2]).auc_low < 0.5).all()


def test_effects_controls_and_texts_are_those_of_the_edit(model, glad, sweep):
    plain = tlt.trace(model, ASKED)
    for name, vector in (("shift", glad.direction), ("control_shift", glad.control_direction[4])):
        steered = tlt.trace(model, ASKED, edits=tlt.Steer(vector.sel(layer=2), [2], -3))
        close(sweep.isel(control=4)[name].sel(layer=2, dose=-3), steered.margin[:, -1] - plain.margin[:, -1], 1e-3)
    written = tlt.generate(model, ASKED[:2], edits=tlt.Steer(glad, [1], 2), max_new_tokens=5)
    assert sweep.completion.sel(layer=1, dose=2).values.tolist() == written.completion.values.tolist()
    assert "directions from shuffled labels" in repr(tlt.summary(sweep))


def test_the_cost_steers_every_position_but_the_first(folder, glad, sweep):
    oracle, rises, divergences = oracle_of(folder("llama")), [], []

    def steer(module, args, output):
        first(output)[:, 1:] -= 3 * torch.from_numpy(glad.direction.values[1])

    for ids in map(oracle.ids, PROSE):
        plain, steered = (
            oracle.run(ids, hooks, whole=True)["logits"][1:-1].log_softmax(-1)
            for hooks in ([], [(oracle.blocks[1], steer)])
        )
        rises.append((plain - steered).gather(1, ids[0, 2:, None]).mean())
        divergences.append((plain.exp() * (plain - steered)).sum(-1).mean())
    close(
        [sweep[name].sel(layer=1, dose=-3) for name in ("loss_rise", "kl")],
        [np.mean(rises), np.mean(divergences)],
        1e-3,
    )


def test_the_best_cell_is_chosen_on_some_prompts_and_reported_on_the_others(sweep):
    sizes = abs(sweep["shift"][sweep.chooses].mean("prompt")).where(sweep.loss_rise <= 0.5).to_series()
    assert (sweep.best_layer, sweep.best_dose) == sizes.idxmax()
    close(sweep.best_shift, sweep["shift"][~sweep.chooses].sel(layer=sweep.best_layer, dose=sweep.best_dose).mean())


def test_from_the_command_line(folder, glad, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (
        "find-direction --data sample:reviews --label sentiment --out glad",
        "steering-sweep --data sample:questions --limit 4 --direction glad --doses -1,1 --max-new-tokens 3 --out sweep",
        "steering-sweep --data sample:questions --limit 4 --direction glad --doses -1,1 --max-new-tokens 3 --out sweep",
        "generate --data sample:reviews --first 2 --steer glad:1:-2 --max-new-tokens 3 --out texts",
        "describe-units --data sample:prose --neurons 1.2,2.3 --out units",
    ):
        result = CliRunner().invoke(main, [*command.split(), "--model", folder("llama")], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    close(tlt.load("glad").direction, glad.direction)
    assert "Steer(" in tlt.load("texts").attrs["edits"] and (tmp_path / "sweep/figures/steering.png").exists()


def test_a_vector_that_only_changes_the_rounding_is_not_said_to_raise_the_kl(folder):
    model = tlt.load_model(folder("llama"), dtype="bfloat16")
    asked = [tlt.Prompt(f"Is {number} odd? It", ["yes", "no"], "yes") for number in range(40)]
    streams = tlt.trace(model, asked, keep="residual").residual.sel(layer=0)
    vector = np.random.default_rng(0).normal(size=streams.sizes["hidden"]) * float(abs(streams).mean())
    rounding = torch.finfo(torch.bfloat16).eps / 16
    arguments = dict(layers=[0], doses=[rounding, 1], metric="kl", texts=PROSE, n_examples=0)
    swept = tlt.steering_sweep(model, asked, vector, **arguments).isel(layer=0)
    assert swept.mean_shift_low.sel(dose=rounding) > 0
    assert "No cell moves the KL divergence by more than rounding" in repr(tlt.summary(swept.sel(dose=[0, rounding])))
    assert swept.is_clear.values.tolist() == [False, False, True]
