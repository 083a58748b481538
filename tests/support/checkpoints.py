"""The models whose checkpoints are stored in tests/data, and `record`, which wrote them.

They stand for the files that users hold, so never record them again. A new format gets new files.
"""

import contextlib
import copy
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import isonorm
from isonorm.distributed import ShardedLinearHead, ShardedMarginHead, get_state

from .ranks import run_on_ranks

FOLDER = Path(__file__).parents[1] / "data" / "checkpoints"
_TRACKED = {"affine": True, "track_running_stats": True}


def modules():
    """One of each public module, with the shape of its input."""
    return {
        type(module).__name__: (module, shape)
        for module, shape in [
            (isonorm.BatchNorm1d(4, momentum=None), (2, 4, 3)),
            (isonorm.BatchNorm2d(4), (2, 4, 1, 3)),
            (isonorm.BatchNorm3d(4, affine=False), (2, 4, 1, 1, 3)),
            (isonorm.SyncBatchNorm(4, momentum=None), (2, 4, 3)),
            (isonorm.compat.MaskedBatchNorm1d(4), (2, 4, 3)),
            (isonorm.InstanceNorm1d(4, **_TRACKED), (2, 4, 3)),
            (isonorm.InstanceNorm2d(4, affine=True), (2, 4, 1, 3)),
            (isonorm.InstanceNorm3d(4, **_TRACKED), (2, 4, 1, 1, 3)),
            (isonorm.GroupNorm(2, 4), (2, 4, 3)),
            (isonorm.CausalGroupNorm(2, 4), (2, 4, 3)),
            (isonorm.LayerNorm((4, 3)), (2, 4, 3)),
            (isonorm.RMSNorm(3), (2, 4, 3)),
            (isonorm.L2Norm(), (2, 4, 3)),
            (isonorm.Softmax(1), (2, 4, 3)),
            (isonorm.LogSoftmax(1), (2, 4, 3)),
            (ShardedLinearHead(4, 5), (2, 4)),
            (ShardedMarginHead(4, 5), (2, 4)),
        ]
    }


def outputs(module, inputs):
    """In training, and then by whatever running statistics that has left."""
    return [module.train(training)(*inputs).detach() for training in (True, False)]


class Run:
    """Both heads, one of which samples, on a batch that every rank has."""

    def __init__(self):
        self.model = nn.ModuleDict(
            {
                "norm": isonorm.BatchNorm1d(4),
                "linear": ShardedLinearHead(4, 21, batch="replicated"),
                "margin": ShardedMarginHead(4, 21, scale=4.0, batch="replicated", sample_rate=0.4),
            }
        ).double()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05)

    def train(self, steps):
        losses = []
        for step in steps:
            x = self.model.norm((torch.arange(24.0).double() ** 2 + step).sin().view(6, 4))
            target = (torch.arange(6) * 4 + step) % 21
            losses.append(self.model.linear(x, target) + self.model.margin(x, target))
            self.optimizer.zero_grad()
            losses[-1].backward()
            self.optimizer.step()
        return {
            "losses": torch.stack(losses).detach(),
            "norm": self.model.norm.state_dict(),
            "linear": self.model.linear.full_state_dict(),
            "margin": self.model.margin.full_state_dict(),
        }


def _record_run(rank, size):
    run = Run()
    run.train(range(3))
    with contextlib.chdir(FOLDER):  # the metadata holds the path as it is given
        dcp.save(get_state(run.model, run.optimizer), checkpoint_id="format-1")
    continued = run.train(range(3, 6))
    if rank == 0:
        torch.save(continued, FOLDER / "format-1-continued.pt")


def stored_modules():
    return {name: x for path in FOLDER.glob("modules*.pt") for name, x in torch.load(path).items()}


def record(file):
    """Store the modules that no file has yet."""
    torch.manual_seed(0)
    records = {}
    for name in sorted(modules().keys() - stored_modules().keys()):
        module, shape = modules()[name]
        for tensor in module.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) + 0.5 if tensor.is_floating_point() else 3)
        inputs = [torch.randn(shape), *([torch.tensor([4, 1])] if "Head" in name else [])]
        state = copy.deepcopy(module.state_dict())
        records[name] = {"state": state, "inputs": inputs, "outputs": outputs(module, inputs)}
    torch.save(records, FOLDER / file)
    if not (FOLDER / "format-1").exists():
        run_on_ranks(2, _record_run)
