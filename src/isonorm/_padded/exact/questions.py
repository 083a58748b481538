"""Questions about a tensor, answered as each sample alone would have them answered."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from isonorm._core import torch_internals

from ..registry import Function, named
from ..rules.metadata import getters
from ..tensor import PaddedTensor
from .packing.tensor import PackedTensor, data_of
from .per_sample import PerSample
from .run import Run

_SHAPE = (*getters("shape"), *named("size"))
_COUNT = named("numel nelement")
_NBYTES = Tensor.nbytes.__get__  # type: ignore[attr-defined]
_SAME_FOR_ALL = [
    *getters("dtype device layout itemsize is_cpu is_cuda is_mps is_xpu is_xla is_meta"),
    *getters("is_nested is_sparse is_quantized is_mkldnn"),
    *named("is_floating_point is_complex element_size get_device"),
]
_RANK = (*getters("ndim"), *named("dim ndimension"))
ASKED = frozenset({*_SHAPE, *_COUNT, *_SAME_FOR_ALL, *_RANK, _NBYTES, Tensor.__len__})
_SIZES = ASKED - {*_SAME_FOR_ALL, *_RANK}


def answer(run: Run, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if type(x) is PackedTensor:
        if function not in _SIZES:
            return function(data_of(x.outline))
        x = x.outline
    kind = type(x)
    shape: Sequence[Any]
    if kind is not PaddedTensor and kind is not PerSample:
        if function not in _SIZES or not run.plain.holds(x):
            return function(*args, **kwargs)
        if function is Tensor.__len__:
            run.plain.admit((), escapes=True)
        shape = run.plain.shape_of(x)
    elif function in _SIZES or (kind is PerSample and function in _RANK):
        shape = run.shape_of(x)
    else:
        with torch_internals.subclasses_ignored():
            return function(x.parts[0] if kind is PerSample else x)
    if function in _SHAPE:
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        return torch.Size(shape) if dim is None else shape[dim]
    if function in _RANK:
        return len(shape)
    if function is Tensor.__len__:
        return int(shape[0]) if shape else len(torch.empty(()))  # torch's error
    return math.prod(
        shape, start=answer(run, Tensor.element_size, (x,), {}) if function == _NBYTES else 1
    )
