"""A report is safe to send."""

import shutil

import pytest
from click.testing import CliRunner

import tl_trajectory as tlt
from tl_trajectory.cli import main
from tl_trajectory.plot.report.privacy import without_folders


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("/home/a b/Models (old)/tiny/", "tiny"),
        ("C:\\Users\\a b\\tiny", "tiny"),
        ("\\\\server\\share\\tiny", "tiny"),
        ("~/data/a.csv, ../data/b.csv", "a.csv, b.csv"),
        ("model: /a/b against /c d/e", "model: b against e"),
        ("The lens in /home/a/lens is odd.", "The lens in lens is odd."),
        ("openai-community/gpt2", "openai-community/gpt2"),
        ("yes / no, and 1/2 of A/B", "yes / no, and 1/2 of A/B"),
    ],
)
def test_a_path_is_cut_to_its_last_name(text, wanted):
    assert without_folders(text) == wanted


def test_a_page_holds_no_path_and_no_ignored_column(folder, tmp_path):
    home = tmp_path / "private home"
    model = tlt.load_model(str(shutil.copytree(folder("llama"), home / "tiny")))
    rows = [f"Is it {i}?,yes,no,{'AB'[i % 2]},person{i}@example.org,topic{i % 2}" for i in range(6)]
    (home / "mine.csv").write_text("\n".join(["question,A,B,answer,email,topic", *rows]))
    prompts = tlt.read_prompts(home / "mine.csv", ignore="email")
    lens = tlt.fit_lens(model, [f"The sum of {i} and {7 * i} is {8 * i}." for i in range(40)]).save(home / "lens")
    runs = {
        name: tlt.trace(model, prompts, lens=lens, edits=edits, out=home / name)
        for name, edits in [("plain", ()), ("skip", tlt.SkipBlocks([1]))]
    }
    further = [tlt.compare(*runs.values()), tlt.patch_sweep(model, prompts, "mlp", sources=prompts[::-1], over=None)]
    pages = [tlt.report(runs["plain"], results=further).html, tlt.report(further[1]).html]
    command = ["report", str(home / "plain"), str(home / "skip"), "--out", str(tmp_path / "page.html")]
    assert CliRunner().invoke(main, command).exit_code == 0
    pages.append((tmp_path / "page.html").read_text("utf-8"))
    for page in pages:
        assert "Trajectories of tiny" in page and "mine.csv" in page
        assert [secret for secret in ("private home", tmp_path.name, "@example.org") if secret in page] == []
    assert "topic1" in pages[0]
