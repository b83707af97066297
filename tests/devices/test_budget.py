"""Neither a budget under which everything spills, nor memory that runs out, changes a result."""

from functools import cache
from itertools import count

import numpy as np
import pytest
import torch
from oracle import close
from works import EDITS, SHORT, SOURCES, circuit, same_values, swept

import tl_trajectory as tlt
from tl_trajectory.engine.budget import Budget
from tl_trajectory.engine.runner import Runner
from tl_trajectory.experiments.circuits import searching

WORKS = {
    "trace": lambda model: tlt.trace(model, SHORT, edits=EDITS, keep=("states", "vocabulary")),
    "map": lambda model: tlt.patch_sweep(model, SHORT, "attention", sources="mean", over="head"),
    "estimates": lambda model: tlt.patch_sweep(model, SHORT, "mlp", sources=SOURCES, method="integrated", steps=2),
    "edges": lambda model: tlt.edge_sweep(model, SHORT, sources=SOURCES, audit=3, steps=2),
    "circuit": circuit,
    "sweep": swept,
}


@pytest.fixture(scope="module")
def wanted(model):
    return cache(lambda work: WORKS[work](model))


@pytest.mark.parametrize("work", WORKS)
def test_everything_spills(model, wanted, monkeypatch, work):
    usual = wanted(work)
    monkeypatch.setattr(Budget, "numbers", 1)
    monkeypatch.setattr("tl_trajectory.engine.budget.CPU_TOKENS", 24)
    same_values(WORKS[work](model), usual)


@pytest.mark.parametrize("is_consumed", [False, True])
@pytest.mark.parametrize("work", WORKS)
def test_memory_runs_out_at_a_random_batch(model, wanted, monkeypatch, work, is_consumed):
    """It runs out before a reading gets the batch, or at the very end of `consume`, which then gets it again."""
    usual, hand_over, failing = wanted(work), Runner._hand_over, []

    def running_out(runner, captured, batch, reading):
        fails = len(batch.members) > 1 and next(numbers) in failing
        if is_consumed or not fails:
            hand_over(runner, captured, batch, reading)
        if fails:
            failing.clear()
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Runner, "_hand_over", running_out)
    numbers = count()
    WORKS[work](model)
    failing.append(np.random.default_rng([len(work), is_consumed]).integers(next(numbers)))
    numbers = count()
    same_values(WORKS[work](model), usual)
    assert not failing


def test_a_batch_that_runs_again_adds_its_gradient_once(model, monkeypatch):
    found, hand_over, backward = [], Runner._hand_over, searching.backward

    def noting(*args):
        backward(*args)
        found.append(args[-2].grad)

    def running_out(runner, captured, batch, reading):
        hand_over(runner, captured, batch, reading)
        if reading.watched == () and len(batch.members) > 4:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(searching, "backward", noting)
    circuit(model, n_batches=1)
    monkeypatch.setattr(Runner, "_hand_over", running_out)
    circuit(model, n_batches=1)
    close(*found)
