"""Layers with weights that keep positions apart, and matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import Refusal
from ..padding import Dim, has_batch, is_ordinary, is_padded
from ..registry import Function, name_of, rule
from ..tensor import (
    dims_of,
    filled,
    like,
    padding_of,
    records_grad,
    require_plain,
    wrap,
    wrap_view,
    zero_padding,
    zero_padding_for_grad,
)
from .common import aligned, broadcast
from .elementwise import elementwise
from .metadata import cast


@rule(F.linear)
def linear(function: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    require_plain(weight, bias)
    padding_of(input).require_ordinary(-1)
    result = function(zero_padding_for_grad(input, weight, bias), weight, bias)
    return like(input, result) if weight.dim() == 2 else wrap(result, dims_of(input)[:-1])


@rule(F.bilinear)
def bilinear(
    function: Function, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    require_plain(weight, bias)
    rows = list(range(input1.dim() - 1))
    operands = [(input1, [*rows, "a"]), (input2, [*rows, "b"])]
    if not (is_ordinary(dims_of(input1)[-1]) and is_ordinary(dims_of(input2)[-1])):
        raise Refusal("its features are padded")
    inputs, dims = _contracted(operands, rows, weight, bias)
    return wrap(function(*inputs, weight, bias), [*dims, ()])


@rule("prelu")
def prelu(function: Function, input: Tensor, weight: Tensor) -> Tensor:
    require_plain(weight)
    if weight.numel() > 1:
        padding_of(input).require_ordinary(1)
    return like(input, function(zero_padding_for_grad(input, weight), weight))


@rule(F.embedding)
def embedding(
    function: Function,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    require_plain(weight)
    if max_norm is not None or scale_grad_by_freq:
        raise Refusal("max_norm and scale_grad_by_freq would count the padding as a token")
    result = function(filled(input, 0), weight, padding_idx, sparse=sparse)
    return wrap(result, [*dims_of(input), ()])


@rule(F.one_hot)
def one_hot(function: Function, input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes == -1:
        raise Refusal("the number of classes would differ between samples", "Give num_classes.")
    return wrap(function(filled(input, 0), num_classes), [*dims_of(input), ()])


@rule(torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.linalg.matmul, "mm bmm mv")
def matmul(function: Function, *args: Tensor, **kwargs: Tensor) -> Tensor:
    names = [name for name in ("input", "other", "mat2", "vec") if name in kwargs]
    a, b = *args, *[kwargs.pop(name) for name in names]
    inputs, dims = _contracted(*matmul_labels(a, b))
    return wrap(function(*inputs, **kwargs), dims)


def matmul_labels(a: Tensor, b: Tensor) -> tuple[list[tuple[Tensor, list[Any]]], list[Any]]:
    """The operands with a label for each dimension, and the labels of the result."""
    stacked = list(range(2 - max(a.dim(), b.dim()), 0))
    rows, columns = ["rows"] * (a.dim() > 1), ["columns"] * (b.dim() > 1)
    operands = [
        (a, [*range(2 - a.dim(), 0), *rows, "summed"]),
        (b, [*range(2 - b.dim(), 0), "summed", *columns]),
    ]
    return operands, [*stacked, *rows, *columns]


@rule(Tensor.__rmatmul__)
def reflected_matmul(function: Function, input: Tensor, other: Tensor) -> Tensor:
    return matmul(torch.matmul, other, input)


@rule(torch.addmm, Tensor.addmm, torch.baddbmm, Tensor.baddbmm)
def add_product(
    function: Function, input: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    if not a.dim() == b.dim() == (2 if name_of(function) == "addmm" else 3) >= input.dim():
        return function(input, a, b)  # torch's error
    product = matmul(torch.matmul, a, b)
    product = product if alpha == 1 else elementwise(torch.mul, product, alpha)
    if beta == 0:  # torch then ignores what the input holds
        return wrap(product, broadcast([product, input]))
    # Under autocast the product has the dtype that the whole result would have had.
    return elementwise(torch.add, product, cast(Tensor.to, input, product.dtype), alpha=beta)


@rule(torch.cdist)
def distances(function: Function, x1: Tensor, x2: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    stacked = range(2 - max(x1.dim(), x2.dim()), 0)
    operands = [
        (x1, [*range(2 - x1.dim(), 0), "rows", "summed"]),
        (x2, [*range(2 - x2.dim(), 0), "columns", "summed"]),
    ]
    if is_padded(dims_of(x1)[-1]) or is_padded(dims_of(x2)[-1]):
        raise Refusal("its features are padded")
    inputs, dims = _contracted(operands, [*stacked, "rows", "columns"])
    return wrap(function(*inputs, *args, **kwargs), dims)


@rule(torch.einsum)
def einsum(function: Function, equation: Any, *tensors: Any) -> Tensor:
    operands, output = einsum_labels(equation, tensors)
    inputs, dims = _contracted(operands, output)
    return wrap(function(equation, *inputs), dims)


def einsum_labels(equation: Any, tensors: Any) -> tuple[list[tuple[Tensor, list[Any]]], list[Any]]:
    if not isinstance(equation, str):
        raise Refusal("its subscripts are lists", "Write them as a string.")
    if len(tensors) == 1 and not isinstance(tensors[0], Tensor):
        tensors = tuple(tensors[0])
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    if not arrow:
        right = "." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    hidden = [
        x.dim() - len(term) + 1 if "." in term else 0
        for x, term in zip(tensors, terms, strict=True)
    ]
    operands = [(x, _labels(t, n)) for x, t, n in zip(tensors, terms, hidden, strict=True)]
    return operands, _labels(right, max(hidden))


def _labels(term: str, hidden: int) -> list[Any]:
    before, dots, after = term.partition(".")
    return [*before, *range(-hidden if dots else 0, 0), *after]


def _contracted(
    operands: Sequence[tuple[Tensor, list[Any]]], output: list[Any], *weights: Tensor | None
) -> tuple[list[Tensor], list[Dim]]:
    """The operands of a sum of products, zeroed where it matters, and the result's dimensions."""
    held = aligned(operands)
    summed = any(is_padded(dim) for label, dim in held.items() if label not in output)
    tensors = [x for x, _ in operands]
    if summed or records_grad(*tensors, *weights):
        tensors = zeroed_operands(operands, held)
    return tensors, [held[label] for label in output]


def zeroed_operands(
    operands: Sequence[tuple[Tensor, list[Any]]], held: dict[Any, Dim]
) -> list[Tensor]:
    return [zero_padding(_lined_up(x, labels, held)) for x, labels in operands]


def _lined_up(x: Tensor, labels: list[Any], held: dict[Any, Dim]) -> Tensor:
    """An operand with a value per sample has padding wherever it meets the others' padding."""
    dims = [
        held[label] if size != 1 else own
        for label, size, own in zip(labels, x.shape, dims_of(x), strict=True)
    ]
    if sum([is_padded(dim) for dim in dims]) == sum([is_padded(dim) for dim in dims_of(x)]):
        return x
    return wrap_view(x, dims) if any(has_batch(dim) for dim in dims) else x
