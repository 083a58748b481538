"""The fused steps: what happens to a value on its way into a norm, and on its way out.

`start` is where a line or a row begins in the input, and u = x̂ · weight + bias. A step that the
variant lacks is not compiled.
"""

from typing import Any

from .activations import activated
from .arguments import Arguments
from .compiler import inline
from .padding import pad
from .simd.lanes import Span, where
from .simd.moves import AHEAD
from .simd.pointers import Pointer, as_stored, prefetch, store_for_later


@inline
def load_input(a: Arguments, start: int, at: Span, ahead: int) -> Any:
    """With a residual, every pass adds it again: that costs less than a pass to store the sum."""
    prefetch(a, a.x + start + ahead, at)
    if not a.adds:
        return (a.x + start)[at]
    prefetch(a, a.addend + start + ahead, at)
    return as_stored(a.x, (a.addend + start)[at] + (a.x + start)[at])


@inline
def store_output(a: Arguments, start: int, at: Span, y: Any, loaded: Any) -> None:
    store_for_later(a, a.out + start, at, where(at, y, 0.0))
    if a.adds and a.stream:
        store_for_later(a, a.stream + start, at, where(at, loaded, 0.0))


@inline
def fetch_operands(a: Arguments, start: int, at: Span) -> None:
    if a.scaled:
        prefetch(a, a.scale + start, at)
    if a.shifted:
        prefetch(a, a.shift + start, at)
    if a.gated:
        prefetch(a, a.gate + start, at)


@inline
def _modulated(a: Arguments, start: int, at: Span, u: Any) -> Any:
    if a.scaled:
        u *= (a.scale + start)[at]
    if a.shifted:
        u += (a.shift + start)[at]
    return u


@inline
def output(a: Arguments, start: int, at: Span, u: Any) -> Any:
    z = _modulated(a, start, at, u)
    return z * activated(a, (a.gate + start)[at], z)[0] if a.gated else activated(a, z, z)[0]


@inline
def _gradients(a: Arguments, start: int, at: Span, u: Any) -> tuple[Any, Any, Any]:
    """The gradients of u, of z and of the gate."""
    g, z = (a.grad + start)[at], _modulated(a, start, at, u)
    if a.gated:
        share, of_gate = activated(a, (a.gate + start)[at], g * z)
        of_z = g * share
    else:
        of_z = of_gate = activated(a, z, g)[1]
    return of_z * (a.scale + start)[at] if a.scaled else of_z, of_z, of_gate


@inline
def first_gradient(a: Arguments, start: int, at: Span, u: Any, ahead: int) -> Any:
    """The gradient of u, for the sums. Those of the operands are written on the way."""
    of_u, of_z, of_gate = _gradients(a, start, at, u)
    fetch_operands(a, start + ahead, at)
    if a.scaled and a.scale_grad:
        _store(a, a.scale_grad + start, at, of_z * u, ahead)
    if a.shifted and a.shift_grad:
        _store(a, a.shift_grad + start, at, of_z, ahead)
    if a.gated and a.gate_grad:
        _store(a, a.gate_grad + start, at, of_gate, ahead)
    if a.stashes:
        _store(a, a.stash + start, at, of_u, ahead)
    return of_u


@inline
def _store(a: Arguments, pointer: Pointer, at: Span, value: Any, ahead: int) -> None:
    prefetch(a, pointer + ahead, at)
    pointer[at] = where(at, value, 0.0)


@inline
def pad_operand_grads(a: Arguments, start: int, stop: int) -> None:
    if a.scaled and a.scale_grad:
        pad(a, a.scale_grad, start, stop, 0.0)
    if a.shifted and a.shift_grad:
        pad(a, a.shift_grad, start, stop, 0.0)
    if a.gated and a.gate_grad:
        pad(a, a.gate_grad, start, stop, 0.0)


@inline
def second_gradient(a: Arguments, start: int, at: Span, u: Any, ahead: int) -> Any:
    """The gradient of u again, for dx."""
    if a.stashes:
        prefetch(a, a.stash + (start + ahead), at)
        return (a.stash + start)[at]
    fetch_operands(a, start + ahead, at)
    return _gradients(a, start, at, u)[0]


@inline
def store_gradient(a: Arguments, start: int, at: Span, dx: Any) -> None:
    """The stream's own gradient joins it, and it may be wanted in the stream's dtype too."""
    if a.adds and a.stream_grad:
        prefetch(a, a.stream_grad + (start + AHEAD), at)
        dx += (a.stream_grad + start)[at]
    store_output(a, start, at, dx, dx)


@inline
def pad_output(a: Arguments, start: int, stop: int) -> None:
    """In backward, the output is the input's gradient."""
    if a.out:
        pad(a, a.out, start, stop, 0.0)
    if a.adds and a.stream:
        pad(a, a.stream, start, stop, 0.0)
