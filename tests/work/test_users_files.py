"""Files that are not ours are never touched, and a part never erases the others."""

import pytest
from oracle import same_numbers

import tl_trajectory as tlt

THEIRS = ["shards/climate.nc", ".draft.partial", f"deep/.{'0' * 32}.partial", "summary.csv", "figures/margins.png"]


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text('{"format_version": 1, "name": "mine"}')


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("clash", [["manifest.json"], ["manifest.json", ".start.lock", "prompts.nc"], []])
def test_another_programs_folder_is_left_as_it_is(model, questions, tmp_path, clash, overwrite):
    plant(tmp_path, THEIRS + clash)
    before = files(tmp_path)
    with pytest.raises(tlt.TrajectoryError, match="is no run folder"):
        tlt.trace(model, questions, out=tmp_path, overwrite=overwrite)
    with pytest.raises(tlt.TrajectoryError, match="is no run folder"):
        tlt.skip_sweep(model, questions, 1, windows="paper", out=tmp_path, overwrite=overwrite)
    assert files(tmp_path) == before


def test_the_users_files_in_a_run_folder_stay(model, questions, tmp_path):
    tlt.trace(model, questions, out=tmp_path, shard=(0, 2))
    before = files(tmp_path)
    plant(tmp_path, [*THEIRS, "result.nc"])
    theirs = files(tmp_path).items() - before.items()
    plant(tmp_path, [killed := f"shards/.{'a' * 32}.partial"])
    with pytest.raises(tlt.TrajectoryError, match="other work"):
        tlt.trace(model, questions[:3], out=tmp_path)
    assert (tmp_path / killed).exists()
    tlt.trace(model, questions, out=tmp_path)
    tlt.trace(model, questions[:3], out=tmp_path, overwrite=True)
    with pytest.raises(tlt.TrajectoryError, match="would be replaced"):
        tlt.span_effects(model, questions, out=tmp_path, overwrite=True)
    assert theirs <= files(tmp_path).items() and not (tmp_path / killed).exists()


def test_a_damaged_manifest_can_be_overwritten(model, questions, tmp_path):
    tlt.trace(model, questions, out=tmp_path)
    (tmp_path / "manifest.json").write_text("{")
    with pytest.raises(tlt.TrajectoryError, match="lost its manifest"):
        tlt.trace(model, questions, out=tmp_path)
    assert tlt.trace(model, questions[:2], out=tmp_path, overwrite=True).sizes["prompt"] == 2


@pytest.mark.parametrize("earlier_parts", [[(0, 2), (1, 2)], [None]])
def test_overwriting_a_part_redoes_only_that_part(model, questions, tmp_path, earlier_parts, capsys):
    for part in earlier_parts:
        tlt.trace(model, questions, out=tmp_path, shard=part)
    capsys.readouterr()
    tlt.trace(model, questions, out=tmp_path, shard=(1, 2), overwrite=True)
    assert "3 of 3 prompts to run" in capsys.readouterr().err
    with pytest.raises(tlt.TrajectoryError, match="Other parts are stored there"):
        tlt.trace(model, questions, lens="raw", out=tmp_path, shard=(0, 2), overwrite=True)
    same_numbers(tlt.load(tmp_path), tlt.trace(model, questions))


def test_a_part_in_a_folder_of_its_own_can_start_again(model, questions, tmp_path):
    tlt.trace(model, questions, out=tmp_path, shard=(1, 2))
    assert tlt.trace(model, questions, lens="raw", out=tmp_path, shard=(1, 2), overwrite=True).attrs["lens"] == "raw"
