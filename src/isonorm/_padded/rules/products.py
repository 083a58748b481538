"""Matrix products, and the look-up of an embedding."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F

from ..layout import constant_of
from ..plans import Aligned, Description, Labels, Operand, RuleContext
from ..registry import rule
from .labels import labels_of, unary

_Labelled: TypeAlias = Sequence[tuple[Operand, Labels]]


def multiply_adds(operands: _Labelled) -> int:
    """Of a product of these operands, for each combination of the padded positions."""
    sizes: dict[Hashable, int] = {}
    for x, labels in operands:
        for label, dim in zip(labels, x.dims, strict=True):
            sizes[label] = max(sizes.get(label, 1), constant_of(dim))
    return math.prod(sizes.values())


def _product(operands: _Labelled, result: Labels, leading: Labels | None = None) -> Aligned:
    """A sum of products over the labels that the result lacks, in which padding counts as 0."""
    work = multiply_adds(operands)
    return Aligned(operands, result, leading=leading, fill=0, joins=True, work=work)


@rule(F.linear)
def linear(input: Operand, weight: Operand, bias: Operand | None = None) -> Description:
    """It keeps all dimensions apart but the last, so it is one call on the packed data."""
    if not input.rank or input.size(-1) is None:
        return None
    rows = labels_of(input)[:-1]
    features = [None] * (weight.rank - 1)  # a weight that is a vector leaves none
    return Aligned([(input, [*rows, None])], [*rows, *features], leading=rows)


def _with_features(indices: Operand) -> Aligned:
    """Each index becomes a vector."""
    return unary(indices, [*labels_of(indices), None], leading=labels_of(indices))


@rule(F.embedding)
def embedding(input: Operand, weight: Operand, **kwargs: object) -> Description:
    if weight.layout is not None or kwargs.get("scale_grad_by_freq"):
        return None
    return _with_features(input)


@rule(F.one_hot)
def one_hot(tensor: Operand, num_classes: int = -1) -> Description:
    return _with_features(tensor) if num_classes > 0 else None


def _matmul_labels(a: Operand, b: Operand) -> tuple[_Labelled, Labels, Labels]:
    """Those of the operands, of the result, and of the dimensions that broadcast."""
    leading = labels_of(max(a.rank, b.rank))[:-2]
    left = [*labels_of(a)[:-2], "rows", "inner"][-a.rank :]
    right = [*labels_of(b)[:-2], "inner", "columns"] if b.rank > 1 else ["inner"]
    result = leading + ["rows"] * (a.rank > 1) + ["columns"] * (b.rank > 1)
    return [(a, left), (b, right)], result, leading


@rule("matmul mm bmm")
def matmul(call: RuleContext, *args: object, **kwargs: object) -> Description:
    if len(call.operands) != 2 or not all(x.rank for x in call.operands) or not args:
        return None
    a, b = call.operands[::-1] if call.name == "__rmatmul__" else call.operands
    operands, result, leading = _matmul_labels(a, b)
    broadcasts = "matmul" in call.name and min(a.rank, b.rank) > 1
    return _product(operands, result, leading if broadcasts else None)


@rule(torch.addmm, torch.baddbmm, torch.Tensor.addmm, torch.Tensor.baddbmm)
def addmm(*args: Operand, **kwargs: Operand) -> Description:
    args += tuple(kwargs[k] for k in ("input", "mat1", "mat2", "batch1", "batch2") if k in kwargs)
    if len(args) != 3:
        return None
    bias, a, b = args
    if a.rank != b.rank or a.rank < max(2, bias.rank):
        return None
    operands, result, _ = _matmul_labels(a, b)
    return _product([*operands, (bias, result[len(result) - bias.rank :])], result)


def _einsum_labels(term: str, ellipsis_rank: int) -> Labels:
    tokens = re.findall(r"\.\.\.|.", term)
    return [
        x for token in tokens for x in (labels_of(ellipsis_rank) if token == "..." else [token])
    ]


@rule(torch.einsum)
def einsum(call: RuleContext, equation: object, *args: object) -> Description:
    if not isinstance(equation, str):
        return None
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(call.operands):
        return None
    operands, ellipsis_ranks = [], []
    for x, term in zip(call.operands, terms, strict=True):
        ellipsis_ranks.append(x.rank - len(term.replace("...", "")))
        labels = _einsum_labels(term, ellipsis_ranks[-1])
        if not len({*labels}) == len(labels) == x.rank:  # a diagonal, or an error
            return None
        operands.append((x, labels))
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return _product(operands, _einsum_labels(output, max(ellipsis_ranks)))


@rule(torch.cdist)
def cdist(x1: Operand, x2: Operand, *_: object, **__: object) -> Description:
    if min(x1.rank, x2.rank) < 2 or None in (x1.size(-1), x2.size(-1)):
        return None
    leading = labels_of(max(x1.rank, x2.rank))[:-2]
    operands = [(x, [*labels_of(x)[:-2], rows, "inner"]) for x, rows in ((x1, "a"), (x2, "b"))]
    work = multiply_adds(operands)
    return Aligned(operands, [*leading, "a", "b"], leading=leading, fill=0, work=work)
