"""Normalization that gives the same answer however a batch is padded, laid out or sharded."""

from isonorm import functional
from isonorm._core.masks import lengths_to_mask
from isonorm._nn.channel import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from isonorm._ops.routing import use_backend

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "functional",
    "lengths_to_mask",
    "use_backend",
]
