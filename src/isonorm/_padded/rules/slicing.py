"""A number or a slice along one dimension, which may be padded or be given in sizes."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from isonorm._internals.tensors import is_alias

from ..batch import Batch
from ..context import current
from ..errors import refuse
from ..executors.lining_up import like
from ..executors.loop import per_sample
from ..executors.moves import select_positions
from ..executors.stock import as_stock, as_stock_or_refused, is_stock
from ..expression import least, most
from ..layout import BATCH, has_batch_axis, is_ordinary
from ..places import Places
from ..size import Size, computed, holds
from ..tensor import PaddedTensor, dims_of
from ..views import linked
from .common import picked_samples

ALL = slice(None)


def parts_of(items: Sequence[object]) -> list[object]:
    """The items of an index, with the three numbers of each slice in its place."""
    return [n for x in items for n in ((x.start, x.stop, x.step) if type(x) is slice else (x,))]


def is_tracked(values: Sequence[object]) -> bool:
    """Whether any of them differs by sample."""
    return any(type(x) is PaddedTensor or type(x) is Size for x in values)


def _bound(n: int, length: int) -> int:
    """Where a slice's bound lies in a dimension of this length."""
    if type(n) is int and n >= 0:
        return least(n, length)
    return least(most(from_the_start(n, length), 0), length)


def from_the_start(n: Any, length: int) -> Any:
    """A position that may count from the end."""
    if isinstance(n, Tensor):
        return n + length * (n < 0)
    return n + length if n < 0 else n


def sliced(x: Any, d: int, item: Any, samples: Batch) -> Tensor:
    """`x` with a number or a slice along dimension `d`."""
    dim, index = dims_of(x)[d], (*[ALL] * d, item)
    if type(x) is not PaddedTensor and (own := _padded_like_input(x, d, item, samples)) is not None:
        return sliced(own, d, item, samples)
    if not is_tracked(parts_of([item])):
        if is_ordinary(dim):
            return x[index]
        if has_batch_axis(dim):
            return _some_samples(x, d, item)
    is_slice = type(item) is slice
    step = item.step if is_slice and item.step is not None else 1
    at = x._layout.batch_dim if type(x) is PaddedTensor else None
    if has_batch_axis(dim):
        if dim == (BATCH,) and samples.count > 1:
            refuse("it indexes the batch dimension with a size of each sample's")
        return per_sample(Tensor.__getitem__, (x, index), {}, at if is_slice else None)
    at = at if at is None or is_slice or at < d else at - 1
    if len(dim) > 1 or type(step) is not int or step < 1 or float in map(_kind, parts_of([item])):
        return per_sample(Tensor.__getitem__, (x, index), {}, at)
    (length,) = dim
    is_traced_table = samples.is_traced and type(length) is int
    if is_slice and is_traced_table and step == 1 and _is_inside(item, length):
        start, size = 0 if item.start is None else item.start, item.stop
        size = size if type(start) is int and start == 0 else size - start
    elif is_slice:
        start = 0 if item.start is None else computed(_bound, item.start, length)
        stop = length if item.stop is None else computed(_bound, item.stop, length)
        size = computed(lambda a, b: (most(b - a, 0) + step - 1) // step, start, stop)
        size = _simplest(size, length, item.stop)
        if type(size) is type(length) is Size and size.places is not None and step == 1:
            size.places.record_slice(size, length, start)
    else:
        start, size = computed(from_the_start, item, length), 1
        if not holds(lambda n, length: (n >= 0) & (n < length), start, length):
            return per_sample(Tensor.__getitem__, (x, index), {}, at)  # for torch's own error

    is_simple = type(x) is PaddedTensor and x._layout.axes == 1 and not x._layout.is_merged
    gap = _has_gap(size, length, step) if is_simple else None
    has_gap = is_simple and gap is not False and not samples.is_traced

    def source(at: Tensor, own: Callable[[int | Size], Tensor | int]) -> Tensor:
        return own(start) + at * step

    def view(y: Tensor) -> PaddedTensor:
        return select_positions(y, d, size, source, [start, step], samples, has_gap=has_gap)

    result = view(x)
    # A sample that keeps one position has no gap to close, so `reshape` would not copy it.
    has_strides = gap is not None and (
        1 not in size.each if type(size) is Size else result._data.is_contiguous()
    )
    linked(result, x, view, has_strides)
    return result if is_slice else result.squeeze(d)


def _padded_like_input(x: Tensor, d: int, item: object, samples: Batch) -> PaddedTensor | None:
    """A plain tensor as a batch, if it is padded as the caller's input is, and not on the right.

    `labels[:, :T]` then starts where the caller's samples do, whereas `table[:, :T]` starts at 0.
    """
    places = next((n.places for n in parts_of([item]) if type(n) is Size and n.places), None)
    if places is None or not places.is_plain or d == 0:
        return None
    if not _has_width(x.shape[d], places) or places.is_front:
        return None
    size = Size(places.lengths, places.width, places=places)
    rows = samples.resized([size]).as_given().samples
    is_callers = rows > 1 and x.stride(0) > 0
    if current.run is not None:
        is_callers |= any(is_alias(x, y) for y in current.run.plain_arguments)
    if not (len(x) == rows and is_callers):
        return None
    return like(x, [(BATCH,), *dims_of(x)[1:d], (size,), *dims_of(x)[d + 1 :]], samples)


def _has_width(size: int, places: Places) -> bool:
    """A table that a graph does not take as an argument has a fixed size."""
    return (type(size) is int) == (type(places.width) is int) and size == places.width


def _has_gap(size: Any, length: int | Size, step: int) -> bool | None:
    """Whether a slice leaves out some positions. None if its strides depend on the sample."""
    if type(length) is not Size or length.is_traced or step > 1:
        return None
    sizes = size.each if type(size) is Size else (size,) * len(length.each)
    gaps = set(map(operator.lt, sizes, length.each))
    return gaps.pop() if len(gaps) == 1 else None


def _is_inside(item: slice, length: int) -> bool:
    """A graph asserts what holds for the example, and `table[:T]` then has just the size T."""
    start = 0 if item.start is None else item.start
    return item.stop is not None and 0 <= start <= item.stop <= length


def _kind(n: object) -> type:
    return n.kind if type(n) is Size else type(n)


def _simplest(size: int | Size, *others: object) -> int | Size:
    """One of the `others` that equals `size`, or 1 if the slice is one position of every sample."""
    if type(size) is not Size:
        return size
    sizes = [x for x in others if type(x) is Size]
    is_one = size.constant == 1 and (size.is_traced or size.padded == 1)
    if is_one and not any(x.each == size.each for x in sizes):
        return 1
    return next((x for x in sizes if not x.is_traced and _is_same(x, size)), size)


def _is_same(a: Size, b: Size) -> bool:
    return a.each == b.each and (
        a.padded == b.padded or not (a.has_extra_padding or b.has_extra_padding)
    )


def _some_samples(x: PaddedTensor, d: int, item: int | slice) -> Tensor:
    index = (*[ALL] * d, item)
    if x._layout.axes and x._layout.dims[d] == (BATCH,):
        return picked_samples(Tensor.__getitem__, x, index)
    if is_stock([x]):
        return as_stock(Tensor.__getitem__, (x, index), {}, keeps_rows=False)
    why = "it picks positions from a dimension in which the samples are merged"
    return as_stock_or_refused(Tensor.__getitem__, (x, index), {}, why)
