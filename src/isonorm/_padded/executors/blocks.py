"""Run an `Aligned` description with one call for each block of samples, which is padded for it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from isonorm._internals.compiler import example_size
from isonorm._internals.tensors import is_alias

from ..batch import Batch, Block, Span
from ..calls import Arguments, Function, Keywords, with_values
from ..context import current
from ..expression import Formula, least
from ..layout import Layout, layout_of, padded_factors
from ..packing import packed
from ..plans import Aligned, Group, Step
from ..size import Size, computed, holds
from ..tensor import PaddedTensor, as_parts, from_parts, wrapped
from . import costs
from .costs import Costs, spans_of
from .planner import Converter, Form, Planner, as_loop

_WORTH = 30  # eager calls, whose cost a call's work must exceed for its padding to matter


def in_blocks(planner: Planner, places: Mapping[int, int | str] | None) -> Step | None:
    """A call for each block of samples, which is padded with the description's `fill`."""
    description, loop = planner.description, as_loop(planner)
    is_revealed = not planner.batch_labels
    if (
        description.fill is None
        or planner.target is not None
        or not planner.keys(list(planner.held))
    ):
        return None
    if is_revealed:
        if description.leading is None:
            return None
        planner.show_samples()
    (label,), leading = planner.batch_labels, planner.description.leading or ()
    converters, fills = [], []
    for x, labels in planner.operands:
        if planner.converter(x, labels, ()).layout is not None:
            if label not in (*labels, *leading):
                return None
            converters.append(planner.converter(x, labels, [label]))
            fills.append(description.fills.get(x, description.fill))
    forms = [planner.result_form([label] * is_revealed + list(x)) for x in planner.results]
    if any(len(planner.held[label]) > 1 for label in description.resize if label in planner.held):
        return None
    volume = planner.batch_finder(padded_factors(planner.held.values()))
    return _Blocks(description, converters, fills, forms, volume, is_revealed, loop, places)


class _Cut(NamedTuple):
    """How a call is cut into blocks, for one set of lengths. The first operand's batch keeps it."""

    inputs: list[list[Block]]
    running: list[int]  # the blocks for which the function is called
    is_padded: list[bool]
    outputs: list[tuple[Batch | None, list[Block]]]  # None stands for the batch that keeps this


@dataclasses.dataclass(eq=False)
class _Blocks:
    description: Aligned
    converters: list[Converter]
    fills: list[float]
    forms: list[Form]
    volume: Callable[[list[Any]], Batch]
    is_revealed: bool
    loop: Step
    places: Mapping[int, int | str] | None
    layouts: dict[int, Layout] = dataclasses.field(default_factory=dict)

    def __call__(
        self, function: Function, args: Arguments, kwargs: Keywords, values: list[Any]
    ) -> Any:
        description = self.description
        if description.shortcut is not None:
            result = description.shortcut(function, *args, **kwargs)
            if result is not None:
                return result
        operands: list[Any] = [convert(values) for convert in self.converters]
        if not all([x is not None for x in operands]):  # noqa: C419
            return self.loop(function, args, kwargs, values)
        prices = costs.CPU if operands[0].device.type == "cpu" else costs.ACCELERATOR
        key = self, prices, *[x._batch.token for x in operands]
        cut = operands[0]._batch.table(key, lambda: self._cut(operands, values, prices))
        if cut is None:
            return self.loop(function, args, kwargs, values)
        parts = [
            as_parts(x, own, fill)
            for x, own, fill in zip(operands, cut.inputs, self.fills, strict=True)
        ]
        results = []
        for i in cut.running:
            own_args, own_kwargs = self._arguments(args, kwargs, values, [own[i] for own in parts])
            if cut.is_padded[i] and description.padded is not None:
                group = Group(self.slots, operands, [own[i] for own in cut.inputs])
                results.append(description.padded(group, function, *own_args, **own_kwargs))
            elif description.call is not None:
                results.append(description.call(function, *own_args, **own_kwargs))
            else:
                results.append(function(*own_args, **own_kwargs))
        first = operands[0]._batch
        if isinstance(results[0], Tensor):
            if len(results) > 1 and is_alias(results[0], parts[0][cut.running[0]]):
                results = [x.clone() for x in results]  # which a write to the operand would reach
            result = self._joined(results, 0, cut, first)
        else:
            columns = enumerate(zip(*results, strict=True))
            result = type(results[0])([self._joined(each, k, cut, first) for k, each in columns])
        operators = current.trace and current.trace.operators
        if operators and self._leaves_graph(values, prices):
            args, kwargs = self._arguments(args, kwargs, values, operands)
            return operators.in_blocks(function, args, kwargs, result)
        return result

    def _leaves_graph(self, values: list[Any], prices: Costs) -> bool:
        """Whether a compiled graph leaves the call to eager mode. Its example's size decides."""
        description, volume = self.description, self.volume(values)
        if self.is_revealed or description.once or Size in map(type, values):
            return False
        positions = math.prod(map(example_size, (volume.whole().samples, *volume.padded)))
        return (
            description.cannot_compile(values)
            or positions * description.work > _WORTH * prices.call
        )

    @functools.cached_property
    def slots(self) -> list[int]:
        return [convert.place for convert in self.converters]

    def _arguments(self, args: Any, kwargs: Any, values: list[Any], parts: list[Tensor]) -> Any:
        if self.places is None:
            data = dict(enumerate(values)) | dict(zip(self.slots, parts, strict=True))
            return with_values(args, kwargs, data.values())
        args, kwargs = list(args), dict(kwargs)
        for slot, part in zip(self.slots, parts, strict=True):
            place = self.places[slot]
            (args if type(place) is int else kwargs)[place] = part
        return args, kwargs

    def _joined(self, each: Sequence[Tensor], k: int, cut: _Cut, first: Batch) -> Tensor:
        which = k if len(self.forms) > 1 else 0
        if k not in self.layouts:
            self.layouts[k] = self.forms[which].layout(each[0].shape)
        (batch, own), layout = cut.outputs[which], self.layouts[k]
        if not self.is_revealed:
            return from_parts(each, layout, batch or first, own)
        rows = packed(each, layout, batch or first, own)
        rows = rows.squeeze(0) if layout.axes else rows
        return wrapped(rows, layout_of(layout.dims[1:]), batch or first)

    def _cut(self, operands: list[PaddedTensor], values: list[Any], prices: Costs) -> _Cut | None:
        """None if a sample is too short, for which the loop raises torch's own error."""
        description, first = self.description, operands[0]._batch
        spans: tuple[Span, ...] = ((0, first.count),)
        if not (description.once or first.is_traced):
            moved = [(x._batch, x._layout.width) for x in operands]
            spans = spans_of(
                self.volume(values), description.work, description.setup, moved, prices
            )
        fewest = int(description.padded is not None and not description.resize)
        inputs = [x._batch.blocks(spans, fewest) for x in operands]
        running = list(range(len(spans)))
        if description.resize and not first.is_traced:  # an empty sample stays empty
            running = [i for i in running if inputs[0][i].rows] or running[:1]
        outputs = []
        for form in self.forms:
            batch = _resized(form, form.batch(values), description.resize)
            if batch is None:
                return None
            own = batch.blocks(spans, fewest)
            outputs.append((None if batch is first else batch, [own[i] for i in running]))
        is_padded = [any(block.is_padded for block in each) for each in zip(*inputs, strict=True)]
        return _Cut(inputs, running, is_padded, outputs)


def _resized(form: Form, batch: Batch, resize: Mapping[Hashable, Formula]) -> Batch | None:
    sizes = list(batch.sizes)
    for k, (label, _) in enumerate(form.keys):
        if label in resize:
            sizes[k] = size = computed(resize[label], sizes[k])
            rows = Size(batch.rows, 1)
            if not holds(lambda n, rows: (n > 0) | (rows < 1), size, rows):
                return None
            size.each = computed(lambda n, rows: n * least(rows, 1), size, rows).each
    return batch.resized(sizes) if resize else batch
