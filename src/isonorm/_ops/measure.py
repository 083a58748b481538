"""A norm's count, mean and variance, with their gradients."""

from typing import Any

import torch
from torch import Tensor

from isonorm import _reference as reference
from isonorm._core.devices import wide_dtype
from isonorm._core.spec import APPLY, RECORD, REDUCE, Operands, Spec, parameter_shape, replaced

from .backward import backward_route, differentiate, run
from .routing import Route, route_for


def measure(spec: Spec, operands: Operands) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of a checked call, each shaped like a row of its table."""
    chosen = route_for(spec, operands)
    # A backend's float32 table has no deviation: see `_core/statistics.py`.
    if chosen is None or wide_dtype(operands.x.device) != torch.float64:
        count, mean, var = reference.measure(spec, operands)
    else:
        count, mean, var = _Measure.apply(spec, chosen, *operands[:3], operands.offsets)
    return count.long(), mean, var


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: Spec, chosen: Route, x: Tensor, mask: Any, lengths: Any, offsets: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        operands = Operands(x, mask, lengths, offsets=offsets)
        table = run(replaced(spec, stages=REDUCE | RECORD), operands, chosen)[1]
        ctx.save_for_backward(x, mask, lengths, offsets, table)
        ctx.settings, count = (spec, chosen), table[0].clone()
        ctx.mark_non_differentiable(count)
        return count, table[1].clone(), table[2].square()

    @staticmethod
    def backward(ctx: Any, _: Tensor, of_mean: Tensor, of_var: Tensor) -> tuple[Tensor | None, ...]:
        (x, mask, lengths, offsets, table), (spec, chosen) = ctx.saved_tensors, ctx.settings
        operands = Operands(x, mask, lengths, offsets=offsets)
        chosen = backward_route(backward_route(chosen, of_mean), of_var)
        if chosen is None:

            def measured(x: Tensor) -> tuple[Tensor, ...]:
                return tuple(
                    t.to(table.dtype) for t in reference.measure(spec, replaced(operands, x=x))[1:]
                )

            (dx,) = differentiate(measured, [x], [True], (of_mean, of_var))
        else:
            dx = _input_gradient(spec, operands, chosen, table, of_mean, of_var)
        return None, None, dx, None, None, None


def _input_gradient(
    spec: Spec, operands: Operands, chosen: Route, table: Tensor, of_mean: Tensor, of_var: Tensor
) -> Tensor:
    """dx = (of_mean + 2 · of_var · (x − mean)) / count.

    That is a norm's rstd · (g·w − along_ones − x̂ · along_output), with a weight of 0.
    """
    x, (count, mean, std, _) = operands.x, table.unbind()
    unit = torch.where(std > 2.0**-126, std, 1.0)
    share = -unit / count.clamp_min(1)
    operands = replaced(
        operands,
        weight=x.new_zeros(parameter_shape(spec, x.shape)),
        statistics=torch.stack([count, mean, torch.zeros_like(std), 1 / unit]),
        projections=torch.stack(
            [of_mean * share, torch.where(std > 0, 2 * of_var * unit * share, 0.0)]
        ),
        grad=x,
    )
    return run(replaced(spec, stages=APPLY, backward=True), operands, chosen)[0]
