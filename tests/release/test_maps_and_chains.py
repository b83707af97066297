"""The kinds of work that came with the second release still open and resume, with their numbers."""

import shutil

import frozen
import pytest
from frozen_2 import RELEASE, SOME, resumable
from oracle import same_numbers

import tl_trajectory as tlt


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return frozen.load("llama", tmp_path_factory.mktemp("released"))


def holds_the_released_numbers(result, name):
    released = tlt.load(RELEASE / "results" / f"{name}.nc")
    same_numbers(result.drop_vars(result.variables.keys() - released.variables.keys()), released)


@pytest.mark.parametrize("name", sorted(path.name for path in (RELEASE / "unfinished").iterdir()))
def test_an_unfinished_folder_resumes(llama, name, tmp_path):
    folder = shutil.copytree(RELEASE / "unfinished" / name, tmp_path / name)
    finished = list(folder.glob("shards/*.nc"))
    with pytest.raises(tlt.TrajectoryError, match="unfinished"):
        tlt.load(folder)
    work = (frozen.resumable(llama) | resumable(llama, RELEASE / "lens"))[name]
    holds_the_released_numbers(work(out=folder), name)
    assert finished and all(path.exists() for path in finished)


def test_an_early_exit_gives_the_released_numbers(llama):
    holds_the_released_numbers(tlt.early_exit(tlt.trace(llama, SOME)), "early_exit")
