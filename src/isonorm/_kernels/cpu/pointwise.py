"""The fused steps: what happens to a value on its way into a norm, and on its way out.

    u = x̂ · weight + bias
    z = u · scale + shift
    y = activation(z), or with a gate, z · activation(gate)

`start` is the offset of a line, or of a strip's row, in every tensor of the input's shape. A step
that the variant lacks is not compiled.

Backward needs the gradient of u twice, for its sums and for dx. If that is costly to compute, the
first pass *stashes* it in one of the results, where the second pass reads it back.
"""

from .activations import activated
from .arguments import Arguments
from .compiler import inline
from .padding import pad
from .simd.moves import AHEAD, Span
from .simd.pointers import Pointer, as_stored, prefetch, store_result
from .simd.spans import where
from .simd.vectors import Vector


@inline
def load_input(a: Arguments, start: int, at: Span, ahead: int) -> Vector:
    """With a residual, every pass adds it again: that costs less than a pass to store the sum."""
    prefetch(a, a.x + start + ahead, at)
    if not a.has_residual:
        return (a.x + start)[at]
    prefetch(a, a.addend + start + ahead, at)
    return as_stored(a.x, (a.addend + start)[at] + (a.x + start)[at])


@inline
def store_output(a: Arguments, start: int, at: Span, y: Vector, stream: Vector) -> None:
    """Store y, and the residual stream if the call returns it. Padding gets 0."""
    store_result(a, a.out + start, at, where(at, y, 0.0))
    if a.has_residual and a.stream:
        store_result(a, a.stream + start, at, where(at, stream, 0.0))


@inline
def prefetch_operands(a: Arguments, start: int, at: Span) -> None:
    if a.scaled:
        prefetch(a, a.scale + start, at)
    if a.shifted:
        prefetch(a, a.shift + start, at)
    if a.gated:
        prefetch(a, a.gate + start, at)


@inline
def _modulated(a: Arguments, start: int, at: Span, u: Vector) -> Vector:
    if a.scaled:
        u *= (a.scale + start)[at]
    if a.shifted:
        u += (a.shift + start)[at]
    return u


@inline
def apply_steps(a: Arguments, start: int, at: Span, u: Vector) -> Vector:
    """From u to y."""
    z = _modulated(a, start, at, u)
    return z * activated(a, (a.gate + start)[at], z)[0] if a.gated else activated(a, z, z)[0]


@inline
def _gradients(a: Arguments, start: int, at: Span, u: Vector) -> tuple[Vector, Vector, Vector]:
    """The gradients of u, of z and of the gate."""
    g, z = (a.grad + start)[at], _modulated(a, start, at, u)
    if a.gated:
        factor, of_gate = activated(a, (a.gate + start)[at], g * z)
        of_z = g * factor
    else:
        of_z = of_gate = activated(a, z, g)[1]
    return of_z * (a.scale + start)[at] if a.scaled else of_z, of_z, of_gate


@inline
def grad_for_sums(a: Arguments, start: int, at: Span, u: Vector, ahead: int) -> Vector:
    """The gradient of u. Those of the scale, shift and gate are written on the way."""
    of_u, of_z, of_gate = _gradients(a, start, at, u)
    prefetch_operands(a, start + ahead, at)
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
def _store(a: Arguments, pointer: Pointer, at: Span, value: Vector, ahead: int) -> None:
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
def grad_for_dx(a: Arguments, start: int, at: Span, u: Vector, ahead: int) -> Vector:
    """The gradient of u again."""
    if a.stashes:
        prefetch(a, a.stash + (start + ahead), at)
        return (a.stash + start)[at]
    prefetch_operands(a, start + ahead, at)
    return _gradients(a, start, at, u)[0]


@inline
def store_grad(a: Arguments, start: int, at: Span, dx: Vector) -> None:
    """Add the gradient of the returned stream, and store dx in one dtype or in both."""
    if a.has_residual and a.stream_grad:
        prefetch(a, a.stream_grad + (start + AHEAD), at)
        dx += (a.stream_grad + start)[at]
    store_output(a, start, at, dx, dx)


@inline
def pad_output(a: Arguments, start: int, stop: int) -> None:
    """Write 0 to padding that the loops have skipped. In backward, the output is dx."""
    if a.out:
        pad(a, a.out, start, stop, 0.0)
    if a.has_residual and a.stream:
        pad(a, a.stream, start, stop, 0.0)
