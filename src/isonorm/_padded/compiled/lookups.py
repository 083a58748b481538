"""Index look-ups in a compiled graph, with a backward that is no atomic sum.

autograd's own backward is one. That is slow, and where Inductor 2.13 tiles it for several CPU
threads, it writes out of bounds. These are operators with `CompositeImplicitAutograd`: unlike a
Function they survive in a graph, and unlike with a `custom_op` a backend sees inside them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

_aten = torch.ops.aten


class _Moved(torch.autograd.Function):
    """Packs or pads. The backward is the opposite look-up, since padding passes on no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, is_packing: bool, *tables: Tensor) -> Tensor:
        ctx.is_packing = is_packing
        ctx.save_for_backward(*tables)
        return x[tables[0] if is_packing else tables[1]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indices, nearest, valid = ctx.saved_tensors
        if ctx.is_packing:
            is_padding = ~valid[(..., *[None] * (grad.dim() - 1))]
            grad = grad[nearest].masked_fill(is_padding, 0)
        return grad.flatten(0, valid.dim() - 1)[... if ctx.is_packing else indices], *[None] * 4


_TABLES = "Tensor indices, Tensor nearest, Tensor valid"
torch.library.define("isonorm::moved", f"(Tensor x, bool is_packing, {_TABLES}) -> Tensor")
torch.library.impl("isonorm::moved", "CompositeImplicitAutograd", _Moved.apply)


class _Indexed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, indices: list[Tensor | None]) -> Tensor:
        ctx.shape = x.shape
        ctx.save_for_backward(*indices)
        return _aten.index(x, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _index_backward(grad, [*ctx.saved_tensors], ctx.shape), None


@torch.library.custom_op("isonorm::index_backward", mutates_args=())
def _index_backward(grad: Tensor, indices: list[Tensor | None], shape: list[int]) -> Tensor:
    return _aten.index_put_(grad.new_zeros(shape), indices, grad, True)


_index_backward.register_fake(lambda grad, indices, shape: grad.new_empty(shape))
torch.library.define("isonorm::index", "(Tensor x, Tensor?[] indices) -> Tensor")
torch.library.impl("isonorm::index", "CompositeImplicitAutograd", _Indexed.apply)


def avoid_atomic_sums(module: GraphModule) -> None:
    for node in module.graph.nodes:
        is_lookup = node.target in (_aten.index.Tensor, _aten.index_select.default)
        if is_lookup and node.meta["val"].is_cpu and node.meta["val"].is_floating_point():
            if node.target is _aten.index_select.default:
                x, dim, index = node.args
                node.args = x, [*[None] * (dim % node.meta["val"].dim()), index]
            node.target = torch.ops.isonorm.index.default
    module.recompile()
