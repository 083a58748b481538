"""Tensors in the form that kernels can address through a raw pointer."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

from isonorm._core.layouts import same_layout

_LARGE = 4 << 20  # two huge pages

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def output_like(x: Tensor) -> Tensor:
    """`torch.empty_like`, on huge pages if it is large: page faults cost more than the kernel."""
    out = torch.empty_like(x)
    if out.nbytes >= _LARGE and out.is_cpu and sys.platform == "linux":
        skipped = -out.data_ptr() % mmap.PAGESIZE
        _madvise(out.data_ptr() + skipped, out.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return out


def dense(tensor: Tensor | None, dtype: torch.dtype, size: int) -> Tensor | None:
    """A small operand, as `size` contiguous values of `dtype`."""
    if tensor is None:
        return None
    if tensor.numel() != size:
        raise RuntimeError(f"a kernel needs {size} values: got shape {tuple(tensor.shape)}.")
    if tensor.dtype is dtype and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)


def gradient_like(x: Tensor, grad: Tensor, spare: Tensor | None) -> Tensor:
    """An upstream gradient laid out as `x` is. A copy goes to `spare`, if that is given."""
    if grad.shape != x.shape:
        raise RuntimeError(f"a gradient must have shape {tuple(x.shape)}: got {tuple(grad.shape)}.")
    if grad.dtype is x.dtype and not grad.is_neg() and same_layout(x, grad):
        return grad
    return (output_like(x) if spare is None else spare).copy_(grad)


def stored_as(tensor: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    """A mask or a table, broadcast to `shape`, with its dimensions stored in `order`."""
    if tensor.shape != shape:
        tensor = tensor.expand(shape)
    varying = [d for d in order if shape[d] != 1]
    return (tensor if varying == sorted(varying) else tensor.permute(order)).contiguous()
