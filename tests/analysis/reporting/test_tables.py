"""Named conditions, and tables for a paper."""

import pandas as pd
import pytest
from click.testing import CliRunner
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.analysis.reporting.tables import IntervalTable
from tl_trajectory.cli import main

TABLE = IntervalTable(
    {"n": [40, 7], "share": [0.5, -0.25], "share_low": [0.4, float("nan")], "share_high": [0.6, float("nan")]},
    pd.Index(["a_b & 5%", "<b>|\\x\n"], name="condition"),
)


def test_estimates_print_with_their_intervals_and_stay_numbers():
    for table in (TABLE, TABLE.T, TABLE.round(2).iloc[:1]):
        assert "0.500 [0.400, 0.600]" in repr(table) and "share_low" not in repr(table) and "40." not in repr(table)
    assert "&lt;b&gt;" in TABLE._repr_html_() and TABLE.share_low.iloc[0] == 0.4


def test_latex_and_markdown_escape_text():
    assert TABLE.latex(2).splitlines()[4:6] == [
        r"a\_b \& 5\% & 40 & 0.50 {[}0.40, 0.60{]} \\",
        r"\textless{}b\textgreater{}\textbar{}\textbackslash{}x & 7 & $-$0.25 \\",
    ]
    assert TABLE.markdown(2).splitlines() == [
        "| condition | n | share |",
        "| --- | ---: | ---: |",
        r"| a_b \& 5% | 40 | 0.50 [0.40, 0.60] |",
        r"| \<b\>\|\\x | 7 | -0.25 |",
    ]


def test_summary_takes_named_conditions(run):
    halves = {0.5: run.isel(prompt=slice(10)), "rest": run.isel(prompt=slice(10, None))}
    table = tlt.summary(halves)
    assert table.index.name == "condition" and table.n.to_dict() == {0.5: 10, "rest": 30}
    assert tlt.summary(halves, by="subject").index.names == ["condition", "group"]
    exits = tlt.summary({name: tlt.early_exit(half) for name, half in halves.items()})
    close(exits.accuracy["rest", 3], halves["rest"].correct.mean())
    assert list(tlt.summary({name: tlt.compare(half, half) for name, half in halves.items()}).index) == [0.5, "rest"]
    with pytest.raises(tlt.TrajectoryError, match="no conditions"):
        tlt.summary({})


def test_the_command_line_writes_tables_and_vector_figures(folder, tmp_path):
    def call(command):
        result = CliRunner().invoke(main, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    trace = f"trace --model {folder('llama')} --data sample:questions --first 3 --keep none --out {tmp_path}"
    call(f"{trace} --format pdf --format svg")
    assert (tmp_path / "figures/margins.pdf").read_bytes().startswith(b"%PDF") and not [*tmp_path.glob("figures/*.png")]
    assert "<svg" in (tmp_path / "figures/margins.svg").read_text("utf-8")
    run, tidy = tlt.load(tmp_path), pd.read_csv(tmp_path / "prompt_layer.csv")
    close(pd.read_csv(tmp_path / "prompt.csv").margin, run.margin[:, -1])
    close(tidy.query("layer == 2").net_mlp, tlt.decompose(run, "net").sel(layer=2, component="mlp"))
    (tmp_path / "summary.md").write_text("my notes")
    assert "Kept your own summary.md" in call(trace) and (tmp_path / "summary.md").read_text() == "my notes"
    assert "\nb & 3 &" in call(f"summary {tmp_path} {tmp_path} --name a --name b --table latex")
    call(f"report {tmp_path} {tmp_path} --name a --name b --out {tmp_path}/both.html")
    assert "From a to b:</b> 0%" in (tmp_path / "both.html").read_text("utf-8")
