"""The fused steps: what happens to a tile on its way into a norm, and on its way out."""

import triton
import triton.language as tl

from .activations import activated
from .arguments import Data, View
from .arithmetic import narrowed, widened
from .tiles import Lines, Tile, parameter, read, weighted, write_to


@triton.jit
def read_stream(view: View, data: Data, tile: Tile) -> tl.tensor:
    values = read(view, tile, data.x)
    if data.residual is not None:
        values += read(view, tile, data.residual)
        values = widened(narrowed(values, data.residual.dtype.element_ty))
    return values


@triton.jit
def _modulated(view: View, data: Data, lines: Lines, tile: Tile, normalized: tl.tensor) -> tl.tuple:
    """u = x̂ · weight + bias, and z = u · scale + shift."""
    u = weighted(view, data, lines, tile, normalized)
    if data.bias is not None:
        u += parameter(view, lines, tile, data.bias)
    z = u
    if data.scale is not None:
        z *= read(view, tile, data.scale)
    if data.shift is not None:
        z += read(view, tile, data.shift)
    return u, z


@triton.jit
def write_outputs(
    view: View, data: Data, lines: Lines, tile: Tile, stream: tl.tensor, normalized: tl.tensor
) -> None:
    z = _modulated(view, data, lines, tile, normalized)[1]
    if data.gate is not None:
        z *= activated(view, read(view, tile, data.gate), z)[0]
    else:
        z = activated(view, z, z)[0]
    write_to(data.stream, data, tile, stream)
    write_to(data.out, data, tile, z)


@triton.jit
def read_gradient(
    view: View, data: Data, lines: Lines, tile: Tile, normalized: tl.tensor
) -> tl.tensor:
    """The gradient of u. Those of the operands are written on the way, if the launch has them."""
    g = read(view, tile, data.grad)
    if view.STEPPED:
        u, z = _modulated(view, data, lines, tile, normalized)
        if data.gate is not None:
            share, of_gate = activated(view, read(view, tile, data.gate), g * z)
            write_to(data.gate_grad, data, tile, of_gate)
            g *= share
        else:
            g = activated(view, z, g)[1]
        write_to(data.shift_grad, data, tile, g)
        write_to(data.scale_grad, data, tile, g * u)
        if data.scale is not None:
            g *= read(view, tile, data.scale)
        g = tl.where(tile.valid, g, 0.0)
    return g


@triton.jit
def write_input_gradient(view: View, data: Data, tile: Tile, dx: tl.tensor) -> None:
    """The stream's own gradient joins it, and it may be wanted in the stream's dtype too."""
    if data.stream_grad is not None:
        dx += read(view, tile, data.stream_grad)
    write_to(data.stream, data, tile, dx)
    write_to(data.out, data, tile, dx)
