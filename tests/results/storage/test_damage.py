"""Damage is noticed, and a full disk is an ordinary error."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tl_trajectory as tlt
from tl_trajectory.results.storage import netcdf

RELEASE = Path(__file__).parents[2] / "fixtures" / "release_1"


def flip(path, content, index, bit=0x80):
    damaged = bytearray(content)
    damaged[index] ^= bit
    path.write_bytes(damaged)


def test_any_flipped_bit_is_noticed(run, tmp_path):
    path = tlt.save(run.isel(prompt=[0, 1]), tmp_path / "run.nc")
    content = path.read_bytes()
    sign_of_a_margin = content.index(run.margin.values[0].tobytes()) + 7
    anywhere = np.random.default_rng(0).integers(len(content), size=200)
    for index in [sign_of_a_margin, *anywhere, *range(len(content) - 100, len(content))]:
        flip(path, content, index, 1 << (index % 8))
        with pytest.raises(tlt.TrajectoryError, match="damaged"):
            tlt.load(path)
    path.write_bytes(content[:-1])
    with pytest.raises(tlt.TrajectoryError, match="damaged"):
        tlt.load(path)


@pytest.mark.parametrize("name", ["prompts.nc", "result.nc"])
def test_a_flipped_bit_in_a_folder_is_noticed(model, questions, tmp_path, name):
    tlt.span_effects(model, questions, out=tmp_path)
    content = (tmp_path / name).read_bytes()
    flip(tmp_path / name, content, content.index(b"What is 1+1?"), 1)
    with pytest.raises(tlt.TrajectoryError, match=f"{name} is damaged"):
        tlt.load(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_saving_to_a_full_disk_is_an_error_and_no_crash(tmp_path):
    script = f"""
import resource, signal, tl_trajectory as tlt
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
run = tlt.load({str(RELEASE / "results" / "whole_run.nc")!r})
for limit in (0, 500, 5000, 20000, 60000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        tlt.save(run, "run.nc")
    except tlt.TrajectoryError as error:
        print(error)
"""
    ended = subprocess.run([sys.executable, "-B", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert ended.stdout.count("Could not write run.nc") == 5
    assert list(tmp_path.iterdir()) == []


def test_a_later_format_still_reads_version_1(monkeypatch, tmp_path):
    monkeypatch.setattr(netcdf, "FORMAT_VERSION", 4)
    assert tlt.load(RELEASE / "results" / "run.nc").sizes["prompt"] == 4
    assert tlt.load(shutil.copytree(RELEASE.parent / "folder_v1", tmp_path / "folder")).sizes["prompt"] == 3
