"""Bring an operand to the rows of the others: a plain tensor, or one that lacks some axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from isonorm._core.values import known_true

from ..batch import Batch
from ..errors import PaddingError, refuse
from ..layout import BATCH, Axis, Dim, Layout, axis, holds_all_rows, is_ordinary
from ..packing import gathered
from ..tensor import PaddedTensor, described, dims_of, from_data
from ..views import stored


def _extents(size: int, dim: Dim, layout: Layout, batch: Batch) -> list[int] | None:
    """The sizes of the factors of `dim`, in an ordinary dimension that lines up with it.

    That dimension has the padded size. Or it has no padding, because the samples are equally long,
    or because it holds the rows of all samples. None if `size` fits none of these.
    """
    samples = batch.block_of_plain().samples
    readings = [(*batch.padded, samples)]
    if batch.is_uniform:
        readings.append((*[size.each[0] for size in batch.sizes], samples))
    if layout.axes and holds_all_rows(dim, layout.axes):
        readings.append((*[1] * layout.axes, batch.total))
    for sizes in readings:
        extents = [f if type(f) is int else sizes[f.index] for f in dim]
        if known_true(math.prod(extents) == size):
            return extents
    return None


def _is_one(size: int) -> bool:
    return type(size) is int and size == 1  # without asking about a symbolic size


def lined_up(
    x: Tensor,
    layout: Layout,
    batch: Batch,
    axes: Sequence[int] = (),
    rows_inner: bool | None = None,
) -> Tensor | None:
    """The data of `x` in `layout`, or None if its sizes do not fit.

    `x` has at most that rank, and its k-th axis is axis `axes[k]` there. Where `x` has size 1 it
    is repeated, and where it has an ordinary dimension it is cut, position by position.
    `rows_inner` says whether repeated rows should have a stride of 1.
    """
    data, source = stored(x), x if type(x) is PaddedTensor else None
    dims = tuple((size,) for size in x.shape) if source is None else source._layout.dims
    dims = ((1,),) * (len(layout.dims) - len(dims)) + dims
    # The data gets a dimension for each factor of the layout, after one for stacked samples.
    shape = [1]
    cut: dict[int, int] = {}  # for each dimension of `shape` that is cut, its axis
    for dim, wanted in zip(dims, layout.dims, strict=True):
        if Axis in map(type, dim):
            shape += [factor if type(factor) is int else 1 for factor in dim]
        elif is_ordinary(wanted) or _is_one(dim[0]):
            shape += [dim[0], *[1] * (len(wanted) - 1)]
        elif (extents := _extents(dim[0], wanted, layout, batch)) is not None:
            cut |= {len(shape) + i: f.index for i, f in enumerate(wanted) if type(f) is not int}
            shape += extents
        else:
            return None

    device, lead = data.device, layout.lead + (not layout.is_stacked)
    if _is_packed_already(shape, cut, layout, batch):
        (at,) = [d for d, k in cut.items() if k == BATCH.index]
        data = data.reshape(shape).transpose(at, lead).squeeze(0)
        return data.expand(layout.factor_shape(batch.total)).reshape(layout.shape(batch.total))
    indices = {d: _positions(batch, k, shape[d], device) for d, k in cut.items()}
    if source is None:
        data = data.reshape(shape)
    else:
        old_layout, old_batch = source._layout, source._batch
        first = axis(axes[0]) if old_layout.axes else BATCH
        at = 0 if old_layout.is_stacked else layout.factors.index(first) + (not layout.is_stacked)
        shape[at] = old_batch.total
        data = data.reshape(shape)
        if cut or list(axes) != list(range(layout.axes)):
            rows = lambda: old_batch.row_at([batch.positions()[k] for k in (*axes, -1)])  # noqa: E731
            indices[at] = batch.index((old_batch.identity, *axes), device, rows)
        else:  # it has the same rows
            data = data.transpose(at, lead)
    if indices:
        found = gathered(data, indices, lead, None if lead in indices else rows_inner)
        if source is not None or BATCH.index in cut.values() or batch.count == 1 < x.dim():
            found = _in_either_order(found, data, indices, lead, cut, batch)
        data = found
    data = data if layout.is_stacked else data.squeeze(0)
    return data.expand(layout.factor_shape(batch.total)).reshape(layout.shape(batch.total))


def _positions(batch: Batch, k: int, extent: int, device: torch.device) -> Tensor:
    """For each row, its index along axis `k` of a plain tensor that has `extent` there."""
    if batch.is_plain and (k < 0 or extent == batch.padded[k]):
        return batch.index(("given", k), device, lambda: batch.given_positions(k))
    return batch.index(k, device, lambda: batch.positions()[k])


def _is_packed_already(shape: list[int], cut: dict[int, int], layout: Layout, batch: Batch) -> bool:
    """Whether `_extents` has found all rows in one dimension."""
    if not layout.axes or len(cut) <= layout.axes:
        return False
    return all(
        known_true(shape[d] == (batch.total if k == BATCH.index else 1)) for d, k in cut.items()
    )


def _in_either_order(
    rows: Tensor,
    x: Tensor,
    indices: dict[int, Tensor],
    lead: int,
    cut: dict[int, int],
    batch: Batch,
) -> Tensor:
    """Check the `rows` that were cut from `x`, if `as_padded` has moved positions to the front.

    `x` may then be in the old order or the new. So it lines up only if that makes no difference, or
    if it is the mask in one of the two orders.
    """
    for d, k in cut.items():
        places = batch.sizes[k].places if k >= 0 else None
        if places is None or places.is_plain or x.stride(d) == 0:
            continue
        if batch.is_traced:
            refuse("a plain tensor must line up with positions that as_padded has moved")
        if bool((x == x.narrow(d, 0, 1)).all()):
            continue
        readings = [rows]
        if x.shape[d] == places.width and places.lengths == batch.sizes[k].each:
            old = batch.given_positions(k).to(x.device)
            readings.append(gathered(x, indices | {d: old}, lead))
        if len(readings) == 2 and torch.equal(*readings):
            continue
        masks = [y for y in readings if _is_mask(x, y, len(cut) == 1)]
        if len(masks) == 2 and x.dtype != torch.bool:  # only a bool mask may mark the padding
            masks = [y for y in masks if bool(y.all())]
        if len(masks) != 1:
            raise PaddingError(
                "a plain tensor must line up with a batch whose valid positions as_padded has "
                "moved to the front. Pass that tensor through as_padded too, with the same mask.",
            )
        rows = masks[0]
    return rows


def _is_mask(x: Tensor, rows: Tensor, has_lengths: bool) -> bool:
    """Whether `x` has one of 0 and 1 in all `rows`, and the other everywhere else."""
    value = rows.flatten()[0]
    is_binary = bool(((x == 0) | (x == 1)).all()) and bool((rows == value).all())
    return is_binary and (has_lengths or int((x == value).sum()) == rows.numel())


def like(x: Tensor, dims: Sequence[Dim], samples: Batch) -> PaddedTensor | None:
    """`x`, repeated or cut to `dims`, which hold `Size`s. None if it does not fit."""
    layout, batch = described(dims, samples)
    axes: dict[int, int] = {}
    if type(x) is PaddedTensor:
        ones: list[Dim] = [(1,)] * (len(dims) - x.dim())
        old = zip([*ones, *dims_of(x)], [*ones, *x._layout.dims], strict=True)
        for (dim, factors), wanted, targets in zip(old, dims, layout.dims, strict=True):
            if not is_ordinary(dim):
                if not same_dim(dim, wanted):
                    return None
                pairs = zip(factors, targets, strict=True)
                axes |= {f.index: g.index for f, g in pairs if type(f) is Axis and f is not BATCH}
    data = lined_up(x, layout, batch, [axes[k] for k in sorted(axes)])
    return None if data is None else from_data(data, layout, batch)


def as_data_of(x: Tensor, batch: PaddedTensor) -> Tensor | None:
    """`x`, which has the shape of `batch`, packed as that is. None if it does not fit."""
    if type(x) is PaddedTensor and x._layout is batch._layout:
        return stored(x) if x._batch.identity == batch._batch.identity else None
    if type(x) is PaddedTensor:
        return stored(torch.zeros_like(batch, dtype=x.dtype).copy_(x))
    return lined_up(x, batch._layout, batch._batch) if x.dim() == batch.dim() else None


def same_dim(a: Dim, b: Dim) -> bool:
    return [getattr(f, "each", f) for f in a] == [getattr(f, "each", f) for f in b]
