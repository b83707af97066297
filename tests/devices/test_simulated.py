import os
import subprocess
import sys
from pathlib import Path


def test_the_main_paths_on_a_simulated_second_device():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", str(Path(__file__).with_name("main_paths.py"))]
    result = subprocess.run(
        command, env=os.environ | {"TL_TRAJECTORY_DEVICE": "simulated"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-5000:]
