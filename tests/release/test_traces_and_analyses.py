"""What the first release stored still opens and resumes, and its numbers stand."""

import json
import shutil
from pathlib import Path

import frozen
import pytest
import xarray as xr
from oracle import close, same_numbers

import tl_trajectory as tlt

RELEASE = Path(__file__).parents[1] / "fixtures" / "release_1"
RESULTS = sorted(path.stem for path in (RELEASE / "results").iterdir())
UNFINISHED = sorted(path.name for path in (RELEASE / "unfinished").iterdir())
# The release's intervals of these did not cover, and its test of spans did not keep its level. The estimates stand.
UNDERCOVERED = """coherence held_out_coherence update_size r2 mean_shift positive_share accuracy_shift mean_choice_shift
mean_final_shift mean_commitment_shift mean_margin_shift role_mean same_choice_share same_regime_share label_preference
mean_live_shift mean_replay_shift live_positive_share replay_positive_share sign_agreement correlation""".split()
CORRECTED = ["role_p_value", *(name + end for name in UNDERCOVERED for end in ("_low", "_high"))]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return frozen.load("llama", tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def analyses(llama):
    return frozen.analyses(llama)


def holds_the_released_numbers(result, name):
    released = tlt.load(RELEASE / "results" / f"{name}.nc")
    if isinstance(released, xr.DataArray):
        result, released = result.to_dataset(), released.to_dataset()
    released = released.drop_vars(CORRECTED, errors="ignore")
    same_numbers(result.drop_vars(result.variables.keys() - released.variables.keys()), released)


@pytest.mark.parametrize("name", sorted(set(RESULTS) - set(UNFINISHED)))
def test_an_analysis_gives_the_released_numbers(analyses, name):
    holds_the_released_numbers(analyses[name], name)


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_folder_resumes(llama, name, tmp_path):
    folder = shutil.copytree(RELEASE / "unfinished" / name, tmp_path / name)
    finished = {path: path.read_bytes() for path in folder.glob("shards/*.nc")}
    with pytest.raises(tlt.TrajectoryError, match="unfinished"):
        tlt.load(folder)
    for _ in range(2):
        holds_the_released_numbers(frozen.resumable(llama)[name](out=folder), name)
    holds_the_released_numbers(tlt.load(folder), name)
    assert finished and all(path.read_bytes() == content for path, content in finished.items())


@pytest.mark.parametrize("name", UNFINISHED)
def test_a_released_part_merges_with_a_new_one(llama, name, tmp_path):
    old = shutil.copytree(RELEASE / "unfinished" / name, tmp_path / "old")
    frozen.resumable(llama)[name](out=tmp_path / "new", shard=(1, 2))
    holds_the_released_numbers(tlt.merge([old, tmp_path / "new"], tmp_path / "first"), name)
    holds_the_released_numbers(tlt.merge([tmp_path / "new", old], tmp_path / "second"), name)


@pytest.mark.parametrize(("family", "stack"), frozen.MODELS)
def test_the_numbers_of_each_family(family, stack, tmp_path):
    released = json.loads((RELEASE / "numbers" / f"{family}_{stack or 'default'}.json").read_text())
    calculations = frozen.calculations(frozen.load(family, tmp_path), stack)
    assert len(released) > 10
    for name, values in released.items():
        close(calculations[name](), values)
