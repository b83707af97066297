"""What opening a file of an earlier format adds to it, and what it then refuses."""

import shutil
from dataclasses import replace
from pathlib import Path

import frozen
import pytest

import tl_trajectory as tlt
from tl_trajectory.results.storage import netcdf
from tl_trajectory.results.storage.folder import RunFolder

FIXTURES = Path(__file__).parents[1] / "fixtures"


def released(release, name):
    return tlt.load(FIXTURES / f"release_{release}" / "results" / f"{name}.nc")


@pytest.fixture
def reopened(monkeypatch, tmp_path):
    """As if release 0.3 had saved the result."""

    def reopen(result):
        with monkeypatch.context() as patch:
            patch.setattr(netcdf, "FORMAT_VERSION", 2)
            path = tlt.save(result, tmp_path / "old.nc", overwrite=True)
        return tlt.load(path)

    return reopen


@pytest.mark.parametrize(("metric", "floor"), [("margin", 1e-3), ("kl", 1e-6), ("probability", None)])
def test_a_stored_sweep_gets_the_floor_that_its_noise_justifies(reopened, metric, floor):
    sweep = released(2, "patch_sweep").assign_attrs(noise=1e-3, metric=metric)
    del sweep.attrs["rounding_floor"]
    assert reopened(sweep).attrs.get("rounding_floor") == pytest.approx(floor)


def test_a_folder_gets_that_floor_but_the_checks_of_resuming_do_not(tmp_path):
    folder = shutil.copytree(FIXTURES / "release_2" / "unfinished" / "patch_sweep", tmp_path / "map")
    assert tlt.load(folder, partial=True).attrs["rounding_floor"] > 0
    assert "rounding_floor" not in RunFolder(folder).frame().attrs


def test_a_stored_verdict_is_withdrawn(reopened):
    sweep = reopened(released(3, "steering_sweep").assign(is_finding=True))
    assert not sweep.is_finding and "stored as a finding" in sweep.attrs["doubts"]


def test_a_run_of_the_earlier_joins_is_compared_only_on_equal_tokens(reopened, tmp_path):
    model = frozen.load("llama", tmp_path)
    prompts = frozen.QUESTIONS[:4]
    other = tlt.trace(model, [replace(own, text=own.text + "\n") for own in prompts], keep=())
    for old in (released(2, "run"), reopened(released(1, "run"))):
        assert not tlt.compare(old, tlt.trace(model, prompts, keep=())).flipped.any()
        for pair in ((old, other), (other, old)):
            with pytest.raises(tlt.TrajectoryError, match="Trace the earlier one again"):
                tlt.compare(*pair)
    assert "tokenization" in tlt.compare(released(1, "run"), released(2, "chat_run")).attrs["differences"]
