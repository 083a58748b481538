"""Run an `Aligned` description as one call on the packed data."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from isonorm._internals.tensors import is_alias

from ..calls import Arguments, Function, Keywords, with_values
from ..layout import Layout, is_ordinary
from ..plans import Operand, Step
from ..tensor import PaddedTensor, from_parts, wrapped
from ..views import has_true_strides, undecided
from .planner import Form, Planner, as_loop


def on_packed_data(
    planner: Planner, places: Mapping[int, int | str] | None, keeps_rows: bool
) -> Step | None:
    """One call on the packed data, to whose rows every operand is brought first."""
    description, held = planner.description, planner.held
    tracked = [(x, labels) for x, labels in planner.operands if x.layout is not None]
    tracked.sort(key=lambda item: (item[0] is not planner.target, -len(planner.own_keys(*item))))
    keys = planner.own_keys(*tracked[0])
    if len(keys) < len(planner.keys(list(held))):
        keys = planner.keys([*dict.fromkeys([*(planner.results[0] or ()), *held])])
    is_stacked = not keys and not planner.batch_labels
    if is_stacked:
        if description.leading is None:
            return None
        planner.show_samples()
    lead, leading = keys[0][0] if keys else planner.batch_labels[0], planner.description.leading

    ready, converters = [], []
    for x, labels in planner.operands:
        pairs = [(label, dim) for label, dim in zip(labels, x.dims, strict=True) if label in held]
        cut = [label for label, dim in pairs if is_ordinary(dim) and dim != (1,)]
        if x.layout is None:
            if x is planner.target and (keys or is_stacked or not cut):
                return None
            if not cut or (not keys and not is_stacked):
                continue
        elif planner.own_keys(x, labels) == keys and not x.layout.is_stacked and not (keys and cut):
            ready.append(x.slot)
            continue
        if not {lead, *[label for label, _ in keys]} <= {*labels, *(leading or ())}:
            return None
        if x is planner.target and not (is_stacked and x.rank == len(leading or ()) - 1):
            return None
        converters.append(planner.converter(x, labels, [lead, *[a for a, _ in keys]], keys))

    forms = [
        planner.result_form(labels, keys)
        if labels is not None and keeps_rows and (is_stacked or lead in labels)
        else None
        for labels in planner.results
    ]
    finish = _Finisher(forms, description.may_copy, is_stacked, planner.target)
    call, fallback = description.call, as_loop(planner)
    first = planner.operands[0][0].slot if planner.operands[0][0].layout is not None else -1

    if not converters and places is not None:
        direct = _direct([(places[slot], slot) for slot in ready], call, finish, first)
        return _on_parts(direct) if description.is_activation and places == {0: 0} else direct

    def step(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> Any:
        data, inner = list(values), None
        for slot in ready:
            data[slot] = values[slot]._data
        if ready and converters:
            inner = data[ready[0]].stride(values[ready[0]]._layout.lead_dim) == 1
        for convert in converters:
            x = convert(values, inner is True)
            if x is None:
                return fallback(function, args, kwargs, values)
            data[convert.place] = x._data
        args, kwargs = with_values(args, kwargs, data)
        result = function(*args, **kwargs) if call is None else call(function, *args, **kwargs)
        return finish(result, values, first)

    return step


def _direct(
    places: list[tuple[Any, int]], call: Function | None, finish: "_Finisher", first: int
) -> Step:
    """The usual call, in which every operand has the same rows already."""
    positional = [(place, slot) for place, slot in places if type(place) is int]
    named = [(place, slot) for place, slot in places if type(place) is str]
    layouts, slot_of_rows = finish.layouts, places[0][1] if first < 0 else first

    def step(function: Function, args: Any, kwargs: Any, values: list[Any]) -> Any:
        args = list(args)
        for place, slot in positional:
            args[place] = values[slot]._data
        if named:
            kwargs = kwargs | {name: values[slot]._data for name, slot in named}
        result = function(*args, **kwargs) if call is None else call(function, *args, **kwargs)
        source = values[slot_of_rows]
        if not layouts or type(result) is not Tensor or source._link is not None:
            return finish(result, values, first)
        if result is source._data and layouts[0] is source._layout:
            return source
        return wrapped(result, layouts[0], source._batch)

    return step


def _on_parts(step: Step) -> Step:
    """See Note [Deferred packing]."""

    def run(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> Any:
        x = args[0]
        if x._parts is None:
            return step(function, args, kwargs, values)
        parts, blocks = x._parts
        results = [function(part, *args[1:], **kwargs) for part in parts]
        return from_parts(results, x._layout, x._batch, blocks)

    return run


class _Finisher:
    """Wraps the results of a call on packed data. It learns their layouts from the first."""

    def __init__(
        self, forms: list[Form | None], may_copy: bool, is_stacked: bool, target: Operand | None
    ) -> None:
        self.forms, self.may_copy, self.is_stacked = forms, may_copy, is_stacked
        self.target = None if target is None else target.slot
        self.layouts: dict[int, Layout] = {}

    def __call__(self, result: Any, values: list[Any], first: int, i: int = 0) -> Any:
        if not isinstance(result, Tensor):
            if self.forms == [None] or not isinstance(result, tuple | list):
                return result
            return type(result)([self(x, values, first, i) for i, x in enumerate(result)])
        if self.target is not None:
            return values[self.target]
        form = self.forms[i if len(self.forms) > 1 else 0]
        if form is None:
            return result
        layout = self.layouts.get(i)
        if layout is None:
            layout, batch = form.layout(result.shape[self.is_stacked :]), form.batch(values)
            if not batch.is_traced and list(result.shape) != layout.shape(batch.total):
                return result  # a batch of one has been broadcast to another size
            self.layouts[i] = layout
        if first < 0 or type(values[first]) is not PaddedTensor:
            return wrapped(result, layout, form.batch(values))
        source = values[first]
        if self.may_copy and not has_true_strides(source):
            return undecided(wrapped(result, layout, source._batch), source)
        if result is source._data and layout is source._layout:
            return source
        x = wrapped(result, layout, form.batch(values))
        if source._link is not None and is_alias(result, source._data):
            x._link = source._link
        return x
