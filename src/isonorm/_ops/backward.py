"""The gradient rule of every family: what backward needs saved, and how it gets each gradient."""

from collections.abc import Callable, Sequence
from operator import eq
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from isonorm import _reference as reference
from isonorm._core.masks import valid_mask
from isonorm._core.spec import (
    APPLY,
    OUTPUT_STEPS,
    RECORD,
    REDUCE,
    SOFTMAX,
    Operands,
    Results,
    Spec,
    parameter_shape,
)
from isonorm._core.statistics import RSTD, widened
from isonorm._core.values import known_true
from isonorm._internals.modes import dispatch_mode_active, func_transform_active, transform_active
from isonorm._internals.tensors import has_storage, suits_kernels, waited_for
from isonorm._kernels.cache import Variants, arranger, remember
from isonorm._kernels.metas import parameter_dtype
from isonorm._kernels.plan import Plan, plan_for
from isonorm._reference.common import nonzero, select, working_dtype

from . import registered
from .routing import Route

Gradients: TypeAlias = tuple[Tensor | None, ...]

_DIFFERENTIABLE = "x", "weight", "bias", "residual", *OUTPUT_STEPS, "statistics"
# What backward may need saved, beside the input and the statistics.
_SAVED = "mask", "lengths", "weight", "bias", "offsets", "past", *OUTPUT_STEPS


class Backward(NamedTuple):
    """All that backward knows of its forward, beside the saved tensors."""

    spec: Spec  # of the backward call, whose `out` is the input's gradient
    route: Route  # of forward
    dtype: torch.dtype  # of the output
    # For each operand that gets a gradient, the field of `Results` that holds it. "grad" stands for
    # the output's gradient, which is passed on as it is.
    sources: dict[str, str]
    shapes: dict[str, torch.Size]  # of weight and bias, if they get a gradient
    saved: list[str]  # for each saved tensor, its field in backward's `Operands`
    inputs: Sequence[str | None]  # for each of forward's arguments, its field in `Operands`
    plans: tuple[Variants, Variants]  # cached, for calls without and with a gradient of the stream


def backward_of(
    spec: Spec, operands: Operands, route: Route, inputs: Sequence[str | None]
) -> tuple[Backward, list[str]]:
    """A call's backward, and the names of the operands and results that forward must save."""
    x, given = operands.x, {name: t for name, t in operands._asdict().items() if t is not None}
    needed = [name for name in _DIFFERENTIABLE if name in given and given[name].requires_grad]
    sources = {name: "out" if name == "x" else f"{name}_grad" for name in needed}
    if "residual" in sources:
        sources["residual"] = "out" if given["residual"].dtype == x.dtype else "stream"
    is_linear = spec.activation is None and "gate" not in given
    is_padded = any(name in given for name in ("mask", "lengths", "offsets"))
    if "shift" in sources and is_linear and not is_padded and _are_alike(given["shift"], x):
        sources["shift"] = "grad"
    shapes = {name: given[name].shape for name in sources if name in ("weight", "bias")}
    step_grads = [name for name in OUTPUT_STEPS if sources.get(name) == f"{name}_grad"]

    # From a field of backward's `Operands` to the operand or result of forward that fills it.
    if spec.family == SOFTMAX:  # as in torch: the next operation usually saves the output too
        saved = {"x": "out"}
    else:
        saved = {"x": "stream" if "residual" in given else "x"}
    unused = ["bias"] if is_linear and "scale" not in step_grads else []
    unused += ["shift"] if is_linear and "shift" not in step_grads else []
    saved |= {name: name for name in _SAVED if name in given and name not in unused}
    if spec.family != SOFTMAX:
        saved["statistics"] = "statistics" if "statistics" in given else "table"

    applies = "x" in sources or "residual" in sources
    reduces = bool(shapes or step_grads) or "statistics" in sources or not spec.frozen
    spec = spec._replace(
        stages=APPLY * applies | REDUCE * reduces | RECORD * ("statistics" in sources),
        momentum=None,
        backward=True,
        parameter_grads=parameter_dtype(operands) if shapes else None,
        returns_stream=False,
        step_grads=" ".join(step_grads),
    )
    backward = Backward(spec, route, x.dtype, sources, shapes, list(saved), inputs, ([], []))
    return backward, list(saved.values())


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and all(map(known_true, map(eq, one.shape, other.shape)))


def gradients(
    backward: Backward, saved: Sequence[Tensor], grad: Tensor | None, stream_grad: Tensor | None
) -> Gradients:
    """A gradient for each of forward's arguments."""
    spec, sources = backward.spec, backward.sources
    grad = torch.zeros_like(saved[0], dtype=backward.dtype) if grad is None else waited_for(grad)
    stream_grad = None if stream_grad is None else waited_for(stream_grad)
    tensors = dict(zip(backward.saved, saved, strict=True))
    operands = Operands(**tensors, stream_grad=stream_grad, grad=grad)
    route = backward_route(backward.route, grad)
    route = route if stream_grad is None else backward_route(route, stream_grad)
    if all(source == "grad" for source in sources.values()):
        found: dict[str, Tensor] = {}
    elif route is None and spec.family != SOFTMAX:  # a softmax's backward is itself differentiable
        found = _differentiate_reference(backward, operands)
    else:
        found = dict(zip(Results._fields, run(spec, operands, route), strict=True))
        for name, shape in backward.shapes.items():
            found[sources[name]] = shaped(found[sources[name]], shape)
        if "statistics" in sources:
            found["statistics_grad"] = _statistics_gradient(operands.statistics, found["table"])
        elif route is not None and not route.as_op:
            _cache_plan(backward, plan_for(spec, operands, route.backend), operands)
    found["grad"] = grad
    return tuple(found[sources[name]] if name in sources else None for name in backward.inputs)


def _statistics_gradient(statistics: Tensor, projections: Tensor) -> Tensor:
    """A table that is given has counts of 1, so the projections are Σg·w and Σg·w·x̂."""
    rstd, (sums, dots) = statistics[RSTD], projections.unbind()
    zeros = torch.zeros_like(rstd)
    return torch.stack([zeros, -rstd * sums, zeros, dots / nonzero(rstd)])


def _differentiate_reference(backward: Backward, operands: Operands) -> dict[str, Tensor]:
    """The results of backward by name, from autograd on the reference's forward."""
    spec, x = backward.spec, operands.x
    forward = spec._replace(stages=APPLY if spec.frozen else REDUCE | APPLY, backward=False)
    statistics = widened(operands.statistics, working_dtype(x)) if spec.frozen else None
    operands = operands._replace(statistics=statistics)
    if operands.bias is None and "bias" in backward.shapes:  # its value was not needed
        bias = x.new_zeros(backward.shapes["bias"], dtype=spec.parameter_grads)
        operands = operands._replace(bias=bias)
    names = ["x"] * bool(spec.stages & APPLY) + [*backward.shapes, *spec.step_grads.split()]
    names += ["statistics"] * ("statistics" in backward.sources)

    def norm(*tensors: Tensor) -> Tensor:
        again = operands._replace(**dict(zip(names, tensors, strict=True)))
        again = again._replace(x=again.x.to(torch.promote_types(x.dtype, backward.dtype)))
        return reference.compute(forward, again).out.to(backward.dtype)  # type: ignore[union-attr]

    inputs = [getattr(operands, name) for name in names]
    grads = differentiate(norm, inputs, [True] * len(names), operands.grad)
    found = {f"{name}_grad": g for name, g in zip(names, grads, strict=True) if g is not None}
    if "x" in names:
        dx = found["x_grad"]
        if operands.stream_grad is not None:
            dx = dx + select(valid_mask(spec, operands), operands.stream_grad)
        found |= {"out": dx.to(backward.dtype), "stream": dx}
    return found


def _cache_plan(backward: Backward, plan: Plan, operands: Operands) -> None:
    """For `_Norm.backward`, unless a parameter's gradient must be reshaped afterwards."""
    shape = parameter_shape(backward.spec, operands.x.shape)
    if all(own == shape for own in backward.shapes.values()):
        wanted = [None if name is None else backward.sources.get(name) for name in backward.inputs]
        kept = plan.run, arranger([*plan.results, "grad"], wanted)
        tensors = [tensor for tensor in operands if tensor is not None]
        remember(backward.plans[operands.stream_grad is not None], tensors, kept)


def run(spec: Spec, operands: Operands, route: Route | None) -> Sequence[Any]:
    """The fields of `Results`, for a call that is not itself differentiated."""
    if route is None:
        return reference.compute(spec, operands)
    if route.as_op:
        return registered.call(spec, operands, route.backend)
    return plan_for(spec, operands, route.backend)(operands)


def backward_route(forward: Route | None, grad: Tensor) -> Route | None:
    """The route of forward, or None if this backward needs the reference.

    A kernel's result has no `grad_fn`, so no kernel runs in a backward that builds a graph. Under
    compiled autograd or a dispatch mode, backward is a registered op even if forward was not.
    """
    if forward is None or torch.is_grad_enabled() or transform_active():
        return None
    if forward.as_op or is_dynamo_compiling():
        return Route(forward.backend, True)
    if not (suits_kernels(grad) and has_storage(grad)):
        return None
    return Route(forward.backend, True) if dispatch_mode_active() else forward


def shaped(gradient: Tensor, shape: torch.Size) -> Tensor:
    """A channel norm's parameter may have any shape of the right size."""
    return gradient if gradient.shape == shape else gradient.view(shape)


def differentiate(
    function: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    needed: Sequence[bool],
    grad: Tensor | Sequence[Tensor] | None,
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)`, themselves differentiable if grad mode is on."""
    if func_transform_active():
        # For `vmap` or `jvp` over `autograd.grad`. Only then, since `vjp` fails under a checkpoint.
        def of_needed(tensors: dict[int, Tensor]) -> Tensor | Sequence[Tensor]:
            return function(*(tensors.get(i, tensor) for i, tensor in enumerate(inputs)))

        primals = {i: tensor for i, tensor in enumerate(inputs) if needed[i]}
        (by_index,) = torch.func.vjp(of_needed, primals)[1](grad)
        return [by_index.get(i) for i in range(len(inputs))]

    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # New views, so that autograd stops here even if one input was computed from another.
        aliases = [
            tensor.view_as(tensor).requires_grad_() if need and tensor is not None else tensor
            for tensor, need in zip(inputs, needed, strict=True)
        ]
        wanted = [a for a, need in zip(aliases, needed, strict=True) if need and a is not None]
        output = function(*aliases)
    grads = iter(torch.autograd.grad(output, wanted, grad, create_graph=create_graph))
    return [next(grads) if need else None for need in needed]
