"""Run folders, resuming, shards and Ray."""

import errno
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from oracle import close, same_numbers

import tl_trajectory as tlt
from tl_trajectory.results.storage.folder import RunFolder
from tl_trajectory.work import tasks

KEEP = ("states", "vocabulary")
EXPERIMENTS = {
    "skip": lambda model, prompts, **options: tlt.skip_sweep(model, prompts, 2, **options),
    "spans": tlt.span_effects,
    "order": tlt.order_control,
    "live": lambda model, prompts, **options: tlt.substitution_sweep(
        model, "mlp", [2], targets=prompts, sources=prompts[:3], **options
    ),
}


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(tasks, "CHUNK_PROMPTS", 6)


def shards(path):
    return {shard.name for shard in RunFolder(path).shards()}


def test_a_folder_equals_memory_and_is_read_lazily(model, prompts, run, tmp_path):
    tlt.trace(model, prompts, keep=KEEP, out=tmp_path)
    found = tlt.load(tmp_path)
    tlt.summary(found)
    same_numbers(tlt.aggregate(found, by="subject"), tlt.aggregate(run, by="subject"))
    close(
        tlt.similarity(found, by="subject", permutations=9).gap, tlt.similarity(run, by="subject", permutations=9).gap
    )
    for key in (
        {"prompt": [7, 2, 7]},
        {"prompt": 3, "layer": 1},
        {"prompt": slice(None, None, -3), "axis": [4, 1], "layer": slice(1, 3)},
    ):
        close(found.state.isel(key), run.state.isel(key))
    assert len(shards(tmp_path)) > 5 and not found.state.variable._in_memory
    same_numbers(tlt.load(tlt.save(found, tmp_path / "one.nc")), run)


def test_a_finished_folder_computes_only_a_few_prompts(model, prompts, tmp_path):
    calls = []
    count = tlt.Hook("blocks.0.hook_mlp_out", lambda x, hook: calls.append(1), position="decision")
    first = tlt.trace(model, prompts, edits=count, out=tmp_path)
    calls.clear()
    assert tlt.trace(model, prompts, edits=count, out=tmp_path, batch_size=3).identical(first)
    assert len(calls) == 4


def test_other_work_is_refused_by_name(model, load, prompts, tmp_path):
    def steering(size):
        return tlt.Hook("blocks.0.hook_resid_post", lambda x, hook: x + size, position="decision")

    same = {"model": model, "prompts": prompts[:5], "edits": steering(1), "out": tmp_path}
    tlt.trace(**same)
    before = shards(tmp_path)
    for change, message in (
        ({"lens": "raw"}, "lens: norm against raw"),
        ({"model": load("qwen2")}, "weights"),
        ({"edits": steering(2)}, "edits"),
        ({"bos": False}, "tokenization"),
        ({"prompts": prompts[:6]}, f"5 against 6.*{prompts[5].id}"),
        (
            {"prompts": [replace(prompts[0], text=prompts[0].text + " "), *prompts[1:5]]},
            f"text of prompt {prompts[0].id}",
        ),
        ({"prompts": [replace(prompts[0], meta={"subject": "x"}), *prompts[1:5]]}, "subject of prompt"),
    ):
        with pytest.raises(tlt.TrajectoryError, match=message):
            tlt.trace(**same | change)
    with (
        model.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: x)]),
        pytest.raises(tlt.TrajectoryError, match="not resumed"),
    ):
        tlt.trace(**same)
    assert shards(tmp_path) == before
    assert tlt.trace(**same, lens="raw", overwrite=True).attrs["lens"] == "raw" and not shards(tmp_path) & before


def test_sigkill_at_several_points(folder, model, prompts, run, tmp_path):
    script = f"""
import time, tl_trajectory as tlt
from tl_trajectory.work import tasks
tasks.CHUNK_PROMPTS = 1
prompts = tlt.sample_prompts(limit=40, stratify="subject", template=tlt.Template("Pick."))
tlt.trace({folder("llama")!r}, prompts, keep={KEEP}, out={str(tmp_path)!r})
"""
    for n in (0, 5, 17):
        with subprocess.Popen([sys.executable, "-c", script]) as process:
            while not ((tmp_path / "manifest.json").exists() and len(shards(tmp_path)) >= n):
                assert process.poll() is None
                time.sleep(0.002)
            process.send_signal(signal.SIGKILL)
        with pytest.raises(tlt.TrajectoryError, match="unfinished"):
            tlt.load(tmp_path)
    kept = shards(tmp_path)
    same_numbers(tlt.trace(model, prompts, keep=KEEP, out=tmp_path, batch_size=3, layout="plain"), run)
    assert kept < shards(tmp_path)


def test_a_full_disk(model, prompts, run, tmp_path, monkeypatch):
    write = Path.write_bytes

    def limited(path, content):
        if len(shards(tmp_path)) >= 2:
            write(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(tlt.TrajectoryError, match="No space left"):
        patch.setattr(Path, "write_bytes", limited)
        tlt.trace(model, prompts, keep=KEEP, out=tmp_path)
    assert len(list((tmp_path / "shards").iterdir())) == 2
    with monkeypatch.context() as patch, pytest.raises(tlt.TrajectoryError, match="needs about"):
        patch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=1000))
        tlt.trace(model, prompts, keep=KEEP, out=tmp_path)
    same_numbers(tlt.trace(model, prompts, keep=KEEP, out=tmp_path), run)


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"\x55" + data[-8:]])
def test_a_damaged_shard_is_named_and_redone(model, prompts, run, tmp_path, damage):
    tlt.trace(model, prompts, keep=KEEP, out=tmp_path)
    shard = RunFolder(tmp_path).shards()[1]
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(tlt.TrajectoryError, match=f"{shard.name} is damaged"):
        tlt.load(tmp_path)
    with pytest.warns(tlt.TrajectoryWarning, match=shard.name):
        same_numbers(tlt.trace(model, prompts, keep=KEEP, out=tmp_path), run)


def test_one_edited_weight_is_other_work(folder, prompts, tmp_path):
    model = tlt.load_model(folder("llama"))
    tlt.trace(model, prompts[:2], out=tmp_path)
    model.original_model.model.layers[1].mlp.down_proj.weight.data[0, 1] = 0
    with pytest.raises(tlt.TrajectoryError, match="weights"):
        tlt.trace(model, prompts[:2], out=tmp_path)


def test_a_second_writer_is_refused(model, prompts, tmp_path):
    tlt.trace(model, prompts, out=tmp_path, shard=(0, 2))
    script = """
import contextlib, sys
from tl_trajectory.results.storage import folder, writer
with contextlib.ExitStack() as stack:
    with writer.claimed(folder.RunFolder(sys.argv[1]), (0, 2), until=stack):
        pass
    print(flush=True)
    input()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        for options in ({}, {"shard": (0, 2)}, {"shard": (1, 2), "overwrite": True}):
            with pytest.raises(tlt.TrajectoryError, match="Another process"):
                tlt.trace(model, prompts, out=tmp_path, **options)
        tlt.trace(model, prompts, out=tmp_path, shard=(1, 2))
        writer.communicate(b"\n")
    assert tlt.load(tmp_path).sizes["prompt"] == 40


def test_merged_shards_equal_one_run(model, prompts, run, tmp_path):
    parts = [tlt.trace(model, prompts, keep=KEEP, out=tmp_path / str(i), shard=(i, 3)) for i in range(3)]
    assert sum(part.sizes["prompt"] for part in parts) == 40
    with pytest.raises(tlt.TrajectoryError, match="unfinished: 13 of 40"):
        tlt.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "all")
    same_numbers(tlt.merge([tmp_path / "2"], tmp_path / "all"), run)
    tlt.trace(model, prompts, out=tmp_path / "other", shard=(0, 3))
    with pytest.raises(tlt.TrajectoryError, match="different work: keep"):
        tlt.merge([tmp_path / "0", tmp_path / "other"], tmp_path / "bad")


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_experiments_resume_and_merge(model, prompts, tmp_path, name):
    experiment, some = EXPERIMENTS[name], prompts[:9]
    whole = experiment(model, some)
    for i in range(2):
        experiment(model, some, out=tmp_path / "split", shard=(i, 2))
    same_numbers(tlt.load(tmp_path / "split"), whole)
    tlt.merge(tmp_path / "split")
    experiment(model, some, out=tmp_path / "resumed", shard=(1, 2))
    experiment(model, some, out=tmp_path / "resumed")
    for path in ("split", "resumed"):
        same_numbers(tlt.load(tmp_path / path), whole)


def test_chunks_keep_to_their_time(run):
    chunks = tasks.Chunks(tasks.Outline(run, np.arange(99), np.full(99, 100), 1), np.arange(99), 100)
    chunks.most, seconds = 99, []
    while (rows := chunks.take()) is not None:
        seconds.append(len(rows) * 2.0)
        chunks.took(rows, seconds[-1])
    assert sum(seconds) == 198 and 10 < max(seconds) <= 15


@pytest.mark.parametrize("name", [*EXPERIMENTS, "trace"])
def test_no_result_variable_hides_a_metadata_field(model, prompts, name):
    work = EXPERIMENTS.get(name, lambda *args: tlt.trace(*args, keep=(*KEEP, "residual", "heads")))
    clean = work(model, [replace(prompt, meta={}) for prompt in prompts[:3]])
    names = {*clean.variables, *clean.dims}
    found = work(model, [replace(prompt, meta=dict.fromkeys(names, "mine")) for prompt in prompts[:3]])
    assert {name for name in names if f"meta_{name}" not in found} == set()
