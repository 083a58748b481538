"""Check the arguments of softmax and its logarithm, and describe each call."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.masks import checked_mask
from isonorm._core.spec import SOFTMAX, Operands, Spec

from .call import Call, prepared
from .checks import autocast, check_input, checked_dim, only_torch_takes


@prepared
def softmax(
    x: Tensor, mask: Tensor | None, dim: int | None, dtype: torch.dtype | None, log: bool
) -> Call | Tensor:
    if only_torch_takes(x, mask):
        return (F.log_softmax if log else F.softmax)(x, dim, dtype=dtype)
    if dtype is not None:
        x = x.to(dtype)
    check_input(x)
    if dtype is None:
        (x,) = autocast(x, ("cuda", "xpu", "mps"))
    if dim is None:
        return softmax(x, mask, _implicit_dim(x, log), dtype, log)
    dim = checked_dim(x, dim)
    if x.dim() == 0:
        mask = None if mask is None else checked_mask(x, mask)[None]
        return softmax(x[None], mask, 0, x.dtype, log)[0]
    return Spec(SOFTMAX, (dim,), log=log), Operands(x, mask)


def _implicit_dim(x: Tensor, log: bool) -> int:
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"Implicit dimension choice for {'log_softmax' if log else 'softmax'} has been "
            "deprecated. Change the call to include dim=X as an argument.",
            stacklevel=5,
        )
    return 0 if x.dim() in (0, 1, 3) else 1
