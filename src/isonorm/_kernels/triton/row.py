"""Layer, RMS and L2 norm. The primitives' contracts are those of the CPU backend."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from isonorm._core import statistics

from ..memory import gradient_like
from . import norms
from .arithmetic import ratio, summed
from .launch import kernel
from .merging import means, totals
from .moments import LAYER, floor_of, measure, standardized
from .norms import flat, input_gradient
from .plan import BACKWARD, FORWARD, Plan, as_rows, plan_for
from .terms import new_terms, standardized_by
from .tiles import View, affine, columns_of, place, read, size, tile_at, write, write_partials

__all__ = ["gradients", "normalize"]

# A program sums the parameters' gradients over its tiles in float32. More would lose accuracy.
_MOST_TILES = 32


def normalize(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: tuple[int, ...],
    rule: int,
    eps: float,
) -> Tensor:
    x, geometry = as_rows(x, dims, weight is not None or bias is not None)
    plan, y = plan_for(x, geometry, mask, FORWARD), torch.empty_like(x)
    parameters = flat(weight, geometry.width), flat(bias, geometry.width)
    if plan.whole:
        plan.run(norms.forward, x, y, *parameters, None, floor_of(eps, rule), rule)
    else:
        terms = new_terms(x, geometry.lines)
        measure(plan, x, None, terms, rule, eps)
        plan.run(norms.write_output, x, y, *parameters, terms)
    return y


@kernel
def row_backward(
    first: tl.int64,
    view: View,
    grad: tl.tensor,
    x: tl.tensor,
    dx: "tl.tensor | None",
    weight: "tl.tensor | None",
    terms: "tl.tensor | None",
    partials: "tl.tensor | None",
    parameter_partials: "tl.tensor | None",
    floor: float,
    RULE: tl.constexpr,
) -> None:
    """`dx` for whole rows, or the `partials` of Σg·w and Σg·w·x̂ for parts of them.

    `parameter_partials` is (1 or 2, chunks, width): Σg·x̂ and Σg over each program's rows.
    """
    chunk, part = place(first, view)
    # Rows side by side lie in one warp, which sums them at once. Others wait for the end.
    SHAPE: tl.constexpr = (view.LINES, view.BLOCK) if view.AXIS == 1 else (view.BLOCK,)
    weight_grad, bias_grad, block = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32), chunk
    while block < size(view.blocks):
        tile = tile_at(view, block, part)
        g, values = read(view, tile, grad), read(view, tile, x)
        if terms is None:
            output, rstd, divisor, _ = standardized(view, tile, values, floor, RULE)
        else:
            output = standardized_by(view, tile, values, terms)
        output = tl.where(tile.valid, output, 0.0)
        weight_grad += g * output if view.AXIS == 1 else summed(g * output, 1)
        bias_grad += g if view.AXIS == 1 else summed(g, 1)
        g = affine(view, tile, g, weight, None)
        if view.mask is not None:  # the weight may be NaN where nothing is valid
            g = tl.where(tile.valid, g, 0.0)
        grad_dot = summed(g * output, view.AXIS)
        grad_sum = summed(g, view.AXIS) if RULE == LAYER else tl.zeros_like(grad_dot)
        if partials is not None:
            write_partials(view, tile, partials, (grad_sum, grad_dot))
        if dx is not None:
            along_ones, along_output = ratio(grad_sum, divisor), ratio(grad_dot, divisor)
            write(view, tile, dx, input_gradient(view, g, output, rstd, along_ones, along_output))
        block += size(view.chunks).to(block.dtype)

    if parameter_partials is not None:
        if view.AXIS == 1:
            weight_grad, bias_grad = summed(weight_grad, 0), summed(bias_grad, 0)
        column, has_column, _ = columns_of(view, part)
        width = size(view.width).to(tl.int64)
        row = parameter_partials + chunk * width + column
        tl.store(row, weight_grad, has_column)
        if RULE == LAYER:
            tl.store(row + size(view.chunks) * width, bias_grad, has_column)


def gradients(
    grad: Tensor,
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    dims: tuple[int, ...],
    rule: int,
    eps: float,
    for_input: bool,
    for_parameters: bool,
) -> tuple[Tensor, ...]:
    x, geometry = as_rows(x, dims, weight is not None or for_parameters)
    # The parameters' sums leave no registers for a flag per element.
    crowded = geometry.inner == 1 and mask is not None and any(mask.shape[d] > 1 for d in dims)
    plan = plan_for(x, geometry, mask, BACKWARD // 2 if crowded else BACKWARD)
    dx = torch.empty_like(x) if for_input else None
    grad, weight = gradient_like(x, grad, None), flat(weight, geometry.width)
    chunks, sums = plan.blocks, None
    if for_parameters:
        chunks, tables = _chunks(plan), 2 if rule == statistics.LAYER else 1
        sums = x.new_empty((tables, chunks, geometry.width), dtype=torch.float32)
    rest = sums, floor_of(eps, rule), rule
    if plan.whole:
        plan.run(row_backward, grad, x, dx, weight, None, None, *rest, chunks=chunks)
    else:
        terms, partials = new_terms(x, geometry.lines), plan.new_partials(2)
        measure(plan_for(x, geometry, mask, FORWARD, whole=False), x, None, terms, rule, eps)
        plan.run(row_backward, grad, x, None, weight, terms, partials, *rest, chunks=chunks)
        if dx is not None:
            projections = means(partials, terms, geometry)
            plan.run(norms.write_gradient, grad, x, dx, weight, terms, projections)
    parameters = () if sums is None else totals(sums, geometry.width)
    return parameters if dx is None else (dx, *parameters)


def _chunks(plan: Plan) -> int:
    """Each writes a row of partials, so there are only as many as keep the GPU full."""
    resident = _multiprocessors(plan.device) * 16 // plan.warps
    return min(max(resident // plan.parts, -(-plan.blocks // _MOST_TILES)), plan.blocks)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count
