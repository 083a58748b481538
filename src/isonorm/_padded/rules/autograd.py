"""Questions to autograd, which knows a batch by its data. See Note [A batch and autograd]."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from isonorm._internals.modes import overrides_ignored

from ..calls import Function
from ..context import current
from ..errors import refuse
from ..executors.lining_up import as_data_of
from ..registry import composite, getters, setters
from ..tensor import PaddedTensor, from_data, is_leaf, make_leaf


def _as_batch(grad: Tensor | None, x: object) -> Tensor | None:
    """A gradient for the data of `x`, as one for `x`."""
    if type(x) is not PaddedTensor or grad is None or type(grad) is PaddedTensor:
        return grad
    return from_data(grad, x._layout, x._batch)


def _as_data(grad: Tensor | None, x: object) -> Tensor | None:
    """A gradient for `x`, as one for its data."""
    if type(x) is not PaddedTensor or grad is None:
        return grad.filled() if type(grad) is PaddedTensor else grad
    data = as_data_of(grad, x)
    if data is None:
        refuse(f"a gradient of shape {grad.shape} does not fit a batch of shape {x.shape}")
    return data


@composite("retain_grad", *getters("requires_grad is_leaf retains_grad grad_dtype"))
def _ask(function: Function, x: PaddedTensor, *args: object) -> Any:
    """Call it on the tensor that autograd knows: the data, or for a leaf the `PaddedTensor`."""
    if not is_leaf(x):
        return function(x._data, *args)
    with overrides_ignored():
        return function(x, *args)


@composite(*getters("grad_fn"))
def grad_fn(function: Function, x: PaddedTensor) -> object:
    node = _ask(function, x)
    is_unwrapping = "_detached" in vars(x) and x._data is not x._detached  # a node of our own
    return node.next_functions[0][0] if is_unwrapping and node else node


@composite("requires_grad_", *setters("requires_grad"))
def set_requires_grad(function: Function, x: PaddedTensor, requires_grad: bool = True) -> object:
    if requires_grad and not _ask(Tensor.requires_grad.__get__, x):  # type: ignore[attr-defined]
        make_leaf(x)
    else:
        _ask(function, x, requires_grad)
    return x if function is Tensor.requires_grad_ else None


@composite(*getters("grad"))
def get_grad(function: Function, x: PaddedTensor) -> Tensor | None:
    return _as_batch(_ask(function, x), x)


@composite(*setters("grad"))
def set_grad(function: Function, x: Tensor, grad: Tensor | None) -> None:
    if type(x) is PaddedTensor:
        _ask(function, x, _as_data(grad, x))
    else:
        function(x, _as_data(grad, x))


@composite("register_hook")
def register_hook(function: Function, x: PaddedTensor, hook: Function) -> object:
    layout, batch = x._layout, x._batch

    def on_batch(grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return hook(grad)
        own = grad if type(grad) is PaddedTensor else from_data(grad, layout, batch)
        return _as_data(hook(own), own)

    return _ask(function, x, on_batch)


def _roots(outputs: object, grads: Any, is_own: bool = False) -> tuple[list[Any], list[Any]]:
    """The plain tensors from which backward starts, and their gradients.

    A reduction to a single value is differentiated as that of the whole batch. With `is_own`, it
    is each sample's own, as a model needs that differentiates by its input.
    """
    roots = list(outputs) if isinstance(outputs, Sequence) else [outputs]
    seeds = list(grads) if isinstance(grads, Sequence) else [grads] * len(roots)
    for i, (x, grad) in enumerate(zip(roots, seeds, strict=True)):
        if type(x) is not PaddedTensor:
            seeds[i] = _as_data(grad, x)
        elif x._total is not None and not is_own and type(grad) is not PaddedTensor:
            roots[i] = x._total.value
        elif grad is None and x._layout.is_stacked:
            roots[i] = x._data.sum(0)
        else:
            roots[i], seeds[i] = x._data, _as_data(grad, x)
    return roots, seeds


def _targets(inputs: Any) -> list[Any]:
    """The `inputs` of a backward, as autograd knows them."""

    def target(x: object) -> object:
        if type(x) is not PaddedTensor:
            return x
        data = x._data  # torch 2.11 frees the node of a custom function along with its result
        return GradientEdge(*data.grad_fn.next_functions[0]) if is_leaf(x) else data  # type: ignore[union-attr]

    if isinstance(inputs, Tensor | GradientEdge):
        return [target(inputs)]
    return list(map(target, inputs.values() if isinstance(inputs, Mapping) else inputs))


@composite(Tensor.backward, torch.autograd.backward)
def backward(function: Function, tensors: object, *args: object, **kwargs: Any) -> None:
    grads = kwargs.pop("gradient" if function is Tensor.backward else "grad_tensors", None)
    inputs = kwargs.pop("inputs", None)
    is_for_all = inputs is None or (isinstance(inputs, tuple) and not inputs)
    inputs = None if is_for_all else _targets(inputs)
    torch.autograd.backward(*_roots(tensors, grads), inputs=inputs, **kwargs)


@composite(torch.autograd.grad)
def grad(function: Function, outputs: object, inputs: Sequence[Tensor], **kwargs: object) -> object:
    is_own = current.run is not None and all(type(x) is PaddedTensor for x in inputs)
    outputs, kwargs["grad_outputs"] = _roots(outputs, kwargs.get("grad_outputs"), is_own)
    materializes = kwargs.pop("materialize_grads", False)
    kwargs["allow_unused"] = kwargs.get("allow_unused") or materializes
    grads = function(outputs, _targets(inputs), **kwargs)
    return tuple(
        torch.zeros_like(x) if grad is None and materializes else _as_batch(grad, x)
        for grad, x in zip(grads, inputs, strict=True)
    )
