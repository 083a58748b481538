"""Calls that keep positions apart: the same call, on the valid positions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.layouts import axis

from ...errors import Refusal
from ...padding import Padding, joined
from ...registry import Function, name_of
from ...rules import elementwise, joining, losses, metadata, norms, products
from ...rules.common import aligned, aligned_except, broadcast
from ...tensor import dims_of, padding_of, require_plain
from ..calls import names, passes_through
from ..run import Run
from .costs import costs_on
from .forms import form, piece_count, pieces_of, require_gain
from .layout import Layout
from .tensor import NeedsPadding, data_of, values_of

# These draw one number for all positions of a sample's channel, and `conj` is a view.
_NOT_BY_POSITION = names("dropout1d dropout2d dropout3d feature_dropout feature_alpha_dropout conj")


def on_pieces(
    layout: Layout, function: Function, args: Sequence[Any], kwargs: Any, count: int = 0
) -> list[Any]:
    """The result for each piece, of a call whose tensors all line up with `layout`."""
    given = [*args, *kwargs.values()]
    count = count or piece_count(given)
    results: list[Any] = []
    for own in zip(*[pieces_of(x, layout, count) for x in given], strict=True):
        try:
            result = function(*own[: len(args)], **dict(zip(kwargs, own[len(args) :], strict=True)))
        except Exception as error:
            if results and results[0] is data_of(given[0]) and not passes_through(error):
                raise NeedsPadding("a write has failed after the first sample") from error
            raise
        if result is own[0] and values_of(given[0]) is None:
            raise Refusal("it returns its operand, which is padded")
        results.append(result)
    return results


def _result(run: Run, layout: Layout, x: Any, pieces: list[Tensor], like: Sequence[Tensor]) -> Any:
    """A call that has returned the pieces of `x` returns `x`."""
    return x if pieces[0] is data_of(x) else run.packer.outline(layout, pieces, like)


@form(elementwise.elementwise)
def broadcasting(run: Run, function: Function, input: Any, *args: Any, **kwargs: Any) -> Tensor:
    args = (input, *args)
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    padding = elementwise.shared_padding(operands)
    if padding is None or name_of(function).rstrip("_") in _NOT_BY_POSITION:
        raise Refusal("it does not keep positions apart")
    if function is torch.where and len(args) + len(kwargs) == 1:
        raise Refusal("it returns positions")
    layout, count = run.packer.layout(padding, *operands), 0
    if elementwise.is_in_place(function, args, kwargs):
        if values_of(input) is None or input.shape != _broadcast_shape(operands):
            raise Refusal("its target is not packed as its result would be")
        count = piece_count([input])
    return _result(run, layout, input, on_pieces(layout, function, args, kwargs, count), operands)


def _broadcast_shape(operands: list[Tensor]) -> tuple[int, ...]:
    rank = max(x.dim() for x in operands)
    return tuple([max(x.shape[d] for x in operands if x.dim() >= -d) for d in range(-rank, 0)])


@form(metadata.cast, metadata.same_positions)
def cast(run: Run, function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if "memory_format" in kwargs or kwargs.get("requires_grad"):
        raise Refusal("it sets how the batch lies in memory, or makes a leaf")
    layout = run.packer.layout(padding_of(input), input)
    pieces = on_pieces(layout, lambda x: function(x, *args, **kwargs), [input], {})
    return _result(run, layout, input, pieces, [input])


def by_weight(
    run: Run,
    x: Tensor,
    weight: Tensor,
    apply: Callable[[Tensor], Tensor],
    like: Sequence[Tensor] = (),
) -> Tensor:
    """A layer that multiplies the features of each position by an (outputs, inputs) `weight`."""
    layout, costs = run.packer.layout(padding_of(x), x), costs_on(weight)
    total, features = layout.positions.total, x.numel() / layout.size
    work = features / weight.shape[1] * (weight.numel() + len(weight) * costs.move)
    require_gain(x, (layout.size - total) * work, total * features * costs.move)
    # Samples that are apart are joined, unless that copies more than reading the weight again.
    count = piece_count([x]) if total * features > run.samples * weight.numel() else 1
    return run.packer.outline(layout, list(map(apply, pieces_of(x, layout, count))), like)


@form(products.linear, starts=True)
def linear(run: Run, function: Function, input: Tensor, weight: Tensor, bias: Any = None) -> Tensor:
    require_plain(weight, bias)
    if dims_of(input)[-1] or weight.dim() != 2 or (bias is not None and bias.dim() > 1):
        raise Refusal("it works along the positions")
    return by_weight(run, input, weight, lambda x: function(x, weight, bias))


@form(products.add_product, starts=True)
def add_product(
    run: Run, function: Function, input: Tensor, a: Tensor, b: Tensor, **kwargs: Any
) -> Tensor:
    """`addmm` as GPT-2 has it, for a linear layer."""
    require_plain(input, b)
    if dims_of(a)[-1] or b.dim() != 2 or input.dim() > 1:
        raise Refusal("it is no linear layer")
    return by_weight(run, a, b.T, lambda x: function(input, x, b, **kwargs))


@form(products.embedding, starts=True)
def embedding(run: Run, function: Function, input: Tensor, weight: Tensor, **kwargs: Any) -> Tensor:
    require_plain(weight)
    layout = run.packer.layout([*dims_of(input), ()])
    if kwargs.get("max_norm") is not None or kwargs.get("scale_grad_by_freq"):
        raise Refusal("it would count the tokens of all samples")
    size = input.numel() * weight.shape[1] * costs_on(weight).move
    share = layout.positions.total / layout.size
    require_gain(input, size * (1 - share), 0)
    (ids,) = pieces_of(input, run.packer.layout(padding_of(input), input), 1)
    return run.packer.outline(layout, [function(ids, weight, **kwargs)])


@form(products.prelu)
def prelu(run: Run, function: Function, input: Tensor, weight: Tensor) -> Tensor:
    require_plain(weight)
    if weight.numel() > 1 and dims_of(input)[1]:
        raise Refusal("it has a weight for each position")
    layout = run.packer.layout(padding_of(input), input)
    pieces = on_pieces(layout, lambda x: function(x, weight), [input], {})
    return run.packer.outline(layout, pieces, [input])


@form(joining.cat)
def cat(run: Run, function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len(tensors) == 2 and tensors[0].shape == (0,):  # as a cache of keys begins
        empty, x = tensors
        layout = run.packer.layout(padding_of(x), x)
        pieces = on_pieces(layout, lambda piece: function([empty, piece], dim), [x], {})
        return run.packer.outline(layout, pieces)
    d = axis(dim, tensors[0].dim())
    if any(dims_of(x)[d] for x in tensors) or not _have_one_shape(tensors, but=d):
        raise Refusal("it joins along the positions")
    layout = run.packer.layout(aligned_except(tensors, d))
    pieces = on_pieces(layout, lambda *xs: function(xs, d), tensors, {})
    return run.packer.outline(layout, pieces, channels_last(*tensors))


@form(joining.stack)
def stack(run: Run, function: Function, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if not _have_one_shape(tensors):
        raise Refusal("its operands differ in shape")
    dims = list(aligned([(x, range(x.dim())) for x in tensors]).values())
    pieces = on_pieces(run.packer.layout(dims), lambda *xs: function(xs, dim), tensors, {})
    dims.insert(axis(dim, len(dims) + 1), ())
    return run.packer.outline(run.packer.layout(dims), pieces)


def _have_one_shape(tensors: Sequence[Tensor], but: int = -1) -> bool:
    return len({tuple([n for d, n in enumerate(x.shape) if d != but]) for x in tensors}) == 1


def channels_last(*tensors: Tensor) -> Sequence[Tensor]:
    """The tensors, if torch would keep their layout for a result, which is otherwise contiguous."""
    return tensors if all(map(norms.is_channels_last, tensors)) else ()


@form(losses.pointwise)
def pointwise_loss(run: Run, function: Function, *args: Any, **kwargs: Any) -> Tensor:
    input, target, reduction, options = losses.arguments(function, args, kwargs)
    if input.shape != target.shape or reduction == "batchmean":
        raise Refusal("it counts more than positions")
    operands = [x for x in (input, target, *options.values()) if isinstance(x, Tensor)]
    layout = run.packer.layout(Padding(broadcast(operands)))
    options["reduction"] = reduction
    (loss,) = on_pieces(layout, function, [input, target], options, count=1)
    return run.packer.outline(layout, [loss], operands) if reduction == "none" else loss


@form(losses.classifying)
def classifying_loss(run: Run, function: Function, *args: Any, **kwargs: Any) -> Tensor:
    input, target, reduction, options = losses.arguments(function, args, kwargs)
    require_plain(*options.values())
    dims = dims_of(input)
    if dims.pop(1) or target.shape != input.shape[:1] + input.shape[2:]:
        raise Refusal("its classes are positions, or its targets are probabilities")
    theirs = [joined(a, b) for a, b in zip(dims, dims_of(target), strict=True)]
    rows, own = run.packer.layout(theirs), run.packer.layout(padding_of(input), input)
    if rows.positions is not own.positions:
        raise Refusal("its targets have other positions")
    (scores,), (classes,) = pieces_of(input, own, 1), pieces_of(target, rows, 1)
    loss = function(scores, classes, reduction=reduction, **options)
    return run.packer.outline(rows, [loss]) if reduction == "none" else loss
