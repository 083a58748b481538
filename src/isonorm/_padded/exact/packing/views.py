"""Views. The rule works out what the result holds, on the outline, and the values follow it."""

from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals

from ...errors import Refusal
from ...rules import indexing, joining, reshape, views
from .. import by_rule
from ..calls import Call
from ..run import Run
from .layout import Layout
from .tensor import Values, attach, values_of

# The same call serves the values, or a reshape or an expansion to the result's shape does.
_SAME_CALL = (
    *(views.permute, views.transpose, views.reverse, views.transpose_matrices, views.movedim),
    *(views.unsqueeze, indexing.getitem, indexing.select, indexing.narrow),
    *(joining.split, joining.unbind),
)
_RESHAPES = (reshape.reshape, reshape.reshape_as, reshape.flatten, reshape.unflatten, views.squeeze)
_EXPANDS = (views.expand, views.expand_as)
RULES = frozenset({*_SAME_CALL, *_RESHAPES, *_EXPANDS})


def view(run: Run, rule: Any, call: Call) -> Any:
    """A view of packed values. `reshape` and `contiguous` copy where they would copy the batch."""
    x = call.args[0]
    values = values_of(x)
    has_index = rule in _SAME_CALL and any(isinstance(i, Tensor) for i in call.values[1:])
    if values is None or has_index:
        raise Refusal("it is no view of a packed tensor")
    if values.pieces[0].requires_grad and not torch.is_grad_enabled():
        raise Refusal("it is a view that passes no gradient")
    result = by_rule.compute(run, call)
    if result is x:
        return x
    with torch_internals.subclasses_ignored():
        if isinstance(result, Tensor) and result.untyped_storage() is not x.untyped_storage():
            if rule in _SAME_CALL:
                raise Refusal("it is a copy that stands for a view")
            return _copy(run, values, result)
        if values.pieces[0].requires_grad and 0 in x.stride():
            raise Refusal("unpacking could not tell which copy of an expanded value it views")
        outlines = [result] if isinstance(result, Tensor) else result
        layouts = [_layout(run, x, values, outline) for outline in outlines]
        wanted = [_shapes(values, *pair) for pair in zip(layouts, outlines, strict=True)]
        if rule not in _SAME_CALL or len(call.tracked) > 1:  # its sizes are those of the batch
            if rule in _SAME_CALL and result.shape != x.shape:
                raise Refusal("it slices by a size")
            method = Tensor.expand if rule in _EXPANDS else Tensor.view
            found = [list(map(method, values.pieces, wanted[0]))]
        else:
            each = [call.function(piece, *call.args[1:], **call.kwargs) for piece in values.pieces]
            found = [each] if isinstance(result, Tensor) else [*map(list, zip(*each, strict=True))]
        for outline, layout, shapes, pieces in zip(outlines, layouts, wanted, found, strict=True):
            if [list(piece.shape) for piece in pieces] != shapes:
                raise Refusal("it cuts across the positions")
            attach(outline, Values(layout, pieces, outline.stride(), parent=values))
    return result


def _layout(run: Run, x: Tensor, values: Values, view: Any) -> Layout:
    """The layout of a view, which must have the same positions in the same order."""
    layout, own = run.packer.layout(view._padding, x), values.layout
    if (
        layout.positions is not own.positions
        or layout.steps(view) != own.steps(x)
        or (view.dtype, view.is_conj(), view.is_neg()) != (x.dtype, False, False)
        or not view.numel()
    ):
        raise Refusal("it has other positions")
    return layout


def _shapes(values: Values, layout: Layout, outline: Tensor) -> list[list[int]]:
    counts = [piece.shape[values.layout.axis] for piece in values.pieces]
    return [layout.packed_shape(outline.shape, count) for count in counts]


def _copy(run: Run, values: Values, outline: Any) -> Tensor:
    layout, axis = run.packer.layout(outline._padding), values.layout.axis
    if layout.positions is not values.layout.positions:
        raise Refusal("it has other positions")
    copies = [
        piece.movedim(axis, 0).clone(memory_format=torch.contiguous_format).movedim(0, axis)
        for piece in values.pieces
    ]
    pieces = list(map(Tensor.reshape, copies, _shapes(values, layout, outline)))
    values.note_use()
    return attach(outline, Values(layout, pieces, outline.stride()))
