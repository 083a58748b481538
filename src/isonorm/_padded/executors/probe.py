"""Operations without a rule, which a trial on one sample shows to keep the samples apart or not."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..calls import Arguments, Function, Keywords, effects_of, name_of, replaced, values_in
from ..context import current
from ..errors import refuse
from ..layout import padded_factors
from ..size import Size
from ..tensor import PaddedTensor, batch_in, samples_of
from .loop import check_positions, note, note_error, of_sample, per_sample
from .stock import as_stock, as_stock_or_refused, is_stock


def without_rule(function: Function, args: Arguments, kwargs: Keywords, found: list[Any]) -> Any:
    """Run an operation of which nothing is known. `found` keeps what `_batch_dims` has found."""
    values = values_in(args, [*kwargs.values()])
    tensors = [x for x in values if type(x) is PaddedTensor]
    if any(x._layout.is_stock and x._layout.axes for x in tensors):
        is_integer = [x.dtype in (torch.int32, torch.int64) for x in tensors[1:]]
        if any(is_integer) and batch_in(values).count > 1:
            refuse(f"{name_of(function)} gets each sample's own index into the joined samples")
    if all(x._layout.batch_dim is None for x in tensors):
        if not tensors and all(x.joined for x in values if type(x) is Size):
            return as_stock(function, args, kwargs)
        return per_sample(function, args, kwargs, None)
    if all(x._layout.is_stock for x in tensors) and is_stock(values):
        return as_stock(function, args, kwargs)
    if batch_in(values).is_traced:
        refuse(f"{name_of(function)} must run sample by sample")
    written = [] if effects_of(function).is_norm else _targets(function, args, kwargs)
    if written and PaddedTensor not in map(type, written) and not is_stock(values):
        return per_sample(function, args, kwargs, None)  # for its error
    check_positions(function, args, kwargs)
    if not found:
        found.append(_batch_dims(function, args, kwargs, values))
    if found[0] is None:
        why = "it combines samples of different sizes, position by position"
        if current.run is not None and batch_in(values).count > 1:  # even if the lengths agree
            refuse(f"cannot follow the padding through {name_of(function)}: {why}")
        return as_stock_or_refused(function, args, kwargs, why)
    note(f"{name_of(function)} has no rule")
    return per_sample(function, args, kwargs, found[0])


def _targets(function: Function, args: Arguments, kwargs: Keywords) -> list[Any]:
    return values_in(effects_of(function).written(args, kwargs))


def _batch_dims(
    function: Function, args: Arguments, kwargs: Keywords, values: list[Any]
) -> list[int | None] | None:
    """Where each result has the batch, or None if the function does not keep the samples apart.

    It is tried on variants of the largest sample, alone and as a batch. That batch has a size of
    its own, which a plain argument with a row for each sample does not fit.
    """
    samples = batch_in(values)
    n = max(range(samples.count), key=samples.rows.__getitem__)
    copies = 3 if samples.count == 2 else 2
    tensors = {id(x): x for x in values if type(x) is PaddedTensor}
    own = {key: samples_of(x)[n].detach() for key, x in tensors.items()}
    variants = {key: _variants(own[key], x, copies) for key, x in tensors.items()}
    stacked = {key: _stacked(variants[key], x) for key, x in tensors.items()}

    def results(parts: dict[int, Tensor], copies: int) -> list[Any]:
        each = {key: [part.clone()] * samples.count for key, part in parts.items()}
        replace = of_sample(each, n, True, copies)
        own_args, own_kwargs = replaced(lambda x: spare.get(id(x), replace(x)), args, kwargs)
        with torch.no_grad(), _same_draws(next(iter(own.values())).device):
            result = function(*own_args, **own_kwargs)
        return list(result) if isinstance(result, tuple | list) else [result]

    spare = {
        id(x): x.clone() for x in _targets(function, args, kwargs) if type(x) is not PaddedTensor
    }
    alone: list[list[Any]] = []
    try:
        alone += [results({key: xs[i] for key, xs in variants.items()}, 1) for i in range(copies)]
        together = results(stacked, copies)
    except (RuntimeError, IndexError, ValueError):
        may_have_rows = [
            type(x) is Tensor and x.dim() and len(x) % samples.count == 0 for x in values
        ]
        if alone or (any(may_have_rows) and samples.count > 1):
            return None
        note_error(function, samples, n)
        raise  # what the sample raises alone
    if any(len(each) != len(together) for each in alone):
        return None
    is_random = torch.Tag.nondeterministic_seeded in _tags(function)
    dims = [_batch_dim(y, xs, is_random) for y, *xs in zip(together, *alone, strict=True)]
    return None if -1 in dims else dims


def _tags(function: Function) -> list[Any]:
    name = name_of(function)
    packet = getattr(torch.ops.aten, "rrelu" if "gumbel" in name else name, None)
    overloads = packet.overloads() if packet is not None and name[0] != "_" else []
    return [tag for overload in overloads for tag in getattr(packet, overload).tags]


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


def _batch_dim(together: Any, alone: Sequence[Any], is_random: bool) -> int | None:
    """The dimension along which `together` joins the results `alone`, or -1 if there is none."""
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
