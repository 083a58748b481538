"""Run an `Aligned` description with one call for each block of samples, which is padded for it.

A *part* is the padded tensor of one block.

Note [Deferred packing]
Large samples go through a convolution one by one, and most often through an activation and the
next convolution after it. Packing them in between would copy them twice, which takes a third as
long as the convolutions. So a result that needs no gradient keeps its `_parts` until something
reads `_data`.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from isonorm._internals.autograd import inside_function_forward
from isonorm._internals.compiler import example_size
from isonorm._internals.modes import is_watched
from isonorm._internals.tensors import is_alias, without_storage

from ..batch import Batch, Block, Span
from ..calls import Arguments, Function, Keywords, Values, with_values
from ..context import current
from ..expression import Formula, least
from ..layout import Layout, layout_of, padded_factors
from ..packing import packed, unpacked
from ..plans import PaddedBlock, Step
from ..size import Size, computed, holds
from ..tensor import PaddedTensor, from_data
from . import costs
from .alignment import Alignment, Locations, ResultLayout, as_loop
from .costs import Costs, spans_of

_EAGER_CALLS = 30  # a compiled call's padding matters if its work exceeds the cost of so many
_DEFERRED = 2**16  # values in a part, from which a copy costs more than a call


def in_blocks(alignment: Alignment, locations: Locations | None) -> Step | None:
    """None if no value in the padding makes a padded call right, or the call has no padded axis."""
    description, varying = alignment.description, alignment.varying
    if description.fill is None or alignment.target is not None or not alignment.axes(varying):
        return None
    adds_batch_dim = not alignment.batch_labels
    if adds_batch_dim and not alignment.add_batch_dim():
        return None
    for _, labels in alignment.differing_operands():
        if alignment.batch_labels[0] not in (*labels, *(alignment.leading or ())):
            return None
    if any(len(varying[label]) > 1 for label in description.resize if label in varying):
        return None
    return _InBlocks(alignment, description.fill, adds_batch_dim, locations)


class _Schedule(NamedTuple):
    """How a call is cut into blocks, for one set of lengths. The first operand's batch keeps it."""

    inputs: list[list[Block]]  # for each operand
    running: list[int]  # the blocks for which the function is called
    is_padded: list[bool]  # for each block
    outputs: list[tuple[Batch | None, list[Block]]]  # None stands for the batch that keeps this


class _InBlocks:
    def __init__(
        self, alignment: Alignment, fill: float, adds_batch_dim: bool, locations: Locations | None
    ) -> None:
        self.description, self.loop = alignment.description, as_loop(alignment)
        self.adds_batch_dim, self.locations = adds_batch_dim, locations
        operands, batch_labels = alignment.differing_operands(), alignment.batch_labels
        self.slots = [x.slot for x, _ in operands]
        self.converters = [alignment.converter(x, labels, batch_labels) for x, labels in operands]
        self.fills = [self.description.fills.get(x, fill) for x, _ in operands]
        added = batch_labels if adds_batch_dim else []
        self.expected = [
            alignment.result_layout([*added, *labels], alignment.axes(labels))
            for labels in alignment.results
        ]
        self.with_all_axes = alignment.batch_finder(padded_factors(alignment.varying.values()))
        self.layouts: dict[int, Layout] = {}  # of the results, which the first call shows

    def __call__(
        self, function: Function, args: Arguments, kwargs: Keywords, values: Values
    ) -> object:
        description = self.description
        if description.shortcut is not None:
            result = description.shortcut(function, *args, **kwargs)
            if result is not None:
                return result
        operands = [x for convert in self.converters if (x := convert(values)) is not None]
        if len(operands) < len(self.slots):
            return self.loop(function, args, kwargs, values)
        first = operands[0]._batch
        prices = costs.CPU if operands[0].device.type == "cpu" else costs.ACCELERATOR
        key = self, prices, *[x._batch.token for x in operands]
        schedule = first.table(key, lambda: self._schedule(operands, values, prices))
        if schedule is None:
            return self.loop(function, args, kwargs, values)
        parts = [
            _as_parts(x, blocks, fill)
            for x, blocks, fill in zip(operands, schedule.inputs, self.fills, strict=True)
        ]
        results = []
        for i in schedule.running:
            part_args, part_kwargs = self._arguments(args, kwargs, values, [x[i] for x in parts])
            if schedule.is_padded[i] and description.padded is not None:
                padded = PaddedBlock(
                    self.slots, operands, [blocks[i] for blocks in schedule.inputs]
                )
                results.append(description.padded(padded, function, *part_args, **part_kwargs))
            elif description.call is not None:
                results.append(description.call(function, *part_args, **part_kwargs))
            else:
                results.append(function(*part_args, **part_kwargs))
        if isinstance(results[0], Tensor):
            if len(results) > 1 and is_alias(results[0], parts[0][schedule.running[0]]):
                results = [x.clone() for x in results]  # or a write to the operand would reach them
            result = self._as_batch(results, 0, schedule, first)
        else:
            columns = enumerate(zip(*results, strict=True))
            result = type(results[0])([self._as_batch(x, k, schedule, first) for k, x in columns])
        operators = current.trace and current.trace.operators
        if operators and self._leaves_graph(values, prices):
            args, kwargs = self._arguments(args, kwargs, values, operands)
            return operators.in_blocks(function, args, kwargs, result)
        return result

    def _leaves_graph(self, values: list[Any], prices: Costs) -> bool:
        """Whether a compiled graph leaves the call to eager mode. Its example's size decides."""
        description, batch = self.description, self.with_all_axes(values)
        if self.adds_batch_dim or description.once or Size in map(type, values):
            return False
        positions = math.prod(map(example_size, (batch.whole().samples, *batch.padded)))
        is_large = positions * description.work > _EAGER_CALLS * prices.call
        return description.cannot_compile(values) or is_large

    def _arguments(
        self, args: Arguments, kwargs: Keywords, values: Values, parts: Sequence[Tensor]
    ) -> tuple[Arguments, Keywords]:
        """With `parts` in the place of the operands."""
        if self.locations is None:
            by_slot = dict(enumerate(values)) | dict(zip(self.slots, parts, strict=True))
            return with_values(args, kwargs, by_slot.values())
        args, kwargs = list(args), dict(kwargs)
        for slot, part in zip(self.slots, parts, strict=True):
            at = self.locations[slot]
            if isinstance(at, int):
                args[at] = part
            else:
                kwargs[at] = part
        return args, kwargs

    def _as_batch(
        self, parts: Sequence[Tensor], k: int, schedule: _Schedule, first: Batch
    ) -> PaddedTensor:
        """The `k`-th result of the call."""
        which = k if len(self.expected) > 1 else 0
        if k not in self.layouts:
            self.layouts[k] = self.expected[which].with_shape(parts[0].shape)
        (batch, blocks), layout = schedule.outputs[which], self.layouts[k]
        if not self.adds_batch_dim:
            return _from_parts(parts, layout, batch or first, blocks)
        data = packed(parts, layout, batch or first, blocks)
        data = data.squeeze(0) if layout.axes else data
        return from_data(data, layout_of(layout.dims[1:]), batch or first)

    def _schedule(
        self, operands: list[PaddedTensor], values: Values, prices: Costs
    ) -> _Schedule | None:
        """None if a sample is too short, for which the loop raises torch's own error."""
        description, first = self.description, operands[0]._batch
        spans: tuple[Span, ...] = ((0, first.count),)
        if not (description.once or first.is_traced):
            moved = [(x._batch, x._layout.width) for x in operands]
            work, setup = description.work, description.setup
            spans = spans_of(self.with_all_axes(values), work, setup, moved, prices)
        fewest = int(description.padded is not None and not description.resize)  # positions
        inputs = [x._batch.blocks(spans, fewest) for x in operands]
        running = list(range(len(spans)))
        if description.resize and not first.is_traced:  # an empty sample stays empty
            running = [i for i in running if inputs[0][i].rows] or running[:1]
        outputs = []
        for expected in self.expected:
            batch = _resized(expected, expected.batch(values), description.resize)
            if batch is None:
                return None
            blocks = batch.blocks(spans, fewest)
            outputs.append((None if batch is first else batch, [blocks[i] for i in running]))
        is_padded = [any(block.is_padded for block in each) for each in zip(*inputs, strict=True)]
        return _Schedule(inputs, running, is_padded, outputs)


def _resized(
    result: ResultLayout, batch: Batch, resize: Mapping[Hashable, Formula]
) -> Batch | None:
    """The batch of a result. None if a sample that is not empty would become so."""
    sizes = list(batch.sizes)
    for k, (label, _) in enumerate(result.axes):
        if label in resize:
            sizes[k] = size = computed(resize[label], sizes[k])
            rows = Size(batch.rows, 1)
            if not holds(lambda n, rows: (n > 0) | (rows < 1), size, rows):
                return None
            size.each = computed(lambda n, rows: n * least(rows, 1), size, rows).each
    return batch.resized(sizes) if resize else batch


def _from_parts(
    parts: Sequence[Tensor], layout: Layout, batch: Batch, blocks: Sequence[Block]
) -> PaddedTensor:
    """See Note [Deferred packing]."""
    is_large = len(parts) > 1 and batch.total * layout.width >= _DEFERRED * len(parts)
    if (
        not is_large
        or parts[0].requires_grad
        or any(block.is_padded for block in blocks)
        or inside_function_forward()
        or is_watched()
    ):
        return from_data(packed(parts, layout, batch, blocks), layout, batch)
    x = without_storage(PaddedTensor, parts[0].new_empty(()).expand(layout.shape(batch.total)))
    x._layout, x._batch, x._parts = layout, batch, (parts, blocks)
    return x


def _as_parts(x: PaddedTensor, blocks: Sequence[Block], fill: float) -> Sequence[Tensor]:
    """The inverse of `_from_parts`. Never write to them."""
    if x._parts is not None and x._parts[1] == blocks:
        return x._parts[0]
    return unpacked(x._data, x._layout, x._batch, blocks, fill)


def on_parts(step: Step) -> Step:
    """For an activation, which need not pack its input. See Note [Deferred packing]."""

    def run(function: Function, args: Arguments, kwargs: Keywords, values: Values) -> object:
        x = args[0]
        if x._parts is None:
            return step(function, args, kwargs, values)
        parts, blocks = x._parts
        results = [function(part, *args[1:], **kwargs) for part in parts]
        return _from_parts(results, x._layout, x._batch, blocks)

    return run
