"""Run a `Regrouped` description, as a reshape of the data."""

from typing import Any

from isonorm._internals.tensors import is_alias

from ..batch import Batch
from ..calls import Arguments, Function, Keywords
from ..layout import numbered, padded_factors
from ..plans import Regrouped, Step
from ..tensor import wrapped
from ..views import has_true_strides, linked, undecided


def _has_single_row(batch: Batch) -> bool:
    return not batch.is_traced and batch.count > 1 and 1 in batch.rows


def plan(description: Regrouped) -> Step:
    source, sizes = description.source, padded_factors(description.dims)
    layout, slot = numbered(description.dims, [size.axis for size in sizes]), source.slot
    is_view = description.is_view

    shape, lead = layout.shape(1), layout.lead_dim
    before, width, after = shape[:lead], shape[lead], shape[lead + 1 :]

    def step(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> Any:
        x = values[slot]
        data, batch = x._data, x._batch
        result = wrapped(data.reshape(*before, width * batch.total, *after), layout, batch)
        if x._link is None and data.is_contiguous():
            return result
        is_copy = not is_alias(result._data, data)
        # A sample that has only one row needs no copy where the rows of the batch do.
        if not is_view and (not has_true_strides(x) or (is_copy and _has_single_row(batch))):
            return undecided(result, x)
        if is_view or not is_copy:
            linked(result, x, lambda y: step(function, (), {}, [y] * (slot + 1)))
        return result

    return step
