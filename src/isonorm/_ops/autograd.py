"""Gradients for every family: one `Function` for eager calls, and the same rule for the op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from isonorm import _reference as reference
from isonorm._core import torch_internals
from isonorm._core.layouts import laid_out_like
from isonorm._core.spec import (
    APPLY,
    RECORD,
    REDUCE,
    SOFTMAX,
    TRACK,
    Operands,
    Spec,
    parameter_shape,
)
from isonorm._core.statistics import wide_dtype, widened
from isonorm._core.torch_internals import is_watched
from isonorm._kernels.cache import Variants, arranger, picker, remember
from isonorm._kernels.plan import Plan, parameter_dtype, plan_for
from isonorm._reference.common import working_dtype

from . import registered
from .routing import Route

# Runs a checked call. It takes the operands that are present, and its first result is the output.
Step: TypeAlias = Callable[[tuple[Any, ...]], Sequence[Any]]

_DIFFERENTIABLE, _SAVED = ("x", "weight", "bias"), ("x", "mask", "lengths", "weight", "table")


def step_for(spec: Spec, operands: Operands, route: Route) -> Step:
    """How kernels run a whole forward call on such operands, with gradients if any are needed."""
    needed = needs_grad(operands.x, operands.weight, operands.bias)
    plan = plan_for(_recording(spec) if needed else spec, operands, route.backend)
    if not needed:
        return plan.run
    if "x" in plan.copies:  # here autograd sees the copy, so that it is saved and not made again
        return functools.partial(_on_a_copy, spec, route, plan)
    names = [*plan.operands, *plan.results]
    saved = [name for name in _SAVED if name in names]
    backward = _backward_of(spec, operands, route, saved, [None, *plan.operands])
    # As in torch, a softmax saves its output: what comes next usually saves it too.
    kept = ["out", *saved[1:]] if spec.family == SOFTMAX else saved
    prepared = plan.run, picker([names.index(name) for name in kept]), backward
    return lambda tensors: (_apply(prepared, *tensors),)


def as_op(spec: Spec, operands: Operands, backend: str) -> Tensor | None:
    """An op with a gradient may write to no argument, so the graph updates the running ones."""
    if spec.stages & TRACK or needs_grad(operands.x, operands.weight, operands.bias):
        spec = _recording(spec)
    if not spec.stages & TRACK:
        return registered.call(spec, operands, backend).out
    results = registered.call(spec, Operands(*operands[:5]), backend)
    reference.track(spec, operands, widened(results.table, wide_dtype(operands.x.device)))
    return results.out


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _recording(spec: Spec) -> Spec:
    return spec if spec.family == SOFTMAX else spec.with_stages(spec.stages | RECORD)


def _on_a_copy(spec: Spec, route: Route, plan: Plan, tensors: tuple[Tensor, ...]) -> tuple[Tensor]:
    x, *others = tensors
    tensors = plan.copies["x"].copy_of(x), *others
    operands = Operands(**dict(zip(plan.operands, tensors, strict=True)))
    return (laid_out_like(step_for(spec, operands, route)(tensors)[0], x),)


class _Backward(NamedTuple):
    """All that backward knows of its forward, beside the saved tensors."""

    spec: Spec
    route: Route
    needed: dict[str, torch.Size]  # the shapes of the operands that get a gradient
    saved: list[str]  # the names of the saved tensors
    inputs: list[str | None]  # those of forward's arguments
    variants: Variants  # see `_Norm.backward`


def _backward_of(
    spec: Spec, operands: Operands, route: Route, saved: list[str], inputs: list[Any]
) -> _Backward:
    tensors = {name: getattr(operands, name) for name in _DIFFERENTIABLE}
    needed = {name: t.shape for name, t in tensors.items() if t is not None and t.requires_grad}
    dtype = parameter_dtype(operands) if needed.keys() - {"x"} else None
    stages = (APPLY if "x" in needed else 0) | (0 if spec.frozen and dtype is None else REDUCE)
    spec = spec._replace(stages=stages, momentum=None, backward=True, parameter_grads=dtype)
    saved = ["statistics" if name == "table" else name for name in saved]
    return _Backward(spec, route, needed, saved, inputs, [])


def _gradients(backward: _Backward, tensors: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
    """One for each of forward's arguments, from the saved tensors and the output's gradient."""
    spec, needed = backward.spec, backward.needed
    operands = Operands(**dict(zip([*backward.saved, "grad"], tensors, strict=True)))
    route = backward_route(backward.route, tensors[-1])
    if route is None and spec.family != SOFTMAX:
        found = _differentiate_reference(backward, operands)
    else:
        dx, _, dw, db = run(spec, operands, route)
        found = {"x": dx, "weight": dw, "bias": db}
        found = {name: shaped(found[name], shape) for name, shape in needed.items()}
    if route is not None and not route.as_op:
        _remember_plan(backward, plan_for(spec, operands, route.backend), tensors)
    return tuple(found[name] if name in needed else None for name in backward.inputs)


def _differentiate_reference(backward: _Backward, operands: Operands) -> dict[str, Any]:
    spec, needed, (x, mask, lengths, weight) = backward.spec, backward.needed, operands[:4]
    forward = Spec(*spec[:5], APPLY if spec.frozen else REDUCE | APPLY)
    statistics = widened(operands.statistics, working_dtype(x)) if spec.frozen else None

    def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor | None:
        again = Operands(x, mask, lengths, weight, bias, statistics=statistics)
        return reference.compute(forward, again).out

    # No gradient depends on the bias, so it was not saved.
    bias = x.new_zeros(needed["bias"], dtype=spec.parameter_grads) if "bias" in needed else None
    wanted = [name in needed for name in _DIFFERENTIABLE]
    grads = differentiate(norm, (x, weight, bias), wanted, operands.grad)
    return dict(zip(_DIFFERENTIABLE, grads, strict=True))


def _remember_plan(backward: _Backward, plan: Plan, tensors: tuple[Tensor, ...]) -> None:
    shape = parameter_shape(backward.spec, tensors[0].shape)
    if all(name == "x" or own == shape for name, own in backward.needed.items()):
        results = {"x": "out", "weight": "weight_grad", "bias": "bias_grad"}
        wanted = [results[name] if name in backward.needed else None for name in backward.inputs]
        remember(backward.variants, tensors, (plan.run, arranger(plan.results, wanted)))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prepared: Any, *tensors: Tensor) -> Tensor:
        run, saved_of, ctx.backward_call = prepared
        results = run(tensors)
        ctx.save_for_backward(*saved_of(tensors + results))
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Like forward, it launches at once if it has seen such tensors before."""
        backward, tensors = ctx.backward_call, (*ctx.saved_tensors, grad)
        if not (is_watched() or torch.is_grad_enabled()):
            for _, matches, (run, arranged) in backward.variants:
                if matches(*tensors):
                    return arranged((*run(tensors), None))
        return _gradients(backward, tensors)


def _save_for_op(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    spec, operands, backend = registered.unpacked(inputs)
    names = [*Operands._fields, *[None] * (len(inputs) - len(operands))]
    ctx.backward_call = _backward_of(spec, operands, Route(backend, True), list(_SAVED), names)
    x, table = (output[0], None) if spec.family == SOFTMAX else (operands.x, output[1])
    ctx.save_for_backward(x, *operands[1:4], table)
    ctx.mark_non_differentiable(*output[1:])


_apply = torch_internals.direct_apply(_Norm)
registered.forward_op.register_autograd(
    lambda ctx, grad, *_: _gradients(ctx.backward_call, (*ctx.saved_tensors, grad)),
    setup_context=_save_for_op,
)


def run(spec: Spec, operands: Operands, route: Route | None) -> Any:
    """The `Results` of a call that is not itself differentiated."""
    if route is None:
        return reference.compute(spec, operands)
    if route.as_op:
        return registered.call(spec, operands, route.backend)
    return plan_for(spec, operands, route.backend)(operands)


def backward_route(forward: Route | None, grad: Tensor) -> Route | None:
    """Where its forward ran, if a kernel can take this gradient.

    A kernel's result is a constant to autograd, so it must not be differentiated again. Compiled
    autograd, or a dispatch mode, may watch a backward whose forward ran unwatched.
    """
    if forward is None or torch.is_grad_enabled() or torch_internals.transform_active():
        return None
    if forward.as_op or is_dynamo_compiling():
        return Route(forward.backend, True)
    if not (torch_internals.is_plain_type(grad) and torch_internals.has_own_memory(grad)):
        return None
    return Route(forward.backend, True) if torch_internals.dispatch_mode_active() else forward


def shaped(gradient: Tensor, shape: torch.Size) -> Tensor:
    """A channel norm's parameter may have any shape of the right size."""
    return gradient if gradient.shape == shape else gradient.view(shape)


def differentiate(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], needed: Sequence[bool], grad: Any
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)`, themselves differentiable if grad mode is on."""
    if torch_internals.func_transform_active():
        return _differentiate_under_transform(function, inputs, needed, grad)
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh aliases: if one input was computed from another, that path is not ours to follow.
        aliases = [
            tensor.view_as(tensor).requires_grad_() if need and tensor is not None else tensor
            for tensor, need in zip(inputs, needed, strict=True)
        ]
        wanted = [a for a, need in zip(aliases, needed, strict=True) if need and a is not None]
        output = function(*aliases)
    grads = iter(torch.autograd.grad(output, wanted, grad, create_graph=create_graph))
    return [next(grads) if need else None for need in needed]


def _differentiate_under_transform(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], needed: Sequence[bool], grad: Any
) -> list[Tensor | None]:
    """For `vmap` or `jvp` over `autograd.grad`. This way fails under checkpointing's hooks."""

    def of_wanted(wanted: dict[int, Tensor]) -> Tensor:
        return function(*(wanted.get(i, tensor) for i, tensor in enumerate(inputs)))

    wanted = {i: tensor for i, tensor in enumerate(inputs) if needed[i]}
    (grads,) = torch.func.vjp(of_wanted, wanted)[1](grad)
    return [grads.get(i) for i in range(len(inputs))]
