"""Tensors in the form that kernels address through a raw pointer."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from isonorm._core.layouts import has_strides

LARGE = 4 << 20  # bytes: two huge pages
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None) if sys.platform == "linux" else None

if _HUGE_PAGES is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def output_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return _on_huge_pages(torch.empty_like(x, dtype=dtype))


def _on_huge_pages(tensor: Tensor) -> Tensor:
    """For a large new tensor, page faults would cost more than the kernel."""
    if tensor.nbytes >= LARGE and tensor.is_cpu and _HUGE_PAGES is not None:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, _HUGE_PAGES)
    return tensor


class Form(NamedTuple):
    """All that a kernel assumes of a tensor."""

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
        return _on_huge_pages(self.allocator()()).copy_(tensor)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """The strides of a tensor whose dimensions are stored in `order`, outermost first."""
    strides, step = [1] * len(shape), 1
    for d in reversed(range(len(shape)) if order is None else order):
        strides[d], step = step, step * shape[d]
    return tuple(strides)
