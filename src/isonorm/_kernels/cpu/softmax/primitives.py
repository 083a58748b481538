"""The softmax family's primitives. A mask is bool, of the input's rank. Inputs are not empty."""

from torch import Tensor

from ..launch import launch
from ..memory import gradient_like, output_like, scratch
from ..rows import plan_for
from . import contiguous, strided
from .arguments import Arguments


def normalize(x: Tensor, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    x, plan = plan_for(x, (dim,), False)
    view, tasks, workers = plan[:3]
    y = output_like(x)
    powers = scratch(workers * view.width) if view.inner == 1 and not log else None
    kernel = contiguous.forward if view.inner == 1 else strided.forward
    launch(kernel, x.dtype, Arguments(*plan.rows(x, mask), log, x, y, None, powers), tasks, workers)
    return y


def gradient(grad: Tensor, y: Tensor, mask: Tensor | None, dim: int, log: bool) -> Tensor:
    """The input's gradient, from the output `y`."""
    y, plan = plan_for(y, (dim,), False)
    view, tasks, workers = plan[:3]
    dx = output_like(y)
    arguments = Arguments(*plan.rows(y, mask), log, y, dx, gradient_like(y, grad, spare=dx))
    launch(
        contiguous.backward if view.inner == 1 else strided.backward,
        y.dtype,
        arguments,
        tasks,
        workers,
    )
    return dx
