"""One use of each library that the package needs. `make test-lowest` runs this on the lowest versions."""

import pandas as pd
import pytest
from click.testing import CliRunner
from oracle import close, oracle_of, same_numbers, scores_of

import tl_trajectory as tlt
from tl_trajectory.cli import main


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_tiny_model_is_traced_stored_and_drawn(load, folder, questions, family, tmp_path):
    run = tlt.trace(load(family), questions, out=tmp_path / "run")
    close(scores_of(run, questions[0]), oracle_of(folder(family), None).scores(questions[0]))
    same_numbers(tlt.load(tlt.save(run, tmp_path / "run.nc")), run)
    assert r"\toprule" in tlt.summary(run).latex()
    assert tlt.trace_steps(load(family), questions[0], "Dr. Li knows. Ask her.").n_steps[0] == 2
    tlt.report(run, tmp_path / "report.html")
    assert questions[0].id in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_the_command_line_reads_a_table(folder, suffix, tmp_path):
    table = pd.DataFrame({"question": ["Why?", "Café?"], "A": ["yes", "no"], "B": ["no", "yes"], "answer": ["A", "B"]})
    path = tmp_path / f"quiz.{suffix}"
    {"csv": table.to_csv, "xlsx": table.to_excel, "parquet": table.to_parquet}[suffix](path, index=False)
    result = CliRunner().invoke(main, f"trace --model {folder('gpt2')} --data {path} --out {tmp_path}/run --keep none")
    assert result.exit_code == 0, result.output
    assert tlt.load(tmp_path / "run").answer.values.tolist() == ["A", "B"]
