"""The steps around a norm: the residual before it, and scale, shift, gate and activation after."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.spec import Operands, Spec

from .common import finished, select

_aten = torch.ops.aten

# Each as f(z, negative slope), and as the gradient of z from (the gradient of f, z, the slope).
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (lambda z, _: F.relu(z), lambda g, z, _: _aten.threshold_backward(g, z, 0)),
    "relu6": (lambda z, _: F.relu6(z), lambda g, z, _: _aten.hardtanh_backward(g, z, 0, 6)),
    "leaky_relu": (
        lambda z, slope: F.leaky_relu(z, slope),
        lambda g, z, slope: _aten.leaky_relu_backward(g, z, slope, False),
    ),
    "gelu": (lambda z, _: F.gelu(z), lambda g, z, _: _aten.gelu_backward(g, z)),
    "gelu_tanh": (
        lambda z, _: F.gelu(z, approximate="tanh"),
        # Beyond 30 the derivative is 0 or 1, and z³ might overflow.
        lambda g, z, _: _aten.gelu_backward(g, z.clamp(-30, 30), approximate="tanh"),
    ),
    "silu": (lambda z, _: F.silu(z), lambda g, z, _: _aten.silu_backward(g, z)),
    "hardswish": (lambda z, _: F.hardswish(z), lambda g, z, _: _aten.hardswish_backward(g, z)),
    "sigmoid": (lambda z, _: z.sigmoid(), lambda g, z, _: _aten.sigmoid_backward(g, z.sigmoid())),
    "tanh": (lambda z, _: z.tanh(), lambda g, z, _: _aten.tanh_backward(g, z.tanh())),
}


def stream_of(x: Tensor, residual: Tensor, mask: Tensor | None) -> Tensor:
    """x + residual in the residual's dtype, with zeros in its padding."""
    return finished(x + residual, x, mask, dtype=residual.dtype)


def _activated(spec: Spec, z: Tensor) -> Tensor:
    return z if spec.activation is None else ACTIVATIONS[spec.activation][0](z, spec.negative_slope)


def _activation_grad(spec: Spec, g: Tensor, z: Tensor) -> Tensor:
    if spec.activation is None:
        return g
    return ACTIVATIONS[spec.activation][1](g, z, spec.negative_slope)


def _modulated(operands: Operands, u: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """z = u · scale + shift, and the scale in the precision of u."""
    scale, shift = (
        None if t is None else select(mask, t.to(u.dtype)) for t in (operands.scale, operands.shift)
    )
    z = u if scale is None else u * scale
    return z if shift is None else z + shift, scale


def output(spec: Spec, operands: Operands, u: Tensor, mask: Tensor | None) -> Tensor:
    """The steps after a norm, whose result is u. The caller must fill the padding."""
    z, _ = _modulated(operands, u, mask)
    if operands.gate is None:
        return _activated(spec, z)
    return z * _activated(spec, select(mask, operands.gate.to(u.dtype)))


def gradients(
    spec: Spec, operands: Operands, grad: Tensor, u: Tensor, mask: Tensor | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """The gradient of u, and those that the spec asks for by their names in `Results`."""
    (z, wide_scale), g = _modulated(operands, u, mask), select(mask, grad.to(u.dtype))
    scale, shift, gate, grads = operands.scale, operands.shift, operands.gate, {}
    if gate is None:
        g = select(mask, _activation_grad(spec, g, z))
    else:
        wide_gate = select(mask, gate.to(u.dtype))
        if "gate" in spec.step_grads:
            gate_grad = _activation_grad(spec, g * z, wide_gate)
            grads["gate_grad"] = select(mask, gate_grad).to(gate.dtype)
        g = select(mask, g * _activated(spec, wide_gate))
    if shift is not None and "shift" in spec.step_grads:
        grads["shift_grad"] = g.sum_to_size(shift.shape).to(shift.dtype, copy=True)
    if scale is not None and "scale" in spec.step_grads:
        grads["scale_grad"] = select(mask, g * u).sum_to_size(scale.shape).to(scale.dtype)
    return g if wide_scale is None else g * wide_scale, grads
