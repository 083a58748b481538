"""Parameter gradients: each worker sums its own in float64, and those are added in order."""

from array import array
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isonorm._core.statistics import computed_dtype

from .launch import launch, scratch
from .simd import Doubles, Real, spans, wide

GRAD_SUM, GRAD_DOT = range(2)  # Σg for the bias, and Σg·x̂ for the weight


class Arguments(NamedTuple):
    rows: int
    width: int
    totals: Doubles
    weight_grad: Real
    bias_grad: Real


def add_up(first_worker: int, last_worker: int, a: Any) -> None:
    for at in spans(0, a.width, None):
        grad_sum = grad_dot = wide(0.0)
        for row in range(a.rows):
            grad_sum += (a.totals + (2 * row + GRAD_SUM) * a.width)[at]
            grad_dot += (a.totals + (2 * row + GRAD_DOT) * a.width)[at]
        a.weight_grad[at], a.bias_grad[at] = grad_dot, grad_sum


def new_totals(workers: int, width: int) -> "array[float]":
    return scratch(workers * 2 * width)


def parameter_gradients(x: Tensor, totals: "array[float]", width: int) -> tuple[Tensor, Tensor]:
    """The gradients of weight and bias, in the precision that `x` is computed in."""
    dtype = computed_dtype(x.dtype)
    weight_grad = x.new_empty(width, dtype=dtype)
    grads = weight_grad, torch.empty_like(weight_grad)
    launch(add_up, dtype, Arguments(len(totals) // (2 * width), width, totals, *grads), 1, 1)
    return grads
