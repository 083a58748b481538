"""GPU kernels: Triton. Importing this package imports Triton."""

import torch

from .checks import checked_copy
from .plan import prepare
from .tiling import reads_lengths

TABLE_DTYPE = torch.float32  # of the statistics that these kernels save and take

__all__ = ["TABLE_DTYPE", "checked_copy", "prepare", "reads_lengths"]
