"""Dimensions and strides."""

import operator

import torch
from torch import Tensor


def axis(dim: int, rank: int) -> int:
    """A dimension counted from the front, and a constant to the compiler.

    Dynamo takes `2 in [dim]` to be false, with no guard, while `dim` is symbolic.
    """
    dim = operator.index(dim)
    if not -rank <= dim < rank:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
            f"but got {dim})"
        )
    return dim % rank


def has_strides(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    """Whether it has these strides, except in dimensions of size 1."""
    own = tensor.stride()
    return own == strides or all(
        size == 1 or i == j for size, i, j in zip(tensor.shape, own, strides, strict=True)
    )


def laid_out_like(result: Tensor, x: Tensor) -> Tensor:
    """`result`, with the strides of `torch.empty_like(x)`. It is copied only if it must be."""
    if has_strides(result, x.stride()):
        return result
    wanted = torch.empty_like(x, dtype=result.dtype)
    return result if has_strides(result, wanted.stride()) else wanted.copy_(result)
