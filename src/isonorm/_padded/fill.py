"""Overwrite the padding. This is all that tracking adds to most layers, so it has to be fast."""

from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals

from .context import for_graph

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def fill(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    """`where(mask, x, value)`, in the dtype and the layout of `x`, on which a later view relies."""
    if value == 0 and x.is_floating_point() and x.element_size() in _BITS and _runs_eagerly(x):
        return _zero(x, mask)
    if x.dtype == torch.bool and for_graph():  # ONNX Runtime has no `where` for bools
        return x | ~mask if value else x & mask
    return x.clone().masked_fill_(~mask, value)


def _runs_eagerly(x: Tensor) -> bool:
    return not (
        torch.compiler.is_compiling()
        or torch_internals.transform_active()
        or torch_internals.graph_being_recorded()
    ) and torch_internals.has_own_memory(x)


class _Zero(torch.autograd.Function):
    """A bitwise AND selects as `where` does, NaN included, and torch vectorizes it on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(mask)
        bits = _BITS[x.element_size()]
        result = torch.empty_like(x)
        torch.bitwise_and(x.view(bits), mask.to(bits).neg_(), out=result.view(bits))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        with torch_internals.subclasses_ignored():
            return fill(grad, ctx.saved_tensors[0], 0), None


_zero = torch_internals.direct_apply(_Zero)
