"""The table from rules to their packed forms, and the helpers from which every form is built.

A form is called as `form(run, function, *args, **kwargs)`, with tracking off and with an outline
for each packed operand. It returns outlines, or raises before it has written anything, and the
call then takes its rule. After a write it may only raise `NeedsPadding`.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...errors import Refusal
from ...padding import Dim, Padding, has_batch, is_padded
from ...registry import RULES, Function, key_of, parameters_of
from ...tensor import require_plain, wrap
from ..run import Run
from .costs import costs_on
from .layout import Layout, by_factor
from .tensor import data_of, join, values_of

FORMS: dict[Function, Function] = {}
STARTERS: set[Function] = set()  # these may pack a padded batch, and the others keep it packed
_Form = TypeVar("_Form", bound=Function)


def form(*rules: Function, starts: bool = False) -> Callable[[_Form], _Form]:
    """Register the packed form of all functions that have one of these rules."""

    def register(implementation: _Form) -> _Form:
        FORMS.update(dict.fromkeys(rules, implementation))
        STARTERS.update(rules if starts else ())
        return implementation

    return register


def named_as_in_rule(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments after the input, by the names that the rule has for them."""
    require_plain(*args, *kwargs.values())
    return dict(zip(parameters_of(RULES[key_of(function)])[2:], args, strict=False)) | kwargs


def require_gain(x: Tensor, saved: float, spent: float) -> None:
    """A padded batch is packed only if that saves more than it costs."""
    if values_of(x) is None and (start := costs_on(x).start) and saved < spent + start:
        raise Refusal("it has too little padding to skip")


def require_cheap_loop(run: Run, x: Tensor, saved: float) -> None:
    """Many short samples do better in one call on the padded batch."""
    if saved < run.samples * costs_on(data_of(x)).turn:
        raise Refusal("it has too many samples for a loop")


def unpacking_cost(*operands: Tensor) -> float:
    """The cost of copying the packed operands to the padded batch and back."""
    return sum(2 * x.numel() * costs_on(data_of(x)).move for x in operands if values_of(x))


def pieces_of(x: Any, layout: Layout, count: int) -> Sequence[Any]:
    """An operand that lines up with `layout`, in one piece or in one for each sample."""
    if not isinstance(x, Tensor) or x.dim() == 0:
        return [x] * count
    values = values_of(x)
    if values is None:
        rows = layout.gather(x)
        if rows is x or count == 1:
            return [rows] * count
        return rows.split_with_sizes(layout.positions.each, layout.axis)
    own = values.layout
    if own is not layout and (
        own.positions is not layout.positions
        or own.axis - x.dim() != layout.axis - len(layout.padding.dims)
    ):
        raise Refusal("its operands are packed differently")
    return [values.joined()] if count == 1 else values.apart()


def piece_count(operands: Sequence[Any]) -> int:
    """Samples stay apart only if they are so in every operand."""
    return min([len(v.pieces) for v in map(values_of, operands) if v is not None], default=1)


def samples_of(run: Run, x: Tensor, dims: Sequence[Dim]) -> Sequence[Tensor]:
    """What each sample has of an operand that lines up with `dims`. They are views, if possible."""
    if (values := values_of(x)) is not None:
        return values.samples()
    dims = [dim if size != 1 else () for dim, size in zip(dims, x.shape, strict=True)]
    if not any(dims):
        return [x] * run.samples
    view, factors = by_factor(x, dims)
    batch = next((i for i, factor in enumerate(factors) if factor.batch), None)
    # One split has one backward, where each of N slices would fill a whole batch with zeros.
    parts = [view] * run.samples if batch is None else list(view.split(1, batch))
    for i, factor in enumerate(factors):
        if factor.lengths is not None:
            counts = run.counts_of((factor,))
            parts = [part.narrow(i, 0, n) for part, n in zip(parts, counts, strict=True)]
    for start, dim in enumerate(dims):
        if len(dim) > 1:
            parts = [part.flatten(start, start + len(dim) - 1) for part in parts]
    return parts


def from_samples(
    run: Run,
    results: Sequence[Tensor],
    dims: Sequence[Dim],
    like: Sequence[Tensor] = (),
    may_stay_apart: bool = True,
) -> Tensor:
    """The batch with these dimensions, from each sample's new tensor."""
    if not any(map(is_padded, dims)):
        (d,) = [d for d, dim in enumerate(dims) if has_batch(dim) and dim[0].batch]
        run.track(batch := wrap(torch.cat(list(results), d), Padding(dims)))
        return batch
    layout = run.packer.layout(dims)
    if [list(result.shape) for result in results] != layout.sample_shapes(results[0].shape):
        raise Refusal("its results do not have the lengths of the batch")
    if len(layout.positions.counts) > 1:
        shape = layout.packed_shape(layout.padded_shape(results[0].shape), -1)
        results = [result.reshape(shape) for result in results]
    size = sum(map(Tensor.numel, results)) / len(results)
    if not may_stay_apart or size < costs_on(results[0]).large:
        results = [join(results, layout.axis)]
    return run.packer.outline(layout, results, like)
