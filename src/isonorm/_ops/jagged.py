"""Jagged nested tensors, as their packed values and offsets. Other cases are left to torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.errors import ArgumentError
from isonorm._core.layouts import axis
from isonorm._core.offsets import Packed
from isonorm._internals.tensors import is_jagged, jagged_like, ragged_dim

from . import causal, channel, moments, row
from .checks import check_jagged_channels, checked_dims
from .extents import by_position
from .overrides import Entry, implements
from .softmax import softmax
from .steps import Steps, split

JAGGED = "NestedTensor"


@implements(JAGGED, *channel.NORMS, causal.group_norm)
def channel_norm(entry: Entry, x: Any, mask: Any, lengths: Any, *args: Any) -> Any:
    """Any entry point that begins (x, mask, lengths). `x` is (N, C, j)."""
    (values, packed), (own, steps), tail = _packed_channels(x, mask), split((lengths, *args)), ()
    if steps is not None:
        residual, gate = (_values(name, t, x) for name, t in _whole_operands(steps))
        scale, shift = (
            _per_sample(name, t) for name, t in (("scale", steps.scale), ("shift", steps.shift))
        )
        tail = Steps(_transposed(residual), scale, shift, _transposed(gate), steps.options)  # type: ignore[assignment]
    result = entry(values, packed, *own, *tail)
    return _each(result, lambda values: jagged_like(x, values.t()))


@implements(JAGGED, moments.moments)
def _moments(entry: Entry, x: Any, mask: Any, *args: Any) -> Any:
    return entry(*_packed_channels(x, mask), *args)


def _packed_channels(x: Any, mask: Any) -> tuple[Tensor, Packed]:
    check_jagged_channels(x)
    return x.values().t(), _packing_of(x, mask)


@implements(JAGGED, row.layer_norm, row.rms_norm)
def row_norm(entry: Entry, x: Any, mask: Any, *args: Any) -> Any:
    """Layer and RMS norm."""
    (*parameters, shape, dim, eps, offset), steps = split(args)
    count = len(shape) if isinstance(shape, Sequence) else 1
    first = x.dim() - count if dim is None else axis(dim, x.dim())
    if mask is not None or x.lengths() is not None or first <= ragged_dim(x):
        return NotImplemented
    tail: Any = ()
    if steps is not None:
        if ragged_dim(x) != 1 or is_jagged(steps.scale) or is_jagged(steps.shift):
            return NotImplemented
        residual, gate = (_values(name, t, x) for name, t in _whole_operands(steps))
        scale, shift = (
            _per_sample(name, t, 1) for name, t in (("scale", steps.scale), ("shift", steps.shift))
        )
        tail = by_position(
            Steps(residual, scale, shift, gate, steps.options), x.offsets(), x.values()
        )
    result = entry(x.values(), None, *parameters, shape, first - 1, eps, offset, *tail)
    return _each(result, lambda values: jagged_like(x, values))


@implements(JAGGED, row.normalize)
def _normalize(entry: Entry, x: Any, mask: Any, p: Any, dim: Any, *args: Any) -> Any:
    dims = checked_dims(x, dim)
    if mask is not None or x.lengths() is not None or 0 in dims or ragged_dim(x) in dims:
        return NotImplemented
    return jagged_like(x, entry(x.values(), None, p, tuple(d - 1 for d in dims), *args))


@implements(JAGGED, softmax)
def _softmax(entry: Entry, x: Any, mask: Any, dim: Any, *args: Any) -> Any:
    if mask is not None or dim is None or x.lengths() is not None or axis(dim, x.dim()) == 0:
        return NotImplemented
    dim = axis(dim, x.dim())
    packed = _packing_of(x, None) if dim == ragged_dim(x) else None
    return jagged_like(x, entry(x.values(), packed, dim - 1, *args))


def _packing_of(x: Any, mask: Any) -> Packed:
    if x.lengths() is not None:
        raise ArgumentError(
            "a jagged tensor's samples must lie end to end: got one with gaps. "
            "Call .contiguous() on it, before any transpose."
        )
    return Packed(x.offsets(), mask)


def _whole_operands(steps: Steps) -> list[tuple[str, Any]]:
    return [("residual", steps.residual), ("gate", steps.gate)]


def _values(name: str, operand: Any, x: Any) -> Any:
    if operand is not None and not (is_jagged(operand) and operand.shape == x.shape):
        got = tuple(operand.shape) if isinstance(operand, Tensor) else type(operand).__name__
        raise ArgumentError(
            f"{name} must be jagged like the input {tuple(x.shape)}: got {got}. "
            "Build it with the input's offsets."
        )
    return None if operand is None else operand.values()


def _per_sample(name: str, operand: Any, ragged: int = 2) -> Any:
    """A scale or a shift without the ragged dimension, along which it must be broadcast."""
    if not isinstance(operand, Tensor):
        return operand
    if operand.is_nested or operand.dim() < 3 or operand.shape[ragged] != 1:
        raise ArgumentError(
            f"{name} of a jagged input must be a dense tensor of its rank, with size 1 along the "
            f"ragged dimension {ragged}: got shape {tuple(operand.shape)}."
        )
    return operand.squeeze(ragged)


def _transposed(values: Any) -> Any:
    return None if values is None else torch.t(values)


def _each(result: Any, function: Callable[[Tensor], Tensor]) -> Any:
    return tuple(map(function, result)) if isinstance(result, tuple) else function(result)
