"""The fused steps: their operands, and their formula in float64 around the oracle's norm."""

from functools import partial

import torch
import torch.nn.functional as F

from isonorm import functional as ours

from .norms import BY_NAME, EPS
from .oracle import BOUNDS, assert_within, normalized

ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def _eval_batch_norm(x, weight, bias, **options):
    mean, var = _running(x)
    return ours.batch_norm(x, mean, var, weight, bias, **options)


def _running(x):
    values = torch.linspace(0.5, 2.0, x.shape[1], dtype=torch.float64).mul(8).round().div(8)
    return values.to(x.dtype) - 1, values.to(x.dtype)


CALLS = {
    "batch": lambda x, **options: ours.batch_norm(x, None, None, training=True, **options),
    "eval-batch": _eval_batch_norm,
    "instance": ours.instance_norm,
    "group": lambda x, **options: ours.group_norm(x, 2, **options),
    "layer": lambda x, **options: ours.layer_norm(x, x.shape[-1:], **options),
    "layer-of-channels": lambda x, **options: ours.layer_norm(x, x.shape[1:2], dim=1, **options),
    "rms": lambda x, bias, **options: ours.rms_norm(x, x.shape[-1:], eps=EPS, **options),
}


def parameter_dim(name):
    return -1 if name in ("layer", "rms") else 1


def operands_for(name, x, steps, dtype=None):
    """`steps` gives each operand's extent: "whole", "sample", "shared", "position" or "number"."""
    own = parameter_dim(name) % x.dim()
    varying = {"sample": {0, own}, "shared": {own}, "number": set()}
    varying["position"] = set(range(x.dim())) - {own}
    operands = {"x": x, "weight": torch.randn(x.shape[own]).to(x.dtype), "bias": None}
    if name != "rms":
        operands["bias"] = torch.randn(x.shape[own]).to(x.dtype)
    for step, extent in steps.items():
        if extent == "whole":
            operands[step] = torch.randn_like(x, dtype=dtype)
        else:
            shape = [size if d in varying[extent] else 1 for d, size in enumerate(x.shape)]
            operands[step] = torch.randn(shape).to(dtype or x.dtype)
    return operands


def formula(name, valid, t, activation=None, weight_offset=0.0, stream_dtype=torch.float64):
    """y and h, from float64 operands by name."""
    t = {key: value for key, value in t.items() if value is not None}
    h = t["x"] + t.get("residual", 0.0)
    h = (h + (h.to(stream_dtype).double() - h).detach()).where(valid, 0.0)
    shape = [-1 if d == parameter_dim(name) % h.dim() else 1 for d in range(h.dim())]
    if name == "eval-batch":
        mean, var = (row.view(shape) for row in _running(h))
        z = (h - mean) / (var + EPS).sqrt()
    else:
        z = normalized(BY_NAME[name], h, valid)[0]
    z = z * (t["weight"].view(shape) + weight_offset) if "weight" in t else z
    z = z + t["bias"].view(shape) if "bias" in t else z
    z = z * t.get("scale", 1.0) + t.get("shift", 0.0)
    function = ACTIVATIONS.get(activation, activation) or (lambda z: z)
    y = z * function(t["gate"]) if "gate" in t else function(z)
    return y.where(valid, 0.0), h


def leaves(operands, change=lambda t: t, frozen=()):
    return {
        key: None if t is None else change(t.detach()).requires_grad_(key not in frozen)
        for key, t in operands.items()
    }


def poisoned(t, valid):
    """With NaN wherever no valid element uses it."""
    if t.dim() < valid.dim():
        return t
    return t.clone().masked_fill_(valid.sum_to_size(t.shape) == 0, torch.nan)


def assert_near(name, got, wanted):
    """Within the dtype's bound for gradients, of the largest value."""
    assert_within(name, got, wanted, wanted.abs().max().clamp_min(1), BOUNDS[got.dtype][1])


def check_steps(name, operands, mask=None, *, frozen=(), call=None, **options):
    """Compare both outputs and all gradients with the formula, with NaN in all padding."""
    x, residual = operands["x"], operands.get("residual")
    valid = torch.ones(x.shape, dtype=torch.bool) if mask is None else mask.expand(x.shape)
    given, wide = (
        leaves(operands, partial(poisoned, valid=valid), frozen),
        leaves(operands, torch.Tensor.double),
    )
    stream_dtype = (x if residual is None else residual).dtype
    settings = {key: options[key] for key in ("activation", "weight_offset") if key in options}
    wanted = formula(name, valid, wide, **settings, stream_dtype=stream_dtype)

    others = {key: t for key, t in given.items() if key != "x"}
    padding = {} if "lengths" in options else {"mask": mask}
    got = (call or CALLS[name])(given["x"], **others, **padding, **options)
    got = got if options.get("return_residual") else (got,)
    assert [t.dtype for t in got] == [x.dtype, stream_dtype][: len(got)]
    for label, ours_, exact in zip(("y", "h"), got, wanted, strict=False):
        assert (ours_[~valid] == 0).all()
        assert_near(label, ours_.detach(), exact.detach())

    names = [key for key, t in given.items() if t is not None and t.requires_grad]
    pairs = [(t, exact) for t, exact in zip(got, wanted, strict=False) if t.requires_grad]
    if not names:
        return
    upstream = [torch.randn_like(t) for t, _ in pairs]
    grads = torch.autograd.grad(
        [t for t, _ in pairs], [given[key] for key in names], [poisoned(g, valid) for g in upstream]
    )
    exact_grads = torch.autograd.grad(
        [t for _, t in pairs], [wide[key] for key in names], [g.double() for g in upstream]
    )
    for key, grad, exact in zip(names, grads, exact_grads, strict=True):
        assert (grad.dtype, grad.shape) == (given[key].dtype, given[key].shape)
        assert (grad[given[key].isnan()] == 0).all()
        assert_near(f"the gradient of {key}", grad, exact)
    for key, t in given.items():
        if t is not None:
            torch.testing.assert_close(
                t, poisoned(operands[key], valid), equal_nan=True, rtol=0, atol=0
            )
