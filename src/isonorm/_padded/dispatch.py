"""The way from a torch function to its plan: decide once, then only look up and launch.

Note [A torch call on a PaddedTensor]
Take `F.linear(x, weight)`, where `x` is a `PaddedTensor` of shape (N, T, C).

1. torch calls `_torch_function` below, through `PaddedTensor`, or under `exact` through `Mode`.
2. `dispatch` lists the call's values, `[x, weight]`, and makes a key of the function, the layout
   of `x` and the shape of `weight`. The key has the number of samples but no length, so a plan
   serves all batches of that size.
3. If `PLANS` lacks the key, `planner.py` asks the rule in `rules/products.py`. That describes the
   call as `Aligned`, with N and T kept apart. So the planner picks `executors/packed.py`.
4. The plan calls `F.linear(x._data, weight)`, and gives the result a layout and the batch of `x`.
"""

import numbers
from collections.abc import Iterable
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

from .batch import Batch
from .calls import Arguments, Function, Keywords, Values, effects_of, name_of, replaced, values_in
from .context import Mode, current
from .errors import COUNTS, NO_EXAMPLE, PaddingError, refuse
from .layout import BATCH
from .planner import make_plan, size_relations, with_effects
from .registry import PLANS
from .rules.factories import FACTORIES, stack_samples
from .rules.packed_sequences import pad_samples
from .size import Count, Size
from .tensor import PaddedTensor, from_data
from .views import marked_as_arange

_MOST_PLANS = 4096
_CONSTANTS = frozenset({int, float, str, type(None), type(...), torch.dtype, torch.device})
_DIRECT_METHODS = """
    view reshape expand repeat new_empty new_ones new_zeros transpose permute unsqueeze contiguous
    to mean pow __getitem__ __add__ __mul__ __neg__
"""


@never_compiled_alone
def _torch_function(
    _: object,
    function: Function,
    types: object,
    args: Arguments = (),
    kwargs: Keywords | None = None,
) -> object:
    if is_dynamo_compiling():
        return torch.compiler.disable(dispatch)(function, args, kwargs or {})
    return dispatch(function, args, kwargs or {})


def dispatch(function: Function, args: Arguments, kwargs: Keywords) -> Any:
    key: list[object] = [function]
    values: Values = []
    sized: list[Batch | Size] = []
    _collect(args, key, values, sized)
    if kwargs:
        key += kwargs
        _collect(kwargs.values(), key, values, sized)
    trace = current.trace
    if trace is not None and trace.operators and inside_function_forward():
        refuse("it calls an autograd.Function, whose backward the graph would lose")
    if not sized:
        return _on_plain_tensors(function, args, kwargs, Count in key)
    if is_tracing():
        raise PaddingError(NO_EXAMPLE)
    if trace is not None:  # a graph's shapes are symbols, which cannot be hashed
        return make_plan(function, args, kwargs, values)(function, args, kwargs, values)
    first = sized[0]
    if type(first) is Batch and (len(sized) == 1 or sized.count(first) == len(sized)):
        key.append(first.key)
    else:
        key += size_relations(sized)
    hashable = tuple(key)
    plan = PLANS.get(hashable)
    if plan is None:
        if len(PLANS) >= _MOST_PLANS:
            PLANS.clear()
        plan = PLANS[hashable] = make_plan(function, args, kwargs, values)
    return plan(function, args, kwargs, values)


def _collect(
    items: Iterable[Any], key: list[object], values: Values, sized: list[Batch | Size]
) -> None:
    """Add all that a plan may depend on to `key`, and all that has lengths to `sized`."""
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
                key.append(BATCH)  # marks the first tensor's length, without `size_relations`
            else:
                key.append(kind)
                sized.append(x)
        elif kind is bool:
            key += kind, x
        elif kind is Count:
            key += kind, x, x.samples
        elif kind is slice:
            key.append(kind)
            _collect((x.start, x.stop, x.step), key, values, sized)
        elif issubclass(kind, (tuple, list)):
            key += kind, len(x)
            _collect(x, key, values, sized)
        elif issubclass(kind, Tensor):
            key += kind, tuple(map(example_size, x.shape))
            values.append(x)
        else:  # no rule looks into other objects
            key += kind, x if issubclass(kind, numbers.Number) else None


def _on_plain_tensors(
    function: Function, args: Arguments, kwargs: Keywords, has_count: bool
) -> object:
    """A call without lengths. Under `exact` it may still make a batch, as `zeros(N)`, or write."""
    run, effects = current.run, effects_of(function)
    if run is None:
        with subclasses_ignored():
            return function(*args, **kwargs)
    if has_count and run.alone and effects.in_place and "add" in name_of(function):
        refuse(COUNTS)
    if has_count and function in FACTORIES and not run.alone:
        return FACTORIES[function](function, *args, **kwargs)
    if function in (torch.stack, torch.cat) and args and not run.alone and "axis" not in kwargs:
        return stack_samples(function, *args, **kwargs)
    if function is PAD_SEQUENCE and not run.alone:
        return pad_samples(function, run.count, *args, **kwargs)
    if effects.is_pure and "out" not in kwargs:
        is_arange = function is torch.arange and len(args) == 1 and "end" not in kwargs
        result = function(*args, **kwargs)
        return marked_as_arange(result) if is_arange else result
    step = with_effects(lambda *_: function(*args, **kwargs), function, args, kwargs)
    return step(function, args, kwargs, values_in(args, [*kwargs.values()]))


@never_compiled_alone
def _torch_dispatch(
    _: object, op: Function, types: object, args: Arguments = (), kwargs: Keywords | None = None
) -> object:
    """An operator has bypassed `__torch_function__`. See Note [A batch and autograd]."""
    kwargs = kwargs or {}
    tensors = [x for x in values_in(args, [*kwargs.values()]) if type(x) is PaddedTensor]
    data = {id(x): x._detached if "_detached" in vars(x) else x._data for x in tensors}
    if op is torch.ops.aten.detach.default:  # as autograd saves and restores a tensor
        (x,) = tensors
        return from_data(data[id(x)].detach(), x._layout, x._batch, has_own_history=True)
    is_gradient = in_backward()
    if is_gradient:
        is_summed = op is torch.ops.aten.sum.dim_IntList  # by autograd, to the input's shape
        if is_summed and any(x._layout.batch_dim is None for x in tensors):
            refuse(
                "a backward returns a gradient that has a value for each sample, for a plain input",
                "Divide by a padded size before summing over the batch dimension, and not after.",
            )
    elif not all(x._layout.data_is_stock or x._batch.alone for x in tensors):
        refuse(f"a call that torch shows to no tensor subclass ({op}) would drop the lengths")
    with overrides_ignored():
        data |= {id(x): data[id(x)][0] for x in tensors if x._layout.is_stacked and not is_gradient}
        args, kwargs = replaced(lambda x: data.get(id(x), x), args, kwargs)
        return op(*args, **kwargs)


def _direct_method(function: Function) -> Function:
    """A method that calls `dispatch` without going through torch's argument parser.

    The parser takes as long as a plan, and can reject `view(T, N, C)`: see
    Note [How torch sees a size]. As torch does, the method leaves our mode while the plan runs.
    """

    @never_compiled_alone
    def method(*args: object, **kwargs: object) -> object:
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


# The rules import these classes, so their hooks can only be set here.
for _name in _DIRECT_METHODS.split():
    setattr(PaddedTensor, _name, _direct_method(getattr(Tensor, _name)))
Mode.__torch_function__ = _torch_function  # type: ignore[method-assign]
PaddedTensor.__torch_function__ = classmethod(_torch_function)  # type: ignore[assignment,method-assign]
PaddedTensor.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
Size.dispatch = PaddedTensor.__torch_function__
