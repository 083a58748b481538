"""Differentiable sums, concatenations and merged moments across ranks."""

from typing import Any

import torch
from torch import Tensor

from isonorm._core import collectives
from isonorm._core.collectives import Group, Ranks
from isonorm._core.errors import ArgumentError
from isonorm._core.statistics import wide
from isonorm._ops.autograd import needs_grad
from isonorm._ops.checks import check_tensor, checked_dim
from isonorm._ops.moments import Moments, check_moments, pooled

from ._exchange import FAULTS, Exchange


def all_sum(input: Tensor, process_group: Group = None) -> Tensor:
    """Sum a tensor over all ranks, in one collective.

    Each rank has its own loss, so backward sums the gradient over all ranks too. 16-bit floats are
    summed in float32, and bools are counted. Shapes and dtypes must agree.

    >>> all_sum(torch.tensor([1, 2]))  # without a process group there is one rank
    tensor([1, 2])
    """
    check_tensor(input)
    return collectives.sum_shared(input, process_group, "all_sum")


def all_cat(input: Tensor, dim: int = 0, process_group: Group = None) -> Tensor:
    """Join all ranks' tensors along `dim`, in rank order. Their sizes along it may differ.

    Each rank has its own loss, so backward sums the gradient over all ranks, and takes this rank's
    slice. One collective exchanges and checks the shapes, and a second one the values.

    >>> all_cat(torch.ones(2, 3), dim=1).shape
    torch.Size([2, 3])
    """
    exchange = Exchange(input, process_group, "all_cat")
    try:
        if input.dim() == 0 or input.layout != torch.strided:
            raise ArgumentError(
                "all_cat needs a dense tensor with a dimension to join: got a "
                f"{input.layout} one of shape {tuple(input.shape)}. Call .unsqueeze(0) on a scalar."
            )
        dim = checked_dim(input, dim)
    except FAULTS as error:
        exchange.error, dim = error, 0
    if exchange.error is None and collectives.world_size(process_group) == 1:
        return input.clone()
    sizes, any_needs_grad = exchange.sizes(dim, needs_grad(input))
    if any_needs_grad and torch.is_grad_enabled():
        input = collectives.tracked(input)
    return Cat.apply(input, dim, sizes, process_group)


class Cat(torch.autograd.Function):
    """`all_cat`, once all ranks' sizes are known."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, sizes: list[int], group: Group) -> Tensor:
        rank = collectives.rank(group)
        ctx.group, ctx.slice = group, (dim, sum(sizes[:rank]), sizes[rank])
        padded = x.new_zeros((*x.shape[:dim], max(sizes), *x.shape[dim + 1 :]))
        padded.narrow(dim, 0, sizes[rank]).copy_(x)
        if padded.numel() == 0:
            return x.new_empty((*x.shape[:dim], sum(sizes), *x.shape[dim + 1 :]))
        # As bytes, because no backend can gather every dtype.
        gathered = collectives.gather(padded.view(-1).view(torch.uint8), group).view(x.dtype)
        pieces = gathered.view(len(sizes), *padded.shape)
        return torch.cat(
            [p.narrow(dim, 0, size) for p, size in zip(pieces, sizes, strict=True)], dim
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        total = collectives.sum_gradient(grad, ctx.group, "all_cat")
        return total.narrow(*ctx.slice), None, None, None


def sync_moments(moments: Moments, process_group: Group = None) -> Moments:
    """Merge the moments of all ranks, in one collective. Every rank gets the same bits.

    Gradients are as for `all_sum`. Shapes must agree.

    >>> from isonorm.functional import moments
    >>> sync_moments(moments(torch.tensor([[[1.0, 3.0]]]))).mean.item()
    2.0
    """
    like = moments.mean if isinstance(getattr(moments, "mean", None), Tensor) else torch.empty(0)
    check_moments("moments", moments, like.device, [like.shape])
    return merged_over(moments, process_group, shared=True)


def merged_over(moments: Moments, group: Ranks, shared: bool) -> Moments:
    """With `shared`, backward sums the ranks' gradients. Otherwise they are one and the same."""
    own, rank = torch.stack([wide(t) for t in moments]), collectives.rank(group)
    tables = [torch.zeros_like(own)] * collectives.world_size(group)
    tables[rank] = own
    everyone = collectives.sum_once(torch.stack(tables), group, call="the merge of moments")
    count, mean, var = (collectives.share(everyone, group) if shared else everyone).unbind(1)
    return pooled(Moments(count.long(), mean, var), 0)
