"""Large calls on padded blocks, which a compiled graph leaves to the eager executor.

A graph has one block, with all of the padding. For a large convolution or attention, and for any
recurrent layer, it holds an operator instead, which cuts each batch into blocks as eager mode does.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..batch import Batch, batch_of
from ..calls import Arguments, Function, Keywords, values_in, with_values
from ..dispatch import dispatch
from ..expression import Expression
from ..layout import Layout
from ..size import Size, computed
from ..tensor import PaddedTensor, wrapped
from ..traced import Trace
from ..views import stored


class HostSizes:
    """The values of a graph's expressions for one batch."""

    def __init__(self, trace: Trace, given: Sequence[Size]) -> None:
        self._known = dict(zip(map(id, trace.variables), given, strict=True))
        self._count, self._batches = len(given[0].each), dict[Any, Batch]()

    def __getitem__(self, each: Expression) -> Size:
        return each.evaluated(self._known, computed)

    def of(self, traced: Size) -> Size:
        size = self[traced.each]
        return Size(size.each, size.padded, True) if traced.joined else size

    def batch(self, sizes: Sequence[Expression]) -> Batch:
        key = tuple(map(id, sizes))
        if key not in self._batches:
            self._batches[key] = batch_of(self._count, [self[each] for each in sizes])
        return self._batches[key]


class _Packed(NamedTuple):
    layout: Layout
    sizes: list[Expression]
    dtype: torch.dtype


def _packed(x: Any) -> _Packed | None:
    is_batch = type(x) is PaddedTensor
    return _Packed(x._layout, [s.each for s in x._batch.sizes], x.dtype) if is_batch else None


class _Call:
    """A call without its tensors, which the operator finds by its number."""

    def __init__(self, owner: "Deferred", function: Function, args: Any, kwargs: Any) -> None:
        values = values_in(args, [*kwargs.values()])
        self.function, self.sizes_for = function, owner.sizes_for
        self.args, self.kwargs = with_values(args, kwargs, [_SLOT] * len(values))
        self.operands, self.results = list(map(_packed, values)), list[Any]()
        kind = values[0].device.type
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def run(self, lengths: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
        sizes = self.sizes_for(*[tuple(x.tolist()) for x in lengths])
        values = [
            x if own is None else wrapped(x, own.layout, sizes.batch(own.sizes))
            for x, own in zip(tensors, self.operands, strict=True)
        ]
        with torch.autocast(*self.autocast):
            result = dispatch(self.function, *with_values(self.args, self.kwargs, values))
        return list(map(stored, values_in(result)))

    def empty_results(self, like: Tensor, rows: list[int]) -> list[Tensor]:
        """With the rows outermost in memory."""
        results = []
        for (layout, _, dtype), total in zip(self.results, rows, strict=True):
            shape, d = layout.shape(total), layout.lead_dim
            results.append(like.new_empty([shape.pop(d), *shape], dtype=dtype).movedim(0, d))
        return results


with torch._C.DisableTorchFunction():
    _SLOT = torch.empty(0, device="meta")
_CALLS: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class Deferred:
    """Puts the operator in one graph, and keeps its calls for as long as that lives."""

    def __init__(self, trace: Trace, lengths: list[Tensor]) -> None:
        self._lengths, self._calls = lengths, list[_Call]()
        self.sizes_for = functools.lru_cache(1)(lambda *each: HostSizes(trace, [*map(Size, each)]))

    def __call__(self, function: Function, args: Arguments, kwargs: Keywords, like: Any) -> Any:
        """`like` is the result on one block, whose nodes are left without users."""
        call, number, results = _Call(self, function, args, kwargs), next(_NUMBERS), values_in(like)
        call.results = list(map(_packed, results))
        self._calls.append(_CALLS.setdefault(number, call))
        tensors = list(map(stored, values_in(args, [*kwargs.values()])))
        needs_grad = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
        lengths, rows = [x[:, 0] for x in self._lengths], [x._batch.total for x in results]
        _, *data = _in_blocks(number, lengths, rows, tensors, needs_grad)
        own = [wrapped(y, x._layout, x._batch) for x, y in zip(results, data, strict=True)]
        return own[0] if isinstance(like, Tensor) else type(like)(own)


@torch.library.custom_op("isonorm::in_blocks", mutates_args=())
def _in_blocks(
    number: int,
    lengths: list[Tensor],
    rows: list[int],
    tensors: list[Tensor],
    needs_grad: list[bool],
) -> list[Tensor]:
    """The first result only carries autograd's record of the call, on its storage, to backward."""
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
    empties = call.empty_results(tensors[0], rows)
    return [record, *[y.copy_(x.detach()) for x, y in zip(results, empties, strict=True)]]


def _same(x: Tensor) -> Tensor:
    return x


@_in_blocks.register_fake
def _(number: int, lengths: Any, rows: list[int], tensors: list[Tensor], needs_grad: Any) -> Any:
    return [torch.empty(1, device="cpu"), *_CALLS[number].empty_results(tensors[0], rows)]


@torch.library.custom_op("isonorm::in_blocks_backward", mutates_args=())
def _in_blocks_backward(
    record: Tensor, grads: list[Tensor], tensors: list[Tensor], needs_grad: list[bool]
) -> list[Tensor]:
    """It takes all `tensors`, so that a compiler does not reuse memory that the record reads."""
    edges, leaves = record.untyped_storage().isonorm_record  # type: ignore[attr-defined]
    pairs = [(edge, grad) for edge, grad in zip(edges, grads, strict=True) if edge is not None]
    with torch.inference_mode(False):
        found = torch.autograd.grad([x for x, _ in pairs], leaves, [x for _, x in pairs], True)
    return [torch.empty_like(x).copy_(grad) for x, grad in zip(leaves, found, strict=True)]


@_in_blocks_backward.register_fake
def _(record: Tensor, grads: Any, tensors: list[Tensor], needs_grad: list[bool]) -> list[Tensor]:
    return list(map(torch.empty_like, itertools.compress(tensors, needs_grad)))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, lengths, _, tensors, ctx.needs_grad = inputs
    ctx.count = len(lengths)
    ctx.mark_non_differentiable(output[0])
    ctx.save_for_backward(output[0], *tensors)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    record, *tensors = ctx.saved_tensors
    found = iter(_in_blocks_backward(record, grads[1:], tensors, ctx.needs_grad))
    return (
        None,
        [None] * ctx.count,
        None,
        [next(found) if x else None for x in ctx.needs_grad],
        None,
    )


_in_blocks.register_autograd(_backward, setup_context=_setup_context)
