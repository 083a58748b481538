"""`make gpu-smoke` and all tests of `tests/device`, on the stand-in for a GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.linux
@pytest.mark.skipif(not (shutil.which("c++") or "CI" in os.environ), reason="needs a C++ compiler")
def test_the_command_passes_and_reports():
    command = [sys.executable, "-m", "tests.device", "--stand-in", "--processes", "0"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr
    report = result.stdout.partition("## isonorm's GPU smoke test passed")[2]
    for name in "batches", "kernels", "layers", "models", "timed", "varlen":
        passed, failed, skipped = report.partition(f"| test_{name} |")[2].split("|")[:3]
        assert (int(passed) > 0, int(failed), int(skipped)) == (True, 0, 0)
    assert report.count(", training") == report.count(", inference") == 13
    assert "Measured: `Costs(" in report
