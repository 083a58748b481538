"""New tensors on huge pages."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

LARGE = 4 << 20  # bytes: two huge pages
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", None) if sys.platform == "linux" else None

if _HUGE_PAGES is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def output_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return on_huge_pages(torch.empty_like(x, dtype=dtype))


def on_huge_pages(tensor: Tensor) -> Tensor:
    """For a large new tensor, page faults would cost more than the kernel."""
    if tensor.nbytes >= LARGE and tensor.is_cpu and _HUGE_PAGES is not None:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skipped, tensor.nbytes - skipped, _HUGE_PAGES)
    return tensor
