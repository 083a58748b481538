"""The steps that all norms are made of.

Padding is selected away with `where`, never multiplied by 0, so NaN in it reaches no value and no
gradient. A `mask` is bool and of the input's rank, or None.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from isonorm._core.layouts import laid_out_like
from isonorm._core.offsets import Segments
from isonorm._core.statistics import computed_dtype
from isonorm._core.torch_internals import exporting
from isonorm._core.values import surely

# What a statistic spans: some dimensions, or in a packed batch the positions of a sample too.
Span: TypeAlias = tuple[int, ...] | Segments


def total(x: Tensor, span: Span) -> Tensor:
    return span.total(x) if isinstance(span, Segments) else x.sum(span, keepdim=True)


def spread(values: Tensor, span: Span) -> Tensor:
    """A value of each statistic, so that it broadcasts against the input."""
    return span.spread(values) if isinstance(span, Segments) else values


def working_dtype(x: Tensor) -> torch.dtype:
    """Float64, except where the device lacks it, or the runtime of an exported graph might."""
    portable = exporting() or x.device.type not in ("cpu", "cuda")
    return computed_dtype(x.dtype) if portable else torch.float64


def select(mask: Tensor | None, x: Tensor, fill: float = 0.0) -> Tensor:
    return x if mask is None else torch.where(mask, x, fill)


def widened(x: Tensor, mask: Tensor | None) -> Tensor:
    return select(mask, x.to(torch.promote_types(x.dtype, working_dtype(x))))


def affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    if weight is not None:
        y = y * weight.to(y.dtype).reshape(shape)
    if bias is not None:
        y = y + bias.to(y.dtype).reshape(shape)
    return y


def finished(
    y: Tensor, x: Tensor, mask: Tensor | None, fill: float = 0.0, dtype: torch.dtype | None = None
) -> Tensor:
    """`y` with its padding filled, in the layout of `x`, and by default in its dtype."""
    return laid_out_like(select(mask, y, fill).to(dtype or x.dtype), x)


def count_valid(x: Tensor, mask: Tensor | None, dims: Span) -> Tensor:
    """How many values each statistic has. They are counted as integers."""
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
    return select(mask, x.detach(), -torch.inf).amax(dims, keepdim=True).clamp_min(lowest)


def nonzero(x: Tensor) -> Tensor:
    """A safe divisor, for a quotient that is discarded or 0 wherever `x` is 0."""
    return torch.where(x == 0, 1.0, x)


def reciprocal_root(mean_square: Tensor, eps: float, unit: Tensor) -> Tensor:
    """1 / sqrt(mean_square + eps), all measured in `unit`. It is 0 where the sum is 0."""
    square = mean_square + torch.ones_like(unit) * eps / unit / unit
    return torch.where(square == 0, 0.0, nonzero(square).rsqrt())


def standardized(x: Tensor, mask: Tensor | None, mean: Tensor, rstd: Tensor) -> Tensor:
    """x̂ by given statistics, and 0 in the padding. No difference of two halves overflows."""
    return select(mask, select(mask, x / 2 - mean / 2) * rstd * 2)


class Standardized(NamedTuple):
    output: Tensor
    size: Tensor
    mean: Tensor
    std: Tensor
    rstd: Tensor
    var: Tensor


def standardize(x: Tensor, mask: Tensor | None, dims: Span, eps: float) -> Standardized:
    """(x − mean) / sqrt(var + eps) over the valid values along `dims`. Padding must be 0.

    The result does not depend on the shift or the unit that x is measured in, so those are chosen
    as constants: a shift near the mean, which is exact for a constant input, and a unit that keeps
    every square in range.
    """
    count = count_valid(x, mask, dims)
    divisor = nonzero(count)
    half = x / 2  # no difference of two halves overflows
    shift = total(half.detach() / spread(divisor, dims), dims)
    shift = shift.minimum(largest(half, mask, dims)).maximum(-largest(-half, mask, dims))
    shift = torch.where(count > 0, shift, 0.0)
    deviation = select(mask, half - spread(shift, dims))

    unit = nonzero(largest(deviation.abs(), None, dims).clamp_min(abs(eps) ** 0.5 / 2))
    z = deviation / spread(unit, dims)
    rest = total(z, dims) / divisor
    z = select(mask, z - spread(rest, dims))
    var = total(z.square(), dims) / divisor
    scale = reciprocal_root(var, eps / 4, unit)
    mean, std = 2 * (shift + rest * unit), 2 * (var.detach().sqrt() * unit)
    table = count.expand_as(mean), mean, std, scale / unit / 2
    return Standardized(z * spread(scale, dims), *table, 4 * var * unit * unit)
