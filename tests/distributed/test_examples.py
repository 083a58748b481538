"""The training examples, as users start them."""

import os
import re
import subprocess
import sys

import pytest

from ..support.ranks import LOOPBACK
from ..test_docs import ROOT, blocks

EXAMPLES = ROOT / "examples"
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def python(*arguments, folder=None):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_ddp_follows_the_single_process_loss_curve():
    output = python(*TORCHRUN, EXAMPLES / "train_synced.py")
    losses = list(map(float, re.findall(r"synced (\S+)", output)))
    assert losses[-1] < losses[0] / 2
    assert float(output.split()[-1]) < 1e-9


@pytest.mark.slow
def test_arcface_learns_digits_and_resumes_on_fewer_ranks(tmp_path):
    script = EXAMPLES / "train_arcface.py", "--checkpoints", tmp_path
    assert "epoch  3" in python(*TORCHRUN, *script, "--epochs=3")
    output = python(*script, "--epochs=6")
    assert re.findall(r"epoch +(\d+)", output) == ["4", "5", "6"]
    top1, top5 = map(float, re.findall(r"([\d.]+)%", output))
    assert 95 < top1 <= top5


@pytest.mark.slow
def test_the_how_to_runs_on_two_ranks(tmp_path):
    (tmp_path / "train.py").write_text("\n".join(blocks(ROOT / "docs/how-to/ranks.md", "python")))
    python(*TORCHRUN, "train.py", folder=tmp_path)
    assert len(list(tmp_path.glob("checkpoint/*.distcp"))) == 2
