"""The table of norms that the generic tests run over. Inputs are (N, C, *S), with an even C."""

import math
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from isonorm import functional as ours

EPS = 1e-5


class Norm(NamedTuple):
    name: str
    call: Callable  # ours: (x, weight, bias, mask) -> y
    rows: Callable  # a tensor shaped like x -> (statistics, their elements)
    formula: Callable  # torch's, on the valid elements of one statistic
    denominator: Callable | None = None  # of those elements, to scale gradient errors by
    parameter_dim: int | None = None
    has_bias: bool = False
    centred: bool = False
    fill: float = 0.0

    def parameters(self, x, dtype=None):
        """A weight and a bias in [-1, 1], or None where the norm has none."""
        return [
            (torch.rand(x.shape[self.parameter_dim]) * 2 - 1).to(dtype or x.dtype)
            if present
            else None
            for present in (self.parameter_dim is not None, self.has_bias)
        ]


def _along(dim):
    return lambda t: t.movedim(dim, -1).flatten(0, -2)


def _centred(name, call, rows, parameter_dim=1):
    # Subtracting an element is exact, and spares torch's own float64 formula a large mean.
    return Norm(
        name,
        call,
        rows,
        lambda v: F.layer_norm(v - v[0].detach(), v.shape, eps=EPS),
        lambda v: (v.var(correction=0) + EPS).sqrt(),
        parameter_dim,
        has_bias=True,
        centred=True,
    )


def _channel_layer_norm(x, weight, bias, mask):
    mask = None if mask is None else mask.movedim(1, -1)
    return ours.layer_norm(x.movedim(1, -1), x.shape[1:2], weight, bias, mask=mask).movedim(-1, 1)


CHANNEL_NORMS = [
    _centred(
        "batch",
        lambda x, w, b, m: ours.batch_norm(x, None, None, w, b, training=True, mask=m),
        lambda t: t.transpose(0, 1).flatten(1),
    ),
    _centred(
        "instance",
        lambda x, w, b, m: ours.instance_norm(x, weight=w, bias=b, mask=m),
        lambda t: t.flatten(2).flatten(0, 1),
    ),
    _centred(
        "group",
        lambda x, w, b, m: ours.group_norm(x, 2, w, b, mask=m),
        lambda t: t.reshape(2 * t.shape[0], math.prod(t.shape[1:]) // 2),
    ),
]
ROW_NORMS = [
    _centred(
        "layer", lambda x, w, b, m: ours.layer_norm(x, x.shape[-1:], w, b, mask=m), _along(-1), -1
    ),
    _centred("layer-of-channels", _channel_layer_norm, _along(1)),
    Norm(
        "rms",
        lambda x, w, b, m: ours.rms_norm(x, x.shape[-1:], w, EPS, mask=m),
        _along(-1),
        lambda v: F.rms_norm(v, v.shape, eps=EPS),
        lambda v: (v.square().mean() + EPS).sqrt(),
        parameter_dim=-1,
    ),
    Norm(
        "l2",
        lambda x, w, b, m: ours.normalize(x, dim=1, eps=EPS, mask=m),
        _along(1),
        lambda v: F.normalize(v, dim=0, eps=EPS),
        lambda v: v.norm().clamp_min(EPS),
    ),
    Norm(
        "l2-add-of-samples",
        lambda x, w, b, m: ours.normalize(
            x, dim=tuple(range(1, x.dim())), eps=0.1, mask=m, eps_mode="add"
        ),
        lambda t: t.flatten(1),
        lambda v: v / (v.norm() + 0.1),
        lambda v: v.norm() + 0.1,
    ),
]
SOFTMAXES = [
    Norm(
        "softmax",
        lambda x, w, b, m: ours.softmax(x, -1, mask=m),
        _along(-1),
        lambda v: v.softmax(0),
    ),
    Norm(
        "log-softmax",
        lambda x, w, b, m: ours.log_softmax(x, -1, mask=m),
        _along(-1),
        lambda v: v.log_softmax(0),
        fill=-torch.inf,
    ),
]
NORMS = CHANNEL_NORMS + ROW_NORMS + SOFTMAXES
BY_NAME = {norm.name: norm for norm in NORMS}


def each(norms=NORMS):
    return pytest.mark.parametrize("norm", norms, ids=lambda norm: norm.name)
