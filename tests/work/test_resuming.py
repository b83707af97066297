"""Resuming and merging never mix different work."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import frozen
import pytest
import torch
from oracle import same_numbers

import tl_trajectory as tlt

SITE = "blocks.1.hook_resid_post"
UNFINISHED = Path(__file__).parents[1] / "fixtures" / "release_1" / "unfinished"


class Scaler:
    def __init__(self, alpha):
        self.alpha, self.calls = alpha, 0

    def __call__(self, x, hook):
        self.calls += 1
        return x * self.alpha


def over_a_module(alpha):
    module = torch.nn.Linear(32, 32, bias=False)
    module.weight.data = alpha * torch.eye(32)
    return lambda x, hook: module.to(x.device)(x)


def over_arguments(alpha):
    args = SimpleNamespace(alpha=alpha)
    return lambda x, hook: x * args.alpha


def over_a_list(alpha):
    neurons = list(range(4 * alpha))

    def silence(x, hook):
        x[..., neurons] = 0

    return silence


def with_a_log(alpha):
    args, log, count = SimpleNamespace(alpha=alpha), [], 0

    def scale(x, hook):
        nonlocal count
        count += 1
        log.append(x.clone())
        return x * args.alpha

    return scale


SHAPES = [Scaler, lambda alpha: Scaler(alpha).__call__, over_a_module, over_arguments, over_a_list, with_a_log]
WORKS = {
    "trace": tlt.trace,
    "texts alone": lambda model, some, **options: tlt.trace(model, [p.text for p in some], keep=(), **options),
    "skip_sweep": lambda model, some, **options: tlt.skip_sweep(model, some, 2, **options),
}


def hook(function):
    return tlt.Hook(SITE, function, position="decision")


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize("work", WORKS.values(), ids=WORKS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_hook_of_any_shape_is_known_by_its_effect(model, questions, tmp_path, shape, work):
    first = hook(shape(2))
    work(model, questions, edits=first, out=tmp_path, shard=(0, 2))
    before = files(tmp_path)
    for part in (None, (0, 2), (1, 2)):
        with pytest.raises(tlt.TrajectoryError, match="holds other work.*differs by"):
            work(model, questions, edits=hook(shape(3)), out=tmp_path, shard=part)
    assert files(tmp_path) == before
    wanted = work(model, questions, edits=hook(shape(2))).drop_vars("setup_hash")
    undefined = ("boundary", "correct", "drift", "margin", "option_mass") if work is WORKS["texts alone"] else ()
    for same in (first, hook(shape(2))):
        same_numbers(work(model, questions, edits=same, out=tmp_path).drop_vars("setup_hash"), wanted, undefined)


def test_a_changed_number_that_few_prompts_feel_is_refused(model, prompts, tmp_path):
    largest = tlt.trace(model, prompts, keep="residual").residual[:, 1].max("hidden").values

    def capped(limit):
        return hook(lambda x, hook: x * (x.max() < limit))

    tlt.trace(model, prompts, edits=capped(1e9), out=tmp_path)
    with pytest.raises(tlt.TrajectoryError, match=f"edits.*{prompts[largest.argmax()].id}"):
        tlt.trace(model, prompts, edits=capped(float(sum(sorted(largest)[-2:]) / 2)), out=tmp_path)


def test_a_random_hook_warns_and_goes_on(model, questions, tmp_path):
    noisy = hook(lambda x, hook: x + torch.randn_like(x))
    for i in range(2):
        tlt.trace(model, questions, edits=noisy, out=tmp_path / str(i), shard=(i, 2))
    with pytest.warns(tlt.TrajectoryWarning, match="hook is random"):
        assert tlt.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "all").sizes["prompt"] == 6
    with pytest.warns(tlt.TrajectoryWarning, match="hook is random"):
        assert tlt.trace(model, questions, edits=noisy, out=tmp_path / "0").sizes["prompt"] == 6


def test_other_windows_are_other_work(model, questions, tmp_path):
    tlt.skip_sweep(model, questions, 1, windows=[0, 1], out=tmp_path, shard=(0, 2))
    with pytest.raises(tlt.TrajectoryError, match="window: 0, 1 against 2, 3"):
        tlt.skip_sweep(model, questions, 1, windows=[2, 3], out=tmp_path)


@pytest.mark.parametrize("token", [" is", "~"])
def test_weights_whose_changes_cancel_in_a_sum(folder, questions, tmp_path, token):
    """Two flipped signs leave the quick fingerprint as it was. No stored prompt holds the second token."""
    model = tlt.load_model(folder("llama"))
    before = tlt.trace(model, questions, out=tmp_path, shard=(0, 2))
    row = int(tlt.tokenize(model, token).ids[0, -1])
    column = next(i for i in range(31) if all((32 * row + j) % 39 for j in (i, i + 1)))
    model.embed.original_component.weight.data[row, column : column + 2] *= -1
    assert tlt.trace(model, questions).attrs["weights"] == before.attrs["weights"]
    with pytest.raises(tlt.TrajectoryError, match="weights"):
        tlt.trace(model, questions, out=tmp_path)


@pytest.fixture
def other_rope(folder, tmp_path):
    copy = shutil.copytree(folder("llama"), tmp_path / "model")
    config = json.loads((copy / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 10.0
    (copy / "config.json").write_text(json.dumps(config))
    return tlt.load_model(copy)


@pytest.mark.parametrize("name", sorted(path.name for path in UNFINISHED.iterdir() if path.name != "probe_scores"))
def test_another_configuration_is_refused_by_every_experiment(model, other_rope, tmp_path, name):
    frozen.resumable(model)[name](out=tmp_path / "0", shard=(0, 2))
    with pytest.raises(tlt.TrajectoryError, match="configuration has changed"):
        frozen.resumable(other_rope)[name](out=tmp_path / "0")
    frozen.resumable(other_rope)[name](out=tmp_path / "1", shard=(1, 2))
    with pytest.raises(tlt.TrajectoryError, match="hold different work.*differs by"):
        tlt.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "all")
    assert files(tmp_path / "all") == {}


def test_a_shard_from_another_run_is_refused(model, questions, tmp_path):
    for i in range(2):
        tlt.trace(model, questions, edits=hook(Scaler(2 + i)), out=tmp_path / str(i), shard=(i, 2))
    shutil.copytree(tmp_path / "1" / "shards", tmp_path / "0" / "shards", dirs_exist_ok=True)
    for use in (tlt.load, tlt.merge, lambda out: tlt.trace(model, questions, edits=hook(Scaler(2)), out=out)):
        with pytest.raises(tlt.TrajectoryError, match="is from another run"):
            use(tmp_path / "0")


def test_a_released_shard_from_another_run_is_refused(tmp_path):
    model, folder = frozen.load("llama", tmp_path), shutil.copytree(UNFINISHED / "chat_run", tmp_path / "run")
    shutil.copytree(UNFINISHED / "edited_run" / "shards", folder / "shards", dirs_exist_ok=True)
    with pytest.raises(tlt.TrajectoryError, match="holds other work"):
        frozen.resumable(model)["chat_run"](out=folder)
    with pytest.raises(tlt.TrajectoryError, match="from different runs"):
        tlt.load(folder)


def test_bfloat16_resumes_in_another_layout(folder, prompts, tmp_path):
    model = tlt.load_model(folder("llama"), dtype="bfloat16")
    tlt.trace(model, prompts, out=tmp_path, shard=(0, 2))
    assert tlt.trace(model, prompts, out=tmp_path, layout="plain").sizes["prompt"] == 40
