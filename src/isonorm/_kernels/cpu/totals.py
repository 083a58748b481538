"""Parameter gradients: each worker sums its own in float64, and those are added in order."""

from array import array
from typing import Any

import torch
from torch import Tensor

from .compiler import helper, inline
from .launch import COLLECT, in_vectors, scratch
from .simd import LANES, Pointer, in_full, spans, wide


def new_totals(workers: int, width: int) -> "array[float]":
    return scratch(workers * 2 * in_vectors(width))


def new_gradients(x: Tensor, real: torch.dtype, width: int) -> tuple[Tensor, Tensor]:
    """Room for the gradients of weight and bias."""
    weight_grad = x.new_empty(width, dtype=real)
    return weight_grad, torch.empty_like(weight_grad)


def then_collect(rounds: tuple[int, ...], workers: int) -> tuple[int, ...]:
    """A lone worker has nobody to wait for, and collects in its last round."""
    return (*rounds, COLLECT) if workers > 1 else (*rounds[:-1], rounds[-1] | COLLECT)


@inline
def totals_of(room: Pointer, worker: int, width: int) -> tuple[Pointer, Pointer]:
    """A worker's Σg and Σg·x̂. Each has room for whole vectors, and the second follows the first."""
    size = width + -width % LANES
    return room + 2 * worker * size, room + (2 * worker + 1) * size


@helper
def collect(a: Any, width: int) -> None:
    for at in spans(0, width, None):
        grad_sum = grad_dot = wide(0.0)
        for worker in range(a.workers):
            sums, dots = totals_of(a.totals, worker, width)
            grad_sum, grad_dot = grad_sum + sums[in_full(at)], grad_dot + dots[in_full(at)]
        a.weight_grad[at], a.bias_grad[at] = grad_dot, grad_sum
