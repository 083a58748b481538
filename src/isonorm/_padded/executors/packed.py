"""Run an `Aligned` or a `Regrouped` description as one call on the packed data."""

from typing import Any

from torch import Tensor

from isonorm._internals.tensors import is_alias

from ..batch import Batch
from ..calls import Arguments, Function, Keywords, Values, with_values
from ..layout import Layout, numbered, padded_factors
from ..plans import Regrouped, Step
from ..tensor import PaddedTensor, from_data
from ..views import has_true_strides, linked, undecided
from .alignment import Alignment, CallAxis, Locations, ResultLayout, as_loop
from .blocks import on_parts


def on_packed_data(
    alignment: Alignment, locations: Locations | None, keeps_rows: bool
) -> Step | None:
    """One call, once all operands have the same rows. None if one of them cannot be given those.

    Without `keeps_rows`, the results are plain.
    """
    target, axes = alignment.target, _row_axes(alignment)
    is_stacked = not axes and not alignment.batch_labels
    if is_stacked and not alignment.add_batch_dim():
        return None
    row_labels = [label for label, _ in axes] or alignment.batch_labels[:1]
    leading = alignment.leading or ()

    ready: list[int] = []  # the slots of the batches that have the rows already
    converters = []
    for x, labels in alignment.operands:
        is_cut = alignment.is_cut(x, labels)
        if x.layout is None:
            if x is target and (axes or is_stacked or not is_cut):
                return None
            if not is_cut or (not axes and not is_stacked):  # it broadcasts, or has N rows
                continue
        elif alignment.axes_of(x, labels) == axes and not (
            x.layout.is_stacked or (axes and is_cut)
        ):
            ready.append(x.slot)
            continue
        if not {*row_labels} <= {*labels, *leading}:
            return None
        # A write must reach the target's own data, so converting it may only take a view.
        if x is target and not (is_stacked and x.rank == len(leading) - 1):
            return None
        converters.append(alignment.converter(x, labels, row_labels, axes))

    expected = [
        alignment.result_layout(labels, axes)
        if labels is not None and keeps_rows and (is_stacked or row_labels[0] in labels)
        else None
        for labels in alignment.results
    ]
    as_batches = _ResultWrapper(alignment, expected, is_stacked)
    call = alignment.description.call
    if not converters and locations is not None:
        direct = _without_converters({locations[slot]: slot for slot in ready}, call, as_batches)
        is_activation = alignment.description.is_activation and locations == {0: 0}
        return on_parts(direct) if is_activation else direct
    loop = as_loop(alignment)

    def step(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> object:
        data, rows_inner = list(values), False
        for slot in ready:
            data[slot] = values[slot]._data
        if ready and converters:
            rows_inner = data[ready[0]].stride(values[ready[0]]._layout.lead_dim) == 1
        for convert in converters:
            x = convert(values, rows_inner is True)  # in a graph it may be a SymBool
            if x is None:
                return loop(function, args, kwargs, values)
            data[convert.slot] = x._data
        args, kwargs = with_values(args, kwargs, data)
        result = function(*args, **kwargs) if call is None else call(function, *args, **kwargs)
        return as_batches(result, values)

    return step


def _row_axes(alignment: Alignment) -> list[CallAxis]:
    """The call's padded axes, in the order of the rows: an operand's if one has them all."""
    batches = [(x, labels) for x, labels in alignment.operands if x.layout is not None]
    first = min(batches, key=lambda x: (x[0] is not alignment.target, -len(alignment.axes_of(*x))))
    axes = alignment.axes_of(*first)
    if len(axes) >= len(alignment.axes(alignment.varying)):
        return axes
    return alignment.axes(dict.fromkeys([*(alignment.results[0] or ()), *alignment.varying]))


def _without_converters(
    slots: dict[int | str, int], call: Function | None, as_batches: "_ResultWrapper"
) -> Step:
    """The usual call, as of `F.linear`. `slots` has each batch's, by its position or keyword."""
    positional = [(at, slot) for at, slot in slots.items() if type(at) is int]
    named = [(name, slot) for name, slot in slots.items() if type(name) is str]
    # `layouts` is empty until the first call has shown the result's.
    layouts, first = as_batches.layouts, next(iter(slots.values()))

    def step(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> object:
        args = list(args)
        for at, slot in positional:
            args[at] = values[slot]._data
        if named:
            kwargs = {**kwargs, **{name: values[slot]._data for name, slot in named}}
        result = function(*args, **kwargs) if call is None else call(function, *args, **kwargs)
        source = values[first]
        if not layouts or type(result) is not Tensor or source._link is not None:
            return as_batches(result, values)
        if result is source._data and layouts[0] is source._layout:
            return source
        return from_data(result, layouts[0], source._batch)

    return step


class _ResultWrapper:
    """Makes batches of the results of a call on packed data. The first call shows their layouts."""

    def __init__(
        self, alignment: Alignment, expected: list[ResultLayout | None], is_stacked: bool
    ) -> None:
        self.expected, self.is_stacked = expected, is_stacked  # None for a plain result
        self.may_copy, self.first = alignment.description.may_copy, alignment.operands[0][0].slot
        self.target = None if alignment.target is None else alignment.target.slot
        self.layouts: dict[int, Layout] = {}

    def __call__(self, result: object, values: Values, i: int = 0) -> object:
        if not isinstance(result, Tensor):
            if self.expected == [None] or not isinstance(result, tuple | list):
                return result
            return type(result)([self(x, values, i) for i, x in enumerate(result)])
        if self.target is not None:
            return values[self.target]
        expected = self.expected[i if len(self.expected) > 1 else 0]
        if expected is None:
            return result
        layout = self.layouts.get(i)
        if layout is None:
            layout = expected.with_shape(result.shape[self.is_stacked :])
            batch = expected.batch(values)
            if not batch.is_traced and list(result.shape) != layout.shape(batch.total):
                return result  # a batch of one has been broadcast to another size
            self.layouts[i] = layout
        source = values[self.first]
        if type(source) is not PaddedTensor:
            return from_data(result, layout, expected.batch(values))
        if self.may_copy and not has_true_strides(source):
            return undecided(from_data(result, layout, source._batch), source)
        if result is source._data and layout is source._layout:
            return source
        x = from_data(result, layout, expected.batch(values))
        if source._link is not None and is_alias(result, source._data):
            x._link = source._link
        return x


def as_reshape(description: Regrouped) -> Step:
    slot, is_view = description.source.slot, description.is_view
    layout = numbered(description.dims, [size.axis for size in padded_factors(description.dims)])
    shape, lead = layout.shape(1), layout.lead_dim
    before, width, after = shape[:lead], shape[lead], shape[lead + 1 :]

    def step(
        function: Function, args: Arguments, kwargs: Keywords, values: list[Any]
    ) -> PaddedTensor:
        x = values[slot]
        data, batch = x._data, x._batch
        result = from_data(data.reshape(*before, width * batch.total, *after), layout, batch)
        if x._link is None and data.is_contiguous():
            return result
        is_copy = not is_alias(result._data, data)
        if not is_view and (not has_true_strides(x) or (is_copy and _has_single_row(batch))):
            return undecided(result, x)
        if is_view or not is_copy:
            linked(result, x, lambda y: step(function, (), {}, [y] * (slot + 1)))
        return result

    return step


def _has_single_row(batch: Batch) -> bool:
    """Alone, such a sample needs no copy where the rows of the batch do."""
    return not batch.is_traced and batch.count > 1 and 1 in batch.rows
