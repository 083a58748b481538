"""Matrix products, and the look-up of an embedding."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..layout import constant_of
from ..plans import Aligned, Call, Description, Labels, Operand
from ..registry import rule
from .common import labels_of


def product(operands: Sequence[tuple[Operand, Labels]], result: Labels, **options: Any) -> Aligned:
    """A sum of products over the labels that the result lacks, in which padding counts as 0."""
    sizes: dict[Hashable, int] = {}
    for x, labels in operands:
        for label, dim in zip(labels, x.dims, strict=True):
            sizes[label] = max(sizes.get(label, 1), constant_of(dim))
    return Aligned(
        operands, result, **{"fill": 0, "joins": True, "work": math.prod(sizes.values()), **options}
    )


@rule(F.linear)
def linear(
    call: Call, /, input: Operand, weight: Operand, bias: Operand | None = None
) -> Description:
    if not input.rank or input.size(-1) is None:
        return None
    rows = labels_of(input)[:-1]
    return Aligned([(input, [*rows, None])], rows + [None] * (weight.rank - 1), leading=rows)


@rule(F.embedding, torch.embedding)
def embedding(call: Call, /, *args: Any, **kwargs: Any) -> Description:
    tracked = [x for x in call.operands if x.layout is not None]
    if len(tracked) > 1 or kwargs.get("scale_grad_by_freq") or tracked[0] is not args[0]:
        return None
    rows = labels_of(args[0])
    return Aligned([(args[0], rows)], [*rows, None], leading=rows) if len(args) < 3 else None


@rule(F.one_hot)
def one_hot(call: Call, /, tensor: Operand, num_classes: int = -1) -> Description:
    rows = labels_of(tensor)
    return Aligned([(tensor, rows)], [*rows, None], leading=rows) if num_classes > 0 else None


def _matmul_labels(
    a: Operand, b: Operand
) -> tuple[list[tuple[Operand, Labels]], list[Any], list[Any]]:
    leading = labels_of(max(a.rank, b.rank))[:-2]
    left = [*labels_of(a)[:-2], "rows", "inner"][-a.rank :]
    right = [*labels_of(b)[:-2], "inner", "columns"] if b.rank > 1 else ["inner"]
    result = leading + ["rows"] * (a.rank > 1) + ["columns"] * (b.rank > 1)
    return [(a, left), (b, right)], result, leading


@rule("matmul mm bmm")
def matmul(call: Call, /, *args: Any, **kwargs: Any) -> Description:
    if len(call.operands) != 2 or not all(x.rank for x in call.operands) or not args:
        return None
    a, b = call.operands[::-1] if call.name == "__rmatmul__" else call.operands
    operands, result, leading = _matmul_labels(a, b)
    broadcasts = "matmul" in call.name and min(a.rank, b.rank) > 1
    return product(operands, result, leading=leading if broadcasts else None)


@rule(torch.addmm, torch.baddbmm, torch.Tensor.addmm, torch.Tensor.baddbmm)
def addmm(call: Call, /, *args: Operand, **kwargs: Any) -> Description:
    args = (
        *args,
        *[kwargs[k] for k in ("input", "mat1", "mat2", "batch1", "batch2") if k in kwargs],
    )
    if len(args) != 3 or args[1].rank != args[2].rank or not 2 <= args[1].rank >= args[0].rank:
        return None
    operands, result, _ = _matmul_labels(*args[1:])
    return product([*operands, (args[0], result[len(result) - args[0].rank :])], result)


@rule(torch.einsum)
def einsum(call: Call, /, equation: Any, *args: Any) -> Description:
    if not isinstance(equation, str):
        return None
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(call.operands):
        return None

    def labels(term: str, extra: int) -> list[Any]:
        tokens = re.findall(r"\.\.\.|.", term)
        return [x for token in tokens for x in (labels_of(extra) if token == "..." else [token])]

    extras = [
        x.rank - len(term.replace("...", "")) for x, term in zip(call.operands, terms, strict=True)
    ]
    operands = [
        (x, labels(term, n)) for x, term, n in zip(call.operands, terms, extras, strict=True)
    ]
    if any(len({*own}) != x.rank or len(own) != x.rank for x, own in operands):
        return None
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    return product(operands, labels(output, max(extras)))


@rule(torch.cdist)
def cdist(call: Call, /, x1: Operand, x2: Operand, *args: Any, **kwargs: Any) -> Description:
    if min(x1.rank, x2.rank) < 2 or None in (x1.size(-1), x2.size(-1)):
        return None
    leading = labels_of(max(x1.rank, x2.rank))[:-2]
    operands = [(x, [*labels_of(x)[:-2], rows, "inner"]) for x, rows in ((x1, "a"), (x2, "b"))]
    return product(operands, [*leading, "a", "b"], leading=leading, joins=False)
