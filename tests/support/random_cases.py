"""Shapes, strides, storage offsets, masks and dtypes, all drawn from one seed."""

import math
import random

import torch

from .inputs import DTYPES, MASKS, make_mask

_MOST_STATISTICS = 3000  # the oracle visits them one by one


class Case:
    """Most cases are small. Every 8th fills several threads, and every 100th outgrows the cache."""

    def __init__(self, name, seed):
        self.random = random.Random(f"{name} {seed}")
        torch.manual_seed(self.random.getrandbits(32))
        low, high = (21, 23) if seed % 100 == 99 else (15, 19) if seed % 8 == 7 else (2, 13)
        self.elements = 2 ** self.random.uniform(low, high)
        self.dtype, self.threads = self.pick(DTYPES), self.pick([1, 2, 2, 3, 5])

    def pick(self, options):
        return self.random.choice(options)

    def shape(self, rows):
        """(N, C, *S), with an even C. `rows` arranges a tensor by statistic, as a `Norm`'s does."""
        while True:
            shares = [self.random.random() ** 2 for _ in range(self.pick([3, 3, 4, 5]))]
            shape = [round(self.elements ** (share / sum(shares))) for share in shares]
            if self.pick([True, False, False]):  # around a whole number of vectors or blocks
                d = self.random.randrange(len(shape))
                shape[d] = 2 ** round(math.log2(shape[d])) + self.pick([-1, 0, 0, 1]) or 1
            shape[1] += shape[1] % 2
            shape[-1] = max(shape[-1], 2)
            if len(rows(torch.empty(shape, device="meta"))) <= _MOST_STATISTICS:
                return tuple(shape)

    def stored(self, values):
        """The same values in any order of dimensions, at an offset, and at times with gaps."""
        if values is None:
            return None
        dims = list(range(values.dim()))
        last = [*dims[:1], *dims[2:], *dims[1:2]]
        order = self.pick([dims, dims, last, last, self.random.sample(dims, len(dims))])
        strides, extent, gaps = [0] * len(dims), 1, self.pick([True, *[False] * 5])
        for d in reversed(order):
            strides[d] = extent + (self.pick([0, 1]) if gaps else 0)
            extent = strides[d] * values.shape[d]
        offset = self.pick([0, 1, 3, 8, 17])
        room = values.new_full((offset + extent,), torch.nan if values.is_floating_point() else 1)
        return room.as_strided(values.shape, strides, offset).copy_(values)

    def values(self, shape, mean=0.0, std=1.0):
        return self.stored((torch.randn(shape, dtype=torch.float64) * std + mean).to(self.dtype))

    def input(self, shape):
        std = self.pick([1.0, 1.0, 0.01, 30.0])
        return self.values(shape, std * self.pick([0.0, 0.0, 2.0, -100.0]), std)

    def mask(self, shape):
        kind = self.pick([*MASKS, "none", "none", "broadcast", "broadcast"])
        if kind != "broadcast":
            return self.stored(make_mask(kind, shape))
        valid = self.pick([0.0, 0.1, 0.6, 0.98, 1.0])
        return self.stored(torch.rand([self.pick([size, 1]) for size in shape]) < valid)

    def parameters(self, norm, x):
        dtype = self.pick([x.dtype, torch.promote_types(x.dtype, torch.float32)])
        return [self.stored(self.pick([p, p, None])) for p in norm.parameters(x, dtype)]
