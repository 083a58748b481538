"""Cumulative sums that start again with each sample of a packed batch."""

from typing import Any

import torch
from torch import Tensor

from isonorm._internals.compiler import exporting
from isonorm._internals.modes import transform_active


def cumsum_within(values: Tensor, samples: Tensor) -> Tensor:
    """Along dimension 0, where `samples` has each position's sample.

    A compiler sees one op, or it would compile the loop again for each power of two.
    """
    if torch.compiler.is_dynamo_compiling() and not (exporting() or transform_active()):
        return _op(values, samples)
    return _by_doubling(values, samples)


def _by_doubling(values: Tensor, samples: Tensor) -> Tensor:
    """One sum over all samples would let their rounding errors and NaN mix."""
    values, reach = values.clone(memory_format=torch.contiguous_format), 1
    longest = 2**31 if torch.jit.is_tracing() else values.shape[0]  # type: ignore[attr-defined]
    while reach < longest:
        is_own = (samples[reach:] == samples[:-reach])[:, None, None]
        values = torch.cat([values[:reach], values[reach:] + values[:-reach].where(is_own, 0)])
        reach *= 2
    return values


def _save_samples(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _sum_backwards(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _op(grad.flip(0), ctx.saved_tensors[0].flip(0)).flip(0), None


_op = torch.library.custom_op("isonorm::cumsum_within", _by_doubling, mutates_args=())
_op.register_fake(lambda values, samples: values.new_empty(values.shape))
_op.register_autograd(_sum_backwards, setup_context=_save_samples)
