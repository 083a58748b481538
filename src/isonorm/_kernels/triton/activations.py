"""The activations and their derivatives, with torch's values at the kinks."""

import math

import triton
import triton.language as tl

from .arguments import Config

_DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))
# GELU's tanh approximation is z · sigmoid(_LINEAR · z + _CUBIC · z³).
_LINEAR, _CUBIC = (tl.constexpr(4 * _DENSITY.value * factor) for factor in (1, 0.044715))


@triton.jit
def _clamped(z: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(z < LOW, LOW, tl.where(z > HIGH, HIGH, z))


@triton.jit
def _sigmoid(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """sigmoid(z) and its derivative."""
    power = tl.exp(-tl.abs(z))
    upper = 1.0 / (1.0 + power)
    lower = power * upper
    return tl.where(z < 0.0, lower, upper), lower * upper


@triton.jit
def activated(config: Config, z: tl.tensor, g: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """f(z), and g times its derivative. Whichever the caller ignores is not computed."""
    if config.ACTIVATION == "relu":
        return tl.where(z < 0.0, 0.0, z), tl.where(z <= 0.0, 0.0, g)
    elif config.ACTIVATION == "relu6":
        return _clamped(z, 0.0, 6.0), tl.where((z <= 0.0) | (z >= 6.0), 0.0, g)
    elif config.ACTIVATION == "leaky_relu":
        slope = tl.where(z > 0.0, 1.0, config.NEGATIVE_SLOPE)
        return z * slope, g * slope
    elif config.ACTIVATION == "hardswish":
        z_grad = tl.where(z <= -3.0, 0.0, tl.where(z >= 3.0, g, g * (z * (1 / 3) + 0.5)))
        return z * (_clamped(z + 3.0, 0.0, 6.0) * (1 / 6)), z_grad
    elif config.ACTIVATION == "sigmoid":
        factor, slope = _sigmoid(z)
        return factor, g * slope
    elif config.ACTIVATION == "silu":
        factor, slope = _sigmoid(z)
        return z * factor, g * (z * slope + factor)
    elif config.ACTIVATION == "gelu_tanh":
        near = _clamped(z, -30.0, 30.0)  # beyond it the sigmoid is 0 or 1
        square = near * near
        factor, slope = _sigmoid(near * (square * _CUBIC + _LINEAR))
        return z * factor, g * (near * slope * (square * (3 * _CUBIC) + _LINEAR) + factor)
    elif config.ACTIVATION == "gelu":
        factor = 0.5 + 0.5 * tl.erf(z * 0.5**0.5)
        return z * factor, g * (z * tl.exp(z * z * -0.5) * _DENSITY + factor)
    elif config.ACTIVATION == "tanh":
        factor, slope = _sigmoid(2.0 * z)
        square = z * z  # near 0, 2 · factor − 1 would cancel, so a series is used
        series = ((62 / 2835 * square - 17 / 315) * square + 2 / 15) * square - 1 / 3
        tanh = tl.where(square < 0.09, z + z * square * series, 2.0 * factor - 1.0)
        return tanh, g * (4.0 * slope)
    else:
        return z, g
