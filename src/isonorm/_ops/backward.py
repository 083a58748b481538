"""The gradient rule of every family: what backward needs saved, and how it gets each gradient."""

from collections.abc import Callable, Sequence
from operator import eq
from typing import Any, NamedTuple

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
from isonorm._core.values import surely
from isonorm._internals.modes import dispatch_mode_active, func_transform_active, transform_active
from isonorm._internals.tensors import arrived, has_own_memory, suits_kernels
from isonorm._kernels.cache import Variants, arranger, remember
from isonorm._kernels.forms import parameter_dtype
from isonorm._kernels.plan import Plan, plan_for
from isonorm._reference.common import nonzero, select, working_dtype

from . import registered
from .routing import Route

_DIFFERENTIABLE = "x", "weight", "bias", "residual", *OUTPUT_STEPS, "statistics"
# What backward may need saved, beside the input and the statistics.
_SAVED = "mask", "lengths", "weight", "bias", "offsets", "past", *OUTPUT_STEPS


class Backward(NamedTuple):
    """All that backward knows of its forward, beside the saved tensors."""

    spec: Spec
    route: Route
    dtype: torch.dtype  # the output's
    sources: dict[str, str]  # for each operand that gets a gradient, the result that holds it
    shapes: dict[str, torch.Size]  # of the parameters among those
    saved: list[str]  # the operands that the saved tensors are to it
    inputs: list[str | None]  # the names of forward's arguments
    variants: tuple[Variants, Variants]  # see `_Norm.backward`


def backward_of(
    spec: Spec, operands: Any, route: Route, inputs: list[Any]
) -> tuple[Backward, list[str]]:
    """A call's backward, and the names of the operands and results that it needs saved."""
    x, residual, shift = operands.x, operands.residual, operands.shift
    given = {name: t for name, t in operands._asdict().items() if t is not None}
    needed = [name for name in _DIFFERENTIABLE if name in given and given[name].requires_grad]
    sources = {name: "out" if name == "x" else f"{name}_grad" for name in needed}
    if "residual" in sources:
        sources["residual"] = "out" if residual.dtype == x.dtype else "stream"
    is_linear = spec.activation is None and "gate" not in given
    is_padded = any(name in given for name in ("mask", "lengths", "offsets"))
    if "shift" in sources and is_linear and not is_padded and _are_alike(shift, x):
        sources["shift"] = "grad"  # that of the output, as for any sum
    shapes: Any = {name: given[name].shape for name in ("weight", "bias") if name in sources}
    step_grads = [name for name in OUTPUT_STEPS if sources.get(name) == f"{name}_grad"]

    unused = ["bias"] if is_linear and "scale" not in step_grads else []
    unused += ["shift"] if is_linear and "shift" not in step_grads else []
    saved = [name for name in _SAVED if name in given and name not in unused]
    # As in torch, a softmax saves its output: what comes next usually saves it too.
    first = "out" if spec.family == SOFTMAX else "x" if residual is None else "stream"
    tables = (
        {}
        if spec.family == SOFTMAX
        else {"statistics": "statistics" if "statistics" in given else "table"}
    )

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
    names = ["x", *saved, *tables]
    backward = Backward(spec, route, x.dtype, sources, shapes, names, inputs, ([], []))
    return backward, [first, *saved, *tables.values()]


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and all(map(surely, map(eq, one.shape, other.shape)))


def gradients(
    backward: Backward, saved: tuple[Any, ...], grad: Tensor | None, stream_grad: Tensor | None
) -> tuple[Tensor | None, ...]:
    """A gradient for each of forward's arguments. Backward's `out` is that of the input."""
    spec, sources = backward.spec, backward.sources
    grad = torch.zeros_like(saved[0], dtype=backward.dtype) if grad is None else arrived(grad)
    stream_grad = None if stream_grad is None else arrived(stream_grad)
    tensors = dict(zip(backward.saved, saved, strict=True))
    operands = Operands(**tensors, stream_grad=stream_grad, grad=grad)
    route = backward_route(backward.route, grad)
    route = route if stream_grad is None else backward_route(route, stream_grad)
    if all(source == "grad" for source in sources.values()):
        found: dict[str, Any] = {}
    elif route is None and spec.family != SOFTMAX:
        found = _differentiate_reference(backward, operands)
    else:
        found = dict(zip(Results._fields, run(spec, operands, route), strict=True))
        for name, shape in backward.shapes.items():
            found[sources[name]] = shaped(found[sources[name]], shape)
        if "statistics" in sources:
            found["statistics_grad"] = _statistics_gradient(operands.statistics, found["table"])
        elif route is not None and not route.as_op:
            _remember_plan(backward, plan_for(spec, operands, route.backend), operands)
    found["grad"] = grad
    return tuple(found[sources[name]] if name in sources else None for name in backward.inputs)


def _statistics_gradient(statistics: Tensor, projections: Tensor) -> Tensor:
    """A table that is given has counts of 1, so the projections are Σg·w and Σg·w·x̂."""
    rstd, (sums, dots) = statistics[RSTD], projections.unbind()
    none = torch.zeros_like(rstd)
    return torch.stack([none, -rstd * sums, none, dots / nonzero(rstd)])


def _differentiate_reference(backward: Backward, operands: Any) -> dict[str, Any]:
    """The results of backward, by name, from differentiable operations."""
    spec, x = backward.spec, operands.x
    forward = spec._replace(stages=APPLY if spec.frozen else REDUCE | APPLY, backward=False)
    statistics = widened(operands.statistics, working_dtype(x)) if spec.frozen else None
    operands = operands._replace(statistics=statistics)
    if operands.bias is None and "bias" in backward.shapes:  # no gradient depends on it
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
    found: dict[str, Any] = {f"{name}_grad": grad for name, grad in zip(names, grads, strict=True)}
    if "x" in names:
        dx = found["x_grad"]
        if operands.stream_grad is not None:
            dx = dx + select(valid_mask(spec, operands), operands.stream_grad)
        found |= {"out": dx.to(backward.dtype), "stream": dx}
    return found


def _remember_plan(backward: Backward, plan: Plan, operands: Operands) -> None:
    shape = parameter_shape(backward.spec, operands.x.shape)
    if all(own == shape for own in backward.shapes.values()):
        wanted = [None if name is None else backward.sources.get(name) for name in backward.inputs]
        kept = plan.run, arranger([*plan.results, "grad"], wanted)
        tensors = [tensor for tensor in operands if tensor is not None]
        remember(backward.variants[operands.stream_grad is not None], tensors, kept)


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
    if forward is None or torch.is_grad_enabled() or transform_active():
        return None
    if forward.as_op or is_dynamo_compiling():
        return Route(forward.backend, True)
    if not (suits_kernels(grad) and has_own_memory(grad)):
        return None
    return Route(forward.backend, True) if dispatch_mode_active() else forward


def shaped(gradient: Tensor, shape: torch.Size) -> Tensor:
    """A channel norm's parameter may have any shape of the right size."""
    return gradient if gradient.shape == shape else gradient.view(shape)


def differentiate(
    function: Callable[..., Any], inputs: Sequence[Tensor | None], needed: Sequence[bool], grad: Any
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)`, themselves differentiable if grad mode is on."""
    if func_transform_active():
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
