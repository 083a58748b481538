"""Precision, padding and temporaries, for every norm in plain torch.

Padding is selected away with `where`, never multiplied by 0, so NaN in it reaches no value and no
gradient. A `mask` is bool and of the input's rank, or None.

The specification and the fallback are the same code. `as_fallback` switches it from float64 with
autograd to float32 with `out=` buffers.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from isonorm._core.layouts import laid_out_like
from isonorm._core.pages import output_like
from isonorm._core.statistics import computed_dtype
from isonorm._internals.compiler import exporting


class _Mode(threading.local):
    is_fallback = False


mode = _Mode()


@contextlib.contextmanager
def as_fallback() -> Iterator[None]:
    """Compute in float32, and in place. As for a kernel, autograd sees only the whole call."""
    previous, mode.is_fallback = mode.is_fallback, True
    try:
        with torch.no_grad():
            yield
    finally:
        mode.is_fallback = previous


def reuse(temporary: Tensor) -> Tensor | None:
    """`out=` for the last operation that reads this temporary. Autograd does not allow one."""
    return temporary if mode.is_fallback else None


def fresh(like: Tensor) -> Tensor | None:
    """`out=` for an operation that makes a new temporary, so that it is put on huge pages."""
    return output_like(like) if mode.is_fallback else None


def working_dtype(x: Tensor) -> torch.dtype:
    """Float64, except where the device lacks it, or the runtime of an exported graph might."""
    is_narrow = mode.is_fallback or exporting() or x.device.type not in ("cpu", "cuda")
    return computed_dtype(x.dtype) if is_narrow else torch.float64


def select(mask: Tensor | None, x: Tensor, fill: float = 0.0) -> Tensor:
    return x if mask is None else torch.where(mask, x, fill)


def in_working_dtype(x: Tensor, mask: Tensor | None) -> Tensor:
    """`x` in the working precision, with zeros in its padding."""
    return select(mask, x.to(torch.promote_types(x.dtype, working_dtype(x))))


def finished(
    y: Tensor, x: Tensor, mask: Tensor | None, fill: float = 0.0, dtype: torch.dtype | None = None
) -> Tensor:
    """`y` with its padding filled, with the strides of `x`, and by default in its dtype."""
    return laid_out_like(select(mask, y, fill).to(dtype or x.dtype), x)


def nonzero(x: Tensor) -> Tensor:
    """A safe divisor, for a quotient that is discarded or 0 wherever `x` is 0."""
    return torch.where(x == 0, 1.0, x)


def inverse(x: Tensor) -> Tensor:
    """1 / x, or 0 for 0."""
    is_zero = x == 0
    return x.masked_fill(is_zero, 1.0).reciprocal().masked_fill(is_zero, 0.0)


def inverse_root(x: Tensor) -> Tensor:
    """1 / sqrt(x), or 0 for 0. The derivative of `rsqrt` takes a cube, which would overflow."""
    is_zero = x == 0
    return x.masked_fill(is_zero, 1.0).sqrt().reciprocal().masked_fill(is_zero, 0.0)
