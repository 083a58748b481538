"""CPU kernels: Numba, explicit vectors, and torch's threads.

Once for each kind of call, `plan.prepare` picks the kernels, has `schedule` cut up the work, and
gets a function from `launch` that runs them. `compiler` compiles a kernel when it is first needed.

A kernel is a function `kernel(first_worker, last_worker, a)` in the language of `simd`. Its
argument `a` holds every pointer, size and setting of the call: see `arguments`. To read the
kernels, start with `tasks`, which defines their words, and go on to `norm_contiguous`.
"""

import torch

from ..geometry import has_ordered_positions as reads_lengths
from .compiler import OBSTACLE
from .plan import prepare

TABLE_DTYPE = torch.float64  # of the statistics that these kernels save and take

__all__ = ["OBSTACLE", "TABLE_DTYPE", "prepare", "reads_lengths"]
