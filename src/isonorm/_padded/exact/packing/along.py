"""Reductions, softmax and norms: on all positions at once, or along each sample's own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from isonorm._core.offsets import Packed
from isonorm._ops import channel, row
from isonorm._ops.steps import split

from ...errors import Refusal
from ...padding import Dim, has_batch, moved
from ...registry import RULES, Function, key_of, name_of
from ...rules import along, norms, reductions
from ...rules.common import axes, broadcast, each
from ...tensor import dims_of, padding_of, require_plain
from ..run import Run
from .forms import (
    form,
    from_samples,
    named_as_in_rule,
    require_cheap_loop,
    samples_of,
    unpacking_cost,
)
from .positionwise import channels_last, on_pieces
from .tensor import data_of, values_of


def _along(
    run: Run,
    x: Tensor,
    over: list[int],
    apply: Function,
    like: Sequence[Tensor] = (),
    reduces: bool = False,
) -> Any:
    """A call that works along the dimensions `over`, and keeps them, shrinks them or drops them."""
    dims = dims_of(x)
    if any(has_batch(dims[d]) for d in over):
        raise Refusal("it works along the batch")
    is_by_position = not any(dims[d] for d in over)
    if is_by_position:
        results = on_pieces(run.packer.layout(padding_of(x), x), apply, [x], {})
    else:
        require_cheap_loop(run, x, unpacking_cost(x))
        results = list(map(apply, samples_of(run, x, dims)))

    def batch(parts: Sequence[Tensor]) -> Tensor:
        left: list[Dim] = dims
        if reduces:
            keeps = parts[0].dim() == len(dims)
            left = [
                () if d in over else dim for d, dim in enumerate(dims) if keeps or d not in over
            ]
        if not is_by_position:
            return from_samples(run, parts, left, like)
        layout = run.packer.layout(padding_of(x) if len(left) == len(dims) else left, x)
        return run.packer.outline(layout, parts, like)

    if isinstance(results[0], Tensor):
        return batch(results)
    return type(results[0])([batch(parts) for parts in zip(*results, strict=True)])


@form(reductions.total, reductions.mean, reductions.extreme, reductions.located_extreme)
@form(reductions.spread, reductions.logsumexp, reductions.vector_norm, reductions.norm)
def reduction(run: Run, function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    dim = named_as_in_rule(function, args, kwargs).get("dim")
    if isinstance(dim, bool | Tensor):
        raise Refusal("its second argument is no dimension")
    over = axes(dim, input.dim())
    return _along(run, input, over, lambda x: function(x, *args, **kwargs), reduces=True)


@form(norms.torch_softmax, along.glu)
def along_one(run: Run, function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    dim = named_as_in_rule(function, args, kwargs).get("dim")
    is_glu = name_of(function) == "glu"
    over = axes(-1 if dim is None and is_glu else dim, input.dim())
    if is_glu:
        _require_features(input, over)
    return _along(run, input, over, lambda x: function(x, *args, **kwargs), [input] * is_glu)


@form(norms.torch_layer_norm, norms.torch_rms_norm, norms.torch_normalize)
def torch_row_norm(run: Run, function: Function, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    named, rule = named_as_in_rule(function, args, kwargs), RULES[key_of(function)]
    if rule is norms.torch_normalize:
        over, like = axes(named.get("dim", 1), input.dim()), [input]
    else:
        over, like = list(row.normalized_dims(input, named["normalized_shape"], None)[0]), []
    _require_features(input, over)
    named.pop("out", None)
    return _along(run, input, over, lambda x: rule(function, x, **named), like=like)


def _require_features(x: Tensor, over: Sequence[int]) -> None:
    if any(dims_of(x)[d] for d in over):
        raise Refusal("its features are positions")


def _with_steps(run: Run, x: Tensor, args: Any, apply: Function, count: int = 0) -> Any:
    """`apply(x, *args)` for one of our entry points, whose fused steps line up with `x`."""
    own, steps = split(args)
    require_plain(*own)
    tensors = [x, *[step for step in steps or () if isinstance(step, Tensor)]]
    if any(t.dim() != x.dim() or any(map(int.__gt__, t.shape, x.shape)) for t in tensors):
        raise Refusal("its steps do not fit its input")
    layout = run.packer.layout(padding_of(x) if len(tensors) == 1 else broadcast(tensors), x)

    def call(piece: Tensor, *own_steps: Any) -> Any:
        return apply(piece, *own, *own_steps)

    results = on_pieces(layout, call, [x, *(steps or ())], {}, count)
    if isinstance(results[0], Tensor):
        return run.packer.outline(layout, results, [x])
    return tuple(
        x if pieces[0] is data_of(x) else run.packer.outline(layout, pieces, [x])
        for pieces in zip(*results, strict=True)
    )


@form(norms.row_norm)
def row_norm(run: Run, function: Function, x: Tensor, mask: Any, *args: Any) -> Any:
    _require_unmasked(mask)
    _require_features(x, row.normalized_dims(x, *split(args)[0][-4:-2])[0])
    return _with_steps(run, x, args, lambda piece, *rest: function(piece, None, *rest))


def _require_unmasked(*given: Any) -> None:
    if any(value is not None for value in given):
        raise Refusal("it has a mask of its own")


@form(norms.channel_norm)
def batch_norm(run: Run, function: Function, x: Tensor, mask: Any, lengths: Any, *args: Any) -> Any:
    """In training its statistics are those of the samples joined."""
    _require_unmasked(mask, lengths)
    _require_features(x, [1])
    training = split(args)[0][-3]
    return _with_steps(
        run, x, args, lambda piece, *rest: function(piece, None, None, *rest), int(bool(training))
    )


@form(norms.per_sample_norm)
def per_sample_norm(
    run: Run, function: Function, x: Tensor, mask: Any, lengths: Any, *args: Any
) -> Any:
    """Samples that are apart take the dense kernels, and joined ones go by their offsets."""
    _require_unmasked(mask, lengths)
    _require_features(x, [1])
    own, steps = split(args)
    layout = run.packer.layout(padding_of(x), x)
    tracks = function is channel.instance_norm and own[2] is not None
    if function not in (channel.instance_norm, channel.group_norm) or tracks:
        raise Refusal("it keeps or takes statistics")
    if dims_of(x)[0] != run.batch or min(layout.positions.each) == 1:
        raise Refusal("its samples are not on dimension 0, or one alone has too few values")

    def apply(piece: Tensor, *rest: Any) -> Any:
        if piece.shape[layout.axis] < layout.positions.total or run.samples == 1:
            return function(piece, None, None, *rest)
        if steps is not None and (steps.scale is not None or steps.shift is not None):
            raise Refusal("its scale is not one row for each sample")
        # Other spatial dimensions make several rows of each position.
        by_position = piece.movedim(1, -1).movedim(layout.axis - 1, 0)
        offsets = layout.positions.offsets * (by_position[0].numel() // piece.shape[1])

        def rows(t: Any) -> Any:
            if not isinstance(t, Tensor) or t.dim() != piece.dim():
                return t
            return t.movedim(1, -1).movedim(layout.axis - 1, 0).flatten(0, -2)

        def back(t: Tensor) -> Tensor:
            return t.view(by_position.shape).movedim(0, layout.axis - 1).movedim(-1, 1)

        packed = Packed(moved(offsets, piece.device), None)
        return each(function(rows(piece), packed, None, *map(rows, rest)), back)

    if steps is not None and steps.options.return_residual and steps.residual is None:
        raise Refusal("it returns its input")
    return _with_steps(run, x, args, apply)


_ENTRY_POINTS: dict[Function, tuple[Function, Function]] = {
    norms.torch_batch_norm: (channel.batch_norm, norms.batch_norm_arguments),
    norms.torch_instance_norm: (channel.instance_norm, norms.instance_norm_arguments),
    norms.torch_group_norm: (channel.group_norm, norms.group_norm_arguments),
}


@form(*_ENTRY_POINTS)
def torch_channel_norm(run: Run, function: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    entry, arguments = _ENTRY_POINTS[RULES[key_of(function)]]
    own = arguments(*args, **kwargs)
    packed_form = batch_norm if entry is channel.batch_norm else per_sample_norm
    values = values_of(packed_form(run, entry, input, None, None, *own))
    assert values is not None
    like = () if entry is channel.instance_norm else channels_last(input)
    return run.packer.outline(values.layout, values.pieces, like)
