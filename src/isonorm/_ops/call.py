"""The way from a public function to a kernel.

Checking and planning a call can cost more than its kernel, so only the first call does that:

1. The function under `@prepared` checks the arguments, and returns a `Spec` and its `Operands`.
2. `extents.py` checks the mask, lengths or offsets, and the fused steps.
3. `routing.py` picks a backend, and `autograd.py` builds a `Runner` for it, which is cached.

A later call with equal settings, and tensors of the same shapes, strides and dtypes, finds that
runner. It only checks the values of its mask or lengths, and runs it.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from operator import is_
from typing import Any, TypeAlias

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.overrides import has_torch_function

from isonorm import _reference as reference
from isonorm._core.devices import sent, stream_key
from isonorm._core.masks import as_bool, cached_lengths, checked_padding
from isonorm._core.offsets import Packed
from isonorm._core.spec import Operands, Spec
from isonorm._internals.modes import is_watched
from isonorm._kernels.backends import KERNELS
from isonorm._kernels.cache import Variants, arranger, picker, remember, variants_of

from .autograd import Runner, run_as_op, runner_for
from .extents import checked_inputs
from .overrides import Entry, as_entry, overridden
from .routing import chosen, route_for
from .steps import Output, around_torch, finish, mixes_dtypes, needs_finishing, split, with_steps

# A checked call, except that its mask or lengths are still as the user gave them.
CheckedCall: TypeAlias = tuple[Spec, Operands]
# A call that no spec describes, as a function of the input. Most call torch's own norm.
TorchFallback: TypeAlias = Callable[[Tensor], Tensor]


def prepared(check: Callable[..., CheckedCall | TorchFallback]) -> Entry:
    """Turn a function that checks and describes a call into an entry point that runs it.

    `check` takes its tensors first, with the names and order of `Operands`, and then its settings.
    The entry point also takes the fields of `Steps` after those, and a `Packed` as its mask.
    """
    parameters = list(inspect.signature(check).parameters)
    tensor_count, arity = sum(name in Operands._fields for name in parameters), len(parameters)
    as_operands = arranger(parameters, Operands._fields)

    @functools.wraps(check)
    def call(*args: Any) -> Output:
        variants: Variants | None = None
        is_intercepted = has_torch_function(args) or is_watched()
        # With fused steps, the last argument is their `Options`. An unfused activation must not
        # become part of a key, or the cache would keep all that it refers to alive.
        if not is_intercepted and (len(args) == arity or args[-1].unfused is None):
            settings = args[tensor_count:arity]
            try:
                variants = variants_of(
                    check,
                    args[0].shape,
                    get_num_threads(),
                    is_grad_enabled(),
                    chosen.backend,
                    *(settings if len(args) == arity else (*settings, args[-1])),
                    *map(type, args),
                )
            except (AttributeError, RuntimeError, TypeError):
                pass  # the input is no dense tensor, or a setting is not hashable
            else:
                for tensors_of, matches, (runner, check_padding) in variants:
                    if matches(*(tensors := tensors_of(args))):
                        return runner(check_padding(args) if check_padding else tensors)[0]

        result = overridden(call, args, {})
        return check_and_run(args, variants) if result is NotImplemented else result

    def check_and_run(args: tuple[Any, ...], variants: Variants | None) -> Output:
        own, given_steps = split(args)
        checked = check(*own)
        if not isinstance(checked, tuple):
            x, mask, *others = args
            if given_steps is None:
                return checked(x)
            if mask is None and mixes_dtypes(given_steps, x):
                # torch's norm takes one dtype. A mask of ones sends the call to the reference.
                return call(x, x.new_ones([1] * x.dim(), dtype=torch.bool), *others)
            return around_torch(checked, x, given_steps)

        spec, given = checked
        operands, steps = checked_inputs(spec, given, given_steps, args[0])
        if steps is not None:
            spec, operands = with_steps(spec, operands, steps)
            if needs_finishing(steps):
                return finish(execute(spec, operands), operands, steps)

        # A cached runner gets the arguments as they come, so the checks must have replaced none.
        if variants is None or steps is not given_steps or isinstance(given.mask, Packed):
            return execute(spec, operands)
        if _has_tensor(own[tensor_count:]) or not all(map(is_, given, as_operands((*own, None)))):
            return execute(spec, operands)

        def cache(runner: Runner, backend: str) -> None:
            check_padding = None
            if given.lengths is not None or operands.mask is not given.mask:
                check_padding = _padding_check(operands, args, tensor_count, backend)
            remember(variants, args, (runner, check_padding))

        return execute(spec, operands, cache)

    return as_entry(call)


def execute(
    spec: Spec, operands: Operands, cache: Callable[[Runner, str], None] | None = None
) -> Any:
    """The `Output` of a checked call. `cache` gets its runner, if it has one, and the backend."""
    route = route_for(spec, operands)
    if route is None:
        results = reference.compute(spec, operands)
    elif route.as_op:
        results = run_as_op(spec, operands, route.backend)
    else:
        runner = runner_for(spec, operands, route)
        if cache is not None:
            cache(runner, route.backend)
        return runner(tuple(t for t in operands if t is not None))[0]
    return (results.out, results.stream) if spec.returns_stream else results.out


def _has_tensor(setting: object) -> bool:
    """A tensor hashes by identity, so as a key it would still match after an in-place write."""
    if isinstance(setting, tuple):
        return any(map(_has_tensor, setting))
    return isinstance(setting, Tensor)


def _padding_check(
    operands: Operands, example: Sequence[object], tensor_count: int, backend: str
) -> Callable[[Sequence[object]], tuple[object, ...]]:
    """A function from arguments like `example` to the tensors that a runner takes.

    It checks the values of the lengths, or of a mask that is not yet a bool one of the input's
    rank, and converts them. `operands` are those of the example, after its checks.
    """
    is_operand = [  # lengths may be a list
        value is not None if i < tensor_count else isinstance(value, Tensor)
        for i, value in enumerate(example)
    ]
    operands_of = picker([i for i, flag in enumerate(is_operand) if flag])
    (x, padding, *_), mask = operands_of(example), operands.mask
    shape, check_on_gpu = x.shape if mask is None else mask.shape, None
    is_on_gpu = isinstance(padding, Tensor) and padding.is_cuda and padding.is_contiguous()
    if backend == "triton" and is_on_gpu and padding.dtype != torch.bool:
        like, limits = (operands.lengths, shape[2:]) if mask is None else (mask, [1])
        check_on_gpu = KERNELS[backend].checked_copy(like, limits)
    is_mask, device = mask is not None, None if x.is_cpu else x.device

    def check(args: Sequence[object]) -> tuple[object, ...]:
        x, padding, *others = operands_of(args)
        if check_on_gpu is not None:
            return x, check_on_gpu(padding), *others
        if is_mask:
            return x, as_bool(padding.view(shape)), *others
        if (lengths := cached_lengths(padding, shape)) is None:
            return x, checked_padding(x, None, padding)[1], *others
        if device is not None:
            lengths = _cached_on_device(lengths, device, stream_key(device))
        return x, lengths, *others

    return check


@functools.lru_cache(maxsize=64)
def _cached_on_device(lengths: Tensor, device: torch.device, stream: Hashable) -> Tensor:
    """The tensor can be the key, because `cached_lengths` returns the same one for equal values."""
    with torch.inference_mode(False):
        return sent(lengths, device)
