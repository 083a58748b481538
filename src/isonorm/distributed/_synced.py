"""Normalize by the statistics of all ranks, and differentiate through those too."""

import functools
from typing import Any

import torch
from torch import Tensor

from isonorm import _reference as reference
from isonorm._core import collectives
from isonorm._core.collectives import Group
from isonorm._core.masks import valid_mask
from isonorm._core.spec import OUTPUT_STEPS, Operands, Spec, replaced
from isonorm._core.statistics import widened
from isonorm._core.torch_internals import function_output
from isonorm._ops import stages
from isonorm._ops.backward import backward_route, differentiate, shaped
from isonorm._ops.routing import Route
from isonorm._ops.steps import Steps, finish

_TENSORS = "x", "mask", "lengths", "weight", "bias", "offsets", *OUTPUT_STEPS, "statistics"


def _for(chosen: Route | None, operands: Operands) -> Operands:
    return operands if chosen else replaced(operands, statistics=widened(operands.statistics))


def normalized(
    spec: Spec,
    operands: Operands,
    chosen: Route | None,
    group: Group,
    steps: Steps | None,
    x: Tensor,
) -> Any:
    """`operands` have the stream as their input, and the statistics of all ranks."""
    tensors = (getattr(operands, name) for name in _TENSORS)
    y = _Norm.apply((spec, chosen, group), *tensors)
    if steps is None:
        return y
    stream = None if steps.residual is None else operands.x.to(steps.residual.dtype)
    return finish((y.to(x.dtype), stream), operands, steps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Spec, Route | None, Group], *tensors: Any) -> Tensor:
        spec, chosen, _ = ctx.settings = settings
        given = dict(zip(_TENSORS, tensors, strict=True))
        ctx.bias_shape = None if given["bias"] is None else given["bias"].shape
        operands = _for(chosen, Operands(**given))
        if not reference.has_output_steps(spec, operands):
            given["bias"] = None
        ctx.save_for_backward(*given.values())
        return function_output(stages.apply(chosen, operands, spec))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Every rank takes part, since another may need a gradient that this one does not."""
        spec, chosen, group = ctx.settings
        operands = Operands(**dict(zip(_TENSORS, ctx.saved_tensors, strict=True)), grad=grad)
        needs = dict(zip(_TENSORS, ctx.needs_input_grad[1:], strict=True))
        if torch.is_grad_enabled():
            if needs["bias"] and operands.bias is None:  # no gradient depends on it
                bias = operands.x.new_zeros(ctx.bias_shape, dtype=torch.float64)
                operands = replaced(operands, bias=bias)
            found = _differentiate_reference(spec, operands, needs | {"x": True}, group)
        else:
            chosen = backward_route(chosen, grad)
            operands = _for(chosen, operands)
            step_grads = " ".join(name for name in OUTPUT_STEPS if needs[name])
            sums = stages.grad_sums(chosen, operands, spec, step_grads)
            found = {
                name: getattr(sums, f"{name}_grad") for name in ("weight", "bias", *OUTPUT_STEPS)
            }
            projections = collectives.gather(sums.table, group).sum(
                0, dtype=operands.statistics.dtype
            )
            if needs["x"]:
                found["x"] = stages.grad_apply(
                    chosen, replaced(operands, projections=projections), spec
                )
            if needs["weight"]:
                found["weight"] = shaped(found["weight"], operands.weight.shape)  # type: ignore[union-attr]
            if needs["bias"]:
                found["bias"] = shaped(found["bias"], ctx.bias_shape)
        return None, *(found[name] if needs[name] else None for name in _TENSORS)


def _differentiate_reference(
    spec: Spec, operands: Operands, needs: dict[str, bool], group: Group
) -> dict[str, Any]:
    mask, statistics = valid_mask(spec, operands), widened(operands.statistics)

    def call(*tensors: Tensor) -> Any:
        t = Operands(**dict(zip(needs, tensors, strict=True)))

        def norm(x: Tensor) -> tuple[Tensor, None]:
            shared = functools.partial(collectives.sum_shared, group=group)
            channels = reference.channel.Channels(x, mask, spec.groups, t.offsets)
            return channels.refine(statistics, t.weight, t.bias, spec.eps, shared), None

        return reference.around(norm, spec, t, mask).out

    inputs = [getattr(operands, name) for name in needs]
    return dict(
        zip(needs, differentiate(call, inputs, list(needs.values()), operands.grad), strict=True)
    )
