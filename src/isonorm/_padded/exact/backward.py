"""Code of the model's that runs in backward: checkpoints, and its own `autograd.Function`s.

It must see sizes as the forward pass saw them, so it runs under the same `Run`. torch dispatches
neither, and so they are noticed from within, at the first call on a tracked value.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from isonorm._core import torch_internals

from ..context import switched
from ..registry import Function
from ..tensor import PaddedTensor
from .per_sample import PerSample, batched, parts_of
from .run import Run
from .sizes import refuse

_APPLY = torch.autograd.Function.apply.__code__


def follow(run: Run, function: Function, args: Any, tracked: list[Any]) -> None:
    apart = [x for x in tracked if type(x) is PerSample]
    if torch.is_grad_enabled():
        checkpoint = torch_internals.open_checkpoint()
        if checkpoint is not None and checkpoint not in run.checkpoints:
            run.checkpoints.add(checkpoint)
            torch_internals.wrap_recomputation(
                checkpoint, functools.partial(_resumed, run, run.split)
            )
        with torch_internals.overrides_ignored():
            if any(x.grad_fn is not None for x in apart):
                refuse("an autograd.Function returns a value that has no batch dimension")
        return
    returns_input = function is Tensor.view_as and args[0] is args[1]
    if returns_input or torch_internals.inside_function_forward():
        if any(part.grad_fn is not None for x in apart for part in x.parts):
            refuse("an autograd.Function takes a value that has no batch dimension")
        if not returns_input:
            _follow_functions(run)


def _follow_functions(run: Run) -> None:
    inner: FrameType = sys._getframe()
    while (frame := inner.f_back) is not None and id(frame) != run.frame:
        if frame.f_code is _APPLY:
            inputs = frame.f_locals["args"]
            given = inner.f_locals.values()
            given = [*given, *[x[0] for x in given if type(x) is tuple and x]]  # under a decorator
            ctx = next((x for x in given if issubclass(type(x), BackwardCFunction)), None)
            if ctx is not None and "apply" in vars(ctx):
                return
            with torch_internals.overrides_ignored():
                needs_grad = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
            if ctx is not None:
                kinds = [x._padding if type(x) is PaddedTensor else None for x in inputs]
                ctx.apply = _resumed(
                    run, run.split, functools.partial(_backward, weakref.ref(ctx), kinds)
                )
            elif needs_grad:
                refuse("it has an autograd.Function with setup_context, whose backward is hidden")
        inner = frame


def _backward(node: Any, paddings: list[Any], *grads: Any) -> Any:
    """The gradients of a Function's inputs. A plain input has the sum of the samples'."""
    results = BackwardCFunction.apply(node(), *grads)
    results = list(results) if type(results) is tuple else [results]
    with switched(run=None), torch_internals.modes_ignored():
        for i, (grad, padding) in enumerate(zip(results, paddings, strict=False)):
            if type(grad) is PerSample or (type(grad) is PaddedTensor and padding is None):
                parts = grad.parts if type(grad) is PerSample else parts_of(grad)
                results[i] = sum(parts) if padding is None else batched(parts, padding.dims)
    return tuple(results)


def _resumed(run: Run, split: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with _resuming(run, split, args):
            return function(*args)

    return call


@contextlib.contextmanager
def _resuming(run: Run, split: Any, args: Any) -> Iterator[None]:
    from .dispatch import Watch

    before = run.split, run.frame, run.before, run.is_open
    run.split, run.frame, run.before = split, id(sys._getframe(2)), None
    run.open()
    try:
        with switched(run=run, alone=None), Watch():
            yield
    finally:
        run.split, run.frame, run.before, was_open = before
        if not was_open:
            run.close()
