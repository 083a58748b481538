"""The fused steps: what happens to a tile on its way into a norm, and on its way out."""

import triton
import triton.language as tl

from .activations import activated
from .arguments import Config, Pointers
from .arithmetic import rounded_to, to_float32
from .lines import Lines
from .tiles import Tile, load_parameter, load_tile, store_tile, weighted


@triton.jit
def load_stream(config: Config, ptrs: Pointers, tile: Tile) -> tl.tensor:
    """What the norm normalizes: x + residual, rounded to the dtype in which that is stored."""
    values = load_tile(config, tile, ptrs.x)
    if ptrs.residual is not None:
        values += load_tile(config, tile, ptrs.residual)
        values = to_float32(rounded_to(values, ptrs.residual.dtype.element_ty))
    return values


@triton.jit
def _affine(config: Config, ptrs: Pointers, lines: Lines, tile: Tile, x_hat: tl.tensor) -> tl.tuple:
    """u = x̂ · weight + bias, and z = u · scale + shift."""
    u = weighted(config, ptrs, lines, tile, x_hat)
    if ptrs.bias is not None:
        u += load_parameter(config, lines, tile, ptrs.bias)
    z = u
    if ptrs.scale is not None:
        z *= load_tile(config, tile, ptrs.scale)
    if ptrs.shift is not None:
        z += load_tile(config, tile, ptrs.shift)
    return u, z


@triton.jit
def store_outputs(
    config: Config, ptrs: Pointers, lines: Lines, tile: Tile, stream: tl.tensor, x_hat: tl.tensor
) -> None:
    z = _affine(config, ptrs, lines, tile, x_hat)[1]
    if ptrs.gate is not None:
        z *= activated(config, load_tile(config, tile, ptrs.gate), z)[0]
    else:
        z = activated(config, z, z)[0]
    store_tile(ptrs.stream, ptrs, tile, stream)
    store_tile(ptrs.out, ptrs, tile, z)


@triton.jit
def load_gradient(
    config: Config, ptrs: Pointers, lines: Lines, tile: Tile, x_hat: tl.tensor
) -> tl.tensor:
    """The gradient of u in `_affine`. On the way it stores those of gate, shift and scale."""
    g = load_tile(config, tile, ptrs.grad)
    if config.HAS_STEPS:
        u, z = _affine(config, ptrs, lines, tile, x_hat)
        if ptrs.gate is not None:
            gate, gate_grad = activated(config, load_tile(config, tile, ptrs.gate), g * z)
            store_tile(ptrs.gate_grad, ptrs, tile, gate_grad)
            g *= gate
        else:
            g = activated(config, z, g)[1]
        store_tile(ptrs.shift_grad, ptrs, tile, g)
        store_tile(ptrs.scale_grad, ptrs, tile, g * u)
        if ptrs.scale is not None:
            g *= load_tile(config, tile, ptrs.scale)
        g = tl.where(tile.valid, g, 0.0)
    return g


@triton.jit
def store_input_gradient(config: Config, ptrs: Pointers, tile: Tile, dx: tl.tensor) -> None:
    """Add the stream's own gradient. `stream` takes a copy, if the residual has another dtype."""
    if ptrs.stream_grad is not None:
        dx += load_tile(config, tile, ptrs.stream_grad)
    store_tile(ptrs.stream, ptrs, tile, dx)
    store_tile(ptrs.out, ptrs, tile, dx)
