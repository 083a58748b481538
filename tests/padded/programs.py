"""Small random programs on two inputs, with views, writes in place, sizes and nested modules.

Each keeps the samples apart, so the truth is the same program on each sample alone. Every tensor
on the way is returned, so a write that is lost or goes too far shows.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

import isonorm

from .models import Call
from .oracle import assert_close, gradients, poisoned, rows


def put(x, index, value):
    x[index] = value
    return x


def attention(x, y, **options):
    return F.scaled_dot_product_attention(x.mT, y.mT, y.mT, **options).mT


def steps(x):
    return torch.arange(x.shape[-1], dtype=x.dtype)


ALL = slice(None)
# Each takes two tensors of rank 3 and a weight. Which of their dimensions are padded varies.
VIEWS = [
    lambda x, y, w: x.mT,
    lambda x, y, w: x.mT.contiguous(),
    lambda x, y, w: x.contiguous(),
    lambda x, y, w: x.permute(2, 0, 1).clone().permute(1, 2, 0),
    lambda x, y, w: x.clone(),
    lambda x, y, w: x.double(),
    lambda x, y, w: x[:, None].squeeze(1),
    lambda x, y, w: x.reshape(-1, x.shape[-1]).view(x.shape),
    lambda x, y, w: x.flatten(1).view_as(x),
    lambda x, y, w: x.reshape(len(x), 1, -1),
    lambda x, y, w: x.reshape(x.shape[0], x.shape[2], x.shape[1]),
    lambda x, y, w: x.view(x.shape[0], -1, 2),
    lambda x, y, w: x[:, 1:],
    lambda x, y, w: x[..., :-1],
    lambda x, y, w: x[..., ::2],
    lambda x, y, w: x[..., -2:],
    lambda x, y, w: x[:, -1, None],
    lambda x, y, w: x[..., :1],
    lambda x, y, w: x[..., x.shape[-1] // 2 :],
    lambda x, y, w: x[..., : y.shape[-1]],
    lambda x, y, w: x.narrow(2, 1, x.shape[2] - 2),
    lambda x, y, w: x.chunk(2, 1)[-1],
    lambda x, y, w: x[:, :1].expand(-1, 2, -1),
    lambda x, y, w: x[..., :1].expand(-1, -1, y.shape[-1]),
    lambda x, y, w: x.unfold(2, 2, 1)[..., 1],
]
WRITES = [
    lambda x, y, w: x.mul_(-0.5),
    lambda x, y, w: x.add_(y * 1),
    lambda x, y, w: x.add_(w[0, 0]),
    lambda x, y, w: x.add_(x.flip(1)),
    lambda x, y, w: x.add_(x.mean(2, keepdim=True)),
    lambda x, y, w: x.sub_(y.amax((1, 2), keepdim=True)),
    lambda x, y, w: x.div_(x.shape[1]),
    lambda x, y, w: x.zero_(),
    lambda x, y, w: x.copy_(x.detach().cos()),
    lambda x, y, w: x.masked_fill_(x > 0.3, 2.0),
    lambda x, y, w: put(x, (ALL, -1), x[:, -1] * 2),
    lambda x, y, w: put(x, (ALL, -1, 0), x[:, 0, -1] * 2),
    lambda x, y, w: put(x, (..., slice(1, None)), x[..., :-1] + 1),
    lambda x, y, w: put(x, x < -0.3, 1.5),
    lambda x, y, w: put(x, x > 0.3, x[x > 0.3] * 2),
    lambda x, y, w: put(x, (torch.arange(len(x)), ALL, x[:, 0].argmax(1)), w[0, 0]),
]
VALUES = [
    lambda x, y, w: x * w[0, 1] + 1,
    lambda x, y, w: x + y,
    lambda x, y, w: x.tanh() * y.mean(-1, keepdim=True),
    lambda x, y, w: x.flip(2),
    lambda x, y, w: x.roll(1, 1),
    lambda x, y, w: x.sort(dim=-1, stable=True).values,
    lambda x, y, w: x.cumsum(1),
    lambda x, y, w: x.softmax(-1),
    lambda x, y, w: x.tril(),
    lambda x, y, w: x.sum(1, keepdim=True),
    lambda x, y, w: x.logsumexp(2, keepdim=True),
    lambda x, y, w: x.var(2, correction=0, keepdim=True),
    lambda x, y, w: torch.cat([x, y], 2),
    lambda x, y, w: torch.cat([x, y.mean(1, keepdim=True)], 1),
    lambda x, y, w: torch.stack([x, x.cos()], 2).flatten(1, 2),
    lambda x, y, w: x.repeat(1, 1, 2),
    lambda x, y, w: x.repeat_interleave(2, 1),
    lambda x, y, w: x.mT @ y,
    lambda x, y, w: x @ y.mT,
    lambda x, y, w: F.linear(x, w),
    lambda x, y, w: F.conv1d(x, w[:, :, None].expand(-1, -1, 3), stride=2, padding=1),
    lambda x, y, w: F.max_pool1d(x, 2, ceil_mode=True),
    lambda x, y, w: F.avg_pool1d(x, 3, 1, 1),
    lambda x, y, w: F.group_norm(x, 1, eps=1),
    lambda x, y, w: F.layer_norm(x, x.shape[2:], eps=1),
    lambda x, y, w: F.pad(x, (1, 1), "reflect"),
    lambda x, y, w: F.interpolate(x, size=y.shape[-1], mode="linear"),
    lambda x, y, w: attention(x, y),
    lambda x, y, w: attention(x, y, is_causal=True),
    lambda x, y, w: x.gather(2, x.argmin(2, keepdim=True)),
    lambda x, y, w: torch.fft.irfft(torch.fft.fft2(x).abs()),
]
SIZES = [
    lambda x, y, w: x / x.shape[-1],
    lambda x, y, w: x * y.shape[1] ** -0.5,
    lambda x, y, w: x + steps(x),
    lambda x, y, w: x + w.flatten().repeat(40)[: x.shape[-1]],
    lambda x, y, w: x / (y.abs().max() + 1),
    lambda x, y, w: x - x.sum() / x.numel(),
    lambda x, y, w: x.sum(-1, keepdim=True) / y.size(2),
    lambda x, y, w: x.new_ones(x.shape[0], 2, y.shape[-1]),
    lambda x, y, w: x + torch.zeros(len(x), 1, x.shape[-1], dtype=x.dtype).add_(x[:, :1]),
    lambda x, y, w: F.pad(x, (0, -x.shape[-1] % 3)),
    lambda x, y, w: x * math.log(1 + x.shape[-1]),
    lambda x, y, w: x.cos() if x.shape[-1] % 2 else x,
    lambda x, y, w: x.neg_() if y.detach().amax() > 1 else x[..., 1:],
    lambda x, y, w: x * x.detach().amin().item(),
    lambda x, y, w: sum(x[..., i, None] for i in range(x.shape[-1])),
]
STEPS = [*VIEWS, *WRITES, *VALUES, *SIZES]


def inputs(draws, count):
    shapes = [[(4, draws.randint(3, 7)) for _ in range(count)] for _ in range(2)]
    if draws.random() < 0.4:
        shapes[1] = shapes[0]
    return [[torch.randn(shape, dtype=torch.float64) for shape in own] for own in shapes]


class Program(nn.Module):
    """Some steps are submodules, nested once or twice."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4, dtype=torch.float64))
        self.parts, self.lines = nn.ModuleList(), []

    def append(self, number, first, second, depth):
        function = STEPS[number]
        for _ in range(depth):
            function = Call(function, *[function] * isinstance(function, nn.Module))
        self.parts.extend([function] * bool(depth))
        self.lines.append((number, first, second, depth, function))

    def forward(self, x, y):
        tensors = [x * 1, y * 1]
        for _, first, second, _, function in self.lines:
            tensors.append(function(tensors[first], tensors[second], self.weight))
        return [x * 1 for x in tensors]


def alone(program, xs, ys):
    """Each sample's outputs, and all gradients. None if torch refuses the program."""
    leaves = [[x.clone().requires_grad_() for x in own] for own in (xs, ys)]
    try:
        outputs = [program(x[None], y[None]) for x, y in zip(*leaves, strict=True)]
        flat = [y for own in outputs for y in own]
        grads = gradients(flat, [program.weight, *leaves[0], *leaves[1]])
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return None
    is_tame = all(0 < y.numel() < 600 and y.abs().max() < 1e4 for y in (*flat, *grads))
    return (flat, grads) if is_tame else None


def outcome(seed):
    """Draw a program that torch takes, and run it on the batch, which may refuse it."""
    draws = random.Random(seed)
    torch.manual_seed(seed)
    count, program = draws.choice([1, 2, 3, 3, 4]), Program()
    xs, ys = inputs(draws, count)
    expected = alone(program, xs, ys)
    for _ in range(draws.randint(3, 9)):
        group, known = draws.choice([VIEWS, WRITES, VALUES, SIZES]), len(program.lines) + 2
        sources = [max(draws.randrange(known), draws.randrange(known)), draws.randrange(known)]
        program.append(STEPS.index(draws.choice(group)), *sources, draws.choice([0, 0, 1, 2]))
        if found := alone(program, xs, ys):
            expected = found
        else:
            program.lines.pop()

    is_exact, mode = (
        draws.random() < 0.7,
        draws.choice([torch.enable_grad] * 3 + [torch.inference_mode]),
    )
    model = isonorm.exact(program) if is_exact else program
    (x_leaf, x), (y_leaf, y) = poisoned(xs, (1,)), poisoned(ys, (1,))
    lines = [line[:4] for line in program.lines]
    try:
        with mode():
            outputs = [rows(output, count) for output in model(x, y)]
    except isonorm.PaddingError:
        return "refused" if is_exact else "refused without exact"
    try:
        actual = [part for parts in zip(*outputs, strict=True) for part in parts]
        for a, e in zip(actual, expected[0], strict=True):
            assert_close(a, e, 1e-8, scale=max(e.abs().max().item(), 1))
        if mode is torch.enable_grad:
            weight, *grads = expected[1]
            wanted = (
                weight,
                *[isonorm.pad(own, 1).filled() for own in (grads[:count], grads[count:])],
            )
            found = gradients(actual, [program.weight, x_leaf, y_leaf])
            for a, e in zip(found, wanted, strict=True):
                assert_close(a, e, 1e-7, scale=max(e.abs().max().item(), 1))
    except (AssertionError, RuntimeError) as error:
        error.add_note(f"Seed {seed}: (step, first, second, depth) = {lines}")
        raise
    return "right"
