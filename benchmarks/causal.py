"""Conv-TasNet's cumulative layer norm against the formula of two cumulative sums, in float32."""

from collections.abc import Iterator

import torch

import isonorm

from .harness import OURS, Case, compiled, training_step


def _by_sums(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    count = x.shape[1] * torch.arange(1, x.shape[2] + 1)
    mean = x.sum(1, keepdim=True).cumsum(2) / count
    var = x.square().sum(1, keepdim=True).cumsum(2) / count - mean.square()
    return (x - mean) * (var + 1e-5).rsqrt() * weight[:, None] + bias[:, None]


def _case(shape: tuple[int, ...], training: bool, all_rivals: bool) -> Case:
    layer, x, grad = isonorm.CausalGroupNorm(1, shape[1]), torch.randn(shape), torch.randn(shape)
    inputs = [x.requires_grad_(training), layer.weight, layer.bias]
    calls = {OURS: lambda: layer(x), "cumsum": lambda: _by_sums(*inputs)}
    if all_rivals:
        function = compiled(_by_sums)
        calls["cumsum, compiled"] = lambda: function(*inputs)
    if training:
        calls = {name: training_step(call, inputs, grad) for name, call in calls.items()}
    mode = "training" if training else "inference"
    return Case((mode,), f"{shape}, {mode}", calls, training)


def cases(all_rivals: bool) -> Iterator[Case]:
    yield _case((8, 512, 4000), True, all_rivals)
    yield _case((8, 512, 4000), False, all_rivals)
    yield _case((1, 512, 20), False, all_rivals)  # a chunk of a stream
