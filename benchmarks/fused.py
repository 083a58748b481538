"""A norm with the steps around it, forward + backward in float32, at the shapes of real models."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from isonorm import functional as ours

from .harness import OURS, Case, compiled, training_step

_U_NET = (2, 320, 64, 64), (4, 640, 32, 32), (4, 1280, 16, 16), (8, 128, 64, 64)
_RESNET = (8, 256, 56, 56), (8, 512, 28, 28), (8, 1024, 14, 14), (32, 2048, 7, 7)
_BERT = (16, 128, 768), (8, 512, 768), (8, 512, 1024)
_GATED = (1, 1024, 1536), (2, 1024, 2048), (1, 2048, 4096)  # Mamba 2 and gated linear attention


def _add_and_layer_norm(x, w, b, residual):
    stream = x + residual
    return F.layer_norm(stream, x.shape[-1:], w, b), stream


# Each has its shapes, its operands beside input, weight and bias, our call, and torch's.
_STEPS: dict[str, tuple[tuple, tuple[str, ...], Callable, Callable]] = {
    "GroupNorm + SiLU": (
        _U_NET,
        (),
        lambda x, w, b: ours.group_norm(x, 32, w, b, activation="silu"),
        lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)),
    ),
    "GroupNorm + FiLM + SiLU": (
        _U_NET,
        ("per sample", "per sample"),
        lambda x, w, b, s, t: ours.group_norm(x, 32, w, b, scale=1 + s, shift=t, activation="silu"),
        lambda x, w, b, s, t: F.silu(F.group_norm(x, 32, w, b) * (1 + s) + t),
    ),
    "BatchNorm + add + ReLU": (
        _RESNET,
        ("whole",),
        lambda x, w, b, t: ours.batch_norm(x, None, None, w, b, True, shift=t, activation="relu"),
        lambda x, w, b, t: F.batch_norm(x, None, None, w, b, True).add_(t).relu_(),
    ),
    "add + LayerNorm": (
        _BERT,
        ("whole",),
        lambda x, w, b, r: ours.layer_norm(x, x.shape[-1:], w, b, residual=r),
        lambda x, w, b, r: F.layer_norm(x + r, x.shape[-1:], w, b),
    ),
    "add + LayerNorm, with the sum": (
        _BERT,
        ("whole",),
        lambda x, w, b, r: ours.layer_norm(x, x.shape[-1:], w, b, residual=r, return_residual=True),
        _add_and_layer_norm,
    ),
    "RMSNorm × SiLU(gate)": (
        _GATED,
        ("whole",),
        lambda x, w, b, g: ours.rms_norm(x, x.shape[-1:], w, 1e-6, gate=g, activation="silu"),
        lambda x, w, b, g: F.rms_norm(x, x.shape[-1:], w, 1e-6) * F.silu(g),
    ),
}


def _case(name: str, shape: tuple[int, ...], is_last: bool, all_rivals: bool) -> Case:
    _, extents, fused, plain = _STEPS[name]
    layout = torch.channels_last if is_last else torch.contiguous_format
    x = torch.randn(shape).contiguous(memory_format=layout)
    weight, bias = torch.randn(2, shape[1 if len(shape) == 4 else -1]).unbind()
    others = [torch.randn_like(x if kind == "whole" else x[:, :, :1, :1]) for kind in extents]
    inputs = [t.clone().requires_grad_() for t in (x, weight, bias, *others)]
    wanted = [t for t in inputs if t is not inputs[2] or "RMS" not in name]
    grads = [torch.randn_like(x) for _ in range(2 if plain is _add_and_layer_norm else 1)]

    calls = {OURS: fused, "torch": plain} | (
        {"torch.compile": compiled(plain)} if all_rivals else {}
    )
    steps = {key: training_step(lambda f=f: f(*inputs), wanted, grads) for key, f in calls.items()}
    return Case((name,), f"{name} {shape}{', channels-last' * is_last}", steps)


def cases(all_rivals: bool) -> Iterator[Case]:
    for name, (shapes, *_) in _STEPS.items():
        for shape in shapes:
            for is_last in (False, True) if len(shape) == 4 else (False,):
                yield _case(name, shape, is_last, all_rivals)
