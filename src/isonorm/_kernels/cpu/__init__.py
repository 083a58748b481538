"""CPU kernels: Numba, explicit vectors, and torch's threads."""

import torch

from ..geometry import has_plain_lengths as reads_lengths
from .compiler import OBSTACLE
from .plan import prepare

TABLE_DTYPE = torch.float64  # of the statistics that these kernels save and take

__all__ = ["OBSTACLE", "TABLE_DTYPE", "prepare", "reads_lengths"]
