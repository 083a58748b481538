"""The activations and their derivatives, with torch's values at the kinks."""

import math

import triton
import triton.language as tl

from .arguments import View

_DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))
# Of twice the argument of GELU's tanh.
_LINEAR, _CUBIC = (tl.constexpr(4 * _DENSITY.value * factor) for factor in (1, 0.044715))


@triton.jit
def _clamped(z: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """NaN stays."""
    return tl.where(z < LOW, LOW, tl.where(z > HIGH, HIGH, z))


@triton.jit
def _sigmoid(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """sigmoid(z) and its derivative."""
    power = tl.exp(-tl.abs(z))
    upper = 1.0 / (1.0 + power)
    lower = power * upper
    return tl.where(z < 0.0, lower, upper), lower * upper


@triton.jit
def activated(view: View, z: tl.tensor, g: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """f(z), and g times its derivative. Whichever the caller ignores is not computed."""
    if view.ACTIVATION == "relu":
        return tl.where(z < 0.0, 0.0, z), tl.where(z <= 0.0, 0.0, g)
    elif view.ACTIVATION == "relu6":
        return _clamped(z, 0.0, 6.0), tl.where((z <= 0.0) | (z >= 6.0), 0.0, g)
    elif view.ACTIVATION == "leaky_relu":
        slope = tl.where(z > 0.0, 1.0, view.NEGATIVE_SLOPE)
        return z * slope, g * slope
    elif view.ACTIVATION == "hardswish":
        of_z = tl.where(z <= -3.0, 0.0, tl.where(z >= 3.0, g, g * (z * (1 / 3) + 0.5)))
        return z * (_clamped(z + 3.0, 0.0, 6.0) * (1 / 6)), of_z
    elif view.ACTIVATION == "sigmoid":
        share, slope = _sigmoid(z)
        return share, g * slope
    elif view.ACTIVATION == "silu":
        share, slope = _sigmoid(z)
        return z * share, g * (z * slope + share)
    elif view.ACTIVATION == "gelu_tanh":
        near = _clamped(z, -30.0, 30.0)  # beyond it the sigmoid is 0 or 1
        square = near * near
        share, slope = _sigmoid(near * (square * _CUBIC + _LINEAR))
        return z * share, g * (near * slope * (square * (3 * _CUBIC) + _LINEAR) + share)
    elif view.ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(z * 0.5**0.5)
        return z * share, g * (z * tl.exp(z * z * -0.5) * _DENSITY + share)
    elif view.ACTIVATION == "tanh":
        share, slope = _sigmoid(2.0 * z)
        square = z * z  # near 0, the difference below would cancel
        series = ((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
        return tl.where(square < 0.09, z + z * square * series, 2.0 * share - 1.0), g * (
            4.0 * slope
        )
    else:
        return z, g
