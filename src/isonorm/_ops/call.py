"""The way from a public function to a kernel: check once, and then only look up and launch."""

import functools
import inspect
from collections.abc import Callable
from operator import is_
from typing import Any, TypeAlias

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.overrides import handle_torch_function, has_torch_function

from isonorm import _reference as reference
from isonorm._core.masks import checked_mask, checked_padding
from isonorm._core.spec import CHANNEL, ROW, Operands, Spec
from isonorm._core.statistics import CENTRED, RMS
from isonorm._core.torch_internals import is_watched
from isonorm._kernels.cache import Variants, arranger, picker, remember, variants_of

from .autograd import as_op, returned, step_for
from .routing import chosen, renamed, route
from .steps import around_torch, check_steps, finish, needs_finishing, split, with_steps

# What the checks make of a call. Its mask or lengths are still as the user gave them.
Call: TypeAlias = tuple[Spec, Operands]
# A call that is left to one of torch's own functions, as a function of the input.
Torchs: TypeAlias = Callable[[Tensor], Tensor]


def prepared(check: Callable[..., Call | Torchs]) -> Callable[..., Any]:
    """Turn a function that checks and describes a call into one that runs it.

    `check` takes its tensors first, with the names and order of `Operands`, and then settings. If
    it passed on every tensor as it came, it is not asked again about tensors like those with equal
    settings. The function that is returned also takes the fields of `Steps`, after those.
    """
    parameters = list(inspect.signature(check).parameters)
    count, arity = sum(name in Operands._fields for name in parameters), len(parameters)
    as_operands = arranger(parameters, Operands._fields)

    @functools.wraps(check)
    def call(*args: Any) -> Any:
        if has_torch_function(args) and type(args[0]).__name__ != "NestedTensor":
            return handle_torch_function(call, args, *args)
        variants: Variants | None = None
        # An unfused activation is no key: the cache would keep all that it refers to alive.
        if not is_watched() and (len(args) == arity or args[-1].unfused is None):
            try:
                variants = variants_of(
                    check,
                    args[0].shape,
                    get_num_threads(),
                    is_grad_enabled(),
                    chosen.backend,
                    *(args[count:] if len(args) == arity else (*args[count:arity], args[-1])),
                    *map(type, args),
                )
            except (AttributeError, RuntimeError, TypeError):  # no plain shape, or no hash
                pass
            else:
                for tensors_of, matches, (step, checking) in variants:
                    if matches(*(tensors := tensors_of(args))):
                        return step(checking(args) if checking else tensors)[0]

        own, steps = split(args)
        checked = check(*own)
        if steps is not None:
            check_steps(steps, args[0])
        if not isinstance(checked, tuple):
            return checked(args[0]) if steps is None else around_torch(checked, args[0], steps)
        spec, given = checked if steps is None else with_steps(*checked, steps)
        operands = _with_checked_padding(spec, given)
        is_whole = steps is None or not needs_finishing(steps)
        found = route(spec.family, *operands)
        if found is None:
            result = returned(spec, reference.compute(spec, operands))
        elif found.as_op:
            result = returned(spec, as_op(spec, operands, found.backend))
        else:
            step = step_for(spec, operands, found)
            is_as_it_came = is_whole and all(map(is_, checked[1], as_operands((*own, None))))
            if variants is not None and is_as_it_came and not _holds_tensor(own[count:]):
                is_checked = given.lengths is None and operands.mask is given.mask
                checking = None if is_checked else _padding_check(spec, args, count)
                remember(variants, args, (step, checking))
            result = step(tuple(t for t in operands if t is not None))[0]
        return result if steps is None or is_whole else finish(result, operands, steps)

    return renamed(call)


def _holds_tensor(value: Any) -> bool:
    """Such a setting would still be the same key after a change in place."""
    return any(map(_holds_tensor, value)) if isinstance(value, tuple) else torch.is_tensor(value)


def _padding_check(
    spec: Spec, example: tuple[Any, ...], count: int
) -> Callable[[Any], tuple[Any, ...]]:
    """From such arguments to their tensors. The padding's values are checked in every call.

    Lengths may be a list, so among the first `count` arguments all that are given count.
    """
    is_given = [v is not None if i < count else torch.is_tensor(v) for i, v in enumerate(example)]
    present = picker([place for place, given in enumerate(is_given) if given])
    has_mask, implied = example[1] is not None, _implied_dims(spec)

    def check(args: tuple[Any, ...]) -> tuple[Any, ...]:
        x, padding, *others = present(args)
        if has_mask:
            return x, checked_mask(x, padding, implied), *others
        return x, checked_padding(x, None, padding)[1], *others

    return check


def _with_checked_padding(spec: Spec, operands: Operands) -> Operands:
    x, mask, lengths, *others = operands
    if mask is None and lengths is None:
        return operands
    return Operands(x, *checked_padding(x, mask, lengths, _implied_dims(spec)), *others)


def _implied_dims(spec: Spec) -> tuple[int, ...]:
    """Those that a mask may lack."""
    if spec.family == CHANNEL:
        return (1,)
    return spec.dims if spec.family == ROW and spec.rule in (CENTRED, RMS) else ()
