"""Normalization that gives the same answer however a batch is padded, laid out or sharded."""

from isonorm import compat, distributed, functional
from isonorm._core.masks import lengths_to_mask
from isonorm._nn.causal import CausalGroupNorm
from isonorm._nn.channel import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from isonorm._nn.conversion import convert, register_conversion, revert, survey
from isonorm._nn.row import L2Norm, LayerNorm, RMSNorm
from isonorm._nn.softmax import LogSoftmax, Softmax
from isonorm._nn.synced import SyncBatchNorm
from isonorm._ops.moments import Moments
from isonorm._ops.routing import use_backend
from isonorm._padded import (
    PaddedTensor,
    PaddingError,
    as_padded,
    check,
    exact,
    exportable,
    pad,
    register_rule,
)

__version__ = "0.3.0"

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CausalGroupNorm",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "L2Norm",
    "LayerNorm",
    "LogSoftmax",
    "Moments",
    "PaddedTensor",
    "PaddingError",
    "RMSNorm",
    "Softmax",
    "SyncBatchNorm",
    "as_padded",
    "check",
    "compat",
    "convert",
    "distributed",
    "exact",
    "exportable",
    "functional",
    "lengths_to_mask",
    "pad",
    "register_conversion",
    "register_rule",
    "revert",
    "survey",
    "use_backend",
]
