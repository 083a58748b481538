"""The language model's example on a 2 × 2 mesh, and how the examples treat their checkpoints."""

import re
import runpy
import shutil

import pytest
import torch

from isonorm.distributed import ShardedLinearHead

from .test_examples import EXAMPLES, TORCHRUN, python


def losses(*launcher, options=()):
    output = python(*launcher, EXAMPLES / "train_language_model.py", *options)
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)  loss (\S+)", output)}


@pytest.mark.slow
def test_the_language_model_follows_one_process_and_resumes_on_fewer_ranks(tmp_path):
    wanted, saving = losses(options=["--steps=25"]), ["--checkpoints", tmp_path]
    on_four = losses(*TORCHRUN[:-1], "--nproc-per-node=4", options=saving)
    on_two = losses(*TORCHRUN, options=[*saving, "--steps=25"])
    assert (list(on_four), list(on_two)) == (list(range(1, 21)), list(range(21, 26)))
    assert on_four | on_two == pytest.approx(wanted, rel=2e-6)
    assert wanted[25] < wanted[1] - 2


@pytest.fixture
def saved(tmp_path):
    """A function that resumes a head from the checkpoint `2` of another, and that one's weight."""
    resuming, heads = (
        runpy.run_path(EXAMPLES / "resuming.py"),
        [ShardedLinearHead(64, 99) for _ in "ab"],
    )
    first, second = ((head, torch.optim.SGD(head.parameters(), 0.1), tmp_path) for head in heads)
    resuming["save"](*first, 2)
    return lambda: (resuming["resume"](*second), heads[1].weight), heads[0].weight


def test_only_finished_and_numbered_checkpoints_count(saved, tmp_path):
    resume, weight = saved
    shutil.copytree(tmp_path / "2", tmp_path / "best")
    (tmp_path / "3").mkdir()
    torch.testing.assert_close(resume(), (2, weight), rtol=0, atol=0)


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
@pytest.mark.parametrize("damage", ["cut", "zeroed", "zeroed in the middle"])
def test_a_damaged_checkpoint_is_named(saved, tmp_path, name, damage):
    path = tmp_path / "2" / name
    data, half = path.read_bytes(), path.stat().st_size // 2
    middle = data[:half] + bytes(64) + data[half + 64 :]
    path.write_bytes({"cut": data[:half], "zeroed": bytes(len(data))}.get(damage, middle))
    with pytest.raises(SystemExit, match=re.escape(f"{path} is damaged")):
        saved[0]()
