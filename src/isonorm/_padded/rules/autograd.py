"""Gradients of and from a padded tensor.

The engine is started with tracking on, because it passes that setting to what it runs, and
activation checkpointing runs the model again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from isonorm._core import torch_internals

from ..bypass import bypass_of, observe, retain, sources_of, total_for
from ..errors import Refusal
from ..fill import fill
from ..registry import Function, rule
from ..tensor import PaddedTensor, mask_of, padding_of, plain, wrap_view
from .metadata import getters


@rule(*getters("grad"))
def gradient(function: Function, input: Tensor) -> Tensor | None:
    return _marked_as(input, input.grad)


@rule(Tensor.grad.__set__)  # type: ignore[union-attr]
def set_gradient(function: Function, input: Tensor, value: Any) -> None:
    input.grad = plain(value)


@rule("retain_grad")
def retain_grad(function: Function, input: Tensor) -> None:
    (function if bypass_of(input) is None else retain)(input)


@rule(*getters("output_nr"))
def output_nr(function: Function, input: Tensor) -> int:
    """torch reads it to make an edge of the graph, which the gradients of packed calls miss."""
    if bypass_of(input) is not None:
        raise Refusal("the model has used it packed", "Give the tensor itself to autograd.grad.")
    return function(input)


@rule("register_hook")
def register_hook(function: Function, input: Tensor, hook: Any) -> Any:
    return function(input, hook) if bypass_of(input) is None else observe(input, hook)


@rule(Tensor.backward, tracked=True)
def backward_method(
    function: Function,
    input: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    torch.autograd.backward(input, gradient, retain_graph, create_graph, inputs=inputs)


@rule(torch.autograd.backward, tracked=True)
def backward(
    function: Function, tensors: Any, grad_tensors: Any = None, inputs: Any = None, **kwargs: Any
) -> None:
    with torch_internals.subclasses_ignored():
        for x in _sequence(inputs):
            if isinstance(x, PaddedTensor) and x.requires_grad:  # torch would, but gets an edge
                retain_grad(Tensor.retain_grad, x)
    function(*_roots(tensors, grad_tensors), inputs=_edges(inputs) or None, **kwargs)


@rule(torch.autograd.grad, tracked=True)
def grad(
    function: Function,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    materialize_grads: bool = False,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    roots, grads = _roots(outputs, grad_outputs)
    inputs = _sequence(inputs)
    is_strict = not kwargs.get("allow_unused") and not materialize_grads
    if any(map(bypass_of, inputs)):  # one of its sources is enough
        kwargs["allow_unused"] = True
    found = iter(function(roots, _edges(inputs), grads, **kwargs))
    results = [total_for(x)([next(found) for _ in sources_of(x)]) for x in inputs]
    if is_strict and any(result is None for result in results):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set "
            "allow_unused=True if this is the desired behavior."
        )
    with torch_internals.subclasses_ignored():
        return tuple(
            _marked_as(x, torch.zeros_like(x) if result is None and materialize_grads else result)
            for x, result in zip(inputs, results, strict=True)
        )


def _roots(outputs: Any, grads: Any) -> tuple[list[Any], list[Any]]:
    """Plain outputs, and gradients from which those of the padding are removed."""
    outputs = _sequence(outputs)
    grads = _sequence(grads) or [None] * len(outputs)
    # Reentrant checkpointing calls this with grad mode off, and the aliases must stay in the graph.
    with torch_internals.subclasses_ignored(), torch.enable_grad():
        return [plain(output) for output in outputs], [
            fill(g, mask_of(output), 0) if isinstance(output, PaddedTensor) and g is not None else g
            for output, g in zip(outputs, grads, strict=True)
        ]


def _edges(inputs: Any) -> list[Any]:
    with torch_internals.subclasses_ignored():
        sources = [source for x in _sequence(inputs) for source in sources_of(x)]
        return [get_gradient_edge(x) if isinstance(x, PaddedTensor) else x for x in sources]


def _marked_as(x: Any, grad: Tensor | None) -> Tensor | None:
    if grad is None or not isinstance(x, PaddedTensor):
        return grad
    # The gradient of a zeroed tensor may hold anything in its padding.
    return wrap_view(grad, [()] * (grad.dim() - x.dim()) + list(padding_of(x).dims))


def _sequence(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, Tensor) else list(value)
