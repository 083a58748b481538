"""Gradients for every family: one `Function` for eager calls, and the same rule for the op."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

from isonorm import _reference as reference
from isonorm._core.layouts import laid_out_like
from isonorm._core.spec import RECORD, SOFTMAX, TRACK, Operands, Results, Spec, replaced
from isonorm._internals.autograd import direct_apply
from isonorm._internals.modes import is_watched
from isonorm._kernels.cache import picker
from isonorm._kernels.plan import Plan, plan_for

from . import registered
from .backward import backward_of, gradients
from .routing import Route

# Runs a checked call. It takes the operands that are present, and its first result is the call's.
Step: TypeAlias = Callable[[tuple[Any, ...]], Sequence[Any]]


def step_for(spec: Spec, operands: Operands, route: Route) -> Step:
    """How kernels run a whole forward call on such operands, with gradients if any are needed."""
    needed = needs_grad(*operands)
    plan = plan_for(_recording(spec, operands) if needed else spec, operands, route.backend)
    has_stream = operands.residual is not None and (needed or spec.returns_stream)
    outputs_of = itemgetter(0, plan.results.index("stream")) if has_stream else itemgetter(0)
    if not needed:
        return (lambda tensors: (outputs_of(plan.run(tensors)),)) if has_stream else plan.run
    if "x" in plan.copies and not has_stream:
        return functools.partial(_on_a_copy, spec, route, plan)
    backward, names = backward_of(spec, operands, route, [None, *plan.operands])
    saved_of = picker([[*plan.operands, *plan.results].index(name) for name in names])
    prepared = plan.run, saved_of, outputs_of, backward
    if has_stream and not spec.returns_stream:
        return lambda tensors: _apply(prepared, *tensors)
    return lambda tensors: (_apply(prepared, *tensors),)


def as_op(spec: Spec, operands: Operands, backend: str) -> Results:
    """An op with a gradient may write to no argument, so the graph updates the running ones."""
    if spec.stages & TRACK or needs_grad(*operands):
        spec = _recording(spec, operands)
    if not spec.stages & TRACK:
        return registered.call(spec, operands, backend)
    untracked = replaced(operands, running_mean=None, running_var=None, batches=None)
    results = registered.call(spec, untracked, backend)
    reference.track(spec, operands, results.table)
    return results


def returned(spec: Spec, results: Results) -> Any:
    """What the caller of a norm gets."""
    return (results.out, results.stream) if spec.returns_stream else results.out


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _recording(spec: Spec, operands: Operands) -> Spec:
    """A saved stream is an output even if no caller wants it, so higher derivatives can pass."""
    if spec.family == SOFTMAX:
        return spec
    stages = spec.stages | RECORD if operands.statistics is None else spec.stages
    return replaced(spec, stages=stages, returns_stream=operands.residual is not None)


def _on_a_copy(spec: Spec, route: Route, plan: Plan, tensors: tuple[Tensor, ...]) -> tuple[Tensor]:
    """Here autograd sees the copy of the input, so that it is saved and not made again."""
    x, *others = tensors
    tensors = plan.copies["x"].copy_of(x), *others
    operands = Operands(**dict(zip(plan.operands, tensors, strict=True)))
    return (laid_out_like(step_for(spec, operands, route)(tensors)[0], x),)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepared: Any, *tensors: Tensor) -> Any:
        run, saved_of, outputs_of, ctx.backward_call = prepared
        results = run(tensors)
        ctx.save_for_backward(*saved_of(tensors + results))
        outputs = outputs_of(results)
        if type(outputs) is tuple:
            ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Any, stream_grad: Any = None) -> tuple[Tensor | None, ...]:
        """Like forward, it launches at once if it has seen such tensors before."""
        backward, saved = ctx.backward_call, ctx.saved_tensors
        if not (is_watched() or torch.is_grad_enabled() or grad is None):
            tensors = (*saved, grad) if stream_grad is None else (*saved, stream_grad, grad)
            for _, matches, (run, arranged) in backward.variants[stream_grad is not None]:
                if matches(*tensors):
                    return arranged((*run(tensors), grad, None))
        return gradients(backward, saved, grad, stream_grad)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    spec, operands, backend = registered.unpacked(inputs)
    names, results = [*Operands._fields, *[None] * (len(inputs) - len(operands))], Results(*output)
    ctx.backward_call, saved = backward_of(spec, operands, Route(backend, True), names)
    tensors = operands._asdict() | results._asdict()
    ctx.save_for_backward(*(tensors[name] for name in saved))
    outputs = ("out", "stream") if spec.returns_stream else ("out",)
    ctx.mark_non_differentiable(*(tensors[name] for name in Results._fields if name not in outputs))
    ctx.set_materialize_grads(False)


def _op_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    given = Results(*grads)
    return gradients(ctx.backward_call, ctx.saved_tensors, given.out, given.stream)


_apply = direct_apply(_Norm)
registered.forward_op.register_autograd(_op_backward, setup_context=_save_for_op)
