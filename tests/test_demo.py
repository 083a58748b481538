"""The demo, as users run it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.signal
import soundfile

EXAMPLES = Path(__file__).parents[1] / "examples"


def demo(*files):
    return subprocess.run(
        [sys.executable, EXAMPLES / "demo.py", *files], capture_output=True, text=True
    )


def table(result):
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"^(\S+ \(.* s\))((?: +\S+e\S+){6})$", result.stdout, re.MULTILINE)
    return {label: list(map(float, errors.split())) for label, errors in rows}


def test_padding_moves_torch_and_not_isonorm_on_real_speech():
    result = demo()
    errors = table(result)
    assert re.search("Padding leaks first in 1.*No leak", result.stdout, re.DOTALL)
    assert len(errors) == 5
    assert all(max(row[1::2]) < 2e-6 for row in errors.values())
    assert min(errors["0880.flac (3.0 s)"][::2]) > 0.5


@pytest.mark.slow
def test_any_rate_and_stereo(tmp_path):
    wave, _ = soundfile.read(EXAMPLES / "speech" / "0880.flac")
    soundfile.write(
        tmp_path / "cd.wav", scipy.signal.resample_poly(wave, 441, 160)[:, None] * [1, 0.5], 44_100
    )
    soundfile.write(tmp_path / "phone.flac", wave[:16_000:2], 8000)
    errors = table(demo(tmp_path / "cd.wav", tmp_path / "phone.flac"))
    assert list(errors) == ["cd.wav (3.0 s)", "phone.flac (1.0 s)"]
    assert all(max(row[1::2]) < 2e-6 for row in errors.values())


@pytest.mark.parametrize(
    ("name", "message"), [("missing.wav", "no such file"), ("demo.py", "cannot read")]
)
def test_a_bad_file_is_named(name, message):
    result = demo(EXAMPLES / name)
    assert result.returncode == 1
    assert f"{name}: {message}" in result.stderr
