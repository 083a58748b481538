"""Choose the executor of an `Aligned` description: the packed data, padded blocks, or the loop."""

from collections.abc import Mapping
from typing import Any

from ..calls import Arguments, Function, Keywords
from ..layout import has_batch
from ..plans import Aligned, Operand, Step
from ..tensor import batch_in
from .blocks import in_blocks
from .packed import on_packed_data
from .planner import Planner, as_loop
from .stock import as_stock_or_refused


def plan(
    description: Aligned, target: Operand | None, places: Mapping[int, int | str] | None
) -> Step:
    """`target` is the operand that is written. `places` has each slot's, if none is nested."""
    planner = Planner(description, target)
    held, mixed, batch_labels = planner.held, planner.mixed, planner.batch_labels
    if len(batch_labels) > 1 or any(map(has_batch, planner.clashes)):
        return combining("it lines up the batch with another dimension")
    if planner.clashes:
        return as_loop(planner)
    if batch_labels and batch_labels[0] in mixed:
        is_stock = all(x.layout is None or x.layout.is_stock for x, _ in planner.operands)
        step = on_packed_data(planner, places, description.joins or not planner.keys(list(held)))
        if len(mixed) == len(held) and (description.joins or is_stock) and step:
            return step if description.picks else _on_whole_batch(step)
        return combining("it combines samples of different sizes, position by position")
    step = None if mixed else on_packed_data(planner, places, True)
    return step or in_blocks(planner, places) or as_loop(planner)


def combining(why: str) -> Step:
    return lambda function, args, kwargs, values: as_stock_or_refused(function, args, kwargs, why)


def _on_whole_batch(step: Step) -> Step:
    def checked(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> Any:
        if batch_in(values).alone:
            return as_stock_or_refused(function, args, kwargs, "it mixes the samples")
        return step(function, args, kwargs, values)

    return checked
