"""Install the last commit as a stranger would, and run the README's last snippet on the kernels.

Each new environment takes a minute, so only `make test-install` runs this file.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pytest

from .test_docs import ROOT, blocks

# Root ignores permissions, unless it gives up that capability.
OBEYING = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
PROGRAM = f"""
import sys, isonorm
assert isonorm.__file__.startswith(sys.prefix), isonorm.__file__
with isonorm.use_backend("cpu"):
    exec({blocks(ROOT / "README.md", "python")[-1]!r})
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder, requirement):
    """A new environment with this and its dependencies, and not even pip. Returns its Python."""
    run(os.environ.get("PYTHON", sys.executable), "-m", "venv", "--without-pip", folder)
    python, pins = folder / "bin" / "python", ROOT / "constraints.txt"
    run(sys.executable, "-m", "pip", "--python", python, "install", "-c", pins, requirement)
    return python


def run_snippet(python, home):
    variables = {"HOME": str(home), "NUMBA_DEBUG_CACHE": "1"}
    launcher = OBEYING if os.geteuid() == 0 else []
    return run(*launcher, python, "-W", "error", "-c", PROGRAM, cwd=home, env=variables)


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as name:  # pytest would keep these gigabytes
        yield Path(name)


@pytest.fixture(scope="module")
def dist(folder):
    """The sdist, and the wheel that is built from it."""
    run("git", "clone", ROOT, folder / "clone")
    run(install(folder / "builder", "build"), "-m", "build", folder / "clone")
    return folder / "clone" / "dist"


def test_the_archives_hold_what_they_should(dist):
    tracked = set(run("git", "ls-files", cwd=dist.parent).splitlines())
    with tarfile.open(*dist.glob("*.tar.gz")) as sdist:
        assert {name.split("/", 1)[1] for name in sdist.getnames()} == tracked | {"PKG-INFO"}
    with zipfile.ZipFile(*dist.glob("*-py3-none-any.whl")) as wheel:
        metadata = {name for name in wheel.namelist() if ".dist-info/" in name}
        sources = {name.removeprefix("src/") for name in tracked if name.startswith("src/")}
        assert set(wheel.namelist()) - metadata == sources
    assert "isonorm/py.typed" in sources
    assert any(name.endswith("/LICENSE") for name in metadata)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_snippet_runs(source, folder, dist):
    requirement = next(dist.glob("*.whl")) if source == "wheel" else f"git+file://{dist.parent}"
    python, home = install(folder / source, requirement), folder / f"home-of-{source}"
    home.mkdir()

    run("chmod", "-R", "a-w", folder / source, home)
    assert "[cache]" not in run_snippet(python, home)
    home.chmod(0o755)
    assert f"data saved to {home}" in run_snippet(python, home)
    assert f"data loaded from {home}" in run_snippet(python, home)

    run("chmod", "-R", "u+w", folder / source)
    shutil.rmtree(home / ".cache")
    assert f"data saved to {folder / source}" in run_snippet(python, home)
