"""Every file and folder that a release stored opens whole."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
from frozen_4 import RELEASE
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.analysis.catalog import kinds

FIXTURES = Path(__file__).parents[1] / "fixtures"
FILES = sorted(
    [
        *FIXTURES.glob("*.nc"),
        *FIXTURES.glob("*/results/*.nc"),
        *FIXTURES.glob("*/lens/*.nc"),
        *FIXTURES.glob("*/analyses/*.nc"),
    ]
)
FOLDERS = sorted([FIXTURES / "folder_v1", *FIXTURES.glob("*/finished/*")])


def named(path):
    return path.relative_to(FIXTURES).as_posix()


def stored_in(path):
    """Each variable's name and values, read without the package."""
    with h5py.File(path) as file:
        for item in file.values():
            if "tlt_variable" in item.attrs:
                name, _, encoding, _ = json.loads(item.attrs["tlt_variable"])
                yield name, item.asstr()[...] if encoding == "text" else item[...] if encoding == "number" else None


def holds_all_of(path, result, rows=None):
    dataset = result.to_dataset(name="data_array") if isinstance(result, xr.DataArray) else result
    dataset = dataset if rows is None else dataset.isel(prompt=rows).assign(prompt_row=("prompt", rows))
    for name, values in stored_in(path):
        assert name in dataset.variables
        if values is not None and name != "setup_hash":  # which is made again, from all the settings
            np.testing.assert_array_equal(dataset[name], values)


@pytest.mark.parametrize("path", FILES, ids=named)
def test_a_file_opens_whole(path, tmp_path):
    result = tlt.load(path)
    holds_all_of(path, result)
    assert tlt.load(tlt.save(result, tmp_path / "again.nc")).identical(result)
    assert len(tlt.summary(result)) > 0


@pytest.mark.parametrize("path", FOLDERS, ids=named)
def test_a_finished_folder_opens_whole(path, tmp_path):
    result = tlt.load(shutil.copytree(path, tmp_path / "copy"))
    for file in path.glob("*.nc"):
        holds_all_of(file, result)
    for shard in path.glob("shards/*.nc"):
        holds_all_of(shard, result, dict(stored_in(shard))["prompt_row"])
    assert len(tlt.summary(result)) > 0


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*/unfinished/*")), ids=named)
def test_an_unfinished_folder_opens_on_request(path):
    before = {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
    with pytest.raises(tlt.TrajectoryError, match="unfinished.*partial=True"):
        tlt.load(path)
    part, whole = tlt.load(path, partial=True), tlt.load(path.parents[1] / "results" / f"{path.name}.nc")
    n, total = part.sizes["prompt"], whole.sizes["prompt"]
    assert 0 < n < total and part.attrs["unfinished"] == f"{n} of {total}"
    for name in kinds()[whole.attrs["kind"]].evidence:
        if name in whole:
            close(part[name], whole[name][:n])
    assert len(tlt.summary(part)) > 0
    assert before == {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_every_kind_has_a_file_of_a_release():
    assert {tlt.load(path).attrs["kind"] for path in [*FILES, RELEASE / "finished/circuit/scores"]} == set(kinds())
