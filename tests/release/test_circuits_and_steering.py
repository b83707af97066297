"""The kinds of result that came with the third release still open and resume, with their numbers."""

import shutil

import frozen
import pytest
from frozen_3 import PAIRS, RELEASE, RESUMABLE, SCORED, kinds, searches
from oracle import close, same_numbers

import tl_trajectory as tlt


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return frozen.load("llama", tmp_path_factory.mktemp("released"))


@pytest.fixture
def stored_direction(name, monkeypatch):
    """A sweep gets the released direction, since the controls of a new one are others."""
    if name == "steering_sweep":
        monkeypatch.setattr(tlt, "find_direction", lambda *_: tlt.load(RELEASE / "results" / "direction.nc"))


@pytest.mark.parametrize("name", sorted(path.stem for path in (RELEASE / "results").iterdir()))
def test_a_result_opens_and_is_what_the_code_still_gives(llama, name, stored_direction, tmp_path):
    released = tlt.load(RELEASE / "results" / f"{name}.nc")
    assert len(tlt.summary(released))
    options = {"out": shutil.copytree(RELEASE / "unfinished" / name, tmp_path / name)} if name in RESUMABLE else {}
    if name == "completions":  # a seed now gives other samples, which must not be mixed with these
        assert len(tlt.load(options["out"], partial=True).completion)
        with pytest.raises(tlt.TrajectoryError, match="a release in which a seed gives other texts"):
            kinds(llama)[name](**options)
        options = {}
        released = released.drop_vars("setup_hash completion n_new_tokens hit_limit log_probability new_id".split())
    result = kinds(llama)[name](**options)
    # Rounding alone orders the cells that are 0, and chooses some of those that are audited.
    rounded = [name for name in released if name.startswith(("rank", "exact", "mean_exact", "audit", "confirmed"))]
    released = released.drop_vars([*rounded, "audited", "control_direction"], errors="ignore")
    if name == "inside_run":  # the release gave every dictionary of lambdas one fingerprint
        released = released.drop_vars("setup_hash")
    same_numbers(result.drop_vars(result.variables.keys() - released.variables.keys()), released)


def test_the_short_controls_of_a_released_direction_give_no_verdict(llama):
    direction, stored = (tlt.load(RELEASE / "results" / f"{name}.nc") for name in ("direction", "steering_sweep"))
    with pytest.warns(tlt.TrajectoryWarning, match="no verdict"):
        fresh = tlt.steering_sweep(llama, PAIRS, direction, layers=[1], doses=[2], texts=["Who is it?"], n_examples=0)
    for sweep in (stored, fresh):
        large = sweep.assign(shift=0 * sweep["shift"] + 100 * sweep.dose, loss_rise=0 * sweep.loss_rise)
        assert "no finding, since the controls were not scaled" in tlt.summary(large).attrs["caveats"][-1]
        assert "shuffled labels" not in tlt.plot.steering(sweep).get_legend_handles_labels()[1]


def test_an_edge_sweep_that_stopped_before_its_audit_resumes(llama, tmp_path):
    resumed = kinds(llama)["edge_sweep"](out=shutil.copytree(SCORED, tmp_path / "scored"))
    close(resumed.mean_shift, tlt.load(RELEASE / "results" / "edge_sweep.nc").mean_shift)


@pytest.mark.parametrize("name", sorted(path.name for path in (RELEASE / "finished").iterdir()))
def test_a_finished_folder_is_returned_as_it_is(llama, name, stored_direction, tmp_path):
    folder = shutil.copytree(RELEASE / "finished" / name, tmp_path / name)
    released = tlt.load(folder)
    again = searches(llama)[name](out=folder)
    same_numbers(again[list(released)], released)


def test_a_circuit_whose_search_was_stored_is_tested(llama, tmp_path):
    resumed = searches(llama)["learned_circuit"](out=shutil.copytree(RELEASE / "searched", tmp_path / "searched"))
    released = tlt.load(RELEASE / "finished" / "learned_circuit")
    close(resumed.circuit_metric, released.circuit_metric)
    circuits = [tlt.Circuit(given, "paired") for given in (RELEASE / "circuit.json", resumed)]
    close(*(tlt.trace(llama, PAIRS, edits=circuit).score for circuit in circuits))


def test_a_lens_is_still_its_models(llama):
    close(
        *(
            tlt.trace(llama, frozen.QUESTIONS, lens=lens).score
            for lens in (RELEASE / "lens", tlt.fit_lens(llama, frozen.QUESTIONS))
        )
    )
