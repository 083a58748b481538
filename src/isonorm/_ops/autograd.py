"""Connect the kernels to autograd: by one `Function` in eager mode, and else by a registered op.

Both ask `backward.py` what to save, and call its `gradients`.
"""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from isonorm import _reference as reference
from isonorm._core.layouts import laid_out_like
from isonorm._core.spec import RECORD, SOFTMAX, TRACK, Operands, Results, Spec, replaced
from isonorm._internals.autograd import direct_apply
from isonorm._internals.modes import is_watched
from isonorm._kernels.cache import picker
from isonorm._kernels.plan import Plan, plan_for

from . import registered
from .backward import Backward, Gradients, backward_of, gradients
from .routing import Route
from .steps import Output

_Tensors: TypeAlias = tuple[Tensor, ...]
# Runs a checked call on kernels. It takes the operands that are not None, and returns a sequence
# that starts with the call's `Output`. So without gradients, a plan's own `run` is a runner.
Runner: TypeAlias = Callable[[_Tensors], Sequence[Any]]


class _Context(FunctionCtx):
    backward_call: Backward
    saved_tensors: _Tensors


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def runner_for(spec: Spec, operands: Operands, route: Route) -> Runner:
    """The runner for operands like these. Its output has a `grad_fn` if any of them needs one."""
    with_grad = needs_grad(*operands)
    plan = plan_for(_for_backward(spec, operands) if with_grad else spec, operands, route.backend)
    has_stream = operands.residual is not None and (with_grad or spec.returns_stream)
    output_of = itemgetter(0, plan.results.index("stream")) if has_stream else itemgetter(0)
    if not with_grad:
        return (lambda tensors: (output_of(plan.run(tensors)),)) if has_stream else plan.run
    if "x" in plan.copies and not has_stream:
        return functools.partial(_run_on_a_copy, spec, route, plan)
    backward, to_save = backward_of(spec, operands, route, [None, *plan.operands])
    saved_of = picker([[*plan.operands, *plan.results].index(name) for name in to_save])
    recipe = plan.run, saved_of, output_of, backward
    if has_stream and not spec.returns_stream:
        return lambda tensors: _apply(recipe, *tensors)  # (out, stream), so `out` comes first
    return lambda tensors: (_apply(recipe, *tensors),)


def _for_backward(spec: Spec, operands: Operands) -> Spec:
    """The forward spec that also returns what backward needs: the statistics, and the stream.

    The stream is an output even if the caller does not want it. It is saved, and needs a `grad_fn`
    for higher derivatives.
    """
    if spec.family == SOFTMAX:
        return spec
    stages = spec.stages | RECORD if operands.statistics is None else spec.stages
    return replaced(spec, stages=stages, returns_stream=operands.residual is not None)


def _run_on_a_copy(spec: Spec, route: Route, plan: Plan, tensors: _Tensors) -> tuple[Tensor]:
    """For strides that no kernel takes. `_Norm` saves the copy, so backward need not make one."""
    x, *others = tensors
    tensors = plan.copies["x"].copy_of(x), *others
    operands = Operands(**dict(zip(plan.operands, tensors, strict=True)))
    return (laid_out_like(runner_for(spec, operands, route)(tensors)[0], x),)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, recipe: tuple[Any, ...], *tensors: Tensor) -> Output:
        run, saved_of, output_of, ctx.backward_call = recipe
        results = run(tensors)
        ctx.save_for_backward(*saved_of(tensors + results))
        output = output_of(results)
        if type(output) is tuple:
            ctx.set_materialize_grads(False)
        return output

    @staticmethod
    def backward(
        ctx: _Context, grad: Tensor | None, stream_grad: Tensor | None = None
    ) -> Gradients:
        backward, saved = ctx.backward_call, ctx.saved_tensors
        if not (is_watched() or torch.is_grad_enabled() or grad is None):
            # Look for a plan that `gradients` has cached for tensors like these.
            tensors = (*saved, grad) if stream_grad is None else (*saved, stream_grad, grad)
            for _, matches, (run, in_input_order) in backward.plans[stream_grad is not None]:
                if matches(*tensors):
                    return in_input_order((*run(tensors), grad, None))
        return gradients(backward, saved, grad, stream_grad)


_apply = direct_apply(_Norm)


def run_as_op(spec: Spec, operands: Operands, backend: str) -> Results:
    """An op with a gradient may not mutate, so running statistics are updated in plain torch."""
    if spec.stages & TRACK or needs_grad(*operands):
        spec = _for_backward(spec, operands)
    if not spec.stages & TRACK:
        return registered.call(spec, operands, backend)
    untracked = replaced(operands, running_mean=None, running_var=None, batches=None)
    results = registered.call(spec, untracked, backend)
    reference.track(spec, operands, results.table)
    return results


def _save_for_op(ctx: _Context, inputs: Sequence[object], output: _Tensors) -> None:
    spec, operands, backend = registered.unpacked(inputs)
    input_names = [*Operands._fields, *[None] * (len(inputs) - len(operands))]
    ctx.backward_call, to_save = backward_of(spec, operands, Route(backend, True), input_names)
    tensors = operands._asdict() | Results(*output)._asdict()
    ctx.save_for_backward(*(tensors[name] for name in to_save))
    outputs = ("out", "stream") if spec.returns_stream else ("out",)
    ctx.mark_non_differentiable(*(tensors[name] for name in Results._fields if name not in outputs))
    ctx.set_materialize_grads(False)


def _op_backward(ctx: _Context, *grads: Tensor | None) -> Gradients:
    named = Results(*grads)
    return gradients(ctx.backward_call, ctx.saved_tensors, named.out, named.stream)


registered.forward_op.register_autograd(_op_backward, setup_context=_save_for_op)
