"""Reductions over the values of each statistic. Their results keep the input's rank."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from isonorm._core.offsets import Segments
from isonorm._core.values import known_true

from .common import mode, select

# What a statistic spans: some dimensions, or in a packed batch the positions of a sample too.
Span: TypeAlias = tuple[int, ...] | Segments


def total(x: Tensor, span: Span) -> Tensor:
    return span.total(x) if isinstance(span, Segments) else _reduced(torch.sum, x, span)


def spread(values: Tensor, span: Span) -> Tensor:
    """The result of a reduction, in a shape that broadcasts against the input."""
    return span.spread(values) if isinstance(span, Segments) else values


def count_valid(x: Tensor, mask: Tensor | None, span: Span) -> Tensor:
    """How many values each statistic has. They are counted as integers."""
    if mask is None and mode.is_fallback and not isinstance(span, Segments):
        return x.new_full((1,) * x.dim(), math.prod(x.shape[d] for d in span))
    valid = x.new_ones((1,) * x.dim(), dtype=torch.bool) if mask is None else mask
    if isinstance(span, Segments):
        return span.total(valid.expand(x.shape).long()).to(x.dtype)
    shape = [x.shape[d] if d in span else valid.shape[d] for d in range(x.dim())]
    return valid.expand(shape).sum(span, keepdim=True).to(x.dtype)


def largest(x: Tensor, mask: Tensor | None, span: Span) -> Tensor:
    """The largest valid value, or the lowest finite number. It is a constant to autograd."""
    lowest = torch.finfo(x.dtype).min
    if isinstance(span, Segments):
        return span.largest(select(mask, x.detach(), -torch.inf)).clamp_min(lowest)
    if any(known_true(x.shape[d] == 0) for d in span):
        return x.detach().sum(span, keepdim=True) + lowest
    return _reduced(torch.amax, select(mask, x.detach(), -torch.inf), span).clamp_min(lowest)


def smallest(x: Tensor, mask: Tensor | None, span: Span) -> Tensor:
    if mask is not None or isinstance(span, Segments) or known_true(x.numel() == 0):
        return -largest(-x.detach(), mask, span)
    return _reduced(torch.amin, x.detach(), span)


def _reduced(function: Callable[..., Tensor], x: Tensor, dims: tuple[int, ...]) -> Tensor:
    """In two passes if `dims` are not contiguous. torch would add their values one by one."""
    if mode.is_fallback and len(dims) > 1:
        are_neighbours = max(dims) - min(dims) < len(dims)
        if not (are_neighbours and x.is_contiguous()):
            x, dims = function(x, dims[1:], keepdim=True), dims[:1]
    return function(x, dims, keepdim=True)
