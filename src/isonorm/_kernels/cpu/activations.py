"""The activations and their derivatives, with torch's values at the kinks."""

import math

from .arguments import Arguments
from .compiler import inline
from .simd.functions import at_least, at_most, choose, exp, expm1, magnitude, normal_tail
from .simd.vectors import Vector

# The activations that cost more to compute again than their result costs to store.
COSTLY = "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"

_DENSITY = 1 / math.sqrt(2 * math.pi)
_LINEAR, _CUBIC = 4 * _DENSITY, 4 * _DENSITY * 0.044715  # of twice the argument of GELU's tanh


@inline
def _sigmoid(z: Vector) -> tuple[Vector, Vector]:
    """sigmoid(z) and its derivative. Both keep their relative accuracy in both tails."""
    power = exp(0.0 - magnitude(z))
    upper = 1.0 / (power + 1.0)
    lower = power * upper
    return choose(z < 0.0, lower, upper), lower * upper


@inline
def activated(a: Arguments, z: Vector, g: Vector) -> tuple[Vector, Vector]:
    """f(z), and g times its derivative. Whichever the caller ignores is not computed."""
    if a.activation == "relu":
        return at_least(z, 0.0), choose(z <= 0.0, 0.0, g)
    if a.activation == "relu6":
        return at_most(at_least(z, 0.0), 6.0), choose((z <= 0.0) | (z >= 6.0), 0.0, g)
    if a.activation == "leaky_relu":
        return choose(z > 0.0, z, z * a.negative_slope), choose(z > 0.0, g, g * a.negative_slope)
    if a.activation == "hardswish":
        inside = g * (z * (1 / 3) + 0.5)
        factor = at_most(at_least(z + 3.0, 0.0), 6.0) * (1 / 6)
        return z * factor, choose(z <= -3.0, 0.0, choose(z >= 3.0, g, inside))
    if a.activation == "sigmoid":
        factor, slope = _sigmoid(z)
        return factor, g * slope
    if a.activation == "silu":
        factor, slope = _sigmoid(z)
        return z * factor, g * (z * slope + factor)
    if a.activation == "gelu_tanh":
        clamped = at_most(at_least(z, -30.0), 30.0)  # beyond it the sigmoid is 0 or 1
        square = clamped * clamped
        factor, slope = _sigmoid(clamped * (square * _CUBIC + _LINEAR))
        return z * factor, g * (clamped * slope * (square * (3 * _CUBIC) + _LINEAR) + factor)
    if a.activation == "gelu":
        bell = exp(z * z * -0.5)
        tail = bell * normal_tail(magnitude(z))  # P(Z > |z|)
        factor = choose(z < 0.0, tail, 1.0 - tail)
        return z * factor, g * (z * bell * _DENSITY + factor)
    if a.activation == "tanh":
        excess = expm1(magnitude(z) * -2.0)
        negative = excess / (excess + 2.0)  # tanh(−|z|)
        return choose(z < 0.0, negative, 0.0 - negative), g * (_sigmoid(z * 2.0)[1] * 4.0)
    return z, g
