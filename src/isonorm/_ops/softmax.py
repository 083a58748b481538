"""Check the arguments of softmax and its logarithm, and describe each call."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.masks import checked_mask
from isonorm._core.offsets import Packed
from isonorm._core.spec import SOFTMAX, Operands, Spec

from .call import CheckedCall, TorchFallback, prepared
from .checks import autocast, check_input, checked_dim, exports_to_torch_ops, only_torch_takes


@prepared
def softmax(
    x: Tensor, mask: Tensor | None, dim: int | None, dtype: torch.dtype | None, log: bool
) -> CheckedCall | TorchFallback:
    if only_torch_takes(x, mask):
        return lambda x: (F.log_softmax if log else F.softmax)(x, dim, dtype=dtype)
    if dtype is not None:
        x = x.to(dtype)
    check_input(x)
    if dtype is None:
        (x,) = autocast(x, ("cuda", "xpu", "mps"))
    if dim is None and isinstance(mask, Packed):
        raise ArgumentError("with offsets, dim must name the packed dimension: got None.")
    if dim is None:
        dim = _implicit_dim(x, log)
        return lambda _: softmax(x, mask, dim, dtype, log)  # never cached, so it warns each time
    dim = checked_dim(x, dim)
    if x.dim() == 0:
        mask = None if mask is None else checked_mask(x, mask)[None]
        return lambda _: softmax(x[None], mask, 0, x.dtype, log)[0]
    if exports_to_torch_ops(mask):
        return lambda _: _exported(x, dim, log)
    return Spec(SOFTMAX, (dim,), log=log), Operands(x, mask)


def _exported(x: Tensor, dim: int, log: bool) -> Tensor:
    """torch's softmax, except that a row of nothing but −inf does not give NaN."""
    is_empty = (x == -torch.inf).all(dim, keepdim=True)
    y = (F.log_softmax if log else F.softmax)(x.masked_fill(is_empty, 0.0), dim)
    return y.masked_fill(is_empty, -torch.inf if log else 0.0)


def _implicit_dim(x: Tensor, log: bool) -> int:
    if not torch.compiler.is_compiling():
        warnings.warn(
            f"Implicit dimension choice for {'log_softmax' if log else 'softmax'} has been "
            "deprecated. Change the call to include dim=X as an argument.",
            stacklevel=6,
        )
    return 0 if x.dim() in (0, 1, 3) else 1
