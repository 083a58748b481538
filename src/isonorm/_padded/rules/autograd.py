"""Questions to autograd, which knows a batch by its data. See Note [A batch and autograd]."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from isonorm._internals.modes import overrides_ignored

from ..calls import Function
from ..context import current
from ..errors import refuse
from ..executors.lining_up import as_data_of
from ..registry import composite, getters
from ..tensor import PaddedTensor, is_leaf, make_leaf, wrapped


def _as_batch(grad: Any, x: Any) -> Any:
    if type(x) is not PaddedTensor or grad is None or type(grad) is PaddedTensor:
        return grad
    return wrapped(grad, x._layout, x._batch)


def _ask(function: Function, x: PaddedTensor, *args: Any) -> Any:
    """Ask the tensor that autograd knows: a leaf is the alias itself."""
    if not is_leaf(x):
        return function(x._data, *args)
    with overrides_ignored():
        return function(x, *args)


composite("retain_grad", *getters("requires_grad is_leaf retains_grad grad_dtype"))(_ask)


@composite(*getters("grad_fn"))
def grad_fn(function: Function, x: PaddedTensor) -> Any:
    node = _ask(function, x)
    return (
        node.next_functions[0][0]
        if "_detached" in vars(x) and x._data is not x._detached and node
        else node
    )


@composite("requires_grad_", Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def set_requires_grad(function: Function, x: PaddedTensor, requires_grad: bool = True) -> Any:
    if requires_grad and not _ask(Tensor.requires_grad.__get__, x):  # type: ignore[attr-defined]
        make_leaf(x)
    else:
        _ask(function, x, requires_grad)
    return x if function is Tensor.requires_grad_ else None


@composite(*getters("grad"))
def get_grad(function: Function, x: PaddedTensor) -> Any:
    return _as_batch(_ask(function, x), x)


@composite(Tensor.grad.__set__)  # type: ignore[union-attr]
def set_grad(function: Function, x: Any, grad: Tensor | None) -> None:
    if type(x) is PaddedTensor:
        _ask(function, x, _as_data(grad, x))
    else:
        function(x, _as_data(grad, x))


@composite("register_hook")
def register_hook(function: Function, x: PaddedTensor, hook: Callable[[Any], Any]) -> Any:
    layout, batch = x._layout, x._batch

    def on_batch(grad: Any) -> Any:
        if grad is None:
            return hook(grad)
        own = grad if type(grad) is PaddedTensor else wrapped(grad, layout, batch)
        return _as_data(hook(own), own)

    return _ask(function, x, on_batch)


def _as_data(grad: Any, x: Any) -> Any:
    """A gradient for `x`, in the form of its data."""
    if grad is None or (type(x) is not PaddedTensor and type(grad) is not PaddedTensor):
        return grad
    if type(x) is not PaddedTensor:
        return grad.filled()
    data = as_data_of(grad, x)
    if data is None:
        refuse(f"a gradient of shape {grad.shape} does not fit a batch of shape {x.shape}")
    return data


def _roots(outputs: Any, grads: Any, is_own: bool = False) -> tuple[list[Any], list[Any]]:
    """A reduction to a single value is differentiated as that of the whole batch.

    With `is_own`, it is each sample's own, as a model needs that differentiates by its input.
    """
    outputs = list(outputs) if isinstance(outputs, Sequence) else [outputs]
    grads = list(grads) if isinstance(grads, Sequence) else [grads] * len(outputs)
    for i, (x, grad) in enumerate(zip(outputs, grads, strict=True)):
        has_total = type(x) is PaddedTensor and x._total is not None and not is_own
        if has_total and type(grad) is not PaddedTensor:
            outputs[i] = x._total.value
        elif type(x) is PaddedTensor and grad is None and x._layout.is_stacked:
            outputs[i] = x._data.sum(0)
        else:
            outputs[i], grads[i] = x._data if type(x) is PaddedTensor else x, _as_data(grad, x)
    return outputs, grads


def _targets(inputs: Any) -> list[Any]:
    def target(x: Any) -> Any:
        if type(x) is not PaddedTensor:
            return x
        return GradientEdge(*x._data.grad_fn.next_functions[0]) if is_leaf(x) else x._data  # type: ignore[union-attr]

    return list(map(target, inputs if isinstance(inputs, Sequence) else [inputs]))


@composite(Tensor.backward, torch.autograd.backward)
def backward(
    function: Function, tensors: Any, *args: Any, inputs: Any = None, **kwargs: Any
) -> None:
    grads = (
        kwargs.pop("gradient", None) if function is Tensor.backward else kwargs.pop("grad_tensors")
    )
    inputs = (
        None if inputs is None or (isinstance(inputs, tuple) and not inputs) else _targets(inputs)
    )
    torch.autograd.backward(*_roots(tensors, grads), inputs=inputs, **kwargs)


@composite(torch.autograd.grad)
def grad(function: Function, outputs: Any, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
    is_own = current.run is not None and all(type(x) is PaddedTensor for x in inputs)
    outputs, kwargs["grad_outputs"] = _roots(outputs, kwargs.get("grad_outputs"), is_own)
    materializes = kwargs.pop("materialize_grads", False)
    kwargs["allow_unused"] = kwargs.get("allow_unused") or materializes
    grads = function(outputs, _targets(inputs), **kwargs)
    return tuple(
        torch.zeros_like(x) if grad is None and materializes else _as_batch(grad, x)
        for grad, x in zip(grads, inputs, strict=True)
    )
