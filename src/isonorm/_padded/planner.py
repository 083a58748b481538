"""Make the plan for a call: ask its rule for a description, and choose an executor for that.

A plan is a `Step`, and serves all calls with the same key.
See Note [A torch call on a PaddedTensor].
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

from isonorm._internals.compiler import example_size

from . import totals
from .batch import Batch
from .calls import Arguments, Function, Keywords, Values, effects_of, name_of, with_values
from .context import current
from .errors import refuse
from .executors.alignment import Alignment, Locations, as_loop
from .executors.blocks import in_blocks
from .executors.packed import as_reshape, on_packed_data
from .executors.probe import without_rule
from .executors.stock import MIXES_POSITIONS, as_stock_or_refused
from .indices import MayBeIndex, with_indices
from .layout import BATCH, has_batch_axis
from .plans import Aligned, Composite, Description, Operand, Regrouped, RuleContext, Step, Var
from .registry import RULES, USER_RULES
from .size import Size, computed
from .tensor import PaddedTensor, batch_in
from .views import after_write, before_write

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def make_plan(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> Step:
    tensors = [x for x in values if type(x) is PaddedTensor]
    if MayBeIndex in map(type, values):
        return with_indices
    if function in USER_RULES and tensors:
        return _delegating(USER_RULES[function])
    first = None if args else effects_of(function).first_in(kwargs)
    if first and function in RULES:  # whose rules take it by position
        return _delegating(lambda function, **kwargs: function(kwargs.pop(first), **kwargs))

    sized = [x if type(x) is Size else x._batch for x in values if type(x) in (Size, PaddedTensor)]
    stand_ins = _stand_ins(values, sized)
    operands = [x for x in stand_ins if isinstance(x, Operand)]
    rule_args, rule_kwargs = with_values(args, kwargs, stand_ins)
    rule, description = RULES.get(function), None
    if rule and (rule.takes_sizes or len(operands) == len(stand_ins)) and kwargs.get("out") is None:
        named = {_NUMPY_NAMES.get(k, k): value for k, value in rule_kwargs.items() if k != "out"}
        call = RuleContext(name_of(function), batch_in(values).count, operands)
        description = rule.describe(call, *rule_args, **named)

    if isinstance(description, Composite):
        step = _delegating(description.call)
    elif len({x.count if isinstance(x, Batch) else len(x.each) for x in sized}) > 1:
        step = _combining("its operands come from batches of different sizes")
    else:
        step = _executor(description, operands, function, rule_args, rule_kwargs)

    has_number = totals.has_number_of_batch(args, kwargs)
    if has_number or (len(tensors) > 1 and any(x._layout.is_stacked for x in tensors)):
        step = totals.refusing_shared(step, has_number)
    # The calls that a composite makes are dispatched too, and record their own writes.
    if effects_of(function).is_irreversible or not isinstance(description, Composite):
        step = with_effects(step, function, args, kwargs)
    if tensors and all(x._layout.is_stacked for x in tensors):
        step = totals.with_totals(step)
    return step


def _executor(
    description: Description,
    operands: list[Operand],
    function: Function,
    args: Arguments,
    kwargs: Keywords,
) -> Step:
    """`args` and `kwargs` hold the stand-ins."""
    if isinstance(description, Regrouped):
        return as_reshape(description)
    if isinstance(description, Aligned):
        labelled = {x.slot for x, _ in description.operands}
        if all(x.slot in labelled for x in operands if x.layout is not None):
            arguments: list[tuple[int | str, object]] = [*enumerate(args), *kwargs.items()]
            locations = {x.slot: at for at, x in arguments if isinstance(x, Operand)}
            is_nested = any(x.slot not in locations for x in operands)
            effects = effects_of(function)
            targets = [] if effects.is_norm else effects.written(args, kwargs)
            alignment = Alignment(description, next(iter(targets), None))
            return _aligned_executor(alignment, None if is_nested else locations)
    probed: list[list[int | None] | None] = []
    return lambda function, args, kwargs, values: without_rule(function, args, kwargs, probed)


def _aligned_executor(alignment: Alignment, locations: Locations | None) -> Step:
    """The first that is right of: one call on the packed data, padded blocks, and the loop."""
    description, mixed, batch_labels = (
        alignment.description,
        alignment.mixed,
        alignment.batch_labels,
    )
    if len(batch_labels) > 1 or any(map(has_batch_axis, alignment.clashes)):
        return _combining("it lines up the batch with another dimension")
    if alignment.clashes:
        return as_loop(alignment)
    if batch_labels and batch_labels[0] in mixed:
        is_stock = all(x.layout is None or x.layout.data_is_stock for x, _ in alignment.operands)
        keeps_rows = description.joins or not alignment.axes(alignment.varying)
        step = on_packed_data(alignment, locations, keeps_rows)
        if len(mixed) == len(alignment.varying) and (description.joins or is_stock) and step:
            return step if description.picks else _on_whole_batch(step)
        return _combining(MIXES_POSITIONS)
    step = None if mixed else on_packed_data(alignment, locations, keeps_rows=True)
    return step or in_blocks(alignment, locations) or as_loop(alignment)


def _delegating(call: Function) -> Step:
    return lambda function, args, kwargs, values: call(function, *args, **kwargs)


def _combining(why: str) -> Step:
    return lambda function, args, kwargs, values: as_stock_or_refused(function, args, kwargs, why)


def _on_whole_batch(step: Step) -> Step:
    def checked(function: Function, args: Arguments, kwargs: Keywords, values: Values) -> object:
        if batch_in(values).alone:
            return as_stock_or_refused(function, args, kwargs, "it mixes the samples")
        return step(function, args, kwargs, values)

    return checked


class _Slot(int):
    """Stands for a value, to find out which slots a call writes."""


def with_effects(step: Step, function: Function, args: Arguments, kwargs: Keywords) -> Step:
    """Add the bookkeeping for a call that writes, reaches other ranks or must see all samples."""
    effects = effects_of(function)
    numbered = with_values(args, kwargs, map(_Slot, itertools.count()))
    targets = [
        y for x in effects.written(*numbered) for y in (x if type(x) in (list, tuple) else [x])
    ]
    slots = [x for x in targets if type(x) is _Slot]
    is_irreversible, name = effects.is_irreversible, name_of(function)
    needs_batch = is_irreversible or effects.sees_all_samples(args, kwargs)

    def watched(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> object:
        if needs_batch and (run := current.run) is not None:
            if run.alone:
                refuse(f"it calls {name}, which must see the whole batch")
            run.irreversible += [name] * is_irreversible
        for slot in slots:
            before_write(values[slot])
        result = step(function, args, kwargs, values)
        for slot in slots:
            after_write(values[slot])
        return result

    return watched if slots or needs_batch else step


def _stand_ins(values: Values, sized: Sequence[Batch | Size]) -> list[Operand | Var]:
    """What a rule sees in place of each value. They hold no lengths."""
    stand_ins: list[Operand | Var] = []
    relations = iter(size_relations(sized))
    for slot, x in enumerate(values):
        if type(x) is PaddedTensor:
            _, _, *numbers = next(relations)
            axes = [*[Var(number, slot, k) for k, number in enumerate(numbers)], BATCH]
            dims = [[f if type(f) is int else axes[f.index] for f in d] for d in x._layout.dims]
            stand_ins.append(Operand(slot, tuple(map(tuple, dims)), x._layout))
        elif type(x) is Size:
            _, includes_batch, number, factors = next(relations)
            stand_ins.append(Var(number, slot, None, includes_batch, factors or ()))
        else:
            stand_ins.append(Operand(slot, tuple([(example_size(n),) for n in x.shape])))
    return stand_ins


def size_relations(sized: Sequence[Batch | Size]) -> list[tuple[Any, ...]]:
    """All that a plan may know of a call's lengths, with a tuple for each batch and `Size`.

    Each distinct size gets a number, so equal sizes have the same. A `Size` may also be a product
    of the first tensor's axes.
    """
    numbers: dict[tuple[int, ...], int] = {}
    relations: list[tuple[object, ...]] = []
    first = next((x for x in sized if type(x) is not Size), None)
    for x in sized:
        if isinstance(x, Batch):
            axes = [numbers.setdefault(size.each, len(numbers)) for size in x.sizes]
            relations.append((x.count, x.alone, *axes))
        else:
            factors = None
            if first is not None and all(x.each != size.each for size in first.sizes):
                factors = _as_product(x, first)
            number = numbers.setdefault(x.each, len(numbers))
            relations.append((len(x.each), x.includes_batch, number, factors))
    return relations


def _as_product(size: Size, batch: Batch) -> tuple[int, ...] | None:
    """A number and some of the batch's axes, of which `size` is the product."""

    def search() -> tuple[int, ...] | None:
        for count in range(len(batch.sizes), -1, -1):
            for axes in itertools.combinations(range(len(batch.sizes)), count):
                rows = computed(lambda _, *n: math.prod(n), size, *[batch.sizes[k] for k in axes])
                factor = max(size.guesses) // max(*rows.guesses, 1)
                if type(factor) is int and size.each == computed(operator.mul, rows, factor).each:
                    return factor, *axes
        return None

    if any(len(other.each) != len(size.each) for other in batch.sizes):
        return None
    return batch.table(("factors", size.each), search)
