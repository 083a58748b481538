"""Where the samples and their padded dimensions lie in a tensor. A layout holds no lengths.

Note [Packed data]
A batch is stored as one long sample, without padding. Its *rows* are the valid positions of all
samples, end to end. The data has the rank of the batch: the first padded dimension holds all rows,
and the batch and any other padded dimension have size 1.

    the batch          its data
    (N, T, C)          (1, ΣT, C)
    (N, C, H, W)       (1, C, ΣH·W, 1)
    (N·heads, T, D)    (heads, ΣT, D)
    (N, C)             (N, C)           without a padded dimension, each sample is one row
    (T,)               (ΣT,)            `arange(T)` has no batch dimension, but differs by sample
    ()                 (N,)             nor has `x.max()`, whose data gets a leading dimension

So a call that keeps positions apart is the same call on the data, and gives it the strides that
a sample would get alone. A reshape can merge dimensions, so each is a product of *factors*,
outermost first: numbers, the batch, and padded axes. One that is just a number is *ordinary*.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias


class Axis:
    """A padded factor. `index` is its index in `Batch.sizes`, whose last axis varies fastest."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return "N" if self is BATCH else f"T{self.index}"


BATCH = Axis(-1)
axis = functools.cache(Axis)

# In a layout a padded factor is an `Axis`. Rules hold a `Var` in its place, and executors a `Size`.
Dim: TypeAlias = tuple[Any, ...]


def is_ordinary(dim: Dim) -> bool:
    return len(dim) == 1 and type(dim[0]) is int


def has_batch_axis(dim: Dim) -> bool:
    return any(factor is BATCH for factor in dim)


def padded_factors(dims: Iterable[Dim]) -> list[Any]:
    return [f for dim in dims for f in dim if type(f) is not int and f is not BATCH]


def constant_of(dim: Dim) -> int:
    return math.prod([factor for factor in dim if type(factor) is int])


def coalesced(factors: Iterable[object]) -> Dim:
    """A dimension in the fewest factors."""
    dim: list[Any] = []
    for factor in factors:
        if type(factor) is int and dim and type(dim[-1]) is int:
            dim[-1] *= factor
        elif type(factor) is not int or factor != 1:
            dim.append(factor)
    return tuple(dim) or (1,)


class Layout:
    """Frozen, and hashed by identity: get one from `layout_of`.

    Attributes:
        dims: The factors of each dimension.
        axes: The number of padded axes.
        batch_dim: The dimension that holds the batch, if any.
        is_stacked: Whether the data has a leading dimension for the samples, as that of `x.max()`.
        factors: The factors of the data's dimensions, in one list.
        lead: The index in `factors` of the one that holds the rows.
        lead_dim: The dimension of the data that holds them.
        width: The number of values in a row.
        is_merged: Whether a dimension has several factors.
        data_is_stock: Whether the data is just what torch would compute on the batch without its
            padding, as for (N, C) and (N·T, C).
    """

    def __init__(self, dims: tuple[Dim, ...]) -> None:
        self.dims = dims
        self.axes = len(padded_factors(dims))
        self.batch_dim = next((d for d, dim in enumerate(dims) if has_batch_axis(dim)), None)
        self.is_stacked = self.batch_dim is None and not self.axes
        self._stored = ((BATCH,), *dims) if self.is_stacked else dims
        self.factors = [factor for dim in self._stored for factor in dim]
        first = axis(0) if self.axes else BATCH
        self.lead = self.factors.index(first)
        self.lead_dim = next(d for d, dim in enumerate(self._stored) if first in dim)
        self.is_merged = len(self.factors) > len(self._stored)
        self.data_is_stock = self.batch_dim is not None and holds_all_rows(
            dims[self.batch_dim], self.axes
        )
        self.width = constant_of(tuple(self.factors))

    def shape(self, rows: int) -> list[int]:
        """The shape of the data."""
        shape = list(map(constant_of, self._stored))
        shape[self.lead_dim] *= rows
        return shape

    def factor_shape(self, rows: int) -> list[int]:
        """The shape of the data, with a dimension for each factor."""
        shape = [factor if type(factor) is int else 1 for factor in self.factors]
        shape[self.lead] = rows
        return shape

    def __repr__(self) -> str:
        return f"({', '.join('·'.join(map(str, dim)) for dim in self.dims)})"


def holds_all_rows(dim: Dim, axes: int) -> bool:
    """Whether `dim` holds all rows, as N·T does: the batch, and then each padded axis in order."""
    if not has_batch_axis(dim):
        return False
    start = dim.index(BATCH) + 1
    return dim[start : start + axes] == tuple(map(axis, range(axes)))


layout_of = functools.lru_cache(maxsize=4096)(Layout)


def numbered(dims: Sequence[Dim], order: Sequence[int] | None = None) -> Layout:
    """The layout of `dims`, whose k-th padded factor from the left is axis `order[k]`."""
    indices = iter(order or range(sum(map(len, dims))))
    return layout_of(
        tuple(
            coalesced(f if type(f) is int or f is BATCH else axis(next(indices)) for f in dim)
            for dim in dims
        )
    )
