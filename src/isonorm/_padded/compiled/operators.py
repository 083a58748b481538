"""`isonorm::in_blocks`, the operator with which a compiled graph leaves a call to eager mode.

A graph has one block, with all of the padding. So a large convolution or attention, and any
recurrent layer, goes to the eager executor, which cuts each batch into blocks.
"""

import functools
import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch import Batch
from ..calls import Arguments, Function, Keywords, values_in, with_values
from ..dispatch import dispatch
from ..layout import Layout
from ..size import Size
from ..tensor import PaddedTensor, from_data
from ..traced import Trace
from ..views import stored
from .host import HostSizes


class _Packed(NamedTuple):
    """A batch without its data."""

    layout: Layout
    batch: Batch
    dtype: torch.dtype


def _packed(x: PaddedTensor) -> _Packed:
    return _Packed(x._layout, x._batch, x.dtype)


class _Call:
    """A call without its tensors, which the operator finds by its number."""

    def __init__(
        self, owner: "Operators", function: Function, args: Arguments, kwargs: Keywords
    ) -> None:
        values = values_in(args, [*kwargs.values()])
        self.function, self.sizes_for = function, owner.sizes_for
        self.args, self.kwargs = with_values(args, kwargs, [_SLOT] * len(values))
        self.operands = [_packed(x) if type(x) is PaddedTensor else None for x in values]
        self.results: list[_Packed] = []
        kind = values[0].device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def run(self, lengths: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        sizes = self.sizes_for(*[tuple(x.tolist()) for x in lengths])
        values = [
            x if own is None else _from_rows(x, own.layout, sizes.batch(own.batch))
            for x, own in zip(tensors, self.operands, strict=True)
        ]
        with torch.autocast(*self.autocast):
            result = dispatch(self.function, *with_values(self.args, self.kwargs, values))
        return [
            _rows_first(x).to(own.dtype)
            for x, own in zip(values_in(result), self.results, strict=True)
        ]


def _rows_first(x: Tensor) -> Tensor:
    """As the operator takes and returns packed data. No stride then depends on the lengths."""
    return stored(x).movedim(x._layout.lead_dim, 0) if type(x) is PaddedTensor else x


def _from_rows(rows: Tensor, layout: Layout, batch: Batch) -> PaddedTensor:
    return from_data(rows.movedim(0, layout.lead_dim), layout, batch)


_SLOT = Size((0,))  # any value that takes a slot
_CALLS: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_ANY_STRIDES = (torch.Tag.flexible_layout,)


class Operators:
    """Puts our operators into one graph, and keeps their `_Call`s for as long as it lives."""

    def __init__(self, trace: Trace, lengths: list[Tensor]) -> None:
        self._lengths, self._calls = lengths, list[_Call]()
        self.sizes_for = functools.lru_cache(1)(lambda *each: HostSizes(trace, [*map(Size, each)]))
        self.moved = torch.ops.isonorm.moved

    def in_blocks(self, function: Function, args: Arguments, kwargs: Keywords, like: Any) -> object:
        """`like` is the result on one block. Only its shapes are used, so its nodes get dropped."""
        call, number, results = _Call(self, function, args, kwargs), next(_NUMBERS), values_in(like)
        call.results = list(map(_packed, results))
        self._calls.append(_CALLS.setdefault(number, call))
        tensors = list(map(_rows_first, values_in(args, [*kwargs.values()])))
        needs_grad = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
        lengths, rows = [x[:, 0] for x in self._lengths], [x._batch.total for x in results]
        _, *data = _in_blocks(number, lengths, rows, tensors, needs_grad)
        own = [_from_rows(y, x._layout, x._batch) for x, y in zip(results, data, strict=True)]
        return own[0] if isinstance(like, Tensor) else type(like)(own)


@torch.library.custom_op("isonorm::in_blocks", mutates_args=(), tags=_ANY_STRIDES)
def _in_blocks(
    number: int,
    lengths: list[Tensor],
    rows: list[int],
    tensors: list[Tensor],
    needs_grad: list[bool],
) -> list[Tensor]:
    """The first result is a dummy, whose storage carries the call's autograd graph to backward."""
    call, record = _CALLS[number], torch.empty(1, device="cpu")
    if any(needs_grad):
        # Leaving inference mode turns autograd on, which is off inside an operator.
        with (
            torch.inference_mode(False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same),
        ):
            leaves = [
                x.detach().requires_grad_(own) for x, own in zip(tensors, needs_grad, strict=True)
            ]
            results = call.run(lengths, leaves)
        edges = [
            torch.autograd.graph.get_gradient_edge(x) if x.requires_grad else None for x in results
        ]
        record.untyped_storage().isonorm_record = edges, [x for x in leaves if x.requires_grad]  # type: ignore[attr-defined]
    else:
        results = call.run(lengths, tensors)
    return [record, *[x.detach().clone(memory_format=torch.contiguous_format) for x in results]]


def _same(x: Tensor) -> Tensor:
    return x


@_in_blocks.register_fake
def _(
    number: int, lengths: object, rows: list[int], tensors: list[Tensor], needs_grad: object
) -> list[Tensor]:
    results = [torch.empty(1, device="cpu")]
    for (layout, _, dtype), total in zip(_CALLS[number].results, rows, strict=True):
        shape = layout.shape(total)
        results.append(tensors[0].new_empty([shape.pop(layout.lead_dim), *shape], dtype=dtype))
    return results


@torch.library.custom_op("isonorm::in_blocks_backward", mutates_args=(), tags=_ANY_STRIDES)
def _in_blocks_backward(
    record: Tensor, grads: list[Tensor], tensors: list[Tensor], needs_grad: list[bool]
) -> list[Tensor]:
    """It takes all `tensors`, so that a compiler reuses no buffer that autograd has saved."""
    edges, leaves = record.untyped_storage().isonorm_record  # type: ignore[attr-defined]
    pairs = [(edge, grad) for edge, grad in zip(edges, grads, strict=True) if edge is not None]
    with torch.inference_mode(False):
        found = torch.autograd.grad([x for x, _ in pairs], leaves, [x for _, x in pairs], True)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found]


@_in_blocks_backward.register_fake
def _(record: Tensor, grads: object, tensors: list[Tensor], needs_grad: list[bool]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in itertools.compress(tensors, needs_grad)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, lengths, _, tensors, ctx.needs_grad = inputs
    ctx.count = len(lengths)
    ctx.mark_non_differentiable(output[0])
    ctx.save_for_backward(output[0], *tensors)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[object, ...]:
    record, *tensors = ctx.saved_tensors
    found = iter(_in_blocks_backward(record, grads[1:], tensors, ctx.needs_grad))
    of_tensors = [next(found) if is_needed else None for is_needed in ctx.needs_grad]
    return None, [None] * ctx.count, None, of_tensors, None


_in_blocks.register_autograd(_backward, setup_context=_setup_context)
