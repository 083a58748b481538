"""Run a call as torch would, on batches that have no padding to leave out."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from isonorm._internals.tensors import PLAIN, is_alias

from ..calls import Arguments, Function, Keywords, name_of, replaced, values_in, written_by
from ..errors import UNPAD, refuse
from ..layout import BATCH, Dim, coalesced
from ..packing import packed, unpacked
from ..size import Size
from ..tensor import PaddedTensor, batch_in, data_of, described, dims_of, for_caller, from_data

MIXES_POSITIONS = "it combines samples of different sizes, position by position"
_RULE = f"{UNPAD[:-1]}, or give it a rule with isonorm.register_rule."


def is_stock(values: Sequence[object]) -> bool:
    """Whether `stock_form` can give each value as a plain tensor or number, without padding."""

    def has_form(x: object) -> bool:
        if type(x) is Size:
            return x.includes_batch or x.is_uniform
        if type(x) is not PaddedTensor:
            return True
        layout, batch = x._layout, x._batch
        if layout.batch_dim is None:
            return batch.count == 1 and (not layout.axes or batch.is_uniform)
        return not layout.axes or layout.data_is_stock or batch.is_uniform

    return all(map(has_form, values))


def stock_form(x: object) -> Any:
    """What stock torch would have in the place of `x`."""
    if type(x) is not PaddedTensor:
        return x.value() if type(x) is Size else x
    if x._layout.data_is_stock:
        return data_of(x)
    return unpacked(data_of(x), x._layout, x._batch, x._batch.one_block())[0]


def as_stock(
    function: Function,
    args: Arguments,
    kwargs: Keywords,
    keeps_rows: bool = True,
    moved_batch: Callable[[int, Tensor], int | None] = lambda index, result: None,
) -> Any:
    """Call `function` once, on values for which `is_stock` holds.

    With `keeps_rows`, a result that still has the size of the batch where an operand has its batch
    is taken for a batch. Any other result is plain, unless `moved_batch` finds its batch dimension.
    """
    tensors = [x for x in values_in(args, [*kwargs.values()]) if type(x) is PaddedTensor]
    plain = {id(x): stock_form(x) for x in tensors}
    stock_args, stock_kwargs = replaced(lambda x: plain.get(id(x), stock_form(x)), args, kwargs)
    results = function(*stock_args, **stock_kwargs)
    for x in written_by(function, args, kwargs):
        if type(x) is PaddedTensor and not is_alias(plain[id(x)], x._data):
            x._data.copy_(packed([plain[id(x)]], x._layout, x._batch, x._batch.one_block()))

    def as_batch(index: int, result: Tensor) -> Tensor:
        for x in tensors:
            if result is plain[id(x)]:
                return x
        if type(result) not in PLAIN or result.is_nested or result.is_sparse:
            return result
        moved = moved_batch(index, result)
        for x in tensors if keeps_rows else ():
            d = None if x._layout.axes else x._layout.batch_dim
            if d is not None and moved in (None, d) and has_rows_of(x, result):
                return _as_batch(result, d, x._layout.dims[d], x)
        if moved is not None:
            x = tensors[0]
            dim = coalesced((BATCH, result.shape[moved] // x._batch.count))
            return _as_batch(result, moved, dim, x)
        return functools.reduce(for_caller, tensors, result)

    is_many = isinstance(results, tuple | list) and not hasattr(results, "_make")
    if is_many:
        return type(results)([as_batch(i, result) for i, result in enumerate(results)])
    return as_batch(0, results)


def has_rows_of(x: PaddedTensor, result: Tensor) -> bool:
    """Whether `result` has the size of the batch dimension of `x`, in the same place."""
    d = x._layout.batch_dim
    is_alike = d == 0 or result.dim() == x.dim()
    return d is not None and is_alike and result.shape[d : d + 1] == x._data.shape[d : d + 1]


def _as_batch(result: Tensor, d: int, dim: Dim, source: PaddedTensor) -> PaddedTensor:
    dims = dims_of(result)
    dims[d] = dim
    batch = from_data(result, *described(dims, source._batch))
    batch._link = source._link if is_alias(result, source._data) else None
    return batch


def as_stock_or_refused(function: Function, args: Arguments, kwargs: Keywords, why: str) -> Any:
    """For a call that combines the samples, which it can do only if they have no padding."""
    values, name = values_in(args, [*kwargs.values()]), name_of(function)
    if batch_in(values).alone:
        refuse(f"it calls {name}, which must see the whole batch")
    if not is_stock(values):
        refuse(f"cannot follow the padding through {name}: {why}", _RULE)
    return as_stock(function, args, kwargs, keeps_rows=False)
