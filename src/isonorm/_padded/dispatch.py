"""The way from a torch function to its plan: decide once, then only look up and launch."""

import itertools
import math
import numbers
import operator
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from isonorm._internals.autograd import in_backward, inside_function_forward
from isonorm._internals.compiler import example_size, never_compiled_alone
from isonorm._internals.modes import (
    function_mode_active,
    is_tracing,
    overrides_ignored,
    pop_function_mode,
    push_function_mode,
    subclasses_ignored,
)
from isonorm._internals.operators import PAD_SEQUENCE

from . import totals
from .batch import Batch
from .calls import Arguments, Function, Keywords, effects_of, name_of, values_in, with_values
from .context import Mode, current
from .errors import COUNTS, NO_EXAMPLE, PaddingError, refuse
from .executors import aligned, probe, regrouped
from .indices import MayBeIndex, with_indices
from .layout import BATCH, Dim
from .plans import Aligned, Call, Composite, Operand, Regrouped, Step, Var
from .registry import PLANS, RULES, USER_RULES
from .rules.factories import MAKERS, stacked
from .rules.packed_sequences import padded_again
from .size import Count, Size, computed
from .tensor import PaddedTensor, batch_in, wrapped
from .views import after_write, before_write, marked_as_arange

_MOST_PLANS = 4096
_CONSTANTS = frozenset({int, float, str, type(None), type(...), torch.dtype, torch.device})
_METHODS = """
    view reshape expand repeat new_empty new_ones new_zeros transpose permute unsqueeze contiguous
    to mean pow __getitem__ __add__ __mul__ __neg__
"""
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def _describe(items: Iterable[Any], key: list[Any], values: list[Any], sized: list[Any]) -> None:
    """Append all that a plan may depend on, the values of the slots, and what has lengths."""
    for x in items:
        kind = type(x)
        if kind is PaddedTensor:
            if x._link is not None:
                x._link.refresh()
            key.append(x._layout)
            values.append(x)
            sized.append(x._batch)
        elif kind in _CONSTANTS:
            key.append(x)
        elif kind is nn.Parameter or kind is Tensor:
            key.append(x.shape if not x.is_nested else kind)
            values.append(x)
        elif kind is Size:
            values.append(x)
            if sized and type(sized[0]) is Batch and sized[0].sizes[:1] and sized[0].sizes[0] is x:
                key.append(BATCH)  # a short way to say that it is the first tensor's length
            else:
                key.append(kind)
                sized.append(x)
        elif kind is bool:
            key += kind, x
        elif kind is Count:
            key += kind, x, x.samples
        elif kind is slice:
            key.append(kind)
            _describe((x.start, x.stop, x.step), key, values, sized)
        elif issubclass(kind, (tuple, list)):
            key += kind, len(x)
            _describe(x, key, values, sized)
        elif issubclass(kind, Tensor):
            key += kind, tuple(map(example_size, x.shape))
            values.append(x)
        else:  # no rule looks into other objects
            key += kind, x if issubclass(kind, numbers.Number) else None


def _numbers(sized: list[Batch | Size]) -> list[Any]:
    """Which of the call's sizes are equal, and which are products of the first tensor's axes."""
    known: dict[tuple[int, ...], int] = {}
    found: list[Any] = []
    first = next((x for x in sized if type(x) is not Size), None)
    for x in sized:
        if isinstance(x, Batch):
            own = [known.setdefault(size.each, len(known)) for size in x.sizes]
            found.append((x.count, x.alone, *own))
        else:
            is_new = isinstance(first, Batch) and all(x.each != y.each for y in first.sizes)
            factors = _factors(x, first) if is_new else None
            found.append((len(x.each), x.joined, known.setdefault(x.each, len(known)), factors))
    return found


def _factors(size: Size, batch: Any) -> tuple[int, ...] | None:
    """A number and some of the batch's axes, of which `size` is the product."""

    def search() -> tuple[int, ...] | None:
        for count in range(len(batch.sizes), -1, -1):
            for axes in itertools.combinations(range(len(batch.sizes)), count):
                rows = computed(lambda _, *n: math.prod(n), size, *[batch.sizes[k] for k in axes])
                factor = max(size.guesses) // max(*rows.guesses, 1)
                if type(factor) is int and size.each == computed(operator.mul, rows, factor).each:
                    return factor, *axes
        return None

    if any(len(own.each) != len(size.each) for own in batch.sizes):
        return None
    return batch.table(("factors", size.each), search)


def dispatch(function: Function, args: Arguments, kwargs: Keywords) -> Any:
    key: list[Any] = [function]
    values: list[Any] = []
    sized: list[Any] = []
    _describe(args, key, values, sized)
    if kwargs:
        key += kwargs
        _describe(kwargs.values(), key, values, sized)
    trace = current.trace
    if trace is not None and trace.operators and inside_function_forward():
        refuse("it calls an autograd.Function, whose backward the graph would lose")
    if not sized:
        return _on_plain_tensors(function, args, kwargs, Count in key)
    if is_tracing():
        raise PaddingError(NO_EXAMPLE)
    if trace is not None:  # a graph's shapes are symbols, which make no key
        return _planned(function, args, kwargs, values)(function, args, kwargs, values)
    first = sized[0]
    if type(first) is Batch and (len(sized) == 1 or sized.count(first) == len(sized)):
        key.append(first.key)
    else:
        key += _numbers(sized)
    hashed: Hashable = tuple(key)
    step = PLANS.get(hashed)
    if step is None:
        if len(PLANS) >= _MOST_PLANS:
            PLANS.clear()
        step = PLANS[hashed] = _planned(function, args, kwargs, values)
    return step(function, args, kwargs, values)


def _on_plain_tensors(function: Function, args: Arguments, kwargs: Keywords, counts: bool) -> Any:
    run, effects = current.run, effects_of(function)
    if run is None:
        with subclasses_ignored():
            return function(*args, **kwargs)
    if counts and run.alone and effects.in_place and "add" in name_of(function):
        refuse(COUNTS)
    if counts and function in MAKERS and not run.alone:
        return MAKERS[function](function, *args, **kwargs)
    if function in (torch.stack, torch.cat) and args and not run.alone and "axis" not in kwargs:
        return stacked(function, *args, **kwargs)
    if function is PAD_SEQUENCE and not run.alone:
        return padded_again(function, run.count, *args, **kwargs)
    if not effects.has_any and "out" not in kwargs:
        is_arange = function is torch.arange and len(args) == 1 and "end" not in kwargs
        result = function(*args, **kwargs)
        return marked_as_arange(result) if is_arange else result
    step = _with_effects(lambda *_: function(*args, **kwargs), function, args, kwargs)
    return step(function, args, kwargs, values_in(args, [*kwargs.values()]))


class _Slot(int):
    pass


def _with_effects(step: Step, function: Function, args: Arguments, kwargs: Keywords) -> Step:
    """`step`, for calls like this one that write, reach other ranks or see all samples."""
    effects = effects_of(function)
    numbered = with_values(args, kwargs, map(_Slot, itertools.count()))
    targets = [
        y for x in effects.written(*numbered) for y in (x if type(x) in (list, tuple) else [x])
    ]
    slots = [x for x in targets if type(x) is _Slot]
    is_irreversible, name = effects.is_irreversible, name_of(function)
    is_whole = is_irreversible or effects.sees_all_samples(args, kwargs)

    def watched(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> Any:
        if is_whole and (run := current.run) is not None:
            if run.alone:
                refuse(f"it calls {name}, which must see the whole batch")
            run.irreversible += [name] * is_irreversible
        for slot in slots:
            before_write(values[slot])
        result = step(function, args, kwargs, values)
        for slot in slots:
            after_write(values[slot])
        return result

    return watched if slots or is_whole else step


def _stand_ins(values: list[Any], sized: list[Batch | Size]) -> list[Operand | Var]:
    stand_ins: list[Operand | Var] = []
    numbered = iter(_numbers(sized))
    for slot, x in enumerate(values):
        if type(x) is PaddedTensor:
            axes = [*[Var(n, slot, k) for k, n in enumerate(next(numbered)[2:])], BATCH]
            dims = [[f if type(f) is int else axes[f.index] for f in d] for d in x._layout.dims]
            stand_ins.append(Operand(slot, tuple(map(tuple, dims)), x._layout))
        elif type(x) is Size:
            _, joined, number, factors = next(numbered)
            stand_ins.append(Var(number, slot, None, joined, factors or ()))
        else:
            sizes: list[Dim] = [(example_size(n),) for n in x.shape]
            stand_ins.append(Operand(slot, tuple(sizes)))
    return stand_ins


def _planned(function: Function, args: Arguments, kwargs: Keywords, values: list[Any]) -> Step:
    sized = [x if type(x) is Size else x._batch for x in values if type(x) in (Size, PaddedTensor)]
    if MayBeIndex in map(type, values):
        return with_indices
    if function in USER_RULES and PaddedTensor in map(type, values):
        own = USER_RULES[function]
        return lambda function, args, kwargs, values: own(function, *args, **kwargs)
    effects = effects_of(function)
    step = _described(function, args, kwargs, values, sized)
    is_composite = isinstance(step, _Delegating)
    tensors = [x for x in values if type(x) is PaddedTensor]
    has_number = totals.has_number_of_batch(args, kwargs)
    if has_number or (len(tensors) > 1 and any(x._layout.is_stacked for x in tensors)):
        step = totals.refusing_shared(step, has_number)
    if effects.is_irreversible or not is_composite:  # whose parts look after their own writes
        step = _with_effects(step, function, args, kwargs)
    if tensors and all(x._layout.is_stacked for x in tensors):
        step = totals.with_totals(step)
    return step


class _Delegating:
    def __init__(self, call: Function) -> None:
        self.call = call

    def __call__(self, function: Function, args: Arguments, kwargs: Keywords, _: list[Any]) -> Any:
        return self.call(function, *args, **kwargs)


def _described(
    function: Function, args: Arguments, kwargs: Keywords, values: list[Any], sized: list[Any]
) -> Step:
    stand_ins, rule = _stand_ins(values, sized), RULES.get(function)
    operands = [x for x in stand_ins if isinstance(x, Operand)]
    counts = {x.count if isinstance(x, Batch) else len(x.each) for x in sized}
    own_args, own_kwargs = with_values(args, kwargs, stand_ins)
    description = None
    if rule and (rule.takes_sizes or len(operands) == len(stand_ins)) and kwargs.get("out") is None:
        named = {_NUMPY_NAMES.get(k, k): value for k, value in own_kwargs.items() if k != "out"}
        call = Call(name_of(function), batch_in(values).count, operands)
        description = rule.describe(call, *own_args, **named)

    if isinstance(description, Composite):
        return _Delegating(description.call)
    if len(counts) > 1:
        return aligned.combining("its operands come from batches of different sizes")
    if isinstance(description, Regrouped):
        return regrouped.plan(description)
    if isinstance(description, Aligned):
        labelled = {x.slot for x, _ in description.operands}
        if all(x.slot in labelled for x in operands if x.layout is not None):
            top: dict[Any, Any] = {**dict(enumerate(own_args)), **own_kwargs}
            places = {x.slot: at for at, x in top.items() if isinstance(x, Operand)}
            is_flat = all(x.slot in places for x in operands)
            effects = effects_of(function)
            targets = [] if effects.is_norm else effects.written(own_args, own_kwargs)
            return aligned.plan(description, next(iter(targets), None), places if is_flat else None)
    found: list[Any] = []
    return lambda function, args, kwargs, values: probe.without_rule(function, args, kwargs, found)


@never_compiled_alone
def _torch_function(
    _: Any, function: Function, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if is_dynamo_compiling():
        return torch.compiler.disable(dispatch)(function, args, kwargs or {})
    return dispatch(function, args, kwargs or {})


@never_compiled_alone
def _torch_dispatch(_: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """An operator has reached the alias itself. See Note [A batch and autograd]."""
    tensors = [x for x in values_in(args, [*(kwargs or {}).values()]) if type(x) is PaddedTensor]
    data: dict[int, Any] = {
        id(x): x._detached if "_detached" in vars(x) else x._data for x in tensors
    }
    if op is torch.ops.aten.detach.default:  # as autograd saves and restores a tensor
        (x,) = tensors
        return wrapped(data[id(x)].detach(), x._layout, x._batch, has_own_history=True)
    is_gradient = in_backward()
    if is_gradient and op is torch.ops.aten.sum.dim_IntList:  # which fits it to its input
        is_gradient = all(x._layout.batch_dim is not None for x in tensors)
    if in_backward() and not is_gradient:
        refuse(
            "a backward returns a gradient that has a value for each sample, for a plain input",
            "Divide by a padded size before summing over the batch dimension, and not after.",
        )
    if not is_gradient and not all(x._layout.is_stock or x._batch.alone for x in tensors):
        refuse(f"a call that torch shows to no tensor subclass ({op}) would drop the lengths")
    with overrides_ignored():
        data |= {id(x): data[id(x)][0] for x in tensors if x._layout.is_stacked and not is_gradient}
        values = values_in(args, [*(kwargs or {}).values()])
        own = [data.get(id(x), x) for x in values]
        args, kwargs = with_values(args, kwargs or {}, own)
        return op(*args, **kwargs)


def _shortcut(function: Function) -> Function:
    """A method that does what torch would, without its argument parser.

    That takes as long as a plan, and see Note [How torch sees a size] for `view(T, N, C)`.
    """

    @never_compiled_alone
    def method(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not function_mode_active():
            return _torch_function(None, function, (), args, kwargs)
        mode = pop_function_mode()
        try:
            if type(mode) is Mode:
                return dispatch(function, args, kwargs)
        finally:
            push_function_mode(mode)
        return dispatch(function, args, kwargs)

    return method


for _name in _METHODS.split():
    setattr(PaddedTensor, _name, _shortcut(getattr(Tensor, _name)))
Mode.__torch_function__ = _torch_function  # type: ignore[method-assign]
PaddedTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment,method-assign]
PaddedTensor.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
Size.dispatch = PaddedTensor.__torch_function__
