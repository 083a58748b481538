"""Model code that computes with sizes, or with the whole tensor. `x` is (N, 4, T).

The first table runs on the batch. For the second, `exact` splits the method.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from .parts import after, frames, shorter


def length(x):
    return x.shape[-1]


def steps(x):
    return torch.arange(length(x), dtype=x.dtype)


def windows(x, p):
    x = F.pad(frames(x), (0, 0, 0, -length(x) % 3))
    y = F.linear(x.reshape(-1, 3, 4), p(4, 4)).softmax(1)
    return y.view(x.shape[0], -1, 4)


def relative_shift(x, p):
    scores = frames(x) @ x
    batch, rows, columns = scores.shape
    shifted = torch.cat([scores.new_zeros(batch, rows, 1), scores], -1)
    return shifted.view(batch, columns + 1, rows)[:, 1:].view_as(scores)


def causal(x, p):
    mask = torch.ones(length(x), length(x), dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(frames(x), frames(x), frames(x), mask)


def encoder(x, p):
    layer = p.module(nn.TransformerEncoderLayer, 4, 2, 8, 0.0, batch_first=True)
    return layer(
        frames(x), nn.Transformer.generate_square_subsequent_mask(length(x), dtype=x.dtype)
    )


def filled_in(x, p):
    out = torch.zeros(x.shape[0], 4, length(x) + 2, dtype=x.dtype)
    out[..., 1:-1] = x * p(4, 1)
    return out


def caught(x, p):
    try:
        return x / int(length(x))
    except Exception:
        return x


def caught_in_an_operation(x, p):
    try:
        return x * x[..., 5:6].squeeze(-1)[:, :, None] if x[..., 5].numel() else x
    except (IndexError, RuntimeError):
        return -x


def stale_view(x, p):
    x = x * p(4, 1)
    last = x[..., -1]
    x.mul_(2)
    return last


def viewed_accumulator(x, p):
    total = torch.zeros(1, 4, dtype=x.dtype)
    first = total[:, 0]
    total += x.sum(-1)
    return first + 1


FOLLOWED = {
    "division by the length": lambda x, p: x.sum(-1) / length(x),
    "a function of the length": lambda x, p: (
        length(x) ** -0.5 * x + (length(x) // 2 - 1) - x / (length(x) / 3)
    ),
    "rounding": lambda x, p: x * math.ceil(length(x) / 4) + round(length(x) / 3),
    "the length, time first": lambda x, p: x.permute(2, 0, 1).sum(0) / x.permute(2, 0, 1).size(0),
    "numel": lambda x, p: x.sum() / x.numel(),
    "tolist": lambda x, p: x * x.new_tensor([sum(row) for row in x[:, 0].tolist()])[:, None, None],
    "isinstance": lambda x, p: x * (2 if isinstance(length(x), int) else 3),
    "a test that all pass": lambda x, p: (
        x * (2 if length(x) > 1 and x.shape == x.cos().shape else 3)
    ),
    "arange": lambda x, p: x + steps(x).flip(0) + steps(x).mean(),
    "linspace": lambda x, p: x * torch.linspace(0, 1, length(x), dtype=x.dtype),
    "ones": lambda x, p: (
        x @ torch.ones(length(x), 2, dtype=x.dtype) + x.new_ones(x.shape).sum(-1, True)
    ),
    "a constant that is spread and summed": lambda x, p: (
        x.amax(-1) + p(4, 1).expand(4, length(x)).sum(-1)
    ),
    "a mean that is spread and summed": lambda x, p: (
        x.mean(-1, True).expand(-1, -1, length(x)).sum(-1)
    ),
    "a table of positions": lambda x, p: x + p(4, 64)[:, : length(x)] + p(4, 64)[:, -length(x) :],
    "a table with a batch of one": lambda x, p: x + p(1, 4, 64)[:, :, 1 : length(x) + 1].flip(2),
    "an embedding of positions": lambda x, p: (
        frames(x) + p.module(nn.Embedding, 64, 4)(steps(x).long())
    ),
    "slices": lambda x, p: (
        x[..., : length(x) - 2],
        x[:, 1:, 1 : length(x) // 2 + 1 : 2],
        x[..., length(x) // 2 :],
    ),
    "an index": lambda x, p: (
        x[..., length(x) - 1],
        x[..., length(x) // 2],
        x.narrow(2, 1, length(x) - 2),
    ),
    "pad to a multiple": lambda x, p: F.conv1d(F.pad(x, (0, -length(x) % 4)), p(2, 4, 4), stride=4),
    "interpolate to a size": lambda x, p: (
        F.interpolate(shorter(x), size=length(x), mode="linear") + x
    ),
    "interpolate to a constant": lambda x, p: F.interpolate(x, size=7).flatten(1) @ p(28, 2),
    "a window of the whole length": lambda x, p: (
        F.max_pool1d(x, length(x)) + F.avg_pool1d(x, x.shape[2:])
    ),
    "repeat": lambda x, p: x + p(1, 4, 1).repeat(x.shape[0], 1, length(x)),
    "heads": lambda x, p: (
        frames(x)
        .reshape(x.shape[0], length(x), 2, 2)
        .softmax(1)
        .view(x.shape[0] * length(x), 4)
        .view(-1, length(x), 4)
    ),
    "a view that is no transpose": lambda x, p: x.reshape(x.shape[0], length(x), 4).cumsum(1),
    "view by len": lambda x, p: x.mean(-1, True).view(len(x), -1) @ p(4, 2),
    "windows": windows,
    "relative shift": relative_shift,
    "a causal mask": causal,
    "an encoder with a mask": encoder,
    "a buffer that is filled": filled_in,
    "a class token": lambda x, p: torch.cat([p(1, 4, 1).expand(x.shape[0], -1, -1), x], 2),
    "a tensor of sizes": lambda x, p: x * torch.tensor([length(x), 1, 2, 3])[:, None],
    "peak": lambda x, p: x / x.abs().max(),
    "standardize": lambda x, p: (x - x.mean()) / x.std(),
    "a reduction of everything": lambda x, p: (x.sum(), x.median(), x.norm(), x.argmax()),
    "the peak of pooled features": lambda x, p: x.mean(-1) / x.mean(-1).abs().max(),
    "a loop over the batch": lambda x, p: torch.stack([row.cumsum(1) for row in x]),
    "a loop by range": lambda x, p: torch.stack([x[i].sum(1) for i in range(x.shape[0])]),
    "selection by a mask": lambda x, p: x[x > x.amin()].mean(),
    "item": lambda x, p: x * x.detach().amax().item() * (x > 0).sum().item(),
    "torch.tensor": lambda x, p: (
        torch.tensor(x.detach()) + torch.as_tensor(x, dtype=torch.complex128).real
    ),
    "masked": lambda x, p: torch.masked.mean(x, 2) + torch.masked.std(x, 2),
    "a write from the end": lambda x, p: after(x, lambda y: y[..., -1].zero_()),
    "a write through a slice": lambda x, p: after(
        x, lambda y: y[..., length(x) // 2 :].mul_(p(4, 1))
    ),
    "a view that is written under": stale_view,
}

SPLIT = {
    "a plain accumulator": lambda x, p: torch.zeros((), dtype=x.dtype).add_(x.sum()).add_(1),
    "range": lambda x, p: x + sum(range(length(x))),
    "math": lambda x, p: x * math.log(length(x)),
    "numpy": lambda x, p: x * float(np.sqrt(length(x))) + torch.from_numpy(np.arange(length(x))),
    "len": lambda x, p: x / len(x.permute(2, 0, 1)),
    "max": lambda x, p: x * max(length(x), 6),
    "a branch on the length": lambda x, p: x.cos() if length(x) % 2 else x.sin(),
    "a test against the padded size": lambda x, p: x * (2 if length(x) == 9 else 3),
    "a branch on values": lambda x, p: x.cos() if x.sum() > 0 else x.sin(),
    "a key": lambda x, p: x * {n: n + 1 for n in range(20)}[length(x)],
    "a loop over time": lambda x, p: sum(frame * i for i, frame in enumerate(x.unbind(2))),
    "stride": lambda x, p: x * x.contiguous().stride(1),
    "as_strided": lambda x, p: (x + 1).as_strided((1, 3), (0, 2)),
    "an array": lambda x, p: x * torch.from_numpy(x.detach().numpy().std(-1, keepdims=True)),
    "a refusal that is caught": caught,
    "an error that is caught": caught_in_an_operation,
    "a packed sequence": lambda x, p: nn.utils.rnn.pad_packed_sequence(
        p.module(nn.GRU, 4, 2)(
            nn.utils.rnn.pack_padded_sequence(
                frames(x), torch.ones_like(x[:, 0]).sum(1).long(), True
            )
        )[0],
        True,
    )[0],
    "a write into a slice of a table": lambda x, p: after(
        p(1, 4, 64), lambda y: y[..., : length(x)].mul_(x)
    ),
    "a view of an accumulator": viewed_accumulator,
    "vmap": lambda x, p: torch.vmap(lambda row: row.mean(-1), 1, 1)(x),
    "a gradient": lambda x, p: torch.func.grad(lambda y: (y / y.norm()).cos().sum())(x),
}
