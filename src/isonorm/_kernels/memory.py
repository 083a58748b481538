"""How a kernel needs a tensor to lie in memory, since it gets only the tensor's address."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm._core.layouts import has_strides
from isonorm._core.pages import on_huge_pages


class TensorMeta(NamedTuple):
    """All that a kernel assumes of a tensor. One that does not fit is copied."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def fits(self, tensor: Tensor) -> bool:
        return (
            (tensor.shape, tensor.dtype, tensor.device) == (self.shape, self.dtype, self.device)
            and has_strides(tensor, self.strides)
            and not tensor.is_neg()
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocator(self) -> Callable[[], Tensor]:
        return functools.partial(
            torch.empty_strided, *self[:2], dtype=self.dtype, device=self.device
        )

    def copy_of(self, tensor: Tensor) -> Tensor:
        return on_huge_pages(self.allocator()()).copy_(tensor)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor whose dimensions are stored in `order`, outermost first."""
    strides, step = [1] * len(shape), 1
    for d in reversed(range(len(shape)) if order is None else order):
        strides[d], step = step, step * shape[d]
    return tuple(strides)
