"""The benchmarks run and their contestants agree. Nothing here is timed."""

import gc
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import intervals
import pytest
from click.testing import CliRunner

ROOT = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def call(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("timing.peak_flops", lambda *args: 1e9)

    def call(script, arguments):
        result = CliRunner().invoke(runpy.run_path(str(ROOT / script))["main"], arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    gc.freeze()  # each timing starts with a collection, which need not go through all that other tests left
    yield call
    gc.unfreeze()


def test_speed(call, folder):
    works = " ".join(
        f"--only {work}" for work in ("unshared", "zero-shot", "deletion", "substitution", "skipping", "ladder")
    )
    assert call("speed.py", f"--model {folder('llama')} --repeats 1 --batch-sizes 3 {works}").count("Tokens/s") == 6


def test_contestants_that_disagree_stop_the_benchmark(call):
    import timing
    import torch

    with pytest.raises(SystemExit, match="differs"):
        timing.require_agreement("x", [1.0], [1.01], 1, torch.float32)


def test_scale(call, folder):
    assert "| 20 |" in call("scale.py", "growth --model tiny --sizes 10,20")
    assert "vocabulary space" in call("scale.py", f"geometry --model {folder('llama')} --prompts 40")


def test_lens(call, folder):
    for name, text in (("train.txt", "What is the sum of 1 and 2? "), ("test.txt", "Who is the cat, and why? ")):
        Path(name).write_text(text * 20)
    assert "tuned-lens recipe" in call("lens.py", f"train.txt test.txt --model {folder('llama')} --steps 1 --longer 1")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_report(call):
    assert "A report of 20 prompts" in call("scale.py", "report --model tiny --prompts 20")


def test_replication(call, folder, monkeypatch):
    common = f"--model {folder('llama')} --data sample:questions --out study"
    assert "Order control" in call("replicate.py", f"wisdom {common} --spans 2 --targets 2 --sources 2 --orders 2")
    monkeypatch.setattr(intervals, "ProcessPoolExecutor", ThreadPoolExecutor)
    arguments = "study --shape real --only summary --only compare --draws 2 --sizes 16 --processes 1"
    assert "`accuracy_shift`" in CliRunner().invoke(intervals.main, arguments, catch_exceptions=False).output
    assert "Similarity" in call("replicate.py", f"trajectory {common}2 --by subject --per-group 8 --skips 0")


def test_patching_and_answers(call, folder):
    model = f"--model {folder('llama')}"
    assert call("patching.py", f"speed {model} --pairs 1 --repeats 1").count("TL, last logits only") == 2
    assert "| pairs |" in call("patching.py", "experts --pairs 1 --layers 1 --width 32")
    assert "| 4 |" in call("patching.py", f"growth {model} --sizes 2,4")
    assert "lm-eval (batch 2)" in call(
        "answers.py", f"whole {model} --questions 3 --shots 1 --batch-sizes 2 --repeats 1"
    )
    assert "11 cuts" in call("answers.py", "steps --model distilbert/distilgpt2 --chains 1 --batch-sizes 4 --repeats 1")
    assert "| 3 |" in call("answers.py", "memory --lengths 3")


def test_a_shape_needs_no_download(call, monkeypatch):
    import shapes

    monkeypatch.setitem(
        shapes.SHAPES,
        "llama-3.1-8b",
        shapes.SHAPES["llama-3.1-8b"] | dict(hidden_size=64, intermediate_size=64, vocab_size=4000),
    )
    assert "Share of the" in call(
        "speed.py", "--shape llama-3.1-8b --layers 2 --only zero-shot --repeats 1 --batch-sizes 8"
    )


@pytest.mark.filterwarnings("ignore")
def test_costs(call, folder):
    small = "--scale 0.02 --repeats 1"
    output = call("costs.py", f"--shape tiny {small} single long maps neuron_growth edges generation samples")
    output += call("costs.py", f"--shape tiny {small} sweep sweep_growth")
    assert output.count("Peak MB") == 10
    assert "attribution_patch" in call("costs.py", f"--model {folder('gpt2')} {small} attribution")
    assert "| float32 | 50 |" in call("fresh.py", "memory --lengths 50 --dtype float32")


@pytest.mark.filterwarnings("ignore")
def test_accelerator(call):
    assert call("accelerator.py", "--shape tiny --timed --scale 0.01 --repeats 1").count("Share of the limit") == 7
