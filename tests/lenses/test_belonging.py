"""A lens or a probe runs only on the weights, and under the settings, on which it was fitted."""

import dataclasses
import json
import shutil
from pathlib import Path

import frozen
import pytest
import torch
import xarray as xr
from click.testing import CliRunner
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.cli import main

TEXTS = [prompt.text for prompt in tlt.sample_prompts("multilingual", where={"language": "English"})]
FIXTURES = Path(__file__).parents[1] / "fixtures"
STEER = tlt.Hook("blocks.0.hook_resid_post", frozen.steer, position="decision")


@pytest.fixture(scope="module")
def lens(model):
    return tlt.fit_lens(model, TEXTS)


@pytest.fixture(scope="module")
def probe(run):
    return tlt.fit_probe(run, "subject", 2)


@pytest.fixture
def saved(lens, tmp_path):
    return lens.save(tmp_path / "lens")


def retrained(folder, dtype="float32"):
    """A model of the same name, in which one matrix has moved by 2%."""
    model = tlt.load_model(folder("llama"), dtype=dtype)
    with torch.no_grad():
        model.blocks[1].mlp.out.original_component.weight.mul_(1.02)
    return model


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_other_weights_of_the_same_name(folder, questions, lens, saved, probe, dtype):
    other = retrained(folder, dtype)
    ids = tlt.tokenize(other, questions[0]).ids
    for what, use in (
        ("lens", lambda **options: tlt.trace(other, questions, lens=lens, **options)),
        ("lens", lambda **options: tlt.span_effects(other, questions, lens=saved, **options)),
        (
            "lens",
            lambda **options: tlt.from_cache(
                other, other.run_with_cache(ids)[1], questions[0], tokens=ids, lens=lens, **options
            ),
        ),
        ("probe", lambda **options: tlt.apply_probe(other, probe, questions, **options)),
    ):
        origin = f"The {what} was fitted on other weights of llama"
        with pytest.raises(tlt.TrajectoryError, match=f"{origin}.*transfer=True"):
            use()
        carried = use(transfer=True)
        assert origin in carried.attrs["transfer"]
        assert any(origin in note for note in tlt.summary(carried).attrs["warnings"])


def test_one_changed_weight_is_noticed(folder, questions, lens):
    other = tlt.load_model(folder("llama"))
    with torch.no_grad():
        other.blocks[1].mlp.out.original_component.weight[0, 1] += 0.5
    with pytest.raises(tlt.TrajectoryError, match="other weights"):
        tlt.trace(other, questions, lens=lens)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_the_same_checkpoint_in_another_dtype_and_folder(model, folder, prompts, saved, probe, dtype, tmp_path):
    cast = tlt.load_model(shutil.copytree(folder("llama"), tmp_path / "moved"), dtype=dtype)
    for result in (
        tlt.trace(cast, prompts[:2], lens=saved),
        tlt.apply_probe(cast, probe, prompts[:2]),
        tlt.trace(model, prompts[:2], lens=tlt.fit_lens(cast, TEXTS)),
        tlt.apply_probe(model, tlt.fit_probe(tlt.trace(cast, prompts), "subject", 2), prompts[:2]),
    ):
        assert "transfer" not in result.attrs


def test_a_published_lens_is_known_by_its_models_name(model, load, questions, lens, saved):
    (saved / "fit.nc").unlink()
    close(tlt.trace(model, questions, lens=saved).margin, tlt.trace(model, questions, lens=lens).margin)
    with pytest.raises(tlt.TrajectoryError, match="another model, llama.*qwen2"):
        tlt.trace(load("qwen2"), questions, lens=saved)
    assert "llama" in tlt.trace(load("qwen2"), questions, lens=saved, transfer=True).attrs["transfer"]


@pytest.mark.parametrize("release", ["release_1", "release_2"])
def test_what_a_release_fitted_still_knows_its_model(model, release, tmp_path):
    probe = tlt.load(FIXTURES / release / "results" / "probe.nc")
    own = frozen.load("llama", tmp_path)
    for use in (
        lambda model: tlt.apply_probe(model, probe, frozen.QUESTIONS),
        lambda model: tlt.trace(model, frozen.QUESTIONS, lens=FIXTURES / "release_2" / "lens"),
    ):
        assert "transfer" not in use(own).attrs
        with pytest.raises(tlt.TrajectoryError, match="other weights of llama"):
            use(model)


@pytest.mark.parametrize(
    "options",
    [{"edits": STEER}, {"edits": tlt.SkipBlocks([1])}, {"position": 3}, {"bos": False}, {"eos": True}, {"chat": True}],
    ids=str,
)
def test_a_probe_under_other_settings(model, prompts, probe, options):
    (name,) = options
    with pytest.raises(tlt.TrajectoryError, match=f"fitted with {name}=.*transfer=True"):
        tlt.apply_probe(model, probe, prompts, **options)
    assert f"{name}=" in tlt.apply_probe(model, probe, prompts, transfer=True, **options).attrs["transfer"]


@pytest.mark.filterwarnings("error:This run was edited")
def test_a_probe_of_an_edited_run_needs_those_edits(model, prompts):
    probe = tlt.fit_probe(tlt.trace(model, prompts, edits=STEER, chat=True, system="Hi."), "subject", 2)
    assert "transfer" not in tlt.apply_probe(model, probe, prompts, edits=STEER, too_long="cut").attrs
    with pytest.raises(tlt.TrajectoryError, match=r"edits=\[Hook.*, not \[\]"):
        tlt.apply_probe(model, probe, prompts)
    with pytest.raises(tlt.TrajectoryError, match="chat=True, not False"):
        tlt.apply_probe(model, probe, prompts, edits=STEER, chat=False)


def test_a_probe_keeps_the_date_of_its_template(folder, prompts):
    model = tlt.load_model(folder("llama"))
    model.tokenizer.chat_template = "{{ strftime_now('%Y') }}" + model.tokenizer.chat_template
    probe = tlt.fit_probe(tlt.trace(model, prompts, chat=True, chat_date="2031-01-01"), "subject", 2)
    assert tlt.apply_probe(model, probe, prompts[:2]).attrs["chat_date"] == "2031-01-01"
    with pytest.raises(tlt.TrajectoryError, match="chat_date='2031-01-01'"):
        tlt.apply_probe(model, probe, prompts[:2], chat_date="2020-01-01")


def test_a_probe_and_hooks_on_the_model(model, prompts, probe):
    with model.hooks([("blocks.0.hook_resid_post", frozen.steer)]):
        hooked = tlt.fit_probe(tlt.trace(model, prompts), "subject", 2)
        with pytest.raises(tlt.TrajectoryError, match="without the hooks"):
            tlt.apply_probe(model, probe, prompts)
    with pytest.raises(tlt.TrajectoryError, match="under hooks on the model"):
        tlt.apply_probe(model, hooked, prompts)


def test_no_transfer_to_a_model_of_another_shape(load, run, prompts):
    with pytest.raises(tlt.TrajectoryError, match="reads 3 updates of width 32.* has 2 of"):
        tlt.apply_probe(load("t5"), tlt.fit_probe(run, "subject", 3), prompts, stack="encoder", transfer=True)


def test_a_probe_of_joined_runs(model, prompts):
    joined = xr.concat([tlt.trace(model, prompts[::2]), tlt.trace(model, prompts[1::2], chat=True)], "prompt")
    for fit in (tlt.probe, tlt.fit_probe):
        with pytest.raises(tlt.TrajectoryError, match="were joined.*chat"):
            fit(joined, "subject", k=1)


@pytest.mark.parametrize("has_fit", [True, False])
def test_a_flipped_bit_in_the_parameters(model, questions, lens, saved, has_fit):
    content = bytearray((saved / "params.pt").read_bytes())
    content[content.index(lens.biases[2].contiguous().numpy().tobytes()) + 2] ^= 0x40
    (saved / "params.pt").write_bytes(content)
    if not has_fit:
        (saved / "fit.nc").unlink()
    with pytest.raises(tlt.TrajectoryError, match="params.pt is damaged"):
        tlt.trace(model, questions, lens=saved, transfer=True)


def test_parameters_that_the_fit_does_not_describe(model, questions, saved):
    parameters = torch.load(saved / "params.pt", weights_only=True)
    torch.save(parameters | {"1.bias": torch.ones(32)}, saved / "params.pt")
    with pytest.raises(tlt.TrajectoryError, match="was replaced.*delete fit.nc"):
        tlt.trace(model, questions, lens=saved)


@pytest.mark.parametrize("changes", [{}, {"fit": xr.Dataset()}])
def test_no_stale_fit_stays_beside_new_weights(model, questions, lens, saved, changes):
    halved = dataclasses.replace(lens, weights=lens.weights / 2, **changes)
    halved.save(saved, overwrite=True)
    assert not (saved / "fit.nc").exists()
    close(tlt.trace(model, questions, lens=saved).margin, tlt.trace(model, questions, lens=halved).margin)


def test_a_lenss_doubts_reach_what_is_made_with_it(model, questions, tmp_path):
    poor = tlt.fit_lens(model, TEXTS[0], test=TEXTS[1]).save(tmp_path / "lens")
    tlt.trace(model, questions, lens=poor, out=tmp_path / "run")
    run = tlt.load(tmp_path / "run")
    assert "too few for a stream" in json.loads(run.attrs["lens_doubts"])[0]
    with pytest.warns(tlt.TrajectoryWarning, match="too few for a stream"):
        tlt.summary(run)
    assert "too few for a stream" in tlt.report(run).html
    plain = tlt.trace(model, questions)
    assert "lens_doubts" not in plain.attrs
    for result in (tlt.early_exit(run), tlt.compare(plain, run), tlt.span_effects(model, questions, lens=poor)):
        assert "too few for a stream" in " ".join(tlt.summary(result).attrs["caveats"])


def test_transfer_on_the_command_line(folder, saved, tmp_path):
    command = f"trace --model {folder('qwen2')} --data sample:questions --first 4 --lens {saved} --out {tmp_path}/run"
    refused = CliRunner().invoke(main, command, catch_exceptions=False)
    assert refused.exit_code == 1 and "another model, llama" in refused.output
    assert CliRunner().invoke(main, f"{command} --transfer", catch_exceptions=False).exit_code == 0
    assert "llama" in tlt.load(tmp_path / "run").attrs["transfer"]


def test_an_array_is_no_lens(model, questions, lens):
    with pytest.raises(tlt.TrajectoryError, match="is not known"):
        tlt.trace(model, questions, lens=lens.biases.numpy())
