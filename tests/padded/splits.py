"""A small model that `exact` must split, and its batches."""

import torch
from torch import nn

import isonorm

from .models import clips
from .oracle import assert_close


def count(x):
    """The length, in a way that needs a split."""
    return len(range(x.shape[-1]))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, padding=1, dtype=torch.float64)

    def forward(self, x):
        return self.conv(x).tanh() / count(x)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(4, 4, 1), Scaled(), nn.GroupNorm(2, 4)).double()


def batch(lengths=(9, 4, 6)):
    return isonorm.pad(clips(lengths), 1)


def assert_each_alone(output, function, samples=None):
    for part, x in zip(output.unpad(), samples or clips(), strict=True):
        assert_close(part, function(x[None].clone()), 1e-12)
