"""The steps that all norms are made of.

Padding is selected away with `where`, never multiplied by 0, so NaN in it reaches no value and no
gradient. A `mask` is bool and of the input's rank, or None.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from isonorm._core.layouts import laid_out_like
from isonorm._core.offsets import Segments
from isonorm._core.pages import output_like
from isonorm._core.statistics import computed_dtype
from isonorm._core.values import surely
from isonorm._internals.compiler import exporting

# What a statistic spans: some dimensions, or in a packed batch the positions of a sample too.
Span: TypeAlias = tuple[int, ...] | Segments


def total(x: Tensor, span: Span) -> Tensor:
    return span.total(x) if isinstance(span, Segments) else _reduced(torch.sum, x, span)


def _reduced(function: Callable[..., Tensor], x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Over dimensions that lie apart in memory, one call would add value after value."""
    if _mode.is_fallback and len(dims) > 1:
        are_neighbours = max(dims) - min(dims) < len(dims)
        if not (are_neighbours and x.is_contiguous()):
            x, dims = function(x, dims[1:], keepdim=True), dims[:1]
    return function(x, dims, keepdim=True)


def spread(values: Tensor, span: Span) -> Tensor:
    """A value of each statistic, so that it broadcasts against the input."""
    return span.spread(values) if isinstance(span, Segments) else values


class _Mode(threading.local):
    is_fallback = False


_mode = _Mode()


@contextlib.contextmanager
def as_fallback() -> Iterator[None]:
    """Compute in float32, and in place. As for a kernel, autograd sees only the whole call."""
    previous, _mode.is_fallback = _mode.is_fallback, True
    try:
        with torch.no_grad():
            yield
    finally:
        _mode.is_fallback = previous


def spare(temporary: Tensor) -> Tensor | None:
    """The `out` of a step that is the last to read this temporary."""
    return temporary if _mode.is_fallback else None


def fresh(like: Tensor) -> Tensor | None:
    """The `out` of a step that makes a temporary."""
    return output_like(like) if _mode.is_fallback else None


def unit_for(size: Tensor) -> Tensor:
    """A divisor near this size. In the fallback it is a power of two, so that nothing rounds."""
    if not _mode.is_fallback:  # an exported graph cannot read a float's bits
        return nonzero(size)
    return (nonzero(size).clamp_min(2.0**-126).view(torch.int32) & 0x7F800000).view(torch.float32)


def working_dtype(x: Tensor) -> torch.dtype:
    """Float64, except where the device lacks it, or the runtime of an exported graph might."""
    is_narrow = _mode.is_fallback or exporting() or x.device.type not in ("cpu", "cuda")
    return computed_dtype(x.dtype) if is_narrow else torch.float64


def select(mask: Tensor | None, x: Tensor, fill: float = 0.0) -> Tensor:
    return x if mask is None else torch.where(mask, x, fill)


def widened(x: Tensor, mask: Tensor | None) -> Tensor:
    return select(mask, x.to(torch.promote_types(x.dtype, working_dtype(x))))


def finished(
    y: Tensor, x: Tensor, mask: Tensor | None, fill: float = 0.0, dtype: torch.dtype | None = None
) -> Tensor:
    """`y` with its padding filled, in the layout of `x`, and by default in its dtype."""
    return laid_out_like(select(mask, y, fill).to(dtype or x.dtype), x)


def count_valid(x: Tensor, mask: Tensor | None, dims: Span) -> Tensor:
    """How many values each statistic has. They are counted as integers."""
    if mask is None and _mode.is_fallback and not isinstance(dims, Segments):
        return x.new_full((1,) * x.dim(), math.prod(x.shape[d] for d in dims))
    valid = x.new_ones((1,) * x.dim(), dtype=torch.bool) if mask is None else mask
    if isinstance(dims, Segments):
        return dims.total(valid.expand(x.shape).long()).to(x.dtype)
    shape = [x.shape[d] if d in dims else valid.shape[d] for d in range(x.dim())]
    return valid.expand(shape).sum(dims, keepdim=True).to(x.dtype)


def largest(x: Tensor, mask: Tensor | None, dims: Span) -> Tensor:
    """The largest valid value, or the lowest finite number. It is a constant to autograd."""
    lowest = torch.finfo(x.dtype).min
    if isinstance(dims, Segments):
        return dims.largest(select(mask, x.detach(), -torch.inf)).clamp_min(lowest)
    if any(surely(x.shape[d] == 0) for d in dims):
        return x.detach().sum(dims, keepdim=True) + lowest
    return _reduced(torch.amax, select(mask, x.detach(), -torch.inf), dims).clamp_min(lowest)


def smallest(x: Tensor, mask: Tensor | None, dims: Span) -> Tensor:
    if mask is not None or isinstance(dims, Segments) or surely(x.numel() == 0):
        return -largest(-x.detach(), mask, dims)
    return _reduced(torch.amin, x.detach(), dims)


def nonzero(x: Tensor) -> Tensor:
    """A safe divisor, for a quotient that is discarded or 0 wherever `x` is 0."""
    return torch.where(x == 0, 1.0, x)


def inverse(x: Tensor) -> Tensor:
    """1 / x, or 0 for 0."""
    is_zero = x == 0
    return x.masked_fill(is_zero, 1.0).reciprocal().masked_fill(is_zero, 0.0)


def inverse_root(x: Tensor) -> Tensor:
    """The derivative of `rsqrt` takes a cube, which leaves the range long before x does."""
    is_zero = x == 0
    return x.masked_fill(is_zero, 1.0).sqrt().reciprocal().masked_fill(is_zero, 0.0)
