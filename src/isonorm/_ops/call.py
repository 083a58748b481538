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

from .autograd import as_op, step_for
from .routing import chosen, renamed, route

# What the checks make of a call. Its mask or lengths are still as the user gave them.
Call: TypeAlias = tuple[Spec, Operands]


def prepared(check: Callable[..., Call | Tensor]) -> Callable[..., Tensor]:
    """Turn a function that checks and describes a call into one that runs it.

    `check` takes its tensors first, with the names and order of `Operands`, and then settings. It
    returns a `Call`, or else the finished result. If it passed on every tensor as it came, it is
    not asked again about tensors like those with equal settings.
    """
    names = [name for name in inspect.signature(check).parameters if name in Operands._fields]
    count, as_operands = len(names), arranger(names, Operands._fields)

    @functools.wraps(check)
    def call(*args: Any) -> Any:
        if has_torch_function(args) and type(args[0]).__name__ != "NestedTensor":
            return handle_torch_function(call, args, *args)
        variants: Variants | None = None
        if not is_watched():
            try:
                variants = variants_of(
                    check,
                    args[0].shape,
                    get_num_threads(),
                    is_grad_enabled(),
                    chosen.backend,
                    *args[count:],
                    *map(type, args),
                )
            except (AttributeError, RuntimeError, TypeError):  # no plain shape, or no hash
                pass
            else:
                for tensors_of, matches, (step, checking) in variants:
                    if matches(*(tensors := tensors_of(args))):
                        return step(checking(args) if checking else tensors)[0]

        checked = check(*args)
        if isinstance(checked, Tensor):
            return checked
        spec, given = checked
        operands = _with_checked_padding(spec, given)
        found = route(spec.family, *operands)
        if found is None:
            return reference.compute(spec, operands).out
        if found.as_op:
            return as_op(spec, operands, found.backend)
        step = step_for(spec, operands, found)
        is_as_it_came = all(map(is_, given, as_operands((*args, None))))
        if variants is not None and is_as_it_came and not _holds_tensor(args[count:]):
            is_checked = given.lengths is None and operands.mask is given.mask
            checking = None if is_checked else _padding_check(spec, args[:count])
            remember(variants, args, (step, checking))
        return step(tuple(t for t in operands if t is not None))[0]

    return renamed(call)


def _holds_tensor(value: Any) -> bool:
    """Such a setting would still be the same key after a change in place."""
    return any(map(_holds_tensor, value)) if isinstance(value, tuple) else torch.is_tensor(value)


def _padding_check(spec: Spec, example: tuple[Any, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """From such arguments to their tensors. The padding's values are checked in every call."""
    present = picker([place for place, value in enumerate(example) if value is not None])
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
