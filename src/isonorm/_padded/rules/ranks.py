"""The synced norms and the heads of `isonorm.distributed`."""

from typing import Any

from torch import Tensor

from isonorm._core.masks import checked_mask
from isonorm._ops import row
from isonorm._ops.steps import split
from isonorm.distributed import _norms

from ..registry import Function, rule
from ..tensor import PaddedTensor, plain
from .common import zero_filled
from .norms import channel_norm, per_sample_norm, row_norm

rule(_norms.batch_norm)(channel_norm)
rule(_norms.group_norm)(per_sample_norm)


@rule(_norms.row_norm)
def synced_row_norm(function: Function, x: Tensor, mask: Any, *args: Any) -> Tensor:
    if isinstance(x, PaddedTensor) and mask is not None:  # it may lack the normalized dimensions
        dims = row.normalized_dims(plain(x), *split(args)[0][-4:-2])[0]
        mask = checked_mask(x, zero_filled(mask), dims)
    return row_norm(function, x, mask, *args)
