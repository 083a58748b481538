"""The steps around a norm: the residual before it, and scale, shift, gate and activation after."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from isonorm._core.spec import Spec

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


def activated(spec: Spec, z: Tensor) -> Tensor:
    return z if spec.activation is None else ACTIVATIONS[spec.activation][0](z, spec.negative_slope)


def _back_through(spec: Spec, g: Tensor, z: Tensor) -> Tensor:
    if spec.activation is None:
        return g
    return ACTIVATIONS[spec.activation][1](g, z, spec.negative_slope)


def _modulated(t: Any, u: Tensor, mask: Tensor | None) -> tuple[Tensor, Any, Any]:
    """z, the scale and the gate, in the precision of u."""
    scale, shift, gate = (
        None if operand is None else select(mask, operand.to(u.dtype))
        for operand in (t.scale, t.shift, t.gate)
    )
    z = u if scale is None else u * scale
    return z if shift is None else z + shift, scale, gate


def output(spec: Spec, t: Any, u: Tensor, mask: Tensor | None) -> Tensor:
    """y, from a norm's result u and the operands in `t`. The caller must fill its padding."""
    z, _, gate = _modulated(t, u, mask)
    return activated(spec, z) if gate is None else z * activated(spec, gate)


def gradients(
    spec: Spec, t: Any, u: Tensor, mask: Tensor | None
) -> tuple[Tensor, dict[str, Tensor]]:
    """The gradient of u, and those that the spec asks for by their names in `Results`."""
    (z, scale, gate), g = _modulated(t, u, mask), select(mask, t.grad.to(u.dtype))
    grads = {}
    if "gate" in spec.step_grads:
        grads["gate_grad"] = select(mask, _back_through(spec, g * z, gate)).to(t.gate.dtype)
    g = select(mask, _back_through(spec, g, z) if gate is None else g * activated(spec, gate))
    if "shift" in spec.step_grads:
        grads["shift_grad"] = g.sum_to_size(t.shift.shape).to(t.shift.dtype, copy=True)
    if "scale" in spec.step_grads:
        grads["scale_grad"] = select(mask, g * u).sum_to_size(t.scale.shape).to(t.scale.dtype)
    return g if scale is None else g * scale, grads
