"""Workers, on a local cluster and on described ones."""

import os
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
from frozen_3 import PAIRS
from oracle import close, same_numbers

import tl_trajectory as tlt
from tl_trajectory.experiments.circuits.sizing import Finder
from tl_trajectory.experiments.running import worker_recipe
from tl_trajectory.work import tasks
from tl_trajectory.work.placement import WorkerNeeds, place
from tl_trajectory.work.settings import Settings


@pytest.fixture(autouse=True)
def _local_ray(monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, this keeps Ray on loopback
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")


def test_ray_equals_one_process_also_when_a_worker_dies(folder, model, prompts, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "CHUNK_PROMPTS", 200)
    import ray

    # So many that Ray sends them through its object store, from which a restarted worker must get them again.
    many = [
        tlt.Prompt(f"{i} is what? " + "=" * (i % 7), ["A", "B"], "A", meta={"note": f"{i:99}"}) for i in range(2000)
    ]
    marker, driver = str(tmp_path / "died"), os.getpid()

    def die_once(x, hook):
        if os.getpid() == driver:
            return
        (Path(marker).parent / f"pid{os.getpid()}").touch()
        if len(list(Path(marker).parent.glob("out/shards/*.nc"))) >= 2:
            try:
                Path(marker).touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    try:
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        edit = tlt.Hook("blocks.0.hook_mlp_out", die_once, position="decision")
        tlt.trace(folder("llama"), many, edits=edit, out=tmp_path / "out", workers=2)
        assert Path(marker).exists() and len(list(tmp_path.glob("pid*"))) == 3
        same_numbers(tlt.load(tmp_path / "out"), tlt.trace(model, many, edits=edit))
        same_numbers(tlt.span_effects(model, prompts[:6], workers=1), tlt.span_effects(model, prompts[:6]))
        patching = dict(sources=tlt.Prompt("Why?"), over="head", positions="decision")
        grids = (tlt.patch_sweep(model, prompts[:6], "attention", **patching, workers=n) for n in (1, None))
        same_numbers(*(grid[["shift", "source_margin"]] for grid in grids))
    finally:
        ray.shutdown()


HEAD, FOUR_GPUS = {"CPU": 2}, {"CPU": 32, "GPU": 4}
MAC = {"CPU": 8, "GPU": 1, "accelerator_type:M3-Max": 1}


@pytest.mark.parametrize(
    ("needs", "nodes", "wanted"),
    [
        (WorkerNeeds(1, None, True), [HEAD, FOUR_GPUS, FOUR_GPUS], (4, 32)),  # not the cluster's 8
        (WorkerNeeds(3, None, True), [HEAD, FOUR_GPUS, FOUR_GPUS], (2, 16)),
        (WorkerNeeds(8, None, False), [HEAD, FOUR_GPUS, FOUR_GPUS], (1, 8)),
        (WorkerNeeds(8, "cpu", False), [FOUR_GPUS], (0, 4)),
        (WorkerNeeds(4, None, False), [MAC], (0, 2)),
        (WorkerNeeds(1, None, False), [{"CPU": 8, "GPU": 1, "accelerator_type:M60": 1}], (1, 8)),
    ],
)
def test_each_workers_share(needs, nodes, wanted):
    assert place(needs, nodes, may_grow=False) == wanted


def test_a_cluster_that_has_no_gpu_yet():
    with pytest.warns(tlt.TrajectoryWarning, match="Waiting for an autoscaler"):
        assert place(WorkerNeeds(2, "cuda", False), [HEAD], may_grow=True)[0] == 1
    with pytest.warns(tlt.TrajectoryWarning, match="shows no GPU"):
        assert place(WorkerNeeds(2, None, False), [HEAD], may_grow=True)[0] == 0
    for needs, nodes in ((WorkerNeeds(2, "cuda", False), [HEAD]), (WorkerNeeds(5, None, False), [FOUR_GPUS])):
        with pytest.raises(tlt.TrajectoryError, match="needs a GPU each"):
            place(needs, nodes, may_grow=False)


def test_workers_use_the_device_of_a_loaded_model(model):
    assert worker_recipe(model, Settings(workers=2))[1]["device"] == model.cfg.device.split(":")[0]
    assert worker_recipe(model, Settings(workers=2, load={"device": "cuda"}))[1]["device"] == "cuda"


def test_workers_go_on_with_the_phases_of_one_process_under_the_users_metric(model, tmp_path, monkeypatch):
    def entropy(logits, prompts):
        return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)

    arguments = dict(sources="paired", metric=entropy, size=[4, 8], steps=1, n_batches=2, repeats=2)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Finder, "circuit", Mock(side_effect=KeyboardInterrupt))
        tlt.find_circuit(model, PAIRS, out=tmp_path, **arguments)
    shared = tlt.find_circuit(model, PAIRS, workers=2, out=tmp_path, **arguments)
    alone = tlt.find_circuit(model, PAIRS, **arguments)
    for name in ("kept", "kept_share", "circuit_metric"):
        close(shared[name].astype(float), alone[name].astype(float), 1e-3)
