"""Where the rule of a norm would not give what torch gives a sample alone."""

from typing import Any

import torch

from isonorm._core import torch_internals

from ..errors import Refusal
from ..registry import parameters_of
from ..rules import norms
from ..rules.common import axes
from ..tensor import PaddedTensor, filled, mask_of
from .calls import Effects
from .run import Run


def require_as_alone(run: Run, rule: Any, effects: Effects, args: Any, kwargs: Any) -> None:
    named = dict(zip(effects.parameters or parameters_of(rule)[1:], args, strict=False)) | kwargs
    x = args[0] if args else named["input"]
    if type(x) is not PaddedTensor or effects.is_batch_norm:
        return
    padding = x._padding
    rank, dim = len(padding.dims), named.get("dim", named.get("axis"))
    if "normalized_shape" in named:
        shape = named["normalized_shape"]
        count = 1 if isinstance(shape, int) else len(shape)
        first = rank - count if dim is None else dim % rank
        over = list(range(first, first + count))
        padding.require_ordinary(*over)  # a constant shape does not fit every sample
    elif "soft" in effects.name:
        over = norms.softmax_axes(dim, rank)
        if rule is norms.torch_softmax:
            _require_no_empty_row(x, over[0], torch.inf if "min" in effects.name else -torch.inf)
    elif effects.name == "normalize":
        over = axes(dim, rank)
    else:
        over = list(range(1, rank))
        counts = [run.counts_of(padding.dims[d]) for d in padding.padded]
        if counts and all(1 in each for each in counts):
            raise Refusal("a sample alone may have too few values for it")
    if padding.batch_dim in over and run.samples > 1:
        raise Refusal("its statistic takes in the batch dimension")


def _require_no_empty_row(x: PaddedTensor, d: int, hidden: float) -> None:
    """Of a row of -inf, torch's softmax is NaN and ours is 0. No GPU should wait to find one."""
    with torch_internals.subclasses_ignored(), torch.no_grad():
        if x.is_cpu and x.numel() and (x.select(d, 0) == hidden).any():
            is_empty = (filled(x, hidden) == hidden).all(d) & mask_of(x).any(d)
            if is_empty.any():
                raise Refusal("a whole row of it is infinite")
