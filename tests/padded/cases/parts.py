"""What the cases are built from."""

import random

import torch
import torch.nn.functional as F
from torch import nn


class Parameters:
    """Makes each parameter or layer at its first use, and returns the same one after that."""

    def __init__(self):
        self.made, self.layers = {}, {}

    def __call__(self, *shape):
        if shape not in self.made:
            self.made[shape] = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        return self.made[shape]

    def module(self, make, *args, **kwargs):
        if make not in self.layers:
            self.layers[make] = make(*args, **kwargs).double()
        return self.layers[make]

    def all(self):
        return [*self.made.values(), *nn.ModuleList(self.layers.values()).parameters()]


def draw(k, count, seed):
    """Sizes from 4, so that some batches have as many positions as channels, or as samples."""
    sizes = random.Random(seed)
    torch.manual_seed(seed)
    shapes = [[sizes.randint(4, (13, 9, 6)[k - 1]) for _ in range(k)] for _ in range(count)]
    return [torch.randn(4, *shape, dtype=torch.float64) for shape in shapes]


def layer(make, *args, **kwargs):
    return lambda x, p: p.module(make, *args, **kwargs)(x)


def frames(x):
    return x.transpose(1, 2)


def heads(x):
    return frames(x).unflatten(-1, (2, 2)).transpose(1, 2)


def shorter(x):
    """Another tensor of the batch, with other lengths."""
    return x[..., 1::2].cos()


def after(x, write):
    x = x.clone()
    write(x)
    return x


def assigned(x, index, value):
    return after(x, lambda y: y.__setitem__(index, value))


def accumulate(x, p):
    total = torch.zeros(x.shape, dtype=x.dtype)
    total.add_(x * p(4, 1))
    return total


def by_hand(x, p):
    q, k = heads(x), heads(shorter(x))
    scores = q @ k.transpose(-1, -2) / 2**0.5 + p(2, 64, 64)[:, : q.size(2), : k.size(2)]
    return (scores.softmax(-1) @ k).transpose(1, 2).reshape(x.size(0), -1, 4)


def by_bmm(x, p):
    time_first = x.permute(2, 0, 1).contiguous()
    q = time_first.view(x.size(2), x.size(0) * 2, 2).transpose(0, 1)
    weights = F.softmax(torch.baddbmm(p(1), q, q.transpose(1, 2), alpha=0.5), dim=-1)
    return torch.bmm(weights, q).transpose(0, 1).reshape(x.size(2), x.size(0), 4)


def band(x):
    steps = torch.arange(x.size(-1))
    return (steps[:, None] - steps).abs() > 1


def mha(call, **options):
    def case(x, p):
        module = p.module(nn.MultiheadAttention, 4, 2, batch_first=True, **options)
        return tuple(y for y in call(module, frames(x), frames(shorter(x))) if y is not None)

    return case


def rnn(kind, **options):
    def case(x, p):
        module = p.module(kind, 4, 3, **options)
        output, state = module(frames(x) if module.batch_first else x.permute(2, 0, 1))
        return output, *[h.transpose(0, 1) for h in (state if kind is nn.LSTM else [state])]

    return case


def tokens(x):
    return (x[:, 0].detach().sigmoid() * 4).long()
