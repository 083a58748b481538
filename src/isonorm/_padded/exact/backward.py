"""Code of the model's that runs in backward: checkpoints, and its own `autograd.Function`s.

It must see sizes as the forward pass saw them, so it runs under the same `Run`. torch dispatches
neither, and so they are noticed from within, at the first call on a tracked value.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from isonorm._core import torch_internals

from ..bypass import bypass_of
from ..context import switched
from ..padding import Padding
from ..tensor import PaddedTensor, wrap_view
from .calls import Call
from .functions import running_functions
from .packing.tensor import NeedsPadding
from .per_sample import PerSample, batched, parts_of
from .run import Run
from .sizes import refuse

_PASS_GRADIENTS = (
    *("torch.nn.", "torch.utils.hooks", "torch.utils.checkpoint"),
    "torch.distributed.fsdp",
)


def follow(run: Run, call: Call) -> None:
    if torch.is_grad_enabled():
        checkpoint = torch_internals.open_checkpoint()
        if checkpoint is not None and checkpoint not in run.checkpoints:
            run.checkpoints.add(checkpoint)
            torch_internals.wrap_recomputation(checkpoint, functools.partial(_resumed, run))
    elif torch_internals.inside_function_forward():
        apart = [part for x in call.tracked if type(x) is PerSample for part in x.parts]
        if any(part.grad_fn is not None for part in apart):
            refuse("an autograd.Function takes a value that has no batch dimension")
        _follow_functions(run, call)


def _follow_functions(run: Run, call: Call) -> None:
    for home, name, ctx, inputs in running_functions(run.frame):
        if ctx is None:
            returned = call.args[:1] if call.function is Tensor.view_as else ()
            with torch_internals.overrides_ignored():
                needs_grad = any(
                    isinstance(x, Tensor) and x.requires_grad for x in inputs or returned
                )
            needs_grad |= inputs is None and run.has_grad
            if needs_grad and not home.startswith(_PASS_GRADIENTS):
                refuse(f"the backward of {name} cannot be followed")
        elif home.startswith("torch.distributed.tensor"):
            refuse("it makes a DTensor, which would drop the lengths")
        elif "apply" not in vars(ctx):
            paddings = [x._padding if type(x) is PaddedTensor else None for x in inputs or ()]
            ctx.apply = _resumed(run, functools.partial(_backward, weakref.ref(ctx), paddings))


def register_hook(run: Run, x: Any, hook: Callable[[Tensor], Any]) -> Any:
    """The hook gets the gradient as a batch."""
    if type(x) is not PaddedTensor:
        refuse("it hooks the gradient of a value that has no batch dimension")
    if bypass_of(x) is not None and run.packer.has_bypassed and run.before is not None:
        raise NeedsPadding("it hooks the gradient of a tensor that it has already used")
    padding = x._padding

    def on_batch(grad: Tensor) -> Any:
        with torch_internals.subclasses_ignored():
            run.track(batch := wrap_view(grad, padding))
        return _as_gradient(hook(batch), padding)

    return x.register_hook(_resumed(run, on_batch))


def _as_gradient(grad: Any, padding: Padding | None) -> Any:
    """A plain input has the sum of the samples' gradients."""
    if type(grad) not in (PerSample, PaddedTensor):
        return grad
    with switched(run=None), torch_internals.modes_ignored():
        if type(grad) is PaddedTensor and padding is grad._padding:
            return grad.filled()
        parts = grad.parts if type(grad) is PerSample else parts_of(grad)
        return sum(parts) if padding is None else batched(parts, padding.dims).filled()  # type: ignore[attr-defined]


def _backward(node: Any, paddings: list[Any], *grads: Any) -> Any:
    results = BackwardCFunction.apply(node(), *grads)
    results = results if type(results) is tuple else (results,)
    return (*map(_as_gradient, results, paddings), *results[len(paddings) :])


def _resumed(run: Run, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        from .dispatch import Watch  # which imports this module

        frame, before, was_open = run.frame, run.before, run.is_open
        run.frame, run.before = id(sys._getframe()), None
        run.open()
        try:
            with switched(run=run, alone=None), Watch():
                return function(*args)
        finally:
            run.frame, run.before = frame, before
            if not was_open:
                run.close()

    return call
