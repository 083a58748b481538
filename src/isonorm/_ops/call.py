"""The way from a public function to a kernel: check once, and then only look up and launch."""

import functools
import inspect
from collections.abc import Callable, Hashable
from operator import is_
from typing import Any, TypeAlias

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.overrides import has_torch_function

from isonorm import _reference as reference
from isonorm._core.devices import sent, stream_of
from isonorm._core.masks import as_bool, checked_padding, good_lengths
from isonorm._core.offsets import Packed
from isonorm._core.spec import Operands, Spec
from isonorm._internals.modes import is_watched
from isonorm._kernels.backends import KERNELS
from isonorm._kernels.cache import Variants, arranger, picker, remember, variants_of

from .autograd import Step, as_op, returned, step_for
from .extents import checked_extent
from .overrides import Entry, as_entry, overridden
from .routing import chosen, route_for
from .steps import Steps, around_torch, finish, mixes_dtypes, needs_finishing, split, with_steps

# What the checks make of a call. Its mask or lengths are still as the user gave them.
Call: TypeAlias = tuple[Spec, Operands]
# A call that is left to one of torch's own functions, as a function of the input.
Torchs: TypeAlias = Callable[[Tensor], Tensor]


def prepared(check: Callable[..., Call | Torchs]) -> Entry:
    """Turn a function that checks and describes a call into one that runs it.

    `check` takes its tensors first, with the names and order of `Operands`, and then settings. If
    it passed on every tensor as it came, it is not asked again about tensors like those with equal
    settings. The function that is returned also takes the fields of `Steps`, after those, and
    a `Packed` in the place of its mask.
    """
    parameters = list(inspect.signature(check).parameters)
    count, arity = sum(name in Operands._fields for name in parameters), len(parameters)
    as_operands = arranger(parameters, Operands._fields)

    @functools.wraps(check)
    def call(*args: Any) -> Any:
        variants: Variants | None = None
        is_seen = has_torch_function(args) or is_watched()
        # An unfused activation is no key: the cache would keep all that it refers to alive.
        if not is_seen and (len(args) == arity or args[-1].unfused is None):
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

        result = overridden(call, args, {})
        return checking_call(args, variants) if result is NotImplemented else result

    def checking_call(args: tuple[Any, ...], variants: Variants | None) -> Any:
        own, given_steps = split(args)
        checked = check(*own)
        if not isinstance(checked, tuple):
            return _left_to_torch(call, checked, given_steps, args)
        spec, given = checked
        operands, steps = checked_extent(spec, given, given_steps, args[0])
        if steps is not None:
            spec, operands = with_steps(spec, operands, steps)
            if needs_finishing(steps):
                return finish(execute(spec, operands), operands, steps)
        if variants is None or steps is not given_steps or isinstance(given.mask, Packed):
            return execute(spec, operands)
        if _holds_tensor(own[count:]) or not all(map(is_, given, as_operands((*own, None)))):
            return execute(spec, operands)
        is_checked = given.lengths is None and operands.mask is given.mask

        def keep(step: Step, backend: str) -> None:
            checking = None if is_checked else _padding_check(operands, args, count, backend)
            remember(variants, args, (step, checking))

        return execute(spec, operands, keep)

    return as_entry(call)


def execute(spec: Spec, operands: Operands, keep: Callable[[Step, str], None] | None = None) -> Any:
    """Run a checked call. `keep` gets its step, if kernels run it directly."""
    found = route_for(spec, operands)
    if found is None:
        return returned(spec, reference.compute(spec, operands))
    if found.as_op:
        return returned(spec, as_op(spec, operands, found.backend))
    step = step_for(spec, operands, found)
    if keep is not None:
        keep(step, found.backend)
    return step(tuple(t for t in operands if t is not None))[0]


def _left_to_torch(call: Callable[..., Any], norm: Torchs, steps: Steps | None, args: Any) -> Any:
    """torch's function has one dtype, so a mask of ones takes a call with two to the reference."""
    x, mask, *others = args
    if steps is None:
        return norm(x)
    if mask is None and mixes_dtypes(steps, x):
        return call(x, x.new_ones([1] * x.dim(), dtype=torch.bool), *others)
    return around_torch(norm, x, steps)


def _holds_tensor(value: Any) -> bool:
    """Such a setting would still be the same key after a change in place."""
    return any(map(_holds_tensor, value)) if isinstance(value, tuple) else torch.is_tensor(value)


def _padding_check(
    operands: Operands, example: tuple[Any, ...], count: int, backend: str
) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """From such arguments to their tensors. The padding's values are checked in every call.

    Lengths may be a list, so among the first `count` arguments all that are given count.
    """
    is_given = [v is not None if i < count else torch.is_tensor(v) for i, v in enumerate(example)]
    present = picker([place for place, given in enumerate(is_given) if given])
    (x, given, *_), mask = present(example), operands.mask
    shape, on_kernel = x.shape if mask is None else mask.shape, None
    is_usual = isinstance(given, Tensor) and given.is_cuda and given.is_contiguous()
    if backend == "triton" and is_usual and given.dtype != torch.bool:
        like, limits = (operands.lengths, shape[2:]) if mask is None else (mask, [1])
        on_kernel = KERNELS[backend].checked_copy(like, limits)
    is_mask, device = mask is not None, None if x.is_cpu else x.device

    def check(args: tuple[Any, ...]) -> tuple[Any, ...]:
        x, given, *others = present(args)
        if on_kernel is not None:
            return x, on_kernel(given), *others
        if is_mask:
            return x, as_bool(given.view(shape)), *others
        if (lengths := good_lengths(given, shape)) is None:
            return x, checked_padding(x, None, given)[1], *others
        if device is not None:
            lengths = _sent_once(lengths, device, stream_of(device))
        return x, lengths, *others

    return check


@functools.lru_cache(maxsize=64)
def _sent_once(lengths: Tensor, device: torch.device, stream: Hashable) -> Tensor:
    """`good_lengths` gives the same tensor for the same values."""
    with torch.inference_mode(False):
        return sent(lengths, device)
