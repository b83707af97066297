"""The shared options, as editors and type checkers see them."""

import subprocess
import sys
from pathlib import Path

import pytest

import tl_trajectory as tlt
from tl_trajectory.work.options import AllOptions
from tl_trajectory.work.settings import Settings

PACKAGE = Path(tlt.__file__).parent
CALLS = """import tl_trajectory as tlt
tlt.trace("gpt2", ["a"], batch_size=2, layout="plain")
tlt.trace("gpt2", ["a"], batch_sise=2)
tlt.trace("gpt2", ["a"], layout="plane")
tlt.generate("gpt2", ["a"], lens="raw")
"""


def test_the_typed_options_are_those_of_the_settings():
    assert {name: own.__forward_arg__ for name, own in AllOptions.__annotations__.items()} == Settings.__annotations__


def test_a_type_checker_finds_wrong_options(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "calls.py").write_text(CALLS)
    followed = "__init__.pyi work/options.py work/settings.py results/doubts.py experiments/tracing/trace.py"
    files = [PACKAGE / name for name in (*followed.split(), "experiments/steering/generate.py")]
    command = [sys.executable, "-m", "mypy", "--follow-imports=skip", "--no-site-packages", "calls.py", *files]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stdout.splitlines()
    errors = {int(line.split(":")[1]): line for line in lines if line.startswith("calls.py") and ": error" in line}
    assert sorted(errors) == [3, 4, 5]
    assert 'did you mean "batch_size"' in errors[3]
