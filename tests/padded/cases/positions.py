"""Cases that keep positions apart, or only move them."""

import torch
import torch.nn.functional as F
from torch import nn

from .parts import (
    accumulate,
    after,
    assigned,
    frames,
    heads,
    layer,
    shorter,
    tokens,
)

UNARY = """
    abs neg square sin cos sinh cosh tanh atan asinh exp exp2 expm1 erf erfc sigmoid relu floor
    ceil round trunc frac sign sinc nan_to_num isnan isfinite signbit
"""
POSITIVE = "sqrt rsqrt log log2 log10 log1p reciprocal lgamma digamma"
ACTIVATIONS = """
    relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh softplus
    softsign logsigmoid tanhshrink hardshrink softshrink
"""
BINARY = "add sub mul div maximum minimum atan2 hypot logaddexp remainder fmod copysign lt ge eq"

ELEMENTWISE = {
    **{f"torch.{n}": lambda x, p, n=n: getattr(torch, n)(x) for n in UNARY.split()},
    **{f"{n}_": lambda x, p, n=n: getattr(x.exp().clone(), n + "_")() for n in POSITIVE.split()},
    **{f"F.{n}": lambda x, p, n=n: getattr(F, n)(x) for n in ACTIVATIONS.split()},
    **{f"x.{n}": lambda x, p, n=n: getattr(x, n)(x.cos() + 2) for n in BINARY.split()},
    **{f"p.{n}": lambda x, p, n=n: getattr(p(4, 1), n)(x.exp()) for n in BINARY.split()},
    "operators": lambda x, p: (
        (1 - x) * 2 / (3 + x**2) + 2**-x + 1 / x.exp() + abs(x) % 2 - x.detach() // 1
    ),
    "logic": lambda x, p: ~(x > 0) & (x != 1) | (x <= -1) ^ (x == 2),
    "integer division": lambda x, p: 7 // (tokens(x) + 1) + 7 % (tokens(x) + 1),
    "keywords": lambda x, p: torch.add(input=x, other=p(4, 1), alpha=2).clamp(min=p(1), max=None),
    "scalar parameter": lambda x, p: x.exp() ** p() + p() / x.exp() + x * p(),
    "positions": lambda x, p: x * p(4, 64)[:, : x.size(-1)] + torch.arange(x.size(-1)),
    "per-sample scale": lambda x, p: x / (x.square().mean(-1, keepdim=True) + 1),
    "per-frame scale": lambda x, p: x / x.exp().sum(1, keepdim=True),
    "outer": lambda x, p: x[..., None].exp() / shorter(x)[..., None, :].exp(),
    "outer product": lambda x, p: x[..., None] * shorter(x)[..., None, :],
    "where": lambda x, p: torch.where(x > 0, x, p(4, 1)) + x.where(x < 0, 1.0),
    "masked_fill": lambda x, p: p(4, 1).expand_as(x).masked_fill(x > 0, 2.0),
    "lerp": lambda x, p: torch.lerp(x, x.cos(), p(4, 1)) + torch.addcmul(p(4, 1), x, x, value=2),
    "in place": lambda x, p: F.silu(x.clone().mul_(p(4, 1)).add_(x).div_(2), inplace=True),
    "in-place layer": lambda x, p: nn.ReLU(inplace=True)(x + 0),
    "write to a view": lambda x, p: after(x, lambda y: y[:, :2].add_(1).tanh_()),
    "write to a shorter view": lambda x, p: after(x, lambda y: y[..., :-2].mul_(p(4, 1))),
    "write through data": lambda x, p: after(x, lambda y: y.data.add_(1)).sum(-1),
    "plain accumulator": accumulate,
    "casts": lambda x, p: x.to("cpu", torch.complex128).real.type_as(x).double().contiguous(),
    "likes": lambda x, p: (torch.ones_like(x) + torch.full_like(x, 2)).sum(-1) + x.new_ones(1),
    "complex": lambda x, p: torch.view_as_real(torch.polar(x.exp(), x) * 2j),
    "broadcast_tensors": lambda x, p: torch.broadcast_tensors(x[:, :1], p(4, 1)),
    "distributions": lambda x, p: torch.distributions.Normal(x, x.exp()).log_prob(p(4, 1)),
    "prelu": layer(nn.PReLU, 4),
    "dropout, off": lambda x, p: F.dropout(F.dropout1d(x, 0.5, False), 0.0),
}

VIEWS = {
    "permute": lambda x, p: (
        x.permute(2, 0, 1).movedim(0, -1).mT.swapaxes(0, -1).permute(dims=(2, 1, 0))
    ),
    "squeeze": lambda x, p: x[:, None, :1].unsqueeze(-1).squeeze(1).squeeze((1, -1)).squeeze(()),
    "split heads": lambda x, p: heads(x).transpose(1, 2).reshape(x.size(0), x.size(2), -1),
    "rows": lambda x, p: F.linear(frames(x).reshape(-1, 4), p(3, 4)).view(x.size(0), -1, 3),
    "rows, kept": lambda x, p: frames(x).flatten(0, 1),
    "channels into the batch": lambda x, p: F.conv1d(x.reshape(-1, 1, x.size(2)), p(1, 1, 3)).view(
        x.size(0), 4, -1
    ),
    "one feature": lambda x, p: F.linear(x[:, 0].reshape(-1, 1), p(3, 1)),
    "flatten": lambda x, p: x.flatten(1).softmax(1).view_as(x),
    "interleave": lambda x, p: F.conv1d(frames(x).reshape(x.size(0), 1, -1), p(1, 1, 3)),
    "stack frames": lambda x, p: frames(x.repeat_interleave(2, -1)[..., 2:]).reshape(
        x.size(0), -1, 8
    ),
    "expand": lambda x, p: x[:, :1].expand(-1, 3, -1) + x[:, :1].repeat(1, 3, 1),
    "repeat samples": lambda x, p: x.repeat_interleave(2, 0)[..., -2:],
    "slices": lambda x, p: (
        x[..., 2:],
        x[..., :9],
        x[:, 1:3, :-2],
        x[..., 1:-1:3],
        x[..., -3:],
        x[..., -12:-1:2],
    ),
    "positions": lambda x, p: (
        x[..., 0],
        x[:, 1, 2],
        x[..., -1],
        x.select(2, -2),
        x[:, None, -1, -3],
    ),
    "narrow": lambda x, p: (x.narrow(2, 1, 3), x.narrow(-1, -3, 3), x.narrow(1, 1, 2)),
    "look up features": lambda x, p: (
        x[:, [3, 0]],
        x.index_select(1, torch.tensor([1])),
        x[:, torch.arange(4) > 1],
    ),
    "look up positions": lambda x, p: x[torch.arange(x.size(0)), :, x[:, 0].argmax(-1)],
    "look up a table": lambda x, p: p(5, 3)[tokens(x)],
    "gather": lambda x, p: (
        x.gather(1, tokens(x)[:, None]),
        x.gather(2, x.argmin(2, keepdim=True)),
    ),
    "set a slice": lambda x, p: after(
        x, lambda y: y.__setitem__((..., slice(1, None)), x[..., :-1] * p(1))
    ),
    "set a shorter slice": lambda x, p: after(x, lambda y: y.__setitem__((..., slice(-2)), 3.0)),
    "set a position": lambda x, p: after(x, lambda y: y.__setitem__((..., 0), p(4))),
    "set by a mask": lambda x, p: after(frames(x), lambda y: y.__setitem__(x[:, 0] > 0, p(4))),
    "cat features": lambda x, p: torch.cat(
        [x, x.mean(-1, keepdim=True).expand(-1, -1, x.size(2)), x], 1
    ),
    "cat a class token": lambda x, p: torch.cat([p(1, 4, 1).expand(x.size(0), -1, -1), x], dim=-1),
    "cat in time": lambda x, p: torch.concat([x, x[..., :2].amax(2, True), shorter(x), x], axis=2),
    "stack": lambda x, p: (torch.stack([x, x.cos()], -1), torch.stack([x, x]).sum(0)),
    "split": lambda x, p: (
        *x.split([1, 3], 1),
        *x.chunk(2, dim=-2),
        *torch.split(x, 3, dim=1),
        *x.unbind(1),
    ),
    "flip": lambda x, p: (x.flip(-1), torch.flip(x, (1, 2))),
    "roll": lambda x, p: (x.roll(2, -1), x.roll((1, -3), (1, 2))),
    "scans": lambda x, p: (
        x.cumsum(-1),
        x.cumprod(2),
        x.cumsum(1),
        *x.cummax(-1),
        x.logcumsumexp(-1),
        x.diff(),
    ),
    "triangle": lambda x, p: (frames(x) @ x).triu(1),
    "sort": lambda x, p: (
        *x.sort(),
        *x.sort(1),
        x.argsort(descending=True),
        *x.topk(2),
        *x.topk(2, 1),
    ),
    "fft of features": lambda x, p: torch.fft.irfft(torch.fft.rfft(x, dim=1) * 2, dim=1),
    "assignment from the end": lambda x, p: (
        assigned(x, (..., -1), p(4)),
        assigned(x, (..., slice(-2, None)), x[..., :2].cos()),
        assigned(x, (slice(None), 1, slice(-3, -1)), 0.0),
    ),
    "assignment by tensors": lambda x, p: (
        assigned(x, (slice(None), [0, 2]), x[:, 2:] * p(2, 1)),
        assigned(x, (slice(None), torch.tensor([True, False, True, False])), 0.0),
        assigned(x, (torch.arange(len(x)), slice(None), x[:, 0].argmax(1)), p(4)),
        assigned(x, torch.ones(len(x), dtype=torch.bool), p(4, 1)),
    ),
    "scatter": lambda x, p: (
        torch.zeros(x.shape).scatter_(1, x.argmax(1, True), 1.0),
        torch.scatter(x, 1, x.topk(2, 1).indices, x.topk(2, 1).values.softmax(1)),
        x.clone().scatter_add_(1, x.argsort(1) // 2, x * p(4, 1)),
    ),
    "scatter with reduce": lambda x, p: x.detach().scatter(
        1, x.argsort(1) // 2, 2.0, reduce="multiply"
    ),
    "at least": lambda x, p: (torch.atleast_1d(x), *torch.atleast_3d(x[:, 0], x)),
    "masked": lambda x, p: (
        torch.masked.mean(x, 2),
        torch.masked.var(x, 1),
        torch.masked.std(x, -1, mask=x > -9),
    ),
    "gather from the start": lambda x, p: (
        x.gather(2, x.argmax(2, True)[:, :2]),
        x.gather(1, torch.ones(len(x), 2, 1).long()),
    ),
    "views in place": lambda x, p: (x * p(4, 1)).unsqueeze_(1).transpose_(2, 3).squeeze_(1),
    "hstack": lambda x, p: torch.hstack([x, x.cos()]),
    "look-ups": lambda x, p: (
        torch.bucketize(x, torch.tensor([0.0, 1.0])),
        torch.isin(tokens(x), torch.tensor([0, 2])),
    ),
    "pairwise distance": lambda x, p: (
        F.pairwise_distance(frames(x), p(4)),
        F.pairwise_distance(x, x.cos(), 1),
    ),
    "istft": lambda x, p: tuple(
        torch.istft(torch.complex(x, x.cos()), n, 2, window=p(n).exp(), center=center)
        for n, center in ((6, True), (7, True), (6, False))
    ),
    "glu": layer(nn.GLU, 1),
    "local response": layer(nn.LocalResponseNorm, 2),
}
