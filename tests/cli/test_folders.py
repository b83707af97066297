"""No command writes into what another has written, unless it is asked to."""

import shutil
from itertools import permutations

import pytest
from click.testing import CliRunner

import tl_trajectory as tlt
from tl_trajectory.cli import main, output

WORK = "--model {model} --data sample:questions --first 12 --instruction Pick."
COMMANDS = {
    "run": f"trace {WORK}",
    "experiment": f"skip-sweep {WORK} --width 1 --windows paper",
    "merged": "merge {root}/source",
    "analysis": "early-exit {root}/source",
    "other analysis": "margins {root}/source --competitor final",
    "lens": f"fit-lens {WORK}",
    "probe": "fit-probe {root}/source --label answer --k 1",
    "report": "report {root}/source",
}


def files(path):
    found = [path] if path.is_file() else path.rglob("*")
    return {file: file.read_bytes() for file in found if file.is_file() and file.suffix != ".lock"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("written")


@pytest.fixture(scope="module")
def call(model, folder, root):
    def call(name, out, *flags):
        command = COMMANDS[name].format(model=folder("llama"), root=root).split()
        return CliRunner().invoke(main, [*command, "--out", str(out), *flags], catch_exceptions=False)

    tlt.trace(model, tlt.sample_prompts(first=8), out=root / "source")
    with pytest.MonkeyPatch.context() as patch:  # figures are slow to draw
        patch.setattr(
            output, "files_of", lambda result, _: {"summary.csv": result.attrs["kind"].encode()}
        )  # no figures
        for name in COMMANDS:
            assert call(name, root / name).exit_code == 0
        yield call


@pytest.mark.parametrize(("first", "second"), list(permutations(COMMANDS, 2)))
def test_every_pair_is_refused(call, root, first, second, tmp_path):
    copy = shutil.copytree if (root / first).is_dir() else shutil.copy
    copy(root / first, out := tmp_path / "out")
    before = files(out)
    assert call(second, out).exit_code == 1
    assert files(out) == before


@pytest.mark.parametrize(
    ("first", "second"), [("run", "lens"), ("analysis", "lens"), ("lens", "run"), ("lens", "analysis")]
)
def test_overwrite_replaces_only_the_tables_of_other_work(call, root, first, second, tmp_path):
    out = shutil.copytree(root / first, tmp_path / "out")
    work = {path: content for path, content in files(out).items() if path.suffix in (".nc", ".pt")}
    assert call(second, out, "--overwrite").exit_code == 0
    assert (out / "summary.csv").read_bytes() == (root / second / "summary.csv").read_bytes()
    assert work.items() <= files(out).items()


def test_from_python(call, model, questions, root):
    before = files(root / "lens")
    for work in (tlt.trace, tlt.trace_steps):
        with pytest.raises(tlt.TrajectoryError, match="holds a lens"):
            work(model, questions, out=root / "lens")
    assert files(root / "lens") == before
    with pytest.raises(tlt.TrajectoryError, match="holds a run"):
        tlt.fit_lens(model, questions).save(root / "run")
