"""`torch.masked.mean`, `var` and `std`, which count their values from the input's shape.

Unlike torch's other functions, they never ask a subclass. So they are wrapped with that question.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from ..registry import Function, rule
from ..tensor import PaddedTensor, filled, mask_of, wrap_view
from .common import broadcast
from .reductions import Reduction


def masked(function: Function, *args: Any, **kwargs: Any) -> Tensor:
    original = inspect.unwrap(function)
    named = inspect.signature(original).bind(*args, **kwargs).arguments
    x, mask = named["input"], named.get("mask")
    if mask is not None:
        x = wrap_view(x, broadcast([x, mask]))
    reduction = Reduction(x, named.get("dim"), bool(named.get("keepdim")))
    valid = (mask_of(x) if mask is None else mask_of(x) & mask.bool()).expand(x.shape)
    if not reduction.padded:  # a statistic of nothing would send NaN back
        valid = valid | ~mask_of(x)
    return reduction.marked(original(**named | {"input": filled(x, 0), "mask": valid}))


def _asking(original: Function) -> Function:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        batches = [x for x in (*args, *kwargs.values()) if isinstance(x, PaddedTensor)]
        if batches:
            return handle_torch_function(function, batches, *args, **kwargs)
        return original(*args, **kwargs)

    function.__module__ = "torch.masked"  # where pickle finds it
    return function


for _name in ("mean", "var", "std"):
    setattr(torch.masked, _name, _asking(getattr(torch.masked, _name)))
    rule(getattr(torch.masked, _name))(masked)
