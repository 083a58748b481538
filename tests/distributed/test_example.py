import os
import re
import subprocess
import sys
from pathlib import Path

from ..support.ranks import LOOPBACK

SCRIPT = Path(__file__).parents[2] / "examples" / "train_synced.py"


def test_ddp_follows_the_single_process_loss_curve():
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    result = subprocess.run(
        [*launcher, "--nproc-per-node=2", SCRIPT],
        env=os.environ | LOOPBACK,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    losses = list(map(float, re.findall(r"synced (\S+)", result.stdout)))
    assert losses[-1] < losses[0] / 2
    assert float(result.stdout.split()[-1]) < 1e-9
