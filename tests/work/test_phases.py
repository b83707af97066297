"""Killed in any phase and resumed, an experiment gives what one run does. No phase is resumed by other work."""

import shutil

import pytest
from frozen_3 import PAIRS
from oracle import same_numbers

import tl_trajectory as tlt
from tl_trajectory.results.storage.folder import RunFolder
from tl_trajectory.work import tasks


class Hidden:
    """No fingerprint sees these."""

    token = 7


def metric(logits, prompts):
    return 1e-6 * logits.softmax(-1)[:, Hidden.token]  # so small that no absolute tolerance would see it change


def steering(model, **options):
    direction = tlt.find_direction(model, PAIRS, ["Mary", "John", "What is"])
    arguments = dict(layers=[1], doses=[2], texts=["What is the sum of all?", "Who is the cat?"], max_new_tokens=2)
    return tlt.steering_sweep(model, PAIRS, direction, **arguments, **options)


PAIRED = dict(sources="paired", steps=1, metric=metric)
WORKS = {
    "scores .": lambda model, **options: tlt.edge_sweep(model, PAIRS, audit=4, **PAIRED, **options),
    "scores searches repeats control .": lambda model, **options: tlt.find_circuit(
        model, PAIRS, size=[4, 8], n_batches=2, repeats=1, control=True, **PAIRED, **options
    ),
    "scores search-25 .": lambda model, **options: tlt.find_circuit(
        model, PAIRS, max_size=25, method="ranked", **PAIRED, **options
    ),
    "choosing .": lambda model, **options: tlt.patch_sweep(
        model, PAIRS, "mlp", over="neuron", method="gradient", layers=[1], audit=5, **PAIRED, **options
    ),
    "costs examples .": lambda model, **options: steering(model, metric=metric, **options),
}


@pytest.mark.parametrize("phases", WORKS)
def test_killed_in_each_phase(model, tmp_path, monkeypatch, phases):
    work = WORKS[phases]
    out = tmp_path / "out"
    results = tasks.Task.results
    monkeypatch.setattr(tasks, "CHUNK_PROMPTS", 2)
    for phase in phases.split():

        def until_one_is_stored(pool, chunks, tick, phase=phase):
            for chunk in results(pool, chunks, tick):
                yield chunk
                if RunFolder(out / phase).shards() and not chunks.is_check:
                    raise KeyboardInterrupt

        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(tasks.Task, "results", until_one_is_stored)
            work(model, out=out)
        if phase in ("costs", "examples"):  # these do not depend on the metric
            continue
        with monkeypatch.context() as patched, pytest.raises(tlt.TrajectoryError, match="other work.*computed again"):
            patched.setattr(Hidden, "token", 9)
            work(model, out=out)
    # Which of two cells of equal size is audited or ranked first is up to rounding.
    resumed, wanted = (
        own.drop_vars(["rank", "rank_low", "rank_high"], errors="ignore") for own in (work(model, out=out), work(model))
    )
    same_numbers(resumed, wanted)
    for name in {"shift", "mean_shift"} & set(wanted):
        assert abs(resumed[name] - wanted[name]).max() < 1e-3 * abs(wanted[name]).max()


def test_a_search_is_checked_by_itself(model, tmp_path, monkeypatch):
    def search(out):
        return tlt.find_circuit(model, PAIRS, size=4, n_batches=2, **PAIRED, out=out)

    search(tmp_path / "first")
    monkeypatch.setattr(Hidden, "token", 9)
    search(tmp_path / "second")
    shutil.rmtree(tmp_path / "second" / "searches")
    shutil.copytree(tmp_path / "first" / "searches", tmp_path / "second" / "searches")
    with pytest.raises(tlt.TrajectoryError, match="searches holds other work"):
        search(tmp_path / "second")


def test_a_refused_call_leaves_no_phase_behind(model, tmp_path):
    arguments = dict(size=4, method="ranked", **PAIRED, out=tmp_path)
    tlt.find_circuit(model, PAIRS, **arguments)
    with pytest.raises(tlt.TrajectoryError, match="holds other work"):
        tlt.find_circuit(model, PAIRS, control=True, **arguments)
    assert not (tmp_path / "control").exists()
