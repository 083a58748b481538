"""The usual `Aligned` descriptions. They label a tensor's dimensions by their negative indices."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from ..layout import is_ordinary
from ..plans import Aligned, Labels, Operand, Var

Ints: TypeAlias = int | Sequence[int]


def labels_of(x: Operand | int) -> list[int]:
    return list(range(-(x if isinstance(x, int) else x.rank), 0))


def labels_except(x: Operand, dims: Sequence[int]) -> list[int | None]:
    """The labels of `x`, with None for `dims`, which then line up with no other dimension."""
    return [None if d in dims else d for d in labels_of(x)]


def label_at(dim: int, rank: int) -> int:
    d, size = operator.index(dim), max(rank, 1)
    if not -size <= d < size:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-size}, {size - 1}], "
            f"but got {d})"
        )
    return d % size - size


def labels_at(dims: Ints | None, rank: int) -> list[int]:
    """None means all dimensions."""
    if dims is None:
        return labels_of(rank)
    return [label_at(d, rank) for d in (dims if isinstance(dims, Sequence) else [dims])]


def all_ordinary(x: Operand, dims: Sequence[int]) -> bool:
    return all(is_ordinary(x.dims[d]) for d in dims)


def unary(x: Operand, result: Labels, **options: Any) -> Aligned:
    """An operation in which only `x` may be padded."""
    return Aligned([(x, labels_of(x))], result, **options)


def along(x: Operand, dims: Sequence[int], keeps_size: bool = True, **options: Any) -> Aligned:
    """An operation that works along some dimensions of `x`, and keeps its rank."""
    return unary(x, labels_except(x, () if keeps_size else dims), along=dims, **options)


def broadcasting(operands: Sequence[Operand | Var], **options: Any) -> Aligned:
    """An operation on each position by itself."""
    labelled = [(x, labels_of(x) if isinstance(x, Operand) else []) for x in operands]
    frame = labels_of(max(len(labels) for _, labels in labelled))
    return Aligned(labelled, **{"result": frame, "leading": frame, **options})
