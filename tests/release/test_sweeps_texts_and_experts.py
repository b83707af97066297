"""The kinds of result that came with the fourth release still open and resume, with their numbers."""

import shutil

import frozen
import pytest
import xarray as xr
from frozen_4 import RELEASE, kinds, with_phases
from oracle import close, same_numbers

import tl_trajectory as tlt


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [frozen.load(family, tmp_path_factory.mktemp("released")) for family in ("llama", "mixtral")]


@pytest.mark.parametrize("name", sorted(path.stem for path in (RELEASE / "results").iterdir()))
def test_a_result_opens_and_is_what_the_code_still_gives(models, name):
    released = tlt.load(RELEASE / "results" / f"{name}.nc")
    result = kinds(*models)[name]()
    assert len(tlt.summary(released))
    if isinstance(released, xr.DataArray):
        close(result, released)
    else:
        same_numbers(result[list(released)], released)


def test_a_folder_resumes_from_its_phases(models, tmp_path):
    released = RELEASE / "finished" / "circuit"
    for phase in ("scores", "searches"):
        shutil.copytree(released / phase, tmp_path / phase)
    close(with_phases(models[0], tmp_path).circuit_metric, tlt.load(released).circuit_metric)
