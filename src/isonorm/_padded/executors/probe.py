"""Operations without a rule. A trial on one sample shows whether they keep the samples apart."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core.values import known_true

from ..calls import (
    Arguments,
    Function,
    Keywords,
    Values,
    effects_of,
    name_of,
    replaced,
    values_in,
    written_by,
)
from ..context import current
from ..errors import refuse
from ..layout import padded_factors
from ..size import Size
from ..tensor import INTEGERS, PaddedTensor, batch_in, samples_of
from .loop import check_positions, note, note_error, of_sample, per_sample
from .stock import MIXES_POSITIONS, as_stock, as_stock_or_refused, has_rows_of, is_stock


def without_rule(
    function: Function, args: Arguments, kwargs: Keywords, found: list[list[int | None] | None]
) -> Any:
    """Run an operation of which nothing is known. `found` caches the answer of `_batch_dims`."""
    values = values_in(args, [*kwargs.values()])
    tensors = [x for x in values if type(x) is PaddedTensor]
    if any(x._layout.data_is_stock and x._layout.axes for x in tensors):
        is_integer = [x.dtype in INTEGERS for x in tensors[1:]]
        if any(is_integer) and batch_in(values).count > 1:
            refuse(f"{name_of(function)} gets each sample's own index into the joined samples")
    if all(x._layout.batch_dim is None for x in tensors):
        if not tensors and all(x.includes_batch for x in values if type(x) is Size):
            return as_stock(function, args, kwargs)
        return per_sample(function, args, kwargs, None)
    if all(x._layout.data_is_stock for x in tensors) and is_stock(values):
        moved_batch = functools.partial(_moved_batch, function, args, kwargs, found)
        return as_stock(function, args, kwargs, moved_batch=moved_batch)
    if batch_in(values).is_traced:
        refuse(f"{name_of(function)} must run sample by sample")
    written = [] if effects_of(function).is_norm else written_by(function, args, kwargs)
    if written and PaddedTensor not in map(type, written) and not is_stock(values):
        return per_sample(function, args, kwargs, None)  # which refuses the write
    check_positions(function, args, kwargs)
    if not found:
        found.append(_batch_dims(function, args, kwargs, values))
    if found[0] is None:
        if current.run is not None and batch_in(values).count > 1:  # even if the lengths agree
            refuse(f"cannot follow the padding through {name_of(function)}: {MIXES_POSITIONS}")
        return as_stock_or_refused(function, args, kwargs, MIXES_POSITIONS)
    note(f"{name_of(function)} has no rule")
    return per_sample(function, args, kwargs, found[0])


def _moved_batch(
    function: Function,
    args: Arguments,
    kwargs: Keywords,
    found: list[list[int | None] | None],
    index: int,
    result: Tensor,
) -> int | None:
    """The batch dimension of a stock call's result, if its shape leaves that in doubt.

    `F.linear(prototypes, pooled)` moves the batch to the last dimension, whatever the first is.
    """
    values = values_in(args, [*kwargs.values()])
    tensors, samples = [x for x in values if type(x) is PaddedTensor], batch_in(values)
    if known_true(samples.count == 1) or any(x._layout.axes for x in tensors):
        return None
    # An index that is valid in the batch could fail a device's assertion in one sample.
    has_index = any(isinstance(x, Tensor) and x.dtype in INTEGERS for x in values)
    if has_index or not effects_of(function).is_pure:
        return None
    possible = {d for d, size in enumerate(result.shape) if known_true(size % samples.count == 0)}
    if possible <= {x._layout.batch_dim for x in tensors if has_rows_of(x, result)}:
        return None
    if samples.is_traced:
        refuse(f"a graph cannot tell which dimension of {name_of(function)}'s result is the batch")
    if not found:
        found.append(_batch_dims(function, args, kwargs, values, has_run=True))
    return None if found[0] is None else found[0][index]


def _batch_dims(
    function: Function, args: Arguments, kwargs: Keywords, values: Values, has_run: bool = False
) -> list[int | None] | None:
    """Where each result has the batch, or None if the function does not keep the samples apart.

    It is tried on variants of the largest sample, alone and as a batch. That batch has a size of
    its own, which a plain argument with a row for each sample does not fit. If the call `has_run`
    on the whole batch, an error here only means that it needs the other samples.
    """
    samples = batch_in(values)
    n = max(range(samples.count), key=samples.rows.__getitem__)
    copies = 3 if samples.count == 2 else 2
    tensors = {id(x): x for x in values if type(x) is PaddedTensor}
    variants = {key: _variants(samples_of(x)[n].detach(), x, copies) for key, x in tensors.items()}
    stacked = {key: _stacked(variants[key], x) for key, x in tensors.items()}
    written = written_by(function, args, kwargs)
    scratch = {id(x): x.clone() for x in written if type(x) is not PaddedTensor}
    device = next(iter(stacked.values())).device

    def results(parts: dict[int, Tensor], copies: int) -> list[Tensor]:
        each = {key: [part.clone()] * samples.count for key, part in parts.items()}
        replace = of_sample(each, n, True, copies)
        trial_args, trial_kwargs = replaced(lambda x: scratch.get(id(x), replace(x)), args, kwargs)
        with torch.no_grad(), _same_draws(device):
            result = function(*trial_args, **trial_kwargs)
        return list(result) if isinstance(result, tuple | list) else [result]

    alone: list[list[Tensor]] = []
    try:
        alone += [results({key: xs[i] for key, xs in variants.items()}, 1) for i in range(copies)]
        together = results(stacked, copies)
    except (RuntimeError, IndexError, ValueError):
        may_have_rows = [
            type(x) is Tensor and x.dim() and len(x) % samples.count == 0 for x in values
        ]
        if has_run or alone or (any(may_have_rows) and samples.count > 1):
            return None
        note_error(function, samples, n)
        raise  # what the sample raises alone
    if any(len(each) != len(together) for each in alone):
        return None
    is_random = _is_random(function)
    dims = [_batch_dim(y, xs, is_random) for y, *xs in zip(together, *alone, strict=True)]
    return None if -1 in dims else dims


def _is_random(function: Function) -> bool:
    name = name_of(function)
    # `gumbel_softmax` is no operator, so a random one stands in for it.
    packet = getattr(torch.ops.aten, "rrelu" if "gumbel" in name else name, None)
    overloads = packet.overloads() if packet is not None and name[0] != "_" else []
    return any(torch.Tag.nondeterministic_seeded in getattr(packet, x).tags for x in overloads)


def _same_draws(device: torch.device) -> contextlib.AbstractContextManager[None]:
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def _variants(sample: Tensor, x: PaddedTensor, copies: int) -> list[Tensor]:
    """Samples with other values, which are likely to be as valid."""
    if x._layout.batch_dim is None:
        return [sample] * copies
    if sample.is_floating_point() or sample.is_complex():
        return [sample * 0.75**i for i in range(copies)]
    padded = [d for d, dim in enumerate(x._layout.dims) if padded_factors([dim])]
    return [sample.roll([i] * len(padded), padded) if padded else sample for i in range(copies)]


def _stacked(variants: list[Tensor], x: PaddedTensor) -> Tensor:
    d = x._layout.batch_dim
    return variants[0] if d is None else torch.cat(variants, d)


def _batch_dim(together: object, alone: Sequence[Tensor], is_random: bool) -> int | None:
    """The dimension along which `together` concatenates the results `alone`, or -1.

    None for a single value or anything but a tensor, which need no batch dimension.
    """
    if isinstance(together, Tensor) and together.layout is not torch.strided:
        return -1
    if not isinstance(together, Tensor) or math.prod(together.shape) == alone[0].numel() == 1:
        return None
    for d in range(together.dim()):
        shapes = {(*x.shape[:d], *x.shape[d + 1 :]) for x in (together, *alone)}
        if len(shapes) == 1 and all(x.dim() == together.dim() for x in alone):
            expected = torch.cat(list(alone), d)
            if expected.shape == together.shape and (is_random or _is_close(together, expected)):
                return d
    return -1


def _is_close(a: Tensor, b: Tensor) -> bool:
    if a.is_meta:
        return True
    if not (a.is_floating_point() or a.is_complex()):
        return torch.equal(a, b)
    tolerance = torch.finfo(a.dtype).eps ** (1 / 3)
    scale = float(b.abs().nan_to_num(0, 0, 0).max()) if b.numel() else 0
    return torch.allclose(a, b, tolerance, tolerance * scale, equal_nan=True)
