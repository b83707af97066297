"""The kinds of result that came with the third release still open and resume, with their numbers."""

import shutil

import frozen
import pytest
from frozen_3 import RELEASE, RESUMABLE, SCORED, kinds
from oracle import close, same_numbers

import tl_trajectory as tlt


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return frozen.load("llama", tmp_path_factory.mktemp("released"))


@pytest.mark.parametrize("name", sorted(path.stem for path in (RELEASE / "results").iterdir()))
def test_a_result_opens_and_is_what_the_code_still_gives(llama, name, tmp_path):
    released = tlt.load(RELEASE / "results" / f"{name}.nc")
    assert len(tlt.summary(released))
    options = {"out": shutil.copytree(RELEASE / "unfinished" / name, tmp_path / name)} if name in RESUMABLE else {}
    result = kinds(llama)[name](**options)
    # Rounding alone orders the cells that are 0, and chooses some of those that are audited.
    rounded = [name for name in released if name.startswith(("rank", "exact", "mean_exact", "audit", "confirmed"))]
    released = released.drop_vars([*rounded, "audited"], errors="ignore")
    same_numbers(result.drop_vars(result.variables.keys() - released.variables.keys()), released)


def test_an_edge_sweep_that_stopped_before_its_audit_resumes(llama, tmp_path):
    resumed = kinds(llama)["edge_sweep"](out=shutil.copytree(SCORED, tmp_path / "scored"))
    close(resumed.mean_shift, tlt.load(RELEASE / "results" / "edge_sweep.nc").mean_shift)
