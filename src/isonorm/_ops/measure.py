"""A norm's count, mean and variance, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from isonorm import _reference as reference
from isonorm._core.devices import wide_dtype
from isonorm._core.spec import APPLY, RECORD, REDUCE, Operands, Spec, parameter_shape, replaced
from isonorm._core.statistics import COUNT, MEAN, STD

from .backward import Gradients, backward_route, differentiate, run
from .routing import Route, route_for


def measure(spec: Spec, operands: Operands) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of a checked call, each shaped like a row of its table."""
    route = route_for(spec, operands)
    # Without float64, a backend's table has no STD row: see `_core/statistics.py`.
    if route is None or wide_dtype(operands.x.device) != torch.float64:
        count, mean, var = reference.measure(spec, operands)
    else:
        count, mean, var = _Measure.apply(spec, route, *operands[:3], operands.offsets)
    return count.long(), mean, var


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: Spec, route: Route, *tensors: Any) -> tuple[Tensor, Tensor, Tensor]:
        x, mask, lengths, offsets = tensors
        operands = Operands(x, mask, lengths, offsets=offsets)
        table = run(replaced(spec, stages=REDUCE | RECORD), operands, route)[1]
        ctx.save_for_backward(*tensors, table)
        ctx.settings, count = (spec, route), table[COUNT].clone()
        ctx.mark_non_differentiable(count)
        return count, table[MEAN].clone(), table[STD].square()

    @staticmethod
    def backward(ctx: Any, _: Tensor, mean_grad: Tensor, var_grad: Tensor) -> Gradients:
        (x, mask, lengths, offsets, table), (spec, forward_route) = ctx.saved_tensors, ctx.settings
        operands = Operands(x, mask, lengths, offsets=offsets)
        route = backward_route(backward_route(forward_route, mean_grad), var_grad)

        def mean_and_var(x: Tensor) -> tuple[Tensor, Tensor]:
            _, mean, var = reference.measure(spec, replaced(operands, x=x))
            return mean.to(table.dtype), var.to(table.dtype)

        if route is None:
            (dx,) = differentiate(mean_and_var, [x], [True], (mean_grad, var_grad))
        else:
            dx = _input_gradient(spec, operands, route, table, mean_grad, var_grad)
        return None, None, dx, None, None, None


def _input_gradient(
    spec: Spec, operands: Operands, route: Route, table: Tensor, mean_grad: Tensor, var_grad: Tensor
) -> Tensor:
    """dx = (mean_grad + 2 · var_grad · (x − mean)) / count.

    A norm's backward kernel computes rstd · (g·w − along_ones − x̂ · along_output). That is the same
    with a weight of 0 and the right two projections.
    """
    x, (count, mean, std, _) = operands.x, table.unbind()
    unit = torch.where(std > 2.0**-126, std, 1.0)
    share = -unit / count.clamp_min(1)
    along_ones = mean_grad * share
    along_output = torch.where(std > 0, 2 * var_grad * unit * share, 0.0)
    operands = replaced(
        operands,
        weight=x.new_zeros(parameter_shape(spec, x.shape)),
        statistics=torch.stack([count, mean, torch.zeros_like(std), 1 / unit]),
        projections=torch.stack([along_ones, along_output]),
        grad=x,
    )
    return run(replaced(spec, stages=APPLY, backward=True), operands, route)[0]
