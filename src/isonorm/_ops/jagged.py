"""Run a call on a jagged nested tensor as one on its packed values and offsets.

An override that returns `NotImplemented` leaves the call to torch's own function.
"""

from collections.abc import Callable, Sequence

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
from .steps import Output, Steps, split

JAGGED = "NestedTensor"


class _Jagged(Tensor):
    """For annotations: torch's own class is private."""

    offsets: Callable[[], Tensor]
    lengths: Callable[[], Tensor | None]  # None unless there are gaps between the samples


@implements(JAGGED, *channel.NORMS, causal.group_norm)
def channel_norm(entry: Entry, x: _Jagged, mask: Tensor | None, *args: object) -> Output:
    """Any entry point that begins (x, mask, lengths). `x` is (N, C, j)."""
    (values, packed), (own, steps) = _packed_channels(x, mask), split(args)
    tail: Sequence[object] = ()
    if steps is not None:
        residual, scale, shift, gate, options = _dense_steps(steps, x, 2)
        residual, gate = (None if t is None else t.t() for t in (residual, gate))
        tail = residual, scale, shift, gate, options
    return _each(entry(values, packed, *own, *tail), lambda y: jagged_like(x, y.t()))


@implements(JAGGED, moments.moments)
def _moments(entry: Entry, x: _Jagged, mask: Tensor | None, *args: object) -> moments.Moments:
    return entry(*_packed_channels(x, mask), *args)


@implements(JAGGED, row.layer_norm, row.rms_norm)
def row_norm(entry: Entry, x: _Jagged, mask: Tensor | None, *args: object) -> Output:
    """Layer and RMS norm."""
    (*parameters, shape, dim, eps, offset), steps = split(args)
    count = len(shape) if isinstance(shape, Sequence) else 1
    first = x.dim() - count if dim is None else axis(dim, x.dim())
    if mask is not None or x.lengths() is not None or first <= ragged_dim(x):
        return NotImplemented
    tail: Sequence[object] = ()
    if steps is not None:
        if ragged_dim(x) != 1 or is_jagged(steps.scale) or is_jagged(steps.shift):
            return NotImplemented
        tail = by_position(_dense_steps(steps, x, 1), x.offsets(), x.values())
    result = entry(x.values(), None, *parameters, shape, first - 1, eps, offset, *tail)
    return _each(result, lambda y: jagged_like(x, y))


@implements(JAGGED, row.normalize)
def _normalize(
    entry: Entry, x: _Jagged, mask: Tensor | None, p: float, dim: Sequence[int], *args: object
) -> Tensor:
    dims = checked_dims(x, dim)
    if mask is not None or x.lengths() is not None or 0 in dims or ragged_dim(x) in dims:
        return NotImplemented
    return jagged_like(x, entry(x.values(), None, p, tuple(d - 1 for d in dims), *args))


@implements(JAGGED, softmax)
def _softmax(entry: Entry, x: _Jagged, mask: object, dim: int | None, *args: object) -> Tensor:
    if mask is not None or dim is None or x.lengths() is not None or axis(dim, x.dim()) == 0:
        return NotImplemented
    dim = axis(dim, x.dim())
    packed = Packed(x.offsets(), None) if dim == ragged_dim(x) else None
    return jagged_like(x, entry(x.values(), packed, dim - 1, *args))


def _packed_channels(x: _Jagged, mask: Tensor | None) -> tuple[Tensor, Packed]:
    check_jagged_channels(x)
    if x.lengths() is not None:
        raise ArgumentError(
            "a jagged tensor's samples must lie end to end: got one with gaps. "
            "Call .contiguous() on it, before any transpose."
        )
    return x.values().t(), Packed(x.offsets(), mask)


def _dense_steps(steps: Steps, x: Tensor, ragged: int) -> Steps:
    """The packed values of residual and gate, and a scale and a shift with a row per sample."""
    residual, gate = _values("residual", steps.residual, x), _values("gate", steps.gate, x)
    scale = _per_sample("scale", steps.scale, ragged)
    shift = _per_sample("shift", steps.shift, ragged)
    return Steps(residual, scale, shift, gate, steps.options)


def _values(name: str, operand: Tensor | None, x: Tensor) -> Tensor | None:
    if operand is not None and not (is_jagged(operand) and operand.shape == x.shape):
        got = tuple(operand.shape) if isinstance(operand, Tensor) else type(operand).__name__
        raise ArgumentError(
            f"{name} must be jagged like the input {tuple(x.shape)}: got {got}. "
            "Build it with the input's offsets."
        )
    return None if operand is None else operand.values()


def _per_sample(name: str, operand: Tensor | None, ragged: int) -> Tensor | None:
    """A scale or a shift without the ragged dimension, along which it must be broadcast."""
    if not isinstance(operand, Tensor):
        return operand
    if operand.is_nested or operand.dim() < 3 or operand.shape[ragged] != 1:
        raise ArgumentError(
            f"{name} of a jagged input must be a dense tensor of its rank, with size 1 along the "
            f"ragged dimension {ragged}: got shape {tuple(operand.shape)}."
        )
    return operand.squeeze(ragged)


def _each(output: Output, wrap: Callable[[Tensor], Tensor]) -> Output:
    return (wrap(output[0]), wrap(output[1])) if isinstance(output, tuple) else wrap(output)
