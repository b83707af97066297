import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.cli import main


@pytest.fixture
def call(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(command, code=0):
        data = "--model {m} --data sample:questions --limit 40 --stratify subject --instruction Pick."
        result = CliRunner().invoke(
            main, shlex.split(command.replace("{work}", data).format(m=folder("llama"))), catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result.output

    return call


def test_trace_and_every_analysis(call, run, tmp_path):
    assert "accuracy" in call("trace {work} --out run --keep states --keep vocabulary")
    close(tlt.load("run").margin, run.margin)
    assert (tmp_path / "run/figures/contributions.png").exists() and (tmp_path / "run/prompt.csv").exists()
    assert "physics" in call("summary run --by subject")
    call("aggregate run --by subject --out geometry")
    close(tlt.load("geometry").coherence, tlt.aggregate(run, by="subject").coherence)
    assert "exists" in call("aggregate run --out geometry", 1)
    assert "end_to_end" in call("similarity run --by subject --permutations 50 --out similar")
    assert "top" in call("tokens geometry --model {m} --top 1 --out tokens")
    assert "biology − physics" in call("tokens similar --model {m} --contrast biology physics")
    assert "span_token_variance" in call("token-map run --model {m} --token A --out map")
    assert "shuffled" in call("probe run --label subject --k 1 --out sweep")
    call("fit-probe run --label subject --k 2 --out probe.nc")
    assert "probability" in call("apply-probe {work} --probe probe.nc --out scored")
    call("trace {work} --out skipped --skip-blocks 1-2 --keep none")
    assert "SkipBlocks(layers=(1, 2))" in call("compare run skipped --out change")
    assert "n_pairs" in call("replay run --component mlp --layers 2-3 --floor 0 --out replayed")


def test_every_experiment(call, tmp_path):
    for i in range(2):
        assert "merge" in call(f"skip-sweep {{work}} --width 2 --out part{i} --shard {i}/2")
    assert "flip_share" in call("merge part0 part1 --out skips")
    assert "same_answer" in call(
        "substitution-sweep {work} --component mlp --layers 3 --floor 0 --targets 4 --out live"
    )
    assert "pure noise" in call("span-effects {work} --span question --span option_A --threshold 0.05 --out spans")
    assert "same_choice_share" in call("order-control {work} --out order")
    assert all((tmp_path / name / "summary.csv").exists() for name in ("skips", "live", "spans", "order"))
    call("demo --model {m} --limit 8 --out demo")
    call("report demo --out page.html")
    assert (tmp_path / "demo/report.html").read_bytes() == (tmp_path / "page.html").read_bytes()


def test_check_and_read(call):
    assert "packed layout               yes" in call("check {m}")
    assert "128 prompts" in call("read --data sample:questions")


def test_errors_have_no_traceback(call):
    assert call("trace --model {m} --data missing.csv --out x", 1) == "Error: missing.csv does not exist.\n"
    assert "Layer 9 is out of range" in call("trace {work} --out x --skip-blocks 9", 1)
    assert "not a list such as" in call("trace {work} --out x --skip-blocks 3-1", 2)


def test_help_imports_nothing_heavy():
    found = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tl_trajectory", "trace", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--model" in found.stdout and not any(f" {name}\n" in found.stderr for name in ("torch", "numpy", "xarray"))


def test_a_users_own_tables_are_not_replaced(call, tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    assert "already holds summary.csv" in call("trace {work} --out .", 1)
    assert (tmp_path / "summary.csv").read_text() == "mine"


def test_a_refused_folder_with_a_users_own_table_gains_no_file(call, tmp_path):
    call("trace {work} --out out")
    (tmp_path / "out/.outputs.json").unlink()
    (tmp_path / "out/summary.csv").write_text("mine")
    assert "holds other work" in call("skip-sweep {work} --width 2 --out out", 1)
    assert not (tmp_path / "out/.outputs.json").exists()


@pytest.mark.parametrize("has_record", [True, False])
def test_overwriting_leaves_nothing_of_the_old_result(call, tmp_path, has_record):
    def outputs(name):
        return {path.name for pattern in ("*.csv", "figures/*") for path in (tmp_path / name).glob(pattern)}

    call("order-control {work} --out out")
    call("skip-sweep {work} --width 2 --out fresh")
    (tmp_path / "out/figures/mine.png").write_text("mine")
    if not has_record:  # as the first release left its folders
        (tmp_path / "out/.outputs.json").unlink()
    call("skip-sweep {work} --width 2 --out out --overwrite")
    assert outputs("out") == outputs("fresh") | {"mine.png"}
