import json

import pytest
from click.testing import CliRunner
from oracle import close

import tl_trajectory as tlt
from tl_trajectory.cli import main

ROWS = [
    {
        "question": f"Is {i} odd?",
        "choices": ["yes it is", "no"],
        "answer": "AB"[i % 2],
        "clean": f"Is {i + 1} odd?",
        "why": "Hm. So.",
    }
    for i in range(4)
]


@pytest.fixture
def call(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))

    def call(command, flags):
        shared = [] if command == "margins" else ["--model", folder("llama"), "--data", "rows.json"]
        result = CliRunner().invoke(main, [command, *shared, *flags.split(), "--out", command], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return tlt.load(command), {path.stem for path in (tmp_path / command / "figures").iterdir()}

    return call


def test_whole_answers_and_their_margins(call, model):
    run, _ = call("trace", "--score-by texts --top-tokens 2 --keep blocks.1.mlp.hook_post")
    wanted = tlt.trace(
        model,
        [tlt.Prompt.cloze(f"Question: {row['question']}\nAnswer:", row["choices"], row["answer"]) for row in ROWS],
    )
    close(run.margin, wanted.margin)
    close(
        call("margins", "trace --normalize tokens --target A")[0].margin,
        tlt.margins(wanted, normalize="tokens", target="A").margin,
    )
    assert call("trace", "--score-by open --overwrite")[0].answer.values.tolist() == ["yes it is", "no"] * 2


def test_open_answers_from_a_column():
    (prompt,) = tlt.read_prompts([{"text": "The capital of France is", "target": "Paris"}], score_by="open")
    assert (prompt.text, prompt.answer, prompt.answer_kind) == ("The capital of France is", "Paris", "open")
    shots = tlt.read_prompts(ROWS, score_by="texts", examples=ROWS, shots=1)
    assert shots[0].text == "Question: Is 1 odd?\nAnswer: no\n\nQuestion: Is 0 odd?\nAnswer:"


def test_patch_sweep(call, model):
    flags = "--option choices --score-by texts --paired-column clean --component attention --over head"
    grid, figures = call("patch-sweep", f"{flags} --method gradient")
    prompts = [tlt.Prompt.cloze(row["question"], row["choices"], row["answer"]) for row in ROWS]
    arguments = dict(sources=[row["clean"] for row in ROWS], over="head")
    close(grid.exact_shift, tlt.patch_sweep(model, prompts, "attention", **arguments)["shift"], 1e-3)
    assert figures == {"patch_map", "top_cells", "gradient_audit"}
    path, _ = call("patch-sweep", f"{flags} --receiver query:3.1 --patch-at -1 --overwrite")
    close(
        path["shift"],
        tlt.patch_sweep(model, prompts, "attention", receivers={"query": {3: [1]}}, positions=-1, **arguments)["shift"],
    )
    traced, _ = call("patch-sweep", "--component residual --noise question --over span --overwrite")
    assert "Noise('question'" in traced.attrs["edits"] and traced.span.values[-1] == "cue"


def test_tokens_and_steps(call):
    rows, figures = call("trace-tokens", "--span question")
    assert "first_token_grid" in figures and len(set(rows.parent.values)) == 4
    steps, figures = call("trace-steps", "--reasoning-column why")
    assert "steps" in figures and steps.step.values.tolist() == [0, 1, 2] * 4
